import shutil
import socket
import subprocess

import pytest
from pydicom import uid

from ctloc_db.errors import UnavailableError
from ctloc_db.worker import cstore
from ctloc_db.workflows.ingest.inbox import Inbox
from ctloc_db.workflows.jobs import index_job, watch_orthanc
from ctloc_db.workflows.jobs.watch_directory import WatchedDirectory
from tests.support.ingestion import (
    is_queue_idle,
    list_archive,
    query_rows,
    run_worker_thread,
    truncate_file,
    wait_until,
    write_landmark_table,
    write_phantom_series,
)
from tests.support.orthanc import encode_dataset, find_free_port, run_orthanc
from tests.support.phantom import make_datasets, make_nifti, make_phantom, save_datasets


def poll_and_run_jobs(phantoms, directory, settle_s=0):
    job_count = WatchedDirectory(phantoms._context, directory, settle_s).poll_changes()
    query_rows(phantoms, "UPDATE procrastinate_jobs SET scheduled_at = NULL WHERE status = 'todo'")
    phantoms.worker(until_idle=True)
    return job_count


def test_landmark_file_adds_watched_scan_to_atlas(phantoms, tmp_path):
    write_phantom_series(tmp_path / "plain", 1)
    write_landmark_table(write_phantom_series(tmp_path / "inside", 2) / "landmarks.csv")
    write_phantom_series(tmp_path / "beside", 3)
    write_landmark_table(tmp_path / "beside.csv")
    make_nifti(make_phantom(seed=4)).to_filename(tmp_path / "file.nii.gz")
    write_landmark_table(tmp_path / "file.landmarks.csv")
    write_phantom_series(tmp_path / "study/named", 5)
    write_phantom_series(tmp_path / "study/unnamed", 6)
    write_landmark_table(tmp_path / "study/landmarks.csv", "named")
    write_phantom_series(tmp_path / "bad-annotation", 7)
    (tmp_path / "bad-annotation.csv").write_text("landmark,z_mm\nQuillfeather,3\n")
    write_phantom_series(tmp_path / ".still-copying", 8)
    poll_and_run_jobs(phantoms, tmp_path)

    def list_sources(role):
        return sorted(
            volume.source.removeprefix(f"{tmp_path}/")
            for volume in phantoms.volumes(role)
            if volume.volume > 3
        )

    assert list_sources("atlas") == ["beside", "file.nii.gz", "inside", "study/named"]
    assert list_sources("archive") == ["bad-annotation", "plain", "study"]
    (failed,) = phantoms.jobs.list("failed")
    assert (failed.reason, failed.message[:25]) == ("bad-annotation", "Line 2: Unknown landmark.")
    assert "Quillfeather" not in str(failed)
    assert poll_and_run_jobs(phantoms, tmp_path) == 0

    write_landmark_table(tmp_path / "plain.csv")
    poll_and_run_jobs(phantoms, tmp_path)
    assert "plain" in list_sources("atlas")


def test_unannotated_series_is_indexed_in_archive(phantoms, tmp_path):
    annotated_series = make_datasets(make_phantom())
    save_datasets(tmp_path / "study/a", annotated_series)
    write_phantom_series(tmp_path / "study/b", slices=9)
    (tmp_path / "study.csv").write_text(f"position,instance_uid\n0.6,{annotated_series[0].SOPInstanceUID}\n")
    poll_and_run_jobs(phantoms, tmp_path)
    assert [(volume.role, volume.slices) for volume in phantoms.volumes()[3:]] == [
        ("atlas", 12),
        ("archive", 9),
    ]


def test_bad_scan_in_changing_directory_fails_once(phantoms, tmp_path):
    truncate_file(write_phantom_series(tmp_path / "day/bad") / "0002.dcm")
    for seed in (1, 2):
        write_phantom_series(tmp_path / f"day/{seed}", seed)
        assert poll_and_run_jobs(phantoms, tmp_path) == 1
    assert (len(list_archive(phantoms)), len(phantoms.jobs.list("failed"))) == (2, 1)


def test_unsettled_files_postpone_job(phantoms, tmp_path):
    save_datasets(tmp_path / "scan", make_datasets(make_phantom())[:6])
    poll_and_run_jobs(phantoms, tmp_path, settle_s=3600)
    assert not list_archive(phantoms)
    assert [job.state for job in phantoms.jobs.list()] == ["waiting"]


def test_resumed_copy_yields_one_complete_volume(phantoms, tmp_path):
    images = make_datasets(make_phantom())
    with run_worker_thread(phantoms, watch=tmp_path):
        save_datasets(tmp_path / "scan", images[:6])
        wait_until(lambda: list_archive(phantoms))
        save_datasets(tmp_path / "scan", images)
        wait_until(lambda: [volume.slices for volume in list_archive(phantoms)] == [12])


