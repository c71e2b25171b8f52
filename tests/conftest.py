"""Fixtures that the whole suite shares."""

import gc
import os
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psycopg
import pytest
from hypothesis import settings
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

import ctloc_db
from ctloc_db.store.embedded import EmbeddedServer
from ctloc_db.store.embedded.programs import MAJOR_VERSION
from tests.support.ingestion import fill_with_phantoms
from tests.support.phantom import make_nifti, make_phantom
from tests.support.torso import fill_with_torsos, write_scans

PATIENT_KEY = "0123456789abcdef" * 4

settings.register_profile("ctloc", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("ctloc")


@pytest.fixture(scope="session")
def shared():
    """The directory of real scans beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "corpus").is_dir():
        abort = pytest.fail if os.environ.get("CI") else pytest.skip
        abort("needs the real scans in ../shared")
    return directory


def pytest_addoption(parser):
    parser.addoption(
        "--postgres",
        choices=["embedded", "container"],
        default="embedded",
        help="run the tests on the embedded server, or on the pgvector image (needs Docker)",
    )
    parser.addoption("--skipped-to", type=Path, help="write the ids of the skipped tests to this file")


def pytest_collection_finish():
    gc.freeze()  # the garbage collector would otherwise rescan every collected test and module


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--skipped-to"):
        reports = terminalreporter.stats.get("skipped", [])
        path.write_text("".join(f"{node_id}\n" for node_id in sorted({report.nodeid for report in reports})))


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Isolates the tests from the developer's ctloc home and database."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CTLOC_") and name != "CTLOC_CACHE"]:
            patch.delenv(name)
        patch.setenv("CTLOC_HOME", str(home))
        patch.setenv("CTLOC_PATIENT_KEY", PATIENT_KEY)
        yield
    EmbeddedServer(home).stop()


class Postgres:
    """A server on which tests create temporary databases."""

    def __init__(self, url):
        self.url = url

    @contextmanager
    def create_database(self, source_url=None):
        """The URL of a new database: empty, or a copy of the database at `source_url`."""
        name = f"test_{uuid.uuid4().hex}"
        template = conninfo_to_dict(source_url)["dbname"] if source_url else "template1"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        yield self.url.replace("/ctloc?", f"/{name}?", 1)
        self._execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    def _execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)


@pytest.fixture(scope="session")
def postgres(request, tmp_path_factory):
    """A real PostgreSQL server with pgvector. Each pytest-xdist worker has its own."""
    if request.config.getoption("--postgres") == "container":
        from testcontainers.postgres import PostgresContainer

        with PostgresContainer(f"pgvector/pgvector:pg{MAJOR_VERSION}", dbname="ctloc", driver=None) as image:
            yield Postgres(f"{image.get_connection_url()}?sslmode=disable")
    else:
        server = EmbeddedServer(tmp_path_factory.mktemp("server"), durable=False)
        server.start()
        yield Postgres(server.url)
        server.stop()
        shutil.rmtree(server.home)


@pytest.fixture
def database_url(postgres):
    """A new, empty database."""
    with postgres.create_database() as url:
        yield url


@pytest.fixture(scope="session")
def empty_template(postgres):
    """A migrated database without the starter atlas, to be copied and never changed."""
    with postgres.create_database() as url:
        with ctloc_db.connect(url, starter=False):
            pass
        yield url


@pytest.fixture(scope="session")
def starter_template(postgres):
    """A migrated database with the starter atlas, to be copied and never changed."""
    with postgres.create_database() as url:
        with ctloc_db.connect(url, starter=True):
            pass
        yield url


@contextmanager
def _connect_to_copy(postgres, template, monkeypatch, home, *, starter):
    with postgres.create_database(source_url=template) as url:
        monkeypatch.setenv("CTLOC_DATABASE_URL", url)
        monkeypatch.setenv("CTLOC_HOME", str(home))
        monkeypatch.setenv("CTLOC_STARTER", str(int(starter)))
        with ctloc_db.connect(url, starter=starter) as client:
            yield client


@pytest.fixture
def client(postgres, starter_template, monkeypatch, tmp_path_factory):
    """A client of a new database that holds the starter atlas. Commands use the same database."""
    home = tmp_path_factory.mktemp("home")
    with _connect_to_copy(postgres, starter_template, monkeypatch, home, starter=True) as connected:
        yield connected


@pytest.fixture
def empty_client(postgres, empty_template, monkeypatch, tmp_path_factory):
    """Like `client`, without the starter atlas."""
    home = tmp_path_factory.mktemp("home")
    with _connect_to_copy(postgres, empty_template, monkeypatch, home, starter=False) as client:
        yield client


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def ctloc(capsys):
    """Runs the command in this process: `status, stdout, stderr = ctloc("locate", path)`."""
    from ctloc_db.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def phantom_template(postgres, empty_template, tmp_path_factory):
    with postgres.create_database(source_url=empty_template) as url:
        with ctloc_db.connect(url, starter=False) as client:
            fill_with_phantoms(client, tmp_path_factory.mktemp("atlas"))
        yield url


@pytest.fixture
def phantoms(postgres, phantom_template, monkeypatch, tmp_path_factory):
    """A client of a new database whose default model, `paper`, is fitted on phantoms. Commands use it too."""
    with postgres.create_database(source_url=phantom_template) as url:
        monkeypatch.setenv("CTLOC_DATABASE_URL", url)
        monkeypatch.setenv("CTLOC_HOME", str(tmp_path_factory.mktemp("home")))
        with ctloc_db.connect() as client:
            yield client


@pytest.fixture(scope="session")
def torso_atlas(postgres, empty_template, tmp_path_factory):
    """The path of an atlas file of generated torsos from the ischium to C2. Its models find no organs."""
    directory = tmp_path_factory.mktemp("torsos")
    with (
        postgres.create_database(source_url=empty_template) as url,
        ctloc_db.connect(url, starter=False) as client,
    ):
        fill_with_torsos(client, directory)
        client.model.export(directory / "atlas.npz")
    return directory / "atlas.npz"


@pytest.fixture(scope="session")
def torso_template(postgres, empty_template, torso_atlas):
    with postgres.create_database(source_url=empty_template) as url:
        with ctloc_db.connect(url, starter=False) as client:
            client.model.import_(torso_atlas)
        yield url


@pytest.fixture
def torsos(postgres, torso_template, monkeypatch, tmp_path_factory):
    """Like `client`, with `torso_atlas` in place of the starter atlas."""
    home = tmp_path_factory.mktemp("home")
    with _connect_to_copy(postgres, torso_template, monkeypatch, home, starter=False) as client:
        yield client


@pytest.fixture(scope="session")
def torso_scans(tmp_path_factory):
    """A read-only directory with the DICOM series `chest`, `abdomen` and `pelvis` of generated torsos."""
    return write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """A landmark table of seven phantoms of six patients, whose levels differ a little."""
    directory = tmp_path_factory.mktemp("cohort")
    lines = ["scan,patient,landmark,z_mm"]
    for number, shift in enumerate(np.random.default_rng(0).uniform(-6, 6, 7)):
        make_nifti(make_phantom(30, 48 + 2 * number, seed=number), 5.0).to_filename(
            directory / f"scan-{number}.nii"
        )
        scan = f"scan-{number}.nii,Secret-{min(number, 5)}"
        lines += [f"{scan},t12,{20 + shift:.1f}", f"{scan},t8,{125 + shift:.1f}"]
    (directory / "landmarks.csv").write_text("\n".join(lines))
    return directory / "landmarks.csv"


@pytest.fixture
def write_cohort_table(cohort, tmp_path):
    """Writes a table of some of the cohort's scans: `write_cohort_table({0: "a patient's id"})`."""

    def write_table(patients):
        rows = [line.split(",") for line in cohort.read_text().splitlines()[1:]]
        lines = [
            f"{cohort.parent / scan},{patient},{landmark},{z_mm}"
            for number, patient in patients.items()
            for scan, _, landmark, z_mm in rows
            if scan == f"scan-{number}.nii"
        ]
        path = tmp_path / f"table-{len(list(tmp_path.iterdir()))}.csv"
        path.write_text("\n".join(["scan,patient,landmark,z_mm", *lines]))
        return path

    return write_table


@pytest.fixture
def sql():
    def run_query(client, statement, *values):
        with psycopg.connect(client.url, options="-c search_path=ctloc", row_factory=dict_row) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    return run_query
