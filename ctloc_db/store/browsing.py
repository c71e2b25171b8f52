"""Lists the volumes that the viewer can display."""

import re
from collections.abc import Sequence
from typing import Literal

import sqlalchemy as sa

from ctloc_db.store.database import ID_RANGE, Connection
from ctloc_db.store.schema.volumes import copies, details, grids, volumes
from ctloc_db.store.statements import equals_any, fetch_column

VolumeFilter = Literal["unplaced", "atlas"]
_NUMBERED_COLUMNS = {
    "volume": volumes.c.id,
    "series": details.c.series_number,
    "acq": details.c.acquisition_number,
}
_TERM_PATTERN = re.compile(
    rf"(?P<field>{'|'.join(_NUMBERED_COLUMNS)})\.?\s+(?P<number>\d+)(?!\S)|[^\s·]+", re.IGNORECASE
)


def list_newest_volume_ids(
    connection: Connection,
    volume_ids: Sequence[int],
    volume_filter: VolumeFilter | None,
    search_text: str,
    before_id: int | None,
    limit: int,
) -> list[int]:
    """Volumes with a located copy or a grid.

    Each word of `search_text` must match the id, patient hash, date, series number, description or path.
    A part of a label, such as "series 103", is one term.
    """

    def build_exists(table: sa.Table, *conditions: sa.ColumnElement[bool]) -> sa.Exists:
        return sa.exists().where(table.c.volume_id == volumes.c.id, *conditions)

    query = sa.select(volumes.c.id).where(
        build_exists(copies, copies.c.location.is_not(None)) | build_exists(grids)
    )
    if volume_ids:
        query = query.where(
            equals_any(volumes.c.id, (volume_id for volume_id in volume_ids if volume_id in ID_RANGE))
        )
    if volume_filter:
        query = query.where(
            volumes.c.role == "atlas" if volume_filter == "atlas" else volumes.c.extent.is_(None)
        )
    if before_id:
        query = query.where(volumes.c.id < before_id)
    tags = sa.func.concat(details.c.study_date, " ", details.c.series_description, type_=sa.Text)

    def match_word(word: str) -> sa.ColumnElement[bool]:
        return (
            (sa.cast(volumes.c.id, sa.Text) == word)
            | volumes.c.patient.startswith(word, autoescape=True)
            | build_exists(details, tags.icontains(word, autoescape=True))
            | build_exists(details, sa.cast(details.c.series_number, sa.Text) == word)
            | build_exists(copies, copies.c.location.icontains(word, autoescape=True))
        )

    for term in _TERM_PATTERN.finditer(search_text):
        condition = match_word(term[0])
        if term["field"]:
            column = _NUMBERED_COLUMNS[term["field"].lower()]
            is_equal = sa.cast(column, sa.Text) == term["number"]
            condition |= is_equal if column.table is volumes else build_exists(details, is_equal)
        query = query.where(condition)
    return fetch_column(connection, query.order_by(volumes.c.id.desc()).limit(limit), prepare=False)
