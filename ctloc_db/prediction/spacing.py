"""Checks a header's spacing against the anatomy, which shows the true scale."""

from dataclasses import dataclass

import numpy as np

from ctloc_db.prediction.series_fit import Floats

_MIN_VOTES = 5
_ADULT_TOLERANCE, _CHILD_TOLERANCE = 1.27, 1.4  # the maximum ratio between length scale and width scale
_CHILD_SIZE = 0.8
_MAX_CHILD_SLOPE = 3.6
_MIN_ERROR_SDS = 5.0  # the minimum error of the header, accumulated over the scan
_MIN_HEIGHT_RANGE_SDS = 5.0  # slices that are all mistaken for one level show no scale
_INLIER_SDS, _MIN_INLIER_FRACTION = 2.5, 0.7


@dataclass(frozen=True)
class Spacing:
    """The true spacing divided by the header's: 0.5 if the header's is doubled, and 1 if it is correct."""

    z: float = 1.0
    in_plane: float = 1.0


def check_spacing(z_mm: Floats, height_mm: Floats, sd_mm: Floats, size: float | None) -> Spacing:
    """`size` is the in-plane size relative to an adult's, if known. A child is small along z too."""
    lag = len(z_mm) // 3 + 1
    if len(z_mm) < _MIN_VOTES or (z_mm[lag:] <= z_mm[:-lag]).any():
        return Spacing()
    signed_slope = np.median((height_mm[lag:] - height_mm[:-lag]) / (z_mm[lag:] - z_mm[:-lag]))
    residual_mm = height_mm - signed_slope * z_mm
    is_inlier = np.abs(residual_mm - np.median(residual_mm)) < _INLIER_SDS * sd_mm
    slope, length_sds = abs(float(signed_slope)), np.ptp(z_mm) / np.median(sd_mm)
    if is_inlier.mean() < _MIN_INLIER_FRACTION or slope * length_sds < _MIN_HEIGHT_RANGE_SDS:
        return Spacing()
    size = size or 1 / float(np.clip(slope, 1, _MAX_CHILD_SLOPE))
    error_sds = abs(slope - 1 / size) * length_sds * is_inlier.mean() ** 2
    tolerance = _CHILD_TOLERANCE if size < _CHILD_SIZE else _ADULT_TOLERANCE
    if 1 / tolerance < slope * size < tolerance or error_sds < _MIN_ERROR_SDS:
        return Spacing()
    # The error is attributed to the axis whose scale differs more from an adult's.
    return Spacing(in_plane=1 / size) if abs(np.log(size)) > abs(np.log(slope)) else Spacing(z=slope * size)
