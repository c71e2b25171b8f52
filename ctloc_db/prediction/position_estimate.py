"""Converts votes to each slice's height and 90% interval, or to a refusal reason."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.errors import Reason
from ctloc_db.prediction.attributes import PredictedAttributes, predict_attributes
from ctloc_db.prediction.gaps import split_at_gaps
from ctloc_db.prediction.organ_atlas import NO_ESTIMATE, stack_estimates
from ctloc_db.prediction.organ_ends import DetectedOrgan, classify_organ_coverage
from ctloc_db.prediction.organ_estimate import (
    LocatedSlices,
    OrganQuery,
    compute_interval_scales,
    estimate_organ_ends,
)
from ctloc_db.prediction.organ_outputs import read_organ_outputs
from ctloc_db.prediction.series_fit import SDS_FOR_90_PERCENT, Floats, compute_slice_weights_mm, fit_series
from ctloc_db.prediction.spacing import Spacing, check_spacing
from ctloc_db.prediction.spine_fit import SpineReader, fit_spine
from ctloc_db.prediction.vote import Votes

# The region centres of calibrations stored without `scale_heights_mm`. Stored models depend on these values.
_LEGACY_SCALE_HEIGHTS_MM = (50.0, 257.5, 465.0, 672.0, 931.0, 1129.0, 1329.0, 1479.0, 1612.5)
REGION_SCALE_FIELDS = ("region_scales", "volume_scales", "no_spine_scales")  # of `Calibration`
VIEW_KINDS = WHOLE, SMALL, LEGS = "whole", "small", "legs"
_MAX_HALF_INTERVAL_MM = 100.0
_SUFFICIENT_INLIER_MM = 100.0  # this length of inliers suffices to accept a volume of any length
_SHORT_STACK_MM = 50.0
_OUTLIER_MM = 100.0
_MAX_CONFIDENT_SD_MM = 20.0
_MAX_LEG_HEIGHT_MM = 800.0
_UPPER_BODY_MM = (1000.0, 1600.0)
_ARM_DISTANCE_FRACTION = 0.45  # of the refusal limit
_MIN_VOTE_SLOPE = 0.4
_MAX_VOTE_SD_MM = 25.0
_SPINE_SIZE_RANGE = (0.8, 1.33)  # the spine network is trained on adults


@dataclass(frozen=True)
class Calibration:
    """An error model, fitted on held-out patients."""

    base_mm: float
    per_spread: float
    per_distance_mm: float
    furthest: float  # a slice whose nearest neighbour exceeds this distance is unfamiliar
    series_scale: float = 1.0  # corrects the series fit's error estimate
    # Errors vary by region. One factor for each of `get_scale_heights_mm()`.
    region_scales: Sequence[float] = (1.0,) * len(_LEGACY_SCALE_HEIGHTS_MM)
    # Older stored models lack the following fields.
    volume_scales: Sequence[float] = ()  # as `region_scales`, for the intervals of whole volumes
    organs_mm: Mapping[str, Sequence[float]] = field(default_factory=dict)  # of the network's two ends
    # Small views and legs have larger distances and different errors, so each has a separate calibration.
    others: Mapping[str, Calibration] = field(default_factory=dict)
    scale_heights_mm: Sequence[float] = ()  # ascending; empty in older models, whose digests must not change
    # For the organs that the network was trained on, whose errors the atlas's own features would understate:
    organ_scales: Mapping[str, Sequence[float]] = field(default_factory=dict)  # half interval per SD, by end
    organ_errors_mm: Mapping[str, float] = field(default_factory=dict)  # the mean error of an end
    # These replace `volume_scales` in a small view without a confident spine fit; respiration shifts it.
    no_spine_scales: Sequence[float] = ()

    def to_stored(self) -> dict[str, Any]:
        stored = asdict(self) | {"others": {kind: other.to_stored() for kind, other in self.others.items()}}
        return {name: value for name, value in stored.items() if value not in ((), {})}

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> Calibration:
        others = {kind: Calibration(**other) for kind, other in stored.get("others", {}).items()}
        return Calibration(**{**stored, "others": others})

    def get_for_view_kind(self, kind: str) -> Calibration:
        return self.others.get(kind, self)

    def evaluate_per_slice(self, votes: Votes, get_value: Callable[[Calibration], Floats | float]) -> Floats:
        """Evaluates `get_value` for each slice with the calibration of its view kind."""
        kinds = classify_views(votes)
        values = np.empty(len(kinds))
        for kind in set(kinds.tolist()):
            np.copyto(values, get_value(self.get_for_view_kind(kind)), where=kinds == kind)
        return values

    def compute_half_interval_mm(self, votes: Votes) -> Floats:
        fitted_mm = self.base_mm + self.per_spread * votes.spread_mm + self.per_distance_mm * votes.distance
        return np.maximum(fitted_mm * self.get_region_scale(votes.height_mm), votes.min_half_interval_mm)

    def get_scale_heights_mm(self) -> Sequence[float]:
        """The heights at which the `REGION_SCALE_FIELDS` apply."""
        return self.scale_heights_mm or _LEGACY_SCALE_HEIGHTS_MM

    def get_region_scale(self, height_mm: Floats) -> Floats:
        return np.interp(height_mm, self.get_scale_heights_mm(), self.region_scales)


@dataclass(frozen=True)
class AuxiliaryOutputs:
    """A network's per-slice outputs other than the search features."""

    log_size: Floats | None = None  # the in-plane size of the anatomy, relative to an adult's
    organs: Mapping[str, Floats] = field(default_factory=dict)  # as `organ_outputs` describes
    spine: SpineReader | None = None

    def __getitem__(self, slice_indices: NDArray[np.intp]) -> AuxiliaryOutputs:
        spine = self.spine
        return AuxiliaryOutputs(
            None if self.log_size is None else self.log_size[slice_indices],
            {organ: outputs[slice_indices] for organ, outputs in self.organs.items()},
            spine and replace(spine, read=lambda rows: spine.read(slice_indices[rows])),
        )


