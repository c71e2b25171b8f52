"""The views, functions and triggers in ctloc_db/store/sql."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

import ctloc_db
from ctloc_db.store import definitions
from tests.support.ingestion import query_rows
from tests.support.released import Released

# Vector partitions are created for each model, so they count as data.
RELATIONS = r"""(SELECT * FROM pg_class WHERE relnamespace = 'ctloc'::regnamespace
                 AND relname !~ '^(atlas|archive)_vectors_\d') AS relation"""
CATALOG_QUERIES = {
    "relations": f"""SELECT relname, relkind, reloptions::text, obj_description(oid, 'pg_class')
                     FROM {RELATIONS}""",
    "columns": f"""
        SELECT relname, attname, rank() OVER (PARTITION BY relname ORDER BY attnum),
               format_type(atttypid, atttypmod), attnotnull, attidentity, pg_get_expr(adbin, adrelid)
        FROM {RELATIONS} JOIN pg_attribute ON attrelid = relation.oid AND attnum > 0 AND NOT attisdropped
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)""",
    "indexes": f"SELECT pg_get_indexdef(oid) FROM {RELATIONS} WHERE relkind IN ('i', 'I')",
    "constraints": f"""SELECT relname, conname, pg_get_constraintdef(pg_constraint.oid)
                       FROM {RELATIONS} JOIN pg_constraint ON conrelid = relation.oid""",
    "views": f"SELECT relname, pg_get_viewdef(oid) FROM {RELATIONS} WHERE relkind = 'v'",
    "functions": """SELECT pg_get_functiondef(oid), proacl::text FROM pg_proc
                    WHERE pronamespace = 'ctloc'::regnamespace""",
    "triggers": f"""SELECT pg_get_triggerdef(pg_trigger.oid)
                    FROM {RELATIONS} JOIN pg_trigger ON tgrelid = relation.oid AND NOT tgisinternal""",
    "grants": f"""SELECT relname, grantee::regrole, privilege_type FROM {RELATIONS}, aclexplode(relacl)
                  WHERE grantee <> relowner""",
}


def read_catalog(client):
    return {kind: set(query_rows(client, query)) for kind, query in CATALOG_QUERIES.items()}


def assert_catalog_equals(client, expected):
    for kind, actual in read_catalog(client).items():
        assert actual, kind
        assert actual == expected[kind], kind


def invalidate_digest(client):
    query_rows(client, "UPDATE settings SET value = 'other' WHERE name = %s", definitions.DIGEST_SETTING)


def downgrade_definitions(client):
    query_rows(client, "CREATE OR REPLACE FUNCTION is_sharp(kernel text) RETURNS boolean RETURN false")
    invalidate_digest(client)


def has_current_definitions(client):
    return query_rows(client, "SELECT is_sharp('BONE')") == [(True,)]


def reconnect(url):
    with ctloc_db.connect(url, starter=False):
        pass


@pytest.fixture
def sql_directory(tmp_path, monkeypatch):
    """A copy of the SQL files, which replaces the package's."""
    directory = shutil.copytree(definitions._SQL_DIRECTORY, tmp_path / "sql")
    monkeypatch.setattr(definitions, "_SQL_DIRECTORY", directory)
    return directory


def add_archive_column(sql_directory):
    path = sql_directory / "archive.sql"
    path.write_text(path.read_text().replace("\nFROM volumes WHERE", ", manufacturer\nFROM volumes WHERE"))


@pytest.mark.parametrize("revision", ["0004", "0009"])
def test_upgraded_and_new_databases_have_identical_definitions(
    empty_client, database_url, tmp_path, monkeypatch, revision
):
    monkeypatch.delenv("CTLOC_PATIENT_KEY")
    released = Released(revision, database_url, tmp_path)
    query_rows(released, "SELECT grant_views('ctloc_reader')")  # dumps are loaded without their privileges
    query_rows(
        released,
        "CREATE VIEW public.report AS SELECT * FROM coverage WHERE extent && body_range('l4')",
    )
    expected = released.count_rows(["spans", "public.report"])
    assert all(expected.values())
    with released.connect() as upgraded:
        assert_catalog_equals(upgraded, read_catalog(empty_client))
        assert released.count_rows(expected) == expected


