"""Databases whose settings, encoding or pgvector schema differ from the embedded server's."""

import psycopg
import pytest

import ctloc_db
from ctloc_db.errors import CtlocError
from tests.support.ingestion import fill_with_phantoms, query_rows, write_phantom_series
from tests.support.pgbouncer import run_pgbouncer


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement.format(database=connection.info.dbname))


def test_database_defaults_do_not_change_results(phantoms, tmp_path):
    phantoms.index(write_phantom_series(tmp_path / "first", 1, StudyDate="20200102"))
    expected = phantoms.model.list(), phantoms.find(touches=(0, 1)), phantoms.stored_location(4)
    for setting in (
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = iso_8601",
        "client_encoding = LATIN1",
        "extra_float_digits = -10",
        "default_transaction_isolation = serializable",
    ):
        execute_sql(phantoms.url, f"ALTER DATABASE {{database}} SET {setting}")
    with ctloc_db.connect() as client:
        assert (client.model.list(), client.find(touches=(0, 1)), client.stored_location(4)) == expected
        assert client.index(write_phantom_series(tmp_path / "胸部", 2))[0].ok
        client.index(write_phantom_series(tmp_path / "腹部", 3), queue=True)
        query_rows(client, "UPDATE procrastinate_jobs SET scheduled_at = now()")  # the worker parses it
        client.worker(until_idle=True)
        assert [job.state for job in client.jobs.list()] == ["done"]
        assert client.volumes()[-1].location == str(tmp_path / "腹部")
        with client._context.database.transaction() as connection:
            assert connection.execute("SHOW transaction_isolation").fetchone() == ("read committed",)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_connect_rejects_and_names_unsupported_encoding(postgres, encoding):
    options = f"TEMPLATE template0 ENCODING {encoding} LOCALE_PROVIDER libc LOCALE 'C'"
    execute_sql(postgres.url, f"CREATE DATABASE {encoding} {options}")
    with pytest.raises(CtlocError, match=f"{encoding}.*UTF8"):
        ctloc_db.connect(postgres.url.replace("/ctloc?", f"/{encoding.lower()}?", 1))
    execute_sql(postgres.url, f"DROP DATABASE {encoding} WITH (FORCE)")


@pytest.mark.parametrize("schema", ["ctloc", '"Vector Extensions"'])
def test_restore_supports_any_pgvector_schema(phantoms, database_url, tmp_path, schema):
    execute_sql(database_url, f"CREATE SCHEMA {schema}; CREATE EXTENSION vector SCHEMA {schema}")
    execute_sql(database_url, f"CREATE TABLE public.unrelated AS SELECT '[1]'::{schema}.vector AS embedding")
    with ctloc_db.connect(database_url, starter=False) as client:
        fill_with_phantoms(client, tmp_path)
        # The path resembles SQL, which the restore must not rewrite in row data.
        scan = write_phantom_series(tmp_path / "a public.vector NOT NULL", 1)
        client.index(scan)
        expected = client.volumes(), client.locate(scan)
        client.db.backup(tmp_path / "from-schema")
        for target, name in ((client, "from-schema"), (phantoms, "from-schema"), (client, "from-public")):
            target.db.restore(tmp_path / name, replace=True)
            assert (target.volumes(), target.locate(scan)) == expected
            if target is phantoms:
                phantoms.db.backup(tmp_path / "from-public")
        assert query_rows(client, "SELECT embedding::text FROM unrelated") == [("[1]",)]


def test_backup_and_restore_succeed_through_session_pooler(phantoms, tmp_path):
    expected = phantoms.volumes()
    phantoms.close()
    with run_pgbouncer(phantoms.url, pool_mode="session") as url, ctloc_db.connect(url) as client:
        client.db.backup(tmp_path / "backup")
        client.index(write_phantom_series(tmp_path / "later", 1))
        client.db.restore(tmp_path / "backup", replace=True)
        assert client.volumes() == expected


def test_restore_sets_vacuum_index_cleanup_for_the_target_pgvector(phantoms, tmp_path):
    query = "SELECT reloptions FROM pg_class WHERE relname IN ('atlas_vectors_1', 'archive_vectors_1')"
    expected = query_rows(phantoms, query)
    other_value = "auto" if expected[0] == (["vacuum_index_cleanup=off"],) else "off"
    for table in ("atlas_vectors_1", "archive_vectors_1"):
        query_rows(phantoms, f"ALTER TABLE {table} SET (vacuum_index_cleanup = {other_value})")
    phantoms.db.backup(tmp_path / "backup")
    phantoms.db.restore(tmp_path / "backup", replace=True)
    assert query_rows(phantoms, query) == expected


@pytest.mark.parametrize(("version", "is_parallel"), [("0.8.1", False), ("0.8.2", True), ("0.10.0", True)])
def test_index_builds_are_parallel_only_from_pgvector_0_8_2(empty_client, version, is_parallel):
    query_rows(empty_client, "UPDATE pg_extension SET extversion = %s WHERE extname = 'vector'", version)
    with empty_client._context.database.connect() as connection:
        (worker_count,) = connection.execute("SHOW max_parallel_maintenance_workers").fetchone()
    assert (worker_count != "0") == is_parallel
