import csv
import io
import json
import random
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

from ctloc_db import RefusalError, UsageError
from ctloc_db.templates import Template
from ctloc_db.workflows.fetch.naming import format_name
from ctloc_db.workflows.fetch.nnunet import NnunetDataset
from tests.support.ingestion import read_directory, write_phantom_series
from tests.support.phantom import make_nifti, make_phantom, write_series

RANGE = "0.61:0.62"


def read_table(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


@pytest.fixture
def matches(phantoms, tmp_path):
    """Three volumes. The ids of the first two differ only in letter case."""
    for seed, patient in enumerate(("ab", "AB", "../=x")):
        write_phantom_series(tmp_path / "scans" / str(seed), seed, PatientID=patient, StudyDate="20200101")
    phantoms.index(tmp_path / "scans")
    return phantoms.find(RANGE, since="2020-01-01")


def test_manifest_has_the_columns_of_find_and_the_piped_tags(phantoms, matches, ctloc, monkeypatch, tmp_path):
    query, out = ("find", "--covers", RANGE, "--since", "2020-01-01", "--tag", "PatientID"), tmp_path / "out"
    expected_rows = list(csv.DictReader(io.StringIO(table := ctloc(*query, "--csv").stdout)))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(ctloc(*query, "--json").stdout.encode())))
    assert ctloc("fetch", "-", "--range", RANGE, "--margin", 0, "--qc", "--out", out).status == 0
    rows = read_table(out / "manifest.csv")
    assert [{name: row[name] for name in expected_rows[0]} for row in rows] == expected_rows
    assert all((out / row["picture"]).is_file() for row in rows) and (out / "qc/contact-sheet.png").is_file()

    # A later run updates a row, adds one, and drops that of a deleted directory.
    shutil.rmtree(out / rows[1]["file"])
    phantoms.fetch([matches[0].volume, write_phantom_series(tmp_path / "new", 5)], all=True, out=out)
    rows = read_table(out / "manifest.csv")
    assert [(row["PatientID"], bool(row["location"])) for row in rows] == [
        ("ab", False),
        ("../=x", True),
        ("", True),
    ]
    assert all(int(row["slice_count"]) == len(list((out / row["file"]).iterdir())) for row in rows)

    (out / "manifest.csv").write_text(table)
    assert phantoms.fetch(matches[:1], all=True, out=out)[0].ok
    assert (out / "manifest.csv").read_text() == table and len(read_table(out / "ctloc-manifest.csv")) == 1
    phantoms.fetch(matches[0], all=True, out=tmp_path / "single")
    assert not (tmp_path / "single/manifest.csv").exists()


@pytest.mark.parametrize(("file_format", "suffix"), [("dicom", ""), ("nifti", ".nii.gz")])
def test_names_are_safe_unique_and_stable(phantoms, matches, tmp_path, file_format, suffix):
    out = tmp_path / "out"

    def fetch_names(volumes, name="{PatientID}_{study_date}"):
        return [
            each.name for each in phantoms.fetch(volumes, all=True, format=file_format, name=name, out=out)
        ]

    expected = ["ab_2020-01-01", f"AB_2020-01-01_volume-{matches[1].volume}", "__x_2020-01-01"]
    assert fetch_names(matches) == expected
    assert {path.name for path in out.iterdir()} == {"manifest.csv", *(name + suffix for name in expected)}
    files = read_directory(out)
    assert [fetch_names([match])[0] for match in matches[::-1]] == expected[::-1]
    assert read_directory(out) == files

    # Without a manifest, the contents tell whether a name is taken.
    assert fetch_names(matches[:1], "{study_date}/ct") == ["2020-01-01/ct"]
    for match, name in ((matches[1], f"ct_volume-{matches[1].volume}"), (matches[0], "ct")):
        (out / "manifest.csv").unlink()
        assert fetch_names([match], "{study_date}/ct") == [f"2020-01-01/{name}"]


def test_invalid_name_is_a_usage_error(phantoms, tmp_path):
    for name in (
        "",
        "../{volume}",
        "/{volume}",
        "{patientid}",
        "{volume.real}",
        "{volume!r}",
        "{",
        "{}",
        "{PixelData}",
    ):
        with pytest.raises(UsageError):
            phantoms.fetch([], all=True, name=name, out=tmp_path / "out")
    for options in (
        {"name": "a/b", "layout": "nnunet", "out": tmp_path},
        {"name": "a", "out": "dicom://A@127.0.0.1:1"},
    ):
        with pytest.raises(UsageError):
            phantoms.fetch([], all=True, **options)


def test_no_value_leaves_its_part_of_the_name():
    rng, pieces = random.Random(0), [*"./\\- \0\na\udce4", "..", "qc", "Manifest.csv", ".nii", "é" * 99]
    for _ in range(2000):
        value = "".join(rng.choices(pieces, k=rng.randrange(5)))
        parts = format_name(Template("{a}/{a}{n:03}", "name"), {"a": value, "n": 7}).split("/")
        assert len(parts) == 2 and parts[0].lower() not in ("qc", "manifest.csv")
        assert all(len(part.encode()) <= 101 and part[0] not in ".-" and part.isprintable() for part in parts)


