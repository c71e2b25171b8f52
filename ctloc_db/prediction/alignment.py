"""A monotonic map from one stack's z to another's: by content for one patient, else by height."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.options import Follow
from ctloc_db.prediction import breathing
from ctloc_db.prediction.content_match import UNIT_MM, StackFeatures, match_content
from ctloc_db.prediction.gaps import is_covered
from ctloc_db.prediction.position_estimate import SDS_FOR_90_PERCENT, PositionEstimate
from ctloc_db.prediction.series_fit import Floats, fit_series, sample_slices
from ctloc_db.results import Method

CLOSE_MM = 5.0  # `confidence` is the probability of an error below this limit
_MAX_CONFIDENCE = 0.99  # errors have longer tails than the normal distribution

# The similarity of two patients is rarely above 0.35, and that of one patient on two dates is at least 0.5.
_MIN_SIMILARITY = 0.4
_MIN_SIMILARITY_SAME_ID = 0.2
_MIN_SIMILARITY_AGAINST_HEIGHTS = 0.7  # to override the heights, or to match without heights
# Similarities that probably and certainly exclude motion.
_RESAMPLED_SIMILARITY = 0.95
_IDENTICAL_SIMILARITY = 0.98
_MAX_DEVIATION_SDS = 4.0
_MIN_SD_MM, _INTER_PATIENT_SD_MM = 0.5, 4.5
_MIN_HEIGHT_MATCH_SD_MM = 6.0
_SHORT_OVERLAP_MM = 30.0


@dataclass(frozen=True)
class Stack:
    z_mm: Floats  # ascending
    estimate: PositionEstimate
    slice_features: StackFeatures | None = None
    part_features: Mapping[Follow, StackFeatures] = field(default_factory=dict)  # bone only, organs only


@dataclass(frozen=True)
class Correspondence:
    z_mm: Floats  # in B, for each slice of A, even outside B's extent
    method: Method
    sd_mm: float
    direction: int  # -1 if exactly one stack is upside down
    similarity: float | None = None
    follows: Follow | None = None
    discrepancy_mm: float = 0.0  # the measured distance of bone or organs from a map that follows neither

    @property
    def uncertainty_mm(self) -> float:
        return self.discrepancy_mm + SDS_FOR_90_PERCENT * self.sd_mm

    @property
    def confidence(self) -> float:
        error = NormalDist(self.discrepancy_mm, self.sd_mm)
        return min(error.cdf(CLOSE_MM) - error.cdf(-CLOSE_MM), _MAX_CONFIDENCE)


def find_correspondence(
    a: Stack, b: Stack, same_patient: bool = False, follow: Follow | None = None
) -> Correspondence | None:
    """None if `a` or `b` has no positions and their content does not match either.

    Unless the map follows `follow`, its uncertainty covers both bone and organs.
    """
    by_height = None if a.estimate.refusal or b.estimate.refusal else _align_by_height(a, b)
    correspondence = _align_by_content(a, b, by_height, same_patient) or by_height
    if correspondence is None or not (is_shared := is_covered(b.z_mm, correspondence.z_mm)).any():
        return correspondence
    if (correspondence.similarity or 0) > (_IDENTICAL_SIMILARITY if follow else _RESAMPLED_SIMILARITY):
        return replace(correspondence, follows=follow)
    shifts = _measure_shifts(a, b, correspondence, is_shared)
    if follow is not None and follow in shifts:
        ascending_mm = np.maximum.accumulate(
            correspondence.direction * (correspondence.z_mm + shifts[follow])
        )
        correspondence = replace(correspondence, z_mm=correspondence.direction * ascending_mm, follows=follow)
    else:
        discrepancy_mm = max((np.abs(shift_mm[is_shared]).max() for shift_mm in shifts.values()), default=0)
        correspondence = replace(correspondence, discrepancy_mm=float(discrepancy_mm))
    if correspondence.similarity is not None and correspondence.follows != "bone":
        is_measured = bool(correspondence.follows) or len(shifts) == 2
        unobserved_sd_mm = breathing.estimate_unobserved_sd_mm(
            correspondence.similarity, a.estimate.height_mm[is_shared], is_measured
        )
    else:
        unobserved_sd_mm = breathing.ENDS_SD_MM if correspondence.follows == "organs" else 0.0
    return replace(correspondence, sd_mm=math.hypot(correspondence.sd_mm, unobserved_sd_mm))


def _measure_shifts(
    a: Stack, b: Stack, correspondence: Correspondence, is_shared: np.ndarray
) -> dict[Follow, Floats]:
    """The shift of each slice's match that follows bone, and that follows organs, where measurable."""
    shifts: dict[Follow, Floats | None] = {}
    if correspondence.method == "content":
        z_mm = correspondence.direction * a.z_mm
        for name in a.part_features.keys() & b.part_features.keys():
            part = (
                a.part_features[name]
                .select_span(*a.z_mm[is_shared][[0, -1]])
                .orient_slices(correspondence.direction)
            )
            shifts[name] = breathing.measure_part_shift_mm(
                part, b.part_features[name], z_mm, correspondence.z_mm
            )
    else:
        if "bone" in a.part_features and "bone" in b.part_features:  # the spine defines the scale
            shifts["bone"] = np.zeros(len(a.z_mm))
        organs = a.estimate.organs or {}, b.estimate.organs or {}
        shifts["organs"] = breathing.measure_organ_end_shift_mm(
            *organs, a.z_mm, correspondence.z_mm, correspondence.direction
        )
    return {name: shift_mm for name, shift_mm in shifts.items() if shift_mm is not None}


