"""Indexing a DIMSE server, and forwarding its slices to another server."""

import io
import json
import os
import subprocess
import sys

import pydicom
import pytest

from ctloc_db.errors import UnavailableError, UsageError
from ctloc_db.imaging.sources.dimse.retrieval import Retrieval
from tests.support.dcmqrscp import run_dcmqrscp
from tests.support.ingestion import (
    fetch_files,
    get_statuses,
    is_queue_idle,
    list_archive,
    query_rows,
    run_worker_thread,
    wait_until,
)
from tests.support.orthanc import encode_dataset, find_free_port
from tests.support.phantom import make_datasets, make_phantom, set_tags

PATIENT_NAME = "Secret^Name"


def make_series(seed, day="20240105", **tags):
    return make_datasets(make_phantom(12, 64, seed), StudyDate=day, PatientName=PATIENT_NAME, **tags)


@pytest.fixture
def pacs(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(port := find_free_port()))
    with run_dcmqrscp(tmp_path_factory.mktemp("pacs"), "--disable-get", move_port=port) as server:
        yield server


@pytest.fixture
def retrieved_counts(monkeypatch):
    """The number of instances that each retrieval received."""
    counts, run = [], Retrieval.run

    def run_and_count(self, expected_uids):
        run(self, expected_uids)
        counts.append(len(self.files))

    monkeypatch.setattr(Retrieval, "run", run_and_count)
    return counts


def test_index_find_and_fetch_forward_slices(phantoms, pacs, ctloc, retrieved_counts, tmp_path, monkeypatch):
    originals = {
        dataset.SOPInstanceUID: dataset
        for dataset in make_series(1) + make_series(2) + make_series(3, "20231231")
    }
    pacs.upload(list(originals.values()))
    assert ctloc("index", pacs.dicom, "--since", "2024-01-01").status == 0
    assert "no CT series in this period" in ctloc("index", pacs.dicom, "--since", "2025-01-01").stdout
    volume_ids = [volume.volume for volume in list_archive(phantoms)]
    lines = ctloc("find", "--covers", "0.61:0.62", "--json").stdout.splitlines()
    stdin_text = "\n".join(line for line in lines if json.loads(line)["volume"] in volume_ids)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin_text.encode())))
    retrieved_counts.clear()
    with run_dcmqrscp(tmp_path / "node") as destination:
        status, stdout, _ = ctloc(
            "fetch", "-", "--range", "0.61:0.62", "--margin", 0, "--out", destination.dicom
        )
        received = destination.read_datasets()
    assert (
        status == 0
        and stdout.count(f"slices to {destination.dicom}") == len(volume_ids) == len(retrieved_counts) == 2
    )
    assert 0 < len(received) == sum(retrieved_counts) <= 12 and all(
        dataset == originals[dataset.SOPInstanceUID] for dataset in received
    )
    status, stdout, _ = ctloc("fetch", volume_ids[0], "--range", "0:1", "--out", destination.dicom, "--json")
    assert (
        status == 1
        and json.loads(stdout).items() >= {"reason": "unavailable", "volume": volume_ids[0]}.items()
    )


