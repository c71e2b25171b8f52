"""Data augmentation that simulates other patients and scanners from one annotated slice."""

from typing import NamedTuple

import cv2
import numpy as np

from ctloc_db.features.body import (
    BACKGROUND_HU,
    compute_body_mask,
    compute_tissue_mask,
    crop_square,
    find_body_centre,
)
from ctloc_db.features.spine import find_spine_centre
from ctloc_db.features.training.network import CROP_SIZE
from ctloc_db.features.training.volume import (
    MAX_LEG_HEIGHT_MM,
    MIN_NECK_HEIGHT_MM,
    PIXEL_MM,
    SMALL_VIEW_MM,
    SOURCE_SIZE,
    Point,
    SliceImage,
    TrainingVolume,
)

_FAT_HU = -100
_MIN_HEAD_HEIGHT_MM = 1470
_MAX_FOOT_HEIGHT_MM = 60  # a single foot is too similar to a hand
_SACRUM_MM = 980
_SHOULDER_HEIGHTS_MM = (1270, 1510)
_HEART_HEIGHTS_MM = (1190, 1380)
_MIN_VIEW_MM = 120
_KERNEL_3X3 = np.ones((3, 3), np.uint8)


class AugmentedSlice(NamedTuple):
    image: SliceImage
    shift_mm: float  # the z offset from the source slice
    is_small_view: bool
    scale: float


def crop_centred(image: np.ndarray, size: int = CROP_SIZE) -> SliceImage:
    """Crops around the body centre, as `LearnedDescriptor` does."""
    pixels = np.ascontiguousarray(image, np.int16)
    return crop_square(pixels, find_body_centre(pixels) or (size / 2, size / 2), size).astype(np.float32)


