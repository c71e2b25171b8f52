"""Queries on a streaming read replica return the primary's results."""

import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest

import ctloc_db
from ctloc_db.store.embedded import EmbeddedServer
from tests.support.phantom import write_series
from tests.support.torso import render_torso


@pytest.fixture(scope="module")
def clients(torso_atlas):
    """Clients of a primary and of its replica, which was copied before anything was indexed."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        primary, replica = (
            EmbeddedServer(directory / name, durable=False) for name in ("primary", "replica")
        )
        primary.start()
        stack.callback(primary.stop)
        writer = stack.enter_context(ctloc_db.connect(primary.url, starter=False))
        writer.model.import_(torso_atlas)
        # Under root the replica runs in another account, which needs access to the primary's socket.
        for parent in (directory, primary.home, primary.directory):
            parent.chmod(0o711)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        command = [
            primary.get_program_path("pg_basebackup"),
            "--dbname",
            primary.url,
            "--pgdata",
            replica.data_directory,
        ]
        subprocess.run([*command, *options], check=True, capture_output=True)
        replica.start()
        stack.callback(replica.stop)
        yield writer, stack.enter_context(ctloc_db.connect(replica.url))


@pytest.fixture(scope="module")
def indexed(clients, torso_scans):
    writer, reader = clients
    scans = [torso_scans / name for name in ("chest", "abdomen")]
    volumes = [result.volume for result in writer.index(*scans)]
    wait_for_replay(writer, reader)
    return scans, volumes


def wait_for_replay(writer, reader):
    with psycopg.connect(writer.url, autocommit=True) as primary, psycopg.connect(reader.url) as replica:
        (primary_lsn,) = primary.execute("SELECT pg_current_wal_insert_lsn()").fetchone()
        primary.execute("SELECT pg_switch_wal()")  # flushes the WAL although synchronous_commit is off
        for _ in range(600):
            if replica.execute("SELECT pg_last_wal_replay_lsn() >= %s", [primary_lsn]).fetchone()[0]:
                return
            time.sleep(0.05)
    pytest.fail("the replica did not replay the primary's WAL within 30 s")


def test_replica_returns_same_results_as_primary(clients, indexed, tmp_path):
    (chest, abdomen), volumes = indexed
    slice_path = abdomen / "0021.dcm"
    queries = [
        lambda client: client.locate(chest, slice_path, neighbours=True),
        lambda client: client.locate(abdomen, model="paper", each_slice=True),
        lambda client: client.find("t11:t12"),
        lambda client: client.find(touches="chest", patient=client.volumes("archive")[0].patient),
        lambda client: client.find(like=slice_path),
        lambda client: [client.align(*volumes), client.align(slice_path, volumes[1])],
    ]
    writer, reader = clients
    assert reader.db.status()["replica"] and not writer.db.status()["replica"]
    for run_query in queries:
        assert run_query(reader) == run_query(writer) != []
    assert [match.volume for match in reader.find("t11:t12")] == volumes
    assert reader.align(*volumes).ok
    assert reader.fetch(volumes[0], range="t11:t12", out=tmp_path)[0].files


def test_commands_read_from_replica_and_reject_writes(clients, indexed, torso_scans, ctloc, monkeypatch):
    (chest, _), volumes = indexed
    monkeypatch.setenv("CTLOC_DATABASE_URL", clients[1].url)
    for arguments in (("locate", chest), ("find", "--covers", "t11:t12"), ("align", *volumes)):
        assert ctloc(*arguments).status == 0
    status, _, stderr = ctloc("index", torso_scans / "pelvis")
    assert status == 1 and "read-only" in stderr


def test_scan_added_on_primary_votes_on_replica(clients, indexed, tmp_path):
    writer, reader = clients
    heights_mm = range(1000, 1400, 5)
    scan = write_series(tmp_path, render_torso(heights_mm, seed=20), heights_mm)
    (added,) = writer.add(scan, landmarks={"l3": 1085, "t5": 1356})
    wait_for_replay(writer, reader)
    (location,) = reader.locate(sorted(scan.iterdir())[70], neighbours=True)
    assert location.slices[0].neighbours[0].volume == added.volume
