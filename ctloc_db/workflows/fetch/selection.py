"""Selects the slices to fetch: by range, by level, or by matching another scan."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ctloc_db.anatomy.ranges import BodyRange, parse_level_range
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.corrections import correct_estimate
from ctloc_db.catalog.references import resolve_single_volume
from ctloc_db.catalog.stored_volume import OpenedVolume
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.volume import Volume
from ctloc_db.inference.pipeline import run_inference, run_sparse_inference
from ctloc_db.options import FetchOptions, Follow
from ctloc_db.prediction.gaps import select_slice_range
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.selection import SliceSelection, select_level, select_range
from ctloc_db.workflows.align.align import StackCache, align_volumes
from ctloc_db.workflows.fetch.columns import Columns
from ctloc_db.workflows.locate.locate import get_refusal_message

SliceSelector = Callable[[Volume, OpenedVolume | None, Columns], SliceSelection]
"""Takes a volume, its stored counterpart and its piped columns. Raises `RefusalError` if it selects none."""

_MIN_MATCH_MARGIN_MM = 10.0  # a reader needs the slices next to a match, however certain it is


def make_selector(context: Context, options: FetchOptions) -> SliceSelector:
    if options.all:
        return lambda volume, *_: SliceSelection(range(len(volume)), 0, True)
    if options.range is not None:
        body_range = context.parse_range(options.range)
        return lambda volume, stored, _: select_in_range(
            context, body_range, options.margin_mm, volume, stored
        )
    if options.like is not None:
        query = resolve_single_volume(context, options.like, "The scan to match")
        return MatchingSliceSelector(context, query, options.follow, options.margin_mm)
    level = parse_level_range(options.at)
    return lambda volume, stored, _: select_at_level(context, level, volume, stored)


def select_at_level(
    context: Context, level: BodyRange, volume: Volume, stored: OpenedVolume | None
) -> SliceSelection:
    estimate, notes = _estimate_positions(context, volume, stored, level_mm=level.low_mm)
    selection = select_level(volume.z_mm, estimate, level)
    return replace(selection, notes=notes + selection.notes, estimate=estimate)


def select_in_range(
    context: Context,
    body_range: BodyRange,
    margin_mm: float | None,
    volume: Volume,
    stored: OpenedVolume | None,
) -> SliceSelection:
    estimate, notes = _estimate_positions(
        context, volume, stored, body_range.organs + body_range.implied_organs
    )
    selection = select_range(volume.z_mm, estimate, body_range, margin_mm)
    return replace(selection, notes=notes + selection.notes, estimate=estimate)


class MatchingSliceSelector:
    """Selects the slices that match `query`. `margin_mm` defaults to the alignment's uncertainty."""

    def __init__(
        self, context: Context, query: Volume, follow: Follow | None, margin_mm: float | None
    ) -> None:
        self._context, self._query, self._follow, self._margin_mm = context, query, follow, margin_mm
        self._stack_cache: StackCache = {}

    def __call__(self, volume: Volume, stored: OpenedVolume | None, piped_columns: Columns) -> SliceSelection:
        image_index = self._find_requested_image(piped_columns)
        match_mm = piped_columns.get("matched_z_mm"), piped_columns.get("uncertainty_mm")
        if image_index is not None and not self._follow:  # `priors` aligns a single image's whole series
            return self._select_around_match(volume, *match_mm)
        # Matching by content downloads the whole series, so it requires `follow`.
        if stored is None and volume.is_remote and not self._follow:
            return self._select_by_height(volume)
        alignment = align_volumes(
            self._context, self._query, stored or volume, self._follow, self._stack_cache
        )
        if alignment.reason:
            raise RefusalError(alignment.reason, alignment.message or "")
        if image_index is not None:
            matched_z_mm = alignment.slices[image_index].matched_z_mm
            return self._select_around_match(volume, matched_z_mm, alignment.uncertainty_mm)
        matched_mm = [
            aligned_slice.matched_z_mm
            for aligned_slice in alignment.slices
            if aligned_slice.matched_z_mm is not None
        ]
        margin_mm = (alignment.uncertainty_mm or 0) if self._margin_mm is None else self._margin_mm
        range_indices = select_slice_range(volume.z_mm, min(matched_mm), max(matched_mm), margin_mm)
        matched_indices = [
            aligned_slice.matched_slice
            for aligned_slice in alignment.slices
            if aligned_slice.matched_slice is not None
        ]
        indices = range(min(range_indices[0], *matched_indices), max(range_indices[-1], *matched_indices) + 1)
        return SliceSelection(indices, margin_mm, len(matched_mm) == len(self._query), alignment.notes)

    def _find_requested_image(self, piped_columns: Columns) -> int | None:
        """The index in the query of the image that a result of `priors` matches, if there is one."""
        z_mm, instance_uid = piped_columns.get("scan_z_mm"), piped_columns.get("scan_instance_uid")
        if not isinstance(z_mm, int | float):
            return None
        index = int(np.abs(self._query.z_mm - z_mm).argmin())
        is_same_image = self._query.images[index].instance_uid == instance_uid
        return index if is_same_image and abs(self._query.z_mm[index] - z_mm) < 0.1 else None

    def _select_around_match(self, volume: Volume, z_mm: object, uncertainty_mm: object) -> SliceSelection:
        if not isinstance(z_mm, int | float):
            raise RefusalError(Reason.NOT_COVERED, "The scan does not reach the requested image")
        margin_mm = self._margin_mm
        if margin_mm is None:
            margin_mm = max(_MIN_MATCH_MARGIN_MM, uncertainty_mm if isinstance(uncertainty_mm, float) else 0)
        return SliceSelection(select_slice_range(volume.z_mm, z_mm, z_mm, margin_mm), margin_mm, True)

    @cached_property
    def _query_estimate(self) -> PositionEstimate:
        return _estimate_positions(
            self._context, self._query, self._query if isinstance(self._query, OpenedVolume) else None
        )[0]

    def _select_by_height(self, volume: Volume) -> SliceSelection:
        query_estimate = self._query_estimate
        estimate, notes = _estimate_positions(self._context, volume, None)
        low_mm, high_mm = np.nanmin(query_estimate.height_mm), np.nanmax(query_estimate.height_mm)
        margins = np.hypot(estimate.half_interval_mm, np.nanmedian(query_estimate.half_interval_mm))
        body_range = BodyRange(low_mm, high_mm, low_mm, high_mm)
        selection = select_range(
            volume.z_mm, estimate, body_range, margins if self._margin_mm is None else self._margin_mm
        )
        return replace(selection, notes=notes)


