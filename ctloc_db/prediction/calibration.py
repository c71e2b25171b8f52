"""Fits intervals and the refusal limit to the errors made on held-out patients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.anatomy.regions import REGIONS_MM, get_region
from ctloc_db.errors import CtlocError
from ctloc_db.prediction.organ_estimate import OrganQuery
from ctloc_db.prediction.organ_outputs import estimate_ends
from ctloc_db.prediction.position_estimate import (
    LEGS,
    SMALL,
    VIEW_KINDS,
    WHOLE,
    AuxiliaryOutputs,
    Calibration,
    PositionEstimate,
    estimate_volume_positions,
    get_dominant_view_kind,
)
from ctloc_db.prediction.series_fit import SDS_FOR_90_PERCENT, Floats, sample_slices
from ctloc_db.prediction.vote import OPPOSITE_DISTANCE, Votes

_REGION_CENTRES_MM = tuple(sorted((low + high) / 2 for low, high in REGIONS_MM.values()))
_COVERAGE = 0.9
_FAMILIAR_FRACTION = 0.988
_FAMILIAR_SMALL_FRACTION = 0.95  # some small views contain almost no anatomy
# With all these regions in the atlas, a whole view just past the limit is unusual, but no unknown anatomy.
_WHOLE_VIEW_REGIONS = {"head", "neck", "chest", "abdomen", "pelvis"}
_COMPLETE_ATLAS_LIMIT_FACTOR = 2.0
_MAX_RAISED_LIMIT = 0.3  # beyond this, rotated and reformatted images are common
_GROSS_ERROR_MM = 150.0  # larger errors would dominate the regression
_MIN_BASE_MM = 1.0
_MIN_SLICES = 10
_PRIOR_VOLUME_COUNT = 4
_MIN_VOLUMES, _MIN_VOLUMES_TO_REFIT = 3, 10
_MIN_END_MM = 4.0
_DEFAULT_END_MM = 30.0  # the half interval of an organ's end without held-out errors
_PRIOR_END_COUNT = 10
_MIN_REGION_SCALE = 0.65  # a region's errors can be low only because its scans have one source


@dataclass(frozen=True)
class HeldOutVolume:
    """A volume's votes from a model fitted without its patient, and its labels (NaN if unlabelled)."""

    z_mm: Floats
    true_mm: Floats
    votes: Votes
    auxiliary_outputs: AuxiliaryOutputs = field(default_factory=AuxiliaryOutputs)
    organs: OrganLabels = field(default_factory=dict)
    organ_query: OrganQuery | None = None


def fit_calibration(
    volumes: Sequence[HeldOutVolume],
    robust: bool,
    previous: Calibration | None = None,
    *,
    each_slice: bool = False,
) -> Calibration:
    """Calibrates each view kind separately. A kind with too few volumes keeps its `previous` values.

    `each_slice` omits the costly scales of volumes and organs, which slices that are judged alone do not use.
    """
    fit_view = partial(_fit_view_calibration, robust=robust, each_slice=each_slice)
    groups: dict[str, list[HeldOutVolume]] = {kind: [] for kind in VIEW_KINDS}
    for volume in volumes:
        if np.isfinite(volume.true_mm + volume.votes.height_mm).any():
            groups[get_dominant_view_kind(volume.votes)].append(volume)
    if not any(np.nan_to_num(volume.votes.small_view).any() for volume in volumes):  # no view classifier
        return fit_view(volumes, _FAMILIAR_FRACTION, previous)
    others = dict(previous.others) if previous else {}
    for kind in (SMALL, LEGS):
        if len(groups[kind]) >= (_MIN_VOLUMES_TO_REFIT if kind in others else _MIN_VOLUMES):
            others[kind] = fit_view(
                groups[kind], _FAMILIAR_SMALL_FRACTION, others.get(kind), is_small=kind == SMALL
            )
    if previous and not groups[WHOLE]:
        return replace(previous, others=others)
    regions = {get_region(mm) for volume in groups[WHOLE] for mm in volume.true_mm.tolist()}
    limit_factor = _COMPLETE_ATLAS_LIMIT_FACTOR if regions >= _WHOLE_VIEW_REGIONS else 1.0
    calibration = fit_view(groups[WHOLE] or volumes, _FAMILIAR_FRACTION, previous, limit_factor=limit_factor)
    return replace(calibration, others=others)


