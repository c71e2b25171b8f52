"""Refusal rates for arms and shoulders, and for headers with a wrong spacing."""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from benchmarks.bench import print_header, print_row
from benchmarks.held_out.arms import iter_arms
from benchmarks.held_out.cases import Case
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.prediction.spacing import Spacing

_MAX_CORRECT_ERROR_MM = 20  # a volume's mean error
_SHOULDER_AND_CHEST_MM = (1200, 1520)


def print_report(cases: Sequence[Case]) -> None:
    _report_arms(cases)
    print_header(
        "Spacing",
        "the header's spacing",
        "volumes",
        "refused",
        "flagged",
        "their mean error",
        "not flagged",
        "of those, wrong",
    )
    _report_spacing("right, in limbs", [(case, 1.0) for case in cases if case.is_limb])
    trunks = [
        c.select_slices(sample_slices(c.z_mm)) for c in cases if not c.is_limb and np.nanmax(c.true_mm) > 800
    ]
    for factor in (1, 0.1, 0.5, 0.7, 1.25, 1.5, 2, 10):
        _report_spacing(f"z times {factor}", [(case, factor) for case in trunks])
    for factor, z_factor in ((0.25, 1), (0.5, 1), (0.7, 1), (1.4, 1), (2, 1), (0.6, 0.6)):
        grids = (
            [cv2.resize(pixels, None, fx=factor, fy=factor) for pixels in c.scan.grid] for c in trunks[::2]
        )
        resized = [
            (c.replace_grid(np.array(grid)), z_factor) for c, grid in zip(trunks[::2], grids, strict=True)
        ]
        _report_spacing(f"{'pixels' if z_factor == 1 else 'a child: both'} times {factor}", resized)


def _report_arms(cases: Sequence[Case]) -> None:
    print_header(
        "Arms", "kind", "volumes", "placed", "misplaced", "slices", "placed alone", "misplaced alone"
    )
    groups = defaultdict(list)
    for case in (case for case in cases if not case.is_limb):
        limbs = [other.scan.grid for other in cases if other.is_limb and other.fold == case.fold]
        for kind, indices, grid in iter_arms(case.scan.grid, case.z_mm, case.true_mm, limbs):
            arm = case.select_slices(indices[::2]).replace_grid(grid[::2])
            groups[kind].append([arm.estimate_positions(alone).height_mm for alone in (False, True)])
    groups["all"] = [arm for group in groups.values() for arm in group]
    low_mm, high_mm = _SHOULDER_AND_CHEST_MM
    for kind, group in groups.items():
        middles_mm = np.array([np.median(whole) for whole, _ in group])
        row = []
        for height_mm in (middles_mm, np.concatenate([alone for _, alone in group])):
            is_misplaced = (height_mm < low_mm) | (height_mm > high_mm)
            row += [len(height_mm), f"{np.isfinite(height_mm).mean():.0%}", f"{is_misplaced.mean():.1%}"]
        print_row(kind, *row)


def _report_spacing(name: str, cases: Sequence[tuple[Case, float]]) -> None:
    flagged, unflagged = [], []
    for case, factor in cases:
        if not (estimate := case.estimate_positions(z_factor=factor)).refusal:
            error_mm = np.nanmean(np.abs(estimate.height_mm - case.true_mm))
            (unflagged if estimate.spacing == Spacing() else flagged).append(error_mm)
    refused_count, wrong_count = (
        len(cases) - len(flagged) - len(unflagged),
        sum(error > _MAX_CORRECT_ERROR_MM for error in unflagged),
    )
    print_row(
        name,
        len(cases),
        refused_count,
        len(flagged),
        f"{np.mean(flagged):.1f} mm" if flagged else "",
        len(unflagged),
        wrong_count,
    )
