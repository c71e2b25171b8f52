"""Predictions for anatomy that is in neither the training set nor the atlas.

    python -m benchmarks.left_out ../shared [--steps N] [REGION...]

For each region, a network is trained on four folds of patients with that region cut out. It is calibrated
on the fifth fold's other slices, and then tested on the fifth fold's slices of that region.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.inference.model import LEARNED_SETTINGS
from ctloc_db.prediction.calibration import fit_calibration
from ctloc_db.prediction.position_estimate import estimate_slice_positions, estimate_volume_positions
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.workflows.exchange.build_starter import read_corpus
from ctloc_db.workflows.models.atlas_sample import PixelScan
from ctloc_db.workflows.models.folds import FittedAtlas, assign_folds
from ctloc_db.workflows.models.network_cache import train_descriptor

REGIONS_MM = {"head and neck": (1450, 1700), "pelvis and legs": (0, 1033)}
BORDER_MM = 30  # slices within this distance of the atlas's range are not scored


def mask_height_range(scan: PixelScan, low_mm: float, high_mm: float) -> np.ndarray:
    return (scan.position * BODY_HEIGHT_MM >= low_mm) & (scan.position * BODY_HEIGHT_MM <= high_mm)


def select_slices(scan: PixelScan, selection: np.ndarray) -> PixelScan:
    return replace(
        scan, z_mm=scan.z_mm[selection], position=scan.position[selection], grid=scan.grid[selection]
    )


def measure_region(scans: list[PixelScan], name: str, steps: int) -> None:
    low_mm, high_mm = REGIONS_MM[name]
    folds = assign_folds(scans)
    cropped_scans = [
        select_slices(s, selection)
        for s in scans
        if (selection := ~mask_height_range(s, low_mm, high_mm) & (s.position >= 0)).any()
    ]
    training_scans = [scan for scan in cropped_scans if folds[scan.patient]]
    descriptor = train_descriptor(training_scans, steps, lambda *progress: None)
    atlas = FittedAtlas([scan.to_feature_scan(descriptor) for scan in training_scans], LEARNED_SETTINGS)
    held_out = [
        atlas.predict_held_out(scan.to_feature_scan(descriptor))
        for scan in cropped_scans
        if not folds[scan.patient]
    ]
    calibration = fit_calibration(held_out, robust=True)

    inner_range_mm = (low_mm and low_mm + BORDER_MM, high_mm - BORDER_MM * (high_mm < BODY_HEIGHT_MM))
    outcomes: dict[str, list[np.ndarray]] = {"lone slices": [], "as volumes": []}
    for scan in scans:
        if not folds[scan.patient] and (unseen := mask_height_range(scan, *inner_range_mm)).any():
            scan = select_slices(scan, unseen)
            votes, sampled = (
                atlas.predict_held_out(scan.to_feature_scan(descriptor)).votes,
                sample_slices(scan.z_mm),
            )
            estimates = (
                estimate_slice_positions(votes, calibration, refuse=True),
                estimate_volume_positions(scan.z_mm, sampled, votes[sampled], calibration),
            )
            for excess_errors, estimate in zip(outcomes.values(), estimates, strict=True):
                excess_errors.append(
                    np.abs(estimate.height_mm - scan.position * BODY_HEIGHT_MM) - estimate.half_interval_mm
                )
    for context, excess_errors in outcomes.items():
        excess_mm = np.concatenate(excess_errors)
        fractions = (np.isnan(excess_mm).mean(), (excess_mm <= 0).mean(), (excess_mm > 0).mean())
        print(
            f"| {name} | {context} | {len(excess_mm)} |",
            *(f"{fraction:.1%} |" for fraction in fractions),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("regions", nargs="*", default=list(REGIONS_MM))
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_intermixed_args()
    _, scans = read_corpus(arguments.shared / "corpus")
    print("| left out | asked | slices | refused | interval holds | wrong |\n|---|---|---|---|---|---|")
    for name in arguments.regions:
        measure_region(scans, name, arguments.steps)


if __name__ == "__main__":
    main()
