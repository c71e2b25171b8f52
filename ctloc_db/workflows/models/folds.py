"""Fits atlases in memory with patients held out, for calibration and cross-validation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.features.descriptors import Descriptor, get_searched_feature_count
from ctloc_db.features.projection import Projection
from ctloc_db.inference.model import Settings, compute_model_votes, compute_vectors, get_auxiliary_outputs
from ctloc_db.prediction.calibration import HeldOutVolume
from ctloc_db.prediction.neighbours import MemoryAtlas, Neighbours
from ctloc_db.prediction.organ_atlas import OrganAtlas, VolumeLabels, VolumeSlices
from ctloc_db.prediction.organ_estimate import OrganQuery

FOLD_COUNT = 5
_COVERAGE_TOLERANCE_MM = 15.0


class LabelledScan(Protocol):
    @property
    def patient(self) -> str: ...

    @property
    def position(self) -> NDArray[np.float64]: ...


@dataclass(frozen=True)
class FeatureScan:
    """An annotated volume with features instead of pixels."""

    volume_id: int
    patient: str
    z_mm: NDArray[np.float64]
    position: NDArray[np.float64]  # NaN where a slice has no label
    features: NDArray[np.float32]
    descriptor: Descriptor  # the descriptor that extracted `features`
    organs: OrganLabels = field(default_factory=dict)


def assign_folds(scans: Sequence[LabelledScan], fold_count: int = FOLD_COUNT) -> dict[str, int]:
    """Assigns patients to folds round-robin by mean position, which stratifies the folds by region."""
    positions = defaultdict(list)
    for scan in scans:
        positions[scan.patient].append(scan.position)
    sorted_patients = sorted(positions, key=lambda patient: np.nanmean(np.concatenate(positions[patient])))
    return {patient: rank % fold_count for rank, patient in enumerate(sorted_patients)}


def fit_projection(scans: Sequence[FeatureScan], components: int) -> Projection:
    labelled_features = [
        scan.features[np.isfinite(scan.position), : get_searched_feature_count(scan.descriptor)]
        for scan in scans
    ]
    return Projection.fit(np.concatenate(labelled_features), components)


class FittedAtlas:
    """An in-memory atlas of `scans`. If `projection` is None, one is fitted on `scans`."""

    def __init__(
        self, scans: Sequence[FeatureScan], settings: Settings, projection: Projection | None = None
    ) -> None:
        self.settings = settings
        self.projection = projection or fit_projection(scans, settings.components)
        slice_counts = [len(scan.z_mm) for scan in scans]
        scan_vectors = [compute_vectors(scan.features, self.projection, settings) for scan in scans]
        organ_slices = {
            scan.volume_id: VolumeSlices.sample(scan.z_mm, scan.position, vectors)
            for scan, vectors in zip(scans, scan_vectors, strict=True)
            if scan.organs
        }
        self.organ_atlas = OrganAtlas(
            {scan.volume_id: VolumeLabels(scan.patient, scan.organs) for scan in scans if scan.organs},
            lambda volume_ids: {volume_id: organ_slices[volume_id] for volume_id in volume_ids},
        )
        vectors = np.concatenate(scan_vectors)
        position = np.concatenate([scan.position for scan in scans])
        is_usable = np.isfinite(position) & np.isfinite(vectors[:, 0])
        self.atlas = MemoryAtlas(
            vectors[is_usable],
            np.repeat([scan.volume_id for scan in scans], slice_counts)[is_usable],
            np.concatenate([np.arange(count) for count in slice_counts])[is_usable],
            np.repeat(np.unique([scan.patient for scan in scans], return_inverse=True)[1], slice_counts)[
                is_usable
            ],
            position[is_usable],
        )

    def search(self, vectors: NDArray[np.float32]) -> Neighbours:
        return self.atlas.search(vectors, self.settings.k1, self.settings.k2)

    def is_covered(self, position: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether the atlas has a slice near each position."""
        atlas_positions, tolerance = np.sort(self.atlas.position), _COVERAGE_TOLERANCE_MM / BODY_HEIGHT_MM
        return np.searchsorted(atlas_positions, position + tolerance) > np.searchsorted(
            atlas_positions, position - tolerance
        )

    def predict_held_out(self, scan: FeatureScan) -> HeldOutVolume:
        """Computes single-slice votes for `scan`. `true_mm` is NaN at levels that the atlas lacks."""
        vectors = compute_vectors(scan.features, self.projection, self.settings, each_slice=True)
        neighbours = self.search(vectors)
        votes = compute_model_votes(
            scan.features, vectors, neighbours, scan.descriptor, self.projection, self.settings
        )
        true_mm = np.where(self.is_covered(scan.position), scan.position, np.nan) * BODY_HEIGHT_MM
        return HeldOutVolume(
            scan.z_mm,
            true_mm,
            votes,
            get_auxiliary_outputs(scan.features, scan.descriptor),
            scan.organs,
            OrganQuery(self.organ_atlas, vectors, neighbours.volume_id),
        )


def predict_held_out_patients(
    scans: Sequence[FeatureScan], patients: set[str], settings: Settings
) -> list[HeldOutVolume]:
    """Computes votes for the scans of `patients` with an atlas and projection of all other patients."""
    atlas = FittedAtlas([scan for scan in scans if scan.patient not in patients], settings)
    return [atlas.predict_held_out(scan) for scan in scans if scan.patient in patients]


def group_patients_by_fold(folds: dict[str, int]) -> list[set[str]]:
    return [{patient for patient in folds if folds[patient] == fold} for fold in sorted(set(folds.values()))]
