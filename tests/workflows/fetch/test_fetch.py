import io
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest

from ctloc_db import Reason
from tests.support.ingestion import read_directory
from tests.support.orthanc import run_orthanc
from tests.support.phantom import (
    make_datasets,
    make_enhanced_dataset,
    make_nifti,
    save_datasets,
    write_series,
)
from tests.support.torso import get_landmarks


def read_z_mm(directory):
    return np.array(
        [float(pydicom.dcmread(file).ImagePositionPatient[2]) for file in sorted(directory.iterdir())]
    )


@pytest.fixture
def source(chest, tmp_path):
    return write_series(tmp_path / "source", *chest)


def test_range_copies_original_files_with_margin(torsos, source, tmp_path, ctloc):
    (stored,) = torsos.index(source)
    (match,) = torsos.find(covers="t4:t7")
    status, stdout, _ = ctloc("fetch", stored.volume, "--range", "T7:t4", "--out", tmp_path / "out", "--json")
    result = json.loads(stdout)
    originals = [file.read_bytes() for file in sorted(source.iterdir())]
    expected = originals[result["first_slice"] : result["last_slice"] + 1]
    assert status == 0 and [data for _, data in sorted(read_directory(tmp_path / "out").items())] == expected
    assert result["first_slice"] < match.first_slice < match.last_slice < result["last_slice"]
    assert result["complete"] and result["bytes_moved"] == sum(map(len, expected))
    assert result["bytes_saved"] == pytest.approx(sum(map(len, originals)) - result["bytes_moved"], rel=0.01)
    (without_margin,) = torsos.fetch(source, range="t4:t7", margin_mm=0, out=tmp_path / "no-margin")
    assert (without_margin.volume, without_margin.first_slice, without_margin.last_slice) == (
        match.volume,
        match.first_slice,
        match.last_slice,
    )


def test_unindexed_scan_yields_covered_part_of_range(torsos, source, tmp_path, ctloc):
    carina = get_landmarks("chest")["carina"]
    (level,) = torsos.fetch(source, range="carina", out=tmp_path / "level")
    assert level.volume is None and abs(read_z_mm(tmp_path / "level").mean() - carina) < 20
    (part,) = torsos.fetch(source, range="t12:ischium", out=tmp_path / "part")
    assert (part.status, part.complete, part.first_slice) == ("fetched", False, 0)
    status, stdout, _ = ctloc("fetch", source, "--range", "head", "--out", tmp_path / "none")
    assert status == 1 and "not-covered" in stdout and not (tmp_path / "none").exists()
    assert torsos.volumes("archive") == []


def test_all_copies_every_slice_even_without_positions(torsos, source, tmp_path, ctloc):
    blank = write_series(tmp_path / "blank", np.full((4, 32, 32), -1000, np.int16))
    for scan, reference in ((source, torsos.index(source)[0].volume), (blank, blank)):
        out = tmp_path / f"{scan.name}-out"
        status, stdout, _ = ctloc("fetch", reference, "--all", "--out", out, "--json")
        assert status == 0 and json.loads(stdout)["complete"]
        assert sorted(read_directory(out).values()) == sorted(read_directory(scan).values())
    for option in (("--range", "t4"), ("--margin", 5)):
        assert ctloc("fetch", source, "--all", *option, "--out", tmp_path).status == 2


def test_like_selects_matching_slices(torsos, chest, source, tmp_path):
    hu, z_mm = chest
    query = write_series(tmp_path / "query", hu[30:41:2], 6.0)
    (fetched,) = torsos.fetch(source, like=query, out=tmp_path / "out")
    assert fetched.complete and fetched.first_slice in (29, 30) and fetched.last_slice in (40, 41)
    (single_slice,) = torsos.fetch(
        torsos.index(source)[0], like=query / "0001.dcm", margin_mm=0, out=tmp_path / "one"
    )
    assert single_slice.slice_count == 1 and read_z_mm(tmp_path / "one") == pytest.approx([z_mm[32]])


def test_nifti_output_preserves_pixels_and_geometry_and_splits_at_gaps(torsos, chest, tmp_path):
    hu, z_mm = chest
    indices = np.r_[0:40, 50:99]
    (stored,) = torsos.index(write_series(tmp_path / "gapped", hu[indices], z_mm[indices]))
    (fetched,) = torsos.fetch(stored.volume, range="t4:t12", format="nifti", out=tmp_path / "out")
    lower, upper = map(nibabel.load, fetched.files)
    assert not fetched.complete and np.array_equal(lower.get_fdata().T, hu[fetched.first_slice : 40])
    assert upper.affine[2, 2:] == pytest.approx([3, z_mm[50]])
    assert torsos.fetch(stored.volume, range="t4:t12", format="nifti", out=tmp_path / "out") == [fetched]


