"""An interpretation of the paper's baseline (Emrich et al. 2010): gradients and texture on a spatial pyramid.

It follows a one-line description, not the authors' code. Like every descriptor, it is projected and searched
by cosine distance; the authors used Euclidean distance on the raw features.
"""

from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import UsageError
from ctloc_db.features.body import compute_body_mask

_IMAGE_SIZE = 64  # the body's bounding box is scaled to this square
_MIN_CONTRAST_HU = 20.0  # above the noise
_NEIGHBOUR_OFFSETS = [(row, column) for row in range(3) for column in range(3) if (row, column) != (1, 1)]
_TEXTURE_COUNT = len(_NEIGHBOUR_OFFSETS) + 1  # a pixel's texture is its number of brighter neighbours


@dataclass(frozen=True)
class PyramidDescriptor:
    kind: ClassVar[str] = "pyramid"

    levels: int = 3  # of 1, 4, 16... cells
    directions: int = 8

    def __post_init__(self) -> None:
        if not (1 <= self.levels <= 4 and 2 <= self.directions <= 16):
            raise UsageError("`levels` must be from 1 to 4, and `directions` from 2 to 16.")

    @property
    def size(self) -> int:
        return (self.directions + _TEXTURE_COUNT) * sum(4**level for level in range(self.levels))

    def extract_features(self, grid: NDArray[np.int16]) -> NDArray[np.float32]:
        features = np.full((len(grid), self.size), np.nan, np.float32)
        for pixels, row in zip(grid, features, strict=True):
            left, top, width, height = cv2.boundingRect(compute_body_mask(pixels))
            if width:
                crop = pixels[top : top + height, left : left + width].astype(np.float32)
                row[:] = self._compute_histograms(
                    cv2.resize(crop, (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=cv2.INTER_AREA)
                )
        return features

    def _compute_histograms(self, image: cv2.typing.MatLike) -> NDArray[np.float64]:
        magnitude, angle = cv2.cartToPolar(cv2.Sobel(image, -1, 1, 0), cv2.Sobel(image, -1, 0, 1))
        direction = np.rint(angle * (self.directions / (2 * np.pi))).astype(int) % self.directions
        padded = np.pad(image, 1, mode="edge") - np.float32(_MIN_CONTRAST_HU)
        texture = np.sum(
            [
                padded[row : row + _IMAGE_SIZE, column : column + _IMAGE_SIZE] > image
                for row, column in _NEIGHBOUR_OFFSETS
            ],
            axis=0,
        )
        histograms = []
        for level in range(self.levels):
            axis_cells = np.arange(_IMAGE_SIZE) * 2**level // _IMAGE_SIZE
            cell = axis_cells[:, None] * 2**level + axis_cells
            for bins, bin_count, weights in (
                (direction, self.directions, magnitude.ravel()),
                (texture, _TEXTURE_COUNT, None),
            ):
                histogram = np.bincount((cell * bin_count + bins).ravel(), weights, 4**level * bin_count)
                histograms.append(histogram / max(histogram.sum(), 1))
        return np.sqrt(np.concatenate(histograms))  # so that every level's histogram has unit norm
