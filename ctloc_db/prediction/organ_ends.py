"""An organ's ends in a volume, and whether the volume contains the whole organ."""

from dataclasses import dataclass

import numpy as np

from ctloc_db.anatomy.organs import Coverage
from ctloc_db.prediction.organ_atlas import INWARD_SIGNS
from ctloc_db.prediction.series_fit import Floats

_MIN_OVERLAP_MM = 3.0
_MAX_UNRECOGNISED_MM = 25.0  # between two recognised slices; a longer step could hide an end
# In half intervals: how far an end must lie inside or outside the volume for a certain coverage.
_INSIDE_THRESHOLD, _OUTSIDE_THRESHOLD = 0.8, 0.5
_MARGIN_FACTOR = 1.25  # in half intervals: the crop margin that includes the whole organ


@dataclass(frozen=True)
class OrganEnd:
    z_mm: float  # clipped to the volume's extent
    half_interval_mm: float  # of 90%
    margin_mm: float  # a crop that extends this far past `z_mm` includes the whole organ
    cut: bool  # the organ extends past the last recognised slice


@dataclass(frozen=True)
class DetectedOrgan:
    low: OrganEnd  # the end with the lower z
    high: OrganEnd
    coverage: Coverage


def classify_organ_coverage(
    ends_mm: Floats,
    half_interval_mm: Floats,
    spans_mm: Floats,
    recognised_mm: Floats,
    small_view: bool,
    z_factor: float,
) -> list[DetectedOrgan | None]:
    """For each row of `ends_mm`, the organ, or None if the recognised slices do not contain it.

    `spans_mm` has the first and last z between gaps, and `recognised_mm` the z of the recognised slices.
    The results' lengths are divided by `z_factor`.
    """
    edges_mm, outermost_mm = spans_mm[[0, -1], [0, 1]], recognised_mm[[0, -1]]
    low_mm, high_mm = ends_mm[:, :1], ends_mm[:, 1:]
    first_mm, last_mm = spans_mm.clip(*outermost_mm).T
    is_shown = (
        (low_mm < high_mm) & (low_mm + _MIN_OVERLAP_MM < last_mm) & (first_mm < high_mm - _MIN_OVERLAP_MM)
    ).any(1)
    # An end far outside the recognised slices can lie anywhere up to the volume's edge. A near one, as under
    # the vertex, which few atlas patients show, is only less certain.
    overshoot_mm = INWARD_SIGNS * (outermost_mm - ends_mm)
    is_inside = INWARD_SIGNS * (ends_mm - edges_mm) >= 0
    is_unobserved = ~is_inside | (overshoot_mm > _MAX_UNRECOGNISED_MM)
    ends_mm = np.where(is_unobserved & is_inside, edges_mm, ends_mm)
    observed_mm = np.where(is_unobserved, ends_mm.clip(*outermost_mm), ends_mm)
    half_mm = np.maximum(half_interval_mm, np.abs(recognised_mm - observed_mm[..., None]).min(2))
    min_depth = (INWARD_SIGNS * (ends_mm - spans_mm[:, None]) / half_mm).min(2).max(0)
    before_mm, after_mm = recognised_mm[:-1], recognised_mm[1:]
    has_gap = (
        (after_mm - before_mm > _MAX_UNRECOGNISED_MM) & (after_mm > low_mm) & (before_mm < high_mm)
    ).any(1)
    is_whole = (min_depth > _INSIDE_THRESHOLD) & ~has_gap & (not small_view)
    lengths_mm = np.dstack([ends_mm.clip(*edges_mm), half_mm, _MARGIN_FACTOR * half_mm]) / z_factor

    def make_organ(row: int) -> DetectedOrgan:
        low, high = map(OrganEnd, *lengths_mm[row].T.tolist(), is_unobserved[row].tolist(), strict=True)
        is_partial = min_depth[row] < -_OUTSIDE_THRESHOLD
        return DetectedOrgan(low, high, "whole" if is_whole[row] else "partial" if is_partial else "unsure")

    return [make_organ(row) if is_shown[row] else None for row in range(len(ends_mm))]
