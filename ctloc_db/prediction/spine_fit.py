"""Refines a volume's map, which follows the organs, with the spine network's output.

The spine's offset from that map drifts slowly along z, within the map's uncertainty. The most probable
vertebra count gives the result, and any alternative count widens the interval.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctloc_db.prediction.series_fit import Floats

_OFFSETS = np.linspace(-4.5, 4.5, 91)  # in standard deviations of the map
_MIN_SD_MM = 10.0
_DRIFT_LENGTH_MM = 400.0
_ROW_WEIGHT = 0.5  # adjacent rows share input slices, so they are not independent
_FULL_WEIGHT_PROBABILITY = 0.5  # rows with a lower peak probability get less weight
_MIN_CONFIDENT_WEIGHT = 0.5  # the mean over the rows
_MIN_PROBABILITY = 0.005  # the minimum probability of any height
_MIN_LENGTH_MM = 50.0
_MAX_STEP_MM = 12.0
_MIN_HEIGHT_MM = 990.0  # in the sacrum, the spine network is no better than the votes
_DECAY_LENGTH_MM = 60.0  # of a row's influence along z
_SAME_COUNT_RADIUS_MM = 14.0  # half a vertebra
_LABEL_SD_MM = 3.0  # the uncertainty of a vertebra's labelled centre
_AMBIGUOUS_FRACTION = 0.027
_SHIFT_SD_FACTOR = 0.3  # a larger shift from the organs makes a miscount more probable


@dataclass(frozen=True)
class SpineReader:
    read: Callable[[NDArray[np.intp]], Floats]  # maps indices of sampled slices to bin probabilities
    bins_mm: Floats
    row_mm: float  # the expected distance between those slices


@dataclass(frozen=True)
class SpineFit:
    height_mm: Floats
    sd_mm: Floats
    is_count_ambiguous: bool  # the vertebrae could also be counted one higher or lower
    is_confident: bool  # False if the view shows too little of the spine and ribs to rely on


def fit_spine(
    z_mm: Floats, height_mm: Floats, sd_mm: Floats, sampled_indices: NDArray[np.intp], reader: SpineReader
) -> SpineFit | None:
    """Refines the map of all slices, whose height rises with `z_mm`. None if too little spine is in view."""
    order = np.argsort(z_mm)
    rows_z = np.arange(z_mm.min(), z_mm.max() + reader.row_mm / 2, reader.row_mm)
    rows_mm, rows_sd = (np.interp(rows_z, z_mm[order], values[order]) for values in (height_mm, sd_mm))
    offsets_mm = np.maximum(rows_sd, _MIN_SD_MM)[:, None] * _OFFSETS
    likelihood, weight = _compute_likelihoods(rows_z, rows_mm, offsets_mm, z_mm[sampled_indices], reader)
    if not weight.any():
        return None

    posterior = _compute_posterior(
        (likelihood + _MIN_PROBABILITY) ** (_ROW_WEIGHT * weight[:, None]), reader.row_mm
    )
    # Average only the most probable count: a mean between two counts would be wrong for both.
    is_same_count = (
        np.abs(offsets_mm - np.take_along_axis(offsets_mm, posterior.argmax(1)[:, None], 1))
        <= _SAME_COUNT_RADIUS_MM
    )
    shift_mm = np.average(offsets_mm, 1, posterior * is_same_count)
    squares = (offsets_mm - shift_mm[:, None]) ** 2
    variance = np.average(squares, 1, posterior) * np.minimum(rows_sd / _MIN_SD_MM, 1) ** 2

    # With many rows, a tiny lead decides the count, so alternatives come from the per-row likelihoods.
    kernel = np.exp(-np.abs(rows_z[:, None] - rows_z) / _DECAY_LENGTH_MM)
    alternatives = (
        weight[:, None] * likelihood * ~is_same_count / (likelihood + _MIN_PROBABILITY).sum(1, keepdims=True)
    )
    # Weighted by the prior that the map implies.
    alternatives *= np.exp(np.minimum(_OFFSETS[posterior.argmax(1), None] ** 2 - _OFFSETS**2, 0) / 4)
    variance += (
        kernel @ (alternatives * squares).sum(1) / (kernel @ weight + 1) + (_SHIFT_SD_FACTOR * shift_mm) ** 2
    )

    spine_fraction = kernel[:, weight > 0].max(1)
    shift_mm = np.convolve(np.pad(spine_fraction * shift_mm, 2, "edge"), np.ones(5) / 5, "valid")
    refined_mm = height_mm + np.interp(z_mm, rows_z, shift_mm)
    refined_mm[order] = np.maximum.accumulate(refined_mm[order])
    sd_mm = np.interp(
        z_mm, rows_z, spine_fraction * np.sqrt(variance + _LABEL_SD_MM**2) + (1 - spine_fraction) * rows_sd
    )
    is_count_ambiguous = alternatives.sum() > _AMBIGUOUS_FRACTION * (weight.sum() + 1)
    return SpineFit(refined_mm, sd_mm, bool(is_count_ambiguous), bool(weight.mean() >= _MIN_CONFIDENT_WEIGHT))


def _compute_likelihoods(
    rows_z: Floats, rows_mm: Floats, offsets_mm: Floats, sampled_z: Floats, reader: SpineReader
) -> tuple[Floats, Floats]:
    """The likelihood of each offset in each row, and each row's weight, which is 0 for an unread row."""
    distance_mm = np.abs(rows_z[:, None] - sampled_z)
    is_in_range = (rows_mm > reader.bins_mm[0]) & (rows_mm < reader.bins_mm[-1])
    readable_rows = np.flatnonzero(is_in_range & (distance_mm.min(1) <= _MAX_STEP_MM / 2))
    likelihood, weight = np.zeros(offsets_mm.shape), np.zeros(len(rows_z))
    for span in np.split(readable_rows, np.flatnonzero(np.diff(readable_rows) > 1) + 1):
        if len(span) * reader.row_mm >= _MIN_LENGTH_MM:
            for row, probabilities in zip(span, reader.read(distance_mm[span].argmin(1)), strict=True):
                likelihood[row] = np.interp(rows_mm[row] + offsets_mm[row], reader.bins_mm, probabilities)
                weight[row] = min(probabilities.max() / _FULL_WEIGHT_PROBABILITY, 1) ** 2
    return np.asarray(np.nan_to_num(likelihood)), np.nan_to_num(weight) * (rows_mm > _MIN_HEIGHT_MM)


def _compute_posterior(evidence: Floats, step_mm: float) -> Floats:
    """The posterior probability of each offset in each row, by the forward-backward algorithm."""
    correlation = np.exp(-step_mm / _DRIFT_LENGTH_MM)
    transition = np.exp(-0.5 * (_OFFSETS - correlation * _OFFSETS[:, None]) ** 2 / (1 - correlation**2))
    transition /= transition.sum(1, keepdims=True)
    posterior = np.empty(evidence.shape)
    forward = np.exp(-0.5 * _OFFSETS**2)
    backward = np.ones(len(_OFFSETS))
    for row, row_evidence in enumerate(evidence):
        posterior[row] = forward * row_evidence / (forward @ row_evidence)
        forward = posterior[row] @ transition
    for row in reversed(range(len(evidence))):
        posterior[row] *= backward
        backward = transition @ (backward * evidence[row])
        backward /= backward.max()
    return np.asarray(posterior / posterior.sum(1, keepdims=True))
