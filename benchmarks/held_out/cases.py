"""Each scan of the corpus, with the model of the fold that held its patient out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.labels import Annotation
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.inference.model import LEARNED_SETTINGS, Model, Search
from ctloc_db.prediction.calibration import fit_calibration
from ctloc_db.prediction.organ_atlas import OrganAtlas
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.store.raw_features import Features
from ctloc_db.workflows.exchange.build_starter import read_corpus
from ctloc_db.workflows.models.atlas_sample import PixelScan
from ctloc_db.workflows.models.folds import FittedAtlas, assign_folds, group_patients_by_fold
from ctloc_db.workflows.models.network_cache import train_descriptor
from ctloc_db.workflows.models.small_views import simulate_small_views


@dataclass(frozen=True)
class Case:
    name: str
    fold: int
    scan: PixelScan
    annotations: Sequence[Annotation]
    features: np.ndarray
    model: Model
    search: Search
    organ_atlas: OrganAtlas | None = None
    phase: str | None = None

    @property
    def z_mm(self) -> np.ndarray:
        return self.scan.z_mm

    @property
    def true_mm(self) -> np.ndarray:
        return self.scan.position * BODY_HEIGHT_MM

    @property
    def is_limb(self) -> bool:
        return self.name.startswith("sts-")

    def estimate_positions(self, each_slice: bool = False, z_factor: float = 1.0) -> PositionEstimate:
        features = Features(np.arange(len(self.features)), self.features)
        return self.model.predict_positions(
            self.z_mm * z_factor, features, self.search, each_slice, self.organ_atlas
        ).estimate

    def select_slices(self, selection: np.ndarray) -> Case:
        scan = self.scan
        scan = replace(
            scan, z_mm=scan.z_mm[selection], position=scan.position[selection], grid=scan.grid[selection]
        )
        return replace(self, scan=scan, features=self.features[selection])

    def replace_grid(self, grid: np.ndarray) -> Case:
        scan = replace(self.scan, grid=np.ascontiguousarray(grid, np.int16))
        return replace(self, scan=scan, features=scan.to_feature_scan(self.model.descriptor).features)


def build_held_out_cases(corpus: Path, steps: int, networks: Path) -> list[Case]:
    """A fold's intervals and limits come from the other folds' errors."""
    annotated, scans = read_corpus(corpus)
    folds, errors = [], []
    for patients in group_patients_by_fold(assign_folds(scans)):
        test_scans, training_scans = (
            [s for s in scans if (s.patient in patients) == is_test] for is_test in (True, False)
        )
        descriptor = train_descriptor(training_scans, steps, lambda *progress: None, cache_directory=networks)
        atlas = FittedAtlas([scan.to_feature_scan(descriptor) for scan in training_scans], LEARNED_SETTINGS)
        feature_scans = [scan.to_feature_scan(descriptor) for scan in test_scans]
        errors.append(
            [
                atlas.predict_held_out(scan)
                for scan in feature_scans + simulate_small_views(test_scans, descriptor)
            ]
        )
        folds.append((descriptor, atlas, feature_scans))
    cases = []
    for fold, (descriptor, atlas, feature_scans) in enumerate(folds):
        calibration = fit_calibration(
            [v for other in errors if other is not errors[fold] for v in other], True
        )
        model = Model("fold", descriptor, LEARNED_SETTINGS, atlas.projection, calibration)
        for scan in feature_scans:
            source, pixels = annotated[scan.volume_id], scans[scan.volume_id]
            name = Path(source.volume.source).name.partition(".")[0]
            cases.append(
                Case(
                    name,
                    fold,
                    pixels,
                    source.annotations,
                    scan.features,
                    model,
                    atlas.search,
                    atlas.organ_atlas,
                    source.phase,
                )
            )
    return cases
