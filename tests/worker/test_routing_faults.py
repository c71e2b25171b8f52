"""Orthanc feeds two receivers while workers are killed and one receiver is down.

CTLOC_ROUTE_SERIES=24 runs the full-size test.
"""

import os
import signal
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from ctloc_db.store import queue
from tests.support.destinations import DicomReceiver
from tests.support.ingestion import (
    WorkerProcess,
    is_queue_idle,
    list_archive,
    query_rows,
    run_worker_thread,
    wait_until,
)
from tests.support.orthanc import run_orthanc
from tests.support.phantom import make_datasets
from tests.support.torso import render_torso

SERIES_COUNT = int(os.environ.get("CTLOC_ROUTE_SERIES", "3"))  # read before the suite clears the environment
ROUND_COUNT = max(1, SERIES_COUNT // 12)
HEIGHTS_MM = {
    "chest": np.arange(1150, 1430, 20),
    "head": np.arange(1485, 1540, 5),
    "pelvis": np.arange(850, 990, 20),
}
ROUTES = """
[routes.chest]
match = {{ covers = "t10:t3" }}
out = "{chest}"
[routes.head]
match = {{ touches = "c3:vertex" }}
out = "{head}"
"""


def make_series(region, seed):
    return make_datasets(render_torso(HEIGHTS_MM[region], seed), HEIGHTS_MM[region])


def list_uids(transfers):
    return sorted(sorted(image.SOPInstanceUID for image in transfer) for transfer in transfers)


def kill_if_indexing(worker):
    """Kills `worker` only while its one job is an index job. SIGSTOP prevents a race with the check."""
    worker.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED)
    last_events = {event["job"]: event for event in worker.read_events() if "kind" in event}
    is_indexing = [event["kind"] for event in last_events.values() if event["event"] == "job_started"] == [
        "index"
    ]
    worker.process.send_signal(signal.SIGKILL if is_indexing else signal.SIGCONT)
    return is_indexing


@pytest.mark.slow
def test_each_series_reaches_its_receiver_once(torsos, tmp_path):
    receivers = {"chest": DicomReceiver("LUNGAI"), "head": DicomReceiver("HEADAI")}
    routes_file = tmp_path / "routes.toml"
    routes_file.write_text(ROUTES.format(**{region: receiver.url for region, receiver in receivers.items()}))
    uploads, workers, kill_event = {region: [] for region in HEIGHTS_MM}, [], threading.Event()
    with ExitStack() as stack:
        orthanc = stack.enter_context(run_orthanc(tmp_path / "orthanc", StableAge=1))

        def start_worker():
            arguments = "--orthanc", orthanc.url, "--routes", routes_file, "--lease", 2, "--settle", 0.5
            log = tmp_path / f"worker-{len(workers)}.log"
            workers.append(stack.enter_context(WorkerProcess(torsos.url, log, *arguments)))
            wait_until(lambda: workers[-1].read_events("worker_started"))

        def upload_series(count):
            for index in range(count):
                region = ("head", "pelvis", "chest")[index % 3]
                uploads[region].append(make_series(region, 100 + sum(map(len, uploads.values()))))
                orthanc.upload(uploads[region][-1])

        def kill_during_transfer(image_count):
            if image_count == 3 and not kill_event.is_set():
                workers[-1].process.kill()
                kill_event.set()

        def is_delivered(region):
            return len(torsos.routes.log(region, "sent")) == len(uploads[region])

        orthanc.upload(make_series("chest", 20))  # in the old feed
        stack.enter_context(receivers["chest"].run()).on_store = kill_during_transfer
        start_worker()
        for round_index in range(ROUND_COUNT):
            kill_event.clear()
            upload_series(SERIES_COUNT // ROUND_COUNT)
            assert kill_event.wait(120)
            start_worker()
            if round_index:
                wait_until(lambda: is_delivered("chest"), timeout_s=300)
                upload_series(3)
                wait_until(lambda: kill_if_indexing(workers[-1]), interval_s=0.005)
                start_worker()
            wait_until(lambda: is_delivered("chest"), timeout_s=300)
        wait_until(lambda: any(delivery.reason == "unavailable" for delivery in torsos.routes.log("head")))
        assert not torsos.routes.log("head", "sent")
        stack.enter_context(receivers["head"].run())
        wait_until(lambda: is_delivered("head") and is_queue_idle(torsos), timeout_s=600)
        assert workers[-1].stop() == 0
    for region, receiver in receivers.items():
        assert list_uids(receiver.transfers) == list_uids(uploads[region])
    assert len(list_archive(torsos)) == 1 + sum(map(len, uploads.values()))
    assert {delivery.state for delivery in torsos.routes.log()} == {"sent"}


def test_unstable_series_and_released_feed_jobs_are_not_routed(torsos, tmp_path):
    routes_file = tmp_path / "routes.toml"
    routes_file.write_text('[routes.all]\nmatch = {}\nout = "out"')
    with run_orthanc(tmp_path / "orthanc", StableAge=3600) as orthanc:
        inputs = {"source": orthanc.dicomweb, "path": orthanc.upload(make_series("pelvis", 1))}
        with torsos._context.database.transaction() as connection:
            queue.enqueue_job(connection, "index", inputs)
        with run_worker_thread(torsos, orthanc=orthanc.url, routes=routes_file):
            wait_until(lambda: list_archive(torsos))
            orthanc.upload(make_series("pelvis", 2))
            wait_until(lambda: len(torsos.jobs.list()) == 3)
        query_rows(torsos, "UPDATE procrastinate_jobs SET scheduled_at = NULL WHERE status = 'todo'")
        torsos.worker(routes=routes_file, until_idle=True)
    assert [job.state for job in torsos.jobs.list()] == ["waiting", "done", "done"]
    assert (len(list_archive(torsos)), torsos.routes.log()) == (1, [])