def _fit_view_calibration(
    volumes: Sequence[HeldOutVolume],
    familiar_fraction: float,
    previous: Calibration | None,
    *,
    robust: bool,
    each_slice: bool,
    is_small: bool = False,
    limit_factor: float = 1.0,
) -> Calibration:
    """Regresses the error on the votes' spread and distance, then scales the fit to 90% coverage."""
    from sklearn.linear_model import LinearRegression

    error, spread, distance = np.hstack(
        [
            (np.abs(volume.votes.height_mm - volume.true_mm), volume.votes.spread_mm, volume.votes.distance)
            for volume in volumes
        ]
    )
    if np.isfinite(error).sum() < _MIN_SLICES:
        raise CtlocError(
            "Intervals cannot be calibrated: too few annotated slices show a level that another patient "
            "shows too. Add more scans of the same region."
        )
    is_included, max_distance = np.isfinite(error), OPPOSITE_DISTANCE
    if robust:  # slices classified as noise are refused under any limit, so they must not set the limit
        body_distances = distance[is_included & (distance < OPPOSITE_DISTANCE)]
        max_distance = float(np.quantile(body_distances, familiar_fraction)) if len(body_distances) else 0.0
        max_distance = max(max_distance, min(limit_factor * max_distance, _MAX_RAISED_LIMIT))
        is_included &= (distance <= max_distance) | (not len(body_distances))
    design_matrix = np.column_stack([np.ones(len(error)), spread, distance])[is_included]
    coefficients = (
        LinearRegression(fit_intercept=False, positive=True)
        .fit(design_matrix, error[is_included].clip(0, _GROSS_ERROR_MM))
        .coef_
    )
    coefficients[0] = max(coefficients[0], _MIN_BASE_MM)
    coefficients *= max(np.quantile(error[is_included] / (design_matrix @ coefficients), _COVERAGE), 1.0)
    calibration = Calibration(
        float(coefficients[0]), float(coefficients[1]), float(coefficients[2]), max_distance
    )
    slice_estimates = [
        (
            volume.votes.height_mm,
            np.where(
                volume.votes.distance <= max_distance,
                calibration.compute_half_interval_mm(volume.votes),
                np.nan,
            ),
        )
        for volume in volumes
    ]
    calibration = replace(
        calibration,
        region_scales=_fit_region_scales(volumes, slice_estimates),
        scale_heights_mm=_REGION_CENTRES_MM,
    )
    if each_slice or not robust:
        return calibration
    volumes_without_spine = [
        replace(volume, auxiliary_outputs=replace(volume.auxiliary_outputs, spine=None)) for volume in volumes
    ]
    ratio = np.concatenate(
        _compute_error_ratios(volumes, _list_intervals(_estimate_volumes(volumes_without_spine, calibration)))
    )
    if np.isfinite(ratio).any():
        calibration = replace(calibration, series_scale=float(np.nanquantile(ratio, _COVERAGE)))
    estimates = _estimate_volumes(volumes, calibration)
    lacks_spine = np.array([is_small and not estimate.has_confident_spine_fit for estimate in estimates])
    volume_scales, no_spine_scales = (
        _fit_region_scales(volumes, _list_intervals(estimates, mask)) for mask in (~lacks_spine, lacks_spine)
    )
    calibration = replace(
        calibration,
        volume_scales=volume_scales,
        no_spine_scales=no_spine_scales if is_small else (),
        organs_mm=_fit_organ_intervals(volumes, previous.organs_mm if previous else {}),
    )
    return _fit_organ_scales(volumes, calibration, previous or calibration)


HeldOutEstimates = Sequence[tuple[Floats, Floats]]  # each volume's heights and half intervals


def _list_intervals(estimates: Sequence[PositionEstimate], is_included: ArrayLike = True) -> HeldOutEstimates:
    """The half intervals are NaN for the volumes that the mask `is_included` leaves out."""
    factors = np.broadcast_to(np.where(is_included, 1, np.nan), len(estimates))
    return [
        (estimate.height_mm, factor * estimate.half_interval_mm)
        for estimate, factor in zip(estimates, factors, strict=True)
    ]


def _estimate_volumes(volumes: Sequence[HeldOutVolume], calibration: Calibration) -> list[PositionEstimate]:
    return [_estimate_volume(replace(volume, organ_query=None), calibration) for volume in volumes]


def _estimate_volume(volume: HeldOutVolume, calibration: Calibration) -> PositionEstimate:
    sampled_indices = sample_slices(volume.z_mm)
    return estimate_volume_positions(
        volume.z_mm,
        sampled_indices,
        volume.votes[sampled_indices],
        calibration,
        volume.auxiliary_outputs[sampled_indices],
        volume.organ_query and volume.organ_query[sampled_indices],
    )


def _compute_error_ratios(volumes: Sequence[HeldOutVolume], estimates: HeldOutEstimates) -> list[Floats]:
    return [
        np.abs(height_mm - volume.true_mm) / half_interval_mm
        for volume, (height_mm, half_interval_mm) in zip(volumes, estimates, strict=True)
    ]


