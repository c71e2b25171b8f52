import json
import re
import threading
import zipfile
from importlib.resources import files

import psycopg
import pytest

import ctloc_db
from ctloc_db import CtlocError, UsageError
from ctloc_db.store import migrate, queue
from ctloc_db.worker.consumer import compute_backoff_s
from ctloc_db.workflows.ingest import index as indexing
from ctloc_db.workflows.jobs.run import MAX_ATTEMPTS
from ctloc_db.workflows.startup import create_context
from tests.support.ingestion import (
    LANDMARKS,
    get_statuses,
    list_archive,
    query_rows,
    run_worker_thread,
    truncate_file,
    wait_until,
    write_landmark_table,
    write_phantom_series,
)
from tests.support.orthanc import find_free_port

QUEUE_DEFINITIONS = """
    SELECT pg_get_functiondef(oid) FROM pg_proc
    WHERE pronamespace = current_schema()::regnamespace AND proname ~ '^procrastinate'
    UNION SELECT indexdef FROM pg_indexes
    WHERE schemaname = current_schema() AND tablename ~ '^procrastinate'
    UNION SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable)
    FROM information_schema.columns
    WHERE table_schema = current_schema() AND table_name ~ '^procrastinate'
"""


def test_queue_schema_matches_installed_procrastinate(empty_client):
    def read_definitions(schema):
        connection.execute(f"SET search_path = {schema}")
        rows = connection.execute(QUEUE_DEFINITIONS).fetchall()
        return {" ".join(re.sub(rf"--.*|{schema}\.", "", text).split()) for (text,) in rows}

    with psycopg.connect(empty_client.url) as connection:
        connection.execute("CREATE SCHEMA expected; SET search_path = expected")
        connection.execute(files("procrastinate").joinpath("sql/schema.sql").read_text())
        expected = read_definitions("expected")
        assert len(expected) > 40 and read_definitions("ctloc") == expected


def test_directory_splits_into_series_jobs_and_bad_series_fails_once(phantoms, ctloc, tmp_path, monkeypatch):
    write_phantom_series(tmp_path / "scans/good")
    write_phantom_series(tmp_path / "scans/mr", Modality="MR")
    original_bytes = truncate_file(write_phantom_series(tmp_path / 'scans/bad\udce9 "', 1) / "0004.dcm")
    with zipfile.ZipFile(tmp_path / "scans/zipped.zip", "w") as zip_file:
        for path in write_phantom_series(tmp_path / "unzipped", 2).iterdir():
            zip_file.write(path, path.name)
    monkeypatch.chdir(tmp_path)
    assert ctloc("index", "--queue", "scans")[:2] == (0, "scans: queued (job 1)\n")
    assert [result.job for result in phantoms.index("scans", queue=True)] == [1]
    assert not list_archive(phantoms)
    monkeypatch.chdir("/")

    status, output, log = ctloc("worker", "--until-idle")
    assert (status, output) == (0, "")
    assert [json.loads(line)["event"] for line in log.splitlines()].count("job_done") == 3
    assert [volume.source for volume in list_archive(phantoms)] == ["scans", "scans"]
    (failed,) = phantoms.jobs.list("failed")
    assert (failed.reason, failed.attempts) == ("unreadable", 1)
    assert failed.source == str(tmp_path / 'scans/bad\udce9 "')
    assert failed.files == [f"{failed.source}/0004.dcm"]
    assert "truncated" in ctloc("jobs", "show", failed.job).stdout
    assert "not-ct" in ctloc("jobs", "show", 1).stdout
    assert "unreadable" in ctloc("jobs").stdout
    assert json.loads(ctloc("jobs", "summary", "--json").stdout).items() >= {"done": 3, "failed": 1}.items()

    (tmp_path / 'scans/bad\udce9 "/0004.dcm').write_bytes(original_bytes)
    assert ctloc("jobs", "retry").stdout == "Jobs queued again: 1\n"
    phantoms.index(tmp_path / "scans/good", queue=True)
    phantoms.worker(until_idle=True)
    assert len(list_archive(phantoms)) == 3
    assert phantoms.jobs.show(5).outcomes == [
        {"status": "unchanged", "reason": None, "message": None, "count": 1}
    ]
    assert [phantoms.jobs.show(job).source for job in (1, 5)] == [
        str(tmp_path / "scans"),
        str(tmp_path / "scans/good"),
    ]
    assert phantoms.jobs.show(failed.job).files == []
    phantoms.forget(*list_archive(phantoms))
    assert query_rows(phantoms, "SELECT count(*) FROM job_inputs") == [(0,)]
    assert (phantoms.jobs.clear(), phantoms.jobs.list()) == (1, [])


