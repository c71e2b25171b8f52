"""Updates the archive for a new default model or new organ labels, from stored features or from copies."""

from collections import Counter
from typing import Literal

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.predictions import write_prediction
from ctloc_db.catalog.stored_volume import open_volume
from ctloc_db.errors import CtlocError
from ctloc_db.inference.model import StoredModel
from ctloc_db.results import Applied
from ctloc_db.store import models, organs, phases, raw_features, recheck, settings, vectors, volumes
from ctloc_db.store.database import ATLAS_LOCK, Connection, acquire_lock
from ctloc_db.workflows.ingest.atlas_organs import find_atlas_organs, get_organ_state
from ctloc_db.workflows.ingest.index import run_archive_inference
from ctloc_db.workflows.models.apply_phases import apply_phases
from ctloc_db.workflows.models.recheck import recheck_archive

BATCH_VOLUMES = 200
_RECHECK_TIMEOUT_S = 30.0  # for each batch
# Setting key: the id of the last model, and the digest of the labels, that were applied to the whole archive.
_APPLIED_MODEL_KEY = "applied_model"
_STARTED_MODEL_KEY = "started_model"  # the same when the last pass began, since labels can change during one


def apply_default(context: Context, *, everything: bool = False, read: bool = True) -> Applied:
    """Uses one transaction per volume, so that an interrupted run can resume."""
    model, after, counts = context.get_model(), 0, Counter[str]()
    while (
        last_id := apply_to_batch(context, model, after, counts, everything=everything, read=read)
    ) is not None:
        after = last_id
    return Applied(f"{model.name}@{model.version}", counts["placed"], counts["need-indexing"])


def apply_to_batch(
    context: Context,
    model: StoredModel,
    after: int,
    counts: Counter[str],
    *,
    everything: bool,
    read: bool = True,
) -> int | None:
    """Returns the next value of `after`, or None when finished or if `model` is no longer the default."""
    if not recheck_archive(context, _RECHECK_TIMEOUT_S):
        return after
    with context.database.transaction() as connection:
        organ_names, label_digest = get_organ_state(context, connection, model)
        if not after:
            settings.set_setting(connection, _STARTED_MODEL_KEY, _format_state(model.id, label_digest))
        is_outdated = organs.build_outdated_condition(model.id, organ_names, label_digest)
        batch = volumes.list_archive_ids(
            connection, after, BATCH_VOLUMES, None if everything else is_outdated
        )
    for volume_id in context.track_progress(f"Placing the archive with {model.name}", batch):
        outcome = _update_positions(context, model, volume_id)
        if outcome == "need-indexing" and read and _store_features(context, model, volume_id):
            outcome = _update_positions(context, model, volume_id)
        if not outcome:
            return None
        counts[outcome] += 1
    if len(batch) == BATCH_VOLUMES:
        return batch[-1]
    with context.database.snapshot() as connection:
        atlas_ids = organs.list_outdated_atlas_volumes(connection, organ_names, label_digest)
    for volume_id in context.track_progress("Finding the atlas's organs", atlas_ids):
        with context.database.transaction() as connection:
            find_atlas_organs(context, connection, model, volume_id)
    apply_phases(context, model)
    if read or not counts["need-indexing"]:  # otherwise a worker processes the remaining volumes
        with context.database.transaction() as connection:
            started_state = settings.get_setting(connection, _STARTED_MODEL_KEY)
            settings.set_setting(connection, _APPLIED_MODEL_KEY, started_state or "")
    return None


def is_apply_pending(context: Context, connection: Connection) -> bool:
    """Whether the default model, an organ label or the padding check has yet to be applied to any volume."""
    if (default_id := models.find_model_id(connection, models.DEFAULT_MODEL_KEY)) is None:
        return False
    if recheck.is_pending(connection):
        return True
    model = context.database_atlas.get_model_by_id(connection, default_id)
    organ_names, label_digest = get_organ_state(context, connection, model)
    state = _format_state(default_id, label_digest)
    if settings.get_setting(connection, _APPLIED_MODEL_KEY) == state:
        return False
    is_outdated = organs.build_outdated_condition(default_id, organ_names, label_digest)
    if volumes.list_archive_ids(connection, 0, 1, is_outdated) or organs.list_outdated_atlas_volumes(
        connection, organ_names, label_digest
    ):
        return True
    settings.set_setting(connection, _APPLIED_MODEL_KEY, state)
    return False


def _format_state(model_id: int, label_digest: int | None) -> str:
    return str(model_id) if label_digest is None else f"{model_id}:{label_digest}"


def record_model_switch(connection: Connection) -> None:
    settings.set_setting(connection, _APPLIED_MODEL_KEY, "")


def _update_positions(
    context: Context, model: StoredModel, volume_id: int
) -> Literal["placed", "need-indexing", "gone"] | None:
    with context.database.transaction() as connection:
        acquire_lock(connection, ATLAS_LOCK, shared=True)
        if models.find_model_id(connection, models.DEFAULT_MODEL_KEY) != model.id:
            return None
        stored = volumes.select_for_update(connection, volume_id)
        if stored is None or not stored.has_predicted_positions:
            return "gone"
        if (features := raw_features.read_features(connection, volume_id, model.descriptor_id)) is None:
            return "need-indexing"
        slices = volumes.read_slices(connection, volume_id)
        estimate = context.database_atlas.predict_stored_volume(model, slices.z_mm, features, connection)
        write_prediction(connection, model, volume_id, slices, estimate, features)
    return "placed"


def _store_features(context: Context, model: StoredModel, volume_id: int) -> bool:
    """Extracts and stores the features for `model`. Returns False if no copy is readable."""
    try:
        # `open_volume` has already applied the stored rotation.
        result = run_archive_inference(context, model, open_volume(context, volume_id), 0)
    except CtlocError:
        context.database_atlas.has_model()  # raises if the cause is an unavailable database
        return False
    features = result.inference.features
    with context.database.transaction() as connection:
        stored = volumes.select_for_update(connection, volume_id)
        if stored and stored.role == "archive":
            if result.quarter_turns:
                quarter_turns = (volumes.read_quarter_turns(connection, volume_id) + result.quarter_turns) % 4
                volumes.write_quarter_turns(connection, volume_id, quarter_turns)
                raw_features.delete_features(connection, volume_id)
                vectors.delete_vectors(connection, volume_id)
            raw_features.write_features(connection, volume_id, model.descriptor_id, features)
            phases.write_hu(connection, volume_id, result.inference.hu)
    return True
