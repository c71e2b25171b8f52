"""Directories, zip files, headers and limits."""

import io
import os
import random
import shutil
import struct
import zipfile

import numpy as np
import pytest
from pydicom import uid

from ctloc_db.errors import Reason
from ctloc_db.imaging import files, limits
from ctloc_db.imaging.dicom import grouping, headers
from ctloc_db.imaging.read import get_example_path, read_scans
from tests.support.phantom import (
    make_datasets,
    make_enhanced_dataset,
    make_nifti,
    make_phantom,
    save_datasets,
    write_series,
)
from tests.support.reading import get_outcomes, read_volumes, read_whole_grid

HU = make_phantom(10, 32).clip(-1024)
PYDICOM_FILES = [
    path
    for path in sorted(get_example_path().parents[1].rglob("*"))
    if path.is_file() and path.suffix != ".pyc"
]


def make_zip(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def read_as_zip_members(directory):
    return {f"export/{path.name}": path.read_bytes() for path in directory.iterdir()}


def test_read_scans_handles_mixed_directory_tree(tmp_path):
    first_directory = write_series(tmp_path / "a" / "deep" / "er", HU)
    shutil.copytree(first_directory, tmp_path / "copy")
    write_series(tmp_path / "b", HU[:4])
    write_series(tmp_path / "mr", HU, Modality="MR")
    for name in ("DICOMDIR", "notes.txt", "._0001.dcm"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "b" / "self").symlink_to("self")
    os.mkfifo(tmp_path / "pipe")
    source = f"{tmp_path}//"
    results = list(read_scans(source))
    assert get_outcomes(results) == [4, 10, "not-a-scan", "not-found", "not-ct"]
    assert {result.source for result in results} == {source}
    assert results[1].location == str(first_directory)
    assert (results[-1].message, len(results[-1].files)) == ("Modality is MR", 10)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("missing", "not-found"), ("a\0b", "not-found"), ("x" * 999, "not-found"), ("", "not-a-scan")],
)
def test_missing_or_empty_path_yields_reason(name, reason, tmp_path):
    assert get_outcomes(read_scans(f"{tmp_path}/{name}")) == [reason]


def test_deleted_file_affects_only_its_slice(tmp_path):
    (volume,) = read_scans(write_series(tmp_path, HU))
    (tmp_path / "0003.dcm").unlink()
    read_whole_grid(volume)
    assert volume.unreadable == {3: "The pixels cannot be read: No such file or directory"}


