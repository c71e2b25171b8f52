"""Estimates an organ's ends from a network's outputs for each slice, whose columns `learned.ORGAN` lists."""

from collections.abc import Sequence

import numpy as np

from ctloc_db.anatomy.organs import ORGAN_EDGE_MM
from ctloc_db.prediction.organ_atlas import INWARD_SIGNS, EndEstimates
from ctloc_db.prediction.series_fit import SDS_FOR_90_PERCENT, Floats, compute_slice_weights_mm

_SEARCH_MARGIN_MM = 40.0  # how far the search for an end extends past the volume
_STEP_MM = 1.0
_WINDOW_SD_MM = 15.0
_SD_PER_SCALE, _SPREAD_WEIGHT = 1.0, 0.4  # they weight the network; the calibration scales the interval


def read_organ_outputs(z_mm: Floats, outputs: Floats, half_interval_mm: Sequence[float]) -> EndEstimates:
    """`half_interval_mm` is the calibrated error of `estimate_ends`. z rises cranially."""
    if outputs.shape[1] > 2:
        return _average_distances(z_mm, outputs)
    return EndEstimates(_fit_steps(z_mm, outputs), np.array(half_interval_mm) / SDS_FOR_90_PERCENT)


def estimate_ends(z_mm: Floats, outputs: Floats) -> Floats:
    """The z of an organ's two ends. z rises cranially."""
    return read_organ_outputs(z_mm, outputs, (0, 0)).mean_mm


def _average_distances(z_mm: Floats, outputs: Floats) -> EndEstimates:
    """The log odds give the slice nearest to each end. The slices around it then refine that estimate."""
    log_odds, inside_mm, scale_mm = outputs[:, :2], outputs[:, 2:4], outputs[:, 4:]
    votes_mm = z_mm[:, None] - INWARD_SIGNS * inside_mm
    if len(z_mm) == 1:  # the same result, sooner
        return EndEstimates(votes_mm[0], _SD_PER_SCALE * scale_mm[0])
    mean_mm = z_mm[(INWARD_SIGNS * np.tanh(log_odds / 2)).cumsum(0).argmin(0)]
    for _ in range(2):
        exponents = 0.5 * ((z_mm[:, None] - mean_mm) / _WINDOW_SD_MM) ** 2
        weights = np.exp(exponents.min(0) - exponents) / scale_mm**2
        weights /= weights.sum(0)
        mean_mm = (weights * votes_mm).sum(0)
    variance = weights * ((_SD_PER_SCALE * scale_mm) ** 2 + _SPREAD_WEIGHT * (votes_mm - mean_mm) ** 2)
    return EndEstimates(mean_mm, np.sqrt(variance.sum(0)))


def _fit_steps(z_mm: Floats, log_odds: Floats) -> Floats:
    candidate_count = min(int((np.ptp(z_mm) + 2 * _SEARCH_MARGIN_MM) / _STEP_MM), 2000)
    candidates_mm = np.linspace(z_mm[0] - _SEARCH_MARGIN_MM, z_mm[-1] + _SEARCH_MARGIN_MM, candidate_count)
    # Probabilities are rescaled to [-1, 1]. A squared loss keeps one confident error from dominating.
    expected = np.tanh((z_mm - candidates_mm[:, None]).astype(np.float32) / ORGAN_EDGE_MM / 2)
    # No slice can lie outside both ends, so that output means "unknown" and gets the weight 0.
    predicted = np.tanh(log_odds / 2) * INWARD_SIGNS
    weights = compute_slice_weights_mm(z_mm) * (log_odds.max(1) > -1)
    loss = (expected**2 @ weights)[:, None] - 2 * expected @ (predicted * weights[:, None])
    return np.asarray(candidates_mm[loss.argmin(0)])
