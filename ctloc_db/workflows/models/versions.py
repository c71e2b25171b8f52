"""Stores, selects and deletes model versions without blocking queries and ingestion."""

from collections.abc import Mapping

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.aliases import PatientAliases
from ctloc_db.catalog.vectors import write_atlas_vectors
from ctloc_db.errors import CtlocError
from ctloc_db.inference.model import PAPER, Model, StoredModel, check_name
from ctloc_db.results import ModelInfo, Origin
from ctloc_db.store import models, partitions, vectors, volumes
from ctloc_db.store.database import ATLAS_LOCK, Connection, acquire_lock
from ctloc_db.workflows.models.apply import record_model_switch

PUBLISH_LOCK = "publishing"


def publish_model(
    context: Context, model: Model, origin: Origin, patients: Mapping[str, bool], *, switch: bool
) -> ModelInfo:
    """Stores `model` as a new version. Unless `switch` is set, it is selected only if no other is."""
    check_name(model.name, model.descriptor, model.settings)
    row, aliases = model.to_row(), PatientAliases(context)
    # Record every alias, because `forget` deletes the links. The sort makes True (trained on) prevail.
    patients = {
        alias: patients[patient]
        for patient in sorted(patients, key=patients.__getitem__)
        for alias in aliases.get_aliases(patient)
    }
    with context.database.advisory_lock(PUBLISH_LOCK):
        _delete_unfinished_models(context)
        with context.database.transaction() as connection:
            model_id = models.find_id_by_digest(connection, row.digest)
            if is_new := model_id is None:
                # Without this lock, attaching a partition can deadlock with a writer.
                acquire_lock(connection, ATLAS_LOCK)
                model_id = models.insert_model(connection, row, origin, patients)
                partitions.create_partitions(connection, model_id)
            assert model_id is not None
            stored = context.database_atlas.get_model_by_id(connection, model_id)
        if is_new:
            _backfill_vectors(context, stored)
            with context.database.transaction() as connection:
                partitions.create_indexes(connection, model_id, len(row.components))
            _backfill_vectors(context, stored)
        with context.database.transaction() as connection:
            _backfill_vectors_exclusively(connection, stored)
            models.mark_ready(connection, model_id)
            # A new version of the default model becomes the default.
            was_default = any(
                info.default and info.name == model.name for info in models.list_models(connection)
            )
            by_site = origin != "starter"
            models.set_model_choice(connection, model.name, model_id, by_site=by_site, replace=switch)
            models.set_model_choice(
                connection,
                models.DEFAULT_MODEL_KEY,
                model_id,
                by_site=by_site,
                replace=switch and was_default,
            )
            record_model_switch(connection)
            return models.get_model_info(connection, model_id)


def use_model(context: Context, reference: str, *, default: bool = True) -> ModelInfo:
    """Makes a stored version the current one of its name and, with `default`, the default model."""
    with context.database.advisory_lock(PUBLISH_LOCK):
        model = context.get_model(reference)
        _backfill_vectors(context, model)
        with context.database.transaction() as connection:
            _backfill_vectors_exclusively(connection, model)
            models.set_model_choice(connection, model.name, model.id, by_site=True)
            if default:
                models.set_model_choice(connection, models.DEFAULT_MODEL_KEY, model.id, by_site=True)
                record_model_switch(connection)
            return models.get_model_info(connection, model.id)


def drop_model(context: Context, reference: str) -> ModelInfo:
    """Deletes a model and its vectors, unless the model is in use."""
    with context.database.advisory_lock(PUBLISH_LOCK):
        model = context.get_model(reference)
        with context.database.transaction() as connection:
            acquire_lock(connection, ATLAS_LOCK)
            info = models.get_model_info(connection, model.id)
            if usage := _describe_usage(connection, info):
                raise CtlocError(f"{info.name}@{info.version} {usage}")
            partitions.drop_partitions(connection, model.id)
            models.delete_model(connection, model.id)
            models.delete_unused_descriptors(connection)
    return info


def _describe_usage(connection: Connection, info: ModelInfo) -> str | None:
    if info.default:
        return "is the default model. Choose another with `ctloc model use` first."
    version_count = sum(other.name == info.name and other.ready for other in models.list_models(connection))
    if info.current and (version_count > 1 or info.name == PAPER):
        return f"is the current version of {info.name!r}. Choose another with `ctloc model use` first."
    if volume_count := volumes.count_by_model(connection, info.id):
        return (
            f"predicted the positions of {volume_count} archive volumes. Run `ctloc model apply`, "
            "and `ctloc index` for the volumes that remain."
        )
    return None


def _backfill_vectors_exclusively(connection: Connection, model: StoredModel) -> None:
    """Takes `ATLAS_LOCK` exclusively, so that no concurrently written volume is missed."""
    acquire_lock(connection, ATLAS_LOCK)
    for volume_id in vectors.list_volumes_without_vectors(connection, model.id):
        write_atlas_vectors(connection, model, volume_id)


def _backfill_vectors(context: Context, model: StoredModel) -> None:
    with context.database.snapshot() as connection:
        volume_ids = vectors.list_volumes_without_vectors(connection, model.id)
    for volume_id in context.track_progress(f"Projecting the atlas for {model.name}", volume_ids):
        with context.database.transaction() as connection:
            write_atlas_vectors(connection, model, volume_id)


def _delete_unfinished_models(context: Context) -> None:
    """`PUBLISH_LOCK` serialises builds, so a model that is not ready was interrupted."""
    with context.database.transaction() as connection:
        for info in models.list_models(connection):
            if not info.ready:
                acquire_lock(connection, ATLAS_LOCK)
                partitions.drop_partitions(connection, info.id)
                models.delete_model(connection, info.id)
