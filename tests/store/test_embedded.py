import os
import pwd
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

from ctloc_db.errors import UnavailableError
from ctloc_db.store.embedded import EmbeddedServer, address, programs
from ctloc_db.store.embedded.home import get_default_home

START_SCRIPT = (
    "import sys; from ctloc_db.store.embedded import EmbeddedServer; EmbeddedServer(sys.argv[1]).start()"
)
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes accounts, which needs root")


@pytest.fixture
def server_factory():
    servers = []

    def create_server(home):
        servers.append(EmbeddedServer(home, durable=False))
        return servers[-1]

    yield create_server
    for server in servers:
        server.stop()
        shutil.rmtree(server.directory, ignore_errors=True)


@pytest.fixture(scope="module")
def _module_server(tmp_path_factory):
    server = EmbeddedServer(tmp_path_factory.mktemp("server"), durable=False)
    yield server
    server.stop()
    shutil.rmtree(server.home)


@pytest.fixture
def server(_module_server):
    _module_server.start()
    return _module_server


def query_scalar(server, statement):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def read_pid(server):
    return int((server.data_directory / "postmaster.pid").read_text().split()[0])


def test_default_home_reads_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CTLOC_HOME", "here")
    assert get_default_home() == tmp_path / "here"
    monkeypatch.setenv("CTLOC_HOME", "")
    assert get_default_home().name == "ctloc"


def test_url_is_running_and_stop_create_no_files(tmp_path):
    server = EmbeddedServer(tmp_path / "home")
    assert server.url.startswith("postgresql://")
    assert not server.is_running()
    server.stop()
    assert not server.home.exists()


def test_import_loads_no_heavy_library():
    code = "import sys, ctloc_db.store.embedded; sys.exit('rattler' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_server_provides_pgvector_and_psql(server):
    query_scalar(server, "CREATE EXTENSION IF NOT EXISTS vector")
    query = "SELECT '[1,0]'::vector <=> '[0,1]'"
    assert subprocess.check_output([server.get_program_path("psql"), "-XAtc", query, server.url]) == b"1\n"


def test_start_is_idempotent_and_restart_preserves_data(server):
    query_scalar(server, "CREATE TABLE persisted AS SELECT 7 AS value")
    pid = read_pid(server)
    server.start()
    assert read_pid(server) == pid
    server.stop()
    assert not server.is_running()
    server.start()
    assert query_scalar(server, "SELECT value FROM persisted") == 7


def test_server_is_accessible_only_to_owner(server):
    assert query_scalar(server, "SHOW listen_addresses") == ""
    for path in (server.directory, server.data_directory, server.data_directory / address.SOCKET_NAME):
        assert stat.S_IMODE(path.stat().st_mode) == 0o700


def test_log_omits_statements_and_values(server):
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute("CREATE TEMP TABLE paths (path text PRIMARY KEY)")
        for statement in ("INSERT INTO paths VALUES (%(path)s), (%(path)s)", "SELECT %(path)s::text::int"):
            with pytest.raises(psycopg.Error):
                connection.execute(statement, {"path": "/scans/private-name"})
    assert "private-name" not in server.log_path.read_text()


def test_server_recovers_from_crash_with_reused_pid(server):
    query_scalar(server, "SET synchronous_commit = on; CREATE TABLE before_crash AS SELECT 8 AS value")
    user_options = {"user": server.data_directory.stat().st_uid} if os.geteuid() == 0 else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd="/", **user_options) as unrelated_process:
        pid = read_pid(server)
        os.kill(pid, signal.SIGKILL)
        while server.is_running():
            time.sleep(0.01)
        for name in ("postmaster.pid", f"{address.SOCKET_NAME}.lock"):
            path = server.data_directory / name
            path.write_text(path.read_text().replace(str(pid), str(unrelated_process.pid), 1))
        server.stop()
        server.start()
        assert query_scalar(server, "SELECT value FROM before_crash") == 8
        assert unrelated_process.poll() is None


def test_start_recreates_dropped_database(server):
    with psycopg.connect(server.url, dbname="postgres", autocommit=True) as connection:
        connection.execute("DROP DATABASE ctloc WITH (FORCE)")
    server.start()
    assert query_scalar(server, "SELECT current_database()") == "ctloc"


def test_server_starts_from_copied_home(server, server_factory, tmp_path):
    query_scalar(server, "CREATE TABLE copied AS SELECT 9 AS value")
    server.stop()
    copy = server_factory(shutil.copytree(server.home, tmp_path / "copy"))
    copy.data_directory.chmod(0o755)
    copy.start()
    assert query_scalar(copy, "SELECT value FROM copied") == 9


