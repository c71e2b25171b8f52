"""From a located volume to the HU of its vessels and organs, and from those to its attributes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.features.enhancement import measure_regions, select_slices
from ctloc_db.imaging.volume import Grid
from ctloc_db.prediction.attributes import PredictedAttributes
from ctloc_db.prediction.phase_vote import PhaseClassifier
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import Floats, sample_slices

type GridReader = Callable[[Sequence[int]], Grid]

_MAX_RESIDUAL_MM = 30.0
_MAX_ADULT_SLOPE = 1.15  # standard mm for each mm of the patient: a stature of 1.48 m
_MAX_MAGNIFICATION = 4.0


def measure_estimate(
    read_grid: GridReader,
    z_mm: Floats,
    estimate: PositionEstimate,
    read_indices: NDArray[np.intp],
    is_fitted: bool,
) -> dict[str, int]:
    """Uses only slices in `read_indices`. `is_fitted` is False if each slice was located on its own."""
    height_mm = np.full(len(z_mm), np.nan)
    height_mm[read_indices] = estimate.height_mm[read_indices]
    if not is_fitted and np.isfinite(height_mm).any():
        line_mm = z_mm + np.nanmedian(height_mm - z_mm)
        residual_mm = np.abs(height_mm - line_mm)
        if np.nanmedian(residual_mm) > _MAX_RESIDUAL_MM:
            return {}
        height_mm = np.where(np.isfinite(height_mm), line_mm, np.nan)
    return measure_volume(read_grid, z_mm, height_mm, estimate.spacing.z, estimate.spacing.in_plane)


def measure_volume(
    read_grid: GridReader, z_mm: Floats, height_mm: Floats, z_factor: float = 1, in_plane_factor: float = 1
) -> dict[str, int]:
    """The HU of each region that the volume shows. The factors correct the header's spacing."""
    indices = sample_slices(z_mm)  # the slices that both `locate` and `index` read
    indices = indices[select_slices(height_mm[indices])]
    if not len(indices):
        return {}
    grid = read_grid(np.sort(indices).tolist())[indices.argsort().argsort()]
    slope = float(np.ptp(height_mm[indices]) / max(np.ptp(z_mm[indices]) * z_factor, 1))
    # The regions are placed for an adult, so a child is magnified.
    factor = min(in_plane_factor * (slope if slope > _MAX_ADULT_SLOPE else 1), _MAX_MAGNIFICATION)
    if factor != 1:
        grid = np.array([cv2.resize(pixels, None, fx=factor, fy=factor) for pixels in grid], np.int16)
    return measure_regions(grid, height_mm[indices])


def attach_phase(
    attributes: PredictedAttributes, hu: Mapping[str, int], classifier: PhaseClassifier
) -> PredictedAttributes:
    phase = classifier.predict_phase(hu, attributes.small_view)
    return replace(attributes, phase=phase, aorta_hu=hu.get("aorta"), liver_hu=hu.get("liver"))
