"""The locations of each volume's images."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

from psycopg.types.json import Json
from sqlalchemy import ColumnElement, delete, func, null, select, update

from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import copies
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement, fetch_column

_HAS_LOCATION = copies.c.location.is_not(None)
_LATEST_FIRST = copies.c.slice_indices.is_not(None), copies.c.seen_at.desc()  # complete copies first


@dataclass(frozen=True)
class Copy:
    volume_id: int
    anchor: str  # a keyed hash of the first image's location
    stamp: str  # a keyed hash of the files' names, sizes and modification times
    fingerprint: str  # of the images in this copy
    source: str | None  # the user's input, unmodified
    location: str | None  # an absolute path or URL; None if only the anchor is known
    slice_indices: list[int] | None  # the slices in this copy; None for all
    files: Sequence[Sequence[str] | None] | None  # per slice: the path, then any zip members
    versions: list[int] | None  # per slice: a digest of the file's size and times


def _select_copies(connection: Connection, condition: ColumnElement[bool]) -> list[Copy]:
    query = select(*(copies.c[field.name] for field in fields(Copy))).where(condition)
    return execute_statement(connection, query.order_by(*_LATEST_FIRST), Copy).fetchall()


def _build_key_condition(copy: Copy) -> ColumnElement[bool]:
    return (copies.c.volume_id == copy.volume_id) & (copies.c.anchor == copy.anchor)


def list_copies(connection: Connection, volume_id: int) -> list[Copy]:
    return _select_copies(connection, copies.c.volume_id == volume_id)


def list_by_anchor(connection: Connection, anchors: Iterable[str]) -> list[Copy]:
    return _select_copies(connection, equals_any(copies.c.anchor, anchors))


def list_in_directory(connection: Connection, directory: str) -> list[Copy]:
    return _select_copies(connection, func.starts_with(copies.c.location, directory))


def filter_located_volumes(connection: Connection, volume_ids: Iterable[int]) -> list[int]:
    """The `volume_ids` that have a copy with a location."""
    query = select(copies.c.volume_id).distinct().order_by(copies.c.volume_id)
    return fetch_column(connection, query.where(equals_any(copies.c.volume_id, volume_ids), _HAS_LOCATION))


def get_locations(connection: Connection, volume_ids: Iterable[int]) -> dict[int, tuple[str, str]]:
    """The source and location of each volume's latest copy, preferring copies whose path exists."""
    query = select(copies.c.volume_id, copies.c.source, copies.c.location).order_by(*_LATEST_FIRST)
    query = query.where(equals_any(copies.c.volume_id, volume_ids), _HAS_LOCATION)
    locations: dict[int, tuple[str, str]] = {}
    for volume_id, source, location in execute_statement(connection, query):
        if volume_id not in locations or (
            is_missing_path(locations[volume_id][1]) and not is_missing_path(location)
        ):
            locations[volume_id] = source, location
    return locations


def get_dicom_files(
    connection: Connection, slice_by_volume: Mapping[int, int]
) -> dict[int, tuple[list[str], int | None]]:
    """The file and version of one slice of each DICOM volume whose latest complete copy is in files."""
    query = """SELECT id, file, version FROM unnest(%s::int8[], %s::int4[]) AS input (id, index), LATERAL (
                   SELECT files -> index AS file, versions[index + 1] AS version FROM copies
                   WHERE volume_id = id AND location IS NOT NULL AND slice_indices IS NULL
                   ORDER BY seen_at DESC LIMIT 1) AS copy
               WHERE json_typeof(file) = 'array' AND (SELECT instance_uid IS NOT NULL FROM slices
                                                      WHERE (volume_id, slice_index) = (id, index))"""
    rows = connection.execute(query, [list(slice_by_volume), list(slice_by_volume.values())])
    return {volume_id: (file, version) for volume_id, file, version in rows}


def is_missing_path(location: str) -> bool:
    return location.startswith("/") and not os.path.exists(location)  # noqa: PTH110 (this never raises)


def write_copy(connection: Connection, copy: Copy) -> None:
    escaped_paths = {name: _escape_path(getattr(copy, name)) for name in ("source", "location")}
    values = vars(copy) | escaped_paths | {"files": Json(copy.files), "seen_at": func.clock_timestamp()}
    execute_statement(connection, build_upsert(copies, **values))


def _escape_path(path: str | None) -> str | None:
    """Escapes a path that is not valid Unicode. `files` stores the exact path as JSON."""
    return path and path.encode(errors="backslashreplace").decode()


def delete_copy(connection: Connection, copy: Copy) -> None:
    execute_statement(connection, delete(copies).where(_build_key_condition(copy)))


def clear_location(connection: Connection, copy: Copy) -> None:
    null_values = dict.fromkeys(("source", "location", "files", "versions"), null())
    execute_statement(
        connection, update(copies).where(_build_key_condition(copy)).values(stamp="", **null_values)
    )


def reset_versions(connection: Connection, volume_id: int) -> None:
    """Forces verification of the volume's copies by content, regardless of file times."""
    execute_statement(
        connection, update(copies).filter_by(volume_id=volume_id).values(stamp="", versions=null())
    )
