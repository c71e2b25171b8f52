"""Data stored by release 0.2.0 survives an upgrade. `make_0009.py` generates the fixture."""

import pytest

import ctloc_db
from tests.support.ingestion import read_directory
from tests.support.released import Released

# The queue's tables that only a running worker fills, and the archive partition of the replaced model.
EMPTY_TABLES = {"procrastinate_periodic_defers", "procrastinate_workers", "archive_vectors_1"}


@pytest.fixture
def released(database_url, tmp_path, monkeypatch):
    monkeypatch.delenv("CTLOC_PATIENT_KEY")
    return Released("0009", database_url, tmp_path)


def test_upgrade_preserves_rows_and_results(released, tmp_path):
    expected = released.answers["row_counts"]
    assert {table for table, row_count in expected.items() if not row_count} == EMPTY_TABLES
    del expected["settings"]  # a migration may add one
    with released.connect() as client:
        assert released.count_rows(expected) == expected
        released.assert_answers_are_kept(client)
        assert client.model.fit(k2=4).version == 2
        assert client.forget(patient="fay").received_folders == 2
    assert read_directory(tmp_path / "elsewhere") == {}


def test_import_reads_released_atlas_file(released, empty_client, tmp_path):
    assert [model.name for model in empty_client.model.import_(tmp_path / "atlas.npz")] == ["paper"]
    assert len(empty_client.volumes()) == 7 and empty_client.locate(tmp_path / "waiting")[0].ok


def test_restore_loads_released_backup_into_another_home(released, postgres, tmp_path):
    expected = [(row["volume"], row["series_uid"], row["lowest_mm"]) for row in released.answers["volumes"]]
    with (
        postgres.create_database() as url,
        ctloc_db.connect(url, home=tmp_path / "home", starter=False) as client,
    ):
        client.db.restore(tmp_path / "site.dump")
        assert [
            (volume.volume, volume.series_uid, volume.lowest_mm) for volume in client.volumes()
        ] == expected
        assert client.index(tmp_path / "waiting")[0].ok
        assert client.forget(patient="gus").received_folders == 1
    assert read_directory(tmp_path / "home/inbox") == {}
