"""Finds the stored volumes that show a body range or resemble a query slice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.ranges import BodyRange, parse_level_range
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.arguments import coerce_id
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.resolver import resolve_person
from ctloc_db.catalog.references import parse_volume_id, resolve_single_volume
from ctloc_db.catalog.stored_volume import OpenedVolume
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.volume import Volume
from ctloc_db.inference.blas_threads import limit_blas_threads
from ctloc_db.inference.model import StoredModel
from ctloc_db.inference.pipeline import extract_features, run_sparse_inference
from ctloc_db.options import FindOptions
from ctloc_db.results import Match
from ctloc_db.store import archive_search, copies, raw_features, volumes
from ctloc_db.store.archive_search import SliceRangeRow, VolumeQuery
from ctloc_db.store.database import ID_RANGE, Connection
from ctloc_db.workflows.locate.locate import REFUSAL_MESSAGES
from ctloc_db.workflows.search.list_volumes import get_overviews
from ctloc_db.workflows.search.source_tags import attach_source_tags, validate_keywords

MAX_SIMILAR_MATCHES = 1000
_DEFAULT_SIMILAR_LIMIT = 10
_PAGE_SIZE = 1000
_MATCHES_PER_STUDY = 3  # an estimate, for the page size


class VolumeFinder:
    """Resolves the range and the patient once, for both the matches and the counts."""

    def __init__(self, context: Context, options: FindOptions) -> None:
        if (after := parse_volume_id(options.after)) is None or after not in ID_RANGE:
            raise UsageError("`after` must be a volume id.")
        if after and options.like is not None:
            raise UsageError("`after` requires a range and cannot be combined with `like`.")
        patient = coerce_id(options.patient)
        volume_ids = None if patient is None else list_patient_volume_ids(context, patient, options.issuer)
        body_range = _parse_requested_range(context, options)
        if options.coverage in ("unsure", "partial") and not (
            body_range.organs and options.covers is not None
        ):
            raise UsageError(f"Coverage {options.coverage!r} requires an organ, as in --covers liver.")
        self.after, self.body_range = after, body_range
        self._context, self._options = context, options
        self._query = VolumeQuery(options, body_range, options.coverage, volume_ids)

    def iter_matches(self) -> Iterator[Match]:
        """Validates the options eagerly and searches lazily."""
        context, options, query = self._context, self._options, self._query
        keywords = validate_keywords(options.tags)
        if options.like is None:
            matches = find_range(context, query, self.after, options.limit, options.best_per_study)
        else:
            query_volume = resolve_single_volume(context, options.like, "The scan to compare with")
            limit = options.limit or _DEFAULT_SIMILAR_LIMIT
            matches = iter(find_similar(context, query_volume, options.slice_index, query, limit))
        return attach_source_tags(context, matches, keywords) if keywords else matches

    def iter_ranked_matches(self, ranked_ids: Sequence[int]) -> Iterator[Match]:
        """Like `iter_matches`, but only for the volumes in `ranked_ids`, and in that order."""
        context, options = self._context, self._options
        if options.like is not None:
            matches_by_id = {match.volume: match for match in self.iter_matches()}
            return (matches_by_id[volume_id] for volume_id in ranked_ids if volume_id in matches_by_id)
        keywords = validate_keywords(options.tags)
        matches = _find_ranked(context, self._query, ranked_ids, options.limit or len(ranked_ids))
        return attach_source_tags(context, matches, keywords) if keywords else matches

    def match_volume(self, connection: Connection, volume_id: int) -> Match | None:
        """Applies the filters to one volume, as the transaction of `connection` sees it."""
        options, query = self._options, self._query
        if (patient := coerce_id(options.patient)) is not None:
            person = resolve_person(self._context, connection, patient, options.issuer)
            query = replace(query, volume_ids=[volume.id for volume in person.volumes])
        if query.volume_ids is not None and volume_id not in query.volume_ids:
            return None
        ids = archive_search.find_matching_volumes(connection, replace(query, volume_ids=[volume_id]), 0, 1)
        if ids and options.best_per_study:
            ids = archive_search.filter_best_per_study(connection, query, ids)
        slice_ranges = archive_search.get_slice_ranges(connection, ids, query.body_range) if ids else []
        return _build_matches(connection, slice_ranges)[0] if slice_ranges else None

    def count_unjudged(self, last_id: int | None = None) -> dict[str, int]:
        """Counts the volumes that are omitted or unranked because data is missing or uncertain.

        With `last_id`, it counts only among the volumes that a page with this last match has searched.
        """
        context, options = self._context, self._options
        query = replace(self._query, id_bounds=(self.after + 1, last_id)) if last_id else self._query
        counts = dict.fromkeys(("unsure", "unexamined", "untagged", "unranked", "unknown"), 0)
        organs = query.body_range.organs if query.coverage == "whole" else ()
        with context.database.snapshot() as connection:
            count_volumes = partial(archive_search.count_matching_volumes, connection)
            span_query = replace(query, body_range=query.body_range.with_span_organs(), coverage="unsure")
            if query.coverage == "whole" and span_query.body_range.organs and query.requires_full_range:
                counts["unsure"] = count_volumes(span_query)
            if options.like is not None:
                counts["unexamined"] = volumes.count_by_other_models(connection, context.get_model().id)
            elif organs or options.attribute_filters:
                counts["unexamined"] = count_volumes(replace(query, coverage="unexamined"))
            if query.has_tag_filter:
                counts["untagged"] = count_volumes(replace(query, untagged=True))
            if options.phase:
                counts["unknown"] = count_volumes(replace(query, unknown_phase=True))
            if options.best_per_study:
                counts["unranked"] = count_volumes(query, without_details=True)
        return counts


def _parse_requested_range(context: Context, options: FindOptions) -> BodyRange:
    if options.at is not None:
        return parse_level_range(options.at, options.tolerance_mm)
    if (range_argument := options.touches if options.covers is None else options.covers) is None:
        return BodyRange()
    body_range, tolerance_mm = context.parse_range(range_argument), options.tolerance_mm
    if options.coverage != "whole":
        body_range = body_range.with_span_organs()
    # An explicit tolerance overrides the organs that a region implies.
    return (
        body_range
        if tolerance_mm is None
        else replace(body_range.with_tolerance(tolerance_mm), implied_organs=())
    )


def find_range(
    context: Context, query: VolumeQuery, after: int, limit: int | None, best_per_study: bool
) -> Iterator[Match]:
    """Yields matches in id order, paginated to bound memory use."""
    while limit != 0:
        page_size = min((limit or _PAGE_SIZE) * (_MATCHES_PER_STUDY if best_per_study else 1), _PAGE_SIZE)
        with context.database.snapshot() as connection:
            selected_ids = volume_ids = archive_search.find_matching_volumes(
                connection, query, after, page_size
            )
            if best_per_study:
                selected_ids = archive_search.filter_best_per_study(connection, query, volume_ids)
            page = _build_matches(
                connection,
                archive_search.get_slice_ranges(connection, selected_ids[:limit], query.body_range),
            )
        yield from page
        if len(volume_ids) < page_size:
            return
        after, limit = volume_ids[-1], limit and limit - len(page)


def _find_ranked(
    context: Context, query: VolumeQuery, ranked_ids: Sequence[int], limit: int
) -> Iterator[Match]:
    with context.database.snapshot() as connection:
        matching_ids = set(archive_search.find_matching_volumes(connection, query, 0, None))
    page_size = min(limit * _MATCHES_PER_STUDY, _PAGE_SIZE) or 1
    for page_ids in batched(filter(matching_ids.__contains__, ranked_ids), page_size, strict=False):
        with context.database.snapshot() as connection:
            selected_ids = list(page_ids)
            if query.options.best_per_study:
                selected_ids = archive_search.filter_best_per_study(connection, query, selected_ids)
            page = _build_matches(
                connection,
                archive_search.get_slice_ranges(connection, selected_ids[:limit], query.body_range),
            )
        yield from page
        if not (limit := limit - len(page)):
            return


@limit_blas_threads()
def find_similar(
    context: Context, query_volume: Volume, slice_index: int | None, query: VolumeQuery, limit: int
) -> list[Match]:
    """Returns the nearest slice of each of the nearest volumes, excluding `query_volume` itself."""
    slice_index = len(query_volume) // 2 if slice_index is None else slice_index
    if not 0 <= slice_index < len(query_volume):
        raise UsageError(f"`slice_index` must be from 0 to {len(query_volume) - 1}, not {slice_index}.")
    if limit > MAX_SIMILAR_MATCHES:
        raise UsageError(f"With `like`, `limit` must be at most {MAX_SIMILAR_MATCHES}, not {limit}.")
    model = context.get_model()
    vector = _compute_query_vector(context, model, query_volume, slice_index)
    query_id = query_volume.stored.id if isinstance(query_volume, OpenedVolume) else None
    nearest: list[tuple[float, int, int]] = []
    with context.database.snapshot() as connection:
        # The index contains a sample of slices, so it yields volumes and their features yield the slice.
        candidates = query.volume_ids
        if query.options.attribute_filters or query.options.phase or query.has_tag_filter:
            candidates = archive_search.find_matching_volumes(connection, query, 0, None)
        if candidates is None or len(candidates) > 2 * limit + 1:
            candidates = archive_search.find_nearest_volumes(
                connection, model.id, vector, 2 * limit + 1, candidates
            )
        candidate_ids = set(candidates) - {query_id}
        for volume_id, features in raw_features.iter_features(connection, candidate_ids, model.descriptor_id):
            distances = np.fmin(1 - model.compute_vectors(features.values, True) @ vector, np.inf)
            row = distances.argmin()
            nearest.append((float(distances[row]), volume_id, int(features.slice_indices[row])))
        best_candidates = [candidate for candidate in sorted(nearest)[:limit] if candidate[0] < np.inf]
        slice_ranges = archive_search.get_given_slices(
            connection, {volume_id: range(index, index + 1) for _, volume_id, index in best_candidates}
        )
        matches = _build_matches(connection, slice_ranges)
    return [
        replace(match, distance=round(max(candidate[0], 0), 5))
        for match, candidate in zip(matches, best_candidates, strict=True)
    ]


def get_match(context: Context, volume_id: int, indices: range) -> Match | None:
    """Describes the slices `indices` of a volume as `find` would. None if the volume was deleted."""
    with context.database.snapshot() as connection:
        slice_ranges = archive_search.get_given_slices(connection, {volume_id: indices})
        return next(iter(_build_matches(connection, slice_ranges)), None)


def list_patient_volume_ids(context: Context, patient: str, issuer: str | None) -> list[int]:
    with context.database.snapshot() as connection:
        person = resolve_person(context, connection, patient, issuer)
        return copies.filter_located_volumes(connection, [volume.id for volume in person.volumes])


def _compute_query_vector(
    context: Context, model: StoredModel, volume: Volume, slice_index: int
) -> NDArray[np.float32]:
    features = None
    if isinstance(volume, OpenedVolume):
        with context.database.snapshot() as connection:
            features = raw_features.read_features(connection, volume.stored.id, model.descriptor_id)
    elif model.settings.robust and len(volume) > 1:
        volume = volume.rotate_grid(run_sparse_inference(context.atlas, volume).quarter_turns)
    features = features or extract_features(volume, model.descriptor, np.array([slice_index]))
    row = np.abs(volume.z_mm[features.slice_indices] - volume.z_mm[slice_index]).argmin()
    vector: NDArray[np.float32] = model.compute_vectors(features.values[[row]], True)[0]
    if np.isnan(vector[0]):
        raise RefusalError(Reason.EMPTY, REFUSAL_MESSAGES[Reason.EMPTY])
    return vector


def _build_matches(connection: Connection, slice_ranges: list[SliceRangeRow]) -> list[Match]:
    overviews, matches = get_overviews(connection, [slice_range.volume for slice_range in slice_ranges]), []
    for slice_range in slice_ranges:
        fields = vars(slice_range) | overviews[slice_range.volume]
        fields |= fields.pop("attributes")
        fields["slice_count"] = slice_range.last_slice - slice_range.first_slice + 1
        fields["study_date"] = slice_range.study_date and slice_range.study_date.isoformat()
        for end in ("low_mm", "high_mm"):
            fields[end] = (
                round(fields[end], 1) if fields["slice_count"] == 1 and fields[end] is not None else None
            )
        for end in ("first", "last"):
            position = fields.pop(f"{end}_position")
            fields[f"{end}_height_mm"] = None if position is None else round(position * BODY_HEIGHT_MM, 1)
            fields[f"{end}_z_mm"] = round(fields[f"{end}_z_mm"], 3)
        matches.append(Match(**fields))
    return matches
