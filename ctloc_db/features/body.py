"""Finds the patient's body in a slice on the working grid."""

import cv2
import numpy as np
from numpy.typing import NDArray

BACKGROUND_HU = -1000  # the trained networks depend on this fill value, which is not imaging's AIR_HU
TISSUE_HU = -500

# Table tops, sheets and tubes are thinner than this 12.5 mm disc; body parts are not.
_OPENING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
_MIN_AREA_FRACTION = 0.1  # of the largest component's area: keeps a second leg, drops a table rail


def compute_tissue_mask(pixels: NDArray[np.number]) -> NDArray[np.uint8]:
    """1 for tissue, excluding structures as thin as the table or clothing."""
    return np.asarray(
        cv2.morphologyEx((pixels > TISSUE_HU).view(np.uint8), cv2.MORPH_OPEN, _OPENING_KERNEL), np.uint8
    )


def compute_body_mask(
    pixels: NDArray[np.number], min_area_fraction: float = _MIN_AREA_FRACTION
) -> NDArray[np.uint8]:
    """1 inside the body's outline, lungs and gas included; all 0 in an empty slice."""
    contours, _ = cv2.findContours(compute_tissue_mask(pixels), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    body_contours = [
        candidate
        for candidate, area in zip(contours, areas, strict=True)
        if area >= min_area_fraction * max(areas)
    ]
    mask = np.zeros(pixels.shape, np.uint8)
    cv2.drawContours(mask, body_contours, -1, 1, cv2.FILLED)
    return mask


def find_body_centre(pixels: NDArray[np.number]) -> tuple[float, float] | None:
    """The (row, column) of the tissue's centre of mass, or None in an empty slice."""
    moments = cv2.moments(compute_tissue_mask(pixels))
    if not moments["m00"]:
        return None
    return moments["m01"] / moments["m00"], moments["m10"] / moments["m00"]


def crop_square(pixels: NDArray[np.int16], centre: tuple[float, float], size: int) -> NDArray[np.int16]:
    """A square of `size` pixels around `centre` (row, column), padded with `BACKGROUND_HU`."""
    top, left = (round(coordinate - (size - 1) / 2) for coordinate in centre)
    crop = np.full((size, size), BACKGROUND_HU, np.int16)
    overlap = pixels[max(top, 0) : max(top + size, 0), max(left, 0) : max(left + size, 0)]
    row, column = max(-top, 0), max(-left, 0)
    crop[row : row + overlap.shape[0], column : column + overlap.shape[1]] = overlap
    return crop
