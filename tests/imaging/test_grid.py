"""The working grid, and the digests of the pixels that it is made from."""

import cv2
import numpy as np
import pytest

from ctloc_db.catalog.contents import read_checksums
from ctloc_db.imaging.read import read_datasets
from ctloc_db.imaging.voxels.in_memory import read_array
from tests.support.phantom import make_datasets
from tests.support.reading import read_whole_grid

# Every 12-bit value, in a pattern that no library version can change.
STORED_VALUES = (np.arange(2 * 48 * 64).reshape(2, 48, 64) ** 2 // 7 % 4096).astype("<u2")


@pytest.mark.parametrize(
    ("shape", "pixel_mm"), [((512, 512), 0.977), ((1024, 1024), 0.31), ((333, 97), 1.25), ((64, 71), 2.4)]
)
def test_grid_is_mean_by_area(shape, pixel_mm):
    """White noise would show any aliasing."""
    hu = np.random.default_rng(0).uniform(-1500, 3500, shape).astype(np.float32)
    (grid,) = read_whole_grid(read_array(hu, pixel_mm))
    expected = cv2.resize(hu.clip(-1024, 3071), grid.shape[::-1], interpolation=cv2.INTER_AREA)
    assert np.abs(grid - expected).max() < 1.5


@pytest.mark.parametrize(
    ("tags", "fingerprint_prefix", "checksums"),
    [
        ({}, "a7485f178761e350", {0: 1663745248, 1: 2367646212}),
        ({"BitsStored": 11, "PixelRepresentation": 0}, "793f8aee354bb5ca", {0: 404115458, 1: 271020200}),
        ({"BitsStored": 12, "RescaleIntercept": 0}, "5e0864862394bf23", {0: 2689795516, 1: 723883037}),
        (
            {"RescaleSlope": 0.731, "RescaleIntercept": -1000.3},
            "57eb68049342c100",
            {0: 2725284441, 1: 3188643331},
        ),
        (
            {"PixelRepresentation": 0, "PixelPaddingValue": 0, "PixelPaddingRangeLimit": 900},
            "b2082c0004542373",
            {0: 414392434, 1: 1542044828},
        ),
    ],
)
def test_dicom_digests_equal_those_of_release_0_3(tags, fingerprint_prefix, checksums):
    volume = read_stored_values(tags)
    assert (volume.fingerprint()[:16], read_checksums(volume, [0, 1])) == (fingerprint_prefix, checksums)


def test_voxel_fingerprint_equals_that_of_release_0_3():
    assert (
        read_array(STORED_VALUES.astype(np.int16) - 1024, (5, 1, 1)).fingerprint()[:16] == "8be342464dfdc4a5"
    )


def read_stored_values(tags):
    datasets = make_datasets(
        STORED_VALUES,
        pixel_mm=1.0,
        StudyInstanceUID="1.1",
        SeriesInstanceUID="1.2",
        SOPInstanceUID=lambda index: f"1.3.{index}",
        PixelData=lambda index: STORED_VALUES[index].tobytes(),
        **tags,
    )
    (volume,) = read_datasets(datasets)
    return volume
