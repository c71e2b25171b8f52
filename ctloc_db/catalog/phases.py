"""Keeps each stored volume's contrast phase in step with its HU and the atlas's labels."""

from functools import partial

import numpy as np

from ctloc_db.anatomy.phases import Phase
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.corrections import suspend_correction
from ctloc_db.inference.contrast import attach_phase, measure_volume
from ctloc_db.inference.model import Model
from ctloc_db.prediction.attributes import PredictedAttributes
from ctloc_db.prediction.phase_vote import PhaseClassifier
from ctloc_db.store import grids, lookups, phases, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.phases import PhaseRow


def load_classifier(connection: Connection, model: Model | None) -> PhaseClassifier:
    return PhaseClassifier(lookups.read_phase_examples(connection, not model or model.settings.starter))


def compute_changed_columns(row: PhaseRow, classifier: PhaseClassifier) -> dict[str, object]:
    """The new values of the outdated columns of `volumes`. A label takes precedence over the vote."""
    if row.hu is None and row.label is None:
        return {}
    hu = {} if row.reason or row.hu is None else row.hu
    attributes = attach_phase(PredictedAttributes(bool(row.small_view)), hu, classifier)
    columns: dict[str, object] = {
        name: getattr(attributes, name) for name in ("phase", "aorta_hu", "liver_hu")
    }
    if row.label not in (None, "unknown"):
        columns["phase"] = row.label
    return {name: value for name, value in columns.items() if value != getattr(row, name)}


def update_phase(
    connection: Connection, model: Model | None, volume_id: int, classifier: PhaseClassifier | None = None
) -> None:
    """Classifies the stored HU, and so reads no pixels."""
    with suspend_correction(connection, volume_id):
        row = phases.read_phase_row(connection, volume_id)
        if columns := compute_changed_columns(row, classifier or load_classifier(connection, model)):
            volumes.update_volume(connection, volume_id, **columns)


def update_atlas_phase(connection: Connection, model: Model | None, volume_id: int) -> None:
    """First measures the stored grid at the stored positions, if there is a grid."""
    if grids.has_grid(connection, volume_id):
        slices, hu = volumes.read_slices(connection, volume_id), None
        if np.isfinite(slices.position).any():
            read_grid = partial(grids.read_grid, connection, volume_id)
            hu = measure_volume(read_grid, slices.z_mm, slices.position * BODY_HEIGHT_MM)
        phases.write_hu(connection, volume_id, hu)
    update_phase(connection, model, volume_id)


def describe_phase_label(connection: Connection, volume_id: int, label: Phase | None) -> list[str]:
    if label in (None, "unknown") or "aorta" in (phases.read_phase_row(connection, volume_id).hu or ()):
        return []
    return ["Its phase label does not vote, as the aorta was not found between T5 and L4"]
