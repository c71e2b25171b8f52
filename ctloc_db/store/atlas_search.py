"""Stage one of the search: for each query vector, the `k1` nearest slices of each atlas volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pgvector import Vector

from ctloc_db.store.database import Connection
from ctloc_db.store.partitions import get_partition_name

Columns = dict[str, NDArray[Any]]
_Records = Any  # a structured array; mypy takes minutes over the overloads of its indexing

# Values of hnsw.ef_search, whose upper limit is 1000. Each slice gets a separate index scan: smaller
# values, or one scan shared by adjacent slices, are faster but reduce recall.
_EF_SEARCH_VALUES = (200, 1000)
# For each of those. Among clusters of similar slices, a narrow search can end in the wrong cluster.
_MAX_ACCEPTED_DISTANCES = (0.05, np.inf)

# The lateral subquery compares uncast vectors, which bypasses the index and so is exact. An index scan
# would filter by volume after fetching a few candidates, and silently omit volumes.
# The subquery in `unnest` hides the query count from the planner, which then reuses one generic plan.
_SELECT_NEAREST_PER_VOLUME = """
    SELECT query.ordinal - 1, volume.id, nearest.slice_index, hashtextextended(volume.patient, 0),
           nearest.distance, slice.position
    FROM unnest((SELECT %(queries)b::vector[])) WITH ORDINALITY AS query (embedding, ordinal)
    CROSS JOIN LATERAL ({candidates}) AS candidate
    CROSS JOIN LATERAL (
        SELECT slice_index, embedding <=> query.embedding AS distance
        FROM {vectors} WHERE volume_id = candidate.volume_id
        ORDER BY distance, slice_index LIMIT {k1:d}
    ) AS nearest
    CROSS JOIN LATERAL (SELECT id, patient FROM volumes WHERE id = candidate.volume_id LIMIT 1) AS volume
    CROSS JOIN LATERAL (
        SELECT position FROM slices
        WHERE volume_id = candidate.volume_id AND slice_index = nearest.slice_index LIMIT 1
    ) AS slice
"""
_SELECT_ALL_VOLUMES = "SELECT volume_id FROM voters WHERE model_id = {model_id:d} AND vector_count > 0"
_SELECT_VOLUMES_BY_INDEX = """
    SELECT volume_id FROM (
        SELECT volume_id, embedding::vector({dimensions:d}) <=> query.embedding AS distance
        FROM {vectors} ORDER BY distance LIMIT {width:d}
    ) AS nearest_slices GROUP BY volume_id
    HAVING (SELECT vector_count FROM voters
            WHERE model_id = {model_id:d} AND volume_id = nearest_slices.volume_id) > 0
    ORDER BY min(distance) LIMIT {volume_limit:d}