def _align_by_content(
    a: Stack, b: Stack, by_height: Correspondence | None, same_patient: bool
) -> Correspondence | None:
    """None unless the content shows that both stacks are of one patient."""
    if a.slice_features is None or b.slice_features is None:
        return None
    direction = by_height.direction if by_height else 1
    expected_mm, sd_mm = 0.0, np.inf
    if by_height:
        outside_mm = np.abs(by_height.z_mm - by_height.z_mm.clip(b.z_mm[0], b.z_mm[-1]))
        is_shared = outside_mm <= outside_mm.min() + UNIT_MM
        expected_mm = float(np.median((by_height.z_mm - direction * a.z_mm)[is_shared]))
        sd_mm = by_height.sd_mm
    match = match_content(a.slice_features.orient_slices(direction), b.slice_features, expected_mm, sd_mm)
    if match is None:
        return None
    deviation_sds = np.abs(match.offset_mm - expected_mm).min() / sd_mm
    contradicts_heights = not by_height or deviation_sds > _MAX_DEVIATION_SDS
    min_similarity = (
        _MIN_SIMILARITY_AGAINST_HEIGHTS
        if contradicts_heights
        else _MIN_SIMILARITY_SAME_ID
        if same_patient
        else _MIN_SIMILARITY
    )
    if not match.overlap_mm and min(np.ptp(a.z_mm), np.ptp(b.z_mm)) >= UNIT_MM and deviation_sds > 1:
        min_similarity = (
            _RESAMPLED_SIMILARITY  # one patient's stacks have similar adjacent ends even without overlap
        )
    if match.similarity < min_similarity:
        return None
    z_mm = direction * a.z_mm
    sd_mm = math.hypot(_MIN_SD_MM, _INTER_PATIENT_SD_MM * math.sqrt(max(1 - match.similarity, 0)))
    sd_mm *= 1 + math.exp(-match.overlap_mm / _SHORT_OVERLAP_MM)
    matched_mm = z_mm + np.interp(z_mm, match.z_mm, match.offset_mm)
    return Correspondence(matched_mm, "content", sd_mm, direction, match.similarity)


def _align_by_height(a: Stack, b: Stack) -> Correspondence:
    a_z, a_height, a_direction = _compute_monotonic_heights(a)
    b_z, b_height, b_direction = _compute_monotonic_heights(b)
    height_mm = _extrapolate_linearly(a.z_mm, a_z, a_height, a_direction)
    z_mm = _extrapolate_linearly(height_mm, b_height[::b_direction], b_z[::b_direction], b_direction)
    half_interval_mm = math.hypot(*(np.nanmedian(stack.estimate.half_interval_mm) for stack in (a, b)))
    sd_mm = max(half_interval_mm / SDS_FOR_90_PERCENT, _MIN_HEIGHT_MATCH_SD_MM)
    return Correspondence(z_mm, "standard-body", sd_mm, a_direction * b_direction)


def _compute_monotonic_heights(stack: Stack) -> tuple[Floats, Floats, int]:
    """The z and height of the slices with a position, and whether height rises (1) or falls (-1) with z."""
    height_mm = stack.estimate.height_mm
    has_position = (height_mm > 0) & (height_mm < BODY_HEIGHT_MM)  # beyond the body, heights are clipped
    has_position = has_position if has_position.any() else np.isfinite(height_mm)
    z_mm, height_mm = stack.z_mm[has_position], height_mm[has_position]
    steps = np.diff(height_mm)
    if (steps > 0).any() and (steps < 0).any():  # the model predicted each slice independently
        sampled_indices = sample_slices(z_mm)
        sd_mm = stack.estimate.half_interval_mm[has_position][sampled_indices] / SDS_FOR_90_PERCENT
        height_mm = fit_series(
            z_mm[sampled_indices], height_mm[sampled_indices], np.maximum(sd_mm, 1), z_mm
        ).height_mm
    return z_mm, height_mm, -1 if height_mm[-1] < height_mm[0] else 1


def _extrapolate_linearly(x: Floats, known_x: Floats, known_y: Floats, slope: int) -> Floats:
    """Interpolates linearly within `known_x`, and extrapolates with `slope`."""
    return np.asarray(np.interp(x, known_x, known_y) + slope * (x - x.clip(known_x[0], known_x[-1])))
