"""A volume remains stored while it has a copy, and delivers only the images that were indexed."""

import shutil

import numpy as np
import pydicom
import pytest

from ctloc_db import Reason, UsageError
from tests.support.ingestion import (
    LANDMARKS,
    fetch_files,
    find_patient_volumes,
    get_statuses,
    list_archive,
    read_file_set,
    truncate_file,
    write_phantom_series,
)
from tests.support.orthanc import run_orthanc
from tests.support.phantom import (
    make_datasets,
    make_nifti,
    make_phantom,
    save_datasets,
    set_tags,
    write_series,
)


@pytest.fixture
def original(tmp_path):
    return write_phantom_series(tmp_path / "original", PatientID="REAL")


def rewrite_tags(directory, output_directory=None, **tags):
    return save_datasets(
        output_directory or directory,
        set_tags([pydicom.dcmread(file) for file in sorted(directory.iterdir())], **tags),
    )


@pytest.mark.parametrize(
    "change", ["deleted", "damaged", "id changed", "pixels changed", "overwritten", "overwritten and indexed"]
)
@pytest.mark.parametrize("output_format", ["dicom", "nifti"])
def test_original_remains_readable_after_copy_changes(phantoms, original, tmp_path, change, output_format):
    copy = shutil.copytree(original, tmp_path / "copy")
    volume = phantoms.index(original, copy)[0].volume
    expected = fetch_files(phantoms, volume, format=output_format)
    pixels = phantoms.open_volume(volume).read([3])
    {
        "deleted": lambda: shutil.rmtree(copy),
        "damaged": lambda: truncate_file(copy / "0003.dcm"),
        "id changed": lambda: rewrite_tags(copy, PatientID="OTHER"),
        "pixels changed": lambda: rewrite_tags(
            copy, PixelData=make_datasets(make_phantom(seed=1))[0].PixelData
        ),
        "overwritten": lambda: write_phantom_series(copy, 1),
        "overwritten and indexed": lambda: phantoms.index(write_phantom_series(copy, 1)),
    }[change]()
    assert fetch_files(phantoms, volume, format=output_format) == expected
    assert np.array_equal(phantoms.open_volume(volume).read([3]), pixels)
    assert find_patient_volumes(phantoms, "REAL") == [volume]
    if change in ("deleted", "overwritten and indexed"):
        assert phantoms.find(touches=(0, 1), patient="REAL")[0].location == str(original)


