"""Computes a slice's height, and measures of its reliability, from its neighbours."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.prediction.neighbours import Neighbours

# A neighbour's weight falls by the factor e over this distance. Where few patients cover a region,
# the rest of the `k2` neighbours come from other regions and must not dominate the vote.
_DECAY_DISTANCE = 0.03
_INLIER_RADIUS_MM = 30.0
# Held-out patients cannot calibrate a level that only one or two patients cover. Such a level also borders
# on regions that the atlas lacks, whose slices match it.
_MIN_INLIERS = 3
_SINGLE_INLIER_HALF_INTERVAL_MM = 95.0
OPPOSITE_DISTANCE = 2.0  # the largest cosine distance; also assigned to slices classified as noise


@dataclass(frozen=True)
class Votes:
    """One value for each slice; NaN for a slice without neighbours."""

    height_mm: NDArray[np.float64]
    spread_mm: NDArray[np.float64]  # the neighbours' mean distance from that height
    distance: NDArray[np.float64]  # cosine distance to the nearest neighbour
    min_half_interval_mm: NDArray[np.float64]  # a lower bound, above 0 if too few neighbours are inliers
    small_view: NDArray[np.float64]  # above 0 if the field of view cuts the body

    def __getitem__(self, slice_indices: slice | NDArray[np.intp]) -> Votes:
        return Votes(*(values[slice_indices] for values in vars(self).values()))


def compute_votes(
    neighbours: Neighbours, robust: bool, small_view: NDArray[np.float64] | float = 0.0
) -> Votes:
    """The paper takes the neighbours' mean; `robust` takes a weighted mean around their weighted median."""
    is_valid = np.isfinite(neighbours.distance)
    heights = np.where(is_valid, neighbours.position, 0) * BODY_HEIGHT_MM
    has_neighbour, first_distance = is_valid[:, 0], neighbours.distance[:, 0]
    min_distance = np.where(has_neighbour, first_distance, np.nan).astype(np.float64)
    weights = (
        np.exp((min_distance[:, None] - neighbours.distance) / _DECAY_DISTANCE)
        if robust
        else np.where(is_valid[:, :1], is_valid, np.nan)
    )
    inlier_weights = weights
    if robust:
        disagreement = np.abs(heights[:, :, None] - heights[:, None, :])
        cost = np.where(is_valid, np.einsum("qij,qj->qi", disagreement, weights), np.inf)
        median = np.take_along_axis(heights, cost.argmin(1)[:, None], 1)
        inlier_weights = weights * (np.abs(heights - median) <= _INLIER_RADIUS_MM)
    height = (inlier_weights * heights).sum(1) / inlier_weights.sum(1)
    spread = (weights * np.abs(heights - height[:, None])).sum(1) / weights.sum(1)
    inlier_count = (is_valid & (np.abs(heights - height[:, None]) <= _INLIER_RADIUS_MM)).sum(1)
    has_few_inliers = robust & (inlier_count < np.minimum(is_valid.sum(1), _MIN_INLIERS))
    min_half_interval_mm = has_few_inliers * _SINGLE_INLIER_HALF_INTERVAL_MM / np.maximum(inlier_count, 1)
    return Votes(height, spread, min_distance, min_half_interval_mm, small_view + 0 * min_distance)