"""
_RESULT_DTYPE = np.dtype(
    [
        ("query", "i8"),
        ("volume_id", "i8"),
        ("slice_index", "i8"),
        ("patient", "i8"),
        ("distance", "f8"),
        ("position", "f8"),
    ]
)


def count_atlas_slices(connection: Connection, model_id: int, threshold: int) -> int:
    """The number of atlas slices with vectors for the model. Counting may stop at `threshold`."""
    query = """SELECT coalesce(sum(vector_count), 0), count(*)
               FROM (SELECT vector_count FROM voters
                     WHERE model_id = %s AND vector_count > 0 LIMIT %s) AS v"""
    for limit in (threshold // 50 + 1, None):  # few volumes have under 50 slices
        slice_count, volume_count = connection.execute(query, [model_id, limit]).fetchall()[0]
        if slice_count >= threshold or volume_count != limit:
            break
    return int(slice_count)


def search_stage_one_exact(
    connection: Connection, model_id: int, queries: NDArray[np.float32], k1: int
) -> Columns:
    """Flat rows of query, volume_id, slice_index, patient, distance and position."""
    return _split_columns(
        _fetch_nearest_slices(
            connection, model_id, queries, k1, _SELECT_ALL_VOLUMES.format(model_id=model_id)
        )
    )


def search_stage_one_indexed(
    connection: Connection, model_id: int, queries: NDArray[np.float32], k1: int, k2: int
) -> Columns:
    """Like `search_stage_one_exact`, but only for the nearest volumes in the HNSW index.

    Only the `k2` patients with the nearest slices affect the result. A query for which the index returns
    fewer patients, or only distant slices, is retried with a larger hnsw.ef_search. The last resort for
    too few patients is an exact scan.
    """
    batches, pending = [], np.arange(len(queries))
    for width, max_distance in zip(_EF_SEARCH_VALUES, _MAX_ACCEPTED_DISTANCES, strict=True):
        connection.execute(f"SET LOCAL hnsw.ef_search = {width:d}")
        candidates = _SELECT_VOLUMES_BY_INDEX.format(
            dimensions=queries.shape[1],
            vectors=get_partition_name("atlas_vectors", model_id),
            model_id=model_id,
            width=width,
            volume_limit=k2 * width // 100,
        )
        rows = _fetch_nearest_slices(connection, model_id, queries[pending], k1, candidates)
        query_indices = np.unique(rows[["query", "patient"]])["query"]
        has_k2_patients = np.bincount(query_indices, minlength=len(pending)) >= k2
        has_near_slice = np.isin(np.arange(len(pending)), rows["query"][rows["distance"] <= max_distance])
        is_complete = has_k2_patients & has_near_slice
        batches.append(_remap_query_indices(rows[is_complete[rows["query"]]], pending))
        pending = pending[~is_complete]
        if not len(pending):
            break
    else:
        rows = _fetch_nearest_slices(
            connection, model_id, queries[pending], k1, _SELECT_ALL_VOLUMES.format(model_id=model_id)
        )
        batches.append(_remap_query_indices(rows, pending))
    return _split_columns(np.concatenate(batches))


def read_atlas_vectors(connection: Connection, model_id: int, dimensions: int) -> Columns:
    """Every voting slice, by volume: vectors, volume_id, slice_index, patient and position."""
    rows = connection.execute(
        f"""SELECT volume.id, hashtextextended(volume.patient, 0), packed.vectors, labels.positions
            FROM voters JOIN volumes volume ON volume.id = voters.volume_id
            CROSS JOIN LATERAL (
                SELECT string_agg(int4send(slice_index) || vector_send(embedding), '') AS vectors
                FROM {get_partition_name("atlas_vectors", model_id)} WHERE volume_id = volume.id) AS packed
            CROSS JOIN LATERAL (
                SELECT string_agg(float8send(coalesce(position, 'NaN')), '' ORDER BY slice_index) AS positions
                FROM slices WHERE volume_id = volume.id) AS labels
            WHERE voters.model_id = %s AND voters.vector_count > 0 ORDER BY volume.id""",
        [model_id],
        binary=True,
    ).fetchall()
    # Packed on the server, because a Python object for each slice would cost more than the search.
    record_dtype = np.dtype([("slice_index", ">i4"), ("header", ">i4"), ("vector", ">f4", (dimensions,))])
    volume_records: list[_Records] = [np.frombuffer(row[2], record_dtype) for row in rows]
    slice_counts = [len(records) for records in volume_records]
    return {
        "vectors": np.concatenate([records["vector"] for records in volume_records], dtype=np.float32),
        "volume_id": np.repeat([row[0] for row in rows], slice_counts),
        "slice_index": np.concatenate([records["slice_index"] for records in volume_records], dtype=np.int64),
        "patient": np.repeat([row[1] for row in rows], slice_counts),
        "position": np.concatenate(
            [
                np.frombuffer(row[3], ">f8")[records["slice_index"]]
                for row, records in zip(rows, volume_records, strict=True)
            ],
            dtype=np.float64,
        ),
    }


def list_organs(connection: Connection) -> list[str]:
    """The organs that have labels, or that a model's network was trained on."""
    query = """WITH RECURSIVE labelled (organ) AS (  -- one index lookup for each organ
                   SELECT min(organ) FROM organ_labels
                   UNION ALL
                   SELECT (SELECT min(organ) FROM organ_labels WHERE organ > labelled.organ)
                   FROM labelled WHERE organ IS NOT NULL)
               SELECT organ FROM labelled WHERE organ IS NOT NULL
               UNION SELECT jsonb_object_keys(calibration -> 'organs_mm') FROM models WHERE ready"""
    return sorted(row[0] for row in connection.execute(query))


