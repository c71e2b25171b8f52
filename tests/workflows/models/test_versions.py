import threading

import numpy as np
import pytest

import ctloc_db
from ctloc_db import CtlocError
from ctloc_db.results import Applied
from ctloc_db.store import migrate
from ctloc_db.workflows.models import versions
from ctloc_db.workflows.startup import create_context
from tests.support.ingestion import (
    LANDMARKS,
    fill_with_phantoms,
    get_statuses,
    list_archive,
    locate_heights,
    query_rows,
    write_phantom_series,
)

POSITIONS_QUERY = (
    "SELECT position FROM slices JOIN volumes ON id = volume_id WHERE role = 'archive' ORDER BY z_mm"
)
MODEL_IDS_QUERY = "SELECT model_id FROM volumes WHERE role = 'archive' ORDER BY id"


def test_refit_updates_positions_without_files_and_is_reversible(phantoms, ctloc, tmp_path):
    phantoms.index(write_phantom_series(tmp_path / "scan", slices=17, size=60))
    original_positions = query_rows(phantoms, POSITIONS_QUERY)
    (tmp_path / "scan").rename(tmp_path / "moved")
    assert "placed with paper@2: 1" in ctloc("model", "fit", "--set", "k2=1", "--set", "components=2").stderr
    assert query_rows(phantoms, POSITIONS_QUERY) != original_positions
    assert np.ravel(query_rows(phantoms, POSITIONS_QUERY)) * 1700 == pytest.approx(
        locate_heights(phantoms, tmp_path / "moved"), abs=0.1
    )
    assert ctloc("model", "use", "paper@1").status == 0
    assert query_rows(phantoms, POSITIONS_QUERY) == original_positions


def test_apply_resumes_after_interruption(phantoms, tmp_path, monkeypatch):
    phantoms.index(*(write_phantom_series(tmp_path / str(seed), seed) for seed in range(3)))
    phantoms.model.fit(k2=2, apply=False)

    def raise_interrupt(task, done, total):
        if (done, total) == (1, 3):
            raise KeyboardInterrupt

    with ctloc_db.connect(progress=raise_interrupt) as other_client, pytest.raises(KeyboardInterrupt):
        other_client.model.apply()
    assert query_rows(phantoms, MODEL_IDS_QUERY) == [(2,), (1,), (1,)]
    assert phantoms.model.apply() == Applied("paper@2", 2, 0)
    assert phantoms.model.apply(everything=True).placed == 3


def test_drop_refuses_models_in_use_and_leaves_no_orphans(phantoms, ctloc, tmp_path):
    phantoms.index(write_phantom_series(tmp_path))
    phantoms.model.fit("coarse", bone_sectors=6, components=8)
    for name in ("paper", "missing"):
        assert ctloc("model", "drop", name).status
    assert "keep their old positions" in ctloc("model", "use", "coarse").stderr
    phantoms.model.fit("paper", k2=2)
    with pytest.raises(CtlocError, match="positions of 1 archive"):
        phantoms.model.drop("paper@1")
    with pytest.raises(CtlocError, match="current version of 'paper'"):
        phantoms.model.drop("paper")
    assert get_statuses(phantoms.index(tmp_path)) == ["updated"]
    phantoms.model.drop("paper@1")
    phantoms.model.use("paper")
    assert ctloc("model", "drop", "coarse").stdout == "Dropped coarse@1.\n"
    assert query_rows(phantoms, "SELECT count(*) FROM descriptors") == [(1,)]
    assert query_rows(phantoms, "SELECT count(*) FROM pg_class WHERE relname ~ '_vectors_[12]$'") == [(0,)]
    assert list_archive(phantoms)[0].lowest_mm


