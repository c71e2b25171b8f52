"""For tests of ingestion: a small atlas of phantoms, workers in threads and processes, and plain SQL."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psycopg
import pydicom

from ctloc_db.workflows.ingest.inbox import Inbox
from tests.support.phantom import make_phantom, write_series

LANDMARKS = {0.6: 0.0, 0.632: 55.0}  # of a phantom of 12 slices, 5 mm apart


def write_phantom_series(directory, seed=0, slices=12, size=64, **tags):
    """A seed changes only the noise, which barely affects features; `slices` and `size` change the image."""
    return write_series(directory, make_phantom(slices, size, seed), **tags)


def write_landmark_table(path, scan=None):
    prefix = f"{scan}," if scan else ""
    rows = [f"{prefix}{position},{z_mm}" for position, z_mm in LANDMARKS.items()]
    path.write_text("\n".join([f"{'scan,' if scan else ''}position,z_mm", *rows]))
    return path


def fill_with_phantoms(client, directory):
    for seed in range(3):
        client.add(write_phantom_series(directory / f"atlas-{seed}", 1000 + seed), landmarks=LANDMARKS)
    client.model.fit(components=8)


def truncate_file(path, length=-100):
    original = path.read_bytes()
    path.write_bytes(original[:length])
    return original


def query_rows(client, query, *values):
    with psycopg.connect(client.url, options="-c search_path=ctloc,public", autocommit=True) as connection:
        cursor = connection.execute(query, values or None)
        return cursor.fetchall() if cursor.description is not None else None


def get_statuses(results):
    return [result.status for result in results]


def list_archive(client):
    return client.volumes("archive")


def wait_until(condition, description="the condition", timeout_s=60, interval_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(interval_s)
    return result


def is_queue_idle(client):
    return not any(kind.waiting or kind.running for kind in client.jobs.summary())


@contextmanager
def run_worker_thread(client, **options):
    """A worker in a thread of this process."""
    stop = threading.Event()
    thread = threading.Thread(target=client.worker, kwargs={"settle_s": 0.2, "stop": stop} | options)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class WorkerProcess:
    """`ctloc worker`, with its log in a file."""

    def __init__(self, url, log, *arguments):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "ctloc_db", "worker", *map(str, arguments)],
                env=os.environ | {"CTLOC_DATABASE_URL": url},
                stdout=file,
                stderr=file,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def read_events(self, name=None):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [line for line in lines if name in (None, line["event"])]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


def locate_heights(client, path, **options):
    (location,) = client.locate(path, **options)
    return np.array([located.height_mm for located in location.slices], float)


def write_patient_table(directory, **patient_by_scan):
    """A landmark table that gives each of these scans in `directory` a patient."""
    lines = [
        f"{scan},{patient},{level},{z}"
        for scan, patient in patient_by_scan.items()
        for level, z in LANDMARKS.items()
    ]
    path = directory / f"{'-'.join(patient_by_scan)}.csv"
    path.write_text("\n".join(["scan,patient,position,z_mm", *lines]))
    return path


def find_patient_volumes(client, patient, **options):
    return [match.volume for match in client.find(touches=(0, 1), patient=patient, **options)]


def read_directory(directory):
    return {
        str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


def fetch_files(client, volume, body_range=(0, 1), **options):
    """The contents of the files that `fetch` writes, or its refusal reason."""
    with tempfile.TemporaryDirectory() as output_directory:
        (result,) = client.fetch(volume, range=body_range, out=output_directory, **options)
        return set(read_directory(Path(output_directory)).values()) if result.ok else result.reason


def read_file_set(directory):
    return set(read_directory(directory).values())


def receive_series(client, inbox, directory):
    """Stores the files of `directory` in the inbox, as C-STORE does, and indexes the last file's series."""
    receiver_inbox = Inbox(client._context, inbox, 0)
    for file in sorted(directory.iterdir()):
        job = receiver_inbox.store_instance(file.read_bytes(), pydicom.dcmread(file).SOPInstanceUID)
    return client.index(client.jobs.show(job).source)
