"""The HU that each volume's contrast phase is predicted from, and the phase labels."""

from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from psycopg.types.json import Jsonb

from ctloc_db.anatomy.phases import Phase
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import enhancement, grids, phase_labels, volumes
from ctloc_db.store.statements import build_upsert, execute_statement, fetch_column, fetch_scalar


@dataclass(frozen=True)
class PhaseRow:
    volume_id: int
    hu: dict[str, int] | None  # None until the volume has been measured
    label: Phase | None
    small_view: bool | None
    reason: str | None  # why the volume has no positions
    phase: Phase | None
    aorta_hu: int | None
    liver_hu: int | None


_SELECT_ROWS = (
    sa.select(
        volumes.c.id.label("volume_id"),
        enhancement.c.hu,
        phase_labels.c.phase.label("label"),
        *volumes.c["small_view", "reason", "phase", "aorta_hu", "liver_hu"],
    )
    .select_from(volumes.outerjoin(enhancement).outerjoin(phase_labels))
    .order_by(volumes.c.id)
)


def read_phase_row(connection: Connection, volume_id: int) -> PhaseRow:
    return execute_statement(connection, _SELECT_ROWS.where(volumes.c.id == volume_id), PhaseRow).fetchall()[
        0
    ]


def list_phase_rows(connection: Connection, after_id: int, limit: int) -> list[PhaseRow]:
    query = _SELECT_ROWS.where(volumes.c.id > after_id).limit(limit)
    return execute_statement(connection, query, PhaseRow).fetchall()


def is_measured(connection: Connection, volume_id: int) -> bool:
    return bool(fetch_scalar(connection, sa.select(sa.exists().where(enhancement.c.volume_id == volume_id))))


def list_unmeasured_atlas_volumes(connection: Connection) -> list[int]:
    """Only those with a stored grid."""
    has_grid, has_hu = (
        sa.exists().where(table.c.volume_id == volumes.c.id) for table in (grids, enhancement)
    )
    return fetch_column(
        connection, sa.select(volumes.c.id).where(volumes.c.role == "atlas", has_grid, ~has_hu)
    )


def write_hu(connection: Connection, volume_id: int, hu: Mapping[str, int] | None) -> None:
    """None marks the volume as not measured."""
    if hu is None:
        execute_statement(connection, enhancement.delete().filter_by(volume_id=volume_id))
    else:
        execute_statement(connection, build_upsert(enhancement, volume_id=volume_id, hu=Jsonb(dict(hu))))


def write_phase_label(connection: Connection, volume_id: int, phase: Phase | None) -> bool:
    """None keeps the stored label. Returns whether the label changed."""
    if phase is None or phase == read_phase_row(connection, volume_id).label:
        return False
    execute_statement(connection, build_upsert(phase_labels, volume_id=volume_id, phase=phase))
    return True
