"""Loads the atlas for fitting, training and evaluation."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.aliases import PatientAliases
from ctloc_db.catalog.patients.hashing import PatientHasher, is_imported
from ctloc_db.catalog.vectors import extract_stored_features
from ctloc_db.features.descriptors import Descriptor
from ctloc_db.inference.model import StoredModel, make_descriptor_row
from ctloc_db.store import grids, models, organ_labels, raw_features, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.rows import round_to_stored_precision
from ctloc_db.store.volumes import Slices, StoredVolume
from ctloc_db.workflows.models.folds import FeatureScan

# Bounds memory use; more slices improve neither the projection nor the calibration.
MAX_SLICES = 40_000


def list_atlas_volumes(context: Context, with_starter: bool) -> list[StoredVolume]:
    """Sets `patient` to the canonical alias, so that a patient's volumes share a fold."""
    with context.database.snapshot() as connection:
        atlas_volumes = volumes.list_volumes(connection, "atlas")
    aliases = PatientAliases(
        context,
        PatientHasher(context) if any(is_imported(volume.patient) for volume in atlas_volumes) else None,
    )
    return [
        replace(volume, patient=aliases.get_canonical_alias(volume.patient))
        for volume in atlas_volumes
        if with_starter or volume.origin != "starter"
    ]


def load_feature_scans(
    context: Context,
    descriptor: Descriptor,
    atlas_volumes: Sequence[StoredVolume],
    max_slices: float = float("inf"),
) -> list[FeatureScan]:
    """Loads the volumes that have features or pixels, as a seeded sample if they exceed `max_slices`."""
    with context.database.snapshot() as connection:
        descriptor_id = models.find_descriptor(connection, make_descriptor_row(descriptor))

    def load_scan(connection: Connection, volume: StoredVolume, slices: Slices) -> FeatureScan | None:
        features = raw_features.read_features(connection, volume.id, descriptor_id) if descriptor_id else None
        if features := features or extract_stored_features(connection, volume, descriptor):
            organs = organ_labels.read_organ_labels(connection, volume.id)
            return FeatureScan(
                volume.id, volume.patient, slices.z_mm, slices.position, features.values, descriptor, organs
            )
        return None

    return load_sample(context, "Describing the atlas", atlas_volumes, load_scan, max_slices)


def load_sample[Scan](
    context: Context,
    task: str,
    atlas_volumes: Sequence[StoredVolume],
    load_scan: Callable[[Connection, StoredVolume, Slices], Scan | None],
    max_slices: float,
) -> list[Scan]:
    """Loads labelled volumes in seeded random order until `max_slices` is reached, sorted by id."""
    scans = {}
    for volume in context.track_progress(task, random.Random(0).sample(atlas_volumes, len(atlas_volumes))):
        with context.database.snapshot() as connection:
            scan = load_scan(connection, volume, volumes.read_slices(connection, volume.id))
        if scan and volume.extent is not None and not volume.has_predicted_positions:
            scans[volume.id] = scan
            if (max_slices := max_slices - volume.slice_count) <= 0:
                break
    return [scans[volume_id] for volume_id in sorted(scans)]


def get_training_patients(context: Context, model: StoredModel) -> set[str]:
    with context.database.snapshot() as connection:
        patients = [
            patient
            for patient, is_trained_on in models.get_model_patients(connection, model.id).items()
            if is_trained_on
        ]
    return PatientAliases(
        context, PatientHasher(context) if any(map(is_imported, patients)) else None
    ).get_aliases(*patients)


@dataclass(frozen=True)
class PixelScan:
    """An annotated volume with its working grid in memory."""

    volume_id: int
    patient: str
    z_mm: NDArray[np.float64]
    position: NDArray[np.float64]
    grid: NDArray[np.int16]
    organs: OrganLabels = field(default_factory=dict)

    def to_feature_scan(self, descriptor: Descriptor) -> FeatureScan:
        features = round_to_stored_precision(descriptor.extract_features(self.grid))
        return FeatureScan(
            self.volume_id, self.patient, self.z_mm, self.position, features, descriptor, self.organs
        )


def load_pixel_scans(context: Context, max_slices: float = float("inf")) -> list[PixelScan]:
    """Loads the atlas volumes with a stored grid, as a seeded sample if they exceed `max_slices`."""

    def load_scan(connection: Connection, volume: StoredVolume, slices: Slices) -> PixelScan | None:
        grid = grids.read_grid(connection, volume.id, range(volume.slice_count))
        if not len(grid):
            return None
        organs = organ_labels.read_organ_labels(connection, volume.id)
        return PixelScan(volume.id, volume.patient, slices.z_mm, slices.position, grid, organs)

    return load_sample(
        context, "Loading the atlas", list_atlas_volumes(context, with_starter=True), load_scan, max_slices
    )
