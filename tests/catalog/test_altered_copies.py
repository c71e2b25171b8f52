"""A copy with the same UIDs and id, but other identifying tags or pixels, is another volume."""

import shutil

import numpy as np
import pydicom
import pytest

from ctloc_db import Reason
from tests.support.ingestion import (
    LANDMARKS,
    fetch_files,
    get_statuses,
    list_archive,
    query_rows,
    read_file_set,
    write_phantom_series,
)
from tests.support.orthanc import run_orthanc
from tests.support.phantom import make_datasets, make_phantom, save_datasets, set_tags

IDENTITY = {"PatientID": "MRN1", "PatientName": "Doe^Jane", "AccessionNumber": "A1"}


def read_series(directory):
    return [pydicom.dcmread(path) for path in sorted(directory.iterdir())]


def blank_top_slices(images):
    for image in images[-2:]:
        pixels = image.pixel_array.copy()
        pixels[:20] = 24
        image.PixelData = pixels.tobytes()
    return images


ALTERATIONS = {
    "name": lambda images: set_tags(images, PatientName=""),
    "accession number": lambda images: set_tags(images, AccessionNumber=None),
    "name in one file": lambda images: set_tags(images[-1:], PatientName="") and images,
    "pixels": blank_top_slices,
}


@pytest.fixture
def original(tmp_path):
    return write_phantom_series(tmp_path / "original", **IDENTITY)


@pytest.fixture(params=ALTERATIONS)
def alteration(request):
    return ALTERATIONS[request.param]


@pytest.fixture
def altered(original, alteration, tmp_path):
    return save_datasets(tmp_path / "altered", alteration(read_series(original)))


@pytest.mark.parametrize("order", [1, -1])
def test_altered_copy_is_separate_volume(phantoms, original, altered, tmp_path, order):
    results = phantoms.index([original, altered][::order])[::order]
    assert get_statuses(results) == ["indexed"] * 2
    assert get_statuses(phantoms.index(original, altered)) == ["unchanged"] * 2
    for result, directory in zip(results, (original, altered), strict=True):
        assert fetch_files(phantoms, result) == read_file_set(directory)
        duplicate = shutil.copytree(directory, tmp_path / f"duplicate-{directory.name}")
        assert phantoms.open_volume(duplicate).stored.id == result.volume
    (altered / "0003.dcm").unlink()
    assert fetch_files(phantoms, results[1]) == Reason.NOT_FOUND


@pytest.mark.parametrize("order", [1, -1])
def test_altered_part_is_not_merged_with_full_series(phantoms, original, altered, order):
    for path in sorted(altered.iterdir())[:4]:
        path.unlink()
    full_result, partial_result = phantoms.index([original, altered][::order])[::order]
    assert (fetch_files(phantoms, full_result), fetch_files(phantoms, partial_result)) == (
        read_file_set(original),
        read_file_set(altered),
    )


@pytest.mark.parametrize("role", ["archive", "atlas"])
def test_copy_overwritten_by_original_is_not_delivered(phantoms, original, altered, role):
    (result,) = phantoms.index(altered) if role == "archive" else phantoms.add(altered, landmarks=LANDMARKS)
    shutil.copytree(original, altered, dirs_exist_ok=True)
    assert fetch_files(phantoms, result) == fetch_files(phantoms, result, format="nifti") == Reason.CHANGED
    assert phantoms.index(altered)[0].volume == result.volume
    assert fetch_files(phantoms, result) == read_file_set(original)


def test_atlas_volume_remains_readable_after_one_copy_is_overwritten(phantoms, original, altered, tmp_path):
    duplicate = shutil.copytree(altered, tmp_path / "duplicate")
    (result,) = phantoms.add(altered, landmarks=LANDMARKS)
    phantoms.index(duplicate)
    phantoms.add(shutil.copytree(original, altered, dirs_exist_ok=True), landmarks=LANDMARKS)
    assert fetch_files(phantoms, result) == read_file_set(duplicate)


def test_result_reports_location_of_read_copy(phantoms, original, tmp_path):
    duplicate = shutil.copytree(original, tmp_path / "duplicate")
    volume = phantoms.index(original, duplicate)[0].volume
    (duplicate / "0003.dcm").unlink()
    (result,) = phantoms.fetch(volume, range=(0, 1), out=tmp_path / "out")
    assert (result.source, result.location) == (str(original), str(original))


def test_volume_without_stored_contents_is_compared_with_new_copy(phantoms, original, altered, tmp_path):
    (first,) = phantoms.index(altered)
    query_rows(phantoms, "DELETE FROM contents")
    second, duplicate = phantoms.index(original, shutil.copytree(altered, tmp_path / "duplicate"))
    assert duplicate.volume == first.volume != second.volume
    assert fetch_files(phantoms, first) == read_file_set(altered)


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    settings = dict.fromkeys(("DicomServerEnabled", "DicomAlwaysAllowFind", "DicomAlwaysAllowGet"), True)
    with run_orthanc(tmp_path_factory.mktemp("pacs"), **settings) as server:
        yield server


@pytest.mark.parametrize("protocol", ["dicomweb", "dicom"])
def test_slice_changed_on_server_is_not_delivered(phantoms, pacs, alteration, protocol):
    images = make_datasets(make_phantom(), **IDENTITY)
    url = pacs.upload(images).replace(pacs.dicomweb, getattr(pacs, protocol))
    (result,) = phantoms.index(url)
    assert len(fetch_files(phantoms, result)) == 12
    pacs.delete(images[0].StudyInstanceUID)
    pacs.upload(alteration(images))
    assert fetch_files(phantoms, result) == fetch_files(phantoms, result, format="nifti") == Reason.CHANGED
    phantoms.index(url)
    assert len(list_archive(phantoms)) == 1 and len(fetch_files(phantoms, result)) == 12
    expected = images[-1].pixel_array - 1024
    assert np.array_equal(phantoms.open_volume(result).read([-1])[0], expected)


def test_identical_copy_on_server_is_same_volume(phantoms, pacs, original):
    url = pacs.upload(original)
    results = phantoms.index(original, url, url.replace(pacs.dicomweb, pacs.dicom))
    assert get_statuses(results) == ["indexed", "unchanged", "unchanged"]