@dataclass(frozen=True)
class PositionEstimate:
    """One value for each slice. A slice without a position has NaN, and an entry in `reasons`."""

    height_mm: Floats
    half_interval_mm: Floats
    reasons: NDArray[np.object_]
    is_upside_down: bool = False
    attributes: PredictedAttributes = field(default_factory=PredictedAttributes)
    spacing: Spacing = field(default_factory=Spacing)  # the correction of the header's spacing
    organs: Mapping[str, DetectedOrgan] | None = None  # None if organ detection did not run
    organ_based_estimate: PositionEstimate | None = None  # the estimate before the spine fit, if any
    is_count_ambiguous: bool = False  # the spine could also be counted one vertebra higher or lower
    has_confident_spine_fit: bool = False
    organs_sought: Sequence[str] = ()  # also those that the volume does not show
    label_digest: int | None = None  # of the organ labels that voted

    @property
    def low_mm(self) -> Floats:
        return np.clip(self.height_mm - self.half_interval_mm, 0, BODY_HEIGHT_MM)

    @property
    def high_mm(self) -> Floats:
        return np.clip(self.height_mm + self.half_interval_mm, 0, BODY_HEIGHT_MM)

    def exclude_slices(
        self, slice_indices: Sequence[int] | NDArray[np.intp], reason: Reason
    ) -> PositionEstimate:
        """A copy in which `slice_indices` have no position, for `reason`."""
        is_excluded = np.isin(np.arange(len(self.reasons)), slice_indices)
        return replace(
            self,
            height_mm=np.where(is_excluded, np.nan, self.height_mm),
            half_interval_mm=np.where(is_excluded, np.nan, self.half_interval_mm),
            reasons=np.where(is_excluded, np.array(reason, object), self.reasons),
        )

    @property
    def refusal(self) -> Reason | None:
        """The most frequent reason, if no slice has a position."""
        if np.isfinite(self.height_mm).any():
            return None
        specific_reasons = [reason for reason in self.reasons if reason is not Reason.EMPTY]
        return Reason(max(sorted(set(specific_reasons)), key=specific_reasons.count, default=Reason.EMPTY))


def classify_views(votes: Votes) -> NDArray[np.str_]:
    return np.where(votes.height_mm < _MAX_LEG_HEIGHT_MM, LEGS, np.where(votes.small_view > 0, SMALL, WHOLE))


def get_dominant_view_kind(votes: Votes) -> str:
    return max(VIEW_KINDS, key=classify_views(votes)[np.isfinite(votes.height_mm)].tolist().count)