def test_volume_added_during_refit_gets_vectors_for_both_models(phantoms, tmp_path, monkeypatch):
    backfill_vectors, seeds = versions._backfill_vectors, iter(range(10))

    def backfill_and_add_volume(*args):
        backfill_vectors(*args)
        seed = next(seeds)
        thread = threading.Thread(
            target=lambda: phantoms.add(write_phantom_series(tmp_path / str(seed), seed), landmarks=LANDMARKS)
        )
        thread.start()
        thread.join()

    monkeypatch.setattr(versions, "_backfill_vectors", backfill_and_add_volume)
    phantoms.model.fit(k2=2)
    assert query_rows(phantoms, "SELECT count(DISTINCT volume_id) FROM atlas_vectors GROUP BY model_id") == [
        (5,),
        (5,),
    ]


@pytest.mark.slow
def test_adding_missing_region_lowers_error_without_refit(empty_client, shared):
    """Locates an abdomen with an atlas of heads, before and after adding other patients' abdomens."""
    from ctloc_db.anatomy.labels import label_slices
    from ctloc_db.workflows.ingest.annotated_scans import read_annotated_scans

    table, volume_directory = shared / "corpus/landmarks.csv", shared / "corpus/volumes"
    (scan,) = read_annotated_scans(volume_directory / "hcc-006.nii.gz", landmarks=table)
    true_mm = label_slices(scan.volume.z_mm, scan.annotations) * 1700

    def add_and_measure_error(*names):
        for name in names:
            assert empty_client.add(volume_directory / f"{name}.nii.gz", landmarks=table)[0].ok
        if not empty_client.model.list():
            empty_client.model.fit()
        return np.nanmean(np.abs(locate_heights(empty_client, volume_directory / "hcc-006.nii.gz") - true_mm))

    error_before = add_and_measure_error("openkbp-24", "openkbp-30", "openkbp-62")
    error_after = add_and_measure_error("hcc-007", "hcc-009", "hcc-011")
    assert len(empty_client.model.list()) == 1
    assert error_after < error_before / 3


def test_dropped_version_number_is_not_reused(phantoms):
    phantoms.model.fit("other", k2=2, components=8)
    phantoms.model.drop("other")
    assert phantoms.model.fit("other", k2=1, components=8).version == 2


def test_version_number_in_schema_0004_runs_is_not_reused(database_url, tmp_path):
    database = create_context(database_url).database
    migrate.upgrade_schema(database, "0004")
    with database.transaction() as connection:
        connection.execute(
            """INSERT INTO runs (method, model, model_version, settings, contexts, swept)
               VALUES ('test', 'paper', 7, '{}', '{}', '{}'), ('test', 'unsaved', NULL, '{}', '{}', '{}')"""
        )
    database.close()
    with ctloc_db.connect(database_url, starter=False) as client:
        fill_with_phantoms(client, tmp_path)
        assert [info.version for info in client.model.list()] == [8]


def test_no_default_option_keeps_default_model(phantoms, ctloc):
    phantoms.model.fit(k2=2)
    assert ctloc("model", "use", "paper@1", "--no-default").status == 0
    assert [(info.current, info.default) for info in phantoms.model.list()] == [(True, False), (False, True)]


@pytest.mark.parametrize("use_worker", [False, True])
def test_new_descriptor_rereads_archive(phantoms, ctloc, tmp_path, use_worker):
    readable, unreadable = phantoms.index(
        write_phantom_series(tmp_path / "readable", 1), write_phantom_series(tmp_path / "unreadable", 2)
    )
    original_location = phantoms.stored_location(unreadable)
    (tmp_path / "unreadable").rename(tmp_path / "offline")
    phantoms.model.fit(bone_sectors=12)
    assert "Not yet examined for this: 2" in ctloc("find", "--like", tmp_path / "readable").stderr
    if use_worker:
        phantoms.worker(until_idle=True)
    else:
        assert "no copy of them can be read: 1" in "".join(ctloc("model", "apply")[1:])
    assert (
        phantoms.stored_location(readable).model_version == 2
        and phantoms.stored_location(unreadable) == original_location
    )
    assert {match.volume for match in phantoms.find(like=tmp_path / "readable")} == {1, 2, 3, readable.volume}