def test_voxel_file_is_fetched_as_nifti_unless_changed(torsos, chest, tmp_path):
    hu, path = chest[0], tmp_path / "scan.nii"
    make_nifti(hu, 3.0).to_filename(path)
    (stored,) = torsos.index(path)
    (fetched,) = torsos.fetch(stored.volume, range="t4:t7", out=tmp_path / "out")
    assert np.array_equal(
        nibabel.load(*fetched.files).get_fdata().T, hu[fetched.first_slice : fetched.last_slice + 1]
    )
    assert "no DICOM" in torsos.fetch(path, range="t4", format="dicom", out=tmp_path / "no")[0].message
    make_nifti(hu[::-1], 3.0).to_filename(path)
    assert torsos.fetch(stored.volume, range="t4:t7", out=tmp_path / "no")[0].reason == Reason.CHANGED
    assert not (tmp_path / "no").exists()


def test_fetch_reads_zipped_and_multi_frame_sources(torsos, chest, source, tmp_path):
    (zipped,) = torsos.index(shutil.make_archive(tmp_path / "scan", "zip", source))
    (fetched,) = torsos.fetch(zipped.volume, range="t4:t7", out=tmp_path / "a")
    assert fetched.slice_count > 20 and set(read_directory(tmp_path / "a").values()) < set(
        read_directory(source).values()
    )
    (stored,) = torsos.index(
        save_datasets(tmp_path / "enhanced", [make_enhanced_dataset(make_datasets(*chest))])
    )
    for level in ("t4", "t7"):
        (fetched,) = torsos.fetch(stored.volume, range=level, out=tmp_path / "b")
    assert list(read_directory(tmp_path / "b").values()) == list(
        read_directory(tmp_path / "enhanced").values()
    )
    assert fetched.bytes_saved == 0 and "comes whole" in fetched.notes[0]


@pytest.mark.parametrize("file_format", ["dicom", "nifti"])
def test_changed_source_is_refused_without_partial_output(torsos, source, tmp_path, file_format):
    (stored,) = torsos.index(source)
    file = source / f"{torsos.find(covers='t4:t7')[0].last_slice:04}.dcm"
    original, shifted_dataset = file.read_bytes(), pydicom.dcmread(file)
    shifted_dataset.ImagePositionPatient[2] += 1
    for corrupt_source in (
        file.unlink,
        lambda: file.write_bytes(original[:-500]),
        lambda: shutil.copy(source / "0000.dcm", file),
        lambda: shifted_dataset.save_as(file),
    ):
        corrupt_source()
        (result,) = torsos.fetch(
            stored.volume, range="t4:t7", format=file_format, out=tmp_path / "new" / "out"
        )
        assert result.failed and not (tmp_path / "new").exists()
    assert result.reason == Reason.CHANGED
    assert torsos.fetch(stored.volume, range="t12", format=file_format, out=tmp_path / "out")[0].ok


def test_existing_output_files_are_never_overwritten(torsos, source, tmp_path):
    out = tmp_path / "out"
    (first,) = torsos.fetch(source, range="t4:t7", out=out)
    (out / "notes.txt").write_text("user data")
    expected = read_directory(out)
    assert torsos.fetch(source, range="t4:t7", out=out) == [first] and read_directory(out) == expected
    Path(first.files[0]).unlink()
    Path(first.files[5]).write_text("edited")
    expected = read_directory(out)
    assert (
        torsos.fetch(source, range="t4:t7", out=out)[0].reason == Reason.EXISTS
        and read_directory(out) == expected
    )
    Path(first.files[5]).unlink()
    Path(first.files[5]).symlink_to(tmp_path / "link-target")
    assert torsos.fetch(source, range="t4:t7", out=out)[0].reason == Reason.EXISTS
    assert not (tmp_path / "link-target").exists()


