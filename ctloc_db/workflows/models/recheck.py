"""Removes positions stored under schemas up to 0009 for padding and for out-of-order slices."""

from time import monotonic

import numpy as np

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.predictions import write_prediction
from ctloc_db.store import raw_features, recheck, volumes
from ctloc_db.store.atlas_search import count_atlas_slices
from ctloc_db.store.database import ATLAS_LOCK, Connection, acquire_lock


def recheck_archive(context: Context, timeout_s: float) -> bool:
    """Resumes at the stored cursor, newest volume first. False if `timeout_s` elapsed before the end."""
    deadline = monotonic() + timeout_s
    while monotonic() < deadline:
        with context.database.transaction() as connection:
            acquire_lock(connection, ATLAS_LOCK, shared=True)
            if (volume_id := recheck.pop_volume_id(connection)) is None:
                return True
            _recheck_volume(context, connection, volume_id)
    return False


def _recheck_volume(context: Context, connection: Connection, volume_id: int) -> None:
    """Uses the volume's stored model. Writes only if the set of slices with a position changes."""
    volume = volumes.select_for_update(connection, volume_id)
    if volume is None or volume.role != "archive" or volume.model_id is None:
        return
    model = context.database_atlas.get_model_by_id(connection, volume.model_id)
    features = raw_features.read_features(connection, volume_id, model.descriptor_id)
    if features is None or not (model.settings.robust and count_atlas_slices(connection, model.id, 1)):
        return
    slices = volumes.read_slices(connection, volume_id)
    estimate = context.database_atlas.predict_stored_volume(model, slices.z_mm, features, connection)
    if not np.array_equal(np.isnan(estimate.height_mm), np.isnan(slices.position)):
        write_prediction(connection, model, volume_id, slices, estimate, features)
