"""Cuts arms and shoulders out of a scan, in ways that training does not. It shares no code with training."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

_PIXEL_MM = 2.5
_AIR_HU = -1000
_SHOULDER_HEIGHTS_MM = (1300, 1490)
_MIN_SLICES = 8

Arm = tuple[str, np.ndarray, np.ndarray]  # the kind, the indices of the source slices, and the grid


def iter_arms(
    grid: np.ndarray, z_mm: np.ndarray, true_mm: np.ndarray, limbs: Sequence[np.ndarray]
) -> Iterator[Arm]:
    """`limbs` are grids of legs with a tumour at their centre, which is transplanted into the arms."""
    random = np.random.default_rng(grid.shape)
    for side in (-1, 1):
        for kind, indices, pixels in (
            *_isolate_arm(grid, true_mm, side),
            *_crop_shoulder(grid, z_mm, true_mm, side, random),
        ):
            yield kind, indices, pixels
            donor = limbs[random.integers(len(limbs))]
            yield f"{kind}, with a real tumour", indices, _transplant_tumour(pixels, donor, random)


def _isolate_arm(grid: np.ndarray, true_mm: np.ndarray, side: int) -> Iterator[Arm]:
    indices, slices = [], []
    for index in np.flatnonzero(true_mm > 850):
        pixels = grid[index]
        components, count = ndimage.label(ndimage.binary_erosion(pixels > -400, iterations=3))
        if count < 2:
            continue
        areas = np.bincount(components.ravel())[1:]
        columns = np.bincount(components.ravel(), np.indices(components.shape)[1].ravel())[1:] / areas
        lateral_areas = areas * (side * (columns - pixels.shape[1] / 2) > 30) * (areas < areas.max())
        arm = components == lateral_areas.argmax() + 1
        if lateral_areas.max() > 100 and pixels[arm].max() > 250 and pixels[arm].min() > -400:
            indices.append(index)
            slices.append(np.where(ndimage.binary_dilation(arm, iterations=4), pixels, _AIR_HU))
    if len(indices) >= _MIN_SLICES:
        yield "an arm or hand alone", np.array(indices), np.array(slices)


def _crop_shoulder(
    grid: np.ndarray, z_mm: np.ndarray, true_mm: np.ndarray, side: int, random: np.random.Generator
) -> Iterator[Arm]:
    """A box around the most lateral bone, upright and leaning sideways as an abducted arm does."""
    indices = np.flatnonzero((true_mm > _SHOULDER_HEIGHTS_MM[0]) & (true_mm < _SHOULDER_HEIGHTS_MM[1]))
    if len(indices) < _MIN_SLICES:
        return
    is_bone = (grid[indices] > 300) & ndimage.binary_erosion(grid[indices] > -300, np.ones((1, 7, 7)))
    _, rows, columns = np.nonzero(is_bone)
    is_lateral = side * columns >= np.quantile(side * columns, 0.97)
    row, column = rows[is_lateral].mean(), columns[is_lateral].mean()
    if abs(column - grid.shape[2] / 2) < 55:  # the field of view does not reach the humerus
        return
    for kind, degrees in (("a shoulder", 0), ("an oblique shoulder", random.uniform(15, 35))):
        half_sizes = random.uniform(130, 220, 2) / _PIXEL_MM / 2
        box_z, box_rows, box_columns = np.meshgrid(
            z_mm[indices], *(np.arange(-half, half) for half in half_sizes), indexing="ij"
        )
        angle = np.radians(degrees) * random.choice([-1, 1])
        box_z = box_z + box_columns * _PIXEL_MM * np.sin(angle)
        coordinates = [
            np.interp(box_z, z_mm, np.arange(len(z_mm))),
            row + random.uniform(-8, 8) + box_rows,
            column + side * random.uniform(-8, 12) + box_columns * np.cos(angle),
        ]
        yield kind, indices, ndimage.map_coordinates(grid, coordinates, order=1, cval=_AIR_HU)


def _transplant_tumour(grid: np.ndarray, donor: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Pastes a disc of the donor's soft tissue beside each slice's centre of mass."""
    grid, radius = grid.copy(), int(random.uniform(12, 20))
    offsets = np.argwhere(np.hypot(*(np.indices((2 * radius,) * 2) - radius)) < radius) - radius
    shift, donor_centre = random.uniform(-12, 12, 2), np.array(donor.shape[1:]) // 2
    for pixels, donor_index in zip(grid, np.linspace(0.35, 0.65, len(grid)) * len(donor), strict=True):
        if (is_tissue := pixels > -400).any():
            centre = np.round(ndimage.center_of_mass(is_tissue) + shift).astype(int)
            target = tuple((offsets + centre).clip(0, np.array(pixels.shape) - 1).T)
            tumour = donor[int(donor_index)][tuple((offsets + donor_centre).T)]
            is_soft = (np.abs(tumour) < 150) & (pixels[target] < 200)
            pixels[target] = np.where(is_soft, tumour, pixels[target])
    return grid
