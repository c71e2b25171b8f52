"""Stage two of the search, and an in-memory equivalent of the store's stage one."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_MAX_BATCH_QUERIES = 256
_MAX_UNLOOPED_QUERIES = 4

_Nearest = tuple[NDArray[np.intp], NDArray[np.float32]]  # the rows and their similarities, for each query


@dataclass(frozen=True)
class Neighbours:
    """The atlas slices nearest to queries, as (query, neighbour) arrays padded with infinite distances."""

    distance: NDArray[np.floating]  # cosine distance
    volume_id: NDArray[np.int64]
    slice_index: NDArray[np.int64]
    patient: NDArray[np.int64]  # any numbering that is the same for one patient's volumes
    position: NDArray[np.float64]

    def __getitem__(self, queries: slice | NDArray[np.intp]) -> Neighbours:
        return Neighbours(*(getattr(self, field.name)[queries] for field in fields(self)))

    def _take_columns(self, columns: NDArray[np.intp]) -> Neighbours:
        return Neighbours(*(_take_columns(values, columns) for values in vars(self).values()))

    @classmethod
    def from_rows(
        cls, query_count: int, query: NDArray[np.int64], **columns: NDArray[np.generic]
    ) -> Neighbours:
        """Converts flat `columns`, whose query indices are in `query`, to one array row for each query."""
        order = np.argsort(query, kind="stable")
        row_indices = query[order]
        column_indices = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
        shape = (query_count, column_indices.max(initial=0) + 1)
        neighbours = cls(
            np.full(shape, np.inf),
            np.full(shape, -1),
            np.full(shape, -1),
            np.full(shape, -1),
            np.full(shape, np.nan),
        )
        for name, values in columns.items():
            getattr(neighbours, name)[row_indices, column_indices] = values[order]
        return neighbours


def rerank_neighbours(candidates: Neighbours, k1: int, k2: int) -> Neighbours:
    """Stage two: the `k2` nearest candidates, nearest first, with at most `k1` from one patient."""
    order = np.lexsort((candidates.slice_index, candidates.volume_id, candidates.distance))
    distance, patient = _take_columns(candidates.distance, order), _take_columns(candidates.patient, order)
    by_patient = patient.argsort(kind="stable")
    patient = _take_columns(patient, by_patient)
    queries, surplus_columns = np.nonzero(patient[:, k1:] == patient[:, :-k1])
    distance[queries, by_patient[queries, surplus_columns + k1]] = np.inf
    nearest = distance.argsort(kind="stable")[:, :k2]
    neighbours = candidates._take_columns(_take_columns(order, nearest))
    return replace(neighbours, distance=_take_columns(distance, nearest))


def normalise_vectors(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Scales rows to length 1. A zero row has no direction, so it becomes NaN like an empty slice."""
    length = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(length > 0, length, np.nan), np.float32)


@dataclass(frozen=True)
class MemoryAtlas:
    """Labelled unit vectors, a row for each slice, with each volume's rows together."""

    vectors: NDArray[np.float32]
    volume_id: NDArray[np.int64]
    slice_index: NDArray[np.int64]
    patient: NDArray[np.int64]
    position: NDArray[np.float64]

    def search(self, queries: NDArray[np.float32], k1: int, k2: int) -> Neighbours:
        """Runs both stages for the unit vectors in `queries`. A row of NaN gets no neighbours."""
        batch_size = max(1, _MAX_BATCH_QUERIES // k1)
        batches = [
            rerank_neighbours(self._search_stage_one(queries[start : start + batch_size], k1), k1, k2)
            for start in range(0, len(queries), batch_size)
        ]
        return Neighbours(
            *(
                np.concatenate([getattr(batch, field.name) for batch in batches])
                for field in fields(Neighbours)
            )
        )

    def _search_stage_one(self, queries: NDArray[np.float32], k1: int) -> Neighbours:
        if k1 == 1 and len(queries) <= _MAX_UNLOOPED_QUERIES:
            rows, similarity = self._find_nearest_at_once(queries)
        else:
            parts = [
                self._find_nearest(queries, *edges, k1) for edges in pairwise(self._volume_edges.tolist())
            ]
            rows, similarity = map(np.hstack, zip(*parts, strict=True))
        distance = np.fmin(np.maximum(1 - similarity, 0), np.inf)  # NaN becomes infinity
        return Neighbours(
            distance, self.volume_id[rows], self.slice_index[rows], self.patient[rows], self.position[rows]
        )

    def _find_nearest(self, queries: NDArray[np.float32], start: int, end: int, count: int) -> _Nearest:
        """The `count` nearest of one volume's rows. Its similarities fit in the processor's cache."""
        similarity = queries @ self.vectors[start:end].T
        columns = (
            similarity.argmax(1)[:, None] if count == 1 else np.argsort(-similarity, kind="stable")[:, :count]
        )
        return start + columns, _take_columns(similarity, columns)

    def _find_nearest_at_once(self, queries: NDArray[np.float32]) -> _Nearest:
        """The nearest row of every volume. For few queries, this is faster than a loop over the volumes."""
        similarity, edges = np.fmax(queries @ self.vectors.T, -np.inf), self._volume_edges
        maxima = np.maximum.reduceat(similarity, edges[:-1], 1)
        flat_indices = np.flatnonzero(similarity == maxima.repeat(edges[1:] - edges[:-1], 1))
        query_starts = np.arange(0, similarity.size, edges[-1])[:, None]
        return flat_indices[flat_indices.searchsorted(query_starts + edges[:-1])] - query_starts, maxima

    @cached_property
    def _volume_edges(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.diff(self.volume_id, prepend=-1, append=-1))


def _take_columns(values: NDArray, columns: NDArray[np.intp]) -> NDArray:
    """`np.take_along_axis` on axis 1, without its overhead."""
    return np.asarray(values[np.arange(len(values))[:, None], columns])
