"""Variants of a real series, as found in archives, are read and located like the original."""

import copy
import random
import shutil

import cv2
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

from ctloc_db.imaging.originals import write_nifti
from ctloc_db.imaging.read import get_example_path, read_scans
from tests.support.phantom import (
    generate_uid,
    load_grid,
    make_enhanced_dataset,
    save_datasets,
    set_tags,
    transcode_series,
)
from tests.support.reading import get_outcomes, read_volumes

SLICE_STEP = 3  # every third slice keeps these tests short


def transform_pixels(series, transform, **tags):
    pixels = [np.ascontiguousarray(transform(dataset.pixel_array)) for dataset in series]
    rows, columns = pixels[0].shape
    return set_tags(series, PixelData=lambda i: pixels[i].tobytes(), Rows=rows, Columns=columns, **tags)


def make_orientation_writer(transform, row_cosines, column_cosines):
    def write_variant(series, directory):
        return save_datasets(
            directory,
            transform_pixels(series, transform, ImageOrientationPatient=[*row_cosines, *column_cosines]),
        )

    return write_variant


def write_shuffled(series, directory):
    random.Random(0).shuffle(series)
    return save_datasets(directory, set_tags(series, InstanceNumber=lambda i: i, SliceLocation=None))


def write_rotated(series, directory):
    cos, sin = round(np.cos(np.radians(20)), 6), round(np.sin(np.radians(20)), 6)
    matrix = cv2.getRotationMatrix2D((255.5, 255.5), 20, 1)
    rotate_pixels = lambda pixels: cv2.warpAffine(pixels, matrix, (512, 512))  # noqa: E731
    return make_orientation_writer(rotate_pixels, (cos, sin, 0), (-sin, cos, 0))(series, directory)


def write_downsampled(series, directory):
    row_mm, column_mm = series[0].PixelSpacing
    downsample_pixels = lambda pixels: cv2.resize(pixels, (320, 256), interpolation=cv2.INTER_AREA)  # noqa: E731
    return save_datasets(
        directory,
        transform_pixels(
            series, downsample_pixels, PixelSpacing=[round(2 * row_mm, 6), round(1.6 * column_mm, 6)]
        ),
    )


def make_padding_writer(value, declared_value=None):
    is_padding = np.hypot(*np.mgrid[-255.5:256, -255.5:256]) > 256

    def write_variant(series, directory):
        transform_pixels(series, lambda pixels: np.where(is_padding, np.int16(value), pixels))
        for dataset in series if declared_value else ():
            dataset.add_new("PixelPaddingValue", "SS", declared_value)
        return save_datasets(directory, series)

    return write_variant


def write_rescaled_per_slice(series, directory):
    for index, dataset in enumerate(series):
        factor, shift = 1 + index % 2, 7 * index
        dataset.PixelData = ((dataset.pixel_array + shift) * factor).astype("<i2").tobytes()
        dataset.RescaleSlope, dataset.RescaleIntercept = 1 / factor, -1024 - shift
    return save_datasets(directory, series)


def write_without_rescale(series, directory):
    return save_datasets(
        directory,
        transform_pixels(series, lambda pixels: pixels - 1024, RescaleSlope=None, RescaleIntercept=None),
    )


def write_multi_frame(series, directory):
    random.Random(0).shuffle(series)
    return save_datasets(directory, [make_enhanced_dataset(series)])


def write_without_preamble(series, directory):
    directory.mkdir()
    for index, dataset in enumerate(series):
        dataset.preamble = None
        del dataset.file_meta
        pydicom.dcmwrite(directory / f"IM{index}", dataset, implicit_vr=True, little_endian=True)
    return directory


def write_zipped(series, directory):
    return shutil.make_archive(directory, "zip", save_datasets(directory / "a" / "b", series).parents[1])


def write_reoriented_nifti(series, directory):
    (volume,) = read_scans(save_datasets(directory, series))
    write_nifti(volume, range(len(volume)), directory / "plain.nii")
    nibabel.load(directory / "plain.nii").as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(
        directory / "a.nii"
    )
    return directory / "a.nii"


def write_with_gap(series, directory):
    return save_datasets(directory, series[:6] + series[10:])


def write_tilted(series, directory):
    """Simulates gantry tilt, keeping the slice centres. The pixels are not resampled."""
    for dataset in series:
        row_mm, column_mm = dataset.PixelSpacing
        x, y, z = dataset.ImagePositionPatient
        dataset.PixelSpacing = [round(row_mm / 0.96, 6), column_mm]
        dataset.ImagePositionPatient = [x, y, round(z + 255.5 * row_mm / 0.96 * 0.28, 4)]
    return save_datasets(directory, set_tags(series, ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28]))


