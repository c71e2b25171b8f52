"""Each volume's correction, the prediction that it overrides, and the ranking by doubt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import sqlalchemy as sa
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from ctloc_db.anatomy.phases import Phase
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.review import corrected_predictions, corrections
from ctloc_db.store.schema.volumes import copies, volumes
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement, fetch_column, fetch_scalar
from ctloc_db.store.volumes import StoredVolume


@dataclass(frozen=True)
class StoredCorrection:
    landmarks: dict[str, float] = field(default_factory=dict)  # the z of each
    # The (z_mm, height_mm) pairs that the map must pass through: from `landmarks`, or from an accepted map.
    anchors: list[list[float]] = field(default_factory=list)
    # The z of both ends, with None for an end outside the volume, or None for an absent organ.
    organs: dict[str, list[float | None] | None] = field(default_factory=dict)
    phase: Phase | None = None
    accepted: bool = False
    carried_from: int | None = None  # the volume for which `landmarks` were given, if it is another
    model: str | None = None  # whose prediction was reviewed

    @property
    def own_landmarks(self) -> dict[str, float]:
        return {} if self.carried_from else self.landmarks

    @property
    def is_corrected(self) -> bool:
        return bool(self.landmarks or self.organs or self.phase)


class CorrectedPrediction(NamedTuple):
    kind: str
    name: str
    predicted_mm: float | None = None
    corrected_mm: float | None = None
    predicted_phase: str | None = None


def read_correction(connection: Connection, volume_id: int) -> StoredCorrection | None:
    columns = (corrections.c[column.name] for column in fields(StoredCorrection))
    query = sa.select(*columns).where(corrections.c.volume_id == volume_id)
    return execute_statement(connection, query, StoredCorrection).fetchone()


def write_correction(connection: Connection, volume_id: int, correction: StoredCorrection) -> None:
    """Deletes the row if `correction` states nothing."""
    if not (correction.is_corrected or correction.accepted):
        execute_statement(connection, sa.delete(corrections).where(corrections.c.volume_id == volume_id))
        return
    values = {
        name: Jsonb(value) if isinstance(value, dict | list) else value
        for name, value in vars(correction).items()
    }
    execute_statement(
        connection, build_upsert(corrections, volume_id=volume_id, reviewed_at=sa.func.now(), **values)
    )


def read_overridden_prediction(connection: Connection, volume_id: int) -> dict[str, Any] | None:
    query = sa.select(corrections.c.prediction).where(corrections.c.volume_id == volume_id)
    prediction: dict[str, Any] | None = fetch_scalar(connection, query)
    return prediction


def write_overridden_prediction(
    connection: Connection, volume_id: int, prediction: Mapping[str, Any] | None
) -> None:
    statement = sa.update(corrections).where(corrections.c.volume_id == volume_id)
    execute_statement(connection, statement.values(prediction=Jsonb(prediction) if prediction else sa.null()))


def write_corrected_predictions(
    connection: Connection, volume_id: int, model: str, rows: Sequence[CorrectedPrediction]
) -> None:
    """Replaces the rows of `model`. Other models' rows are kept while their corrected value is."""
    table = corrected_predictions
    current_values = {(row.kind, row.name, row.corrected_mm) for row in rows}
    statement = sa.delete(table).where(table.c.volume_id == volume_id).returning(table)
    kept_rows = [
        row
        for row in execute_statement(connection, statement, dict).fetchall()
        if row["model"] != model and (row["kind"], row["name"], row["corrected_mm"]) in current_values
    ]
    for values in [*kept_rows, *({"volume_id": volume_id, "model": model, **row._asdict()} for row in rows)]:
        execute_statement(connection, sa.insert(table).values(values))


def get_model_name(connection: Connection, model_id: int | None) -> str | None:
    """The name and the version, which outlive the model's row."""
    row = connection.execute("SELECT name || '@' || version FROM models WHERE id = %s", [model_id]).fetchone()
    return row[0] if row else None


def list_ids_in_frame(connection: Connection, volume: StoredVolume) -> list[int]:
    """The archive volumes of the same patient, study and frame of reference, and `volume`, ascending."""
    if not (volume.study_uid and volume.frame_of_reference_uid):
        return [volume.id]
    query = sa.select(volumes.c.id).filter_by(
        role="archive",
        patient=volume.patient,
        study_uid=volume.study_uid,
        frame_of_reference_uid=volume.frame_of_reference_uid,
    )
    return sorted({volume.id, *fetch_column(connection, query)})


def find_latest_source_id(connection: Connection, volume: StoredVolume) -> int | None:
    """The volume in the frame of reference of `volume` whose own landmarks were given last."""
    query = sa.select(volumes.c.id).join(corrections).order_by(corrections.c.reviewed_at.desc())
    source_id: int | None = fetch_scalar(
        connection,
        query.where(
            volumes.c.patient == volume.patient,
            volumes.c.study_uid == (volume.study_uid or ""),
            volumes.c.frame_of_reference_uid == (volume.frame_of_reference_uid or ""),
            corrections.c.carried_from.is_(None),
            corrections.c.landmarks != sa.func.jsonb_build_object(),
        ),
    )
    return source_id


# The reasons are joined by spaces, since text loads much faster than an array.
_SELECT_DOUBTS = """
    SELECT volume_id, doubt + %s::float8 * is_at_edge::int,
           array_to_string(reasons || CASE WHEN is_at_edge THEN 'organ-at-edge' END, ' '), disagreement_mm
    FROM doubts, LATERAL (SELECT volume_id IN (
        SELECT volume_id FROM organ_ends WHERE organ = ANY(%s) AND coverage = 'unsure'
    )) AS edge (is_at_edge)
    ORDER BY 2 DESC, 1
"""


def read_doubts(
    connection: Connection, organs: Sequence[str], organ_doubt: float
) -> dict[int, tuple[int, float, str, float | None]]:
    """The id, doubt, reasons and disagreement of each volume that awaits review, the most doubtful first.

    `organ_doubt` is added if the scan may cut any of `organs`.
    """
    connection.execute("SET LOCAL jit = off; SET LOCAL work_mem = '64MB'")
    cursor = connection.execute(_SELECT_DOUBTS, [organ_doubt, list(organs)], prepare=False, binary=True)
    return {row[0]: row for row in cursor.fetchall()}


def list_reviewed_ids_at(connection: Connection, anchors: Iterable[str]) -> list[int]:
    """The corrected or accepted volumes that have a copy at any of `anchors`."""
    query = sa.select(copies.c.volume_id).join(corrections, corrections.c.volume_id == copies.c.volume_id)
    return fetch_column(connection, query.where(equals_any(copies.c.anchor, anchors)).distinct())


def summarise_corrections(connection: Connection) -> dict[str, Any]:
    """The rows of the views `review_summary` and `correction_summary` that span all manufacturers."""
    cursor = connection.cursor(row_factory=dict_row)
    query = "SELECT reviewed, accepted FROM review_summary WHERE manufacturer IS NULL AND model IS NULL"
    totals = cursor.execute(query).fetchall()[0]
    query = """SELECT model, kind, name, corrections, bias_mm::float8, mean_error_mm::float8,
                      max_error_mm::float8
               FROM correction_summary WHERE manufacturer IS NULL AND name IS NOT NULL
               ORDER BY model DESC, corrections DESC, name, kind"""
    return totals | {"corrections": cursor.execute(query).fetchall()}
