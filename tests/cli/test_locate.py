import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from ctloc_db.imaging.read import get_example_path
from tests.support.ingestion import truncate_file, write_phantom_series
from tests.support.phantom import make_nifti, make_phantom, write_series
from tests.support.torso import generate_scan


def test_example_table_reports_head(client, ctloc):
    status, stdout, _ = ctloc("locate", "--example")
    assert status == 0 and ": head" in stdout and "90% interval" in stdout


def test_json_has_one_line_per_volume_in_input_order(torsos, ctloc, torso_scans, tmp_path):
    chest, mr = f"{torso_scans}/chest/", write_series(tmp_path, make_phantom(2), Modality="MR")
    status, stdout, _ = ctloc("locate", "--json", "--model", "paper", "--each-slice", chest, mr)
    located, skipped = map(json.loads, stdout.splitlines())
    assert status == 0
    assert located.items() >= {"source": chest, "status": "located", "reason": None, "model": "paper"}.items()
    assert located["regions"] == ["chest", "abdomen"]
    assert [located_slice["z_mm"] for located_slice in located["slices"]] == list(range(-1132, -837, 3))
    for located_slice in located["slices"]:
        assert located_slice["low_mm"] <= located_slice["height_mm"] <= located_slice["high_mm"]
        assert located_slice["height_mm"] == pytest.approx(1700 * located_slice["position"], abs=0.1)
    assert (
        skipped.items() >= {"source": str(mr), "status": "skipped", "reason": "not-ct", "slices": []}.items()
    )


def test_scans_in_one_directory_have_distinct_locations(torsos, ctloc, tmp_path):
    paths = [str(tmp_path / f"{name}.nii") for name in ("abdomen", "pelvis")]
    for path in paths:
        make_nifti(generate_scan(Path(path).stem)[0]).to_filename(path)
    assert [line for line in ctloc("locate", tmp_path).stdout.splitlines() if line[:1] == "/"] == paths
    lines = map(json.loads, ctloc("locate", tmp_path, "--json").stdout.splitlines())
    assert [(line["source"], line["location"]) for line in lines] == [(str(tmp_path), path) for path in paths]


def test_chest_includes_lung_bases_and_cut_organs_are_not_whole(client, ctloc, shared, tmp_path):
    """The network has not seen these patients."""
    chest, abdomen = shared / "dicom/chest-jpegls", shared / "dicom/abdomen-5mm"
    chest_result, abdomen_result = map(
        json.loads, ctloc("locate", chest, abdomen, "--json").stdout.splitlines()
    )
    assert [result["organs"]["lungs"]["coverage"] for result in (chest_result, abdomen_result)] == [
        "whole",
        "partial",
    ]
    assert [result["organs"]["liver"]["coverage"] for result in (chest_result, abdomen_result)] == [
        "partial",
        "whole",
    ]
    assert [result["phase"] for result in (chest_result, abdomen_result)] == ["non_contrast", "portal_venous"]
    assert abdomen_result["organs"]["heart"]["coverage"] == "partial"
    (fetched,) = client.fetch(chest, range="chest", out=tmp_path / "chest")
    (fetched_location,) = client.locate(tmp_path / "chest")
    assert fetched.complete and fetched_location.slices[0].z_mm < chest_result["organs"]["lungs"]["low_z_mm"]


def test_exit_status_reflects_outcome(client, ctloc, tmp_path):
    (tmp_path / "report.txt").write_text("No finding.")
    assert ctloc("locate", tmp_path).status == 1
    shutil.copy(get_example_path(), tmp_path)
    assert ctloc("locate", tmp_path).status == 0
    assert ctloc("locate", tmp_path, tmp_path / "absent").status == 1
    for invalid_arguments in (
        ["locate"],
        ["locate", "--json", "--csv", "x"],
        ["locate", "--model", "x", "x"],
        ["loctae"],
    ):
        status, stdout, stderr = ctloc(*invalid_arguments)
        assert (status, stdout) == (2, "") and stderr


def test_filenames_are_escaped_in_csv_and_terminal(client, ctloc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=1+1", "a\x1b[2J", "caf\udce9"):
        shutil.copy(get_example_path(), name)
    (row,) = csv.DictReader(io.StringIO(ctloc("locate", "--csv", "=1+1").stdout))
    assert row["source"] == "'=1+1" and float(row["height_mm"]) > 1525
    status, stdout, _ = ctloc("locate", "a\x1b[2J", "caf\udce9")
    assert status == 0 and "\x1b" not in stdout


def test_plot_writes_file_or_reports_error(torsos, ctloc, torso_scans, tmp_path):
    one_slice = torso_scans / "chest" / "0050.dcm"
    assert ctloc("locate", one_slice, torso_scans / "abdomen", "--plot", tmp_path / "a.png").status == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert ctloc("locate", one_slice, "--plot", tmp_path / "a.txt").status == 2
    status, _, stderr = ctloc("locate", one_slice, "--plot", tmp_path / "absent" / "a.png")
    assert status == 1 and "No such file" in stderr


def test_locate_reports_truncated_files(phantoms, ctloc, tmp_path):
    make_nifti(make_phantom(40)).to_filename(truncated_path := tmp_path / "cut.nii.gz")
    truncate_file(truncated_path, truncated_path.stat().st_size // 2)
    status, output, _ = ctloc("locate", truncated_path)
    assert status == 1 and f"truncated [{truncated_path}]" in output
    truncate_file(damaged := write_phantom_series(tmp_path / "thin", z_mm=0.5) / "0001.dcm")
    assert f"damaged: {damaged}" in ctloc("locate", damaged.parent).stdout
    assert phantoms.index(damaged.parent)[0].files == (str(damaged),)
