"""A client that is inherited through `fork` works in parent and child, whatever other threads were doing."""

import multiprocessing
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import ctloc_db
from ctloc_db.features import learned
from ctloc_db.imaging import decompress
from ctloc_db.imaging.read import read_scans
from ctloc_db.inference import blas_threads
from ctloc_db.store.embedded import EmbeddedServer
from tests.support.ingestion import query_rows, wait_until, write_phantom_series
from tests.support.orthanc import run_orthanc

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@contextmanager
def run_in_children(target, count=1):
    """Runs `target` in forked processes, which must all exit with status 0."""
    processes = [FORK.Process(target=target, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield
        wait_until(lambda: not any(process.is_alive() for process in processes), "the children", 30)
        assert [process.exitcode for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()


@contextmanager
def run_paused_thread(run_thread):
    """Runs `run_thread(pause)` in another thread, which stays in `pause()` until the block ends."""
    paused, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=run_thread, args=[lambda: paused.set() or release.wait()])
    thread.start()
    try:
        assert paused.wait(60)
        yield
    finally:
        release.set()
        thread.join()


def test_parent_and_children_query_concurrently(client, shared):
    compressed = sorted((shared / "dicom/chest-jpegls").iterdir())[70]

    def run_queries():
        return client.locate(compressed), client.model.list(), sorted(client.db.views)

    def repeat_queries():
        assert all(run_queries() == expected for _ in range(5))

    def query_and_close():
        repeat_queries()
        client.close()

    expected = run_queries()
    with run_in_children(query_and_close, 3):
        repeat_queries()
    repeat_queries()


def test_child_does_not_affect_parent_transaction(phantoms, tmp_path):
    def close_and_index():
        connection.close()  # as a child does that unwinds its stack
        assert phantoms.index(write_phantom_series(tmp_path))[0].ok

    with phantoms._context.database.transaction() as connection:
        connection.execute("INSERT INTO settings (name, value) VALUES ('written', 'before the fork')")
        with run_in_children(close_and_index):
            pass
    assert query_rows(phantoms, "SELECT value FROM settings WHERE name = 'written'") == [("before the fork",)]
    assert len(phantoms.volumes("archive")) == 1


def test_child_does_not_inherit_held_locks(client, tmp_path, monkeypatch):
    scan, original = write_phantom_series(tmp_path), learned.LearnedDescriptor.extract_features

    def run_thread(pause):
        def extract_features(*arguments):
            monkeypatch.setattr(learned.LearnedDescriptor, "extract_features", original)
            with client._context.database.snapshot(), blas_threads.limit_blas_threads(), blas_threads._lock:
                pause()
            return original(*arguments)

        monkeypatch.setattr(learned.LearnedDescriptor, "extract_features", extract_features)
        return client._context.get_model().descriptor.noise_features  # paused within a cached property

    def locate_scan():
        assert client.locate(scan)[0].model == "learned"
        assert client._context.get_model().descriptor.noise_features.any()

    with run_paused_thread(run_thread), run_in_children(locate_scan):
        pass


def test_child_forked_during_server_start_can_start_server(tmp_path, monkeypatch):
    server, original = EmbeddedServer(tmp_path, durable=False), EmbeddedServer._launch_server
    stopped = FORK.Event()

    def start_server(pause):
        server._launch_server = lambda claim: pause() and original(server, claim)
        server.start()

    def restart_server():
        assert stopped.wait(60)
        del server._launch_server
        with ctloc_db.connect(home=tmp_path, starter=False) as client:
            assert client.volumes() == []

    monkeypatch.setattr("ctloc_db.store.embedded.server.TIMEOUT_S", 20)
    child = run_in_children(restart_server)
    try:
        with run_paused_thread(start_server):
            child.__enter__()
        server.stop()
        stopped.set()
        child.__exit__(None, None, None)
    finally:
        server.stop()


def test_parent_and_children_read_remote_volume_concurrently(tmp_path):
    with run_orthanc(tmp_path / "orthanc") as orthanc:
        (volume,) = read_scans(orthanc.upload(write_phantom_series(tmp_path / "scan")))

        def read_repeatedly():
            for _ in range(3):
                assert np.array_equal(volume.read_grid(range(12)), expected)

        expected = volume.read_grid(range(12))
        with run_in_children(read_repeatedly, 3):
            read_repeatedly()


def test_child_closing_buffer_keeps_parent_offset(monkeypatch):
    monkeypatch.setattr(decompress, "_MAX_IN_MEMORY_BYTES", 1)
    data = np.random.default_rng(0).bytes(1_000_000)
    cache = [decompress.DecompressedBuffer([data])]
    assert cache[0].read_at(500_000, 10) == data[500_000:500_010]
    with run_in_children(cache.clear):
        pass
    assert cache[0].read_at(500_010, 400_000)[-10:] == data[900_000:900_010]
