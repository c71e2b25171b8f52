"""The paper's descriptor: polar histograms of bone and of air over the body's bounding box."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import UsageError
from ctloc_db.features.body import compute_body_mask

_MAX_SECTORS_OR_SHELLS = 72


@dataclass(frozen=True)
class PolarDescriptor:
    kind: ClassVar[str] = "polar"

    bone_sectors: int = 24
    bone_shells: int = 10
    air_sectors: int = 18
    air_shells: int = 8
    bone_hu: float = 300.0
    air_hu: float = -500.0
    outside: float = -0.25  # the value of a bin that lies entirely outside the crop
    shell_power: float = 2.0
    printed_form: bool = False  # follow the paper's equation 2 instead of the authors' feature table

    def __post_init__(self) -> None:
        counts = (self.bone_sectors, self.bone_shells, self.air_sectors, self.air_shells)
        if not all(1 <= count <= _MAX_SECTORS_OR_SHELLS for count in counts):
            raise UsageError(f"Each sector and shell count must be from 1 to {_MAX_SECTORS_OR_SHELLS}.")

    @property
    def size(self) -> int:
        return self.bone_sectors * self.bone_shells + self.air_sectors * self.air_shells

    def extract_features(self, grid: NDArray[np.int16]) -> NDArray[np.float32]:
        features = np.full((len(grid), self.size), np.nan, np.float32)
        weights = np.repeat(np.arange(1.0, self.bone_shells + 1) ** self.shell_power, self.bone_sectors)
        for pixels, row in zip(grid, features, strict=True):
            mask = compute_body_mask(pixels)
            left, top, width, height = cv2.boundingRect(mask)
            if not width:
                continue
            box = np.s_[top : top + height, left : left + width]
            crop, body = pixels[box], mask[box].view(bool)
            air = crop <= self.air_hu if self.printed_form else (crop <= self.air_hu) & body
            row[: len(weights)] = self._compute_histogram(
                (crop >= self.bone_hu) & body, self.bone_sectors, self.bone_shells, weights
            )
            row[len(weights) :] = self._compute_histogram(air, self.air_sectors, self.air_shells, 1.0)
        return features

    def _compute_histogram(
        self,
        mask: NDArray[np.bool_],
        sector_count: int,
        shell_count: int,
        weights: NDArray[np.float64] | float,
    ) -> NDArray[np.float64]:
        bins, pixel_counts = _compute_polar_bins(*mask.shape, sector_count, shell_count)
        hit_counts = np.bincount(bins[mask], minlength=len(pixel_counts))
        total = pixel_counts if self.printed_form else weights * hit_counts + (pixel_counts - hit_counts)
        return np.divide(
            weights * hit_counts,
            total,
            out=np.full(len(hit_counts), float(self.outside)),
            where=pixel_counts > 0,
        )


@lru_cache(maxsize=256)
def _compute_polar_bins(
    height: int, width: int, sector_count: int, shell_count: int
) -> tuple[NDArray[np.int16], NDArray[np.intp]]:
    """Each pixel's bin index (shell-major, from the centre), and the pixel count of each bin."""
    y = np.arange(height, dtype=np.float32)[:, None] - (height - 1) / 2
    x = np.arange(width, dtype=np.float32) - (width - 1) / 2
    shell = (np.sqrt(x * x + y * y) * np.float32(2 * shell_count / np.hypot(height, width))).astype(np.int16)
    sector = ((np.arctan2(y, x) + np.pi) * (sector_count / (2 * np.pi))).astype(np.int16)
    bins = shell * sector_count + np.minimum(sector, sector_count - 1)
    return bins, np.bincount(bins.ravel(), minlength=sector_count * shell_count)