# name: (writer function, maximum mean difference in HU)
VARIANTS = {
    "shuffled": (write_shuffled, 0),
    "prone": (make_orientation_writer(lambda pixels: pixels[::-1, ::-1], (-1, 0, 0), (0, -1, 0)), 0.01),
    "feet-first": (make_orientation_writer(np.fliplr, (-1, 0, 0), (0, 1, 0)), 0.01),
    "decubitus": (make_orientation_writer(np.rot90, (0, 1, 0), (-1, 0, 0)), 0.01),
    "rotated": (write_rotated, 12),
    "tilted": (write_tilted, 0),
    "downsampled": (write_downsampled, 5),
    "padded": (make_padding_writer(-2000), 2),
    "padded-bright": (make_padding_writer(3000, declared_value=3000), 2),
    "padded-bright-undeclared": (make_padding_writer(1024), 2),
    "rescaled-per-slice": (write_rescaled_per_slice, 0),
    "without-rescale": (write_without_rescale, 0),
    "jpeg-lossless": (
        lambda series, directory: save_datasets(directory, transcode_series(series, uid.JPEGLosslessSV1)),
        0,
    ),
    "multi-frame": (write_multi_frame, 0),
    "no-preamble": (write_without_preamble, 0),
    "zipped": (write_zipped, 0),
    "nifti": (write_reoriented_nifti, 0.01),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_reference_grid(name, real_series, reference_grid, tmp_path):
    write_variant, tolerance_hu = VARIANTS[name]
    grid, z_mm = load_grid(write_variant(real_series[::SLICE_STEP], tmp_path / "scan"))
    expected = reference_grid[0][::SLICE_STEP]
    margin = (grid.shape[1] - expected.shape[1]) // 2  # a rotated square needs a larger grid
    grid = grid[:, margin : grid.shape[1] - margin, margin : grid.shape[2] - margin]
    assert z_mm == pytest.approx(reference_grid[1][::SLICE_STEP], abs=0.001)
    assert np.abs(grid - expected).mean() <= tolerance_hu


def test_variant_heights_match_reference_series(client, real_series, tmp_path):
    def locate_heights(write_variant, name):
        (location,) = client.locate(write_variant(copy.deepcopy(real_series[::SLICE_STEP]), tmp_path / name))
        assert location.status == "located", name
        return {round(located_slice.z_mm, 1): located_slice.height_mm for located_slice in location.slices}

    expected = locate_heights(lambda series, directory: save_datasets(directory, series), "reference")
    variants = {name: write_variant for name, (write_variant, _) in VARIANTS.items()} | {
        "gap": write_with_gap
    }
    errors_mm = {
        name: np.mean(
            [abs(height - expected[z_mm]) for z_mm, height in locate_heights(write_variant, name).items()]
        )
        for name, write_variant in variants.items()
    }
    assert max(errors_mm.values()) <= 3, errors_mm


def test_two_phases_with_one_series_uid_are_separated(real_series, reference_grid, tmp_path):
    series = real_series[::SLICE_STEP]
    save_datasets(tmp_path, series, "b")
    second_phase = transform_pixels(
        series, lambda pixels: pixels + 20, AcquisitionNumber=4, SOPInstanceUID=lambda i: generate_uid()
    )
    first, second = read_volumes(save_datasets(tmp_path, second_phase, "a"))
    assert np.array_equal(first.read_grid([5])[0], reference_grid[0][5 * SLICE_STEP])
    assert np.median(second.read_grid([5]) - first.read_grid([5])) == 20
    assert first.fingerprint() != second.fingerprint()


@pytest.mark.parametrize(
    "window",
    [
        lambda stored: np.clip((stored - 864.0) * 255 / 400, 0, 255),
        lambda stored: np.clip(stored - 1024, -160, 240),
        lambda stored: np.clip(stored - 1024, -1350, 150),
        lambda stored: stored,
        lambda stored: np.where(stored <= 0, -2000, stored),
    ],
    ids=["0-255", "soft-tissue", "lung", "intercept-lost", "intercept-lost-padded"],
)
def test_non_hounsfield_values_are_refused(window, real_series, tmp_path):
    series = transform_pixels(
        real_series[::10], lambda stored: window(stored).astype("<i2"), RescaleIntercept=None
    )
    assert get_outcomes(read_scans(save_datasets(tmp_path, series))) == ["not-hounsfield"]


def test_field_of_view_without_air_is_accepted(real_series, tmp_path):
    series = transform_pixels(real_series[:3], lambda pixels: pixels[220:360, 190:330])
    assert get_outcomes(read_scans(save_datasets(tmp_path, series))) == [3]


def test_prone_series_has_posterior_spine(shared):
    (volume,) = read_scans(shared / "dicom" / "pelvis-prone")
    grid = volume.read_grid([len(volume) - 1])[0]
    middle = grid[:, grid.shape[1] // 3 : -grid.shape[1] // 3]
    assert np.nonzero(middle > 200)[0].mean() > np.nonzero(middle > -200)[0].mean() + 5


def test_example_pixels_match_pydicom():
    (volume,) = read_scans(get_example_path())
    (full_slice,) = volume.read_full([0])
    expected = pydicom.dcmread(get_example_path()).pixel_array - 1024
    is_padding = full_slice.hu != expected
    assert (expected[is_padding] <= -1200).all() and (full_slice.hu[is_padding] == -1024).all()
    assert is_padding[0, 0] and not is_padding[100:-100, 100:-100].any()
