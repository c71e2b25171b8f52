"""Exports the atlas for another site, and imports one that another site exported."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.organs import OrganLabel
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import CtlocError
from ctloc_db.inference.atlas_file import AtlasFile, FileModel, FileVolume, write_atlas
from ctloc_db.inference.atlas_validation import read_untrusted_atlas
from ctloc_db.inference.model import StoredModel, make_descriptor_row
from ctloc_db.results import Exported, ModelInfo
from ctloc_db.starter import is_public
from ctloc_db.store import models, organ_labels, phases, raw_features, settings, volumes
from ctloc_db.store.bulk import convert_nan_to_none
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.exchange.install import CREDITS_SETTING, install_atlas


def export_atlas(context: Context, path: Path, references: Sequence[str], credit: str) -> Exported:
    """Exports the models in `references`, or else the current ones, with their atlas volumes."""
    hasher = PatientHasher(context)
    exported_models = list(
        {
            model.id: model for model in map(context.get_model, references or _list_current_models(context))
        }.values()
    )
    digests = {model.descriptor_id: make_descriptor_row(model.descriptor).digest for model in exported_models}
    with context.database.snapshot() as connection:
        atlas_volumes = [
            volume
            for volume in volumes.list_volumes(connection, "atlas")
            if volume.origin != "starter" or any(model.settings.starter for model in exported_models)
        ]
        file_volumes = [
            _make_file_volume(connection, volume, digests, hasher)
            for volume in context.track_progress("Exporting", atlas_volumes)
        ]
        atlas = AtlasFile(
            [_make_file_model(connection, model, hasher) for model in exported_models],
            # Sorted by export fingerprint, so that the order does not reveal when they were added.
            [volume for _, volume in sorted({v.fingerprint: v for v in file_volumes if v.features}.items())],
            "\n\n".join(
                filter(None, [*json.loads(settings.get_setting(connection, CREDITS_SETTING) or "[]"), credit])
            ),
        )
    _write_atomically(atlas, path)
    return Exported([f"{model.name}@{model.version}" for model in exported_models], len(atlas.volumes))


def import_atlas(context: Context, path: Path) -> list[ModelInfo]:
    """Imported volumes vote immediately. A model version becomes current only if no other is."""
    atlas, hasher = read_untrusted_atlas(path), PatientHasher(context)
    with context.database.snapshot() as connection:
        site_volumes = [
            volume for volume in volumes.list_volumes(connection, "atlas") if volume.origin == "site"
        ]
    # The file may hold this site's volumes, which must not vote twice or count as other patients.
    fingerprints = {hasher.get_export_fingerprint(volume.fingerprint) for volume in site_volumes}
    patients = {hasher.get_export_alias(volume.patient): volume.patient for volume in site_volumes}
    atlas = replace(
        atlas,
        volumes=[volume for volume in atlas.volumes if volume.fingerprint not in fingerprints],
        models=[
            replace(
                model,
                patients={
                    patients.get(name, name): is_trained for name, is_trained in model.patients.items()
                },
            )
            for model in atlas.models
        ],
    )
    return install_atlas(context, atlas, "import", switch=False)


def _list_current_models(context: Context) -> list[str]:
    context.get_model()  # raises if there is no model
    with context.database.snapshot() as connection:
        current = sorted(
            (info for info in models.list_models(connection) if info.current),
            key=lambda info: not info.default,
        )
    return [f"{info.name}@{info.version}" for info in current]


def _make_file_model(connection: Connection, model: StoredModel, hasher: PatientHasher) -> FileModel:
    patients = {
        hasher.get_export_alias(name): is_trained
        for name, is_trained in models.get_model_patients(connection, model.id).items()
    }
    return FileModel(model.to_row(), dict(sorted(patients.items())))


def _make_file_volume(
    connection: Connection, volume: StoredVolume, digests: dict[int, str], hasher: PatientHasher
) -> FileVolume:
    stored_features = {
        digest: raw_features.read_features(connection, volume.id, descriptor_id)
        for descriptor_id, digest in digests.items()
    }
    slices, annotations = (
        volumes.read_slices(connection, volume.id),
        volumes.read_annotations(connection, volume.id),
    )
    z_mm = slices.z_mm
    # Absolute z coordinates could link a volume to its source scan.
    lowest_mm = float(z_mm[0]) if volume.origin == "site" else 0.0
    phase_row = phases.read_phase_row(connection, volume.id)
    return FileVolume(
        fingerprint=hasher.get_export_fingerprint(volume.fingerprint)
        if volume.origin == "site"
        else volume.fingerprint,
        patient=hasher.get_export_alias(volume.stated_patient or volume.patient),
        header_patient=volume.header_patient and hasher.get_export_alias(volume.header_patient),
        name=volume.name if is_public(volume.patient) else None,
        manufacturer=volume.manufacturer,
        slice_thickness_mm=volume.slice_thickness_mm,
        z_mm=z_mm - lowest_mm,
        annotations=[replace(annotation, z_mm=annotation.z_mm - lowest_mm) for annotation in annotations],
        organs={
            organ: OrganLabel(*(None if end is None else end - lowest_mm for end in vars(label).values()))
            for organ, label in sorted(organ_labels.read_organ_labels(connection, volume.id).items())
        },
        predicted_positions=None if annotations else convert_nan_to_none(slices.position),
        phase=phase_row.label,
        hu=phase_row.hu,
        features={
            digest: features.values.astype(np.float16)
            for digest, features in stored_features.items()
            if features
        },
    )


def _write_atomically(atlas: AtlasFile, path: Path) -> None:
    """An interruption leaves an existing file at `path` unchanged."""
    if path.is_dir() or not path.parent.is_dir():
        raise CtlocError("Give the name of a file to write, in a directory that exists.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ctloc-") as directory:
        write_atlas(atlas, temp_path := Path(directory, "atlas"))
        with temp_path.open("rb") as file:
            os.fsync(file.fileno())
        temp_path.replace(path)
