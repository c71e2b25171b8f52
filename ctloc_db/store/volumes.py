"""Volumes with their slices and annotations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import datetime

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from ctloc_db.anatomy.labels import Annotation
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.results import Origin, Role
from ctloc_db.store.bulk import convert_nan_to_none, copy_rows
from ctloc_db.store.database import ID_RANGE, Connection
from ctloc_db.store.schema.volumes import annotations, slices, spans, turns, volumes
from ctloc_db.store.statements import equals_any, execute_statement, fetch_column, fetch_scalar


@dataclass(frozen=True, kw_only=True)
class PatientHashes:
    """The keyed hashes that identify a volume's patient."""

    patient: str  # shared by one person's volumes, as resolved at ingestion
    header_patient: str | None = None  # the header's issuer and id, unless that is a placeholder
    bare_patient: str | None = None  # the header's id without its issuer
    demographics: list[str | None] | None = None  # name, birth date and sex
    resolved_patient: str | None = None  # replaces header_patient if the demographics split or join ids
    stated_patient: str | None = None  # the id from a landmark table, if it differs from the header's
    stated_with: str | None = None  # shared by the scans that one table lists under one id

    @property
    def header_person(self) -> str | None:
        """The patient according to the DICOM header, regardless of any landmark table."""
        return self.resolved_patient or self.header_patient

    @property
    def patient_hashes(self) -> PatientHashes:
        return PatientHashes(**{field.name: getattr(self, field.name) for field in fields(PatientHashes)})


@dataclass(frozen=True, kw_only=True)
class NewVolume(PatientHashes):
    fingerprint: str
    role: Role
    origin: Origin
    slice_count: int
    name: str | None = None
    study_uid: str | None = None
    series_uid: str | None = None
    frame_of_reference_uid: str | None = None
    manufacturer: str | None = None
    body_part_examined: str | None = None
    slice_thickness_mm: float | None = None
    centre_x_mm: float = 0.0
    centre_y_mm: float = 0.0


@dataclass(frozen=True, kw_only=True)
class StoredVolume(NewVolume):
    id: int
    extent: object  # the positions covered; None if it has none
    model_id: int | None
    reason: str | None
    organs_sought: list[str] | None  # None until a model that detects organs has processed the volume
    label_digest: int | None  # of the organ labels that voted
    added_at: datetime
    warnings: list[str]
    corrected: bool

    @property
    def has_predicted_positions(self) -> bool:
        """True in the archive, and for an atlas volume that has organ labels but no landmarks."""
        return self.role == "archive" or self.model_id is not None


@dataclass(frozen=True)
class Slices:
    """A volume's slices in ascending z. Missing positions and intervals are NaN."""

    z_mm: NDArray[np.float64]
    position: NDArray[np.float64]
    low_mm: NDArray[np.float64]
    high_mm: NDArray[np.float64]
    instance_uids: Sequence[str | None]
    frames: Sequence[int | None]
    exclusion_reasons: Sequence[str | None] | None = None


_HAS_PREDICTED_POSITIONS = (volumes.c.role == "archive") | volumes.c.model_id.is_not(None)
_SELECT_VOLUMES = sa.select(*(volumes.c[field.name] for field in fields(StoredVolume))).order_by(volumes.c.id)


def _select_volumes(connection: Connection, *conditions: sa.ColumnElement[bool]) -> list[StoredVolume]:
    return execute_statement(connection, _SELECT_VOLUMES.where(*conditions), StoredVolume).fetchall()


def update_volume(connection: Connection, volume_id: int, **values: object) -> None:
    execute_statement(connection, sa.update(volumes).where(volumes.c.id == volume_id).values(values))


def _delete_volume_rows(connection: Connection, table: sa.Table, volume_id: int) -> None:
    execute_statement(connection, sa.delete(table).where(table.c.volume_id == volume_id))


def get_volume(connection: Connection, volume_id: int) -> StoredVolume | None:
    return (
        next(iter(_select_volumes(connection, volumes.c.id == volume_id)), None)
        if int(volume_id) in ID_RANGE
        else None
    )


def select_for_update(connection: Connection, volume_id: int) -> StoredVolume | None:
    """Like `get_volume`, and locks the row against other writers until the transaction ends."""
    query = _SELECT_VOLUMES.where(volumes.c.id == volume_id).with_for_update(key_share=True)
    return execute_statement(connection, query, StoredVolume).fetchone()


def list_by_fingerprint(connection: Connection, *fingerprints: str) -> list[StoredVolume]:
    """Several patients can share a fingerprint, as with a pseudonymised copy and its original."""
    return _select_volumes(connection, equals_any(volumes.c.fingerprint, fingerprints))