class Augmenter:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self._noise = random.standard_normal((8 * CROP_SIZE, 8 * CROP_SIZE), np.float32)
        self._coarse_grid = np.stack(
            np.meshgrid(*[(np.arange(8) + 0.5) * CROP_SIZE / 8 - CROP_SIZE / 2] * 2), -1
        )

    def draw_bernoulli(self, probability: float) -> bool:
        return self.random.random() < probability

    def draw_uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.random.random()

    def augment_slice(self, volume: TrainingVolume, index: int) -> AugmentedSlice:
        """A random augmentation of slice `index` of `volume`."""
        height_mm, is_small_view = volume.height_mm[index], volume.is_small_view(index)
        is_head, is_legs = height_mm > _MIN_HEAD_HEIGHT_MM, height_mm < MAX_LEG_HEIGHT_MM
        is_truncated = height_mm > _MAX_FOOT_HEIGHT_MM and self.draw_bernoulli(
            0.05 if is_small_view else 0.12 if is_head else 0.38
        )
        centre = self._sample_view_centre(volume, index) if is_truncated else None
        shift_mm = self.draw_uniform(-1.5, 1.5)
        # Head flexion, gantry tilt and knee flexion tilt the plane more than in the trunk.
        tilt = self.random.normal(0, 0.14 if is_head or is_legs else 0.05)
        image = volume.get_slice_image(index, shift_mm, tilt, centre)
        if self.draw_bernoulli(0.15):  # a thick slice
            half_thickness_mm = self.draw_uniform(1, 3.5)
            above, below = (
                volume.get_slice_image(index, shift_mm + offset_mm, tilt, centre)
                for offset_mm in (half_thickness_mm, -half_thickness_mm)
            )
            image = np.mean([image, above, below], 0)
        if is_small_view and is_legs and not is_truncated and self.draw_bernoulli(0.35):
            image, is_small_view = self._duplicate_leg(image), False
        if height_mm > _SACRUM_MM and not (is_head or is_small_view) and self.draw_bernoulli(0.07):
            self._add_rods(image, volume, index, centre)
        # Only the atlas's legs have large tumours, so the network would take any such tumour for a leg.
        if not is_head and self.draw_bernoulli(0.25 if is_truncated else 0.04):
            image = self.add_tumour(image)
        if not is_truncated or self.draw_bernoulli(0.5):
            image = self.augment_surroundings(image, height_mm, is_small_view or is_truncated)
        scale = np.exp(self.random.normal(0, 0.07))
        if not (is_truncated or is_small_view) and self.draw_bernoulli(0.14):  # a child, or a wrong spacing
            scale = np.exp(self.draw_uniform(np.log(0.7 if is_legs else 0.42), np.log(1.5)))
        image = self.simulate_scanner(
            self.warp_image(image, scale, large_rotation_probability=0.6 if is_legs else 0.1)
        )
        if is_truncated:
            self.crop_field_of_view(image, self.draw_uniform(_MIN_VIEW_MM, SMALL_VIEW_MM - 10) / PIXEL_MM / 2)
            # A head fits into most such fields of view, and is then not labelled as a small view.
            is_small_view = bool(
                not is_head
                or compute_body_mask(image).sum()
                < 0.8 * compute_body_mask(volume.grid[index]).sum() * scale**2
            )
            image = crop_centred(image)
        elif self.draw_bernoulli(0.25):
            self.crop_field_of_view(
                image, self.draw_uniform(40 if is_head else SMALL_VIEW_MM / PIXEL_MM / 2 + 4, 75)
            )
        return AugmentedSlice(image, shift_mm, bool(is_small_view), scale)

    def _sample_view_centre(self, volume: TrainingVolume, index: int) -> Point:
        """A point on a shoulder or upper arm, the heart, the spine, any bone, or any tissue."""
        pixels, (row, column) = volume.grid[index], volume.centres[index] or (0, 0)
        height_mm = volume.height_mm[index]
        if _SHOULDER_HEIGHTS_MM[0] < height_mm < _SHOULDER_HEIGHTS_MM[1] and self.draw_bernoulli(0.3):
            rows, columns = np.nonzero(compute_tissue_mask(pixels))
            side = self.random.choice([-1, 1])
            depths = (side * columns).max() - side * columns
            is_lateral = depths < self.draw_uniform(5, 60)
            return rows[is_lateral].mean() + self.random.normal(0, 8), columns[is_lateral].mean()
        if _HEART_HEIGHTS_MM[0] < height_mm < _HEART_HEIGHTS_MM[1] and self.draw_bernoulli(0.3):
            return row + self.random.normal(-8, 5), column + self.random.normal(7, 5)
        if height_mm > MAX_LEG_HEIGHT_MM + 120 and self.draw_bernoulli(0.42):
            bone_rows = np.flatnonzero((pixels * compute_tissue_mask(pixels))[:, round(column)] > 150)
            return (bone_rows[-1] - self.draw_uniform(8, 28) if len(bone_rows) else row), column
        is_on_bone = self.draw_bernoulli(0.6)
        points = 2 * np.argwhere(pixels[::2, ::2] > (200 if is_on_bone else -200))
        if not len(points):
            return row, column
        fraction = self.draw_uniform(0.8, 1.1) if is_on_bone else self.draw_uniform(0.1, 0.7)
        target_row, target_column = points[self.random.integers(len(points))]
        return row + 0.6 * fraction * (target_row - row), column + fraction * (target_column - column)

    def _duplicate_leg(self, image: SliceImage) -> SliceImage:
        columns = np.flatnonzero(compute_body_mask(image, min_area_fraction=1).any(0))
        if not len(columns):
            return image
        leg = image[:, columns[0] : columns[-1] + 1][:, :: -1 if self.draw_bernoulli(0.5) else 1]
        gap = np.full((SOURCE_SIZE, int(max(0, self.draw_uniform(60, 90) - leg.shape[1]))), BACKGROUND_HU)
        return crop_centred(
            np.hstack([leg, gap, np.roll(leg[:, ::-1], self.random.integers(-4, 5), 0)]), SOURCE_SIZE
        )

    def augment_surroundings(self, image: SliceImage, height_mm: float, is_small_view: bool) -> SliceImage:
        """Randomises what is independent of the level: the table, subcutaneous fat and the arms."""
        if self.draw_bernoulli(0.4):
            body = compute_body_mask(image)
            if self.draw_bernoulli(0.4) and height_mm < MIN_NECK_HEIGHT_MM:
                kernel = np.ones(self.random.integers(3, 25, 2).tolist(), np.uint8)
                fat = cv2.dilate(body, kernel) > cv2.erode(body, _KERNEL_3X3)
                image[fat] = _FAT_HU + self.draw_uniform(-20, 20)
            else:
                image[cv2.dilate(body, _KERNEL_3X3) == 0] = BACKGROUND_HU
        if self.draw_bernoulli(0.25):
            self._add_table(image)
        has_raised_arms = height_mm > MIN_NECK_HEIGHT_MM
        if height_mm > 750 and not is_small_view and self.draw_bernoulli(0.2):
            arms = np.full_like(image, BACKGROUND_HU)
            lateral_offset = self.draw_uniform(38, 65) if has_raised_arms else self.draw_uniform(62, 85)
            row = self.draw_uniform(-30, 25)
            for side in (-1, 1):
                self.draw_limb(
                    arms,
                    SOURCE_SIZE / 2 + side * lateral_offset,
                    SOURCE_SIZE / 2 + row + self.draw_uniform(-8, 8),
                )
            image = np.where(
                cv2.dilate(compute_body_mask(image), _KERNEL_3X3) > 0, image, np.maximum(arms, image)
            )
        return image

    def add_tumour(self, image: SliceImage) -> SliceImage:
        """Grows a mass near the centre, which displaces the tissue around it."""
        core = image[
            SOURCE_SIZE // 2 - 22 : SOURCE_SIZE // 2 + 22, SOURCE_SIZE // 2 - 22 : SOURCE_SIZE // 2 + 22
        ]
        if not len(points := np.argwhere(np.abs(core) < 120)):
            return image
        row, column = (points[self.random.integers(len(points))] + SOURCE_SIZE // 2 - 22).tolist()
        axis = np.arange(SOURCE_SIZE, dtype=np.float32)
        rows, columns = axis[:, None] - row, axis - column
        lobes = cv2.resize(self.generate_noise()[:10, :10], image.shape, interpolation=cv2.INTER_CUBIC)
        radius = self.draw_uniform(5, 21) * (1 + 0.12 * lobes)
        relative_area = radius**2 / (rows**2 + columns**2 + 1)
        shrink = np.sqrt(np.maximum(1 - self.draw_uniform(0.3, 1) * relative_area, 0))
        image = np.asarray(cv2.remap(image, column + columns * shrink, row + rows * shrink, cv2.INTER_LINEAR))
        mean_hu = self.draw_uniform(-90, 0) if self.draw_bernoulli(0.15) else self.draw_uniform(10, 55)
        texture = cv2.resize(self.generate_noise()[:40, :40], image.shape) * self.draw_uniform(2, 14)
        is_mass = (relative_area > 1) & (image > -300) & (image < 200)
        return np.where(is_mass, mean_hu + texture, image)

    def _add_table(self, image: SliceImage) -> None:
        """Draws a curved table behind the body, or in front of it as for a prone patient."""
        side, radius = (-1 if self.draw_bernoulli(0.3) else 1), int(self.draw_uniform(30, 250))
        body_rows = np.flatnonzero(image[:, SOURCE_SIZE // 2 - 20 : SOURCE_SIZE // 2 + 20].max(1) > -300)
        edge = (
            body_rows[-1 if side > 0 else 0] if len(body_rows) else SOURCE_SIZE // 2
        ) + side * self.draw_uniform(2, 10)
        table = np.full_like(image, BACKGROUND_HU)
        for depth in (0, self.draw_uniform(2, 14)):
            centre = (SOURCE_SIZE // 2, int(edge + side * (depth - radius)))
            start_angle = 90 * side - 50
            cv2.ellipse(
                table,
                centre,
                (radius, radius),
                0,
                start_angle,
                start_angle + 100,
                self.draw_uniform(-500, 500),
                1,
            )
        np.maximum(image, table, out=image, where=image < -800)

    def draw_limb(self, image: SliceImage, column: float, row: float) -> None:
        radius = self.draw_uniform(11, 22)
        aspect_ratio = self.draw_uniform(1, 1.4)
        angle = self.draw_uniform(0, 180)
        for layer_radius, hu in ((radius, _FAT_HU), (radius * self.draw_uniform(0.6, 0.92), 50)):
            cv2.ellipse(
                image, ((column, row), (2 * layer_radius * aspect_ratio, 2 * layer_radius), angle), hu, -1
            )
        for _ in range(self.random.integers(1, 3)):
            bone_centre = (int(column + self.draw_uniform(-5, 5)), int(row + self.draw_uniform(-5, 5)))
            cv2.circle(image, bone_centre, int(self.draw_uniform(3, 6)), self.draw_uniform(500, 1400), -1)
            cv2.circle(image, bone_centre, int(self.draw_uniform(1, 3)), self.draw_uniform(-50, 300), -1)

    def warp_image(
        self, image: SliceImage, scale: float = 1.0, large_rotation_probability: float = 0.1
    ) -> SliceImage:
        """Applies a random affine and elastic deformation, and crops to `CROP_SIZE`."""
        anisotropy = np.exp(self.random.normal(0, 0.05))
        angle = np.radians(
            self.random.normal(0, 20 if self.draw_bernoulli(large_rotation_probability) else 5)
        )
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        mirror = -1 if self.draw_bernoulli(0.25) else 1
        field = self._coarse_grid * (mirror * anisotropy / scale, 1 / anisotropy / scale) @ rotation
        field += SOURCE_SIZE / 2 + self.random.normal(0, 4, 2)
        displacement = cv2.resize(
            self.random.normal(0, self.draw_uniform(0, 4), (4, 4, 2)), (8, 8), interpolation=cv2.INTER_CUBIC
        )
        # Upsampling repeats the outermost samples, so `field` includes a margin that is then cropped.
        margin = CROP_SIZE // 14
        field = (
            (field - field.mean((0, 1))) * (1 + 2 * margin / CROP_SIZE) + field.mean((0, 1)) + displacement
        )
        dense_field = cv2.resize(field.astype(np.float32), (CROP_SIZE + 2 * margin,) * 2)[
            margin:-margin, margin:-margin
        ]
        return np.asarray(
            cv2.remap(image, dense_field, None, cv2.INTER_LINEAR, borderValue=BACKGROUND_HU), np.float32
        )

    def simulate_scanner(self, image: SliceImage) -> SliceImage:
        """Randomises the contrast phase, kernel and dose, and adds metal and occlusions."""
        if self.draw_bernoulli(0.7):
            image += np.clip(image - 50, 0, 150) * self.draw_uniform(-0.7, 0.9)  # contrast agent
            image += np.clip(image, 0, 60) * self.draw_uniform(-0.3, 0.7)
            image += np.maximum(image - 200, 0) * self.draw_uniform(-0.4, 0.4) + self.random.normal(0, 10)
        if self.draw_bernoulli(0.5):
            blurred = cv2.GaussianBlur(image, (5, 5), self.draw_uniform(0.6, 1.2))
            image = np.asarray(
                cv2.addWeighted(image, (sharpness := self.draw_uniform(0, 1.8)), blurred, 1 - sharpness, 0),
                np.float32,
            )
        if self.draw_bernoulli(0.04):
            self._add_metal(image)
        if self.draw_bernoulli(0.5):
            image += self.generate_noise() * self.draw_uniform(0, 45 if self.draw_bernoulli(0.2) else 15)
        if self.draw_bernoulli(0.1):
            width, height = self.random.integers(12, 40, 2)
            row, column = self.random.integers(0, CROP_SIZE - 12, 2)
            image[row : row + height, column : column + width] = (
                self.draw_uniform(-100, 80) if self.draw_bernoulli(0.5) else BACKGROUND_HU
            )
        return image

    def splice_images(self, image: SliceImage, other: SliceImage) -> SliceImage:
        """Blends from `image` to `other` across a random line near the centre."""
        angle = self.draw_uniform(0, 2 * np.pi)
        offsets = np.arange(CROP_SIZE, dtype=np.float32) - CROP_SIZE / 2
        signed_distances = (
            float(np.cos(angle)) * offsets
            + float(np.sin(angle)) * offsets[:, None]
            + self.draw_uniform(-15, 15)
        )
        return np.asarray(image + np.clip(signed_distances / 8 + 0.5, 0, 1) * (other - image), np.float32)

    def generate_noise(self) -> SliceImage:
        row, column = self.random.integers(0, 7 * CROP_SIZE, 2)
        return self._noise[row : row + CROP_SIZE, column : column + CROP_SIZE]

    def crop_field_of_view(self, image: SliceImage, radius: float) -> None:
        """Keeps a round or square field of view near the centre."""
        column, row = (int(CROP_SIZE / 2 + offset) for offset in self.random.normal(0, radius / 10, 2))
        mask, half_size = np.zeros(image.shape, np.uint8), int(radius)
        if self.draw_bernoulli(0.6):
            cv2.circle(mask, (column, row), half_size, 1, -1)
        else:
            half_height = int(radius * self.draw_uniform(0.85, 1.15))
            cv2.rectangle(
                mask, (column - half_size, row - half_height), (column + half_size, row + half_height), 1, -1
            )
        image[mask == 0] = BACKGROUND_HU

    def _add_metal(self, image: SliceImage) -> None:
        centre = self.random.integers(CROP_SIZE // 5, CROP_SIZE * 4 // 5, 2)
        streaks = np.zeros_like(image)
        for direction in self.random.normal(0, 40, (8, 2)).astype(int):
            cv2.line(
                streaks,
                (centre - direction).tolist(),
                (centre + direction).tolist(),
                self.draw_uniform(-400, 400),
            )
        image += streaks
        cv2.circle(image, centre.tolist(), int(self.draw_uniform(1, 8)), 3000, -1)

    def _add_rods(self, image: SliceImage, volume: TrainingVolume, index: int, centre: Point | None) -> None:
        """Simulates a spinal fusion: two posterior rods, their streaks, and sometimes screws."""
        body_centre = volume.centres[index] or (0, 0)
        row, column = (
            np.subtract(find_spine_centre(volume.grid[index], body_centre), centre or body_centre)
            + SOURCE_SIZE / 2
        )
        row, lateral_offset, has_screws = (
            row + self.draw_uniform(3, 9),
            self.draw_uniform(3, 8),
            self.draw_bernoulli(0.4),
        )
        rods = [np.array([column + side * lateral_offset, row], int) for side in (-1, 1)]
        streaks = np.zeros_like(image)
        for direction in self.random.normal(0, (22, 9), (10, 2)).astype(int):
            rod, hu = rods[self.draw_bernoulli(0.5)], self.draw_uniform(-600, 500)
            cv2.line(
                streaks,
                (rod - direction).tolist(),
                (rod + direction).tolist(),
                hu,
                int(self.draw_uniform(1, 3)),
            )
        image += cv2.blur(streaks, (3, 3)) * (image > -500)
        for rod, side in zip(rods, (1, -1), strict=True):
            tip = rod + np.array([2 * side, -20]) * has_screws
            cv2.line(image, rod.tolist(), tip.tolist(), self.draw_uniform(1200, 3000), 2)
            cv2.circle(image, rod.tolist(), int(self.draw_uniform(1, 5)), 3000, -1)
