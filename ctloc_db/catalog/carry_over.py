"""Carries a volume's corrected landmarks over to the study's other volumes in its frame of reference."""

from dataclasses import replace

import numpy as np

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.corrections import replace_correction
from ctloc_db.errors import WarningCode
from ctloc_db.prediction.corrected_estimate import interpolate_heights
from ctloc_db.prediction.series_fit import Floats
from ctloc_db.store import corrections, volumes
from ctloc_db.store.corrections import StoredCorrection
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import StoredVolume

_MAX_DISTANCE_MM = 50.0  # between two volumes that do not overlap
_MAX_SHIFT_MM = 100.0  # if only the carried correction were larger, the shared UID would be false
_GEOMETRY_WARNINGS = {WarningCode.SPACING_CORRECTED, WarningCode.UPSIDE_DOWN}


def carry_landmarks(connection: Connection, source: StoredVolume, target: StoredVolume) -> str | None:
    """Corrects `target` with the landmarks of `source`. Returns the obstacle if it does not."""
    correction = corrections.read_correction(connection, target.id) or StoredCorrection()
    if correction.own_landmarks or correction.accepted:
        return "it was reviewed itself"
    if target.reason:
        return "it has no positions"
    z_mm, height_mm, predicted_mm = _read_heights(connection, source.id)
    target_z_mm, _, target_predicted_mm = _read_heights(connection, target.id)
    landmarks = (corrections.read_correction(connection, source.id) or StoredCorrection()).landmarks
    # A landmark outside `target` acts at its nearer end, where both maps then agree.
    anchor_z_mm = np.unique(np.clip(list(landmarks.values()), target_z_mm[0], target_z_mm[-1]))
    if np.abs(anchor_z_mm - anchor_z_mm.clip(z_mm[0], z_mm[-1])).max() > _MAX_DISTANCE_MM:
        return "it covers another part of the body"
    anchor_mm = interpolate_heights(z_mm, height_mm, anchor_z_mm)
    shift_mm = anchor_mm - interpolate_heights(target_z_mm, target_predicted_mm, anchor_z_mm)
    source_shift_mm = np.interp(anchor_z_mm, z_mm, np.nan_to_num(height_mm - predicted_mm))
    has_other_geometry = _GEOMETRY_WARNINGS & (set(source.warnings) ^ set(target.warnings))
    if has_other_geometry or np.abs([shift_mm, shift_mm - source_shift_mm]).min(0).max() > _MAX_SHIFT_MM:
        return "its z coordinates do not match"
    carried = replace(
        correction,
        landmarks=landmarks,
        anchors=np.c_[anchor_z_mm, anchor_mm].tolist(),
        carried_from=source.id,
        model=correction.model or corrections.get_model_name(connection, target.model_id),
    )
    replace_correction(connection, target.id, carried)
    return None


def inherit_landmarks(connection: Connection, volume_id: int) -> list[str]:
    """Corrects a new volume if its frame of reference has been corrected. Returns a note if it does."""
    target = volumes.get_volume(connection, volume_id)
    source_id = target and corrections.find_latest_source_id(connection, target)
    if not (target and source_id and (source := volumes.get_volume(connection, source_id))):
        return []
    source_uids, uids = (volumes.read_slices(connection, key).instance_uids for key in (source_id, volume_id))
    is_altered_copy = not set(source_uids).isdisjoint(uids)
    if is_altered_copy or carry_landmarks(connection, source, target):
        return []
    return [f"The correction of volume {source_id} was carried over"]


def _read_heights(connection: Connection, volume_id: int) -> tuple[Floats, Floats, Floats]:
    """The z, the current height and the predicted height of each slice that has a position."""
    slices = volumes.read_slices(connection, volume_id)
    prediction = corrections.read_overridden_prediction(connection, volume_id)
    predicted = np.array(prediction["slices"]["position"], float) if prediction else slices.position
    has_position = np.isfinite(slices.position)
    return (
        slices.z_mm[has_position],
        slices.position[has_position] * BODY_HEIGHT_MM,
        predicted[has_position] * BODY_HEIGHT_MM,
    )
