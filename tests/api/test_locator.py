"""`Locator` returns the client's results without a database, also in child processes."""

import json
import os
import pickle
import subprocess
import sys

import pytest

import ctloc_db
from tests.support.ingestion import write_phantom_series
from tests.support.truth import get_slice_column

POOL_SCRIPT = """
import multiprocessing, sys, ctloc_db
if __name__ == "__main__":
    locator, scans = ctloc_db.Locator(), sys.argv[1:]
    expected = [[location] for location in locator.locate(scans)]
    assert all(location.ok for (location,) in expected)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            actual = pool.map(locator.locate, scans)
        assert actual == expected and actual[0][0].slices_in("l1") == expected[0][0].slices_in("l1")
    assert not {"psycopg", "sqlalchemy", "SimpleITK"} & set(sys.modules)
"""


def assert_locations_match(actual_locations, expected_locations):
    """The database sums in a different order, which can change the last digit."""
    for actual, expected in zip(actual_locations, expected_locations, strict=True):
        assert (actual.status, actual.model, actual.summary) == (
            expected.status,
            expected.model,
            expected.summary,
        )
        assert actual.organs.keys() == expected.organs.keys()
        for name in ("height_mm", "low_mm", "high_mm"):
            assert get_slice_column(actual, name) == pytest.approx(
                get_slice_column(expected, name), abs=0.11, nan_ok=True
            )


def test_locator_with_starter_atlas_matches_client(client, shared):
    scan, locator = shared / "dicom" / "abdomen-5mm", ctloc_db.Locator()
    scans = [scan, scan / "1-30.dcm", scan / "absent"]
    for options in ({}, {"each_slice": True}, {"model": "paper"}):
        assert_locations_match(locator.locate(scans, **options), client.locate(scans, **options))
    actual, expected = (api.locate(scans[1], neighbours=True)[0].slices[0] for api in (locator, client))
    assert [(neighbour.name, neighbour.slice_index) for neighbour in actual.neighbours] == [
        (neighbour.name, neighbour.slice_index) for neighbour in expected.neighbours
    ]


def test_locator_with_exported_atlas_matches_client(phantoms, tmp_path, monkeypatch):
    scan = write_phantom_series(tmp_path / "scan", 5)
    phantoms.model.export(tmp_path / "atlas.npz")
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(ctloc_db.Locator("atlas.npz"))
    monkeypatch.chdir(scan)
    assert len(pickled) < 500
    assert_locations_match(pickle.loads(pickled).locate(scan), phantoms.locate(scan))


def test_locator_supports_fork_and_spawn_without_writing_to_home(shared, tmp_path):
    (script := tmp_path / "script.py").write_text(POOL_SCRIPT)
    (home := tmp_path / "home").mkdir()
    scans = shared / "dicom" / "abdomen-5mm", min((shared / "dicom" / "chest-jpegls").iterdir())
    # Inherit no variables: one such as CI would suppress ONNX Runtime's telemetry files.
    environment = {"HOME": str(home), "CTLOC_HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script, *scans], env=environment, check=True, timeout=300)
    assert list(home.iterdir()) == []


def test_commands_with_atlas_option_need_no_database(ctloc, torso_atlas, torso_scans, tmp_path, monkeypatch):
    monkeypatch.setenv("CTLOC_HOME", "/dev/null/home")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").symlink_to(scan := torso_scans / "abdomen")
    status, _, stderr = ctloc("locate", scan)
    assert status == 1 and "--atlas starter" in stderr
    assert json.loads(ctloc("locate", "1", "--json", "--atlas", torso_atlas).stdout)["status"] == "located"
    for out, *selection_options in (("a", "--range", "l1:l2"), ("b", "--like", scan / "0021.dcm")):
        assert ctloc("fetch", scan, *selection_options, "--out", out, "--atlas", torso_atlas).status == 0
        assert 0 < len(list((tmp_path / out).iterdir())) < 20
    status, _, stderr = ctloc("locate", "2", "--atlas", torso_atlas)
    assert status == 2 and "name the scan itself" in stderr
    assert ctloc("locate", scan, "--atlas", torso_atlas, "--model", "mine").status == 2
    for atlas in ("absent.npz", scan / "0021.dcm"):
        status, _, stderr = ctloc("locate", scan, "--atlas", atlas)
        assert status == 1 and "atlas" in stderr
