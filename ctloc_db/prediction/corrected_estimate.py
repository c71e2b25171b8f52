"""Overrides a volume's estimate with the levels and organ ends that a user has stated."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.prediction.gaps import split_at_gaps
from ctloc_db.prediction.organ_ends import DetectedOrgan, OrganEnd
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import Floats

LABEL_HALF_INTERVAL_MM = 6.0  # labels carry no interval, but are not exact either
_INTERVAL_SLOPE = 0.06  # the growth of the half interval with the distance from a stated landmark
_UNFITTED_INTERVAL_SLOPE = 0.15  # the same without a predicted map, for the range of adults' heights


def interpolate_heights(z_mm: Floats, height_mm: Floats, query_mm: Floats) -> Floats:
    """The map at `query_mm`, extrapolated at 1 mm per mm. It must have a finite `height_mm`."""
    z_mm, height_mm = z_mm[np.isfinite(height_mm)], height_mm[np.isfinite(height_mm)]
    outside_mm = query_mm - np.clip(query_mm, z_mm[0], z_mm[-1])
    return np.asarray(np.interp(query_mm, z_mm, height_mm) + get_direction(height_mm) * outside_mm)


def get_direction(height_mm: Floats) -> int:
    """-1 if the heights fall as z rises, and otherwise 1."""
    finite_mm = height_mm[np.isfinite(height_mm)]
    return -1 if len(finite_mm) and finite_mm[-1] < finite_mm[0] else 1


def anchor_estimate(
    z_mm: Floats,
    estimate: PositionEstimate,
    anchors: Sequence[Sequence[float]],
    stated_z_mm: Collection[float],
) -> PositionEstimate:
    """Shifts the map through the (z, height) `anchors`, and narrows its intervals near `stated_z_mm`.

    The shift is linear between anchors and constant beyond them. A refused estimate gets a map of slope 1.
    """
    if not anchors:
        return estimate
    slope = _INTERVAL_SLOPE
    if estimate.refusal:
        slope, no_limit_mm = _UNFITTED_INTERVAL_SLOPE, np.full(len(z_mm), BODY_HEIGHT_MM)
        estimate = PositionEstimate(z_mm, no_limit_mm, np.full(len(z_mm), None, object))
    # As in `label_slices`, sorting both keeps the map monotonic if two neighbours are inverted.
    anchor_z_mm, anchor_mm = np.sort(anchors, axis=0).T
    anchor_mm = anchor_mm[:: get_direction(estimate.height_mm)]
    shifts_mm = anchor_mm - interpolate_heights(z_mm, estimate.height_mm, anchor_z_mm)
    shift_mm = np.interp(z_mm, anchor_z_mm, shifts_mm)
    distance_mm = np.abs(z_mm[:, None] - (list(stated_z_mm) or anchor_z_mm)).min(1)
    half_interval_mm = estimate.half_interval_mm
    if stated_z_mm or slope == _UNFITTED_INTERVAL_SLOPE:
        half_interval_mm = np.minimum(
            LABEL_HALF_INTERVAL_MM + slope * distance_mm, half_interval_mm + np.abs(shift_mm)
        )
    height_mm = np.clip(estimate.height_mm + shift_mm, 0, BODY_HEIGHT_MM)
    return replace(estimate, height_mm=height_mm, half_interval_mm=half_interval_mm)


def override_organs(
    z_mm: Floats, estimate: PositionEstimate, ends_by_organ: Mapping[str, Sequence[float | None] | None]
) -> PositionEstimate:
    """Sets the z of each organ's ends, where None lies outside the volume. An entry of None is removed."""
    if not ends_by_organ:
        return estimate
    organs = {name: organ for name, organ in (estimate.organs or {}).items() if name not in ends_by_organ}
    organs |= {name: _make_organ(z_mm, *ends) for name, ends in ends_by_organ.items() if ends}
    return replace(estimate, organs=organs)


def _make_organ(z_mm: Floats, low_mm: float | None, high_mm: float | None) -> DetectedOrgan:
    half_step_mm = float(np.median(np.diff(z_mm))) / 2 if len(z_mm) > 1 else 0.0
    low, high = (
        OrganEnd(clipped_mm, half_step_mm, half_step_mm, abs(clipped_mm - end_mm) > half_step_mm)
        for end_mm in (-np.inf if low_mm is None else low_mm, np.inf if high_mm is None else high_mm)
        for clipped_mm in [float(np.clip(end_mm, z_mm[0], z_mm[-1]))]
    )
    has_no_gap = any(
        z_mm[span[0]] <= low.z_mm and high.z_mm <= z_mm[span[-1]] for span in split_at_gaps(z_mm)
    )
    return DetectedOrgan(low, high, "whole" if has_no_gap and not (low.cut or high.cut) else "partial")
