"""Loads an atlas file into the database."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.vectors import write_all_atlas_vectors
from ctloc_db.inference.atlas_file import AtlasFile, FileVolume
from ctloc_db.inference.model import Model
from ctloc_db.results import ModelInfo, Origin
from ctloc_db.starter import is_public
from ctloc_db.store import grids, models, organ_labels, phases, raw_features, settings, vectors, volumes
from ctloc_db.store.database import Connection, acquire_lock
from ctloc_db.store.rows import Features
from ctloc_db.store.volumes import NewVolume, Slices
from ctloc_db.workflows.ingest import volume_rows
from ctloc_db.workflows.ingest.add import write_labels
from ctloc_db.workflows.models.versions import publish_model

CREDITS_SETTING = "credits"  # of every installed atlas, for inclusion in exports


def install_atlas(context: Context, atlas: AtlasFile, origin: Origin, *, switch: bool) -> list[ModelInfo]:
    """Adds the volumes of `atlas`, and its models as new versions. Idempotent."""
    with context.database.transaction() as connection:
        descriptor_ids = {
            model.row.descriptor.digest: models.insert_descriptor(connection, model.row.descriptor)
            for model in atlas.models
        }
        _save_credits(connection, atlas.credits)
    volume_ids = [
        _install_volume(context, volume, origin, descriptor_ids)
        for volume in context.track_progress("Loading the atlas", atlas.volumes)
    ]
    installed_models = [
        publish_model(context, Model.from_row(model.row), origin, model.patients, switch=switch)
        for model in atlas.models
    ]
    for volume_id, volume in zip(volume_ids, atlas.volumes, strict=True):
        if volume_id and not volume.annotations:
            _write_predicted_positions(context, volume_id, volume, installed_models[0].id)
    return installed_models


def _write_predicted_positions(context: Context, volume_id: int, volume: FileVolume, model_id: int) -> None:
    with context.database.transaction() as connection:
        if (stored := volumes.select_for_update(connection, volume_id)) and stored.extent is None:
            slices = replace(volumes.read_slices(connection, volume_id), position=volume.position)
            volumes.write_slices(connection, volume_id, slices, model_id)


def _save_credits(connection: Connection, credits: str) -> None:
    acquire_lock(connection, CREDITS_SETTING)
    stored_credits = json.loads(settings.get_setting(connection, CREDITS_SETTING) or "[]")
    if not any(credits in text for text in stored_credits):
        settings.set_setting(
            connection,
            CREDITS_SETTING,
            json.dumps([*(text for text in stored_credits if text not in credits), credits]),
        )


def _install_volume(
    context: Context, volume: FileVolume, origin: Origin, descriptor_ids: Mapping[str, int]
) -> int | None:
    """Returns the volume's id, or None if the site has its own labels for these images."""
    slice_count = len(volume.z_mm)
    with context.database.transaction() as connection:
        stored = volume_rows.lock_volume(connection, volume.fingerprint)
        if stored is None:
            volume_row = NewVolume(
                fingerprint=volume.fingerprint,
                role="atlas",
                origin="starter" if is_public(volume.patient) else origin,
                patient=volume.patient,
                header_patient=volume.header_patient,
                slice_count=slice_count,
                name=volume.name,
                manufacturer=volume.manufacturer,
                slice_thickness_mm=volume.slice_thickness_mm,
            )
            nan_values = np.full(slice_count, np.nan)
            volume_id = volumes.insert_volume(
                connection,
                volume_row,
                Slices(
                    volume.z_mm,
                    nan_values,
                    nan_values,
                    nan_values,
                    [None] * slice_count,
                    [None] * slice_count,
                ),
            )
        elif (stored.origin, stored.slice_count) != (origin, slice_count) or grids.has_grid(
            connection, stored.id
        ):
            return None
        else:
            volume_id = stored.id
        if volume.annotations:
            write_labels(connection, volume_id, volume.annotations)
        organ_labels.write_organ_labels(connection, volume_id, volume.organs)
        phases.write_phase_label(connection, volume_id, volume.phase)
        phases.write_hu(connection, volume_id, volume.hu)
        for digest, values in volume.features.items():
            raw_features.write_features(
                connection,
                volume_id,
                descriptor_ids[digest],
                Features(np.arange(slice_count), values.astype(np.float32)),
            )
        vectors.delete_empty_voters(connection, volume_id)
        write_all_atlas_vectors(context, connection, volume_id)
    return volume_id
