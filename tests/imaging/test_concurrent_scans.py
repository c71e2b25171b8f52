"""Scans are processed concurrently, with the same results as sequential processing."""

import threading

import numpy as np
import pytest

from ctloc_db.imaging import concurrent_scans
from ctloc_db.inference import pipeline
from tests.support.ingestion import get_statuses, write_phantom_series
from tests.support.phantom import make_phantom


@pytest.fixture(autouse=True)
def _three_cores(monkeypatch):
    monkeypatch.setattr(concurrent_scans, "CORE_COUNT", 3)


@pytest.fixture
def scans(tmp_path):
    return [write_phantom_series(tmp_path / str(seed), seed, slices=30 - 4 * seed) for seed in range(5)]


@pytest.mark.parametrize("method", ["locate", "index"])
def test_features_are_extracted_concurrently(phantoms, scans, monkeypatch, method):
    barrier, extract_features = threading.Barrier(3, timeout=60), pipeline.extract_features
    monkeypatch.setattr(
        pipeline, "extract_features", lambda *args: (barrier.wait(), extract_features(*args))[1]
    )
    assert [result.ok for result in getattr(phantoms, method)(scans[:3])] == [True] * 3


def test_results_and_ids_follow_input_order(phantoms, scans, tmp_path):
    paths = [*scans[:2], tmp_path / "absent", *scans[2:], scans[0]]
    assert phantoms.locate(paths) == [phantoms.locate(path)[0] for path in paths]
    results = phantoms.index(paths)
    assert get_statuses(results) == [
        "indexed",
        "indexed",
        "skipped",
        "indexed",
        "indexed",
        "indexed",
        "unchanged",
    ]
    assert np.diff([result.volume for result in results if result.status == "indexed"]).min() > 0


def test_iter_index_stores_only_consumed_results(phantoms, scans):
    results = phantoms.iter_index(scans)
    assert next(results).ok
    results.close()
    assert len(phantoms.volumes("archive")) == 1


def test_locate_accepts_generator_that_reuses_buffer(phantoms):
    arrays, options = (
        [make_phantom(seed=seed)[:: (-1) ** seed] for seed in range(4)],
        {"spacing_mm": (5, 2.5, 2.5)},
    )
    buffer = np.empty_like(arrays[0])
    array_generator = (np.positive(array, out=buffer) for array in arrays)
    assert phantoms.locate(array_generator, **options) == phantoms.locate(arrays, **options)
