"""Connections, transactions and locks. Only this module translates driver errors to `CtlocError`."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from pgvector.psycopg import register_vector
from psycopg.conninfo import conninfo_to_dict

from ctloc_db import forks
from ctloc_db.errors import CtlocError, UnavailableError, UsageError
from ctloc_db.store.embedded import EmbeddedServer

SCHEMA = "ctloc"
ID_RANGE = range(2**63)  # the non-negative range of bigint
Connection = psycopg.Connection[Any]

# Applied to every connection, since a server, database or role can have other defaults.
SESSION_SETTINGS = """
    SET client_encoding = UTF8; SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 1;
    SET standard_conforming_strings = on; SET default_transaction_isolation = 'read committed';
    -- Before pgvector 0.8.2, a parallel HNSW build can overflow a buffer (CVE-2026-3172).
    SELECT set_config('max_parallel_maintenance_workers', '0', false) FROM pg_extension
    WHERE extname = 'vector' AND regexp_match(extversion, '([0-9]+)[.]([0-9]+)[.]([0-9]+)')::int[] < '{0,8,2}'
"""
UTF8_HINT = "ctloc needs a database created with CREATE DATABASE ... ENCODING UTF8 TEMPLATE template0."

_CONNECT_TIMEOUT_S = 10
_MAX_IDLE_CONNECTIONS = 8
_CONFIGURE_SESSION = f"""
    SELECT set_config('search_path', concat_ws(', ', '{SCHEMA}', vector_schema), false),
           set_config('jit', 'off', false),
           -- Without keepalives, a client that loses power would hold its locks for two hours.
           set_config('tcp_keepalives_idle', '60', false), set_config('tcp_keepalives_interval', '10', false),
           set_config('tcp_keepalives_count', '6', false),
           vector_schema IS NOT NULL
    FROM (SELECT (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'vector'))
        AS extension (vector_schema)
"""


class Database:
    """Thread-safe. Reconnects automatically after a fork or a server restart.

    Pools idle connections without `psycopg_pool`, whose background threads do not survive a fork and
    report a wrong address or password as a timeout without a cause.
    """

    def __init__(self, url: str, embedded: EmbeddedServer | None = None) -> None:
        try:
            self._options = {
                "connect_timeout": _CONNECT_TIMEOUT_S,
                "application_name": "ctloc",
            } | conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            # The driver's message would quote `url`, including the password.
            raise UsageError(
                "The database URL must look like postgresql://user:password@host/database."
            ) from None
        self.url = url
        self.embedded = embedded
        self._idle_connections: deque[Connection] = deque()
        self._has_dedicated_sessions = embedded is not None

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()

    def connect(self) -> Connection:
        """A new autocommit connection, with ctloc's schema and pgvector's on its search path."""
        try:
            connection = self._open_connection()
            forks.detach_after_fork(connection)
            if not self._has_dedicated_sessions:
                self._check_dedicated_session(connection)
            connection.execute(SESSION_SETTINGS)
            if connection.execute(_CONFIGURE_SESSION).fetchall()[0][-1]:
                register_vector(connection)
        except psycopg.OperationalError as error:
            raise UnavailableError(
                f"Cannot reach the database: {_get_first_line(error)}. Check that it is running and that "
                "CTLOC_DATABASE_URL is correct, or unset the variable to use the embedded server."
            ) from error
        return connection

    def _check_dedicated_session(self, connection: Connection) -> None:
        """Rejects a pooler that multiplexes sessions, which hold locks, settings and prepared statements."""
        if _query_backend_pid(connection) != connection.info.backend_pid:  # a pooler reports a fake pid
            with self._open_connection() as second_connection:
                clients = [connection, connection, second_connection, second_connection] * 4
                client_pid_pairs = {(client, _query_backend_pid(client)) for client in clients}
            if not len(client_pid_pairs) == len({pid for _, pid in client_pid_pairs}) == 2:
                connection.close()
                raise CtlocError(
                    "The database is behind a pooler in transaction mode, and ctloc needs dedicated "
                    "sessions. Point CTLOC_DATABASE_URL at a pool in session mode, or at the server itself."
                )
        self._has_dedicated_sessions = True

    def _open_connection(self) -> Connection:
        if self.embedded:
            with suppress(psycopg.OperationalError):
                return psycopg.connect(autocommit=True, **self._options)  # type: ignore[arg-type]
            self.embedded.start()
        return psycopg.connect(autocommit=True, **self._options)  # type: ignore[arg-type]

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Commits on normal exit, and rolls back on an exception."""
        with self._run_transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """A read-only REPEATABLE READ transaction. Works on a replica."""
        with self._run_transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") as connection:
            yield connection

    @contextmanager
    def advisory_lock(self, name: str) -> Iterator[None]:
        """Holds the session-level advisory lock `name`, for work that spans several transactions."""
        with translate_errors(), self.connect() as connection:
            connection.execute("SELECT pg_advisory_lock(hashtext('ctloc'), hashtext(%s))", [name])
            yield

    @contextmanager
    def _run_transaction(self, begin_statement: str) -> Iterator[Connection]:
        with translate_errors():
            connection = self._begin_transaction(begin_statement)
            try:
                yield connection
                connection.commit()
            except BaseException:
                connection.close()  # rolls back, even if an interrupt left the connection unusable
                raise
            if len(self._idle_connections) < _MAX_IDLE_CONNECTIONS:
                self._idle_connections.append(connection)
            else:
                connection.close()

    def _begin_transaction(self, begin_statement: str) -> Connection:
        while True:
            try:
                connection = self._idle_connections.pop()
                connection.execute(begin_statement)
            except IndexError:
                connection = self.connect()
                connection.execute(begin_statement)
            except psycopg.OperationalError:
                connection.close()  # inherited from a parent process, or the server has restarted
                continue
            return connection


def acquire_lock(connection: Connection, name: str, *, shared: bool = False) -> None:
    """Holds the advisory lock `name` until the transaction ends."""
    function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
    connection.execute(f"SELECT {function}(hashtext('ctloc'), hashtext(%s))", [name])


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.errors.ReadOnlySqlTransaction as error:
        raise CtlocError(
            "This database is read-only. Point CTLOC_DATABASE_URL at the primary to change it."
        ) from error
    except psycopg.errors.InsufficientPrivilege as error:
        raise CtlocError(f"The database role may not do this: {_get_first_line(error)}.") from error
    except psycopg.errors.UntranslatableCharacter as error:
        raise CtlocError(f"The database's encoding cannot store this text. {UTF8_HINT}") from error
    except psycopg.OperationalError as error:
        raise UnavailableError(f"The database failed: {_get_first_line(error)}. Try again.") from error


def _query_backend_pid(connection: Connection) -> int:
    return connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0]


def _get_first_line(error: Exception) -> str:
    """Omits later lines, which can quote a row's values."""
    return str(error).partition("\n")[0].rstrip(".")


ATLAS_LOCK = "atlas"
"""Shared by volume writers. Exclusive while a model is switched or dropped, so that no volume is missed."""