def estimate_slice_positions(votes: Votes, calibration: Calibration, refuse: bool) -> PositionEstimate:
    """Estimates each slice independently. Without `refuse`, as in the paper, refuses only empty slices."""
    half_interval = calibration.evaluate_per_slice(
        votes, lambda view_calibration: view_calibration.compute_half_interval_mm(votes)
    )
    reasons = np.full(len(half_interval), None, object)
    if refuse:
        reasons[half_interval > _MAX_HALF_INTERVAL_MM] = Reason.AMBIGUOUS
        max_distance = calibration.evaluate_per_slice(
            votes, lambda view_calibration: view_calibration.furthest
        )
        if LEGS in calibration.others:  # in one slice, an arm can pass for a leg, a hip or the crown
            is_outside = (votes.height_mm < _UPPER_BODY_MM[0]) | (votes.height_mm > _UPPER_BODY_MM[1])
            may_be_arm = is_outside & (classify_views(votes) != WHOLE)
            reasons[may_be_arm & (votes.distance > _ARM_DISTANCE_FRACTION * max_distance)] = Reason.AMBIGUOUS
        # Anatomy outside the atlas resembles its sparse borders (shin and thigh), so halve the limit there.
        reasons[votes.distance > np.where(votes.min_half_interval_mm > 0, max_distance / 2, max_distance)] = (
            Reason.UNFAMILIAR
        )
    reasons[np.isnan(votes.height_mm)] = Reason.EMPTY
    has_position = ~reasons.astype(bool)
    return PositionEstimate(
        np.where(has_position, votes.height_mm, np.nan),
        np.where(has_position, half_interval, np.nan),
        reasons,
        attributes=predict_attributes(votes),
    )


def estimate_volume_positions(
    z_mm: Floats,
    sampled_indices: NDArray[np.intp],
    votes: Votes,
    calibration: Calibration,
    auxiliary_outputs: AuxiliaryOutputs | None = None,
    organ_query: OrganQuery | None = None,
) -> PositionEstimate:
    """Estimates all slices' positions and the organs. The other arguments describe `sampled_indices`."""
    auxiliary_outputs = auxiliary_outputs or AuxiliaryOutputs()
    slice_estimate = estimate_slice_positions(votes, calibration, refuse=True)
    # Ambiguous slices, as of a leg's shaft, still vote in a volume, except under models without `others`.
    has_position = np.isfinite(slice_estimate.height_mm)
    if calibration.others and np.ptp(z_mm) >= _SHORT_STACK_MM:
        has_position |= [reason is Reason.AMBIGUOUS for reason in slice_estimate.reasons]
    if not has_position.any():
        return replace(
            make_refused_estimate(len(z_mm), slice_estimate.refusal), attributes=slice_estimate.attributes
        )
    estimate = slice_estimate
    if len(z_mm) > 1:
        estimate = _estimate_stack(z_mm, sampled_indices, votes, has_position, calibration, auxiliary_outputs)
        estimate = replace(estimate, attributes=slice_estimate.attributes)
        if estimate.refusal:
            return estimate
    view_calibration = calibration.get_for_view_kind(get_dominant_view_kind(votes))
    return _add_organs(
        estimate,
        z_mm * estimate.spacing.z,
        sampled_indices,
        np.flatnonzero(has_position),
        auxiliary_outputs,
        organ_query,
        {**calibration.organs_mm, **view_calibration.organs_mm},
        {**calibration.organ_scales, **view_calibration.organ_scales},
    )


def _estimate_stack(
    z_mm: Floats,
    sampled_indices: NDArray[np.intp],
    votes: Votes,
    has_position: NDArray[np.bool_],
    calibration: Calibration,
    auxiliary_outputs: AuxiliaryOutputs,
) -> PositionEstimate:
    """Checks the spacing, fits the votes of `has_position`, and refines the fit with the spine."""
    voted_mm = np.where(has_position, votes.height_mm, np.nan)
    sd_mm = (
        calibration.evaluate_per_slice(
            votes, lambda view_calibration: view_calibration.compute_half_interval_mm(votes)
        )
        / SDS_FOR_90_PERCENT
    )
    # A region's slices share their errors, so its scale widens the result instead of weighting the votes.
    region_scale = calibration.evaluate_per_slice(
        votes, lambda view_calibration: view_calibration.get_region_scale(voted_mm)
    )
    calibration = calibration.get_for_view_kind(get_dominant_view_kind(votes))
    size = (
        None
        if auxiliary_outputs.log_size is None
        else float(np.exp(np.median(auxiliary_outputs.log_size[has_position])))
    )
    spacing = check_spacing(
        z_mm[sampled_indices][has_position], voted_mm[has_position], sd_mm[has_position], size
    )
    z_mm, sd_mm = z_mm * spacing.z, sd_mm / region_scale
    if size:  # gross errors widen a single slice's interval, but the fit rejects them as outliers
        sd_mm = np.minimum(sd_mm, _MAX_VOTE_SD_MM)

    estimate = _fit_positions(z_mm, sampled_indices, votes, voted_mm, sd_mm, calibration, size)
    if estimate.refusal:
        return estimate
    if auxiliary_outputs.spine and _SPINE_SIZE_RANGE[0] < (size or 1) < _SPINE_SIZE_RANGE[1]:
        estimate = _refine_with_spine(estimate, z_mm, sampled_indices, auxiliary_outputs.spine)
    no_spine_scales = () if estimate.has_confident_spine_fit else calibration.no_spine_scales
    if scales := no_spine_scales or calibration.volume_scales:
        scale = np.interp(estimate.height_mm, calibration.get_scale_heights_mm(), scales)
        scale = _shrink_scale(scale, z_mm[sampled_indices][has_position])
        estimate = replace(estimate, half_interval_mm=estimate.half_interval_mm * scale)
    return replace(estimate, spacing=spacing)


