"""Three workers ingest series while workers are killed, the database crashes and a refit runs.

CTLOC_FAULT_SERIES=200 runs the full-size test.
"""

import os
import random
import shutil
import signal
import subprocess
import threading
from contextlib import ExitStack, suppress

import psycopg
import pytest

import ctloc_db
from ctloc_db.store.embedded import EmbeddedServer
from tests.support.ingestion import (
    LANDMARKS,
    WorkerProcess,
    fill_with_phantoms,
    is_queue_idle,
    query_rows,
    truncate_file,
    wait_until,
    write_phantom_series,
)

SERIES_COUNT = int(os.environ.get("CTLOC_FAULT_SERIES", "24"))  # read before the suite clears the environment
ROUND_COUNT = max(1, SERIES_COUNT // 50)
IDENTIFYING_TAGS = {
    "PatientName": "Quillfeather^Zebedee",
    "PatientBirthDate": "19310417",
    "AccessionNumber": "ACCX77341",
    "IssuerOfPatientID": "Saint-Hildegard",
}
PATIENT_ID, DIRECTORY_NAME = "MRNQ5521", "scans-of-Thistlewood"

# Inconsistencies that no snapshot may contain.
INCONSISTENCY_QUERY = """
    SELECT 'slices missing', id FROM volumes v
    WHERE slice_count <> (SELECT count(position) FROM slices WHERE volume_id = v.id)
       OR NOT EXISTS (SELECT FROM copies WHERE volume_id = v.id)
    UNION ALL SELECT 'positions and vectors from different models', id FROM volumes v
    WHERE role = 'archive' AND NOT EXISTS (
        SELECT FROM archive_vectors a JOIN models m ON m.id = a.model_id
        WHERE volume_id = v.id AND m.id = v.model_id AND vector_dims(embedding) = dimensions)
    UNION ALL SELECT 'atlas vectors missing for a ready model', v.id FROM volumes v, models m
    WHERE role = 'atlas' AND ready AND slice_count <> (
        SELECT count(*) FROM atlas_vectors
        WHERE volume_id = v.id AND model_id = m.id AND vector_dims(embedding) = dimensions)
"""


@pytest.fixture
def server(tmp_path):
    server = EmbeddedServer(tmp_path / "server")
    server.start()
    yield server
    server.stop()


def write_input(directory):
    """Returns the valid, annotated and corrupt series. Some valid series are duplicated."""
    valid, annotated, corrupt = [], [], []
    for index in range(SERIES_COUNT):
        group = corrupt if index % 8 == 3 else annotated if index % 8 == 5 else valid
        batch = f"batch-{index * ROUND_COUNT // SERIES_COUNT}"
        subdirectory = "annotated" if group is annotated else batch
        group.append(
            write_phantom_series(
                directory / subdirectory / str(index),
                index,
                PatientID=f"{PATIENT_ID}{index}",
                **IDENTIFYING_TAGS,
            )
        )
        if group is corrupt:
            truncate_file(group[-1] / "0006.dcm")
        elif group is valid and index % 4 == 0:
            shutil.copytree(group[-1], directory / "duplicates" / batch / str(index))
    return valid, annotated, corrupt


class Reader(threading.Thread):
    def __init__(self, client, scan):
        super().__init__()
        self.client, self.scan, self.stop = client, scan, threading.Event()
        self.problems, self.versions = [], set()

    def run(self):
        while not self.stop.wait(0.05):
            try:
                with suppress(ctloc_db.UnavailableError, psycopg.OperationalError):
                    self.problems += query_rows(self.client, INCONSISTENCY_QUERY)
                    (location,) = self.client.locate(self.scan)
                    self.versions.add(location.model_version)
                    assert all(0.599 < located_slice.position < 0.633 for located_slice in location.slices)
            except Exception as error:
                self.problems.append(error)


def crash_and_restart(server):
    os.kill(int((server.data_directory / "postmaster.pid").read_text().split()[0]), signal.SIGQUIT)
    wait_until(lambda: not server.is_running())
    server.start()


def kill_if_busy(worker):
    """Kills `worker` only during a job. SIGSTOP prevents a race between the check and the kill."""
    worker.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED)
    is_busy = [event["event"] for event in worker.read_events()[-1:]] == ["job_started"]
    worker.process.send_signal(signal.SIGKILL if is_busy else signal.SIGCONT)
    return is_busy


