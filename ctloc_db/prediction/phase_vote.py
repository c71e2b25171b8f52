"""Predicts the contrast phase by a vote of the labelled volumes whose HU are most similar.

The first vote decides between with and without contrast. The second names the phase.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.phases import CONTRAST_PHASES, REGIONS, Phase, PhaseExample

_PATIENTS_PER_CLASS = 3  # so that a frequent class does not outvote a rare one
_MISSING_DIFFERENCE = 0.2  # assumed for a region that an example does not show
_MAX_DISTANCE = 0.6
_MIN_CONTRAST_SHARE, _MIN_TIMING_SHARE = 0.9, 0.6  # of the votes
_EXCRETION_AORTA_HU = (55, 65, 125, 165)  # faint vessels, between the two middle values
_MAX_PORTAL_VEIN_RATIO = 1.8  # to the denser of liver and spleen

# Typical HU of the timings that atlases rarely have, in the order of `REGIONS`.
_TYPICAL_HU: list[tuple[Phase, tuple[int, ...]]] = [
    ("arterial", (100, 400, 58, 52, 50, 100)),  # pulmonary angiography
    ("delayed", (95, 95, 85, 80, 100, 200)),  # after 3 minutes
    ("delayed", (115, 115, 95, 88, 118, 900)),  # after 5 minutes, at a low tube voltage
    ("delayed", (75, 75, 72, 68, 80, 700)),  # after 10 minutes
    ("delayed", (65, 65, 66, 60, 70, 800)),  # after 15 minutes
]


def _compute_contrast_features(hu: NDArray[np.float64]) -> NDArray[np.float64]:
    """The upper limits make all clearly enhanced scans alike, whatever their phase and tube voltage."""
    return np.log(np.clip(hu + 20, (50, 50, 60, 50, 50, 200), (250, 250, 250, 250, 250, 700)))


def _compute_timing_features(hu: NDArray[np.float64]) -> NDArray[np.float64]:
    """The other regions are relative to the aorta, since dose and tube voltage scale all of them."""
    features = np.log(np.clip(hu - 20, (40, 40, 30, 30, 30, 180), 1000))
    features[:, 1:] -= features[:, :1]
    return features


@dataclass(frozen=True)
class _Voters:
    features: NDArray[np.float64]  # (example, region); NaN where the example does not show the region
    phases: Sequence[Phase]
    patients: Sequence[str]
    region_weights: NDArray[np.float64]

    def elect_phase(self, features: NDArray[np.float64], min_share: float) -> Phase | None:
        """Weighs each vote by distance to the power -4, so that a labelled scan gets its own label."""
        is_shown = np.isfinite(features)
        differences = np.nan_to_num(self.features[:, is_shown] - features[is_shown], nan=_MISSING_DIFFERENCE)
        weights = self.region_weights[is_shown]
        squared_distances = differences**2 @ weights / weights.sum()
        votes: dict[Phase, dict[str, float]] = {}
        for row in np.argsort(squared_distances, kind="stable").tolist():
            if len(class_votes := votes.setdefault(self.phases[row], {})) < _PATIENTS_PER_CLASS:
                class_votes.setdefault(self.patients[row], (squared_distances[row] + 1e-5) ** -2)
        totals = {phase: sum(class_votes.values()) for phase, class_votes in votes.items()}
        winner = max(totals, key=totals.__getitem__)
        is_familiar = squared_distances.min() <= _MAX_DISTANCE**2
        return winner if is_familiar and totals[winner] >= min_share * sum(totals.values()) else None


class PhaseClassifier:
    """Answers "unknown" until the examples include scans with and without contrast."""

    def __init__(self, examples: Sequence[PhaseExample]) -> None:
        labelled = [example for example in examples if example.phase != "unknown" and "aorta" in example.hu]
        self._has_both_classes = len({example.phase == "non_contrast" for example in labelled}) == 2
        labelled += [
            PhaseExample(f"typical:{index}", phase, dict(zip(REGIONS, hu, strict=True)))
            for index, (phase, hu) in enumerate(_TYPICAL_HU)
        ]
        self._contrast_voters = _Voters(
            _compute_contrast_features(_tabulate_hu([example.hu for example in labelled])),
            ["non_contrast" if example.phase == "non_contrast" else "enhanced" for example in labelled],
            [example.patient for example in labelled],
            np.array([1, 0.4, 0.2, 0.4, 0.02, 0.15]),
        )
        timed = [example for example in labelled if example.phase in CONTRAST_PHASES]
        self._timing_voters = _Voters(
            _compute_timing_features(_tabulate_hu([example.hu for example in timed])),
            [example.phase for example in timed],
            [example.patient for example in timed],
            np.array([0.5, 0.1, 1, 0.3, 1, 0.3]),
        )

    def predict_phase(self, hu: Mapping[str, int], small_view: bool = False) -> Phase:
        if "aorta" not in hu or not self._has_both_classes:
            return "unknown"
        row = _tabulate_hu([hu])
        contrast = self._contrast_voters.elect_phase(_compute_contrast_features(row)[0], _MIN_CONTRAST_SHARE)
        if contrast != "enhanced":
            return "unknown" if contrast is None or small_view else contrast
        if small_view or "liver" not in hu:
            return "enhanced"
        return (
            self._timing_voters.elect_phase(_compute_timing_features(row)[0], _MIN_TIMING_SHARE) or "enhanced"
        )


def _tabulate_hu(volumes_hu: Sequence[Mapping[str, int]]) -> NDArray[np.float64]:
    """(volume, region), without the values that stones or oral contrast explain better."""
    table = np.array([[hu.get(region, np.nan) for region in REGIONS] for hu in volumes_hu], np.float64)
    aorta, _, liver, spleen, portal_vein, renal_pelves = table.T
    portal_vein[portal_vein > _MAX_PORTAL_VEIN_RATIO * np.fmax(liver, spleen)] = np.nan
    renal_pelves[:] = np.nan_to_num(renal_pelves) * np.interp(aorta, _EXCRETION_AORTA_HU, (0, 1, 1, 0))
    return table
