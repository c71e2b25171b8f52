"""Organ tables in a watched directory."""

import pytest

from tests.support.ingestion import LANDMARKS, query_rows, write_landmark_table, write_phantom_series
from tests.worker.test_sources import poll_and_run_jobs


def get_labels(client):
    return query_rows(client, "SELECT organ, low_z_mm, high_z_mm FROM organ_labels")


@pytest.mark.parametrize(
    ("table_name", "scan_cell"),
    [
        ("organs.csv", "study/ct"),
        ("organs.csv", "study"),
        ("study/ct/organs.csv", ""),
        ("study.organs.csv", ""),
    ],
)
def test_organ_table_is_read_on_arrival_and_after_change(table_name, scan_cell, phantoms, tmp_path):
    write_landmark_table(write_phantom_series(tmp_path / "study/ct", 1) / "landmarks.csv")
    header, prefix = ("scan,", f"{scan_cell},") if scan_cell else ("", "")
    for high_z_mm in (40, 45):
        (tmp_path / table_name).write_text(f"{header}organ,low_z_mm,high_z_mm\n{prefix}liver,,{high_z_mm}\n")
        poll_and_run_jobs(phantoms, tmp_path)
        assert get_labels(phantoms) == [("liver", None, high_z_mm)]
    assert {job.state for job in phantoms.jobs.list()} == {"done"} and poll_and_run_jobs(
        phantoms, tmp_path
    ) == 0


def test_late_organ_table_labels_atlas_scan_without_landmark_file(phantoms, tmp_path):
    phantoms.add(write_phantom_series(tmp_path / "ct", 1), landmarks=LANDMARKS)
    poll_and_run_jobs(phantoms, tmp_path)
    (tmp_path / "organs.csv").write_text("scan,organ,low_z_mm,high_z_mm\nct,liver,5,40\n")
    poll_and_run_jobs(phantoms, tmp_path)
    assert get_labels(phantoms) == [("liver", 5, 40)]


def test_unusable_organ_table_fails_job_but_scan_is_stored(phantoms, tmp_path):
    write_landmark_table(write_phantom_series(tmp_path / "annotated", 1) / "landmarks.csv")
    (tmp_path / "annotated/organs.csv").write_text("no table")
    (write_phantom_series(tmp_path / "unannotated", 2) / "organs.csv").write_text(
        "organ,low_z_mm,high_z_mm\nlivr,5,40\n"
    )
    poll_and_run_jobs(phantoms, tmp_path)
    assert [volume.role for volume in phantoms.volumes()[3:]] == ["atlas", "archive"]
    assert [job.reason for job in phantoms.jobs.list("failed")] == ["bad-annotation"] * 2