@pytest.mark.filterwarnings("ignore:.*VR UI")
def test_invalid_uid_is_not_used_as_filename(torsos, chest, tmp_path):
    source = write_series(tmp_path / "source", *chest, SOPInstanceUID=lambda index: f"../{index}:a b")
    (fetched,) = torsos.fetch(source, range="t4:t7", out=tmp_path / "out")
    assert len(read_directory(tmp_path / "out")) == fetched.slice_count > 20
    assert all(Path(name).stem.replace("-", "").isalnum() for name in read_directory(tmp_path / "out"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def test_cohort_gets_one_directory_per_volume(torsos, chest, abdomen, tmp_path, ctloc, monkeypatch):
    write_series(tmp_path / "all" / "a", *chest)
    write_series(tmp_path / "all" / "b", *abdomen)
    (tmp_path / "all" / "report.txt").write_text("no scan")
    assert ctloc("fetch", tmp_path / "all", "--range", "t12", "--out", tmp_path / "new").status == 0
    assert sorted(path.name[:5] for path in (tmp_path / "new").iterdir()) == ["manif", "scan-", "scan-"]

    chest_id, abdomen_id = (result.volume for result in torsos.index(tmp_path / "all") if result.ok)
    shutil.rmtree(tmp_path / "all" / "a")
    for stdin_text, status in [
        ("volume,source\n", 2),
        (ctloc("find", "--covers", "t12", "--json").stdout, 1),
    ]:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin_text.encode())))
        outcome = ctloc("fetch", "-", "--range", "t12", "--out", tmp_path / "out")
        assert outcome.status == status
    assert f"(volume {chest_id}): refused" in outcome.stdout
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"volume-{abdomen_id}", "manifest.csv"}
    assert [
        result.ok for result in torsos.fetch(torsos.find(at="t12"), range="t12", out=tmp_path / "out")
    ] == [
        False,
        True,
    ]


def test_invalid_options_and_volumes_without_images_are_rejected(client, tmp_path, ctloc):
    (tmp_path / "file").touch()
    for arguments in (
        ["--out", tmp_path],
        ["--out", tmp_path, "--range", "t1", "--like", "1"],
        ["--out", tmp_path, "--range", "t1", "--margin", "-1"],
        ["--out", tmp_path / "file", "--range", "t1"],
        ["--out", "", "--range", "t1"],
        ["--out", "http://127.0.0.1/web", "--range", "t1"],
    ):
        assert ctloc("fetch", "1", *arguments).status == 2
    results = client.fetch([1, 99999, tmp_path / "no"], range="head", out=tmp_path / "out")
    assert [result.reason for result in results] == [Reason.NOT_FOUND] * 3


def test_fetch_from_pacs_transfers_fraction_of_series(torsos, torso_scans, tmp_path):
    source = torso_scans / "chest"
    originals = set(read_directory(source).values())
    series_bytes = sum(map(len, originals))
    body_range = (1298 / 1700, "carina")
    landmarks = get_landmarks("chest")
    carina = np.interp(
        1338, [1182, 1425], [landmarks["t12"], landmarks["lung_apex"]]
    )  # the carina's z on the spine

    def fetch_and_check(volume, out, max_fraction, **selector):
        (fetched,) = torsos.fetch(volume, out=out, **selector or {"range": body_range})
        z_mm = read_z_mm(out)
        assert fetched.complete and set(read_directory(out).values()) < originals
        assert np.ptp(z_mm) > 50 and np.diff(z_mm) == pytest.approx(3)
        assert z_mm[0] <= carina - 34 and z_mm[-1] >= carina - 6  # the landmark's error is about 6 mm
        assert sum(map(len, read_directory(out).values())) < fetched.bytes_moved < max_fraction * series_bytes
        assert fetched.bytes_total == pytest.approx(series_bytes, rel=0.01)
        return fetched

    with run_orthanc(tmp_path / "pacs") as pacs:
        url = pacs.upload(source)
        fetch_and_check(url, tmp_path / "unindexed", 0.35)
        fetch_and_check(url, tmp_path / "like", 0.6, like=tmp_path / "unindexed")
        (stored,) = torsos.index(url)
        fetch_and_check(url, tmp_path / "by-url", 0.25)
        fetched = fetch_and_check(stored.volume, tmp_path / "by-id", 0.25)
        (nifti_result,) = torsos.fetch(
            stored.volume, range=body_range, format="nifti", out=tmp_path / "nifti"
        )
        assert nibabel.load(*nifti_result.files).shape == (256, 256, fetched.slice_count)
        assert nifti_result.bytes_moved < 0.25 * series_bytes

        pacs.delete(pydicom.dcmread(fetched.files[5]).SOPInstanceUID)
        assert torsos.fetch(stored.volume, range=body_range, out=tmp_path / "short")[0].failed
    assert (
        torsos.fetch([stored.volume], range=body_range, out=tmp_path / "short")[0].reason
        == Reason.UNAVAILABLE
    )
    assert not (tmp_path / "short").exists()
