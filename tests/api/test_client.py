"""Every method and command accepts the same volume references."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest

import ctloc_db
from ctloc_db import RefusalError, UsageError
from tests.support.ingestion import LANDMARKS, write_phantom_series
from tests.support.phantom import make_phantom

REFERENCE_FACTORIES = {
    "id": lambda scan: scan.id,
    "numpy": lambda scan: np.int64(scan.id),
    "text": lambda scan: str(scan.id),
    "id:text": lambda scan: f"id:{scan.id}",
    "ingested": lambda scan: scan.ingested,
    "match": lambda scan: scan.client.find(touches=(0, 1), after=scan.id - 1)[0],
    "listed": lambda scan: scan.client.volumes("archive")[0],
    "path": lambda scan: scan.directory,
    "path-text": lambda scan: str(scan.directory),
    "datasets": lambda scan: [pydicom.dcmread(file) for file in scan.directory.iterdir()],
    "volume": lambda scan: scan.client.open_volume(scan.id),
}


@pytest.fixture
def scan(phantoms, tmp_path):
    """The only archive volume, with 9 slices. The atlas volumes have 12."""
    directory = write_phantom_series(tmp_path / "scan", slices=9)
    (ingested,) = phantoms.index(directory)
    return SimpleNamespace(client=phantoms, directory=directory, ingested=ingested, id=ingested.volume)


@pytest.mark.parametrize("reference_type", REFERENCE_FACTORIES)
def test_methods_accept_all_reference_types(scan, reference_type, tmp_path):
    client, reference = scan.client, REFERENCE_FACTORIES[reference_type](scan)
    counts = [
        len(client.locate(reference)[0].slices),
        len(client.locate([reference, reference])[1].slices),
        len(client.view(reference).volume),
        len(client.open_volume(reference)),
        len(client.stored_location(reference).slices),
        len(client.align(reference, reference).slices),
        client.fetch(reference, range=(0, 1), out=tmp_path / "a")[0].volume_slice_count,
        client.fetch([reference], like=reference, out=tmp_path / "b")[0].volume_slice_count,
    ]
    assert counts == [9] * len(counts)
    assert client.find(like=reference)
    assert [(result.status, result.volume) for result in client.add(reference, landmarks={0.6: 0})] == [
        ("added", scan.id)
    ]
    assert client.forget(reference).volumes == [scan.id]


@pytest.mark.parametrize("reference_type", ["text", "id:text", "path-text"])
def test_commands_accept_all_reference_types(scan, reference_type, ctloc, tmp_path):
    reference, table = REFERENCE_FACTORIES[reference_type](scan), tmp_path / "table.csv"
    table.write_text("position,z_mm\n0.6,0")

    def run_json_command(*command):
        status, stdout, _ = ctloc(*command, "--json")
        assert status == 0
        return json.loads(stdout.splitlines()[0])

    assert (
        len(run_json_command("locate", reference)["slices"])
        == len(run_json_command("align", reference, reference)["slices"])
        == 9
    )
    assert run_json_command("find", "--like", reference)["distance"] >= 0
    assert (
        run_json_command("fetch", reference, "--like", reference, "--out", tmp_path / "out")["volume"]
        == scan.id
    )
    assert run_json_command("add", reference, "--landmarks", table)["volume"] == scan.id
    assert run_json_command("forget", reference)["volumes"] == [scan.id]


def test_ambiguous_numeric_reference_resolves_per_method(scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client, reference = scan.client, str(scan.id)
    write_phantom_series(tmp_path / reference, seed=1)
    assert [len(location.slices) for location in client.locate(reference, f"id:{reference}")] == [12, 9]
    with pytest.raises(UsageError, match="both a stored volume and a path"):
        client.fetch(reference, range=(0, 1), out="out")
    assert client.add(reference, landmarks=LANDMARKS)[0].volume != scan.id
    assert client.forget(reference).volumes == [scan.id]


def test_forget_with_invalid_reference_removes_nothing(scan, tmp_path):
    client, expected_volumes = scan.client, scan.client.volumes()
    single_file = shutil.copy(next(scan.directory.iterdir()), tmp_path / "part.dcm")
    for reference in ("64x", single_file, write_phantom_series(tmp_path / "other", seed=1)):
        with pytest.raises(RefusalError):
            client.forget(scan.id, reference)
    for reference in (
        True,
        1.0,
        make_phantom(),
        *client.index(tmp_path / "absent"),
        client.stored_location(scan.id),
    ):
        with pytest.raises(UsageError):
            client.forget(scan.id, reference)
    assert client.volumes() == expected_volumes


def test_exported_names_exist():
    assert all(getattr(ctloc_db, name).__name__ == name for name in ctloc_db.__all__)