def test_nnunet_labels_lie_on_the_grid_of_their_images(phantoms, matches, tmp_path):
    out, masks = tmp_path / "Dataset501_Test", tmp_path / "masks"
    masks.mkdir()
    make_nifti(make_phantom(seed=7)).to_filename(tmp_path / "plain.nii")
    scans = [matches[0], tmp_path / "plain.nii"]
    for stem, result in zip(
        ("0", "plain"), phantoms.fetch(scans, all=True, format="nifti", out=tmp_path / "whole"), strict=True
    ):
        image = nibabel.load(result.files[0]).as_reoriented([[1, -1], [2, 1], [0, -1]])
        hu = image.get_fdata()
        for name, values in (
            ("all", 1.0 * (hu > -500) + 2 * (hu > 100)),
            ("body", 255.0 * (hu > -500)),
            ("bone", 1.0 * (hu > 100)),
        ):
            nibabel.Nifti1Image(values, image.affine).to_filename(masks / f"{stem}_{name}.nii")

    def fetch_cases(volumes, names, directory=out):
        mask_paths = [masks / f"{{stem}}_{name}.nii" for name in names]
        return phantoms.fetch(
            volumes, range=RANGE, masks=mask_paths, layout="nnunet", name="case_{stem}", out=directory
        )

    def check_dataset(directory, bone_label):
        for name in ("case_0", "case_plain"):
            image = nibabel.load(directory / "imagesTr" / f"{name}_0000.nii.gz")
            labels, hu = nibabel.load(directory / "labelsTr" / f"{name}.nii.gz"), image.get_fdata()
            assert np.array_equal(labels.affine, image.affine) and labels.get_data_dtype() == np.uint8
            assert (hu > 100).any() and np.array_equal(
                labels.dataobj, np.where(hu > 100, bone_label, hu > -500)
            )
        assert len(list(directory.glob("*Tr/*"))) == 4
        return json.loads((directory / "dataset.json").read_text())

    assert [each.reason for each in fetch_cases(matches[:2], ["all"])] == [None, "not-found"]
    (out / "dataset.json").write_text((out / "dataset.json").read_text().replace("label_3", "bone"))
    fetch_cases(scans, ["all"])
    assert check_dataset(out, 3) == {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "label_1": 1, "label_2": 2, "bone": 3},
        "numTraining": 2,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
    }
    assert [row["name"] for row in read_table(out / "manifest.csv")] == ["case_0", "case_plain"]
    fetch_cases(scans, ["body", "bone"], merged := tmp_path / "merged")
    assert check_dataset(merged, 2)["labels"] == {"background": 0, "body": 1, "bone": 2}
    with pytest.raises(RefusalError, match="reorder"):
        fetch_cases(scans, ["bone", "body"], merged)

    nibabel.Nifti1Image(hu / 7, image.affine).to_filename(masks / "plain_fractions.nii")
    shifted_affine = image.affine @ nibabel.affines.from_matvec(np.eye(3), [0, 1, 0])
    nibabel.Nifti1Image(1.0 * (hu > 0)[:, 1:-1], shifted_affine).to_filename(masks / "plain_cropped.nii")
    for names, cause in (
        (["all", "bone"], "binary"),
        (["fractions"], "integers"),
        (["cropped"], "voxel grid"),
    ):
        assert cause in fetch_cases(scans[1:], names, tmp_path / "none")[0].message
    assert not (tmp_path / "none").exists()


def test_nnunet_without_masks_refuses_a_gap_and_a_foreign_description(phantoms, tmp_path):
    z_mm = np.arange(12) * 5.0
    scans = [
        write_series(tmp_path / f"{gap_mm}", make_phantom(12), z_mm + gap_mm * (z_mm > 25))
        for gap_mm in (0, 50)
    ]
    fetched, refused = phantoms.fetch(scans, all=True, layout="nnunet", out=(out := tmp_path / "out"))
    assert (
        Path(fetched.files[0]) == out / "imagesTr" / f"{fetched.name}_0000.nii.gz"
        and "gap" in refused.message
    )
    assert json.loads((out / "dataset.json").read_text())["numTraining"] == 1
    (out / "dataset.json").write_text("[]")
    with pytest.raises(RefusalError, match=r"dataset\.json"):
        phantoms.fetch(scans, all=True, layout="nnunet", out=out)


def test_nnunet_dataset_reopens_with_masks_of_one_filename(tmp_path):
    (tmp_path / "imagesTr").mkdir()
    for _ in range(2):
        with NnunetDataset(tmp_path, ["liver/{stem}_seg.nii", "spleen/{stem}_seg.nii"]):
            pass
    labels = json.loads((tmp_path / "dataset.json").read_text())["labels"]
    assert labels == {"background": 0, "seg": 1, "label_2": 2}
