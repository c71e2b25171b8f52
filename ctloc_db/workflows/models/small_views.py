"""Crops held-out scans to small fields of view, so that calibration needs no real small-view scans."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctloc_db.features.body import BACKGROUND_HU, crop_square, find_body_centre
from ctloc_db.features.descriptors import Descriptor
from ctloc_db.features.learned import SMALL_VIEW, LearnedDescriptor
from ctloc_db.features.spine import find_spine_centre
from ctloc_db.imaging.grid import PIXEL_MM
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.workflows.models.atlas_sample import PixelScan
from ctloc_db.workflows.models.folds import FeatureScan

_WIDTHS_MM = (150, 220)
_LENGTHS_MM = (120, 300)
_TRUNK_POSITIONS = (0.47, 0.87)
_HEART_POSITIONS = (0.70, 0.81)
_MAX_LATERAL_OFFSET_MM = 120
_HEART_OFFSET_MM = ((-25, 20), (12, 12))  # the mean and SD, posterior and to the left of the body's centre
_SPINE, _HEART = "spine", "heart"
_TARGETS = ("lateral", _SPINE, _HEART)


def simulate_small_views(scans: Sequence[PixelScan], descriptor: Descriptor) -> list[FeatureScan]:
    """Crops one view of each of `_TARGETS` from each trunk scan, if `descriptor` has `SMALL_VIEW`."""
    if not (isinstance(descriptor, LearnedDescriptor) and SMALL_VIEW in descriptor.columns):
        return []
    views = (_crop_view(scan, target) for scan in scans for target in _TARGETS)
    return [view.to_feature_scan(descriptor) for view in views if view]


def _crop_view(scan: PixelScan, target: str) -> PixelScan | None:
    rng = np.random.default_rng([_TARGETS.index(target), *scan.grid.shape])
    low, high = _HEART_POSITIONS if target == _HEART else _TRUNK_POSITIONS
    indices = sample_slices(scan.z_mm)
    indices = indices[(scan.position[indices] > low) & (scan.position[indices] < high)]
    if not len(indices) or scan.grid.shape[2] * PIXEL_MM < _WIDTHS_MM[1] + 30:
        return None
    middle_index = rng.choice(indices)
    if not (body_centre := find_body_centre(scan.grid[middle_index])):
        return None
    indices = indices[np.abs(scan.z_mm[indices] - scan.z_mm[middle_index]) < rng.uniform(*_LENGTHS_MM) / 2]
    offset_mm = (
        rng.normal(*_HEART_OFFSET_MM)
        if target == _HEART
        else (0, rng.uniform(-1, 1) * _MAX_LATERAL_OFFSET_MM)
    )
    centre = body_centre[0] + offset_mm[0] / PIXEL_MM, body_centre[1] + offset_mm[1] / PIXEL_MM
    if target == _SPINE:
        centre = find_spine_centre(scan.grid[middle_index], body_centre)
    side_px = int(rng.uniform(*_WIDTHS_MM) / PIXEL_MM)
    grid = np.array([crop_square(pixels, centre, side_px) for pixels in scan.grid[indices]])
    if rng.random() < 0.5:  # a circular field of view, as most scanners reconstruct
        grid[:, np.hypot(*(np.indices((side_px, side_px)) - (side_px - 1) / 2)) > side_px / 2] = BACKGROUND_HU
    z_mm = scan.z_mm[indices]
    organs = {name: label.clip_ends(z_mm[0], z_mm[-1]) for name, label in scan.organs.items()}
    return replace(scan, z_mm=z_mm, position=scan.position[indices], grid=grid, organs=organs)
