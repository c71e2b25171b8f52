"""Runs a model on an annotated scan as `locate` does: per slice, per stack, or on the whole volume."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.inference.model import Model, Prediction, Search
from ctloc_db.prediction.neighbours import Neighbours
from ctloc_db.prediction.organ_atlas import OrganAtlas
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.store.rows import Features
from ctloc_db.store.runs import OrganCase, Predictions
from ctloc_db.workflows.evaluation.cohort import Subject

CONTEXTS = ("slice", "5-slices", "30-mm", "100-mm", "volume")
"""The extent of the scan that the model receives with each slice."""

_ORGAN_CONTEXTS = ("100-mm", "volume")
_TOLERANCE_MM = 0.01


def split_into_stacks(z_mm: NDArray[np.float64], context: str) -> list[slice]:
    """Returns stacks that cover `z_mm`. The last overlaps its predecessor to have the full length."""
    if context in ("slice", "volume"):
        return [slice(0, len(z_mm))]
    size, unit = context.split("-")
    coordinates = z_mm if unit == "mm" else np.arange(len(z_mm), dtype=float)
    length, stacks, start = int(size) - _TOLERANCE_MM, [], 0
    while (stop := int(np.searchsorted(coordinates, coordinates[start] + length))) < len(coordinates):
        stacks.append(slice(start, stop))
        start = stop
    return [
        *stacks,
        slice(min(start, int(np.searchsorted(coordinates, coordinates[-1] - length))), len(coordinates)),
    ]


def score_subject(
    model: Model, search: Search, organ_atlas: OrganAtlas | None, subject: Subject, contexts: Sequence[str]
) -> Iterator[Predictions]:
    """Yields one prediction per labelled slice for each of `contexts`."""
    z_mm, features = subject.z_mm, subject.to_feature_scan(model.descriptor).features
    stacks = {context: split_into_stacks(z_mm, context) for context in contexts}
    queries = [
        model.compute_vectors(features[stack], context == "slice")
        for context in stacks
        for stack in stacks[context]
    ]
    if len(queries) > 1:
        search = _precompute_search(search, np.concatenate(queries))
    for context in contexts:
        predictions = [
            model.predict_positions(
                z_mm[stack],
                Features(np.arange(len(z_mm[stack])), features[stack]),
                search,
                context == "slice",
                organ_atlas if context in _ORGAN_CONTEXTS else None,
            )
            for stack in stacks[context]
        ]
        cases = [
            _make_organ_case(subject, organ, stack, prediction.estimate)
            for organ in model.list_organs(organ_atlas)
            if organ in subject.organs and context in _ORGAN_CONTEXTS
            for stack, prediction in zip(stacks[context], predictions, strict=True)
        ]
        yield replace(_merge_predictions(subject, context, stacks[context], predictions), organs=cases)


def _make_organ_case(subject: Subject, organ: str, stack: slice, estimate: PositionEstimate) -> OrganCase:
    label, (first_mm, last_mm) = subject.organs[organ], subject.z_mm[stack][[0, -1]]
    true_ends = label.clip_ends(first_mm, last_mm)
    is_above = label.low_z_mm is not None and label.low_z_mm > last_mm
    is_below = label.high_z_mm is not None and label.high_z_mm < first_mm
    truth = "absent" if is_above or is_below else "partial" if None in vars(true_ends).values() else "whole"
    case = OrganCase(stack.start, organ, truth, true_ends.low_z_mm, true_ends.high_z_mm)
    if not (detected_organ := (estimate.organs or {}).get(organ)):
        return case
    return replace(
        case,
        verdict=detected_organ.coverage,
        low_z_mm=detected_organ.low.z_mm,
        high_z_mm=detected_organ.high.z_mm,
        low_half_interval_mm=detected_organ.low.half_interval_mm,
        high_half_interval_mm=detected_organ.high.half_interval_mm,
    )


def _precompute_search(search: Search, queries: NDArray[np.float32]) -> Search:
    """Runs `queries` as one batch, which is much faster than a search per stack."""
    unique_queries = {query.tobytes(): query for query in queries}
    row_by_query = {key: row for row, key in enumerate(unique_queries)}
    neighbours = search(np.array(list(unique_queries.values())))

    def search_cached(vectors: NDArray[np.float32]) -> Neighbours:
        rows = np.array([row_by_query.get(vector.tobytes(), -1) for vector in vectors])
        return neighbours[rows] if rows.min() >= 0 else search(vectors)

    return search_cached


def _merge_predictions(
    subject: Subject, context: str, stacks: Sequence[slice], predictions: Sequence[Prediction]
) -> Predictions:
    true_mm = subject.position * BODY_HEIGHT_MM
    heights_mm, reasons = np.empty((3, len(true_mm))), np.empty(len(true_mm), object)
    is_labelled, votes = np.isfinite(true_mm), []
    is_pending = is_labelled.copy()
    for stack, prediction in zip(stacks, predictions, strict=True):
        estimate, neighbours = prediction.estimate, prediction.neighbours
        is_new = is_pending[stack]
        heights_mm[:, stack][:, is_new] = np.array([estimate.height_mm, estimate.low_mm, estimate.high_mm])[
            :, is_new
        ]
        reasons[stack][is_new] = estimate.reasons[is_new]
        query, rank = vote_indices = np.nonzero(
            np.isfinite(neighbours.distance) & is_new[prediction.queried_indices, None]
        )
        votes.append(
            (
                stack.start + prediction.queried_indices[query],
                rank + 1,
                neighbours.volume_id[vote_indices],
                neighbours.slice_index[vote_indices],
                (neighbours.position[vote_indices] * BODY_HEIGHT_MM).round(2),
                neighbours.distance[vote_indices].astype(float).round(5),
            )
        )
        is_pending[stack] = False
    return Predictions(
        subject.record.scan,
        context,
        np.flatnonzero(is_labelled),
        np.vstack([subject.z_mm, true_mm, heights_mm])[:, is_labelled],
        subject.between_landmarks[is_labelled],
        reasons[is_labelled],
        [np.concatenate(column) for column in zip(*votes, strict=True)],
        subject.vertebra[is_labelled],
    )