def test_sql_files_define_every_view_function_and_trigger(empty_client):
    expected = read_catalog(empty_client)
    statements = """
        SELECT format('DROP VIEW IF EXISTS %%I CASCADE', viewname) FROM pg_views WHERE schemaname = %s
        UNION ALL SELECT format('DROP FUNCTION IF EXISTS %%s CASCADE', oid::regprocedure) FROM pg_proc
        WHERE pronamespace = 'ctloc'::regnamespace AND proname !~ '^procrastinate_'"""
    query_rows(
        empty_client, ";".join(statement for (statement,) in query_rows(empty_client, statements, "ctloc"))
    )
    invalidate_digest(empty_client)
    reconnect(empty_client.url)
    assert_catalog_equals(empty_client, expected)


def test_new_column_preserves_user_views_and_privileges(empty_client, sql_directory):
    query_rows(
        empty_client,
        """CREATE VIEW public.report AS SELECT * FROM covering('chest') JOIN archive USING (volume_id);
           GRANT SELECT ON public.report, archive TO pg_monitor; REVOKE SELECT ON series FROM ctloc_reader""",
    )
    expected_grants = read_catalog(empty_client)["grants"]
    add_archive_column(sql_directory)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(reconnect, [empty_client.url] * 3))
    assert query_rows(empty_client, "SELECT manufacturer FROM archive") == []
    assert query_rows(empty_client, "TABLE public.report") == []
    assert query_rows(
        empty_client, "SELECT has_table_privilege('pg_monitor', 'public.report', 'SELECT')"
    ) == [(True,)]
    assert read_catalog(empty_client)["grants"] == expected_grants


def test_failed_definitions_roll_back_the_migrations(database_url, sql_directory):
    (sql_directory / "jobs.sql").write_text("TABLE missing_table")
    with pytest.raises(psycopg.errors.UndefinedTable):
        reconnect(database_url)
    with psycopg.connect(database_url) as connection:
        assert connection.execute("SELECT to_regclass('ctloc.volumes')").fetchone() == (None,)


def test_older_release_refuses_newer_definitions_and_their_backup(empty_client, tmp_path):
    query_rows(
        empty_client, "UPDATE settings SET value = '0.100.0' WHERE name = %s", definitions.RELEASE_SETTING
    )
    reconnect(empty_client.url)  # equal definitions are accepted from any release
    invalidate_digest(empty_client)
    with pytest.raises(ctloc_db.CtlocError, match=r"release 0\.100\.0.*Upgrade ctloc"):
        reconnect(empty_client.url)
    empty_client.db.backup(tmp_path / "dump")
    query_rows(empty_client, "DELETE FROM settings WHERE name = %s", definitions.RELEASE_SETTING)
    with pytest.raises(ctloc_db.CtlocError, match=r"Nothing was restored.*newer ctloc"):
        empty_client.db.restore(tmp_path / "dump")


def test_read_only_connections_leave_outdated_definitions_unchanged(empty_client):
    downgrade_definitions(empty_client)
    reconnect(make_conninfo(empty_client.url, options="-c role=ctloc_reader"))
    with pytest.raises(ctloc_db.CtlocError, match="primary"):
        reconnect(make_conninfo(empty_client.url, options="-c default_transaction_read_only=on"))
    assert not has_current_definitions(empty_client)


def test_restore_applies_current_definitions(empty_client, tmp_path):
    downgrade_definitions(empty_client)
    empty_client.db.backup(tmp_path / "dump")
    empty_client.db.restore(tmp_path / "dump")
    assert has_current_definitions(empty_client)


def test_alembic_upgrade_applies_current_definitions(empty_client):
    downgrade_definitions(empty_client)
    command = [sys.executable, "-m", "alembic", "upgrade", "head"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert has_current_definitions(empty_client)
