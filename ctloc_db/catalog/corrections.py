"""Applies a volume's correction to its stored prediction.

The corrected values replace the predicted ones in `slices`, `organ_ends` and `volumes`, so readers need no
code for corrections. Every writer of those values runs inside `suspend_correction`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ctloc_db.anatomy.phases import parse_phase
from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.catalog.estimate_rows import make_organ_rows, read_estimate, replace_positions
from ctloc_db.errors import WarningCode
from ctloc_db.prediction.corrected_estimate import anchor_estimate, interpolate_heights, override_organs
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import Floats
from ctloc_db.store import corrections, organ_labels, organs, phases, volumes
from ctloc_db.store.bulk import convert_nan_to_none
from ctloc_db.store.corrections import CorrectedPrediction, StoredCorrection
from ctloc_db.store.database import Connection

_POSITION_FIELDS = ("position", "low_mm", "high_mm")


@contextmanager
def suspend_correction(connection: Connection, volume_id: int) -> Iterator[None]:
    """Restores the prediction for the block, and then corrects whatever the block has written. Reentrant."""
    was_applied = _restore_prediction(connection, volume_id)
    yield
    if was_applied:
        _apply_correction(connection, volume_id)


def replace_correction(connection: Connection, volume_id: int, correction: StoredCorrection) -> None:
    """The caller must hold the volume's row lock. An empty `correction` restores the prediction."""
    _restore_prediction(connection, volume_id)
    corrections.write_correction(connection, volume_id, correction)
    _apply_correction(connection, volume_id)


def correct_estimate(
    z_mm: Floats, estimate: PositionEstimate, correction: StoredCorrection
) -> PositionEstimate:
    estimate = anchor_estimate(z_mm, estimate, correction.anchors, correction.landmarks.values())
    if correction.phase:
        estimate = replace(
            estimate, attributes=replace(estimate.attributes, phase=parse_phase(correction.phase))
        )
    return override_organs(z_mm, estimate, correction.organs)


def _apply_correction(connection: Connection, volume_id: int) -> None:
    correction = corrections.read_correction(connection, volume_id)
    if not (correction and (volume := volumes.get_volume(connection, volume_id))):
        return
    slices = volumes.read_slices(connection, volume_id)
    predicted = read_estimate(connection, volume, slices)
    phase = organs.read_attributes(connection, volume_id, ["phase"]).get("phase")
    prediction: dict[str, Any] = {
        "slices": {name: convert_nan_to_none(getattr(slices, name)) for name in _POSITION_FIELDS},
        "exclusion_reasons": slices.exclusion_reasons,
        "reason": volume.reason,
        "organ_rows": make_organ_rows(predicted.organs or {}),
        "columns": {"organs_sought": volume.organs_sought, "phase": phase, "warnings": volume.warnings},
    }
    corrections.write_overridden_prediction(connection, volume_id, prediction)
    if volume.role == "archive" and (model_name := corrections.get_model_name(connection, volume.model_id)):
        rows = _compare_prediction(slices.z_mm, predicted, correction)
        corrections.write_corrected_predictions(connection, volume_id, model_name, rows)

    if volume.role == "atlas":
        correction = _prefer_labels(connection, volume_id, correction)
    estimate = correct_estimate(slices.z_mm, predicted, correction)
    if correction.anchors and volume.model_id:  # without a model, the positions are the atlas's labels
        volumes.write_slices(connection, volume_id, replace_positions(slices, estimate), volume.model_id)
    organs.write_organ_rows(
        connection,
        volume_id,
        sorted({*(volume.organs_sought or ()), *correction.organs})
        if correction.organs
        else volume.organs_sought,
        make_organ_rows(estimate.organs or {}),
        phase=correction.phase or phase,
        warnings=[
            code for code in volume.warnings if code != WarningCode.RIVAL_COUNT or not correction.landmarks
        ],
        corrected=correction.is_corrected,
    )


def _prefer_labels(connection: Connection, volume_id: int, correction: StoredCorrection) -> StoredCorrection:
    """A volume may have been labelled again since it entered the atlas."""
    labels = organ_labels.read_organ_labels(connection, volume_id)
    ends = {name: [*vars(labels[name]).values()] for name in labels.keys() & correction.organs.keys()}
    phase = correction.phase and (phases.read_phase_row(connection, volume_id).label or correction.phase)
    return replace(correction, organs=correction.organs | ends, phase=phase)


def _restore_prediction(connection: Connection, volume_id: int) -> bool:
    """Returns whether a correction was applied."""
    prediction = corrections.read_overridden_prediction(connection, volume_id)
    if not (prediction and (volume := volumes.get_volume(connection, volume_id))):
        return False
    if volume.model_id:
        arrays: dict[str, Any] = {name: np.array(row, float) for name, row in prediction["slices"].items()}
        slices = replace(
            volumes.read_slices(connection, volume_id),
            **arrays,
            exclusion_reasons=prediction["exclusion_reasons"],
        )
        volumes.write_slices(connection, volume_id, slices, volume.model_id, prediction["reason"])
    organs.write_organ_rows(
        connection, volume_id, rows=prediction["organ_rows"], **prediction["columns"], corrected=False
    )
    corrections.write_overridden_prediction(connection, volume_id, None)
    return True


def _compare_prediction(
    z_mm: Floats, predicted: PositionEstimate, correction: StoredCorrection
) -> list[CorrectedPrediction]:
    """A value that the model did not predict has a `predicted_mm` of None."""
    rows = []
    for name, landmark_z_mm in correction.own_landmarks.items():
        height_mm = None
        if not predicted.refusal:
            height_mm = interpolate_heights(z_mm, predicted.height_mm, np.array([landmark_z_mm])).item()
        rows.append(CorrectedPrediction("landmark", name, height_mm, LANDMARK_HEIGHTS_MM[name]))
    corrected_organs = override_organs(z_mm, predicted, correction.organs).organs or {}
    for name in correction.organs:
        for end in ("low", "high"):
            ends = (
                getattr(found.get(name), end, None) for found in (predicted.organs or {}, corrected_organs)
            )
            rows.append(CorrectedPrediction(f"organ_{end}", name, *(end and end.z_mm for end in ends)))
    if correction.phase:
        rows.append(
            CorrectedPrediction("phase", correction.phase, predicted_phase=predicted.attributes.phase)
        )
    return rows