def test_volume_is_replaced_only_with_its_last_copy(phantoms, original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    volume = phantoms.index(original, copy)[0].volume
    assert get_statuses(phantoms.index(write_phantom_series(original, 1))) == ["indexed"]
    assert fetch_files(phantoms, volume) == read_file_set(copy)
    assert phantoms.index(write_phantom_series(copy, 2))[0].notes == (f"Replaces volume {volume}",)


@pytest.mark.parametrize("is_part_first", [False, True])
def test_partial_copy_serves_fetches_while_original_is_unavailable(
    phantoms, original, tmp_path, is_part_first
):
    phantoms.fetch(original, range=(0.612, 0.62), margin_mm=5, out=tmp_path / "part")
    if is_part_first:
        phantoms.index(tmp_path / "part")
    volume = phantoms.index(original)[0].volume
    original.rename(tmp_path / "unmounted")
    assert get_statuses(phantoms.index(tmp_path / "part", original)) == ["unchanged", "skipped"]
    assert [(info.volume, info.slices) for info in list_archive(phantoms)] == [(volume, 12)]
    assert fetch_files(phantoms, volume, (0.612, 0.62), margin_mm=5) == read_file_set(tmp_path / "part")
    assert fetch_files(phantoms, volume) == Reason.NOT_FOUND
    (tmp_path / "unmounted").rename(original)
    assert fetch_files(phantoms, volume) == read_file_set(original)


def test_copy_with_missing_slices_preserves_full_volume(phantoms, original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    volume = phantoms.index(original, copy)[0].volume
    (copy / "0000.dcm").unlink()
    assert [(result.status, result.volume) for result in phantoms.index(copy)] == [("unchanged", volume)]
    assert fetch_files(phantoms, volume) == read_file_set(original)


@pytest.mark.parametrize("pseudonym", ["PSEUDONYM", "Anonymous"])
@pytest.mark.parametrize("is_added_first", [False, True])
def test_pseudonymised_copy_is_separate_from_original(
    phantoms, original, tmp_path, pseudonym, is_added_first
):
    pseudonymised = rewrite_tags(original, tmp_path / "safe", PatientID=pseudonym)
    if is_added_first:
        phantoms.add(pseudonymised, landmarks=LANDMARKS)
    (indexed,), (added,) = phantoms.index(original), phantoms.add(pseudonymised, landmarks=LANDMARKS)
    assert indexed.status == "indexed" and find_patient_volumes(phantoms, "REAL") == [indexed.volume] != [
        added.volume
    ]
    if pseudonym == "Anonymous":
        with pytest.raises(UsageError, match="placeholder"):
            find_patient_volumes(phantoms, pseudonym)
    else:
        assert find_patient_volumes(phantoms, pseudonym) == [added.volume]
    assert (fetch_files(phantoms, added), fetch_files(phantoms, indexed)) == (
        read_file_set(pseudonymised),
        read_file_set(original),
    )
    assert phantoms.fetch(pseudonymised, range=(0, 1), out=tmp_path / "out")[0].volume == added.volume
    shutil.copy(original / "0002.dcm", pseudonymised)
    assert fetch_files(phantoms, added) == fetch_files(phantoms, added, format="nifti") == Reason.CHANGED
    shutil.copytree(original, pseudonymised, dirs_exist_ok=True)
    assert fetch_files(phantoms, added) == Reason.CHANGED
    assert f"another id, and stay: {added.volume}" in phantoms.forget(patient="REAL").notes[0]


def test_changed_pixels_or_patient_with_same_uids_on_pacs_are_refused(phantoms, tmp_path):
    images = make_datasets(make_phantom(), PatientID="REAL")
    upside_down = make_datasets(make_phantom(seed=1)[::-1])
    with run_orthanc(tmp_path / "pacs") as pacs:
        url = pacs.upload(images)
        (first,) = phantoms.index(url)
        assert get_statuses(phantoms.index(url)) == ["unchanged"]
        pacs.delete(images[0].StudyInstanceUID)
        pacs.upload(set_tags(images, PixelData=lambda index: upside_down[index].PixelData))
        assert fetch_files(phantoms, first) == Reason.CHANGED
        assert phantoms.fetch(url, range=(0, 1), out=tmp_path / "out")[0].volume is None
        (second,) = phantoms.index(url)
        assert (second.status, [info.volume for info in list_archive(phantoms)]) == (
            "updated",
            [second.volume],
        )
        assert len(fetch_files(phantoms, second)) == 12
        pacs.delete(images[0].StudyInstanceUID)
        pacs.upload(set_tags(images, PatientID="OTHER"))
        assert fetch_files(phantoms, second) == Reason.CHANGED


def test_nifti_volume_falls_back_to_unchanged_copy(phantoms, tmp_path):
    for name in "ab":
        make_nifti(make_phantom()).to_filename(tmp_path / f"{name}.nii")
    volume = phantoms.index(tmp_path)[0].volume
    expected = fetch_files(phantoms, volume)
    make_nifti(make_phantom(seed=1)).to_filename(tmp_path / "b.nii")
    assert fetch_files(phantoms, volume) == expected
    (tmp_path / "a.nii").unlink()
    assert fetch_files(phantoms, volume) == Reason.CHANGED


@pytest.mark.parametrize("role", ["archive", "atlas"])
def test_stored_volume_reads_at_full_resolution_in_patient_orientation(phantoms, tmp_path, role):
    hu = make_phantom(size=192)[:, 16:-16]
    write_series(
        tmp_path,
        hu.transpose(0, 2, 1)[:, ::-1],
        pixel_mm=(0.8, 0.7),
        ImageOrientationPatient=[0, 1, 0, -1, 0, 0],
    )
    (result,) = phantoms.index(tmp_path) if role == "archive" else phantoms.add(tmp_path, landmarks=LANDMARKS)
    volume = phantoms.open_volume(result.volume)
    assert np.array_equal(volume.read([9, 2, -1]), hu[[9, 2, -1]].clip(-1024))
    assert volume.spacing_mm == pytest.approx((0.7, 0.8))
