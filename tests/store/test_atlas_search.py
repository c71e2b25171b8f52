"""Every search strategy returns the result of a brute-force scan of all slices."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from psycopg.conninfo import make_conninfo

import ctloc_db
from ctloc_db.catalog import database_atlas
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.features.projection import Projection
from ctloc_db.inference.model import Model, Settings
from ctloc_db.prediction.neighbours import normalise_vectors
from ctloc_db.prediction.position_estimate import Calibration
from ctloc_db.store import atlas_search, models, partitions, vectors, volumes
from ctloc_db.workflows.startup import create_context
from tests.support.phantom import make_phantom, write_series

DIMENSIONS = 8


def make_slice_vectors(rng, position):
    """Clustered like real slices: a curve, an offset for the patient, and noise."""
    curve = np.cos(position[:, None] * np.arange(1, DIMENSIONS + 1) * 2)
    return normalise_vectors(
        (curve + rng.normal(0, 0.15, DIMENSIONS) + rng.normal(0, 0.03, curve.shape)).astype(np.float32)
    )


@pytest.fixture(scope="module")
def atlas(postgres, empty_template):
    """40 volumes of 25 patients. One volume has enough slices to fill the first index scan's result."""
    rng, rows = np.random.default_rng(0), []
    with postgres.create_database(source_url=empty_template) as url:
        context = create_context(url)
        database = context.database
        projection = Projection(np.zeros(DIMENSIONS, np.float32), np.eye(DIMENSIONS, dtype=np.float32))
        model = Model("test", PolarDescriptor(), Settings(), projection, Calibration(1, 1, 1, 1))
        with database.transaction() as connection:
            model_id = models.insert_model(connection, model.to_row(), "site", {})
            partitions.create_partitions(connection, model_id)
            for volume_index, slice_count in enumerate([1200, 1, *rng.integers(2, 90, 38).tolist()]):
                position = rng.uniform(0, 0.7) + np.linspace(0, 0.3 if volume_index else 0.01, slice_count)
                patient, embeddings = f"patient {volume_index % 25}", make_slice_vectors(rng, position)
                new_volume = volumes.NewVolume(
                    fingerprint=str(volume_index),
                    role="atlas",
                    origin="site",
                    patient=patient,
                    slice_count=slice_count,
                )
                slices = volumes.Slices(
                    np.arange(slice_count, dtype=float), *[position] * 3, *[[None] * slice_count] * 2
                )
                volume_id = volumes.insert_volume(connection, new_volume, slices)
                vectors.write_vectors(
                    connection, "atlas_vectors", model_id, volume_id, np.arange(slice_count), embeddings
                )
                rows += [
                    (volume_id, index, patient, position[index], embeddings[index])
                    for index in range(slice_count)
                ]
            partitions.create_indexes(connection, model_id, DIMENSIONS)
            connection.execute("ANALYZE")
            stored_model = context.database_atlas.get_model_by_id(connection, model_id)
        # An HNSW index is random and approximate. With index scans off, volume selection must be exact.
        context_without_index = create_context(make_conninfo(url, options="-c enable_indexscan=off"))
        yield context, context_without_index, stored_model, rows
        database.close()
        context_without_index.database.close()


def search_brute_force(rows, query, k1, k2):
    distances = 1 - np.array([row[4] for row in rows], np.float64) @ query
    neighbours, count_by_patient = [], Counter()
    for index in np.argsort(distances):
        if count_by_patient[rows[index][2]] < k1 and len(neighbours) < k2:
            count_by_patient[rows[index][2]] += 1
            neighbours.append((distances[index], rows[index][0], rows[index][3]))
    return np.array(neighbours).T


STRATEGIES = {  # strategy -> (limits that select it for this atlas, function that it must call)
    "exact": ({"_VECTORS_PER_QUERY": 0, "_MAX_EXACT_SLICES": 10_000}, "search_stage_one_exact"),
    "index": ({"_VECTORS_PER_QUERY": 0, "_MAX_EXACT_SLICES": 100}, "search_stage_one_indexed"),
    "memory": ({"_VECTORS_PER_QUERY": 10_000}, "read_atlas_vectors"),
}


