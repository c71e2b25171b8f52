"""Defines a stack's gaps, for the store's `spans` too, and the slices that a range selects."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ctloc_db.prediction.series_fit import Floats

_GAP_STEPS = 1.75  # times the median step; one missing slice gives 2
_GAP_BOUNDS_MM = (12.0, 25.0)  # a shorter step never hides a level, and a longer one always can
_MAX_HEIGHT_STEP_MM = 50.0  # independently predicted slices can differ by more
_ISOLATED_SLICE_MM = 5.0  # the assumed thickness of a slice without neighbours


def compute_max_step_mm(z_mm: Floats) -> float:
    """Slices further apart than this have a gap between them."""
    step_mm = _GAP_STEPS * float(np.median(np.diff(z_mm))) if len(z_mm) > 1 else 0
    return min(max(step_mm, _GAP_BOUNDS_MM[0]), _GAP_BOUNDS_MM[1])


def split_at_gaps(z_mm: Floats) -> list[NDArray[np.intp]]:
    """The indices of ascending `z_mm`, split at each gap."""
    (starts,) = (z_mm[1:] - z_mm[:-1] > compute_max_step_mm(z_mm)).nonzero()
    return [np.arange(*edges) for edges in pairwise([0, *(starts + 1).tolist(), len(z_mm)])]


def compute_height_spans(z_mm: Floats, height_mm: Floats) -> list[tuple[float, float]]:
    """The minimum and maximum height of each span of slices with a position, in descending order.

    A span is also split where its sorted heights have a gap.
    """
    has_position = np.isfinite(height_mm)
    groups = (
        np.sort(height_mm[has_position][indices])
        for indices in split_at_gaps(z_mm[has_position])
        if len(indices)
    )
    spans = (
        span
        for group_mm in groups
        for span in np.split(group_mm, np.flatnonzero(np.diff(group_mm) > _MAX_HEIGHT_STEP_MM) + 1)
    )
    return sorted(((float(span.min()), float(span.max())) for span in spans), reverse=True)


def find_nearest_slices(z_mm: Floats, query_mm: Floats) -> NDArray[np.intp]:
    return np.searchsorted((z_mm[:-1] + z_mm[1:]) / 2, query_mm)


def is_covered(z_mm: Floats, query_mm: Floats) -> NDArray[np.bool_]:
    """Whether each `query_mm` lies between two slices, or at most half a step past the end of a span."""
    steps = np.diff(z_mm, prepend=-np.inf, append=np.inf)
    steps[steps > compute_max_step_mm(z_mm)] = np.nan
    max_steps = np.fmax(steps[:-1], steps[1:])
    thickness = np.nan_to_num(max_steps, nan=_ISOLATED_SLICE_MM)
    index = find_nearest_slices(z_mm, query_mm)
    return np.asarray(np.abs(query_mm - z_mm[index]) <= thickness[index] / 2 + 1e-6)


def select_slice_range(level_mm: Floats, low_mm: float, high_mm: float, margin_mm: Floats | float) -> range:
    """From the first to the last slice within `margin_mm` of the range, or else the nearest slice."""
    outside_mm = np.maximum(low_mm - level_mm, level_mm - high_mm)
    inside_indices = np.flatnonzero(outside_mm <= margin_mm + 1e-6).tolist() or [
        int(np.nanargmin(outside_mm))
    ]
    return range(inside_indices[0], inside_indices[-1] + 1)
