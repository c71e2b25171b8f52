import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from alembic.script import ScriptDirectory

import ctloc_db
from ctloc_db.store.migrate import MIGRATIONS, get_latest_revision
from ctloc_db.store.schema import metadata
from tests.support.ingestion import query_rows

# Tables created by alembic, by procrastinate, and for each model.
UNDECLARED_TABLE_PATTERN = re.compile(r"alembic_version|procrastinate_.*|(atlas|archive)_vectors_\d+")
CONSTRAINTS_QUERY = """SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint
                 WHERE connamespace = current_schema()::regnamespace AND contype IN ('c', 'p')"""


def read_constraints(connection):
    return {
        row
        for row in connection.exec_driver_sql(CONSTRAINTS_QUERY)
        if not UNDECLARED_TABLE_PATTERN.fullmatch(row[0])
    }


def run_alembic(checkout, *arguments):
    command = [sys.executable, "-m", "alembic", *arguments]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


def test_migrations_and_schema_agree(empty_client):
    process = run_alembic(Path(__file__).parents[2], "check")
    assert process.returncode == 0, process.stdout + process.stderr
    with empty_client.db.engine().connect() as connection:
        # Alembic compares neither checks nor primary keys.
        expected = read_constraints(connection)
        connection.exec_driver_sql("CREATE SCHEMA declared; SET search_path = declared, public")
        metadata.create_all(connection, checkfirst=False)
        assert read_constraints(connection) == expected


def test_alembic_generates_migration_from_changed_declaration(phantoms, tmp_path):
    checkout = Path(__file__).parents[2]
    shutil.copy(checkout / "pyproject.toml", tmp_path)
    for directory in ("ctloc_db", "migrations"):
        shutil.copytree(checkout / directory, tmp_path / directory)
    with (tmp_path / "ctloc_db/store/schema/jobs.py").open("a") as file:
        file.write('followed.append_column(Column("note", JSONB))\n')
    process = run_alembic(tmp_path, "revision", "--autogenerate", "-m", "Add a note")
    assert process.returncode == 0, process.stderr
    migration_path = tmp_path / f"migrations/versions/{int(get_latest_revision()) + 1:04d}_add_a_note.py"
    assert re.findall(r"op\.(\w+)\(", migration_path.read_text()) == ["add_column"]
    assert run_alembic(tmp_path, "upgrade", "head").returncode == 0
    assert query_rows(phantoms, "SELECT note FROM followed") == []


def test_latest_revision_equals_alembic_head():
    assert ScriptDirectory(str(MIGRATIONS)).get_heads() == [get_latest_revision()]


def test_concurrent_connects_migrate_once_and_preserve_other_schemas(database_url):
    with psycopg.connect(database_url) as connection:
        connection.execute("CREATE TABLE volumes AS SELECT 'other application' AS owner")

    def list_volumes(_):
        with ctloc_db.connect(database_url, starter=False) as client:
            return client.volumes()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(list_volumes, range(2))) == [[], []]
    with psycopg.connect(database_url) as connection:
        assert connection.execute(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
        ).fetchall() == [("volumes",)]


def test_cli_rejects_newer_schema(empty_client, ctloc):
    with psycopg.connect(empty_client.url) as connection:
        connection.execute("UPDATE ctloc.alembic_version SET version_num = '9999'")
    status, _, stderr = ctloc("volumes")
    assert status == 1 and "Upgrade ctloc" in stderr


def test_unreachable_database_error_names_variable_and_omits_password(tmp_path):
    with pytest.raises(ctloc_db.UnavailableError, match="CTLOC_DATABASE_URL") as error:
        ctloc_db.connect(f"postgresql://ctloc:secret@/ctloc?host={tmp_path}")
    assert "secret" not in str(error.value)


def test_malformed_url_error_omits_password():
    with pytest.raises(ctloc_db.UsageError) as error:
        ctloc_db.connect("postgres:/user:secret@host")
    assert "secret" not in str(error.value)


def test_client_reconnects_after_backend_termination(empty_client):
    with psycopg.connect(empty_client.url) as connection:
        cursor = connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND application_name = 'ctloc'"
        )
        assert cursor.rowcount
    assert empty_client.volumes() == []
