"""The CLI entry point: registers the commands and maps errors to exit statuses."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from ctloc_db.cli import (
    add,
    align,
    audit,
    correct,
    db,
    evaluate,
    fetch,
    find,
    forget,
    index,
    jobs,
    locate,
    model,
    organs,
    priors,
    review,
    routes,
    runs,
    serve,
    volumes,
    worker,
)
from ctloc_db.cli.output import print_stderr
from ctloc_db.errors import CtlocError, UsageError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    locate.locate,
    add.add,
    index.index,
    volumes.volumes,
    forget.forget,
    find.find,
    organs.organs,
    align.align,
    priors.priors,
    audit.audit,
    review.review,
    correct.correct,
    fetch.fetch,
    serve.serve,
    evaluate.evaluate,
    worker.worker,
):
    app.command()(command)
for name, group in {"runs": runs, "jobs": jobs, "routes": routes, "model": model, "db": db}.items():
    app.add_typer(group.app, name=name)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ctloc {version('ctloc-db')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Say where in the body CT slices lie. Research software, not a medical device.

    Try: ctloc locate --example
    """


def _skip_final_collection() -> None:
    """Collecting the imported modules at exit takes a quarter of a short command's time."""
    if "torch" not in sys.modules:  # its extensions would report their objects as leaks
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 for success, 1 for a refusal or failure, and 2 for a usage error."""
    # The matrices are small, so busy-waiting BLAS threads only slow decoding and startup.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(_skip_final_collection)
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
            app(argv, prog_name="ctloc")
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except (CtlocError, OSError) as error:
        print_stderr(f"ctloc: {error}")
        return 2 if isinstance(error, UsageError) else 1
    return 0
