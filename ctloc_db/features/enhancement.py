"""Measures the HU of the vessels and organs that take up intravenous contrast.

Each region is placed by the height on the standard body and by the spinal canal, so no network is needed.
Offsets are in mm from the canal's centre: `y` grows posteriorly, and `x` towards the patient's left.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ctloc_db.features.body import crop_square, find_body_centre
from ctloc_db.features.spine import find_spine_centre

type _Images = NDArray[np.float32]  # (slice, row, column)

_MIN_SLICES, _MAX_SLICES = 4, 16
_MIN_SLICES_TO_SKIP = 12  # from here, the canal and the aorta are searched in every other slice, to save time
_LOWEST_MM, _HIGHEST_MM = 1060, 1355  # from above the aortic bifurcation to below the arch
_PIXEL_MM = 2.5
_BOX_SIZE, _CANAL_ROW, _CANAL_COLUMN = 100, 60, 50


@dataclass(frozen=True)
class _Region:
    height_mm: tuple[float, float]
    y_mm: tuple[float, float]
    x_mm: tuple[float, float]

    def crop_windows(self, boxes: _Images, height_mm: NDArray[np.float64]) -> _Images:
        top, bottom = (_CANAL_ROW + round(y / _PIXEL_MM) for y in self.y_mm)
        left, right = (_CANAL_COLUMN + round(x / _PIXEL_MM) for x in self.x_mm)
        start, stop = np.searchsorted(height_mm, self.height_mm)
        return boxes[start:stop, top:bottom, left:right]


_AORTA = _Region((0, np.inf), (-100, 10), (-45, 75))
_HEART = _Region((1285, np.inf), (-120, -60), (-35, 25))
_LIVER = _Region((1140, 1275), (-120, -10), (-120, -45))
_SPLEEN = _Region((1150, 1260), (-40, 35), (50, 125))
_PORTAL_VEIN = _Region((1125, 1200), (-115, -65), (-50, 0))
_RENAL_PELVES = [_Region((1075, 1175), (-60, -10), x_mm) for x_mm in ((-85, -35), (35, 85))]

# The aorta's median offset at each height.
_AORTA_HEIGHTS_MM = (1075, 1165, 1225, 1285, 1345)
_AORTA_Y_MM, _AORTA_X_MM = (-60, -54, -46, -36, -35), (4, 11, 17, 26, 29)
# From front to back, in pixels: the vertebral body, and then the canal and the arch.
_BODY_TEMPLATE = np.repeat([0.125, 0], [8, 10])
_CANAL_TEMPLATE = np.repeat([0, -0.5, 0, 0.25], [9, 4, 1, 4])
_MIN_AORTA_AGREEMENT = 0.6  # the share of the slices' weight that must lie near the median HU
_MIN_PARENCHYMA_PIXELS = 200


def select_slices(height_mm: NDArray[np.float64]) -> NDArray[np.intp]:
    """The indices of the slices to measure, in ascending `height_mm`; none if there are too few."""
    indices = np.flatnonzero((height_mm >= _LOWEST_MM) & (height_mm <= _HIGHEST_MM))
    if len(indices) < _MIN_SLICES:
        return indices[:0]
    rows = np.unique(np.linspace(0, len(indices) - 1, _MAX_SLICES).round().astype(np.intp))
    return indices[np.argsort(height_mm[indices], kind="stable")[rows]]


def measure_regions(grid: NDArray[np.int16], height_mm: NDArray[np.float64]) -> dict[str, int]:
    """The HU of each region that the slices of `grid` show, in ascending `height_mm`. The keys are stored."""
    step = 2 if len(grid) >= _MIN_SLICES_TO_SKIP else 1
    canal_centres = {
        index: _find_canal_centre(grid[index], body_centre)
        for index in range(0, len(grid), step)
        if (body_centre := find_body_centre(grid[index]))
    }
    if len(canal_centres) < _MIN_SLICES:
        return {}
    boxes, canal_indices = _crop_boxes(grid, canal_centres), list(canal_centres)

    def measure_region(measure: Callable[[_Images], float], region: _Region) -> float:
        windows = region.crop_windows(boxes, height_mm)
        return measure(windows) if len(windows) > 1 else np.nan

    hu = {
        "aorta": _measure_aorta(
            _AORTA.crop_windows(boxes, height_mm)[canal_indices], height_mm[canal_indices]
        ),
        "heart": measure_region(lambda windows: _measure_brightest_plateau(windows, 5), _HEART),
        "liver": measure_region(_measure_parenchyma, _LIVER),
        "spleen": measure_region(_measure_parenchyma, _SPLEEN),
        "portal_vein": measure_region(lambda windows: _measure_brightest_plateau(windows, 3), _PORTAL_VEIN),
        # Excretion is bilateral, unlike most stones, clips and loops of bowel.
        "renal_pelves": np.min([measure_region(_measure_peak, region) for region in _RENAL_PELVES]),
    }
    return {name: round(float(value)) for name, value in hu.items() if np.isfinite(value)}


def _find_canal_centre(pixels: NDArray[np.int16], body_centre: tuple[float, float]) -> tuple[float, float]:
    """The (row, column) of the gap between body and arch, on the midline through the spine's centre."""
    row, column = find_spine_centre(pixels, body_centre)
    profile = np.clip(crop_square(pixels, (row + 4, column), 48)[:, 22:27], 0, 200).mean(1)
    # Without the limit of 120 HU, an enhanced aorta and an osteoporotic body would match as body and canal.
    scores = np.correlate(np.minimum(profile, 120), _BODY_TEMPLATE) + np.correlate(profile, _CANAL_TEMPLATE)
    offsets = np.arange(len(scores)) - 9
    return row + float(offsets[np.argmax(scores - 3 * np.abs(offsets - 2))]), column


