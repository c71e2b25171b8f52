"""Renders the two views on which vertebrae are counted. Both follow the spine, as in scoliosis."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.features.body import compute_body_mask, compute_tissue_mask
from ctloc_db.imaging.grid import PIXEL_MM
from ctloc_db.imaging.hounsfield import AIR_HU
from ctloc_db.imaging.volume import Volume
from ctloc_db.prediction.gaps import is_covered
from ctloc_db.prediction.series_fit import Floats, sample_slices

_MAX_SLICE_COUNT = 500
_BONE_RANGE_HU = (100, 300)  # from soft tissue to certain bone
_SPINE_WINDOW_PIXELS = (7, 19)  # columns and rows: a vertebral body with its arch
_MIDLINE_SD_PIXELS = 16
_SMOOTHING_MM = 40.0
_MIN_CUT_MM = 25.0  # the length of the contact between the body and the edge of the field of view


@dataclass(frozen=True)
class SpineViews:
    """Images in HU, with a row for each z from `top_z_mm` down, and `PIXEL_MM` between rows and columns."""

    top_z_mm: float
    sagittal_hu: NDArray[np.float32]  # front to back
    ribs_hu: NDArray[np.float32]  # right to left: the maximum from the spine to the back
    spine_row: float  # the spine's median column in `sagittal_hu`
    spine_column: float  # and in `ribs_hu`


def render_spine_views(volume: Volume, indices: NDArray[np.intp]) -> SpineViews:
    """Reads the slices `indices`, at most every 2.5 mm."""
    indices = np.union1d(
        indices[sample_slices(volume.z_mm[indices], PIXEL_MM, _MAX_SLICE_COUNT)], indices[-1]
    )
    z_mm, grid = volume.z_mm[indices], np.concatenate(list(volume.iter_chunks(indices.tolist())))
    masks = np.array([compute_body_mask(pixels) for pixels in grid], bool)
    grid = np.where(masks, grid, np.int16(AIR_HU))  # without the table
    points = np.array([_find_spine(pixels, mask) for pixels, mask in zip(grid, masks, strict=True)])
    is_near = np.abs(z_mm[:, None] - z_mm) <= _SMOOTHING_MM
    points = np.array([np.median(points[row_is_near], axis=0) for row_is_near in is_near])
    rows, columns = (is_near @ points / is_near.sum(1, keepdims=True)).T
    sagittal_lines = [
        cv2.getRectSubPix(pixels.astype(np.float32), (2, len(pixels)), (column, (len(pixels) - 1) / 2)).mean(
            1
        )
        for pixels, column in zip(grid, columns.tolist(), strict=True)
    ]
    rib_lines = [pixels[max(round(row) - 2, 0) :].max(0) for pixels, row in zip(grid, rows, strict=True)]
    sagittal_hu, ribs_hu = (
        _resample_rows(volume, z_mm, np.array(lines)) for lines in (sagittal_lines, rib_lines)
    )
    return SpineViews(
        float(z_mm[-1]), sagittal_hu, ribs_hu, float(np.median(rows)), float(np.median(columns))
    )


def is_body_cut(pixels: NDArray[np.int16]) -> bool:
    """Whether tissue reaches the edge of a square or circular field of view, on the working grid."""
    tissue = compute_tissue_mask(pixels) > 0
    row_count, column_count = pixels.shape
    rows, columns = np.indices(pixels.shape)
    depth = min(pixels.shape) / 2 - np.hypot(rows - (row_count - 1) / 2, columns - (column_count - 1) / 2)
    contact = sum(edge.sum() for edge in (tissue[0], tissue[-1], tissue[:, 0], tissue[:, -1]))
    if not tissue[depth < -1.5].any():  # the corners may be padding
        contact = max(contact, tissue[(depth > 0.5) & (depth <= 1.5)].sum())
    return bool(contact * PIXEL_MM >= _MIN_CUT_MM)


def _find_spine(pixels: NDArray[np.int16], mask: NDArray[np.bool_]) -> tuple[int, int]:
    """The row and column of the densest bone near the body's midline, in its posterior part."""
    if not mask.any():
        return pixels.shape[0] // 2, pixels.shape[1] // 2
    body_rows, body_columns = np.nonzero(mask)
    bone = np.interp(pixels, _BONE_RANGE_HU, (0.01, 1)).astype(np.float32)
    score: Floats = cv2.GaussianBlur(cv2.blur(bone, _SPINE_WINDOW_PIXELS), (0, 0), 2).astype(float)
    score *= np.exp(-0.5 * ((np.arange(pixels.shape[1]) - body_columns.mean()) / _MIDLINE_SD_PIXELS) ** 2)
    score[: round(body_rows.mean() - body_rows.std() / 2)] = 0
    return divmod(int(score.argmax()), pixels.shape[1])


def _resample_rows(volume: Volume, z_mm: Floats, lines: NDArray[np.number]) -> NDArray[np.float32]:
    rows_z_mm = np.arange(z_mm[-1], z_mm[0] - PIXEL_MM / 2, -PIXEL_MM)
    hu = np.array([np.interp(rows_z_mm, z_mm, column) for column in lines.T], np.float32).T
    hu[~is_covered(volume.z_mm, rows_z_mm)] = AIR_HU
    return np.ascontiguousarray(hu)