@pytest.mark.slow
def test_orthanc_feed_handles_pagination_growth_and_restarts(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(watch_orthanc, "PAGE_SIZE", 7)
    monkeypatch.setenv("CTLOC_DICOMWEB_USER", "reader")
    monkeypatch.setenv("CTLOC_DICOMWEB_PASSWORD", "a-secret")
    growing, deleted = make_datasets(make_phantom()), make_datasets(make_phantom(3))
    settings = {"login": ("reader", "a-secret"), "StableAge": 1}
    with run_orthanc(tmp_path / "one", **settings) as orthanc:
        monkeypatch.setenv("CTLOC_DICOMWEB_SERVER", f"{orthanc.url}/other")
        with pytest.raises(UnavailableError, match="no credentials"):
            watch_orthanc.OrthancFeed(phantoms._context, orthanc.url).poll_changes()
        monkeypatch.setenv("CTLOC_DICOMWEB_SERVER", orthanc.dicomweb)
        orthanc.upload(growing[:8])
        orthanc.upload(make_datasets(make_phantom(3), Modality="MR"))
        orthanc.upload(deleted)
        orthanc.delete(deleted[0].SeriesInstanceUID)
        with run_worker_thread(phantoms, orthanc=orthanc.url):
            wait_until(lambda: list_archive(phantoms) and is_queue_idle(phantoms))
        assert len(phantoms.jobs.list()) == 1
        orthanc.upload(growing[8:])
        with run_worker_thread(phantoms, orthanc=orthanc.url):
            wait_until(lambda: [volume.slices for volume in list_archive(phantoms)] == [12])
        assert len(phantoms.jobs.list()) == 2
        assert [result.status for result in phantoms.index(orthanc.dicomweb)] == ["unchanged"]

        orthanc.upload(make_datasets(make_phantom(seed=1)))
        phantoms.index(orthanc.dicomweb, queue=True)
        phantoms.worker(until_idle=True)
        assert len(list_archive(phantoms)) == 2

        query_rows(phantoms, "UPDATE followed SET mark = '100000'")  # as if Orthanc had a new database
        assert watch_orthanc.OrthancFeed(phantoms._context, orthanc.url).poll_changes() >= 2


@pytest.fixture
def send_directory(phantoms, tmp_path):
    """Yields a function that sends a directory with storescu, and returns whether every C-STORE succeeded."""
    assert shutil.which("storescu"), "needs dcmtk"
    port = find_free_port()

    def send_directory(directory, title="SCANNER", *options):
        command = ["storescu", "-v", "-aet", title, "+sd", *options, "127.0.0.1", str(port), directory]
        process = subprocess.run(
            command, capture_output=True, text=True, env={"TCP_NODELAY": "1", "PATH": "/usr/bin"}
        )
        return (process.stdout + process.stderr).count("Store Response (Success)") == len(
            list(directory.iterdir())
        )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with run_worker_thread(
        phantoms, receive=port, allow=["SCANNER", "REMOTE@192.0.2.0/24"], inbox=tmp_path / "inbox", settle_s=1
    ):
        wait_until(is_listening)
        yield send_directory


def list_received_files(tmp_path):
    return sorted((tmp_path / "inbox").rglob("*.dcm"))


def test_received_images_are_stored_indexed_and_forgotten(phantoms, send_directory, tmp_path):
    uncompressed = write_phantom_series(tmp_path / "plain", PatientID="ID-4711")
    assert send_directory(uncompressed)
    assert len(list_received_files(tmp_path)) == 12
    assert send_directory(uncompressed)
    assert send_directory(
        write_phantom_series(tmp_path / "compressed", 1, syntax=uid.JPEGLSLossless), "SCANNER", "-xt"
    )
    wait_until(lambda: is_queue_idle(phantoms))
    assert [volume.slices for volume in list_archive(phantoms)] == [12, 12]
    assert {path.stat().st_mode & 0o777 for path in list_received_files(tmp_path)} == {0o600}
    assert phantoms.forget(patient="ID-4711").received_folders == 1
    assert len(list_received_files(tmp_path)) == 12


def test_slowly_received_series_makes_one_job(phantoms, tmp_path):
    inbox = Inbox(phantoms._context, tmp_path, settle_s=3600)
    for image in make_datasets(make_phantom()):
        inbox.store_instance(encode_dataset(image), image.SOPInstanceUID)
        if image.InstanceNumber % 4 == 0:
            query_rows(phantoms, "UPDATE procrastinate_jobs SET scheduled_at = NULL WHERE status = 'todo'")
            phantoms.worker(until_idle=True)
    assert [(job.state, job.attempts) for job in phantoms.jobs.list()] == [("waiting", 0)]


def test_image_received_during_job_adds_no_job(phantoms, tmp_path, monkeypatch):
    inbox, images, read_scans = (
        Inbox(phantoms._context, tmp_path, 1),
        make_datasets(make_phantom()),
        index_job.read_scans_or_skip,
    )

    def receive_images(image_count):
        for image in (images.pop() for _ in range(min(image_count, len(images)))):
            inbox.store_instance(encode_dataset(image), image.SOPInstanceUID)

    def receive_and_scan(path):
        receive_images(6)
        return read_scans(path)

    monkeypatch.setattr(index_job, "read_scans_or_skip", receive_and_scan)
    receive_images(6)
    with run_worker_thread(phantoms):
        wait_until(lambda: is_queue_idle(phantoms))
    (volume,) = list_archive(phantoms)
    assert volume.slices == 12 and [job.volumes for job in phantoms.jobs.list()] == [[volume.volume]]


def test_only_listed_senders_are_accepted(send_directory, tmp_path):
    scan = write_phantom_series(tmp_path / "scan", slices=1)
    assert not send_directory(scan, "UNKNOWN")
    assert not send_directory(scan, "REMOTE")
    assert not list_received_files(tmp_path)
    assert send_directory(scan)


def test_receiver_reports_failure_for_unstored_image(phantoms, send_directory, tmp_path, monkeypatch):
    scan = write_phantom_series(tmp_path / "scan", slices=1)
    with monkeypatch.context() as patch:
        patch.setattr(cstore, "MAX_IMAGE_BYTES", 4000)
        assert not send_directory(scan)
    assert not send_directory(write_phantom_series(tmp_path / "no-pixels", slices=1, PixelData=None))
    (tmp_path / "inbox/series").rmdir()
    assert not send_directory(scan)
    assert (list_received_files(tmp_path), phantoms.jobs.list()) == ([], [])