@pytest.mark.parametrize("is_queued", [False, True])
def test_later_add_closes_failed_job_with_same_labels(phantoms, tmp_path, is_queued):
    (tmp_path / "organs.csv").write_text("no table")
    scan = write_phantom_series(tmp_path / "scan", 1)
    original_bytes = truncate_file(scan / "0004.dcm")
    (outdated,) = phantoms.add(scan, landmarks={"t12": 10}, queue=True)
    (organs,) = phantoms.add(scan, organs=tmp_path / "organs.csv", queue=True)
    (other_scan,) = phantoms.add(tmp_path / "missing", landmarks={"t12": 10}, queue=True)
    phantoms.worker(until_idle=True)
    assert phantoms.jobs.show(organs.job).files == [str(tmp_path / "organs.csv")]
    (scan / "0004.dcm").write_bytes(original_bytes)
    phantoms.add(scan, landmarks={"t12": 20}, queue=is_queued)
    phantoms.worker(until_idle=True)
    closed = phantoms.jobs.show(outdated.job)
    assert (closed.state, closed.reason, closed.source) == ("done", "superseded", str(scan))
    assert phantoms.jobs.retry() == [organs.job, other_scan.job]


def test_queued_add_matches_immediate_add(phantoms, tmp_path):
    write_phantom_series(tmp_path / "a", 1)
    table = write_landmark_table(tmp_path / "landmarks.csv", "a")
    queued = phantoms.add(landmarks=table, queue=True) + phantoms.add(
        write_phantom_series(tmp_path / "b", 2), landmarks=LANDMARKS, queue=True
    )
    assert get_statuses(queued) == ["queued", "queued"]
    phantoms.worker(until_idle=True)
    assert (
        get_statuses(phantoms.add(landmarks=table) + phantoms.add(tmp_path / "b", landmarks=LANDMARKS))
        == ["unchanged"] * 2
    )


def test_transient_failure_is_retried_until_max_attempts(phantoms):
    (queued,) = phantoms.index(f"http://127.0.0.1:{find_free_port()}/dicom-web", queue=True)
    phantoms.worker(until_idle=True)
    job = phantoms.jobs.show(queued.job)
    assert (job.state, job.attempts, job.reason) == ("waiting", 1, "unavailable")
    assert job.due_at > job.ended_at
    query_rows(phantoms, "UPDATE procrastinate_jobs SET attempts = %s, scheduled_at = NULL", MAX_ATTEMPTS - 1)
    phantoms.worker(until_idle=True)
    assert phantoms.jobs.show(queued.job).state == "failed"
    assert [compute_backoff_s(attempt) for attempt in (1, 2, 3, 9, 10)] == [2, 6, 18, 3600, None]


def test_stalled_job_fails_after_max_attempts(phantoms, tmp_path):
    stalled_job, exhausted_job = (
        phantoms.index(write_phantom_series(tmp_path / str(seed), seed), queue=True)[0].job
        for seed in range(2)
    )
    query_rows(phantoms, "INSERT INTO procrastinate_workers DEFAULT VALUES")
    query_rows(phantoms, "UPDATE procrastinate_jobs SET status = 'doing', worker_id = 1")
    query_rows(
        phantoms, "UPDATE procrastinate_jobs SET attempts = %s WHERE id = %s", MAX_ATTEMPTS - 1, exhausted_job
    )
    phantoms.worker(until_idle=True, lease_s=1)
    assert [phantoms.jobs.show(job).state for job in (stalled_job, exhausted_job)] == ["done", "failed"]
    assert "worker stopped" in phantoms.jobs.show(exhausted_job).message


def test_job_is_requeued_when_final_state_write_fails(phantoms, tmp_path):
    query_rows(
        phantoms,
        """CREATE SEQUENCE ends; ALTER TABLE procrastinate_jobs ADD CHECK (
               CASE status WHEN 'succeeded' THEN nextval('ctloc.ends') > 1 END)""",
    )
    (queued,) = phantoms.index(write_phantom_series(tmp_path), queue=True)
    with run_worker_thread(phantoms, lease_s=1):
        wait_until(lambda: phantoms.jobs.show(queued.job).state == "done")
    assert (phantoms.jobs.show(queued.job).attempts, len(list_archive(phantoms))) == (2, 1)


def test_worker_runs_jobs_from_schema_0004(database_url):
    database = create_context(database_url).database
    migrate.upgrade_schema(database, "0004")
    with database.transaction() as connection:
        connection.execute(
            """INSERT INTO procrastinate_workers (last_heartbeat) VALUES (now() - interval '1 minute');
               INSERT INTO procrastinate_jobs (queue_name, task_name, status, worker_id)
               VALUES ('ctloc', 'tidy', 'todo', NULL), ('ctloc', 'tidy', 'doing', 1),
                      ('ctloc', 'tidy', 'doing', NULL);
               INSERT INTO job_reports (job_id, alive_at) SELECT id, now() FROM procrastinate_jobs;
               INSERT INTO job_inputs SELECT id, id::text, '{}' FROM procrastinate_jobs"""
        )
    database.close()
    with ctloc_db.connect(database_url, starter=False) as client:
        client.worker(until_idle=True, lease_s=1)
        assert [(job.state, job.attempts) for job in client.jobs.list()] == [
            ("done", 2),
            ("done", 2),
            ("done", 1),
        ]


