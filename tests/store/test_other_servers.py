"""ctloc behind a connection pooler, and on the oldest supported PostgreSQL."""

import threading

import psycopg
import pytest

import ctloc_db
from ctloc_db.errors import CtlocError
from ctloc_db.store.embedded import EmbeddedServer, programs, server
from ctloc_db.worker import consumer
from tests.support.ingestion import (
    fill_with_phantoms,
    get_statuses,
    is_queue_idle,
    query_rows,
    run_worker_thread,
    wait_until,
    write_phantom_series,
)
from tests.support.pgbouncer import run_pgbouncer

MIN_POSTGRESQL_VERSION = 17  # the oldest for which conda-forge has pgvector 0.8


def assert_workflows_succeed(client, directory):
    fill_with_phantoms(client, directory)
    (first,) = client.index(write_phantom_series(directory / "first", 1))
    assert get_statuses(client.index(write_phantom_series(directory / "second", 2), queue=True)) == ["queued"]
    with run_worker_thread(client):
        wait_until(lambda: is_queue_idle(client), "the worker", timeout_s=30)
    archive_ids = {volume.volume for volume in client.volumes("archive")}
    assert len(archive_ids) == 2 and archive_ids <= {match.volume for match in client.find(touches=(0, 1))}
    assert client.find(like=first) and client.locate(directory / "first")[0].ok
    assert client.forget(first).volumes == [first.volume]


def test_workflows_succeed_through_session_pooler(database_url, tmp_path):
    with (
        run_pgbouncer(database_url, pool_mode="session") as url,
        ctloc_db.connect(url, starter=False) as client,
    ):
        assert_workflows_succeed(client, tmp_path)


@pytest.mark.parametrize(("mode", "round_robin"), [("transaction", 0), ("transaction", 1), ("statement", 0)])
def test_connect_rejects_multiplexing_pooler_without_changing_sessions(mode, round_robin, database_url):
    with run_pgbouncer(database_url, pool_mode=mode, server_round_robin=round_robin) as url:
        if round_robin:
            # Fills the pool with two server connections.
            with psycopg.connect(url) as first_connection, psycopg.connect(url) as second_connection:
                first_connection.execute("SELECT"), second_connection.execute("SELECT")
        with pytest.raises(CtlocError, match="transaction mode"):
            ctloc_db.connect(url)
        with psycopg.connect(url, autocommit=True) as second_connection:
            assert "ctloc" not in second_connection.execute("SHOW search_path").fetchone()[0]


def test_worker_logs_cause_of_connection_failure(phantoms, monkeypatch, caplog):
    stop_event = threading.Event()

    async def fail_to_connect(self):
        stop_event.set()
        await psycopg.AsyncConnection.connect(phantoms.url, dbname="absent")

    monkeypatch.setattr(consumer.JobConsumer, "_consume_jobs", fail_to_connect)
    phantoms.worker(stop=stop_event)
    (log_record,) = [record for record in caplog.records if getattr(record, "event", "") == "database_lost"]
    assert '"absent" does not exist' in log_record.fields["message"]


class MinVersionServer(EmbeddedServer):
    def get_program_path(self, name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(programs, "MAJOR_VERSION", MIN_POSTGRESQL_VERSION)
            patch.setattr(programs, "SPECS", (f"postgresql {MIN_POSTGRESQL_VERSION}.*", "pgvector ==0.8.0"))
            return super().get_program_path(name)


def test_workflows_succeed_on_oldest_supported_postgresql(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MAJOR_VERSION", MIN_POSTGRESQL_VERSION)
    old_server = MinVersionServer(tmp_path / "home", durable=False)
    old_server.start()
    try:
        with ctloc_db.connect(old_server.url, starter=False) as client:
            assert query_rows(client, "SHOW server_version")[0][0].startswith(f"{MIN_POSTGRESQL_VERSION}.")
            assert_workflows_succeed(client, tmp_path)
    finally:
        old_server.stop()
