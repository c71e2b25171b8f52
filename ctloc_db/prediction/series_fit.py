"""One robust, monotonic map from z to height for a whole volume.

A consensus search finds the stature and the offset. A Gaussian process then bends that line to the
patient's proportions, and models the correlated errors of nearby slices.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SDS_FOR_90_PERCENT = 1.645
SAMPLE_STEP_MM = 5.0
_MAX_SAMPLES = 160

# Standard mm for each mm of the patient: 1 for an adult of 1.70 m, about 3 for a newborn.
_SLOPES = np.exp(np.linspace(np.log(0.75), np.log(3.6), 49))
_ADULT_SLOPE_SD = 0.05
_CHILD_LOG_PRIOR = -5.0
_CHILD_SLOPE_SD = 0.1
_CHILD_SIZE, _ADULT_SIZE = 0.82, 0.92  # in-plane size, if the network predicts it
_UPSIDE_DOWN_LOG_PRIOR = -7.0

_BEND_SD_MM = 6.0
_BEND_LENGTH_MM = 160.0
_ERROR_LENGTH_MM = 25.0  # the correlation length of the slices' errors
_SLICE_ERROR_FRACTION = 0.35  # of a slice's error variance; the rest is correlated
_PATIENT_ERROR_FRACTION = 0.15  # common to the volume, so that no slice count averages it out
_DOWNWEIGHT_SDS = 1.5
_OUTLIER_SDS = 4.0


@dataclass(frozen=True)
class SeriesFit:
    height_mm: Floats  # for each `query_z_mm`
    sd_mm: Floats
    is_inlier: NDArray[np.bool_]  # for each vote: whether it lies near the map
    is_upside_down: bool


def sample_slices(
    z_mm: Floats, step_mm: float = SAMPLE_STEP_MM, max_count: float = _MAX_SAMPLES
) -> NDArray[np.intp]:
    """The indices of slices about `step_mm` apart, including both ends. More would not improve the fit."""
    if len(z_mm) == 1:
        return np.zeros(1, np.intp)
    covered_mm = np.minimum(np.diff(z_mm), 10 * step_mm).sum()  # a gap needs no samples
    actual_step_mm = max(step_mm, covered_mm / max_count)
    _, first_indices = np.unique(np.floor((z_mm - z_mm[0]) / actual_step_mm + 0.25), return_index=True)
    return np.union1d(first_indices, [len(z_mm) - 1])


def select_evenly_spaced_slices(slice_count: int, sample_count: int) -> NDArray[np.intp]:
    """The index of the middle slice in each of `sample_count` equal parts."""
    return np.unique(((np.arange(sample_count) + 0.5) * slice_count / sample_count).astype(np.intp))


def compute_slice_weights_mm(z_mm: Floats) -> Floats:
    """The length that each slice represents: half the step to either neighbour, with steps capped."""
    steps = np.full(len(z_mm) + 1, _ERROR_LENGTH_MM)
    steps[1:-1] = np.minimum(z_mm[1:] - z_mm[:-1], _ERROR_LENGTH_MM)
    return (steps[:-1] + steps[1:]) / 2


def fit_series(
    z_mm: Floats,
    height_mm: Floats,
    sd_mm: Floats,
    query_z_mm: Floats,
    size: float | None = None,
    is_legs: bool = False,
) -> SeriesFit:
    """Fits votes at ascending `z_mm`, and evaluates the map at ascending `query_z_mm`."""
    mean_z_mm = z_mm.mean()
    z, query_z = z_mm - mean_z_mm, query_z_mm - mean_z_mm
    slope, offset = _find_consensus_line(z, height_mm, sd_mm, size, is_legs)
    line_residual = height_mm - (offset + slope * z)
    # The Gaussian process refines an adult's slope from 1. A child's slope comes from the consensus search.
    prior_slope = slope if abs(slope) > 1 + 4 * _ADULT_SLOPE_SD else np.sign(slope)
    residual = height_mm - (offset + prior_slope * z)

    def compute_covariance(a: Floats, b: Floats) -> Floats:
        a, b = a[:, None] * prior_slope, b * prior_slope
        bend = _BEND_SD_MM**2 * np.exp(-0.5 * ((a - b) / _BEND_LENGTH_MM) ** 2)
        return np.asarray(1000.0**2 + _ADULT_SLOPE_SD**2 * a * b + bend)

    signal = compute_covariance(z, z)
    local_correlation = np.exp(-np.abs(z[:, None] - z) / _ERROR_LENGTH_MM)
    correlation = (
        1 - _SLICE_ERROR_FRACTION - _PATIENT_ERROR_FRACTION
    ) * local_correlation + _SLICE_ERROR_FRACTION * np.eye(len(z))
    noise = sd_mm[:, None] * correlation * sd_mm
    standardised_error = line_residual / np.hypot(sd_mm, _BEND_SD_MM)
    for _ in range(3):
        # Downweights outliers.
        total_covariance = (
            signal + noise + np.diag((sd_mm * (standardised_error / _DOWNWEIGHT_SDS) ** 2) ** 2)
        )
        alpha = np.linalg.solve(total_covariance, residual)
        standardised_error = (residual - signal @ alpha) / sd_mm
    is_inlier = np.abs(standardised_error) < _OUTLIER_SDS

    cross_covariance = compute_covariance(query_z, z)
    height = offset + prior_slope * query_z + cross_covariance @ alpha
    prior_variance = 1000.0**2 + (_ADULT_SLOPE_SD * prior_slope * query_z) ** 2 + _BEND_SD_MM**2
    variance = prior_variance - np.einsum(
        "ij,ji->i", cross_covariance, np.linalg.solve(total_covariance, cross_covariance.T)
    )
    variance += _PATIENT_ERROR_FRACTION * np.interp(query_z, z, np.minimum(sd_mm, 2 * np.median(sd_mm))) ** 2
    direction = np.sign(slope)
    return SeriesFit(
        direction * np.maximum.accumulate(direction * height), np.sqrt(variance), is_inlier, slope < 0
    )


def _find_consensus_line(
    z: Floats, height_mm: Floats, sd_mm: Floats, size: float | None, is_legs: bool
) -> tuple[float, float]:
    """The most probable (slope, offset) among the lines through one of the votes."""
    slopes = np.concatenate([_SLOPES, -_SLOPES])
    log_slopes = np.log(np.abs(slopes))
    log_prior = -0.5 * (log_slopes / _ADULT_SLOPE_SD) ** 2
    if size and size < _CHILD_SIZE:  # unless the pixels' spacing is wrong
        log_prior = np.maximum(
            log_prior + _CHILD_LOG_PRIOR, -0.5 * ((log_slopes + np.log(size)) / _CHILD_SLOPE_SD) ** 2
        )
    log_prior = np.maximum(log_prior, _CHILD_LOG_PRIOR * (4 if size and size > _ADULT_SIZE else 1))
    log_prior += _UPSIDE_DOWN_LOG_PRIOR * (3 if is_legs else 1) * (slopes < 0)  # a shaft is near symmetric
    offsets = (height_mm - slopes[:, None] * z).astype(np.float32)  # (slope, vote)
    candidates = offsets[:, :: max(1, len(z) // 16)]
    standardised_error = (offsets[:, None, :] - candidates[:, :, None]) / np.hypot(sd_mm, _BEND_SD_MM).astype(
        np.float32
    )
    log_likelihood = np.maximum(-0.5 * standardised_error**2, -0.5 * _OUTLIER_SDS**2) @ (
        compute_slice_weights_mm(z) / _ERROR_LENGTH_MM
    )
    slope, offset = np.unravel_index((log_likelihood + log_prior[:, None]).argmax(), candidates.shape)
    return float(slopes[slope]), float(candidates[slope, offset])
