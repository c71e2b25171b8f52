"""Original files and full-resolution pixels."""

import shutil

import nibabel
import numpy as np
import pytest

from ctloc_db.errors import RefusalError, UsageError
from ctloc_db.imaging.originals import read_full_resolution, read_original_files, reopen_images, write_nifti
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.voxels.in_memory import read_array
from tests.support.phantom import (
    make_datasets,
    make_enhanced_dataset,
    make_nifti,
    make_phantom,
    save_datasets,
    write_series,
)

HU = make_phantom(6)


def test_original_files_from_zip_are_unmodified(tmp_path):
    directory = write_series(tmp_path / "scan", HU)
    (volume,) = read_scans(shutil.make_archive(directory, "zip", directory))
    actual = [data for _, data in read_original_files(volume.location, volume.images[2:4])]
    assert actual == [(directory / name).read_bytes() for name in ("0002.dcm", "0003.dcm")]


def test_multi_frame_file_is_yielded_once(tmp_path):
    (volume,) = read_scans(save_datasets(tmp_path, [make_enhanced_dataset(make_datasets(HU))]))
    assert len(list(read_original_files(volume.location, volume.images))) == 1


def test_changed_files_are_refused(tmp_path):
    (volume,) = read_scans(write_series(tmp_path, HU))
    (tmp_path / "0001.dcm").replace(tmp_path / "0000.dcm")
    (tmp_path / "0002.dcm").write_bytes((tmp_path / "0002.dcm").read_bytes()[:-2])
    for image, cause in zip(volume.images, ["different image", "No such file", "truncated"], strict=False):
        with pytest.raises(RefusalError, match=cause):
            list(read_original_files(volume.location, [image]))
    with pytest.raises(RefusalError, match="no longer"):
        reopen_images(volume.location, volume.images)


def test_nifti_has_no_dicom_originals(tmp_path):
    make_nifti(HU).to_filename(tmp_path / "a.nii")
    (volume,) = read_scans(tmp_path)
    with pytest.raises(UsageError):
        read_original_files(volume.location, volume.images)


def test_reopen_images_reads_only_requested_files(tmp_path):
    write_series(tmp_path, HU)
    (volume,) = read_scans(tmp_path)
    (tmp_path / "0000.dcm").unlink()
    hu, affine = read_full_resolution(reopen_images(volume.location, volume.images[2:5]), range(3))
    assert np.array_equal(hu, HU[2:5])
    assert affine[2].tolist() == [0, 0, 5, 10]


def test_nifti_output_keeps_values_and_patient_coordinates(tmp_path):
    tags = {"ImageOrientationPatient": [-1, 0, 0, 0, -0.96, 0.28], "RescaleIntercept": -1023.5}
    (volume,) = read_scans(write_series(tmp_path, HU, pixel_mm=(1, 2), **tags))
    write_nifti(volume, [1, 2, 3], tmp_path / "out.nii.gz")
    image = nibabel.load(tmp_path / "out.nii.gz")
    assert np.array_equal(image.get_fdata().T, HU[1:4] + 0.5)
    assert image.affine @ [3, 10, 2, 1] == pytest.approx([63 + 6, 31.5 + 9.6, 15 + 2.8, 1])


def test_read_full_resolution_refuses_gap():
    with pytest.raises(RefusalError, match="evenly"):
        read_full_resolution(read_array(HU, (5, 1, 1)), [0, 1, 4])


@pytest.mark.parametrize(
    ("padding_hu", "tags"), [(-2048, {"PixelPaddingValue": -2048}), (-2048, {}), (-3024, {}), (0, {})]
)
def test_nifti_output_replaces_padding_with_air(padding_hu, tags, tmp_path):
    rows, columns = np.indices(HU.shape[1:]) - 31.5
    is_padding = np.hypot(rows, columns) > 32
    hu = HU.copy()
    hu[:, 32, 32] = -1500  # a streak artefact is not padding
    images = make_datasets(hu, RescaleIntercept=0, PixelRepresentation=1)
    for image, pixels in zip(images, np.where(is_padding, padding_hu, hu), strict=True):
        image.PixelData = pixels.astype("<i2").tobytes()
        for keyword, value in tags.items():
            image.add_new(keyword, "SS", value)
    (volume,) = read_scans(save_datasets(tmp_path / "scan", images))
    write_nifti(volume, range(len(volume)), tmp_path / "out.nii")
    assert np.array_equal(nibabel.load(tmp_path / "out.nii").get_fdata().T, np.where(is_padding, -1024, hu))
