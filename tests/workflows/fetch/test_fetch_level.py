import csv
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pydicom
import pytest

from tests.support.ingestion import read_directory, write_phantom_series
from tests.support.phantom import (
    make_datasets,
    make_enhanced_dataset,
    make_nifti,
    make_phantom,
    save_datasets,
)

MIDDLE_LEVEL = "0.615"  # the position of a phantom's centre


def read_manifest(directory):
    return list(csv.DictReader((directory / "manifest.csv").read_text().splitlines()))


def test_at_writes_one_slice_per_scan_with_manifest_and_qc_images(phantoms, ctloc, tmp_path):
    for seed in range(2):
        write_phantom_series(
            tmp_path / "secret" / str(seed),
            seed,
            StudyDate="20200101",
            InstanceNumber=lambda index: 50 - index,
        )
    _, stdout, _ = ctloc("index", tmp_path / "secret")
    matches = phantoms.find(at=MIDDLE_LEVEL, since="2020-01-01")
    assert len(matches) == 2 and matches[0].summary in stdout
    out = tmp_path / "out"
    status, stdout, _ = ctloc(
        "fetch", *(match.volume for match in matches), "--at", MIDDLE_LEVEL, "--qc", "--out", out
    )
    assert status == 0 and stdout.startswith(f"{matches[0].location} (volume")
    for match, row in zip(matches, read_manifest(out), strict=True):
        assert [file.relative_to(out) for file in (out / f"volume-{match.volume}").iterdir()] == [
            Path(row["file"])
        ]
        assert pydicom.dcmread(out / row["file"]).SOPInstanceUID == match.first_instance_uid
        assert (int(row["instance_number"]), row["study_date"]) == (50 - match.first_slice, "2020-01-01")
        assert [float(row[end]) for end in ("low_mm", "high_mm")] == pytest.approx(
            [match.low_mm, match.high_mm], abs=0.11
        )
        assert float(row["from_end_mm"]) == min(match.first_z_mm, 55 - match.first_z_mm)
        image = cv2.imread(str(out / "qc" / f"volume-{match.volume}-slice-{match.first_slice}.png"))
        sagittal_column = image[70:, 220]  # at 2.4 pixels per mm
        marker_row = np.flatnonzero((sagittal_column == (0, 200, 255)).all(axis=1))
        assert (marker_row - np.flatnonzero(sagittal_column.any(axis=1))[[0, -1]]) / 2.4 == pytest.approx(
            [55 - match.first_z_mm, -match.first_z_mm], abs=3
        )
    assert "secret" not in str(read_manifest(out))
    assert cv2.imread(str(out / "qc" / "contact-sheet.png")).shape == (870, 850, 3)

    original_files, volume_ids = read_directory(out), [match.volume for match in matches]
    assert (
        all(result.ok for result in phantoms.fetch(volume_ids, at=MIDDLE_LEVEL, qc=True, out=out))
        and read_directory(out) == original_files
    )
    (unindexed_result,) = phantoms.fetch(
        [write_phantom_series(tmp_path / "new", 5)], at=MIDDLE_LEVEL, qc=True, out=out
    )
    assert read_manifest(out)[2]["location"] == unindexed_result.location == str(tmp_path / "new")
    assert read_directory(out)["qc/contact-sheet.png"] == original_files["qc/contact-sheet.png"]


def test_at_extracts_one_frame_and_handles_level_past_end(phantoms, tmp_path):
    (stored,) = phantoms.index(
        save_datasets(tmp_path / "scan", [make_enhanced_dataset(make_datasets(make_phantom()))])
    )
    top_mm = phantoms.stored_location(stored).range_mm[1]
    (fetched,) = phantoms.fetch(stored, at=(top_mm + 2) / 1700, out=tmp_path / "out")
    assert nibabel.load(fetched.files[0]).shape == (64, 64, 1)
    assert fetched.from_end_mm == 0 and "past the end" in fetched.notes[0]
    (refused,) = phantoms.fetch(stored, at=(top_mm + 3) / 1700, out=tmp_path / "none")
    assert refused.reason == "not-covered" and not (tmp_path / "none").exists()


def test_invalid_options_and_foreign_manifest_write_nothing(phantoms, ctloc, tmp_path):
    for arguments in (
        "--at t12:l3",
        "--at liver",
        "--at l3 --range l3",
        "--at l3 --margin 5",
        "--all --layout nnunet --format dicom",
    ):
        assert ctloc("fetch", 1, *arguments.split(), "--out", tmp_path).status == 2
    (tmp_path / "manifest.csv").write_text("user data")
    assert ctloc("fetch", 1, "--at", MIDDLE_LEVEL, "--out", tmp_path).status == 1
    assert read_directory(tmp_path) == {"manifest.csv": b"user data"}


def test_manifest_updates_row_of_refetched_file(phantoms, tmp_path):
    out = tmp_path / "out"
    for seed, level in ((1, MIDDLE_LEVEL), (2, MIDDLE_LEVEL), (2, "0.6151")):
        make_nifti(make_phantom(seed=seed)).to_filename(scan := tmp_path / "scan.nii")
        (indexed,) = phantoms.index(scan)
        if level == MIDDLE_LEVEL:
            (out / scan.name).unlink(missing_ok=True)
        assert phantoms.fetch(indexed, at=level, out=out)[0].ok
        actual = [(row["file"], row["level"], row["volume"]) for row in read_manifest(out)]
        assert actual == [(scan.name, level, str(indexed.volume))]
