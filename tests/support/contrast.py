"""Generated abdomens with intravenous contrast."""

import cv2
import numpy as np

from tests.support.phantom import write_series
from tests.support.torso import FIELD_OF_VIEW_MM, render_torso

HEIGHTS_MM = np.arange(1070.0, 1270, 5)
# The HU of the aorta, the liver and the portal vein.
HU_BY_PHASE = {"non_contrast": (42, 55, 45), "arterial": (320, 65, 135), "portal_venous": (160, 110, 165)}


def paint_disc(hu, x_mm, y_mm, radius_mm, value):
    """Paints every slice of `hu` in place. The offsets are from the centre of the image."""
    scale = hu.shape[1] / FIELD_OF_VIEW_MM
    center = [round(hu.shape[1] / 2 + offset_mm * scale) for offset_mm in (x_mm, y_mm)]
    for pixels in hu:
        cv2.circle(pixels, center, round(radius_mm * scale), value, cv2.FILLED)


def render_abdomen(phase, seed=0, shows_level=True):
    """HU on the working grid at `HEIGHTS_MM`. `seed` selects the patient.

    Unless `shows_level`, a median removes the dense discs that encode the height in a generated torso.
    """
    aorta_hu, liver_hu, portal_vein_hu = HU_BY_PHASE[phase]
    hu = render_torso(HEIGHTS_MM, seed)
    if not shows_level:
        hu[:] = np.median(hu, axis=0)
    right_side = hu[:, :, :46]
    right_side[np.abs(right_side - 40) <= 12] += liver_hu + seed - 40
    paint_disc(hu, -25, -10, 8, portal_vein_hu)
    paint_disc(hu, 0, 72, 14, 900)  # the vertebral arch
    paint_disc(hu, 0, 70, 7, 30)
    paint_disc(hu, 18, 22, 16, -90)
    paint_disc(hu, 18, 22, 11, aorta_hu + seed)
    return hu


def write_abdomen(directory, phase, seed=0, **tags):
    write_series(directory, render_abdomen(phase, seed), HEIGHTS_MM - 1000, 2.5, SliceThickness=5, **tags)
    return directory
