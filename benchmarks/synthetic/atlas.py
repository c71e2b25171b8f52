"""A site's atlas of any size, beside the starter. Each volume blends the features of two starter volumes."""

from dataclasses import replace
from functools import partial

import numpy as np

import ctloc_db
from benchmarks.bench import Bench
from ctloc_db import starter
from ctloc_db.anatomy.labels import Annotation
from ctloc_db.inference.atlas_file import FileVolume, read_atlas
from ctloc_db.inference.model import Model
from ctloc_db.store import copies, organ_labels, phases, raw_features, volumes
from ctloc_db.store.database import Connection
from ctloc_db.workflows.models.atlas_sample import get_training_patients
from ctloc_db.workflows.models.versions import publish_model

SLICES = 200  # of each volume
_MAX_LENGTH_MM = 500
_NOISE_FRACTION = 0.1  # of each feature's SD along the volume


def get_atlas_sizes(bench: Bench) -> tuple[int, int]:
    return 3_000, bench.choose_size(30_000, 6_000)


def ensure_atlas_database(bench: Bench, slices: int) -> str:
    """Its default model is `learned@2`."""
    populate = partial(_populate_atlas, slices // SLICES)
    return bench.ensure_database(f"atlas_{slices}", populate, template=bench.ensure_starter_database())


def _populate_atlas(count: int, url: str) -> None:
    atlas = read_atlas(starter.ATLAS)
    digest = atlas.models[0].row.descriptor.digest
    sources = [volume for volume in atlas.volumes if volume.annotations and np.ptp(volume.z_mm) > 100]
    with ctloc_db.connect(url) as client:
        stored = client._context.get_model()
        with client._context.database.transaction() as connection:
            for number in range(count):
                rng = np.random.default_rng(number)
                first, second = sources[number % len(sources)], sources[rng.integers(len(sources))]
                z_mm, position, values = _blend_volumes(first, second, digest, rng)
                volume_id = _insert_volume(connection, f"synthetic {number + 1}", first, z_mm, position)
                features = raw_features.Features(np.arange(SLICES), values)
                raw_features.write_features(connection, volume_id, stored.descriptor_id, features)
        # A fit would calibrate on blends of the same people, and then refuse real scans.
        settings = replace(stored.settings, k2=stored.settings.k2 + 1)  # makes it a new version
        model = Model(stored.name, stored.descriptor, settings, stored.projection, stored.calibration)
        patients = dict.fromkeys(get_training_patients(client._context, stored), True)
        publish_model(client._context, model, "site", patients, switch=True)


def _blend_volumes(
    first: FileVolume, second: FileVolume, digest: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The z, positions and features of a random part of `first`, blended with `second` where both overlap."""
    is_usable = np.isfinite(first.position) & np.isfinite(first.features[digest][:, 0])
    source_z_mm = first.z_mm[is_usable]
    length_mm = min(np.ptp(source_z_mm) * rng.uniform(0.8, 1), _MAX_LENGTH_MM)
    z_mm = rng.uniform(source_z_mm[0], source_z_mm[-1] - length_mm) + np.linspace(0, length_mm, SLICES)
    position = np.interp(z_mm, source_z_mm, first.position[is_usable])
    values = np.transpose(
        [np.interp(z_mm, source_z_mm, column) for column in first.features[digest][is_usable].T]
    )
    differences = np.nan_to_num(np.abs(position[:, None] - second.position), nan=1)
    offsets = np.nan_to_num(second.features[digest][differences.argmin(1)] - values)
    values += rng.uniform(0, 0.5) * (differences.min(1, keepdims=True) < 0.005) * offsets
    return z_mm, position, values + rng.normal(0, _NOISE_FRACTION * values.std(0), values.shape)


def _insert_volume(
    connection: Connection, name: str, source: FileVolume, z_mm: np.ndarray, position: np.ndarray
) -> int:
    """The volume gets the organ and phase labels of `source`."""
    row = volumes.NewVolume(fingerprint=name, role="atlas", origin="site", patient=name, slice_count=SLICES)
    missing = np.full(SLICES, np.nan)
    slices = volumes.Slices(z_mm, position, missing, missing, [None] * SLICES, [None] * SLICES)
    volume_id = volumes.insert_volume(connection, row, slices)
    annotations = [Annotation(z_mm[index], position[index], None) for index in (*range(0, SLICES, 20), -1)]
    volumes.write_annotations(connection, volume_id, annotations)
    organ_labels.write_organ_labels(connection, volume_id, source.organs)
    phases.write_phase_label(connection, volume_id, source.phase)
    phases.write_hu(connection, volume_id, source.hu)
    copies.write_copy(connection, copies.Copy(volume_id, name, "", name, name, name, None, None, None))
    return volume_id
