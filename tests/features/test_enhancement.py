import cv2
import numpy as np
import pytest

from ctloc_db.inference.contrast import measure_volume
from tests.support.contrast import HEIGHTS_MM, HU_BY_PHASE, paint_disc, render_abdomen


def measure_grid(grid, z_mm=HEIGHTS_MM, height_mm=HEIGHTS_MM):
    return measure_volume(lambda indices: grid[indices], z_mm, height_mm)


@pytest.mark.parametrize("phase", HU_BY_PHASE)
def test_aorta_and_liver_survive_noise_oral_contrast_and_a_small_stature(phase):
    grid = render_abdomen(phase, shows_level=False)
    noisy = grid + np.random.default_rng(0).normal(0, 20, grid.shape).astype(np.int16)
    with_oral_contrast = grid.copy()
    paint_disc(with_oral_contrast, 55, -15, 32, 400)
    child = np.array([cv2.resize(pixels, None, fx=0.6, fy=0.6) for pixels in grid])
    for hu in (
        *map(measure_grid, (grid, noisy, with_oral_contrast)),
        measure_grid(child, z_mm=0.6 * HEIGHTS_MM),
        measure_grid(grid[::-1], height_mm=HEIGHTS_MM[::-1]),
    ):
        assert (hu["aorta"], hu["liver"]) == pytest.approx(HU_BY_PHASE[phase][:2], abs=8)


def test_no_region_is_measured_outside_the_trunk_or_on_few_slices():
    grid = render_abdomen("arterial")
    assert measure_grid(grid, height_mm=HEIGHTS_MM + 400) == {}
    assert measure_grid(grid[:3], HEIGHTS_MM[:3], HEIGHTS_MM[:3]) == {}
    assert measure_grid(np.full_like(grid, -1000)) == {}
