"""Shared benchmark fixtures: scans, a server, cached databases and files, timers and table output."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psycopg

import ctloc_db
from ctloc_db.catalog.context import Context
from ctloc_db.store.embedded import EmbeddedServer
from ctloc_db.workflows.startup import create_context

Job = Callable[[], object]
CTLOC = Path(sys.executable).with_name("ctloc")
# A child process inherits its parent's peak memory, so a small wrapper process starts the command.
_MEASURING_WRAPPER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(1000 * (time.perf_counter() - start), peak / 1e6)
sys.exit(status)
"""


@dataclass
class Bench:
    shared: Path
    work_directory: Path
    quick: bool
    archive_slices: int | None = None  # replaces the size at which `find` is timed

    @property
    def server(self) -> EmbeddedServer:
        """The embedded server, with its default settings."""
        return EmbeddedServer(self.work_directory / "home")

    def choose_size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def get_series_path(self, name: str) -> Path:
        return self.shared / "dicom" / name

    def ensure_directory(self, name: str, populate: Callable[[Path], object]) -> Path:
        """The cached directory `name`, which `populate` fills on first use."""
        if not (directory := self.work_directory / name).exists():
            populate(partial_target := self.reset_temp_directory())
            partial_target.rename(directory)
        return directory

    def reset_temp_directory(self) -> Path:
        """An empty directory, valid until the next call."""
        shutil.rmtree(directory := self.work_directory / "temp", ignore_errors=True)
        directory.mkdir()
        return directory

    def ensure_database(
        self, name: str, populate: Callable[[str], object], template: str = "template1"
    ) -> str:
        """The cached database `name`, which `populate(url)` fills on first use."""
        if not self._execute(f"SELECT FROM pg_database WHERE datname = '{name}'"):
            start = time.perf_counter()
            self._create_database(partial_target := f"partial_{name}", template)
            populate(self.get_url(partial_target))
            self._execute("VACUUM ANALYZE", partial_target)
            self._execute(f"ALTER DATABASE {partial_target} RENAME TO {name}")
            print(f"built {name} in {time.perf_counter() - start:.0f} s", file=sys.stderr)
        return name

    def ensure_starter_database(self) -> str:
        return self.ensure_database("starter", lambda url: ctloc_db.connect(url).close())

    @contextmanager
    def copy_database(self, database: str, name: str = "copy") -> Iterator[str]:
        """A temporary copy of `database`."""
        self._create_database(name, database)
        yield name
        self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    def get_url(self, database: str) -> str:
        return self.server.url.replace("/ctloc?", f"/{database}?", 1)

    def connect(self, database: str) -> ctloc_db.Client:
        return ctloc_db.connect(self.get_url(database))

    def run_command(self, database: str, *arguments: object) -> ProcessResult:
        return run_process(CTLOC, *arguments, CTLOC_DATABASE_URL=self.get_url(database))

    @contextmanager
    def open_context(self, database: str) -> Iterator[Context]:
        """For benchmarks of code below the public API."""
        context = create_context(self.get_url(database))
        yield context
        context.database.close()

    def _create_database(self, name: str, template: str) -> None:
        self._execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")

    def _execute(self, statement: str, database: str = "postgres") -> int:
        with psycopg.connect(self.get_url(database), autocommit=True) as connection:
            return connection.execute(statement).rowcount


def time_once_ms(job: Job) -> float:
    start = time.perf_counter()
    job()
    return 1000 * (time.perf_counter() - start)


def time_median_ms(job: Job, seconds: float = 0.5) -> float:
    """The median of at least three runs that total `seconds`, after one warm-up run."""
    job()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1000 * seconds:
        times.append(time_once_ms(job))
    return statistics.median(times)


class ProcessResult(NamedTuple):
    ms: float
    peak_mb: float  # resident memory
    stderr: str


def run_process(*command: object, **environment: str) -> ProcessResult:
    """Runs `command` with the additional `environment`. Raises if its exit status is not 0."""
    wrapped_command = [sys.executable, "-S", "-c", _MEASURING_WRAPPER, *map(str, command)]
    process = subprocess.run(
        wrapped_command, capture_output=True, text=True, check=False, env=os.environ | environment
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr[-2000:]}")
    return ProcessResult(*map(float, process.stdout.split()), process.stderr)


def print_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
