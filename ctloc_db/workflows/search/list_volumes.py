"""Lists the stored volumes."""

from collections.abc import Iterator, Sequence
from typing import Any

from ctloc_db.anatomy.regions import format_spans
from ctloc_db.catalog.context import Context
from ctloc_db.errors import UsageError
from ctloc_db.results import Role, VolumeInfo
from ctloc_db.store import copies, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import StoredVolume

_PAGE_SIZE = 2000


def list_volumes(context: Context, role: Role | None) -> Iterator[VolumeInfo]:
    if role not in (None, "atlas", "archive"):
        raise UsageError("`role` must be atlas or archive.")
    after = 0
    while True:
        with context.database.snapshot() as connection:
            page = build_volume_infos(connection, volumes.list_volumes(connection, role, after, _PAGE_SIZE))
        if not page:
            return
        yield from page
        after = page[-1].volume


def build_volume_infos(connection: Connection, stored_volumes: Sequence[StoredVolume]) -> list[VolumeInfo]:
    overviews = get_overviews(connection, [volume.id for volume in stored_volumes])
    for volume in stored_volumes:
        overviews[volume.id]["source"] = overviews[volume.id]["source"] or volume.name
        if volume.reason:
            overviews[volume.id]["summary"] += f" ({volume.reason})"
    return [
        VolumeInfo(
            volume.id,
            volume.role,
            volume.origin,
            volume.patient,
            volume.series_uid,
            volume.slice_count,
            **overviews[volume.id],
            warnings=volume.warnings,
            corrected=volume.corrected,
        )
        for volume in stored_volumes
    ]


def get_overviews(connection: Connection, volume_ids: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Returns the source, location and anatomical summary fields that listings and matches share."""
    locations = copies.get_locations(connection, volume_ids)
    return {
        volume_id: dict(zip(("source", "location"), locations.get(volume_id, (None, None)), strict=True))
        | {
            "summary": format_spans(spans) or "not placed",
            "lowest_mm": min((low for low, _ in spans), default=None),
            "highest_mm": max((high for _, high in spans), default=None),
        }
        for volume_id, spans in volumes.get_height_spans_mm(connection, volume_ids).items()
    }
