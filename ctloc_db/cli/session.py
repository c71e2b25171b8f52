"""Runtime helpers that commands share: the client, progress bars and the exit status."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

import ctloc_db
from ctloc_db.cli.output import escape_unprintable, print_rows, print_stderr
from ctloc_db.errors import Reason, RefusalError, UnavailableError

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from ctloc_db.api.scans import ScanMethods
    from ctloc_db.results import Ingested, Result

_PROGRESS_DELAY_S = 0.5  # shorter tasks show no bar


class ProgressBars:
    """A progress callback that draws on standard error if it is a terminal."""

    def __init__(self) -> None:
        self._start_times: dict[str, float] = {}
        self._tasks: dict[str, TaskID] = {}
        self._bars: Progress | None = None

    def __call__(self, task: str, done: int, total: int | None) -> None:
        if done == total:
            self._start_times.pop(task, None)
            if self._bars and task in self._tasks:
                self._bars.remove_task(self._tasks.pop(task))
            if not self._tasks:
                self.close()
        elif (
            time.monotonic() - self._start_times.setdefault(task, time.monotonic()) > _PROGRESS_DELAY_S
            and sys.stderr.isatty()
        ):
            self._bars = self._bars or _start_bars()
            if task not in self._tasks:
                self._tasks[task] = self._bars.add_task(task, total=total)
            self._bars.update(self._tasks[task], completed=done, total=total)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars, self._tasks = None, {}


def _start_bars() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # Redirect a terminal's stdout through the display, or the bars would overwrite results.
    bars = Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    bars.start()
    return bars


@contextmanager
def show_progress_bars() -> Iterator[ProgressBars]:
    bars = ProgressBars()
    try:
        yield bars
    finally:
        bars.close()


@contextmanager
def open_client() -> Iterator[ctloc_db.Client]:
    with show_progress_bars() as bars, ctloc_db.connect(progress=bars) as client:
        yield client


@contextmanager
def open_client_or_locator(atlas: str | None) -> Iterator[ScanMethods]:
    if atlas is None:
        with open_client() as client:
            yield client
    else:
        with show_progress_bars() as bars:
            yield ctloc_db.Locator(atlas, progress=bars)


@contextmanager
def track_exit_status[R: "Result"](results: Iterable[R]) -> Iterator[Iterator[R]]:
    """Yields an iterator over `results`, then exits with status 1 if any `failed` or none is `ok`."""
    has_success = has_failure = False

    def record_outcomes() -> Iterator[R]:
        nonlocal has_success, has_failure
        for result in results:
            has_success, has_failure = has_success or result.ok, has_failure or result.failed
            yield result

    yield record_outcomes()
    if has_failure or not has_success:
        raise typer.Exit(1)


def format_failure(result: Result) -> str:
    """Formats a skipped or refused result as one line."""
    files = (
        f" [{result.files[0]}{f' and {len(result.files) - 1} more' if len(result.files) > 1 else ''}]"
        if result.files
        else ""
    )
    return f"{result.status} ({result.reason}): {result.message}{files}"


def get_refusal_fields(error: RefusalError | UnavailableError) -> dict[str, Any]:
    """Returns the fields of a refused result that represents `error`."""
    reason = error.reason if isinstance(error, RefusalError) else Reason.UNAVAILABLE
    return {"status": "refused", "reason": reason, "message": str(error)}


def report_ingested(ingested: Iterable[Ingested], as_json: bool) -> None:
    with track_exit_status(ingested) as results:
        if as_json:
            print_rows((result.as_dict() for result in results), "json")
            return
        for result in results:
            id_label = f"job {result.job}" if result.job else f"volume {result.volume}"
            outcome = f"{result.status} ({id_label})" if result.ok else format_failure(result)
            outcome += f"; {result.summary}" if result.summary else ""
            print(
                escape_unprintable(
                    "; ".join([f"{result.location or result.source}: {outcome}", *result.notes])
                ),
                flush=True,
            )


def report_namesakes(volume_ids: Sequence[int]) -> None:
    if volume_ids:
        print_stderr(
            "Left out, as they have this id under another issuer or with other demographics: "
            f"{', '.join(map(str, volume_ids))}."
        )
