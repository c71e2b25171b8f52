"""The directories that this database's C-STORE receivers wrote. `forget` deletes only these."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import delete, func, select, update

from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import received
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement, fetch_column


@dataclass(frozen=True)
class ReceivedSeries:
    folder: str
    patient: str
    study_uid: str | None
    series_uid: str | None
    forgotten: bool = False  # marked for deletion


def record_series(connection: Connection, series: ReceivedSeries) -> None:
    """Clears `forgotten` if the series is received again. Locks its row until the commit."""
    execute_statement(connection, build_upsert(received, received.c.forgotten, **vars(series)))


def filter_recorded_directories(connection: Connection, directories: Iterable[str]) -> list[str]:
    return fetch_column(
        connection, select(received.c.folder).where(equals_any(received.c.folder, directories))
    )


def list_inboxes(connection: Connection) -> list[str]:
    return fetch_column(
        connection, select(func.regexp_replace(received.c.folder, "/series/[^/]*$", "")).distinct()
    )


def list_same_series(connection: Connection, directory: str) -> list[str]:
    """`directory`, and the same series' directories in other inboxes."""
    patient = (
        select(received.c.patient).where(received.c.folder == directory).scalar_subquery().correlate(None)
    )
    has_same_name = received.c.folder.endswith(Path(directory).name)
    return fetch_column(
        connection, select(received.c.folder).where(received.c.patient == patient, has_same_name)
    )


def list_by_patient(connection: Connection, patients: Iterable[str]) -> list[ReceivedSeries]:
    query = select(received).where(equals_any(received.c.patient, patients))
    return execute_statement(connection, query, ReceivedSeries).fetchall()


def set_forgotten(connection: Connection, directories: Iterable[str], *, forgotten: bool) -> None:
    execute_statement(
        connection,
        update(received).where(equals_any(received.c.folder, directories)).values(forgotten=forgotten),
    )


def select_forgotten_for_update(connection: Connection) -> list[str]:
    query = select(received.c.folder).where(received.c.forgotten).order_by(received.c.folder)
    return fetch_column(connection, query.with_for_update())


def delete_record(connection: Connection, directory: str) -> None:
    execute_statement(connection, delete(received).where(received.c.folder == directory))
