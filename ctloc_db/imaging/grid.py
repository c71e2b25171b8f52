"""Resamples a stored slice to the working grid: patient orientation, 2.5 mm pixels."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging import limits
from ctloc_db.imaging.hounsfield import AIR_HU, MAX_HU
from ctloc_db.imaging.volume import Vector

PIXEL_MM = 2.5
MAX_TILT_DEGREES = 40  # gantries tilt by 30 at most; head reformats go a little further
_MIN_ROTATION_SINE = math.sin(math.radians(0.25))
_BLOCK_ROWS = 4  # output rows of one matrix product; a larger block multiplies more zeros

# Freeing one large block raises glibc's thresholds for `mmap` and trimming. Otherwise it returns each slice's
# temporary arrays to the kernel, and their page faults take a third of the time of locating one slice.
np.empty(24 * limits.MIB, np.uint8)


@dataclass(frozen=True)
class Plane:
    """A slice's size and orientation in the patient (LPS) frame. Refuses non-transverse slices."""

    rows: int
    columns: int
    row_step_mm: Vector  # from one row to the next
    column_step_mm: Vector
    pixel_mm: float = PIXEL_MM  # of the grid; smaller only for rendering

    def __post_init__(self) -> None:
        limits.check_limit("The number of rows or columns", max(self.rows, self.columns), limits.MAX_MATRIX)
        normal = np.cross(self.row_step_mm, self.column_step_mm)
        area = float(np.linalg.norm(normal))
        if not math.isfinite(area) or area <= 0.5 * math.prod(self.spacing_mm):
            raise RefusalError(Reason.NO_GEOMETRY, "The pixel spacing or the orientation is not valid")
        if abs(normal[2]) < area * math.cos(math.radians(MAX_TILT_DEGREES)):
            raise RefusalError(Reason.NOT_TRANSVERSE, "The slices are coronal, sagittal or steeply oblique")
        if min(self.rows, self.columns) < limits.MIN_MATRIX:
            message = f"A transverse slice would have only {self.rows} x {self.columns} pixels"
            raise RefusalError(Reason.NOT_TRANSVERSE, message)
        field_mm = np.multiply(self.spacing_mm, (self.rows, self.columns))
        limits.check_limit("The field of view in mm", field_mm.max(), limits.MAX_FIELD_MM)
        if field_mm.min() < limits.MIN_FIELD_MM:
            message = f"The field of view is only {field_mm.min():.2g} mm; the spacing must be in mm"
            raise RefusalError(Reason.NO_GEOMETRY, message)

    @cached_property
    def spacing_mm(self) -> tuple[float, float]:
        return math.hypot(*self.row_step_mm), math.hypot(*self.column_step_mm)

    @cached_property
    def directions(self) -> NDArray[np.float64]:
        return np.array([self.row_step_mm, self.column_step_mm]) / np.array(self.spacing_mm)[:, None]

    @cached_property
    def to_centre_mm(self) -> Vector:
        """The offset from the centre of the first pixel to the centre of the slice."""
        middle = np.array([self.rows - 1, self.columns - 1]) / 2
        x, y, z = (middle @ np.array([self.row_step_mm, self.column_step_mm])).tolist()
        return x, y, z

    @cached_property
    def grid_shape(self) -> tuple[int, int]:
        rows, columns = np.round(np.abs(self._axes) @ self._reduced_shape).astype(int).tolist()
        return rows, columns

    def to_grid(self, hu: NDArray[np.float32]) -> NDArray[np.int16]:
        """Resamples one slice. Clamps first, so that padding and metal do not affect neighbouring pixels."""
        rows, columns = self._reduced_shape
        reduced: NDArray = cv2.transpose(_reduce_rows(hu.clip(AIR_HU, MAX_HU), rows))
        reduced = cv2.transpose(_reduce_rows(reduced, columns))
        if reduced.shape != (rows, columns):
            reduced = cv2.resize(reduced, (columns, rows), interpolation=cv2.INTER_LINEAR)
        return np.rint(self._reorient_image(reduced)).astype(np.int16)

    @cached_property
    def _projected_steps(self) -> NDArray[np.float64]:
        """Each column is the (y, x) step along an array axis. Dropping z removes a tilt's elongation."""
        return np.array([self.row_step_mm[1::-1], self.column_step_mm[1::-1]]).T

    @cached_property
    def _reduced_shape(self) -> tuple[int, int]:
        row_mm, column_mm = np.linalg.norm(self._projected_steps, axis=0)
        return round(self.rows * row_mm / self.pixel_mm), round(self.columns * column_mm / self.pixel_mm)

    @cached_property
    def _axes(self) -> NDArray[np.float64]:
        axes = self._projected_steps / np.linalg.norm(self._projected_steps, axis=0)
        return np.round(axes) if np.abs(axes).min(axis=0).max() < _MIN_ROTATION_SINE else axes

    @cached_property
    def _is_axis_aligned(self) -> bool:
        return np.count_nonzero(self._axes) == 2

    def _reorient_image(self, image: NDArray) -> NDArray:
        axes = self._axes
        if self._is_axis_aligned:
            row_sign, column_sign = (int(sum(row)) for row in axes.tolist())
            return (image if axes[0, 0] else image.T)[::row_sign, ::column_sign]
        shift = (np.array(self.grid_shape) - 1) / 2 - axes @ (np.array(image.shape) - 1) / 2
        matrix = np.column_stack([axes[::-1, ::-1], shift[::-1]])  # OpenCV uses (x, y) order
        return cv2.warpAffine(image, matrix, self.grid_shape[::-1], borderValue=(AIR_HU,))


def _reduce_rows(image: NDArray, row_count: int) -> NDArray:
    """Averages by area, to at most `row_count` rows. Equal to `cv2.INTER_AREA`, in a third of its time."""
    if row_count >= len(image):
        return image
    indices, weights = _compute_area_weights(len(image), row_count)
    return np.asarray(weights @ image.take(indices, 0)).reshape(-1, image.shape[1])[:row_count]


@lru_cache(maxsize=256)
def _compute_area_weights(
    input_count: int, output_count: int
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """For each block of output rows: its input rows, and their weights as (output row, input row)."""
    scale = input_count / output_count
    starts = scale * np.arange(output_count + -output_count % _BLOCK_ROWS).reshape(-1, _BLOCK_ROWS, 1)
    indices = starts[:, :1].astype(np.intp) + np.arange(math.ceil(_BLOCK_ROWS * scale) + 1)
    overlaps = np.minimum(indices + 1, starts + scale) - np.maximum(indices, starts)
    return indices[:, 0].clip(max=input_count - 1), (overlaps.clip(0) / scale).astype(np.float32)
