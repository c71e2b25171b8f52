"""Measures the shift of bone and of organs from a map between two scans. Breathing moves the organs."""

from collections.abc import Mapping

import numpy as np

from ctloc_db.prediction.content_match import StackFeatures, match_content
from ctloc_db.prediction.organ_ends import DetectedOrgan
from ctloc_db.prediction.series_fit import Floats

ENDS_SD_MM = 8.0  # the residual of two patients' organ ends from one smooth map

_MAX_SHIFT_MM, _SHIFT_SD_MM = 60.0, 12.0  # within one patient
_MIN_LENGTH_MM = 40.0  # a shorter spine segment also matches the adjacent vertebra
_DECAY_LENGTH_MM = 120.0
_SMOOTHING_MM = 50.0
_BREATHING_RANGE_MM = (1000, 1400)  # the heights that breathing moves
# Similarities, and the standard deviation at each. A lower similarity implies more motion.
# Organs move against each other even between two phases, so only a copy of a scan has an SD of 0.
# `benchmarks/held_out/alignment.py` measures the calibration.
_DEFORMATION_SD_CURVE = (0.6, 0.8, 0.94, 0.97), (8.0, 7.0, 7.0, 0.0)
_BREATHING_SD_CURVE = (0.7, 0.9, 0.94, 0.97), (12.0, 7.0, 7.0, 0.0)


def measure_part_shift_mm(
    a: StackFeatures, b: StackFeatures, z_mm: Floats, matched_mm: Floats
) -> Floats | None:
    """The shift within one patient, from features of only bone or only organs. None if inconclusive."""
    if not len(a.z_mm) or np.ptp(a.z_mm) < _MIN_LENGTH_MM:
        return None
    order = np.argsort(z_mm)
    b_z_mm = np.interp(a.z_mm, z_mm[order], matched_mm[order])
    b = b.select_span(b_z_mm[0] - _MAX_SHIFT_MM, b_z_mm[-1] + _MAX_SHIFT_MM)
    match = match_content(a, b, float(np.median(b_z_mm - a.z_mm)), _SHIFT_SD_MM)
    if match is None or match.overlap_mm < _MIN_LENGTH_MM:
        return None
    shift_mm = a.z_mm + np.interp(a.z_mm, match.z_mm, match.offset_mm) - b_z_mm
    return _extrapolate_with_decay(z_mm, a.z_mm, shift_mm) if np.abs(shift_mm).max() < _MAX_SHIFT_MM else None


def measure_organ_end_shift_mm(
    a: Mapping[str, DetectedOrgan],
    b: Mapping[str, DetectedOrgan],
    z_mm: Floats,
    matched_mm: Floats,
    direction: int,
) -> Floats | None:
    """The shift of the organ ends that both scans contain. None if there is no such end."""
    ends = [
        (a_end.z_mm, b_end.z_mm, np.hypot(a_end.half_interval_mm, b_end.half_interval_mm))
        for name in a.keys() & b.keys()
        for a_end, b_end in zip(
            (a[name].low, a[name].high), (b[name].low, b[name].high)[::direction], strict=True
        )
        if not (a_end.cut or b_end.cut)
    ]
    if not ends:
        return None
    a_z_mm, b_z_mm, uncertainty_mm = np.array(sorted(ends)).T
    # Adjacent ends can disagree, even in their order, so their shifts are smoothed.
    weights = np.exp(-0.5 * ((a_z_mm[:, None] - a_z_mm) / _SMOOTHING_MM) ** 2) / uncertainty_mm**2
    shift_mm = weights @ (b_z_mm - np.interp(a_z_mm, z_mm, matched_mm)) / weights.sum(1)
    return _extrapolate_with_decay(z_mm, a_z_mm, shift_mm)


def estimate_unobserved_sd_mm(similarity: float, height_mm: Floats, is_measured: bool) -> float:
    """The SD of unobserved motion in one patient. `is_measured` means that the shifts were measured."""
    is_static = (height_mm < _BREATHING_RANGE_MM[0]) | (height_mm > _BREATHING_RANGE_MM[1])
    return (
        0.0
        if is_static.all()
        else float(np.interp(similarity, *(_DEFORMATION_SD_CURVE if is_measured else _BREATHING_SD_CURVE)))
    )


def _extrapolate_with_decay(z_mm: Floats, known_mm: Floats, shift_mm: Floats) -> Floats:
    distance = np.abs(z_mm - z_mm.clip(known_mm[0], known_mm[-1])) / _DECAY_LENGTH_MM
    return np.asarray(np.interp(z_mm, known_mm, shift_mm) * np.exp(-(distance**2)))
