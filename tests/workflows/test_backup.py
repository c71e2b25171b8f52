import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

import ctloc_db
from tests.support.ingestion import fetch_files, query_rows, read_file_set, wait_until, write_phantom_series


@pytest.fixture
def backup(phantoms, ctloc, tmp_path):
    phantoms.index(write_phantom_series(tmp_path / "scan", PatientID="a", StudyDate="20200101"))
    status, _, stderr = ctloc("db", "backup", tmp_path / "backup")
    assert status == 0 and "patient key" in stderr and "inbox" in stderr
    return tmp_path / "backup"


def test_backup_restores_into_other_database(phantoms, backup, database_url, ctloc, monkeypatch, tmp_path):
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert ctloc("db", "backup", backup).status == ctloc("db", "backup", backup / "x").status == 1
    monkeypatch.setenv("CTLOC_DATABASE_URL", database_url)
    with monkeypatch.context() as patch:
        patch.delenv("CTLOC_PATIENT_KEY")
        status, stdout, stderr = ctloc("db", "restore", backup)
    assert (status, stdout) == (0, "Restored 3 atlas and 1 archive volumes.\n")
    assert "lacks the database's patient key" in stderr
    with ctloc_db.connect() as restored:
        assert restored.find(patient="a") == phantoms.find(patient="a") != []
        assert restored.locate(tmp_path / "scan") == phantoms.locate(tmp_path / "scan")
        assert restored.index(write_phantom_series(tmp_path / "more", seed=1))[0].volume > 4
    with psycopg.connect(database_url) as connection:
        connection.execute("SET ROLE ctloc_reader")
        assert connection.execute("SELECT count(study_date) FROM ctloc.series").fetchall() == [(1,)]


def test_restore_requires_replace_and_valid_backup(phantoms, backup, tmp_path):
    phantoms.index(write_phantom_series(tmp_path / "later", seed=1))
    before, backup_bytes = phantoms.volumes(), backup.read_bytes()
    query_rows(phantoms, "UPDATE alembic_version SET version_num = 'x' || version_num")
    phantoms.db.backup(tmp_path / "newer")
    query_rows(phantoms, "UPDATE alembic_version SET version_num = substr(version_num, 2)")
    (tmp_path / "truncated").write_bytes(backup_bytes[:-2000])
    (tmp_path / "text").write_text("DROP SCHEMA ctloc CASCADE; COMMIT;")
    for name, replace, expected_message in [
        ("backup", False, "--replace"),
        ("truncated", True, "damaged"),
        ("text", True, "not a ctloc backup"),
        ("newer", True, "newer ctloc"),
        ("absent", True, "no such"),
    ]:
        with pytest.raises(ctloc_db.CtlocError, match=expected_message):
            phantoms.db.restore(tmp_path / name, replace=replace)
        assert phantoms.volumes() == before
    with ctloc_db.connect(), pytest.raises(ctloc_db.CtlocError, match="Another ctloc"):
        phantoms.db.restore(backup, replace=True)
    phantoms.db.restore(backup, replace=True)
    assert phantoms.volumes() == before[:-1]


def test_restore_never_reuses_volume_ids(phantoms, backup, database_url, tmp_path):
    volume_ids = [phantoms.index(write_phantom_series(tmp_path / "bob", seed=1))[0].volume]
    phantoms.close()
    # Over the same database, into a new one that cannot see the lost sequence, and back again.
    for seed, url in enumerate([phantoms.url, database_url, phantoms.url], 2):
        with ctloc_db.connect(url, starter=False) as client:
            client.db.restore(backup, replace=True)
            volume_ids.append(client.index(write_phantom_series(tmp_path / str(seed), seed))[0].volume)
            with pytest.raises(ctloc_db.CtlocError, match="no volume"):
                client.forget(volume_ids[-2])
            assert fetch_files(client, volume_ids[-1]) == read_file_set(tmp_path / str(seed))
            assert volume_ids[-1] in [match.volume for match in client.find(like=4)]
    assert volume_ids == sorted(set(volume_ids)) and volume_ids[-1] < 10**11


def test_restore_keeps_sequence_ahead_of_clock(phantoms, backup, database_url, tmp_path):
    query_rows(phantoms, "SELECT setval('volumes_id_seq', %s)", 10**12)
    phantoms.db.restore(backup, replace=True)
    assert phantoms.index(write_phantom_series(tmp_path / "same", seed=1))[0].volume > 10**12
    phantoms.db.backup(tmp_path / "second-backup")
    with ctloc_db.connect(database_url, starter=False) as client:
        client.db.restore(tmp_path / "second-backup")
        assert client.index(write_phantom_series(tmp_path / "new", seed=2))[0].volume > 10**12


@contextmanager
def start_blocked_backup(client, file):
    """Yields the process of `ctloc db backup` and its `pg_dump`'s id, while a table lock blocks the dump."""
    command = [sys.executable, "-m", "ctloc_db", "db", "backup", file]
    with psycopg.connect(client.url) as connection:
        connection.execute("LOCK ctloc.volumes")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: query_rows(client, "SELECT 1 FROM pg_locks WHERE NOT granted"), "pg_dump")
            yield process, int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


def test_killed_backup_leaves_no_file(phantoms, tmp_path):
    with start_blocked_backup(phantoms, tmp_path / "backup") as (process, _):
        process.kill()
    assert list(tmp_path.iterdir()) == []


def test_failed_backup_reports_cause(phantoms, tmp_path):
    with start_blocked_backup(phantoms, tmp_path / "backup") as (process, dump_pid):
        os.kill(dump_pid, signal.SIGKILL)
        assert "No backup was written. pg_dump ended on signal 9" in process.communicate()[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (1, [])
