"""A failed series, a failed server and a truncated response, in `index`, in jobs and in `fetch`."""

import json
import time

import pytest
from pydicom import uid

from ctloc_db.imaging.read import read_scans, read_scans_or_skip
from ctloc_db.imaging.sources.dimse import association, retrieval
from tests.support.ingestion import fetch_files, list_archive
from tests.support.orthanc import find_free_port, run_orthanc
from tests.support.phantom import generate_uid, make_datasets, make_phantom
from tests.support.quirky_pacs import QuirkyPacs
from tests.support.reading import get_outcomes

DAMAGED_INDICES = (10, 11, 12)


@pytest.fixture(scope="module")
def move_port():
    return find_free_port()


def start_orthanc(directory, move_port, **settings):
    modalities = {"ctloc": ["CTLOC", "127.0.0.1", move_port]}
    settings |= {"DicomServerEnabled": True, "DicomModalities": modalities, "MaximumStorageCacheSize": 0}
    return run_orthanc(directory, **settings)


def make_series(slice_count, seed=0, **tags):
    return make_datasets(make_phantom(slice_count, 32, seed), pixel_mm=5, **tags)


def make_series_with_raw_data(slice_count):
    uids = {"StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid(), "PatientID": "p"}
    raw_data = make_series(1, SOPClassUID=uid.RawDataStorage, Rows=None, PixelData=None, **uids)
    return raw_data + make_series(slice_count, **uids)


def get_series_url(base_url, series):
    return f"{base_url}/studies/{series[0].StudyInstanceUID}/series/{series[0].SeriesInstanceUID}"


def select_protocol(protocol, orthanc, move_port, monkeypatch):
    if protocol == "move":
        monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    return orthanc.dicomweb if protocol == "dicomweb" else orthanc.dicom


@pytest.fixture(scope="module")
def damaged_archive(tmp_path_factory, move_port):
    """30 studies, one on each day of January. Two have lost all their files, and the third has lost one."""
    studies = [
        make_series(3, index, StudyDate=f"202401{index + 1:02}", StudyTime="1200") for index in range(30)
    ]
    with start_orthanc(tmp_path_factory.mktemp("orthanc"), move_port) as orthanc:
        for series in studies:
            orthanc.upload(series)
        orthanc.delete_files([*studies[10], *studies[11], studies[12][1]])
        yield orthanc, studies


def assert_damaged_studies_are_reported(urls, studies):
    """DICOMweb cannot list a study whose files are lost, so its date identifies it instead."""
    assert len(urls) == len(DAMAGED_INDICES)
    for first_image in (studies[index][0] for index in DAMAGED_INDICES):
        identifiers = (first_image.StudyInstanceUID, f"StudyDate={first_image.StudyDate}")
        assert any(identifier in url for identifier in identifiers for url in urls)


@pytest.mark.parametrize("protocol", ["get", "move", "dicomweb"])
@pytest.mark.slow
def test_index_stores_27_of_30_studies(protocol, damaged_archive, phantoms, ctloc, move_port, monkeypatch):
    orthanc, studies = damaged_archive
    status, stdout, _ = ctloc("index", select_protocol(protocol, orthanc, move_port, monkeypatch), "--json")
    failures = [result for result in map(json.loads, stdout.splitlines()) if result["status"] != "indexed"]
    assert (status, len(list_archive(phantoms))) == (1, 27)
    assert_damaged_studies_are_reported([failure["files"][0] for failure in failures], studies)
    assert {failure["reason"] for failure in failures} == {"unreadable"}
    assert not any("port" in failure["message"] for failure in failures)


@pytest.mark.parametrize("protocol", ["move", "dicomweb"])
def test_jobs_and_fetch_isolate_damaged_study(
    protocol, damaged_archive, phantoms, move_port, monkeypatch, tmp_path
):
    orthanc, studies = damaged_archive
    url = select_protocol(protocol, orthanc, move_port, monkeypatch)
    phantoms.index(url, since="2024-01-10", until="2024-01-14", queue=True)
    phantoms.worker(until_idle=True)
    assert len(list_archive(phantoms)) == 2 and not phantoms.jobs.list("waiting")
    outcome_rows = [row for job in phantoms.jobs.list("failed") for row in job.outcomes]
    assert sum(row["count"] for row in outcome_rows if row["reason"] == "unreadable") == 3
    series_urls = [get_series_url(url, series) for series in studies[10:14]]
    results = phantoms.fetch(series_urls, range=(0, 1), out=tmp_path)
    assert [result.reason for result in results] == ["unreadable"] * 3 + [None]


def test_dicomweb_skips_damaged_undated_study(tmp_path, move_port):
    with start_orthanc(tmp_path, move_port) as orthanc:
        for series in (studies := [make_series(2) for _ in range(6)]):
            orthanc.upload(series)
        orthanc.delete_files(studies[2] + studies[3])
        *volumes, failure = read_scans(orthanc.dicomweb)
        assert get_outcomes(volumes) == [2] * 4 and failure.message == "The server fails to list 2 studies"


@pytest.mark.parametrize("protocol", ["get", "move", "dicomweb"])
def test_capped_orthanc_instance_list_yields_complete_series(protocol, tmp_path, move_port, monkeypatch):
    with start_orthanc(tmp_path, move_port, LimitFindInstances=20) as orthanc:
        orthanc.upload(series := make_series_with_raw_data(30))
        url = get_series_url(select_protocol(protocol, orthanc, move_port, monkeypatch), series)
        assert [outcome for outcome in get_outcomes(read_scans(url)) if isinstance(outcome, int)] == [30]


@pytest.mark.parametrize("has_instance_count", [True, False])
def test_capped_instance_list_is_fully_indexed_before_and_after_growth(has_instance_count, phantoms):
    series = make_series_with_raw_data(30)
    pacs = QuirkyPacs(series[:26], max_image_rows=20, has_instance_count=has_instance_count)
    with pacs.serve() as url:
        for expected_count in (25, 30):
            phantoms.index(url)
            assert [volume.slices for volume in list_archive(phantoms)] == [expected_count]
            pacs.instances = series
        pacs.retrieve_statuses = {"SERIES": 0xC000}
        assert get_outcomes(read_scans(url)) == ["unreadable"]


@pytest.mark.parametrize("status", [0xC000, 0xA700, 0xA900])
def test_failed_image_query_falls_back_to_series_retrieval(status):
    with QuirkyPacs(make_series(3), find_statuses={"IMAGE": status}).serve() as url:
        assert get_outcomes(read_scans(url)) == [3]


def test_server_without_image_level_move_is_indexed_and_fetched(phantoms, move_port, monkeypatch):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    instances = make_series(3) + make_series_with_raw_data(4)
    with QuirkyPacs(instances, move_port, retrieve_statuses={"IMAGE": 0xC000}).serve() as url:
        results = [result for result in phantoms.index(url) if result.ok]
        assert [len(fetch_files(phantoms, result)) for result in results] == [3, 4]


def test_server_that_fails_every_query_is_unavailable():
    pacs = QuirkyPacs(
        series := make_series(3), find_statuses=dict.fromkeys(["STUDY", "SERIES", "IMAGE"], 0xC000)
    )
    with pacs.serve() as url:
        for source in (url, get_series_url(url, series)):
            assert get_outcomes(read_scans_or_skip(source)) == ["unavailable"]


def test_unconnected_moves_do_not_abort_run(phantoms, move_port, monkeypatch):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    instances = [image for _ in range(4) for image in make_series(1)]
    statuses = dict.fromkeys(["SERIES", "IMAGE"], 0xC000)
    with QuirkyPacs(instances, move_port, retrieve_statuses=statuses).serve() as url:
        assert [result.reason for result in phantoms.index(url)] == ["unavailable"] * 4


def test_asynchronous_move_waits_for_announced_images(tmp_path, move_port, monkeypatch):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    with start_orthanc(tmp_path, move_port, SynchronousCMove=False) as orthanc:
        orthanc.upload(series := make_series(30))
        orthanc.upload(damaged := make_series(3))
        orthanc.delete_files(damaged[1:2])
        handle_store = retrieval.Retrieval._handle_store

        def store_slowly(self, event):
            time.sleep(0.05)  # the series takes longer than the listener's shutdown
            return handle_store(self, event)

        monkeypatch.setattr(retrieval.Retrieval, "_handle_store", store_slowly)
        assert get_outcomes(read_scans(get_series_url(orthanc.dicom, series))) == [30]
        monkeypatch.setattr(retrieval, "LATE_IMAGE_TIMEOUT_S", 0.5)
        assert get_outcomes(read_scans(get_series_url(orthanc.dicom, damaged))) == ["unreadable"]


@pytest.mark.parametrize(("store_interval_s", "expected"), [(0.15, 12), (1.5, "unavailable")])
def test_move_times_out_only_when_no_image_arrives(store_interval_s, expected, move_port, monkeypatch):
    monkeypatch.setenv("CTLOC_DICOM_MOVE_PORT", str(move_port))
    monkeypatch.setattr(association, "READ_TIMEOUT_S", 1)
    with QuirkyPacs(make_series(12), move_port, store_interval_s=store_interval_s).serve() as url:
        assert get_outcomes(read_scans(url)) == [expected]
