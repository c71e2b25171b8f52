"""Crops a scan to clinical fields of view. It shares no code with training."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from benchmarks.held_out.cases import Case

_PIXEL_MM = 2.5
_MIN_LENGTH_MM = 80
# The width, the heights, and how far the centre lies behind and beside the body's middle; None: on the spine.
VIEWS = {
    "lumbar spine": (160, (990, 1230), None),
    "thoracic spine": (160, (1180, 1440), None),
    "heart": (190, (1210, 1350), [(-15, 20)]),
    "shoulder": (200, (1340, 1480), [(10, -125), (10, 125)]),
    "hip": (180, (810, 980), [(0, -90), (0, 90)]),
}


def iter_views(case: Case, name: str) -> Iterator[Case]:
    width_mm, (low_mm, high_mm), offsets_mm = VIEWS[name]
    selection = (case.true_mm >= low_mm) & (case.true_mm <= high_mm)
    if case.is_limb or not selection.any() or np.ptp(case.z_mm[selection]) < _MIN_LENGTH_MM:
        return
    case = case.select_slices(selection)
    grid = case.scan.grid
    body = ndimage.binary_fill_holes(ndimage.binary_opening((grid > -400).mean(0) > 0.3, iterations=4))
    middle = np.array(ndimage.center_of_mass(body))
    if offsets_mm is None:
        rows, columns = np.indices(body.shape)
        bone = (grid > 200).mean(0) * body * (np.abs(columns - middle[1]) < 12) * (rows > middle[0] - 4)
        centres = [np.array(ndimage.center_of_mass(bone)) - [4, 0]]
    else:
        centres = [middle + np.divide(offset_mm, _PIXEL_MM) for offset_mm in offsets_mm]
    half = round(width_mm / _PIXEL_MM / 2)
    padded = np.pad(grid, ((0, 0), (2 * half,) * 2, (2 * half,) * 2), constant_values=-1000)
    for top, left in np.round(centres).astype(int) + half:
        view = padded[:, top : top + 2 * half, left : left + 2 * half].copy()
        if case.scan.volume_id % 2:
            view[:, np.hypot(*(np.indices(view.shape[1:]) - half + 0.5)) > half] = -1000
        yield case.replace_grid(view)
