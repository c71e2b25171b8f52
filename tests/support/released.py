"""Loads the databases in tests/store/released, without migrating them."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

import ctloc_db
from ctloc_db.store.embedded import EmbeddedServer
from tests.support.ingestion import fetch_files, query_rows

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "store/released"
BACKUP_ROOT = "/tmp/ctloc-0009"  # `ROOT` in make_0009.py


class Released:
    """Extracts the scans and home of schema `revision` into `root`, and loads its rows into `url`."""

    def __init__(self, revision, url, root):
        self.url, self.root = url, root
        with tarfile.open(ARCHIVE_DIRECTORY / f"{revision}.tar.gz") as archive:
            archive.extractall(root, filter="data")
        self.answers = json.loads((root / "answers.json").read_text().replace("@ROOT@", str(root)))
        get_program_path = EmbeddedServer(root).get_program_path
        if (backup := root / "site.dump").exists():
            command = [get_program_path("pg_restore"), "--no-owner", "--no-privileges", "--file=-", backup]
            sql = subprocess.check_output(command, text=True).replace(BACKUP_ROOT, str(root))
            query_rows(self, "CREATE EXTENSION vector SCHEMA public")
        else:
            sql = (root / "dump.sql").read_text().replace("@ROOT@", str(root))
        psql = [get_program_path("psql"), "--quiet", "--variable=ON_ERROR_STOP=1", url]
        subprocess.run(psql, input=sql, text=True, check=True, capture_output=True)

    def count_rows(self, tables):
        return {table: query_rows(self, f"SELECT count(*) FROM {table}")[0][0] for table in tables}

    def connect(self):
        return ctloc_db.connect(self.url, home=self.root / "home")

    def assert_answers_are_kept(self, client):
        """Compares `client`'s answers with the release's, then runs the release's waiting job."""
        answers = self.answers
        expected = [
            {key: value for key, value in old.items() if key != "patient"} for old in answers["volumes"]
        ]
        for old in expected:  # those releases named L3 although the scans end below it
            old["summary"] = old["summary"].replace("L3 to L5", "L4 to L5")
        assert select_keys(map(vars, client.volumes()), expected) == expected
        for volume, slices in answers["slices"].items():
            assert select_keys(client.stored_location(int(volume)).as_dict()["slices"], slices) == slices
            assert isinstance(fetch_files(client, int(volume)), set)
        located = client.locate(self.root / "waiting")[0].slices
        assert [located_slice.height_mm for located_slice in located] == pytest.approx(
            [located_slice["height_mm"] for located_slice in answers["located"]], abs=0.2
        )
        assert select_keys(client.runs.summary(1), answers["summary"]) == answers["summary"]
        assert [[job.job, job.state, job.source] for job in client.jobs.list()] == answers["jobs"]
        client.worker(until_idle=True)
        assert client.volumes()[-1].location == str(self.root / "waiting")


def select_keys(actual, expected):
    """Each dictionary of `actual`, with only the keys of its counterpart in `expected`."""
    return [{key: after[key] for key in before} for after, before in zip(actual, expected, strict=True)]
