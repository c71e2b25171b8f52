"""A straightened radiograph of the spine and ribs, of which each slice gives one row."""

from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.features.body import crop_square

BOX_SIZE = 80  # pixels of the working grid around the spine: 200 mm
# Row bands of that box: anterior and posterior vertebral body, canal, and arches with the ribs.
_BAND_EDGES = (24, 33, 39, 45, 56)
_VERTEBRAL_BODY_ROWS = slice(27, 34)
BAND_COUNT = len(_BAND_EDGES)
SIDE_WIDTH = 44  # pixels of a row that belong to one side; the two overlap

ROW_MM = 5.0
BINS_MM = np.arange(900.0, 1561, 6)  # the height bins into which a row is classified

_SEARCH_SIZE = 96  # pixels around the body's centre
_BONE_WINDOW_HU = np.int16(100), np.int16(400)
_BLOOD_POOL_KERNEL = np.ones((7, 7), np.uint8)
_OFFSETS = np.arange(_SEARCH_SIZE, dtype=np.float32) - _SEARCH_SIZE / 2
_SPINE_LOCATION_PRIOR = np.exp(-0.5 * (((_OFFSETS[:, None] - 20) / 22) ** 2 + (_OFFSETS / 20) ** 2))


def find_spine_centre(pixels: NDArray[np.int16], body_centre: tuple[float, float]) -> tuple[float, float]:
    """The (row, column) of the largest mass of bone posterior to `body_centre`."""
    search_window = crop_square(pixels, body_centre, _SEARCH_SIZE).clip(*_BONE_WINDOW_HU)
    # The top hat removes blood pools: contrast agent in the heart and aorta.
    bone = np.minimum(cv2.morphologyEx(search_window, cv2.MORPH_TOPHAT, _BLOOD_POOL_KERNEL), 200)
    bone_density = cv2.blur(cv2.boxFilter(bone, cv2.CV_32F, (13, 21)), (9, 13))
    _, _, _, (column, row) = cv2.minMaxLoc(bone_density * _SPINE_LOCATION_PRIOR)
    return body_centre[0] + float(_OFFSETS[row]), body_centre[1] + float(_OFFSETS[column])


def compute_radiograph_rows(boxes: NDArray[np.int16]) -> NDArray[np.float32]:
    """(slice, row, column) in HU -> (slice, band, column): each band's maximum, and the vertebral mean."""
    bands = [boxes[:, start:stop].max(1) for start, stop in pairwise(_BAND_EDGES)]
    hu = np.stack([*bands, boxes[:, _VERTEBRAL_BODY_ROWS].mean(1)], 1, dtype=np.float32)
    return np.clip((hu - 60) / 500, 0, 1.5)


def split_sides(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """(slice, band, column) -> (2, band, slice, `SIDE_WIDTH`), each side from its outer edge inwards."""
    return np.ascontiguousarray(
        np.stack([rows[..., :SIDE_WIDTH], rows[..., ::-1][..., :SIDE_WIDTH]]).swapaxes(1, 2)
    )