def test_second_run_retrieves_only_new_or_changed_series(phantoms, pacs, retrieved_counts):
    unchanged, grown, renamed, forgotten = make_series(1), make_series(2), make_series(3), make_series(4)
    coronal = make_series(5, ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    pacs.upload(unchanged + grown[:8] + renamed + forgotten + coronal)
    first_results = phantoms.index(pacs.dicom)
    assert get_statuses(first_results) == ["indexed"] * 4 + ["skipped"]
    pacs.upload(grown[8:])
    for dataset in set_tags(renamed, PatientID="another"):
        pacs.get_file_path(dataset).write_bytes(encode_dataset(dataset))
    phantoms.forget(first_results[3])
    retrieved_counts.clear()
    second_results = phantoms.index(pacs.dicom)
    assert get_statuses(second_results) == ["unchanged", "updated", "updated", "indexed", "skipped"]
    assert retrieved_counts == [1, 1, 12, 1, 12, 1, 12, 1]
    assert (second_results[0].volume, second_results[0].location, second_results[4]) == (
        first_results[0].volume,
        first_results[0].location,
        first_results[4],
    )


def test_fetch_refuses_image_changed_on_server(phantoms, pacs):
    pacs.upload(series := make_series(1))
    (indexed,) = phantoms.index(pacs.dicom)
    files = fetch_files(phantoms, indexed)
    assert {pydicom.dcmread(io.BytesIO(data)).PixelData for data in files} == {
        dataset.PixelData for dataset in series
    }
    assert len(fetch_files(phantoms, indexed, format="nifti")) == 1
    for dataset, replacement in zip(series, make_series(2), strict=True):
        dataset.PixelData = replacement.PixelData
        pacs.get_file_path(dataset).write_bytes(encode_dataset(dataset))
    assert fetch_files(phantoms, indexed, (0.6, 0.605), margin_mm=0) == "changed"


def test_series_failure_is_isolated_and_server_failure_aborts_run(phantoms, pacs, monkeypatch):
    pacs.upload(make_series(1)[:2] + make_series(2)[:2] + make_series(3)[:2] + make_series(4)[:2])
    faults, run = iter([True] + [False] * 6 + [True] * 3), Retrieval.run

    def run_or_fail(self, expected_uids):
        if next(faults):
            raise UnavailableError("The server aborted the association")
        run(self, expected_uids)

    monkeypatch.setattr(Retrieval, "run", run_or_fail)
    assert [result.reason == "unavailable" for result in phantoms.index(pacs.dicom)] == [True] + [False] * 3
    assert [result.reason for result in phantoms.index(pacs.dicom)] == ["unavailable"] * 3


def test_workers_index_date_range(phantoms, pacs, retrieved_counts):
    pacs.upload(make_series(1) + make_series(2, "20240106"))
    with run_worker_thread(phantoms):
        for _ in range(2):
            phantoms.index(pacs.dicom, until="2024-01-05", queue=True)
            wait_until(lambda: is_queue_idle(phantoms))
    assert [volume.source for volume in list_archive(phantoms)] == [pacs.dicom] and retrieved_counts == [
        1,
        12,
        1,
    ]


def test_killed_run_leaves_no_files_and_next_run_completes(phantoms, pacs, tmp_path):
    pacs.upload(make_series(1) + make_series(2))
    script = f"""
import os, ctloc_db
from ctloc_db.imaging.sources.dimse.retrieval import Retrieval
handle_store, countdown = Retrieval._handle_store, iter(range(20, -1, -1))
def store_or_kill(*arguments):
    return handle_store(*arguments) if next(countdown) else os.kill(os.getpid(), 9)
Retrieval._handle_store = store_or_kill
ctloc_db.connect().index({pacs.dicom!r})
"""
    directory_variables = dict.fromkeys(("TMPDIR", "CTLOC_HOME"), str(tmp_path))
    process = subprocess.run([sys.executable, "-c", script], env=os.environ | directory_variables)
    assert process.returncode == -9 and not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [result.ok for result in phantoms.index(pacs.dicom)] == [True, True]
    assert len(list_archive(phantoms)) == 2 and PATIENT_NAME not in str(
        query_rows(phantoms, "TABLE followed")
    )


def test_invalid_dates_and_destinations_are_rejected(phantoms, tmp_path):
    url = "dicom://ARCHIVE@127.0.0.1:1"
    for source, dates in [
        (tmp_path, {"since": "2024-01-01"}),
        (f"{url}/studies/1.2", {"since": "2024-01-01"}),
        (url, {"until": "yesterday"}),
        (url, {"since": "2024-01-02", "until": "2024-01-01"}),
    ]:
        with pytest.raises(UsageError):
            phantoms.index(source, **dates)
    for out, output_format in [(url, "nifti"), (f"{url}/studies/1.2", None), ("dicom://127.0.0.1", None)]:
        with pytest.raises(UsageError):
            phantoms.fetch(1, range=(0, 1), out=out, format=output_format)
