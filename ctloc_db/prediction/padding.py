"""Detects padding and out-of-order slices, and excludes them from a volume's fit."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason
from ctloc_db.prediction.organ_ends import DetectedOrgan
from ctloc_db.prediction.position_estimate import PositionEstimate, make_refused_estimate
from ctloc_db.prediction.series_fit import Floats

Mask = NDArray[np.bool_]

_MAX_COPY_DIFFERENCE = 2e-3  # relative to the largest feature; covers the rounding of stored features
_REPEAT_LIMITS_MM = (6.0, 12.0)
_MAX_THICKNESS_MM = 25.0
_MIN_DISPLACEMENT_MM = 40.0
_DISCONTINUITY_FACTOR = 3.0  # times the median distance between the vectors of adjacent slices
_MIN_INSERTION_MM = 15.0


@dataclass(frozen=True)
class Padding:
    """Masks over the slices that have features."""

    is_blank: Mask  # without tissue, or a copy of the adjacent slice
    is_noise: Mask  # one value above air, with or without noise
    is_original: Mask  # the real slice of a group of copies


def find_repeats(z_mm: Floats, features: NDArray[np.float32]) -> list[NDArray[np.intp]]:
    """The row indices of each group of adjacent, equal slices. The first index is the original's.

    Nearest-neighbour upsampling repeats every slice over its thickness, so only longer groups count.
    """
    if len(features) < 2:
        return []
    differences = np.abs(np.diff(features, axis=0)).max(1)
    is_copy = differences <= _MAX_COPY_DIFFERENCE * np.abs(features[1:]).max(1)
    if not is_copy.any():
        return []
    starts = np.flatnonzero(np.r_[True, ~is_copy])
    ends = np.r_[starts[1:], len(z_mm)] - 1
    lengths_mm = z_mm[ends] - z_mm[starts]
    limit_mm = _REPEAT_LIMITS_MM[0]
    if len(starts) > 2:
        step_mm, length_mm = np.median(np.diff(z_mm[starts])), np.median(lengths_mm)
        limit_mm = max(np.clip(1.5 * step_mm, *_REPEAT_LIMITS_MM), min(2 * length_mm, _MAX_THICKNESS_MM))
    # The original is at the end that is more similar to the slice beyond it.
    border_differences = np.nan_to_num(np.r_[np.nan, differences, np.nan], nan=np.inf)
    return [
        np.arange(start, end + 1)[:: 1 if border_differences[start] <= border_differences[end + 1] else -1]
        for start, end in zip(starts[lengths_mm > limit_mm], ends[lengths_mm > limit_mm], strict=True)
    ]


def get_probe_indices(z_mm: Floats, slice_index: int) -> NDArray[np.intp]:
    """`slice_index`, and the nearest slice whose equality with it would show that both are repeats."""
    distances_mm = np.abs(z_mm - z_mm[slice_index])
    return np.union1d(
        [slice_index], np.where(distances_mm > _REPEAT_LIMITS_MM[1], distances_mm, np.inf).argmin()
    )


def find_displaced_groups(
    vectors: NDArray[np.float32], residual_mm: Floats, half_interval_mm: Floats
) -> list[NDArray[np.intp]]:
    """The row indices of each group of adjacent slices that belongs at another z.

    `residual_mm` is the vote minus the fit, NaN without a vote. A wrong vote alone is no evidence, so the
    vectors must be discontinuous at the group's borders too.
    """
    rows = np.flatnonzero(np.isfinite(residual_mm))
    if len(rows) < 2:
        return []
    distances = np.linalg.norm(np.diff(vectors[rows], axis=0), axis=1)
    is_border = distances > _DISCONTINUITY_FACTOR * np.median(distances[distances > 0].tolist() or [0])
    is_border &= np.abs(np.diff(residual_mm[rows])) > _MIN_DISPLACEMENT_MM
    is_border &= np.diff(rows) == 1
    is_far = np.abs(residual_mm) > np.maximum(_MIN_DISPLACEMENT_MM, 2 * half_interval_mm)
    return [group for group in np.split(rows, np.flatnonzero(is_border) + 1) if is_far[group].mean() > 0.5]


def expand_mask(row_mask: Mask, slice_indices: NDArray[np.intp], slice_count: int) -> Mask:
    """Extends a mask of `slice_indices` to all slices. A slice between two rows is masked if either is."""
    return np.interp(np.arange(slice_count), slice_indices, row_mask.astype(float)) > 0


def remove_insertions(
    z_mm: Floats,
    kept_indices: NDArray[np.intp],
    vector_indices: NDArray[np.intp],
    vectors: NDArray[np.float32],
) -> Floats:
    """The z of `kept_indices` without the length of any padding that was inserted, and replaced no anatomy.

    The slices on both sides of inserted padding are much more similar than others at that distance.
    """
    kept_z_mm = z_mm[kept_indices]
    if len(kept_indices) == len(z_mm):
        return kept_z_mm
    gap_lengths_mm = np.r_[0, z_mm[kept_indices[1:]] - z_mm[kept_indices[:-1] + 1]]
    positions = np.searchsorted(kept_indices, vector_indices)
    joined_z_mm = (kept_z_mm - gap_lengths_mm.cumsum())[positions]
    for gap in np.flatnonzero(gap_lengths_mm >= _MIN_INSERTION_MM):
        lag_mm, row = min(gap_lengths_mm[gap], np.ptp(joined_z_mm) / 2), np.searchsorted(positions, gap)
        lagged_rows = np.searchsorted(joined_z_mm, joined_z_mm + lag_mm).clip(max=len(vectors) - 1)
        is_at_lag = np.abs(joined_z_mm[lagged_rows] - joined_z_mm - lag_mm) < lag_mm / 2
        distances = np.linalg.norm(vectors - vectors[lagged_rows], axis=1)[is_at_lag]
        if len(distances) and np.linalg.norm(vectors[row] - vectors[row - 1]) < np.median(distances) / 2:
            kept_z_mm[gap:] -= gap_lengths_mm[gap]
    return kept_z_mm


def expand_estimate(
    estimate: PositionEstimate, z_mm: Floats, kept_indices: NDArray[np.intp], fit_z_mm: Floats
) -> PositionEstimate:
    """Expands the `estimate` of `kept_indices`, fitted at `fit_z_mm`, to all slices at `z_mm`."""
    if len(kept_indices) == len(z_mm):
        return estimate
    arrays = {}
    for name in ("height_mm", "half_interval_mm", "reasons"):
        arrays[name] = getattr(make_refused_estimate(len(z_mm), Reason.EMPTY), name)
        arrays[name][kept_indices] = getattr(estimate, name)
    organ_estimate = estimate.organ_based_estimate and expand_estimate(
        estimate.organ_based_estimate, z_mm, kept_indices, fit_z_mm
    )
    organs = estimate.organs and {
        name: _map_organ_z(organ, fit_z_mm, z_mm[kept_indices]) for name, organ in estimate.organs.items()
    }
    return replace(estimate, **arrays, organ_based_estimate=organ_estimate, organs=organs)


def _map_organ_z(organ: DetectedOrgan, source_z_mm: Floats, target_z_mm: Floats) -> DetectedOrgan:
    low, high = (
        replace(end, z_mm=float(np.interp(end.z_mm, source_z_mm, target_z_mm)))
        for end in (organ.low, organ.high)
    )
    return replace(organ, low=low, high=high)