@pytest.mark.slow
def test_faults_cause_no_loss_duplicate_inconsistency_or_leak(server, tmp_path):
    valid, annotated, corrupt = write_input(tmp_path / DIRECTORY_NAME)
    rng, workers, killed = random.Random(0), [], []
    with ExitStack() as stack:
        client = stack.enter_context(ctloc_db.connect(server.url, starter=False))
        fill_with_phantoms(client, tmp_path)

        def start_worker():
            log = tmp_path / f"worker-{len(workers) + len(killed)}.log"
            workers.append(stack.enter_context(WorkerProcess(server.url, log, "--lease", 2)))

        def have_all_started():
            return all(worker.read_events("worker_started") for worker in workers)

        def kill_busy_worker():
            if is_queue_idle(client):  # queue a job to interrupt
                for path in valid[0].iterdir():
                    path.touch()
                client.index(valid[0], queue=True)
            if worker := next(filter(kill_if_busy, rng.sample(workers, len(workers))), None):
                workers.remove(worker)
                killed.append(worker)
                start_worker()
            return worker

        for _ in range(3):
            start_worker()
        wait_until(have_all_started)
        reader = Reader(client, valid[0])
        reader.start()
        stack.callback(reader.stop.set)
        wait_until(lambda: reader.versions)

        for index in range(ROUND_COUNT):
            wait_until(have_all_started)  # a worker exits if the database is down at startup
            stored_count = len(client.volumes("archive"))
            client.index(tmp_path / DIRECTORY_NAME / f"batch-{index}", queue=True)
            client.index(*(tmp_path / DIRECTORY_NAME / f"duplicates/batch-{index}").iterdir(), queue=True)
            wait_until(lambda stored_count=stored_count: len(client.volumes("archive")) > stored_count)
            if index == ROUND_COUNT // 2:
                client.model.queue_fit(components=6)
            for scan in annotated[index::ROUND_COUNT]:
                client.add(scan, landmarks=LANDMARKS, queue=True)
            crash_and_restart(server)
            for _ in range(2):
                wait_until(kill_busy_worker, interval_s=0.005)
        wait_until(lambda: is_queue_idle(client) and max(reader.versions) > 1, "the queue to drain", 600)
        reader.stop.set()
        reader.join()
        wait_until(have_all_started)
        assert [worker.stop() for worker in workers] == [0, 0, 0]
        assert all(worker.read_events()[-1]["event"] == "worker_stopped" for worker in workers)

        assert not reader.problems + query_rows(client, INCONSISTENCY_QUERY)
        count_query = (
            "SELECT role, count(*), count(DISTINCT series_uid), min(slice_count) FROM volumes GROUP BY 1"
        )
        assert sorted(query_rows(client, count_query)) == [
            ("archive", len(valid), len(valid), 12),
            ("atlas", 3 + len(annotated), 3 + len(annotated), 12),
        ]
        (default_model_id,) = [info.id for info in client.model.list() if info.default]
        assert query_rows(client, "SELECT DISTINCT model_id FROM volumes WHERE role = 'archive'") == [
            (default_model_id,)
        ]
        failed = client.jobs.list("failed", None)
        assert {(job.source, job.reason) for job in failed} == {(str(scan), "unreadable") for scan in corrupt}
        assert any(worker.read_events("job_taken_over") for worker in workers + killed)

        logs = b"".join(log.read_bytes() for log in [server.log_path, *tmp_path.glob("*.log")])
        dump_command = [server.get_program_path("pg_dump"), server.url]
        full_dump = subprocess.check_output(dump_command)
        dump_without_paths = subprocess.check_output(
            [*dump_command, "--exclude-table=*.copies", "--exclude-table=*.job_inputs"]
        )
        for secret in (PATIENT_ID, *IDENTIFYING_TAGS.values(), "Quillfeather"):
            for encoded_secret in (secret, secret.encode().hex()):
                assert encoded_secret.encode() not in full_dump + logs
        assert DIRECTORY_NAME.encode() in full_dump
        assert DIRECTORY_NAME.encode() not in dump_without_paths + logs
