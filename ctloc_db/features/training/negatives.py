"""Negative examples: images that are not transverse body sections, which the network learns to reject."""

import cv2
import numpy as np

from ctloc_db.features.body import BACKGROUND_HU, crop_square
from ctloc_db.features.training.augment import Augmenter, crop_centred
from ctloc_db.features.training.network import CROP_SIZE
from ctloc_db.features.training.volume import MAX_LEG_HEIGHT_MM, SOURCE_SIZE, SliceImage, TrainingVolume

_MIN_CROWN_HEIGHT_MM = 1660


def generate_negative(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    generators = [
        _generate_reformat,
        _generate_fragment,
        _generate_phantom,
        _generate_noise,
        _generate_synthetic_arm,
        _generate_distorted,
    ]
    if volume.height_mm[index] < MAX_LEG_HEIGHT_MM:  # a rotated or paired leg is still a valid leg
        generators += [_generate_thin_limb] * 6
    elif not volume.is_small_view(index):
        generators += [
            _generate_rotated,
            _generate_rotated,
            _generate_rotated,
            _generate_reformat,
            _generate_phantom,
            _generate_pair,
            _generate_misscaled,
            _generate_misscaled,
        ]
    image = augmenter.simulate_scanner(
        generators[augmenter.random.integers(len(generators))](augmenter, volume, index)
    )
    if augmenter.draw_bernoulli(0.3):
        augmenter.crop_field_of_view(image, augmenter.draw_uniform(28, 75))
    return image


def generate_arm_negative(augmenter: Augmenter, pixels: np.ndarray) -> SliceImage:
    """A real arm or hand, alone or with its mirror image."""
    image = pixels.astype(np.float32)
    if augmenter.draw_bernoulli(0.3):  # a folded arm is cut obliquely, which elongates it
        image = crop_centred(cv2.resize(image, None, fx=augmenter.draw_uniform(1, 2.2), fy=1), SOURCE_SIZE)
    rotation = cv2.getRotationMatrix2D((SOURCE_SIZE / 2,) * 2, augmenter.draw_uniform(0, 360), 1)
    image = np.asarray(cv2.warpAffine(image, rotation, image.shape, borderValue=BACKGROUND_HU), np.float32)
    if augmenter.draw_bernoulli(0.5):
        image = augmenter.add_tumour(image)
    image = augmenter.augment_surroundings(image, height_mm=0, is_small_view=True)
    image = augmenter.warp_image(image, augmenter.draw_uniform(0.8, 1.2))
    if augmenter.draw_bernoulli(0.2):
        half = image[:, : CROP_SIZE // 2 + int(augmenter.draw_uniform(20, 50))]
        image = np.hstack([half, half[:, ::-1]])
    image = augmenter.simulate_scanner(crop_centred(image))
    if augmenter.draw_bernoulli(0.4):
        augmenter.crop_field_of_view(image, augmenter.draw_uniform(22, 45))
    return image


def _generate_rotated(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """A slice whose header gives the wrong orientation."""
    if volume.height_mm[index] > _MIN_CROWN_HEIGHT_MM:  # the crown is rotationally symmetric
        return _generate_pair(augmenter, volume, index)
    return augmenter.warp_image(
        np.ascontiguousarray(np.rot90(volume.get_slice_image(index), int(augmenter.draw_uniform(1, 4))))
    )


def _generate_reformat(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """A coronal or sagittal plane, in any rotation."""
    axis = augmenter.random.integers(1, 3)
    plane_index = (volume.centres[index] or (0, 0))[axis - 1] + augmenter.draw_uniform(-20, 20)
    plane = np.asarray(volume.grid.take(int(plane_index), axis, mode="clip"))
    row_count = int(np.clip(np.ptp(volume.z_mm) / 2.5, 8, 400))
    return crop_centred(
        np.rot90(cv2.resize(plane, (plane.shape[1], row_count)), int(augmenter.draw_uniform(0, 4)))
    )


def _generate_fragment(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """A crop far smaller than any scanner's field of view."""
    centre = np.add(volume.centres[index] or (0, 0), augmenter.random.normal(0, 15, 2))
    image = crop_square(volume.grid[index], tuple(centre), CROP_SIZE).astype(np.float32)
    augmenter.crop_field_of_view(image, augmenter.draw_uniform(6, 15))
    return crop_centred(image)


def _generate_phantom(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    image, centre = np.full((CROP_SIZE, CROP_SIZE), BACKGROUND_HU, np.float32), CROP_SIZE / 2
    width = augmenter.draw_uniform(25, 150)
    height = width if augmenter.draw_bernoulli(0.5) else width * augmenter.draw_uniform(0.5, 1.3)
    for inset, hu in (
        (0, augmenter.draw_uniform(-100, 1000)),
        (augmenter.draw_uniform(0, 6), augmenter.draw_uniform(-100, 150)),
    ):
        box = ((centre, centre), (width - inset, height - inset), 0)
        if index % 4:
            cv2.ellipse(image, box, hu, -1)
        else:
            cv2.fillConvexPoly(image, cv2.boxPoints(box).astype(np.int32), hu)
    for _ in range(augmenter.random.integers(0, 9)):
        rod = (centre + augmenter.random.uniform(-0.3, 0.3, 2) * (width, height)).astype(int).tolist()
        cv2.circle(
            image, rod, int(augmenter.draw_uniform(1, width / 5)), augmenter.draw_uniform(-1000, 1200), -1
        )
    return image


def _generate_noise(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    size = int(2 ** augmenter.draw_uniform(2, 7))
    image = cv2.resize(
        augmenter.generate_noise()[:size, :size], (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC
    )
    return np.asarray(image * augmenter.draw_uniform(10, 900) + augmenter.draw_uniform(-500, 600), np.float32)


def _generate_synthetic_arm(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    image = np.full((CROP_SIZE, CROP_SIZE), BACKGROUND_HU, np.float32)
    augmenter.draw_limb(image, CROP_SIZE / 2, CROP_SIZE / 2)
    return np.asarray(cv2.blur(image, (2, 2)), np.float32)


def _generate_thin_limb(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """At this scale a thigh resembles an upper arm, and a lower leg resembles a forearm."""
    image = augmenter.warp_image(
        volume.get_slice_image(index), augmenter.draw_uniform(0.45, 0.74), large_rotation_probability=1
    )
    if not volume.is_small_view(index):
        image = image[:, : CROP_SIZE // 2]
    return crop_centred(np.rot90(image, int(augmenter.draw_uniform(0, 4))))


def _generate_misscaled(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """A slice whose header gives a pixel spacing that is wrong by a large factor."""
    scale = (
        augmenter.draw_uniform(1.8, 4) if augmenter.draw_bernoulli(0.7) else augmenter.draw_uniform(0.12, 0.3)
    )
    return augmenter.warp_image(volume.get_slice_image(index), scale)


def _generate_pair(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """Two small bodies side by side, so that the network does not classify every pair as legs."""
    size = int(augmenter.draw_uniform(30, 130 if volume.height_mm[index] > 1450 else 64))
    resized = cv2.resize(
        np.rot90(augmenter.warp_image(volume.get_slice_image(index)), int(augmenter.draw_uniform(0, 4))),
        (size, size),
    )
    margin = int(size * augmenter.draw_uniform(0, 0.25))
    half = resized[:, : size - margin]
    return crop_centred(np.hstack([half, half[:, ::-1]]))


def _generate_distorted(augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
    """Real tissue under an anatomically impossible deformation."""
    field = augmenter.random.normal(CROP_SIZE / 2, 22, (4, 4, 2)).astype(np.float32)
    dense_field = cv2.resize(field, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC)
    image = np.asarray(
        cv2.remap(crop_centred(volume.grid[index]), dense_field, None, cv2.INTER_LINEAR), np.float32
    )
    augmenter.crop_field_of_view(image, augmenter.draw_uniform(15, 60))
    return image
