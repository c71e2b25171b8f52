"""A volume's detected organs and predicted attributes."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, delete, false, insert, select, update

from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import copies, organ_ends, volumes
from ctloc_db.store.statements import execute_statement, fetch_column


def write_organ_rows(
    connection: Connection,
    volume_id: int,
    organs_sought: Sequence[str] | None = None,
    rows: Sequence[Mapping[str, Any]] = (),
    **attributes: object,
) -> None:
    """Replaces the volume's organs, and sets the columns of `volumes` that `attributes` names."""
    column_values = {"organs_sought": None if organs_sought is None else list(organs_sought), **attributes}
    execute_statement(connection, update(volumes).where(volumes.c.id == volume_id).values(column_values))
    execute_statement(connection, delete(organ_ends).where(organ_ends.c.volume_id == volume_id))
    if rows:
        execute_statement(
            connection, insert(organ_ends).values([{"volume_id": volume_id, **row} for row in rows])
        )


def read_organ_rows(connection: Connection, volume_id: int) -> list[dict[str, Any]]:
    return execute_statement(
        connection, select(organ_ends).where(organ_ends.c.volume_id == volume_id), dict
    ).fetchall()


def read_attributes(connection: Connection, volume_id: int, names: Sequence[str]) -> dict[str, Any]:
    """The non-null values of the columns `names` of `volumes`."""
    row = (
        execute_statement(
            connection, select(*volumes.c[*names]).where(volumes.c.id == volume_id), dict
        ).fetchone()
        or {}
    )
    return {name: value for name, value in row.items() if value is not None}


def build_outdated_condition(
    model_id: int, organs: Sequence[str], label_digest: int | None
) -> ColumnElement[bool]:
    """Whether another model predicted a volume, or it has positions and outdated organs."""
    has_outdated_organs = volumes.c.reason.is_(None) & _has_outdated_organs(organs, label_digest)
    return volumes.c.model_id.is_distinct_from(model_id) | has_outdated_organs


def list_outdated_atlas_volumes(
    connection: Connection, organs: Sequence[str], label_digest: int | None
) -> list[int]:
    """The atlas volumes with a copy and outdated organs."""
    has_copy = select(copies).where(copies.c.volume_id == volumes.c.id).exists()
    conditions = volumes.c.role == "atlas", has_copy, _has_outdated_organs(organs, label_digest)
    return fetch_column(connection, select(volumes.c.id).where(*conditions))


def _has_outdated_organs(organs: Sequence[str], label_digest: int | None) -> ColumnElement[bool]:
    if not organs:
        return false()
    is_unexamined = volumes.c.organs_sought.op("@>", is_comparison=True)(list(organs)).is_not(True)
    return is_unexamined | volumes.c.label_digest.is_distinct_from(label_digest)