def search_with_strategy(strategy, context, model, queries, k1, k2):
    limits, function = STRATEGIES[strategy]
    context.atlas.clear_model_cache()
    with (
        patch.multiple(database_atlas, **limits),
        patch.object(atlas_search, function, wraps=getattr(atlas_search, function)) as spy,
    ):
        neighbours = context.atlas.search(replace(model, settings=Settings(k1=k1, k2=k2)), queries)
    spy.assert_called_once()
    return neighbours


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=20, suppress_health_check=[HealthCheck.too_slow])
@given(seed=st.integers(0, 10_000), k1=st.integers(1, 3), k2=st.sampled_from([1, 3, 7, 30]))
def test_both_stages_equal_brute_force(atlas, strategy, seed, k1, k2):
    _, context, model, rows = atlas
    rng, empty_index = np.random.default_rng(seed), seed % 4
    queries = np.vstack([make_slice_vectors(rng, rng.random(3)), rows[seed % 1200][4]])
    neighbours = search_with_strategy(
        strategy, context, model, np.insert(queries, empty_index, np.nan, axis=0), k1, k2
    )
    assert not np.isfinite(neighbours.distance[empty_index]).any()
    for query_index, query in zip(np.delete(range(5), empty_index), queries, strict=True):
        distance, volume_id, position = search_brute_force(rows, query, k1, k2)
        is_finite = np.isfinite(neighbours.distance[query_index])
        np.testing.assert_allclose(neighbours.distance[query_index, is_finite], distance, atol=1e-5)
        assert Counter(neighbours.volume_id[query_index, is_finite]) == Counter(volume_id)
        assert neighbours.position[query_index, is_finite].mean() == pytest.approx(position.mean(), abs=0.002)


def test_few_queries_get_same_neighbours_as_many(atlas):
    context, _, model, _ = atlas
    queries = np.insert(
        make_slice_vectors(np.random.default_rng(2), np.linspace(0, 1, 11)), 4, np.nan, axis=0
    )
    together = search_with_strategy("memory", context, model, queries, 1, 7)
    for start in range(0, len(queries), 3):
        actual = search_with_strategy("memory", context, model, queries[start : start + 3], 1, 7)
        expected = together[start : start + 3]
        np.testing.assert_allclose(actual.distance, expected.distance, atol=1e-5)
        assert np.array_equal(actual.slice_index, expected.slice_index)


def test_fetched_atlas_is_reused_until_any_client_changes_it(phantoms, tmp_path):
    scan = write_series(tmp_path, make_phantom()[:, ::-1])

    def find_nearest():
        with patch.object(atlas_search, "read_atlas_vectors", wraps=atlas_search.read_atlas_vectors) as spy:
            first, second = (phantoms.locate(scan, each_slice=True, neighbours=True) for _ in range(2))
        assert first == second and spy.call_count <= 1
        return first[0].slices[0].neighbours[0]

    initial = find_nearest()
    with ctloc_db.connect(phantoms.db.url()) as other_client:
        positions = []
        for landmark in ("l3", "t4"):
            (added,) = other_client.add(scan, landmarks={landmark: 0})
            assert find_nearest().volume == added.volume
            positions.append(find_nearest().position)
        assert positions[1] > positions[0] + 0.1
        other_client.forget(added.volume)
    assert find_nearest().volume == initial.volume


def test_indexed_search_has_high_recall(atlas):
    context, _, model, rows = atlas
    rng = np.random.default_rng(1)
    queries = np.vstack([make_slice_vectors(rng, rng.random(1)) for _ in range(200)])
    neighbours = search_with_strategy("index", context, model, queries, 1, 3)
    expected = [search_brute_force(rows, query, 1, 3)[0] for query in queries]
    assert np.isclose(neighbours.distance, expected, atol=1e-5).mean() > 0.93


def test_exact_search_returns_all_volumes_and_only_indexed_search_uses_index(atlas):
    context, _, model, rows = atlas
    database, model_id = context.database, model.id
    scan_count_query = "SELECT pg_stat_get_xact_numscans(%s::regclass)"
    with database.snapshot() as connection:

        def count_index_scans():
            return connection.execute(scan_count_query, [f"atlas_vectors_{model_id}_hnsw"]).fetchone()[0]

        initial_count = count_index_scans()
        assert (
            len(atlas_search.search_stage_one_exact(connection, model_id, rows[-1][4][None], 1)["volume_id"])
            == 40
        )
        assert count_index_scans() == initial_count
        atlas_search.search_stage_one_indexed(connection, model_id, rows[-1][4][None], 1, 3)
        assert count_index_scans() > initial_count
