"""Grouping of slices into volumes, and slice positions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db.imaging.read import read_datasets
from tests.support.phantom import make_datasets, make_phantom
from tests.support.reading import get_outcomes, read_whole_grid

SERIES_TAGS = {"PatientID": "p", "StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4"}
BODY_HU = make_phantom(1, 16)


def make_block(z_mm, level=0, **tags):
    """Slices of one series, with an HU offset of `10 * level` that `read_levels` recovers."""
    return make_datasets(np.repeat(BODY_HU + 10 * level, len(z_mm), axis=0), list(z_mm), **SERIES_TAGS | tags)


def read_levels(volume):
    return set((read_whole_grid(volume)[:, 8, 8] - BODY_HU[0, 8, 8]) // 10)


def read_z_positions(series):
    return [volume.z_mm.tolist() for volume in read_datasets(series)]


@given(st.lists(st.integers(-2000, 2000), min_size=1, max_size=12, unique=True), st.randoms())
def test_distinct_positions_form_one_ascending_volume(z_mm, random):
    series = make_block(z_mm, InstanceNumber=lambda index: random.choice([None, 1, index]))
    assert read_z_positions(series + series[::2]) == [sorted(z_mm)]


@given(
    st.integers(5, 12),
    st.integers(2, 3),
    st.sampled_from([0, 1.3, 5]),
    st.sampled_from([1, -1]),
    st.randoms(),
)
def test_phases_are_never_mixed(slice_count, phase_count, shift_mm, direction, random):
    series = [
        dataset
        for phase in range(phase_count)
        for dataset in make_block(
            np.arange(slice_count)[::direction] * 5 + phase * shift_mm, phase, AcquisitionNumber=phase
        )
    ]
    random.shuffle(series)
    volumes = list(read_datasets(series))
    assert [(len(volume), read_levels(volume)) for volume in volumes] == [
        (slice_count, {n}) for n in range(phase_count)
    ]


@pytest.mark.parametrize(
    ("z_mm", "instance_numbers"),
    [
        (range(0, 50, 5), (lambda i: i + 1, lambda i: i + 11)),
        (range(45, -5, -5), (lambda i: i + 1, lambda i: i + 11)),
        (range(20, 70, 5), (lambda i: i + 1, lambda i: i + 11)),
        (range(0, 50, 5), (lambda i: 2 * i, lambda i: 2 * i + 1)),
    ],
    ids=["repeated", "reversed", "shifted", "alternating"],
)
def test_instance_number_separates_phases_without_acquisition_number(z_mm, instance_numbers):
    series = make_block(range(0, 50, 5), 0, InstanceNumber=instance_numbers[0]) + make_block(
        z_mm, 1, InstanceNumber=instance_numbers[1]
    )
    assert [(len(volume), read_levels(volume)) for volume in read_datasets(series)] == [(10, {0}), (10, {1})]


def test_two_kernels_yield_two_volumes():
    series = make_block(range(0, 50, 5), 0, ConvolutionKernel="B30f") + make_block(
        range(0, 50, 5), 1, ConvolutionKernel="B70f"
    )
    assert sorted(map(sorted, map(read_levels, read_datasets(series)))) == [[0], [1]]


def test_phases_with_several_acquisitions_are_separated():
    series = make_block(range(0, 60, 5), 0, AcquisitionNumber=lambda i: i // 4)
    series += make_block(range(0, 60, 5), 1, AcquisitionNumber=lambda i: 3 + i // 4)
    assert [(len(volume), read_levels(volume)) for volume in read_datasets(series)] == [(12, {0}), (12, {1})]


@pytest.mark.parametrize("acquisition", [1, 2])
def test_adjacent_blocks_merge_without_overlap(acquisition):
    lower = make_block(range(0, 30, 5), AcquisitionNumber=1)
    upper = make_block(range(25, 60, 5), AcquisitionNumber=acquisition, InstanceNumber=lambda i: 7 + i)
    assert read_z_positions(lower + upper) == [list(range(0, 60, 5))]


def test_per_slice_acquisition_number_does_not_split_volume():
    z_mm = [0, 5, 10, 20, 25, 30]
    assert read_z_positions(make_block(z_mm, AcquisitionNumber=lambda i: 7 * i % 6)) == [z_mm]


def test_duplicate_instance_uid_keeps_all_slices():
    assert read_z_positions(make_block([0, 5, 10], SOPInstanceUID="1.2")) == [[0, 5, 10]]


def test_patients_with_same_series_uid_are_separated():
    assert read_z_positions(make_block([0, 5, 10]) + make_block([15, 20, 25], PatientID="q")) == [
        [0, 5, 10],
        [15, 20, 25],
    ]


@pytest.mark.parametrize(
    ("z_mm", "notes"),
    [
        ([0, 5.02, 9.97, 15, 20.01], []),
        ([0, 5, 10, 192, 197], ["A gap of 182.0 mm above z = 10.0 mm"]),
        ([0, 2.5, 5, 7.5, 15, 22.5, 30], ["The slice spacing changes, from 2.5 to 7.5 mm"]),
    ],
)
def test_uneven_spacing_is_kept_and_noted(z_mm, notes):
    (volume,) = read_datasets(make_block(z_mm, SliceThickness=1))
    assert (volume.z_mm.tolist(), volume.notes) == (z_mm, notes)


def test_tilted_slice_uses_z_of_centre():
    tilted = make_datasets(
        make_phantom(3, 65), ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28], GantryDetectorTilt=-16
    )
    (volume,) = read_datasets(tilted)
    assert volume.z_mm == pytest.approx(np.array([0, 5, 10]) - 80 * 0.28)
    assert volume.centre_mm == pytest.approx((0, -80 + 80 * 0.96))
    assert read_whole_grid(volume).shape == (3, 62, 65)


def test_changing_field_of_view_does_not_split_volume():
    series = make_block([0, 5, 10], PixelSpacing=[5, 5]) + make_block([15, 20, 25])
    (volume,) = read_datasets(series)
    grid = read_whole_grid(volume)
    assert grid.shape == (6, 32, 32)
    assert np.array_equal(grid[5, 8:24, 8:24], BODY_HU[0].clip(-1024))


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "not-transverse"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "not-transverse"),
        ({"ImageOrientationPatient": [0] * 6}, "no-geometry"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "no-geometry"),
        ({"ImagePositionPatient": None}, "no-geometry"),
        ({"PixelSpacing": None}, "no-geometry"),
        ({"PixelSpacing": [0, 0]}, "no-geometry"),
        ({"NumberOfFrames": 4}, "no-geometry"),
        ({"Rows": 8}, "stray-image"),
        ({"Modality": "MR"}, "not-ct"),
        ({"Modality": "PT"}, "not-ct"),
        ({"Modality": "SR", "SOPClassUID": "1.2.840.10008.5.1.4.1.1.88.67", "Rows": None}, "not-ct"),
        ({"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}, "not-hounsfield"),
        ({"BitsAllocated": 8}, "not-hounsfield"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, "not-hounsfield"),
        *(
            ({"RescaleType": rescale_type}, "not-hounsfield")
            for rescale_type in ("MGML", "Z_EFF", "ED", "HU_MOD")
        ),
        ({"Rows": 60000, "Columns": 60000}, "too-large"),
        ({"PixelSpacing": [1000, 1000]}, "too-large"),
    ],
)
def test_invalid_image_is_skipped_without_affecting_series(tags, reason):
    assert get_outcomes(read_datasets(make_block([5], **tags) + make_block([0, 5, 10]))) == [3, reason]


@pytest.mark.parametrize(
    "tags",
    [{"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"]}, {"RescaleType": "US"}, {"Modality": None}],
)
def test_supported_tag_variants_are_accepted(tags):
    assert get_outcomes(read_datasets(make_block([0, 5], **tags))) == [2]


@pytest.mark.parametrize("keyword", ["AcquisitionNumber", "TemporalPositionIdentifier"])
def test_phases_with_half_slice_offset_are_not_interleaved(keyword):
    series = [
        dataset for n in (0, 1) for dataset in make_block(np.arange(10) * 5 + 2.5 * n, n, **{keyword: n + 1})
    ]
    assert [(len(volume), read_levels(volume)) for volume in read_datasets(series)] == [(10, {0}), (10, {1})]


def test_per_rotation_acquisition_number_does_not_split_volume():
    series = make_block(np.arange(16) * 5.0, 0, AcquisitionNumber=lambda index: index // 4)
    assert [len(volume) for volume in read_datasets(series)] == [16]
