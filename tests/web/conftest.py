from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import ctloc_db
from tests.support.serving import run_http_server


@pytest.fixture(scope="session")
def archive(postgres, torso_template, torso_scans, tmp_path_factory):
    """A client whose archive holds three generated series, and their ids. Tests do not change it."""
    home = tmp_path_factory.mktemp("home")
    with (
        postgres.create_database(source_url=torso_template) as url,
        ctloc_db.connect(url, home=home) as client,
    ):
        ids = {name: client.index(torso_scans / name)[0].volume for name in ("abdomen", "chest", "pelvis")}
        yield SimpleNamespace(client=client, **ids)


@pytest.fixture(scope="module")
def server(archive, tmp_path_factory):
    with run_http_server(archive.client, tmp_path_factory.mktemp("uploads")) as running_server:
        yield running_server


@pytest.fixture
def serve(tmp_path):
    """Starts a server for one test: `serve(client, upload_files=2)`."""
    with ExitStack() as servers:
        yield lambda client, **options: servers.enter_context(
            run_http_server(client, tmp_path / "uploads", **options)
        )
