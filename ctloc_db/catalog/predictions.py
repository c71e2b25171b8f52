"""Writes a volume's prediction to the store. Any correction of the volume is applied again."""

import numpy as np

from ctloc_db.catalog.corrections import suspend_correction
from ctloc_db.catalog.estimate_rows import ATTRIBUTE_NAMES, make_organ_rows, replace_positions
from ctloc_db.catalog.phases import update_phase
from ctloc_db.imaging.voxels.block import HEADER_NOTES
from ctloc_db.inference.model import Model, StoredModel
from ctloc_db.inference.warnings import list_warnings
from ctloc_db.prediction.corrected_estimate import override_organs
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.store import organ_labels, organs, vectors, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.rows import Features
from ctloc_db.store.volumes import Slices

VECTOR_STEP_MM = 10.0  # sufficient to find a similar scan; its features then give the exact slice


def write_prediction(
    connection: Connection,
    model: StoredModel,
    volume_id: int,
    slices: Slices,
    estimate: PositionEstimate,
    features: Features,
    header_warnings: list[str] | None = None,
) -> None:
    """Stores a volume's positions, warnings, organs, attributes and search vectors.

    The rotation must be stored first. If `header_warnings` is None, the stored ones are kept.
    """
    slices = replace_positions(slices, estimate)
    with suspend_correction(connection, volume_id):
        volumes.write_slices(connection, volume_id, slices, model.id, estimate.refusal)
        if header_warnings is None:
            stored_warnings = organs.read_attributes(connection, volume_id, ["warnings"])["warnings"]
            header_warnings = [code for code in stored_warnings if code in HEADER_NOTES]
        quarter_turns = volumes.read_quarter_turns(connection, volume_id)
        warnings = list_warnings(header_warnings, slices.z_mm, estimate, quarter_turns)
        volumes.update_volume(connection, volume_id, warnings=warnings)
        write_organs_and_attributes(connection, model, volume_id, estimate)
    # Earlier models' vectors stay until the model is dropped, which leaves no dead rows in an index.
    if not vectors.has_archive_vectors(connection, model.id, volume_id):
        rows = sample_slices(slices.z_mm[features.slice_indices], VECTOR_STEP_MM, np.inf)
        projected = model.compute_vectors(features.values)[rows]
        vectors.write_vectors(
            connection, "archive_vectors", model.id, volume_id, features.slice_indices[rows], projected
        )


def write_organs_and_attributes(
    connection: Connection, model: Model, volume_id: int, estimate: PositionEstimate
) -> None:
    """A volume's own labels take precedence. A model without organ detection keeps the stored organs."""
    with suspend_correction(connection, volume_id):
        if estimate.refusal:
            clear_organs_and_attributes(connection, volume_id)
        elif estimate.organs is not None:
            if labels := organ_labels.read_organ_labels(connection, volume_id):
                ends_by_organ = {organ: (label.low_z_mm, label.high_z_mm) for organ, label in labels.items()}
                estimate = override_organs(
                    volumes.read_slices(connection, volume_id).z_mm, estimate, ends_by_organ
                )
            organs.write_organ_rows(
                connection,
                volume_id,
                estimate.organs_sought,
                make_organ_rows(estimate.organs or {}),
                label_digest=estimate.label_digest,
                **vars(estimate.attributes),
            )
        update_phase(connection, model, volume_id)


def clear_organs_and_attributes(connection: Connection, volume_id: int) -> None:
    with suspend_correction(connection, volume_id):
        organs.write_organ_rows(connection, volume_id, None, (), **dict.fromkeys(ATTRIBUTE_NAMES))
