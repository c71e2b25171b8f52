"""Selects the slices of a volume that lie in a range, for both fetching and cropping."""

from dataclasses import dataclass, field

import numpy as np

from ctloc_db.anatomy.ranges import SPAN_ORGANS, BodyRange
from ctloc_db.anatomy.regions import format_spans
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.prediction.gaps import compute_height_spans, select_slice_range, split_at_gaps
from ctloc_db.prediction.organ_ends import DetectedOrgan
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import Floats

_MIN_MARGIN_MM = 12.0  # a level is itself defined only to within several mm
_NO_ORGANS_MESSAGE = "The model finds no organs, or was given single slices"


@dataclass(frozen=True)
class SliceSelection:
    indices: range
    margin_mm: float
    is_complete: bool  # the volume certainly contains the whole range
    notes: tuple[str, ...] = ()
    estimate: PositionEstimate | None = field(default=None, compare=False, kw_only=True)  # for QC images


@dataclass(frozen=True)
class LevelSelection(SliceSelection):
    height_mm: float = 0.0
    half_interval_mm: float = 0.0
    from_end_mm: float = 0.0  # to the scan's nearer end, or to a gap


def select_range(
    z_mm: Floats, estimate: PositionEstimate, body_range: BodyRange, margin_mm: Floats | float | None = None
) -> SliceSelection:
    """Without `margin_mm`, heights use their 90% interval as the margin, and organs `OrganEnd.margin_mm`."""
    if body_range.organs and estimate.organs is None:
        raise RefusalError(Reason.NOT_COVERED, f"{_NO_ORGANS_MESSAGE}; name a range of landmarks")
    height_spans, organs = compute_height_spans(z_mm, estimate.height_mm), estimate.organs or {}
    parts = (
        [_select_by_heights(height_spans, estimate, body_range, margin_mm)] if body_range.has_heights else []
    )
    notes, positioned_z_mm = [], np.where(np.isnan(estimate.height_mm), np.nan, z_mm)
    for name in dict.fromkeys(body_range.organs + body_range.implied_organs):
        if name in SPAN_ORGANS and name not in estimate.organs_sought:
            continue
        parts.append(_select_by_organ(positioned_z_mm, organs[name], margin_mm) if name in organs else None)
        if estimate.organs is None:
            notes.append(f"{_NO_ORGANS_MESSAGE}, so the range may cut the {name}")
        elif name in organs and organs[name].coverage != "whole":
            notes.append(f"The scan {'may cut' if organs[name].coverage == 'unsure' else 'cuts'} the {name}")
    if not (covered_parts := [part for part in parts if part]):
        message = f"The scan has no slice in that range (it shows {format_spans(height_spans)})"
        raise RefusalError(Reason.NOT_COVERED, message)
    return SliceSelection(
        range(
            min(part.indices[0] for part in covered_parts),
            max(part.indices[-1] for part in covered_parts) + 1,
        ),
        max(part.margin_mm for part in covered_parts),
        all(part and part.is_complete for part in parts),
        tuple(notes),
    )


def select_level(z_mm: Floats, estimate: PositionEstimate, level: BodyRange) -> LevelSelection:
    """Selects the slice nearest to `level`."""
    spans = compute_height_spans(z_mm, estimate.height_mm)
    if not any(low <= level.core_high_mm and high >= level.core_low_mm for low, high in spans):
        raise RefusalError(
            Reason.NOT_COVERED, f"The scan has no slice at that level (it shows {format_spans(spans)})"
        )
    index = int(np.nanargmin(np.abs(estimate.height_mm - level.low_mm)))
    half_interval_mm = float(estimate.half_interval_mm[index])
    positioned_z_mm = z_mm[np.isfinite(estimate.height_mm)]
    ends_mm = np.concatenate(
        [positioned_z_mm[indices[[0, -1]]] for indices in split_at_gaps(positioned_z_mm)]
    )
    from_end_mm = float(np.abs(ends_mm - z_mm[index]).min())
    notes = ("The level may lie past the end of the scan",) * (from_end_mm < half_interval_mm)
    return LevelSelection(
        range(index, index + 1),
        0,
        True,
        notes,
        float(estimate.height_mm[index]),
        half_interval_mm,
        from_end_mm,
    )


def _select_by_heights(
    height_spans: list[tuple[float, float]],
    estimate: PositionEstimate,
    body_range: BodyRange,
    margin_mm: Floats | float | None,
) -> SliceSelection | None:
    spans = [(low - 1e-6, high + 1e-6) for low, high in height_spans]
    if not any(low <= body_range.high_mm and high >= body_range.low_mm for low, high in spans):
        return None
    margins = np.maximum(estimate.half_interval_mm, _MIN_MARGIN_MM)
    if margin_mm is not None:
        margins[:] = margin_mm
    indices = select_slice_range(estimate.height_mm, body_range.low_mm, body_range.high_mm, margins)
    is_complete = any(
        low <= body_range.core_low_mm and high >= body_range.core_high_mm for low, high in spans
    )
    return SliceSelection(indices, float(margins[[indices[0], indices[-1]]].max()), is_complete)


def _select_by_organ(z_mm: Floats, organ: DetectedOrgan, margin_mm: Floats | float | None) -> SliceSelection:
    low_margin_mm, high_margin_mm = (
        end.margin_mm if margin_mm is None else float(np.max(margin_mm)) for end in (organ.low, organ.high)
    )
    indices = select_slice_range(z_mm, organ.low.z_mm - low_margin_mm, organ.high.z_mm + high_margin_mm, 0)
    return SliceSelection(indices, max(low_margin_mm, high_margin_mm), organ.coverage == "whole")