def test_slow_job_renews_lease_and_finishes_before_shutdown(phantoms, tmp_path, monkeypatch):
    run_inference, stop = indexing.run_inference, threading.Event()

    def run_inference_slowly(*arguments, **options):
        stop.set()
        late_heartbeat_query = (
            "SELECT FROM job_reports, procrastinate_workers WHERE last_heartbeat > started_at + '1.3 s'"
        )
        wait_until(lambda: query_rows(phantoms, late_heartbeat_query))
        return run_inference(*arguments, **options)

    monkeypatch.setattr(indexing, "run_inference", run_inference_slowly)
    for seed in range(2):
        phantoms.index(write_phantom_series(tmp_path / str(seed), seed), queue=True)
    phantoms.worker(stop=stop, lease_s=1)
    assert [(job.state, job.attempts) for job in phantoms.jobs.list()] == [("waiting", 0), ("done", 1)]


def test_long_job_is_requeued_on_shutdown(phantoms, tmp_path, monkeypatch):
    start_job, stop = queue.start_job, threading.Event()
    monkeypatch.setattr(queue, "start_job", lambda *arguments: stop.set() or start_job(*arguments))
    job = phantoms.model.queue_fit(k2=2)
    phantoms.worker(stop=stop)
    assert (phantoms.jobs.show(job).state, phantoms.jobs.show(job).attempts) == ("waiting", 0)


def test_queued_refit_updates_archive_in_batches(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr("ctloc_db.workflows.models.apply.BATCH_VOLUMES", 2)
    phantoms.index(*(write_phantom_series(tmp_path / str(seed), seed) for seed in range(3)))
    invalid_job, _ = phantoms.model.queue_fit(k9=1), phantoms.model.queue_fit(k2=2)
    with run_worker_thread(phantoms):
        wait_until(
            lambda: [job.state for job in phantoms.jobs.list() if job.kind == "apply"] == ["done", "done"]
        )
    assert query_rows(phantoms, "SELECT DISTINCT model_id FROM volumes WHERE role = 'archive'") == [(2,)]
    assert (phantoms.jobs.show(invalid_job).state, phantoms.jobs.show(invalid_job).attempts) == ("failed", 1)
    assert "no setting 'k9'" in phantoms.jobs.show(invalid_job).message


@pytest.mark.parametrize(
    "options",
    [
        {"watch": "/no/such/directory"},
        {"receive": 11112},
        {"receive": "port", "allow": "A"},
        {"receive": 11112, "allow": "A@nowhere"},
        {"orthanc": "http://user:secret@127.0.0.1"},
        {"orthanc": "http://127.0.0.1:1", "until_idle": True},
        {"settle_s": float("nan")},
    ],
)
def test_worker_rejects_invalid_options_at_startup(phantoms, options):
    with pytest.raises(UsageError) as refusal:
        phantoms.worker(**options)
    assert "secret" not in str(refusal.value)


def test_invalid_source_job_id_and_key_are_rejected(phantoms, tmp_path, monkeypatch):
    assert phantoms.index(tmp_path / "missing", queue=True)[0].reason == "not-found"
    with pytest.raises(UsageError):
        phantoms.index(tmp_path, "http://user:secret@127.0.0.1/dicom-web", queue=True)
    assert not phantoms.jobs.list()
    with pytest.raises(CtlocError, match="no job"):
        phantoms.jobs.retry(10**30)
    monkeypatch.setenv("CTLOC_PATIENT_KEY", "another key, long enough")
    with pytest.raises(CtlocError, match="another patient key"):
        phantoms.worker(until_idle=True)


@pytest.mark.parametrize("byte_count", [-100, 400], ids=["in-pixels", "in-header"])
@pytest.mark.parametrize("repair", ["removed", "replaced", "renamed", "resent"])
def test_retry_reads_current_files(phantoms, tmp_path, byte_count, repair):
    write_phantom_series(tmp_path / "other", 1)
    original_bytes = truncate_file(
        damaged := write_phantom_series(tmp_path / "scan") / "0005.dcm", byte_count
    )
    phantoms.index(tmp_path, queue=True)
    phantoms.worker(until_idle=True)
    assert len(phantoms.jobs.list("failed")) == 1
    if repair in ("removed", "renamed"):
        damaged.unlink()
    if repair != "removed":
        (damaged if repair == "replaced" else damaged.with_name("resent.dcm")).write_bytes(original_bytes)
    phantoms.jobs.retry()
    phantoms.worker(until_idle=True)
    assert [volume.slices for volume in list_archive(phantoms)] == [12, 11 if repair == "removed" else 12]
    assert len(phantoms.jobs.list("failed")) == ((repair, byte_count) == ("resent", 400))
