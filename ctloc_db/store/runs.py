"""Writes and deletes evaluation runs. `analytics.py` reads them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from psycopg.types.json import Jsonb
from sqlalchemy import select

from ctloc_db.store.bulk import convert_nan_to_none, copy_rows
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.evaluation import run_organs, run_volumes, runs
from ctloc_db.store.schema.models import voters
from ctloc_db.store.schema.volumes import organ_labels, phase_labels
from ctloc_db.store.schema.volumes import volumes as volumes_table
from ctloc_db.store.statements import equals_any, execute_statement, fetch_column, fetch_scalar


@dataclass(frozen=True, kw_only=True)
class NewRun:
    method: Literal["cross-validation", "test"]
    model: str
    model_version: int | None
    settings: Mapping[str, Any]  # the descriptor's and the search's
    contexts: list[str]
    folds: int | None = None
    training_steps: int | None = None
    sweep: int | None = None
    swept: list[str]


@dataclass(frozen=True)
class RunVolume:
    scan: int
    volume_id: int | None
    fingerprint: str
    patient: str
    name: str | None
    manufacturer: str | None
    slice_thickness_mm: float | None
    fold: int | None = None
    apart: bool = False
    header_patient: str | None = None
    location: str | None = None
    true_phase: str | None = None
    predicted_phase: str | None = None


@dataclass(frozen=True)
class OrganCase:
    """A labelled organ in one stack of slices, and the model's prediction for it, if any."""

    first_slice: int
    organ: str
    truth: str  # whole, partial or absent
    true_low_z_mm: float | None  # None unless the stack contains that end
    true_high_z_mm: float | None
    verdict: str | None = None
    low_z_mm: float | None = None
    high_z_mm: float | None = None
    low_half_interval_mm: float | None = None
    high_half_interval_mm: float | None = None


@dataclass(frozen=True)
class Predictions:
    """One scan's labelled slices in one context."""

    scan: int
    context: str
    slice_index: NDArray[np.intp]
    values_mm: NDArray[np.float64]  # a row each for z, true, predicted, low and high
    between_landmarks: NDArray[np.bool_]
    reasons: NDArray[np.object_]
    votes: Sequence[NDArray[Any]]  # in the order of `_VOTE_ARRAYS`
    vertebrae: NDArray[np.object_]  # the annotated vertebra at each slice, or None
    organs: Sequence[OrganCase] = ()


_VOLUME_TYPES = {
    "run_id": "int4",
    "scan": "int4",
    "volume_id": "int8",
    **dict.fromkeys(("fingerprint", "patient", "name", "manufacturer"), "text"),
    "slice_thickness_mm": "float8",
    "fold": "int4",
    "apart": "bool",
    **dict.fromkeys(("header_patient", "location", "true_phase", "predicted_phase"), "text"),
}
_VOTE_ARRAYS = ("slice_indices", "ranks", "voters", "voter_slices", "heights_mm", "distances")
_PREDICTION_TYPES = {
    "run_id": "int4",
    "scan": "int4",
    "context": "text",
    "slice_index": "int4",
    **dict.fromkeys(("z_mm", "true_mm", "predicted_mm", "low_mm", "high_mm"), "float8"),
    "between_landmarks": "bool",
    "reason": "text",
    "vertebra": "text",
}
_ORGAN_TYPES = {
    column.name: {int: "int4", float: "float8", str: "text"}[column.type.python_type]
    for column in run_organs.c
}