def _fit_positions(
    z_mm: Floats,
    sampled_indices: NDArray[np.intp],
    votes: Votes,
    voted_mm: Floats,
    sd_mm: Floats,
    calibration: Calibration,
    size: float | None,
) -> PositionEstimate:
    z, has_position = z_mm[sampled_indices], np.isfinite(voted_mm)
    is_legs = size is not None and get_dominant_view_kind(votes) == LEGS
    fit = fit_series(z[has_position], voted_mm[has_position], sd_mm[has_position], z_mm, size, is_legs)

    weights_mm = compute_slice_weights_mm(z)
    inlier_mm = weights_mm[has_position][fit.is_inlier].sum()
    if inlier_mm <= weights_mm[has_position].sum() / 2 + 1e-6:
        return make_refused_estimate(len(z_mm), Reason.INCONSISTENT)
    is_outlier = has_position & (np.abs(voted_mm - fit.height_mm[sampled_indices]) > _OUTLIER_MM)
    if _is_second_stack(z[is_outlier], voted_mm[is_outlier], sd_mm[is_outlier], weights_mm[is_outlier]):
        return make_refused_estimate(len(z_mm), Reason.INCONSISTENT)
    # Small views have loose limits: an arm can match a leg, or a sagittal plane a trunk.
    has_loose_limits = (
        size is not None and np.mean(classify_views(votes)[has_position][fit.is_inlier] == WHOLE) < 0.5
    )
    sufficient_mm = np.inf if is_legs or has_loose_limits else _SUFFICIENT_INLIER_MM
    if inlier_mm < min(weights_mm[np.isfinite(votes.height_mm)].sum() / 2, sufficient_mm):
        return make_refused_estimate(len(z_mm), Reason.UNFAMILIAR)

    if is_legs and fit.is_upside_down:  # more probably, a shin was mistaken for a thigh
        return make_refused_estimate(len(z_mm), Reason.AMBIGUOUS)
    if size and not _has_min_slope(
        fit.height_mm[sampled_indices][has_position][fit.is_inlier], voted_mm[has_position][fit.is_inlier]
    ):
        return make_refused_estimate(len(z_mm), Reason.AMBIGUOUS)

    scale = _shrink_scale(calibration.series_scale, z[has_position])
    return PositionEstimate(
        np.clip(fit.height_mm, 0, BODY_HEIGHT_MM),
        SDS_FOR_90_PERCENT * scale * calibration.get_region_scale(fit.height_mm) * fit.sd_mm,
        np.full(len(z_mm), None, object),
        fit.is_upside_down,
    )


def _has_min_slope(fitted_mm: Floats, voted_mm: Floats) -> bool:
    """Wide intervals let a line fit votes of constant height, such as those of an unfamiliar shaft."""
    return bool(
        np.ptp(fitted_mm) < _SUFFICIENT_INLIER_MM or np.polyfit(fitted_mm, voted_mm, 1)[0] > _MIN_VOTE_SLOPE
    )


def _shrink_scale(scale: Floats | float, z_mm: Floats) -> Floats:
    """Shrinks `scale` towards 1 for a short stack, since a single slice is calibrated already."""
    return np.asarray(1 + (scale - 1) * -np.expm1(-np.ptp(z_mm) / _SHORT_STACK_MM))


