"""Renders a volume as images in HU: transverse slices, and coronal and sagittal sections."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ctloc_db.features.body import compute_body_mask
from ctloc_db.imaging.grid import PIXEL_MM, Plane
from ctloc_db.imaging.hounsfield import AIR_HU
from ctloc_db.imaging.volume import FullSlice, Volume
from ctloc_db.prediction.gaps import is_covered
from ctloc_db.prediction.series_fit import sample_slices

SectionPlane = Literal["coronal", "sagittal"]

_MAX_PIXELS = 1024  # along one side of an image
_MAX_VOXELS = 50_000_000  # kept in memory for sections
_BONE_HU = 200
_SPINE_DEPTH_FRACTION = 0.6  # typical position of vertebral bodies, from front to back
_SPINE_RADIUS_PIXELS = 12  # on each side of the body's midline
_SPINE_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class RenderedImage:
    hu: NDArray[np.int16]  # (row, column), in radiological display orientation
    width_mm: float
    height_mm: float
    at: float | None = None  # a section's position, from 0 to 1: front to back, or right to left


def render_grid_slice(hu: NDArray[np.int16]) -> RenderedImage:
    """`hu` is a slice on the working grid."""
    return RenderedImage(hu, hu.shape[1] * PIXEL_MM, hu.shape[0] * PIXEL_MM)


def render_full_slice(original: FullSlice, quarter_turns: int = 0) -> RenderedImage:
    """Renders `original` in patient orientation, at the source's resolution."""
    plane = Plane(original.hu.shape[0], original.hu.shape[1], original.row_step_mm, original.column_step_mm)
    field_mm = np.multiply(plane.spacing_mm, original.hu.shape).max()
    plane = replace(plane, pixel_mm=max(min(plane.spacing_mm), float(field_mm) / _MAX_PIXELS))
    hu = np.rot90(plane.to_grid(original.hu), quarter_turns)
    return RenderedImage(hu, hu.shape[1] * plane.pixel_mm, hu.shape[0] * plane.pixel_mm)


class SectionRenderer:
    """Reads a volume once, about every 2.5 mm, and then renders sections at any position."""

    def __init__(self, volume: Volume) -> None:
        max_slice_count = max(2, _MAX_VOXELS // volume.read_grid([0]).size)
        slice_indices = np.union1d(
            sample_slices(volume.z_mm, PIXEL_MM, max_slice_count), [0, len(volume) - 1]
        )
        self._grid = np.concatenate(list(volume.iter_chunks(slice_indices.tolist())))
        self._height_mm = float(np.ptp(volume.z_mm))
        row_count = min(round(self._height_mm / PIXEL_MM) + 1, _MAX_PIXELS)
        rows_z_mm = np.linspace(volume.z_mm[-1], volume.z_mm[0], max(row_count, 2))
        self._row_positions = np.interp(rows_z_mm, volume.z_mm[slice_indices], np.arange(len(slice_indices)))
        self._is_in_gap = ~is_covered(volume.z_mm, rows_z_mm)
        self._spine_position = _find_spine(self._grid[:: -(-len(slice_indices) // _SPINE_SAMPLE_COUNT)])

    def render_section(
        self, plane: SectionPlane, at: float | None = None, slab_mm: float = 0
    ) -> RenderedImage:
        """If `at` is None, the section passes through the spine. Rows run from highest to lowest slice.

        With `slab_mm`, each pixel is the maximum over that thickness.
        """
        planes = self._grid if plane == "coronal" else self._grid.swapaxes(1, 2)
        last_index = planes.shape[1] - 1
        middle = self._spine_position[plane == "sagittal"] if at is None else round(at * last_index)
        radius = round(slab_mm / PIXEL_MM / 2)
        lines = planes[:, max(middle - radius, 0) : middle + radius + 1].max(axis=1).astype(np.float32)
        lower_rows, fraction = self._row_positions.astype(np.intp), (self._row_positions % 1)[:, None]
        hu = lines[lower_rows] * (1 - fraction) + lines[np.minimum(lower_rows + 1, len(lines) - 1)] * fraction
        hu[self._is_in_gap] = AIR_HU
        return RenderedImage(
            np.rint(hu).astype(np.int16), hu.shape[1] * PIXEL_MM, self._height_mm, middle / last_index
        )


def _find_spine(slices: NDArray[np.int16]) -> tuple[int, int]:
    """Returns the approximate row and column of the spine."""
    body = np.array([compute_body_mask(pixels) for pixels in slices], bool)
    if not body.any():
        return slices.shape[1] // 2, slices.shape[2] // 2
    _, rows, columns = np.nonzero(body)
    front, back = np.percentile(rows, [1, 99])
    middle = round(columns.mean())
    search_columns = slice(max(middle - _SPINE_RADIUS_PIXELS, 0), middle + _SPINE_RADIUS_PIXELS + 1)
    bone_columns = np.nonzero((body & (slices > _BONE_HU))[:, round(rows.mean()) :, search_columns])[2]
    column = search_columns.start + round(np.median(bone_columns)) if len(bone_columns) else middle
    return round(front + _SPINE_DEPTH_FRACTION * (back - front)), column