def needs_pixels(context: Context, stored: OpenedVolume | None, organs: tuple[str, ...]) -> bool:
    """Whether the default model detects any of `organs` that `stored` has not been examined for."""
    unexamined_organs = set(organs) - set((stored and stored.stored.organs_sought) or ())
    if not unexamined_organs:
        return False
    model = context.get_model()
    return not unexamined_organs.isdisjoint(model.list_organs(context.atlas.get_organ_atlas(model)))


def _estimate_positions(
    context: Context,
    volume: Volume,
    stored: OpenedVolume | None,
    organs: tuple[str, ...] = (),
    level_mm: float | None = None,
) -> tuple[PositionEstimate, tuple[str, ...]]:
    """Returns the stored estimate if it suffices for `organs`, and otherwise runs inference."""
    notes: tuple[str, ...] = ()
    if needs_pixels(context, stored, organs):  # sparse inference is insufficient for organs
        model = context.get_model()
        inference = run_inference(
            context.atlas, model, volume, model.select_required_slices(volume.z_mm, False)
        )
        estimate, notes = inference.prediction.estimate, inference.get_notes(volume)
        if stored and stored.correction:
            estimate = correct_estimate(volume.z_mm, estimate, stored.correction)
    elif stored:
        estimate = stored.estimate
    else:
        inference = run_sparse_inference(context.atlas, volume, level_mm)
        estimate, notes = inference.prediction.estimate, inference.get_notes(volume)
    if estimate.refusal:
        raise RefusalError(estimate.refusal, get_refusal_message(estimate.refusal))
    return estimate, notes