def _refine_with_spine(
    estimate: PositionEstimate, z_mm: Floats, sampled_indices: NDArray[np.intp], reader: SpineReader
) -> PositionEstimate:
    if not 0 < np.ptp(z_mm) <= 2 * BODY_HEIGHT_MM:  # too many rows to compute
        return estimate
    cranial_z_mm = -z_mm if estimate.is_upside_down else z_mm
    sd_mm = estimate.half_interval_mm / SDS_FOR_90_PERCENT
    if not (fit := fit_spine(cranial_z_mm, estimate.height_mm, sd_mm, sampled_indices, reader)):
        return estimate
    return replace(
        estimate,
        height_mm=fit.height_mm.clip(0, BODY_HEIGHT_MM),
        half_interval_mm=SDS_FOR_90_PERCENT * fit.sd_mm,
        organ_based_estimate=estimate,
        is_count_ambiguous=fit.is_count_ambiguous,
        has_confident_spine_fit=fit.is_confident,
    )


def _add_organs(
    estimate: PositionEstimate,
    z_mm: Floats,
    sampled_indices: NDArray[np.intp],
    rows: NDArray[np.intp],
    auxiliary_outputs: AuxiliaryOutputs,
    query: OrganQuery | None,
    output_half_intervals_mm: Mapping[str, Sequence[float]],
    interval_scales: Mapping[str, Sequence[float]],
) -> PositionEstimate:
    """`rows` are the recognised samples. `z_mm` has the corrected spacing, and the result the header's."""
    trained = auxiliary_outputs.organs.keys() & output_half_intervals_mm.keys()
    priors = query.atlas.priors if query else {}
    if not (sought := sorted({*trained, *priors})):
        return estimate
    estimate = replace(estimate, organs_sought=sought, label_digest=query.atlas.digest if query else None)
    direction = -1 if estimate.is_upside_down else 1
    indices, rows = sampled_indices[rows], rows[::direction]
    positions = estimate.organ_based_estimate or estimate
    slices = LocatedSlices(
        direction * z_mm[indices][::direction],
        positions.height_mm[indices][::direction],
        positions.half_interval_mm[indices][::direction] / SDS_FOR_90_PERCENT,
    )
    if not (names := [name for name in sought if name not in priors or slices.may_contain(priors[name])]):
        return replace(estimate, organs={})
    network = [
        read_organ_outputs(slices.z_mm, auxiliary_outputs.organs[name][rows], output_half_intervals_mm[name])
        if name in trained
        else NO_ESTIMATE
        for name in names
    ]
    ends = estimate_organ_ends(slices, query and query[rows], names, stack_estimates(network))
    scales = [
        compute_interval_scales(query.atlas, name)
        if query and name not in trained and len(rows) > 1
        else interval_scales.get(name, (SDS_FOR_90_PERCENT,) * 2)
        for name in names
    ]
    detected = classify_organ_coverage(
        direction * ends.mean_mm[:, ::direction],
        (ends.sd_mm * np.array(scales))[:, ::direction],
        z_mm[[(span[0], span[-1]) for span in split_at_gaps(z_mm)]],
        z_mm[indices],
        estimate.attributes.small_view,
        estimate.spacing.z,
    )
    organs = [(name, organ) for name, organ in zip(names, detected, strict=True) if organ]
    return replace(estimate, organs=dict(sorted(organs, key=lambda item: (-item[1].high.z_mm, item[0]))))


def _is_second_stack(z_mm: Floats, height_mm: Floats, sd_mm: Floats, weights_mm: Floats) -> bool:
    """Whether the outlier votes form a second line, as when two scans are joined at a wrong distance."""
    is_confident = sd_mm < _MAX_CONFIDENT_SD_MM
    if weights_mm[is_confident].sum() < _SHORT_STACK_MM:
        return False
    is_inlier = fit_series(
        z_mm[is_confident], height_mm[is_confident], sd_mm[is_confident], z_mm[is_confident]
    ).is_inlier
    # Slices that are all mistaken for one level are inliers too, but span no height.
    return bool(
        is_inlier.any()
        and min(weights_mm[is_confident][is_inlier].sum(), np.ptp(height_mm[is_confident][is_inlier]))
        >= _SHORT_STACK_MM
    )


def make_refused_estimate(slice_count: int, reason: Reason | None) -> PositionEstimate:
    return PositionEstimate(
        np.full(slice_count, np.nan), np.full(slice_count, np.nan), np.array([reason] * slice_count, object)
    )