def compute_label_digest(connection: Connection) -> int | None:
    """A number that changes with any organ label. None if there are no labels."""
    query = """SELECT bit_xor(hash_record_extended((volume_id, organ, low_z_mm, high_z_mm), 0))
               FROM organ_labels"""
    digest: int | None = connection.execute(query).fetchall()[0][0]
    return digest


def compute_voter_digest(connection: Connection, model_id: int) -> int | None:
    """A number that changes with any atlas volume's vectors, positions or patient."""
    query = """SELECT bit_xor(hash_record_extended(
                   (id, patient, voters.xmin::text, first_slice, spans.xmin::text), 0))
               FROM voters
               CROSS JOIN LATERAL (SELECT id, patient FROM volumes WHERE id = volume_id LIMIT 1) AS volume
               CROSS JOIN LATERAL (SELECT first_slice, xmin FROM spans WHERE volume_id = id LIMIT 1) AS spans
               WHERE model_id = %s"""
    digest: int | None = connection.execute(query, [model_id]).fetchall()[0][0]
    return digest


def read_voting_labels(connection: Connection, model_id: int) -> list[tuple[int, str, list[list[Any]]]]:
    """The id, patient and labels (organ, low z, high z) of each volume with vectors for the model."""
    query = f"""SELECT volume_id, (SELECT patient FROM volumes WHERE id = volume_id),
                       json_agg(json_build_array(organ, low_z_mm, high_z_mm))
                FROM organ_labels GROUP BY volume_id
                HAVING (SELECT true FROM {get_partition_name("atlas_vectors", model_id)}
                        WHERE volume_id = organ_labels.volume_id LIMIT 1)"""
    return connection.execute(query).fetchall()


def read_voting_slices(
    connection: Connection, model_id: int, dimensions: int, volume_ids: Sequence[int], max_slices: int
) -> dict[int, Columns]:
    """By volume, the z_mm, position and vectors of every nth slice, so that at most `max_slices` remain."""
    rows = connection.execute(
        f"""SELECT id, packed.slices FROM volumes CROSS JOIN LATERAL (
                SELECT string_agg(float8send(z_mm) || float8send(position) || vector_send(embedding), ''
                                  ORDER BY slice_index) AS slices
                FROM {get_partition_name("atlas_vectors", model_id)}
                JOIN slices USING (volume_id, slice_index)
                WHERE volume_id = id AND mod(slice_index, 1 + slice_count / %s) = 0) AS packed
            WHERE id = ANY(%s) AND packed.slices IS NOT NULL ORDER BY id""",
        [max_slices, list(volume_ids)],
        binary=True,
    ).fetchall()
    record_dtype = np.dtype(
        [("z_mm", ">f8"), ("position", ">f8"), ("header", ">i4"), ("vectors", ">f4", (dimensions,))]
    )
    records_by_volume: dict[int, _Records] = {row[0]: np.frombuffer(row[1], record_dtype) for row in rows}
    return {
        volume_id: {name: records[name] for name in ("z_mm", "position", "vectors")}
        for volume_id, records in records_by_volume.items()
    }


def _fetch_nearest_slices(
    connection: Connection, model_id: int, queries: NDArray[np.float32], k1: int, candidates: str
) -> _Records:
    statement = _SELECT_NEAREST_PER_VOLUME.format(
        candidates=candidates, vectors=get_partition_name("atlas_vectors", model_id), k1=k1
    )
    rows = connection.execute(
        statement, {"queries": [Vector(query) for query in queries]}, binary=True
    ).fetchall()
    return np.array(rows, _RESULT_DTYPE)


def _remap_query_indices(rows: _Records, query_indices: NDArray[np.intp]) -> _Records:
    rows["query"] = query_indices[rows["query"]]
    return rows


def _split_columns(rows: _Records) -> Columns:
    return {name: rows[name] for name in _RESULT_DTYPE.names or ()}