def test_server_starts_in_long_special_path_under_private_directory(server_factory, tmp_path):
    tmp_path.chmod(0o700)
    server = server_factory(tmp_path / ("long " * 40) / "é, 100% '$HOME' & \"more\"?")
    (server.directory / "new-interrupted" / "base").mkdir(parents=True)
    server.start()
    assert (server.data_directory / query_scalar(server, "SELECT pg_relation_filepath('pg_class')")).is_file()
    assert not (server.directory / "new-interrupted").exists()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_concurrent_starts_share_server_that_inherits_no_pipes(server_factory, tmp_path):
    server = server_factory(tmp_path)
    command = [sys.executable, "-c", START_SCRIPT, tmp_path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
    for process in processes:
        _, stderr = process.communicate(timeout=300)
        assert process.returncode == 0, stderr
    assert query_scalar(server, "SHOW fsync") == "on"


@requires_root
def test_unprivileged_user_runs_server_and_cannot_access_root_server(server, server_factory):
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        # The uid changes after the imports, since only root may be able to read this Python installation.
        code = f"""
import os, fcntl, filelock, psycopg
from ctloc_db.store.embedded import EmbeddedServer
root_server = EmbeddedServer({str(server.home)!r})
root_server.start()
url = root_server.url
os.environ["CTLOC_CACHE"] = str(root_server.get_program_path("psql").parents[2])
os.setgid({nobody.pw_gid}); os.setuid({nobody.pw_uid})
user_server = EmbeddedServer({home!r}, durable=False)
user_server.start()
print(psycopg.connect(user_server.url).execute("SELECT 'connected'").fetchone()[0])
user_server.stop()
try: psycopg.connect(url)
except psycopg.OperationalError as error: print(error)
"""
        output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.startswith("connected\n")
    assert "Permission denied" in output


def test_socket_address_rejects_world_writable_link_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(address, "LINKS_PARENT", tmp_path)
    directory = tmp_path / f"ctloc-{os.geteuid()}"
    directory.mkdir()
    directory.chmod(0o777)
    with pytest.raises(UnavailableError, match="must be a directory that you own"):
        address.get_socket_directory(Path("/long" * 40))


def test_start_rejects_and_preserves_data_of_other_major_version(tmp_path):
    server = EmbeddedServer(tmp_path)
    server.data_directory.mkdir(parents=True)
    (server.data_directory / "PG_VERSION").write_text("12\n")
    with pytest.raises(UnavailableError, match="PostgreSQL 12"):
        server.start()
    assert [path.name for path in server.data_directory.iterdir()] == ["PG_VERSION"]


def test_start_reports_home_that_is_file(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(UnavailableError, match="Set CTLOC_HOME"):
        EmbeddedServer(tmp_path / "home").start()


@requires_root
def test_root_cache_is_readable_regardless_of_umask(tmp_path):
    previous_umask = os.umask(0o077)
    try:
        programs._make_writable_cache(tmp_path / "one" / "two")
    finally:
        os.umask(previous_umask)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in (".", "one", "one/two")]
    assert modes == [0o700, 0o755, 0o755]


def test_start_ignores_partial_installation_and_reports_network_failure(server, monkeypatch, tmp_path):
    partial_prefix = tmp_path / "cache" / server.get_program_path("psql").parents[1].name
    (partial_prefix / "bin").mkdir(parents=True)
    (partial_prefix / "bin" / "postgres").touch()
    monkeypatch.setenv("CTLOC_CACHE", str(partial_prefix.parent))
    with socket.socket() as refusing_proxy:
        refusing_proxy.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{refusing_proxy.getsockname()[1]}")
        with pytest.raises(UnavailableError, match=r"needs the network.*CTLOC_DATABASE_URL"):
            EmbeddedServer(tmp_path / "home").start()
    assert not (partial_prefix / programs.COMPLETION_MARKER).exists()


def test_database_copy_is_independent_of_template(postgres, database_url):
    with psycopg.connect(database_url) as connection:
        connection.execute("CREATE TABLE numbers AS SELECT 1 AS value")
    for _ in range(2):
        with postgres.create_database(source_url=database_url) as url, psycopg.connect(url) as connection:
            assert connection.execute("UPDATE numbers SET value = value + 1 RETURNING value").fetchone() == (
                2,
            )
