"""Creating, starting and stopping the embedded server."""

import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from ctloc_db import forks
from ctloc_db.errors import UnavailableError
from ctloc_db.store.embedded import account
from ctloc_db.store.embedded.address import PORT, SOCKET_NAME, get_socket_directory
from ctloc_db.store.embedded.programs import MAJOR_VERSION, ensure_program_directory
from ctloc_db.store.embedded.settings import render_configuration

USER = DATABASE = "ctloc"
TIMEOUT_S = 120  # recovery after a crash can take a while


class EmbeddedServer:
    """A PostgreSQL server whose data is under `home`. Once started, it outlives this process.

    `durable=False` is for temporary data: it is faster, but a power failure can corrupt the database.
    """

    def __init__(self, home: Path, *, durable: bool = True) -> None:
        if sys.platform == "win32":
            raise UnavailableError(
                "The embedded server needs Linux, macOS or WSL. "
                "Set CTLOC_DATABASE_URL to a PostgreSQL server that has pgvector."
            )
        self.home = Path(home).expanduser().absolute()
        self.directory = self.home / "postgres"
        self.data_directory = self.directory / "data"
        self.log_path = self.directory / "server.log"
        self._is_durable = durable

    @property
    def url(self) -> str:
        """The libpq URL of ctloc's database. Starts nothing."""
        host = quote(str(get_socket_directory(self.data_directory)))
        return f"postgresql://{USER}@/{DATABASE}?host={host}&port={PORT}"

    def get_program_path(self, name: str) -> Path:
        """The path of `psql`, `pg_dump` or another of PostgreSQL's programs, installed on demand."""
        return ensure_program_directory(self.home) / name

    def is_running(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(get_socket_directory(self.data_directory) / SOCKET_NAME)) == 0

    def start(self) -> None:
        """Initialises and starts the server as needed, and waits until `url` accepts connections."""
        with self._hold_control_lock():
            if not self.data_directory.exists():
                self._initialise_cluster()
            self._wait_until(self._try_start_server, "is in use on another machine or does not answer")

    def stop(self) -> None:
        """Ends open sessions and shuts down cleanly. Does nothing if the server is not running."""
        if not self.is_running():
            return
        with self._hold_control_lock():
            if self.is_running():
                os.kill(self._read_pid(), signal.SIGINT)
                self._wait_until(self._has_exited, "is still shutting down")

    @contextlib.contextmanager
    def _hold_control_lock(self) -> Iterator[None]:
        from filelock import FileLock

        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.directory.mkdir(mode=0o700, exist_ok=True)
            with FileLock(self.directory / "control.lock", mode=0o600):
                yield
        except OSError as error:
            raise UnavailableError(
                f"Cannot run the embedded server in {self.home} ({error}). "
                "Set CTLOC_HOME to a local directory that you own, or set CTLOC_DATABASE_URL."
            ) from error

    @contextlib.contextmanager
    def _try_server_lock(self) -> Iterator[int | None]:
        """Yields a locked file descriptor for the server to inherit, or None if a server process holds it.

        Unlike a pid file, the lock cannot be stale: the kernel releases it when the last process exits.
        """
        import fcntl  # absent on Windows

        with (self.directory / "server.lock").open("a") as lock:
            forks.detach_after_fork(lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock_fd = None
            else:
                lock_fd = lock.fileno()
            yield lock_fd

    def _initialise_cluster(self) -> None:
        """Runs initdb in a staging directory and renames it, so that initialisation is atomic."""
        for stale_directory in self.directory.glob("new-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        staging_directory = Path(tempfile.mkdtemp(prefix="new-", dir=self.directory))
        if account.is_root():
            account.chown_to_nobody(staging_directory)
        options = [f"--username={USER}", "--auth-local=trust", "--auth-host=reject", "--no-instructions"]
        options += ["--encoding=UTF8", "--locale=C", "--locale-provider=builtin", "--builtin-locale=C.UTF-8"]
        self._run_program(
            "initdb", options if self._is_durable else [*options, "--no-sync"], staging_directory
        )
        if account.is_root():
            account.chown_to_server(staging_directory)
        staging_directory.rename(self.data_directory)

    def _try_start_server(self) -> bool:
        if not self.is_running():
            with self._try_server_lock() as lock_fd:
                if lock_fd is None:
                    return False
                self._launch_server(lock_fd)
        return self._ensure_database()

    def _launch_server(self, lock_fd: int) -> None:
        version = (self.data_directory / "PG_VERSION").read_text().strip()
        if version != str(MAJOR_VERSION):
            raise UnavailableError(
                f"The data in {self.data_directory} is from PostgreSQL {version}, and this ctloc runs "
                f"{MAJOR_VERSION}. Use the release of ctloc that created it, or another CTLOC_HOME."
            )
        # No server is running, so these files are stale, even if their pid has been reused.
        for file_name in ("postmaster.pid", f"{SOCKET_NAME}.lock"):
            (self.data_directory / file_name).unlink(missing_ok=True)
        # A copied home can have the owner and modes of the user who copied it.
        if account.is_root() and self.data_directory.stat().st_uid == 0:
            account.chown_to_server(self.data_directory)
        self.data_directory.chmod(0o700)
        self._write_configuration()
        self._run_program(
            "pg_ctl", ["start", "--silent", f"--timeout={TIMEOUT_S}"], self.data_directory, pass_fds=[lock_fd]
        )

    def _write_configuration(self) -> None:
        path = self.data_directory / "postgresql.conf"
        path.unlink(missing_ok=True)  # root must not follow a symlink created by the server's account
        with path.open("x") as file:
            file.write(render_configuration(durable=self._is_durable))
            os.fchmod(file.fileno(), 0o644)

    def _ensure_database(self) -> bool:
        import psycopg

        try:
            with psycopg.connect(self.url, dbname="postgres", autocommit=True, connect_timeout=10) as admin:
                if not admin.execute("SELECT FROM pg_database WHERE datname = %s", [DATABASE]).rowcount:
                    admin.execute(f"CREATE DATABASE {DATABASE}")
        except psycopg.OperationalError:
            return False  # still recovering, or shutting down
        return True

    def _run_program(
        self, name: str, options: list[str], data_directory: Path, pass_fds: Sequence[int] = ()
    ) -> None:
        program = self.get_program_path(name)
        self.log_path.write_bytes(b"")
        with self.log_path.open("ab") as log_file:
            try:
                succeeded = account.run_as_owner(
                    [program, *options], data_directory, log_file, pass_fds=pass_fds
                )
            except PermissionError as error:
                raise UnavailableError(
                    f"The server's account may not run {program}. "
                    "Set CTLOC_CACHE to a directory in which every user can read and execute files."
                ) from error
        if not succeeded:
            last_lines = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-6:])
            raise UnavailableError(f"The embedded server did not start. {self.log_path} ends:\n{last_lines}")

    def _read_pid(self) -> int:
        pid = int((self.data_directory / "postmaster.pid").read_text().splitlines()[0])
        comm_path = Path(f"/proc/{pid}/comm")
        # Containers that share a home have separate pid namespaces.
        if sys.platform == "linux" and not (
            comm_path.exists() and comm_path.read_text().strip() == "postgres"
        ):
            raise UnavailableError("The embedded server was started in another container. Stop it there.")
        return pid

    def _has_exited(self) -> bool:
        with self._try_server_lock() as lock_fd:
            return lock_fd is not None and not self.is_running()

    def _wait_until(self, condition: Callable[[], bool], timeout_reason: str) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"The embedded server in {self.home} {timeout_reason}. See {self.log_path}."
                )
            time.sleep(0.02)