def insert_run(
    connection: Connection, run: NewRun, volumes: Sequence[RunVolume], predictions: Sequence[Predictions]
) -> int:
    """Returns the run's id. Omits volumes that were deleted while the run was computed."""
    values = vars(run) | {"settings": Jsonb(run.settings)}
    run_id: int = fetch_scalar(connection, runs.insert().values(values).returning(runs.c.id))
    if run.swept and run.sweep is None:
        execute_statement(connection, runs.update().filter_by(id=run_id).values(sweep=run_id))
    id_query = select(volumes_table.c.id).where(
        equals_any(volumes_table.c.id, (volume.volume_id for volume in volumes))
    )
    existing_ids = {None, *fetch_column(connection, id_query.with_for_update(read=True, key_share=True))}
    volumes_by_scan = {volume.scan: volume for volume in volumes if volume.volume_id in existing_ids}
    rows = (
        itemgetter(*_VOLUME_TYPES)(vars(volume) | {"run_id": run_id}) for volume in volumes_by_scan.values()
    )
    copy_rows(connection, "run_volumes", _VOLUME_TYPES, rows)
    _write_predictions(
        connection, run_id, [prediction for prediction in predictions if prediction.scan in volumes_by_scan]
    )
    return run_id


def _write_predictions(connection: Connection, run_id: int, predictions: Sequence[Predictions]) -> None:
    rows = (
        (run_id, prediction.scan, prediction.context, *row)
        for prediction in predictions
        for row in zip(
            prediction.slice_index.tolist(),
            *map(convert_nan_to_none, prediction.values_mm),
            prediction.between_landmarks.tolist(),
            prediction.reasons,
            prediction.vertebrae,
            strict=True,
        )
    )
    copy_rows(connection, "predictions", _PREDICTION_TYPES, rows)
    cases = (
        itemgetter(*_ORGAN_TYPES)(
            vars(case) | {"run_id": run_id, "scan": prediction.scan, "context": prediction.context}
        )
        for prediction in predictions
        for case in prediction.organs
    )
    copy_rows(connection, "run_organs", _ORGAN_TYPES, cases)
    columns = ", ".join(("run_id", "scan", "context", *_VOTE_ARRAYS))
    with connection.cursor().copy(f"COPY run_votes ({columns}) FROM STDIN") as copy:
        for prediction in predictions:
            copy.write_row(
                (run_id, prediction.scan, prediction.context, *map(_format_array, prediction.votes))
            )


def _format_array(values: NDArray[Any]) -> str:
    """Several times faster than the driver, which adapts a list's elements one by one."""
    return "{" + json.dumps(values.tolist())[1:-1] + "}"


def analyse_tables(connection: Connection) -> None:
    connection.execute("ANALYZE runs, run_volumes, predictions")


def delete_runs(connection: Connection, run_ids: Sequence[int]) -> None:
    execute_statement(connection, runs.delete().where(equals_any(runs.c.id, run_ids)))


def delete_predictions(
    connection: Connection, patients: Sequence[str] = (), fingerprints: Sequence[str] = ()
) -> int:
    """Deletes the predictions of `patients` and `fingerprints` from all runs. Returns the scan count."""
    columns = run_volumes.c
    is_patient_match = equals_any(columns.patient, patients) | equals_any(columns.header_patient, patients)
    statement = run_volumes.delete().where(is_patient_match | equals_any(columns.fingerprint, fingerprints))
    return len(set(fetch_column(connection, statement.returning(columns.fingerprint))))


def get_unstored_scans(connection: Connection, run_id: int) -> dict[int, tuple[str, str]]:
    """The location and fingerprint of each scan of the run that is not a stored volume, by scan number."""
    query = select(*run_volumes.c["scan", "location", "fingerprint"]).filter_by(run_id=run_id)
    rows = execute_statement(connection, query.where(run_volumes.c.location.is_not(None)))
    return {scan: (location, fingerprint) for scan, location, fingerprint in rows}


def get_voting_patients(connection: Connection, model_id: int) -> set[str]:
    # A starter volume with a `vector_count` of 0 is one that the model excludes.
    has_other_labels = (volumes_table.c.origin != "starter") & volumes_table.c.id.in_(
        select(organ_labels.c.volume_id).union(select(phase_labels.c.volume_id))
    )
    query = (
        select(volumes_table.c.patient)
        .join(voters)
        .where(voters.c.model_id == model_id, (voters.c.vector_count > 0) | has_other_labels)
    )
    return set(fetch_column(connection, query))
