"""Valid but unusual file layouts that other programs export."""

import gzip
import shutil

import nrrd
import numpy as np
import pytest
import SimpleITK

from ctloc_db.imaging.originals import read_original_files, reopen_images
from ctloc_db.imaging.read import read_datasets, read_scans
from tests.support.phantom import generate_uid, make_datasets, make_phantom, save_datasets, write_series
from tests.support.reading import get_outcomes, read_volumes, read_whole_grid

HU = make_phantom(9, 40)[:, 4:-4].clip(-1024)
PHASES = np.array([HU, HU + 7])


def make_single_image_series(hu=HU, z_mm=None, **tags):
    return make_datasets(hu, z_mm, SeriesInstanceUID=lambda index: generate_uid(), **tags)


def test_single_image_series_merge_into_one_volume(tmp_path):
    images = make_single_image_series()
    (volume,) = read_scans(save_datasets(tmp_path, images[::-1]))
    assert np.array_equal(read_whole_grid(volume), HU)
    assert reopen_images(volume.location, volume.images).fingerprint() == volume.fingerprint()
    assert get_outcomes(read_datasets(images[:4] + images[5:])) == [8]


@pytest.mark.parametrize(
    "overrides",
    [
        {"StudyInstanceUID": lambda index: generate_uid()},
        {"FrameOfReferenceUID": lambda index: generate_uid()},
        {"FrameOfReferenceUID": None},
        {"PatientID": str},
        {"z_mm": 30.0},
        {"z_mm": np.zeros(9)},
        {"z_mm": np.cumsum(np.arange(1, 10))},
    ],
)
def test_unrelated_single_image_series_are_not_merged(overrides):
    assert get_outcomes(read_datasets(make_single_image_series(**overrides))) == [1] * 9


def test_gzipped_dicom_is_read_from_directory_and_zip(tmp_path):
    (uncompressed_volume,) = read_scans(write_series(tmp_path / "plain", HU))
    (gzip_directory := tmp_path / "gzipped").mkdir()
    for file in (tmp_path / "plain").iterdir():
        (gzip_directory / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    for path in (gzip_directory, shutil.make_archive(gzip_directory, "zip", gzip_directory)):
        (volume,) = read_scans(path)
        assert np.array_equal(read_whole_grid(reopen_images(volume.location, volume.images)), HU)
        assert volume.fingerprint() == uncompressed_volume.fingerprint()
        ((_, data),) = read_original_files(volume.location, volume.images[:1])
        assert data == (tmp_path / "plain" / "0000.dcm").read_bytes()
    (last_file := gzip_directory / "0008.dcm.gz").write_bytes(last_file.read_bytes()[:-200])
    (volume,) = read_scans(gzip_directory)
    read_whole_grid(volume)
    assert list(volume.unreadable) == [8]


@pytest.mark.parametrize("name", ["scan.nrrd", "scan.mha", "scan.mhd"])
@pytest.mark.parametrize("hu", [HU[3], PHASES], ids=["2-D", "4-D"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_itk_output_is_read(tmp_path, name, hu, is_compressed):
    image = SimpleITK.GetImageFromArray(hu, isVector=False)
    image.SetSpacing((2.5, 2.5, 5, 1)[: hu.ndim])
    SimpleITK.WriteImage(image, tmp_path / name, is_compressed)
    assert np.array_equal(
        [read_whole_grid(volume) for volume in read_scans(tmp_path / name)], np.array(hu, ndmin=4)
    )


@pytest.mark.parametrize("list_axis", [0, 3])
def test_slicer_sequence_yields_one_volume_per_phase(tmp_path, list_axis):
    kinds, steps = ["domain"] * 3, np.diag([2.5, 2.5, 5]).tolist()
    kinds.insert(list_axis, "list")
    steps.insert(list_axis, [np.nan] * 3)
    header = {"kinds": kinds, "space": "left-posterior-superior", "space directions": np.array(steps)}
    nrrd.write(str(tmp_path / "a.seq.nrrd"), np.moveaxis(PHASES.T, 3, list_axis), header)
    assert np.array_equal([read_whole_grid(volume) for volume in read_volumes(tmp_path)], PHASES)


@pytest.mark.parametrize("shape", [(40, 40, 3), (9, 40, 40, 3)])
def test_colour_channels_are_not_read_as_phases(tmp_path, shape):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.ones(shape, np.int16), True), tmp_path / "a.nrrd")
    assert get_outcomes(read_scans(tmp_path)) == ["not-hounsfield"]