def list_by_series(connection: Connection, series_uid: str) -> list[StoredVolume]:
    return _select_volumes(connection, volumes.c.series_uid == series_uid)


def list_by_patient(connection: Connection, patients: Iterable[str]) -> list[StoredVolume]:
    return _select_volumes(connection, equals_any(volumes.c.patient, patients))


def list_by_header_patient(connection: Connection, hashes: Iterable[str]) -> list[StoredVolume]:
    return _select_volumes(connection, equals_any(volumes.c.header_patient, hashes))


def list_by_bare_id(connection: Connection, hashes: Iterable[str | None]) -> list[StoredVolume]:
    """The volumes whose header id is in `hashes`, under any issuer."""
    return _select_volumes(connection, _has_id(hashes))


def list_hashes_by_id(
    connection: Connection, hashes: PatientHashes, excluded_id: int | None
) -> list[PatientHashes]:
    """The distinct `PatientHashes` of the volumes with the same id as `hashes`, under any issuer."""
    columns = volumes.c["header_patient", "resolved_patient", "demographics"]
    query = sa.select(sa.func.min(volumes.c.patient).label("patient"), *columns).group_by(*columns)
    query = query.where(
        _has_id([hashes.bare_patient, hashes.header_patient]), volumes.c.id != (excluded_id or 0)
    )
    return execute_statement(connection, query.order_by(sa.func.min(volumes.c.id)), PatientHashes).fetchall()


def _has_id(hashes: Iterable[str | None]) -> sa.ColumnElement[bool]:
    """Volumes of schema 0004 have no `bare_patient`."""
    hashes = list(hashes)
    return equals_any(volumes.c.bare_patient, hashes) | equals_any(volumes.c.header_patient, hashes)


def count_without_bare_id(connection: Connection) -> int:
    conditions = (
        volumes.c.bare_patient.is_(None),
        volumes.c.header_patient.is_not(None),
        volumes.c.origin == "site",
    )
    return int(fetch_scalar(connection, sa.select(sa.func.count()).where(*conditions)))


def list_by_stated_patient(connection: Connection, stated_patient: str) -> list[StoredVolume]:
    return _select_volumes(connection, volumes.c.role == "atlas", volumes.c.stated_patient == stated_patient)


def list_archive_ids(
    connection: Connection, after_id: int, limit: int, condition: sa.ColumnElement[bool] | None = None
) -> list[int]:
    query = sa.select(volumes.c.id).order_by(volumes.c.id).limit(limit)
    query = query.where(_HAS_PREDICTED_POSITIONS, volumes.c.id > after_id)
    return fetch_column(connection, query if condition is None else query.where(condition))


def count_by_model(connection: Connection, model_id: int) -> int:
    return int(fetch_scalar(connection, sa.select(sa.func.count()).where(volumes.c.model_id == model_id)))


def count_by_other_models(connection: Connection, model_id: int) -> int:
    query = sa.select(sa.func.count()).where(volumes.c.model_id != model_id)
    return int(fetch_scalar(connection, query))


def list_volumes(
    connection: Connection, role: Role | None = None, after_id: int = 0, limit: int | None = None
) -> list[StoredVolume]:
    query = _SELECT_VOLUMES.where(volumes.c.id > after_id, volumes.c.role == role if role else sa.true())
    return execute_statement(connection, query.limit(limit), StoredVolume).fetchall()


def get_height_spans_mm(
    connection: Connection, volume_ids: Sequence[int]
) -> dict[int, list[tuple[float, float]]]:
    """The lowest and highest height of each volume's spans, in descending order."""
    low, high = (sa.cast(bound(spans.c.extent), sa.Double) for bound in (sa.func.lower, sa.func.upper))
    query = sa.select(spans.c.volume_id, low, high).where(equals_any(spans.c.volume_id, volume_ids))
    spans_by_volume: dict[int, list[tuple[float, float]]] = {volume_id: [] for volume_id in volume_ids}
    for volume_id, lowest, highest in execute_statement(connection, query.order_by(high.desc())):
        spans_by_volume[volume_id].append(
            (round(lowest * BODY_HEIGHT_MM, 1), round(highest * BODY_HEIGHT_MM, 1))
        )
    return spans_by_volume


def insert_volume(connection: Connection, volume: NewVolume, volume_slices: Slices | None = None) -> int:
    """If `volume_slices` is None, the caller must write the slices in the same transaction."""
    volume_id: int = fetch_scalar(connection, sa.insert(volumes).values(vars(volume)).returning(volumes.c.id))
    if volume_slices:
        write_slices(connection, volume_id, volume_slices)
    return volume_id


