"""An annotated volume as input to training."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.features.body import BACKGROUND_HU, compute_body_mask, crop_square, find_body_centre

SliceImage = NDArray[np.float32]
Point = tuple[float, float]  # (row, column)

SOURCE_SIZE = 176  # pixels around the body: a margin for the crop's translation, rotation and scaling
PIXEL_MM = 2.5
SMALL_VIEW_MM = 250  # a narrower field of view truncates any trunk
MAX_LEG_HEIGHT_MM = 800
MIN_NECK_HEIGHT_MM = 1425

_MIN_ARM_AREA_PIXELS = 120
_MIN_ARM_OFFSET_PIXELS = 28
_MIN_UPPER_ARM_OFFSET_PIXELS = 62
_MIN_UPPER_ARM_HEIGHT_MM = 1250
_MIN_BONE_HU = 300
_FAT_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 11))


@dataclass(frozen=True)
class TrainingVolume:
    grid: NDArray[np.int16]
    z_mm: NDArray[np.float64]
    height_mm: NDArray[np.float64]  # NaN where a slice has no label
    organs: OrganLabels = field(default_factory=dict)
    weight: float = 1.0  # in sampling; lower if its patient has several volumes

    @cached_property
    def centres(self) -> list[Point | None]:
        return [find_body_centre(pixels) for pixels in self.grid]

    def is_small_view(self, index: int) -> bool:
        return bool(
            self.grid.shape[2] * PIXEL_MM < SMALL_VIEW_MM and self.height_mm[index] < MIN_NECK_HEIGHT_MM
        )

    def get_slice_image(
        self, index: int, shift_mm: float = 0, tilt: float = 0, centre: Point | None = None
    ) -> SliceImage:
        """An interpolated plane near slice `index` with slope `tilt`, cropped around `centre` or the body."""
        centre = centre or self.centres[index]
        assert centre is not None
        rows = np.arange(self.grid.shape[1])
        z_mm = self.z_mm[index] + shift_mm + tilt * PIXEL_MM * (rows - centre[0])
        fractional_indices = np.interp(z_mm, self.z_mm, np.arange(len(self.z_mm)))
        lower_indices = fractional_indices.astype(int)
        fraction = (fractional_indices - lower_indices).astype(np.float32)[:, None]
        lower = self.grid[lower_indices, rows]
        upper = self.grid[np.minimum(lower_indices + 1, len(self.grid) - 1), rows]
        plane = (lower + fraction * (upper - lower)).astype(np.int16)
        return crop_square(plane, centre, SOURCE_SIZE).astype(np.float32)

    def extract_arms(self) -> list[NDArray[np.int16]]:
        """A crop of each arm and hand beside the trunk or head."""
        arms = []
        for index in map(int, np.flatnonzero(self.height_mm > MAX_LEG_HEIGHT_MM + 50)):
            pixels, centre = self.grid[index], self.centres[index]
            if self.is_small_view(index) or not centre:
                continue
            body = compute_body_mask(pixels, min_area_fraction=0)
            masks = _find_lateral_components(body, centre[1], _MIN_ARM_OFFSET_PIXELS)
            if not masks and self.height_mm[index] > _MIN_UPPER_ARM_HEIGHT_MM:
                # An upper arm touches the chest, but fat separates their muscles.
                muscle = cv2.morphologyEx((pixels > -20).view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5)))
                masks = [
                    np.asarray(cv2.dilate(mask, _FAT_KERNEL), np.uint8) & body
                    for mask in _find_lateral_components(muscle, centre[1], _MIN_UPPER_ARM_OFFSET_PIXELS)
                ]
            for mask in (mask for mask in masks if pixels[mask > 0].max() > _MIN_BONE_HU):
                isolated = np.where(cv2.dilate(mask, np.ones((3, 3))), pixels, BACKGROUND_HU)
                row, column = np.argwhere(mask).mean(0)
                arms.append(crop_square(isolated, (row, column), SOURCE_SIZE))
        return arms


def _find_lateral_components(mask: NDArray, midline: float, min_offset: float) -> list[NDArray[np.uint8]]:
    """The components of `mask`, other than the largest, whose centre is over `min_offset` from `midline`."""
    _, labels, stats, centres = cv2.connectedComponentsWithStats(mask)
    return [
        (labels == label).view(np.uint8)
        for label in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA])[1:]
        if stats[label, cv2.CC_STAT_AREA] > _MIN_ARM_AREA_PIXELS
        and abs(centres[label, 0] - midline) > min_offset
    ]
