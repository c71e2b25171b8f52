"""Finds the z offset at which two stacks' features match, and their similarity at that offset.

Distances are normalised by the change within the two stacks over `UNIT_MM`, so that no constant
depends on the scale or the sharpness of one descriptor.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctloc_db.prediction.gaps import compute_max_step_mm
from ctloc_db.prediction.series_fit import Floats, compute_slice_weights_mm

UNIT_MM = 10.0  # slices of one stack this far apart have a squared distance of 1, and so a cost of 0

_SHRINKAGE = 10.0  # damps only the few directions that change fastest, such as the lungs' size
_COST_FLOOR = 0.02  # a smaller squared distance is noise
_NO_EVIDENCE_COST = 0.3
_COARSE_STEP_MM, _FINE_STEP_MM = 1.0, 0.125
_FINE_RADIUS_MM = 10.0
_MIN_COST_MARGIN = 0.1  # anatomy that hardly changes along z matches at every offset
_PRIOR_WEIGHT_MM, _MAX_PRIOR_PENALTY = 5.0, 6.0  # capped, since a position can be grossly wrong
_MAX_BEND_MM, _BEND_LENGTH_MM, _BEND_STIFFNESS = 20.0, 60.0, 0.003
_OFFSET_BATCH_SIZE = 256


@dataclass(frozen=True)
class StackFeatures:
    """The slices of a stack that have features, in ascending z."""

    z_mm: Floats
    features: Floats
    residuals: Floats  # `features` minus the component that all patients share

    def orient_slices(self, direction: int) -> StackFeatures:
        order = slice(None, None, direction)
        return StackFeatures(direction * self.z_mm[order], self.features[order], self.residuals[order])

    def select_span(self, low_mm: float, high_mm: float) -> StackFeatures:
        is_in_span = (self.z_mm >= low_mm) & (self.z_mm <= high_mm)
        return StackFeatures(self.z_mm[is_in_span], self.features[is_in_span], self.residuals[is_in_span])


@dataclass(frozen=True)
class ContentMatch:
    z_mm: Floats  # in A
    offset_mm: Floats  # for each of `z_mm`: z in B minus z in A
    similarity: float  # about 0 for two patients, and 1 for the same images
    overlap_mm: float


def match_content(
    a: StackFeatures, b: StackFeatures, expected_mm: float, sd_mm: float
) -> ContentMatch | None:
    """The best offset, or None if no offset matches. The shorter stack is the query."""
    if not (len(a.z_mm) and len(b.z_mm)) or max(np.ptp(a.z_mm), np.ptp(b.z_mm)) < UNIT_MM:
        return None
    if np.ptp(a.z_mm) <= np.ptp(b.z_mm):
        return _search_offsets(a, b, expected_mm, sd_mm)
    reverse_match = _search_offsets(b, a, -expected_mm, sd_mm)
    return reverse_match and replace(
        reverse_match, z_mm=reverse_match.z_mm + reverse_match.offset_mm, offset_mm=-reverse_match.offset_mm
    )


def _search_offsets(
    query: StackFeatures, target: StackFeatures, expected_mm: float, sd_mm: float
) -> ContentMatch | None:
    costs = _Costs(query, target)
    weights_mm = compute_slice_weights_mm(query.z_mm)
    min_offset, max_offset = target.z_mm[0] - query.z_mm[-1], target.z_mm[-1] - query.z_mm[0]

    coarse_offsets = _list_candidate_offsets(query.z_mm, target.z_mm)
    batches = np.array_split(coarse_offsets, len(coarse_offsets) // _OFFSET_BATCH_SIZE + 1)
    evidence = np.concatenate(
        [weights_mm @ np.nan_to_num(_NO_EVIDENCE_COST - costs.evaluate_offsets(batch)) for batch in batches]
    )
    penalty = np.minimum(0.5 * ((coarse_offsets - expected_mm) / sd_mm) ** 2, _MAX_PRIOR_PENALTY)
    best_index = np.argmax(np.where(evidence > 0, evidence - _PRIOR_WEIGHT_MM * penalty, -np.inf))
    if evidence[best_index] <= 0:
        return None

    # `evidence` is a sum and favours a long overlap, so the fine search uses the mean cost.
    fine_offsets = np.clip(
        coarse_offsets[best_index] + _make_fine_offsets(_FINE_RADIUS_MM), min_offset, max_offset
    )
    mean_costs = _compute_weighted_mean(weights_mm, costs.evaluate_offsets(fine_offsets), np.inf)
    offset = float(fine_offsets[mean_costs.argmin()])
    deltas = _make_fine_offsets(2 * _FINE_RADIUS_MM)
    alternative_costs = _compute_weighted_mean(
        weights_mm, costs.evaluate_offsets(offset + deltas[np.abs(deltas) > _FINE_RADIUS_MM]), np.inf
    )
    if alternative_costs.min() < mean_costs.min() + _MIN_COST_MARGIN:
        return None
    is_overlap = np.isfinite(costs.evaluate_offsets(np.array([offset]))[:, 0])
    similarity = _compute_similarity(query, target, offset, is_overlap)
    # Only the end slices overlap, so their feature distance gives the gap.
    if offset in (
        min_offset,
        max_offset,
    ):
        offset += (
            (1 if offset == max_offset else -1)
            * UNIT_MM
            * np.sqrt(max(np.exp(mean_costs.min()) - _COST_FLOOR, 0))
        )
    bend = _fit_bend(costs, query.z_mm, offset, is_overlap)
    return ContentMatch(query.z_mm, offset + bend, similarity, float(np.ptp(query.z_mm[is_overlap])))


class _Costs:
    """The log squared distance from each query slice to the target, interpolated between its slices."""

    def __init__(self, query: StackFeatures, target: StackFeatures) -> None:
        changes = np.concatenate([_compute_unit_differences(query), _compute_unit_differences(target)])
        variances, directions = np.linalg.eigh(changes.T @ changes / len(changes))
        whitening = directions / np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-12)
        whitening /= np.sqrt(((changes @ whitening) ** 2).sum(axis=1).mean() + 1e-12)
        a, b = query.features @ whitening, target.features @ whitening
        self._squared = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
        self._squared_steps = (np.diff(b, axis=0) ** 2).sum(axis=1)
        self._query_mm, self._target_mm = query.z_mm, target.z_mm

    def evaluate_offsets(self, offsets_mm: Floats) -> Floats:
        """Costs of shape (query slice, offset); NaN outside the target."""
        below, fraction = _find_interpolation_points(self._target_mm, self._query_mm[:, None] + offsets_mm)
        rows = np.arange(len(below))[:, None]
        squared = (1 - fraction) * self._squared[rows, below] + fraction * self._squared[rows, below + 1]
        squared -= fraction * (1 - fraction) * self._squared_steps[below]
        return np.asarray(np.log(_COST_FLOOR + np.maximum(squared, 0)))


def _compute_unit_differences(stack: StackFeatures) -> Floats:
    """The feature difference from each slice to the slice about `UNIT_MM` above, scaled to `UNIT_MM`."""
    above = np.searchsorted(stack.z_mm, stack.z_mm + 0.9 * UNIT_MM)
    below = np.flatnonzero(above < len(above))
    upper = above[below]
    step_mm = stack.z_mm[upper] - stack.z_mm[below]
    scale = UNIT_MM / np.minimum(step_mm, 2 * UNIT_MM)
    differences = stack.features[upper] - stack.features[below]
    return np.asarray(differences * scale[:, None])


def _find_interpolation_points(z_mm: Floats, query_mm: Floats) -> tuple[NDArray[np.intp], Floats]:
    """The slice index below each `query_mm`, and the fraction of the step; NaN outside and in gaps."""
    below = (np.searchsorted(z_mm, query_mm) - 1).clip(0, len(z_mm) - 2)
    step = np.diff(z_mm)[below]
    fraction = (query_mm - z_mm[below]) / step
    slice_distance_mm = np.minimum(fraction, 1 - fraction) * step  # negative outside
    is_usable = (slice_distance_mm > -1e-6) & (
        (step <= compute_max_step_mm(z_mm)) | (slice_distance_mm <= _COARSE_STEP_MM)
    )
    return below, np.where(is_usable, fraction, np.nan)


def _list_candidate_offsets(query_mm: Floats, target_mm: Floats) -> Floats:
    """The multiples of the coarse step at which slices overlap, so that an outlying z adds few offsets."""
    overlap_steps = np.unique(np.round((target_mm - query_mm[:, None]) / _COARSE_STEP_MM))
    radius_mm = np.ceil(compute_max_step_mm(target_mm) / 2)
    deltas = np.arange(-radius_mm, radius_mm + 1, _COARSE_STEP_MM)
    offsets = np.unique(overlap_steps[:, None] * _COARSE_STEP_MM + deltas)
    return np.asarray(offsets.clip(target_mm[0] - query_mm[-1], target_mm[-1] - query_mm[0]))


def _make_fine_offsets(radius_mm: float) -> Floats:
    return np.arange(-radius_mm, radius_mm + _FINE_STEP_MM / 2, _FINE_STEP_MM)


def _compute_weighted_mean(weights: Floats, values: Floats, default: float) -> Floats:
    weight_sum = weights @ np.isfinite(values)
    return np.where(
        weight_sum > 1e-9, weights @ np.nan_to_num(values) / np.maximum(weight_sum, 1e-9), default
    )


def _fit_bend(costs: _Costs, z_mm: Floats, offset_mm: float, is_overlap: NDArray[np.bool_]) -> Floats:
    """Smooth deviations from `offset_mm`, as posture causes in a long scan. They preserve slice order."""
    if np.ptp(z_mm[is_overlap]) < 3 * _BEND_LENGTH_MM:
        return np.zeros(len(z_mm))
    deltas = _make_fine_offsets(_MAX_BEND_MM)
    cost_change = (
        costs.evaluate_offsets(offset_mm + deltas) - costs.evaluate_offsets(np.array([offset_mm]))
    )[is_overlap]
    overlap_z_mm = z_mm[is_overlap]
    kernel = np.exp(
        -0.5 * ((overlap_z_mm[:, None] - overlap_z_mm) / _BEND_LENGTH_MM) ** 2
    ) * compute_slice_weights_mm(overlap_z_mm)
    local_costs = _compute_weighted_mean(kernel, cost_change, np.inf) + _BEND_STIFFNESS * deltas**2
    return np.interp(
        z_mm, overlap_z_mm, _compute_weighted_mean(kernel, deltas[local_costs.argmin(axis=1)], 0)
    )


def _compute_similarity(
    query: StackFeatures, target: StackFeatures, offset_mm: float, is_overlap: NDArray[np.bool_]
) -> float:
    """The mean cosine similarity between the residuals of matched slices."""
    below, fraction = _find_interpolation_points(target.z_mm, query.z_mm[is_overlap] + offset_mm)
    a = query.residuals[is_overlap]
    b = (1 - fraction[:, None]) * target.residuals[below] + fraction[:, None] * target.residuals[below + 1]
    return float(np.mean((a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1) + 1e-12)))
