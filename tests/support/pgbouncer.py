"""A real PgBouncer in front of a test's database. Debian package: `pgbouncer`."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.ingestion import wait_until
from tests.support.orthanc import find_free_port

PROGRAM = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"


@contextmanager
def run_pgbouncer(url, **settings):
    """The URL of the same database through the pooler."""
    if not Path(PROGRAM).exists():
        pytest.skip("needs pgbouncer")
    with psycopg.connect(url) as connection:
        info = connection.info
        host, port, target = info.host, info.port, f"dbname={info.dbname} user={info.user}"
        target += f" password={info.password}" if info.password else ""
    # PgBouncer refuses to run as root, and only the server's account can access the socket directory.
    directory = host if host.startswith("/") else "/"
    owner = Path(directory).stat().st_uid or 65534
    account = {"user": owner, "group": owner, "extra_groups": []} if os.geteuid() == 0 else {}
    host = "/proc/self/cwd" if account and directory == host else host
    address = "127.0.0.1", find_free_port()
    settings |= {"listen_addr": address[0], "listen_port": address[1], "auth_type": "any"}
    lines = ["[databases]", f"pooled = host={host} port={port} {target}", "[pgbouncer]", "unix_socket_dir ="]
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        print(
            *lines,
            *(f"{name} = {value}" for name, value in settings.items()),
            sep="\n",
            file=file,
            flush=True,
        )
        os.fchmod(file.fileno(), 0o644)
        process = subprocess.Popen([PROGRAM, file.name], cwd=directory, **account)
        try:
            wait_until(lambda: process.poll() is not None or is_listening(address), "pgbouncer")
            yield f"postgresql://ctloc@{address[0]}:{address[1]}/pooled"
        finally:
            process.kill()
            process.wait()


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
