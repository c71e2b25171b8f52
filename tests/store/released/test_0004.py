"""Data stored by release 0.1.0 survives an upgrade. `make_0004.py` generates the fixture."""

import subprocess

import pytest

from ctloc_db import CtlocError
from ctloc_db.store.embedded import EmbeddedServer
from tests.support.ingestion import (
    fetch_files,
    find_patient_volumes,
    get_statuses,
    read_directory,
    read_file_set,
)
from tests.support.released import Released

PRESERVED_TABLES = (
    "volumes",
    "slices",
    "annotations",
    "spans",
    "grids",
    "features",
    "models",
    "model_patients",
    "atlas_vectors",
    "archive_vectors",
    "voters",
    "runs",
    "predictions",
    "run_votes",
    "job_inputs",
    "job_reports",
)


@pytest.fixture
def released(database_url, tmp_path, monkeypatch):
    monkeypatch.delenv("CTLOC_PATIENT_KEY")
    return Released("0004", database_url, tmp_path)


@pytest.fixture
def upgraded(released):
    with released.connect() as client:
        yield client


def test_upgrade_preserves_rows_and_results(released):
    expected = released.count_rows(PRESERVED_TABLES)
    assert all(expected.values())
    with released.connect() as client:
        assert released.count_rows(PRESERVED_TABLES) == expected
        released.assert_answers_are_kept(client)
        assert client.model.fit(k2=4).version == 3


def test_import_reads_released_atlas_file(released, empty_client, tmp_path):
    assert [model.name for model in empty_client.model.import_(tmp_path / "atlas.npz")] == ["paper"]
    assert len(empty_client.volumes()) == 4 and empty_client.locate(tmp_path / "waiting")[0].ok


def test_upgrade_separates_merged_patients(upgraded, tmp_path):
    assert [find_patient_volumes(upgraded, name) for name in ("ann", "bob", "cem", "p03", "p04")] == [
        [1],
        [2],
        [3],
        [3],
        [4],
    ]
    with pytest.raises(CtlocError, match="2 patients have this id"):
        upgraded.forget(patient="p01")
    assert (find_patient_volumes(upgraded, "pseudonym"), find_patient_volumes(upgraded, "dee")) == ([], [5])
    upgraded.index(tmp_path / "pseudonymised")
    assert [
        fetch_files(upgraded, volume_id) for volume_id in find_patient_volumes(upgraded, "pseudonym")
    ] == [read_file_set(tmp_path / "pseudonymised")]
    assert upgraded.forget(patient="ann").volumes == [1]


def test_reindexing_adds_missing_hashes_and_copies(upgraded, tmp_path):
    assert "cannot be checked" in upgraded.forget(patient="cem").notes[-1]
    assert get_statuses(upgraded.index(tmp_path / "first", tmp_path / "placeholder")) == [
        "unchanged",
        "updated",
    ]
    with pytest.raises(CtlocError, match="under another issuer, and stay: 6"):
        upgraded.forget(patient="eva")
    (tmp_path / "second/0000.dcm").unlink()
    assert fetch_files(upgraded, 6) == read_file_set(tmp_path / "first")


def test_forget_empties_inboxes_but_not_inbox_backup(upgraded, tmp_path):
    expected_backup = read_directory(tmp_path / "backup")
    for patient, inbox, series_count in (
        ("gus", "home/inbox", 1),
        ("fay", "elsewhere", 2),
        ("hal", "quiet", 1),
    ):
        assert upgraded.forget(patient=patient).received_folders == series_count
        assert not list((tmp_path / inbox).rglob("*.dcm"))
    assert read_directory(tmp_path / "backup") == expected_backup


def test_reindexing_adds_series_metadata(upgraded):
    match = next(
        candidate
        for candidate in upgraded.find(touches=(0, 1))
        if candidate.volume == upgraded.volumes("archive")[0].volume
    )
    assert match.first_instance_number is None
    assert [(result.status, result.volume) for result in upgraded.index(match.location)] == [
        ("unchanged", match.volume)
    ]
    (reindexed,) = upgraded.find(touches=(0, 1), after=match.volume - 1, limit=1)
    assert (reindexed.first_instance_number, reindexed.derived) == (1, False)


def test_restore_upgrades_released_dump(released, empty_client, tmp_path):
    options = ["--format=custom", "--schema=ctloc", "--extension=vector", f"--file={tmp_path / 'dump'}"]
    subprocess.run([EmbeddedServer(tmp_path).get_program_path("pg_dump"), *options, released.url], check=True)
    empty_client.db.restore(tmp_path / "dump")
    assert [actual.volume for actual in empty_client.volumes()] == [
        expected["volume"] for expected in released.answers["volumes"]
    ]