def test_shuffled_series_are_complete_after_spilling(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_FILES_IN_MEMORY", 6)
    slices = [dataset for _ in range(4) for dataset in make_datasets(HU)]
    random.Random(0).shuffle(slices)
    for index, dataset in enumerate(slices):
        save_datasets(tmp_path / f"{index:02}", [dataset])
    assert [np.array_equal(read_whole_grid(volume), HU) for volume in read_scans(tmp_path)] == [True] * 4


def test_interleaved_series_in_flat_directory_are_complete(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "MAX_FILES_IN_MEMORY", 15)
    for number in range(4):
        images = make_datasets(make_phantom(20, 16))
        save_datasets(tmp_path, images[:10], f"IM000 ({number}) ")
        save_datasets(tmp_path, images[10:], f"IM001 ({number}) ")
    assert [len(volume) for volume in read_scans(tmp_path)] == [20] * 4


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_truncated_file_is_detected_before_reading_pixels(syntax, is_zipped, tmp_path):
    directory = write_series(tmp_path / "scan", HU, syntax=syntax)
    (directory / "0003.dcm").write_bytes((directory / "0003.dcm").read_bytes()[:-20])
    (volume,) = read_scans(shutil.make_archive(directory, "zip", directory) if is_zipped else directory)
    assert volume.damaged_files == (f"{directory}{'.zip' * is_zipped}/0003.dcm",)


@pytest.mark.parametrize("streamed_bytes", [0, 1 << 20])
def test_nested_zip_matches_directory(streamed_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_STREAMED_BYTES", streamed_bytes)
    directory = write_series(tmp_path / "scan", HU)
    inner = make_zip(read_as_zip_members(directory) | {"__MACOSX/export/._0001.dcm": b"metadata"})
    make_nifti(HU).to_filename(tmp_path / "a.nii.gz")
    outer = make_zip({"../inner.zip": inner, "a.nii.gz": (tmp_path / "a.nii.gz").read_bytes()})
    (tmp_path / "download").write_bytes(outer)
    from_nifti, from_dicom = read_scans(tmp_path / "download")
    assert np.array_equal(read_whole_grid(from_nifti), HU)
    assert np.array_equal(read_whole_grid(from_dicom), HU)
    assert from_dicom.images[0].members == ("../inner.zip", "export/0000.dcm")
    assert from_dicom.fingerprint() == next(read_scans(directory)).fingerprint()


def test_replaced_zip_invalidates_cache(tmp_path):
    for count in (3, 5):
        (tmp_path / "a.zip").write_bytes(
            make_zip(read_as_zip_members(write_series(tmp_path / str(count), HU[:count])))
        )
        assert get_outcomes(read_scans(tmp_path / "a.zip")) == [count]


def test_unreadable_zip_reports_cause(tmp_path):
    members = read_as_zip_members(write_series(tmp_path / "scan", HU[:1]))
    data = make_zip(members)
    encrypted = bytearray(data)
    encrypted[data.index(b"PK\x01\x02") + 8] |= 1
    nested_zip = data
    for _ in range(limits.MAX_ZIP_DEPTH):
        nested_zip = make_zip({"a.zip": nested_zip})
    cases = {
        "truncated": data[:-40],
        "encrypted": encrypted,
        "nesting": nested_zip,
        "deflate": make_zip(members, zipfile.ZIP_BZIP2),
        "no files": make_zip({}),
    }
    for cause, content in cases.items():
        (tmp_path / cause).write_bytes(content)
        (skipped,) = read_scans(tmp_path / cause)
        assert cause in skipped.message


@pytest.mark.parametrize("limit", ["MAX_ZIP_MEMBERS", "MAX_ZIP_BYTES", "MAX_UNPACKED_BYTES", "MAX_SLICES"])
def test_limits_refuse_before_pixels_are_read(limit, tmp_path, monkeypatch):
    (tmp_path / "a.zip").write_bytes(make_zip(read_as_zip_members(write_series(tmp_path / "scan", HU))))
    monkeypatch.setattr(limits, limit, 9)
    assert {result.reason for result in read_scans(tmp_path / "a.zip")} == {"too-large"}


def test_oversized_deflated_file_is_refused(tmp_path, monkeypatch):
    write_series(tmp_path, HU, syntax=uid.DeflatedExplicitVRLittleEndian)
    monkeypatch.setattr(limits, "MAX_DEFLATED_BYTES", 1000)
    assert [result.reason for result in read_scans(tmp_path)] == ["too-large"]


def test_long_header_and_latin1_header_are_read(tmp_path):
    write_series(tmp_path / "a", HU, ICCProfile=lambda index: bytes(2 * 3**index * files.HEAD_BYTES))
    write_series(tmp_path / "b", HU, SpecificCharacterSet="ISO_IR 100", PatientID="Müller")
    long_header_volume, latin1_volume = read_volumes(tmp_path)
    assert np.array_equal(read_whole_grid(long_header_volume), HU)
    assert np.array_equal(read_whole_grid(latin1_volume), HU)
    assert latin1_volume.header.patient_id == "Müller"


def test_fingerprint_depends_on_uids_geometry_and_pixels(tmp_path):
    def compute_fingerprint(name, hu=HU, **overrides):
        tags = {"SOPInstanceUID": "1.2.{}".format, "StudyInstanceUID": "1.4", "SeriesInstanceUID": "1.5"}
        return next(read_scans(write_series(tmp_path / name, hu, **tags | overrides))).fingerprint()

    assert compute_fingerprint("a") == compute_fingerprint("b", syntax=uid.RLELossless)
    assert compute_fingerprint("a") != compute_fingerprint("c", z_mm=4)
    assert compute_fingerprint("a") != compute_fingerprint("d", SOPInstanceUID=lambda index: f"1.3.{index}")
    assert compute_fingerprint("a") != compute_fingerprint("e", HU + 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fast_header_parser_matches_pydicom(shared):
    compared_count = 0
    for path in [*PYDICOM_FILES, *(min(directory.iterdir()) for directory in shared.glob("dicom/*/"))]:
        data = path.read_bytes()
        try:
            actual = headers.parse_header_fast(data)
        except ValueError, struct.error:
            continue
        assert actual == headers.parse_header(io.BytesIO(data)), path.name
        compared_count += 1
    assert compared_count > 80


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_fast_header_parser_reuses_only_equal_elements(syntax, tmp_path):
    """Elements change, vanish and change their character set between runs of equal headers."""
    rng = random.Random(0)

    def vary(*values):
        return lambda index: rng.choices(values, [10, *[1] * (len(values) - 1)])[0]

    write_series(
        tmp_path,
        make_phantom(60, 8),
        syntax=syntax,
        SpecificCharacterSet=vary("ISO_IR 192", "ISO_IR 100"),
        PatientID=vary("é", "Ã©", "b", None),
        Manufacturer=vary("A", "B", "Longer", "", None),
        ConvolutionKernel=vary(None, "B30f"),
    )
    for path in sorted(tmp_path.iterdir()):
        data = path.read_bytes()
        assert headers.parse_header_fast(data) == headers.parse_header(io.BytesIO(data))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicom_sample_files_yield_volume_or_reason():
    outcomes_by_name = {path.name: get_outcomes(read_scans(path)) for path in PYDICOM_FILES}
    assert all(
        len(outcomes) == 1 and isinstance(outcomes[0], int | Reason) for outcomes in outcomes_by_name.values()
    )
    assert (
        outcomes_by_name["CT_small.dcm"],
        outcomes_by_name["MR_small.dcm"],
        outcomes_by_name["rtplan.dcm"],
    ) == (
        [1],
        ["not-ct"],
        ["not-ct"],
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_locate_returns_result_for_each_pydicom_sample_file(client):
    locations = client.locate(PYDICOM_FILES)
    assert [location.source for location in locations] == list(map(str, PYDICOM_FILES))
    assert all(location.slices if location.ok else location.reason in Reason for location in locations)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["plain", "jpeg-ls", "enhanced", "nifti", "zip"])
def test_random_corruption_yields_volume_or_reason(file_format, tmp_path):
    if file_format == "nifti":
        data = make_nifti(HU).to_bytes()
    elif file_format == "enhanced":
        data = (
            save_datasets(tmp_path, [make_enhanced_dataset(make_datasets(HU[:2]))]) / "0000.dcm"
        ).read_bytes()
    else:
        syntax = uid.JPEGLSLossless if file_format == "jpeg-ls" else uid.ExplicitVRLittleEndian
        data = (write_series(tmp_path, HU[:1], syntax=syntax) / "0000.dcm").read_bytes()
        data = make_zip({"a": data}) if file_format == "zip" else data
    rng = random.Random(0)
    all_outcomes = set()
    header_bytes = 352 if file_format == "nifti" else 1400
    for _ in range(150):
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        for _ in range(4):
            damaged[rng.randrange(min(len(damaged), header_bytes))] = rng.randrange(256)
        (tmp_path / "damaged").write_bytes(damaged)
        outcomes = get_outcomes(read_scans(tmp_path / "damaged"))
        assert outcomes
        all_outcomes.update(outcomes)
    assert "unreadable" in all_outcomes