def _fit_region_scales(volumes: Sequence[HeldOutVolume], estimates: HeldOutEstimates) -> tuple[float, ...]:
    """The scale that gives each region 90% coverage, shrunk towards 1 for regions with few volumes."""
    ratio = np.concatenate(_compute_error_ratios(volumes, estimates))
    height_mm = np.concatenate([volume_height_mm for volume_height_mm, _ in estimates])
    volume_index = np.repeat(range(len(volumes)), [len(volume.z_mm) for volume in volumes])
    lower_bounds_mm = sorted(low for low, _ in REGIONS_MM.values())
    region, scales = np.searchsorted(lower_bounds_mm, height_mm, "right") - 1, np.ones(len(lower_bounds_mm))
    for _ in range(3):  # scales are interpolated between regions, so each depends on its neighbours
        residual_ratio = ratio / np.interp(height_mm, _REGION_CENTRES_MM, scales)
        for index in np.unique(region[np.isfinite(ratio)]):
            is_in_region = (region == index) & np.isfinite(ratio)
            volume_count = len(np.unique(volume_index[is_in_region]))
            required_scale = max(
                scales[index] * np.quantile(residual_ratio[is_in_region], _COVERAGE), _MIN_REGION_SCALE
            )
            scales[index] = 1 + (required_scale - 1) * volume_count / (volume_count + _PRIOR_VOLUME_COUNT)
    return tuple(scales.tolist())


def _fit_organ_intervals(
    volumes: Sequence[HeldOutVolume], previous: Mapping[str, Sequence[float]]
) -> dict[str, Sequence[float]]:
    errors: dict[str, list[Floats]] = {
        name: [] for volume in volumes for name in volume.auxiliary_outputs.organs
    }
    for volume in volumes:
        has_vote = np.isfinite(volume.votes.height_mm)
        for name in volume.organs.keys() & volume.auxiliary_outputs.organs.keys() if has_vote.any() else ():
            label = volume.organs[name]
            ends_mm = estimate_ends(volume.z_mm[has_vote], volume.auxiliary_outputs.organs[name][has_vote])
            errors[name].append(np.abs(ends_mm - np.array([label.low_z_mm, label.high_z_mm], float)))
    return {
        name: previous[name]
        if name in previous and len(organ_errors) < _MIN_VOLUMES_TO_REFIT
        else tuple(map(_fit_end_half_interval, np.reshape(organ_errors, (-1, 2)).T))
        for name, organ_errors in errors.items()
    }


def _fit_end_half_interval(error_mm: Floats) -> float:
    """Adds one error of `_DEFAULT_END_MM` as a prior, which dominates while `error_mm` is short."""
    finite_errors_mm = error_mm[np.isfinite(error_mm)]
    return max(float(np.quantile([*finite_errors_mm, _DEFAULT_END_MM], _COVERAGE)), _MIN_END_MM)


def _fit_organ_scales(
    volumes: Sequence[HeldOutVolume], calibration: Calibration, previous: Calibration
) -> Calibration:
    """Scales each end's interval to 90% coverage, shrunk towards the scale of all ends together."""
    rows: dict[str, list[tuple[Floats, Floats]]] = {name: [] for name in calibration.organs_mm}
    for volume in volumes:
        names = rows.keys() & volume.organs.keys()
        organs = (names and _estimate_volume(volume, calibration).organs) or {}
        for name in names & organs.keys():
            label, ends = volume.organs[name], (organs[name].low, organs[name].high)
            errors_mm = np.abs(
                np.array([label.low_z_mm, label.high_z_mm], float) - [end.z_mm for end in ends]
            )
            sds_mm = np.array([end.half_interval_mm for end in ends]) / SDS_FOR_90_PERCENT
            rows[name].append((errors_mm, errors_mm / sds_mm))
    all_ratios = np.ravel([ratios for organ_rows in rows.values() for _, ratios in organ_rows])
    common_scale = _fit_end_scale(all_ratios, SDS_FOR_90_PERCENT)
    scales, mean_errors_mm = dict(previous.organ_scales), dict(previous.organ_errors_mm)
    for name, organ_rows in rows.items():
        errors_mm, ratios = np.reshape(organ_rows, (-1, 2, 2)).swapaxes(0, 1)
        if name not in scales or len(organ_rows) >= _MIN_VOLUMES_TO_REFIT:
            scales[name] = tuple(_fit_end_scale(end_ratios, common_scale) for end_ratios in ratios.T)
            if np.isfinite(errors_mm).any():
                mean_errors_mm[name] = float(np.nanmean(errors_mm))
    return replace(calibration, organ_scales=scales, organ_errors_mm=mean_errors_mm)


def _fit_end_scale(ratios: Floats, prior_scale: float) -> float:
    finite_ratios = ratios[np.isfinite(ratios)]
    weight = len(finite_ratios) / (len(finite_ratios) + _PRIOR_END_COUNT)
    return float(prior_scale + weight * (np.quantile([*finite_ratios, prior_scale], _COVERAGE) - prior_scale))