def _crop_boxes(grid: NDArray[np.int16], canal_centres: dict[int, tuple[float, float]]) -> _Images:
    """Uses a running median of the centres, since a bright aorta can displace those of single slices."""
    padded_centres = np.pad(list(canal_centres.values()), ((2, 2), (0, 0)), "reflect")
    medians = np.median(sliding_window_view(padded_centres, 5, axis=0), axis=2)
    medians += (_BOX_SIZE / 2 - _CANAL_ROW, _BOX_SIZE / 2 - _CANAL_COLUMN)
    rows, columns = (
        np.interp(range(len(grid)), list(canal_centres), values).tolist() for values in medians.T
    )
    crops = [
        crop_square(pixels, (row, column), _BOX_SIZE)
        for pixels, row, column in zip(grid, rows, columns, strict=True)
    ]
    return np.array(crops, np.float32)


def _concatenate_rows(windows: _Images) -> NDArray[np.float32]:
    """One tall image, so that a filter takes one call for all slices."""
    return windows.reshape(-1, windows.shape[2])


def _measure_aorta(windows: _Images, height_mm: NDArray[np.float64]) -> float:
    """The weighted median over the slices of the best disc's HU; NaN if the slices disagree."""
    image = _concatenate_rows(windows)
    mean_hu = cv2.blur(image, (3, 3))
    # Fat and gas are excluded, and so is contrast in a structure over 30 mm wide, such as the stomach.
    wide_hu = cv2.dilate(cv2.erode(mean_hu, np.ones((13, 13), np.uint8)), np.ones((19, 19), np.uint8))
    is_excluded = (mean_hu < 10) | (wide_hu > np.maximum(0.8 * mean_hu, 150))
    scores = (_score_discs(image) - is_excluded).reshape(windows.shape) - _penalise_offsets(height_mm)
    scores = scores.reshape(len(windows), -1)
    hu = mean_hu.reshape(scores.shape)[np.arange(len(scores)), scores.argmax(1)]
    weights = np.maximum(scores.max(1) + 0.1, 0.01)
    median_hu = float(np.quantile(hu, 0.5, weights=weights, method="inverted_cdf"))
    agreement = np.average(np.abs(hu - median_hu) < 20 + 0.25 * median_hu, weights=weights)
    return median_hu if agreement >= _MIN_AORTA_AGREEMENT else np.nan


def _score_discs(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """High at the centre of a uniform disc of 15 to 30 mm that is denser than its surroundings.

    Only the gradients' directions count, so that an unenhanced aorta in fat scores like an enhanced one.
    """
    compressed = np.log(np.maximum(image, -100) + 200)
    gradients = [cv2.Sobel(compressed, -1, dx, 1 - dx, scale=1 / 8) for dx in (0, 1)]
    magnitude = cv2.magnitude(*gradients)
    offsets = np.mgrid[-6:7, -6:7].astype(np.float32)
    radius = np.hypot(*offsets)
    ring = ((radius >= 3) & (radius <= 6.5)) / np.maximum(radius, 1)
    kernels = -offsets * ring / np.maximum(radius, 1) / ring.sum()  # unit vectors towards the centre
    scores = -2 * cv2.blur(magnitude, (3, 3))
    for gradient, kernel in zip(gradients, kernels, strict=True):
        scores += cv2.filter2D(gradient / (magnitude + 0.04), -1, kernel)
    return np.asarray(scores, np.float32)


def _penalise_offsets(height_mm: NDArray[np.float64]) -> _Images:
    """Grows with the distance from the aorta's usual offset, and inside the vertebral body."""
    y_mm = np.arange(*_AORTA.y_mm, _PIXEL_MM, dtype=np.float32)[:, None]
    x_mm = np.arange(*_AORTA.x_mm, _PIXEL_MM, dtype=np.float32)
    usual_y_mm, usual_x_mm = (
        np.interp(height_mm, _AORTA_HEIGHTS_MM, offsets_mm).astype(np.float32)[:, None, None]
        for offsets_mm in (_AORTA_Y_MM, _AORTA_X_MM)
    )
    in_vertebra = np.exp(-(((y_mm + 24) / 20) ** 4) - (x_mm / 14) ** 4)
    squared_distance_mm2 = (y_mm - usual_y_mm) ** 2 + (x_mm - usual_x_mm) ** 2
    return np.asarray(squared_distance_mm2 / 2000 + 0.4 * in_vertebra, np.float32)


def _measure_parenchyma(windows: _Images) -> float:
    """The median HU of uniform soft tissue."""
    mean_hu, kernel = cv2.blur(_concatenate_rows(windows), (3, 3)), np.ones((5, 5), np.uint8)
    low, high = cv2.erode(mean_hu, kernel), cv2.dilate(mean_hu, kernel)
    hu = mean_hu[(low > -20) & (high < 300) & (high - low < 40 + 0.2 * high)]
    return float(np.median(hu)) if len(hu) > _MIN_PARENCHYMA_PIXELS else np.nan


def _measure_brightest_plateau(windows: _Images, size: int) -> float:
    """The median over the slices of the highest HU that fills a square of `size` pixels."""
    eroded = cv2.erode(cv2.blur(_concatenate_rows(windows), (2, 2)), np.ones((size, size), np.uint8))
    return float(np.median(eroded.reshape(len(windows), -1).max(1)))


def _measure_peak(windows: _Images) -> float:
    """How far the brightest spot under 12 mm exceeds its surroundings, in HU."""
    image = cv2.blur(np.maximum(_concatenate_rows(windows), 0), (2, 2))
    return float(cv2.morphologyEx(image, cv2.MORPH_TOPHAT, np.ones((5, 5), np.uint8)).max())