def promote_to_atlas(connection: Connection, volume_id: int) -> None:
    update_volume(connection, volume_id, role="atlas")


def write_patient_hashes(connection: Connection, volume_id: int, hashes: PatientHashes) -> None:
    update_volume(connection, volume_id, **vars(hashes))


def delete_volumes(connection: Connection, volume_ids: Iterable[int]) -> None:
    """Cascades to all rows that reference the volumes."""
    execute_statement(connection, sa.delete(volumes).where(equals_any(volumes.c.id, volume_ids)))


def write_slices(
    connection: Connection,
    volume_id: int,
    new_slices: Slices,
    model_id: int | None = None,
    reason: str | None = None,
) -> None:
    """Replaces a volume's slices. `model_id` is the model that predicted the positions; None for labels."""
    _delete_volume_rows(connection, slices, volume_id)
    types = {"volume_id": "int8", "slice_index": "int4", "instance_uid": "text", "frame": "int4"}
    types |= dict.fromkeys(("z_mm", "position", "low_mm", "high_mm"), "float8") | {"exclusion_reason": "text"}
    float_columns = map(
        convert_nan_to_none, (new_slices.z_mm, new_slices.position, new_slices.low_mm, new_slices.high_mm)
    )
    reasons = new_slices.exclusion_reasons or [None] * len(new_slices.z_mm)
    rows = enumerate(zip(new_slices.instance_uids, new_slices.frames, *float_columns, reasons, strict=True))
    copy_rows(connection, "slices", types, ((volume_id, index, *row) for index, row in rows))
    positions = new_slices.position[np.isfinite(new_slices.position)]
    extent = sa.literal(
        f"[{positions.min():.15g},{positions.max():.15g}]" if len(positions) else None, sa.Text
    )
    update_volume(
        connection, volume_id, model_id=model_id, reason=reason, extent=extent.cast(volumes.c.extent.type)
    )


def read_slices(connection: Connection, volume_id: int) -> Slices:
    columns = slices.c["z_mm", "position", "low_mm", "high_mm", "instance_uid", "frame", "exclusion_reason"]
    query = sa.select(*columns).where(slices.c.volume_id == volume_id).order_by(slices.c.slice_index)
    rows = execute_statement(connection, query).fetchall()
    z_mm, position, low_mm, high_mm = np.array([row[:4] for row in rows], np.float64).reshape(-1, 4).T
    return Slices(z_mm, position, low_mm, high_mm, *([row[index] for row in rows] for index in (4, 5, 6)))


def read_quarter_turns(connection: Connection, volume_id: int) -> int:
    return int(
        fetch_scalar(connection, sa.select(turns.c.quarter_turns).where(turns.c.volume_id == volume_id)) or 0
    )


def write_quarter_turns(connection: Connection, volume_id: int, quarter_turns: int) -> None:
    _delete_volume_rows(connection, turns, volume_id)
    if quarter_turns:
        execute_statement(
            connection, sa.insert(turns).values(volume_id=volume_id, quarter_turns=quarter_turns)
        )


def write_annotations(connection: Connection, volume_id: int, new_annotations: Sequence[Annotation]) -> None:
    _delete_volume_rows(connection, annotations, volume_id)
    types = {"volume_id": "int8", "z_mm": "float8", "position": "float8", "landmark": "text"}
    rows = {
        (annotation.z_mm, annotation.position): (
            volume_id,
            annotation.z_mm,
            annotation.position,
            annotation.landmark,
        )
        for annotation in new_annotations
    }
    copy_rows(connection, "annotations", types, rows.values())


def read_annotations(connection: Connection, volume_id: int) -> list[Annotation]:
    query = sa.select(*annotations.c["z_mm", "position", "landmark"]).order_by(
        *annotations.c["z_mm", "position"]
    )
    return execute_statement(
        connection, query.where(annotations.c.volume_id == volume_id), Annotation
    ).fetchall()


def would_lose_landmarks(connection: Connection, old_id: int, new_id: int) -> bool:
    """Whether volume `old_id` has annotations and `new_id`, which would replace it, has none."""
    return bool(read_annotations(connection, old_id)) and not read_annotations(connection, new_id)


def get_public_names(connection: Connection, volume_ids: Iterable[int]) -> dict[int, str | None]:
    return dict(
        execute_statement(
            connection, sa.select(*volumes.c["id", "name"]).where(equals_any(volumes.c.id, volume_ids))
        )
    )


def analyse_tables(connection: Connection) -> None:
    """Updates planner statistics after a bulk load, without waiting for autovacuum."""
    connection.execute("ANALYZE volumes, slices, voters")
