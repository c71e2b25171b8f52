"""Samples training batches from annotated volumes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import CtlocError
from ctloc_db.features.training.augment import Augmenter
from ctloc_db.features.training.negatives import generate_arm_negative, generate_negative
from ctloc_db.features.training.organ_targets import OrganTargets
from ctloc_db.features.training.volume import MAX_LEG_HEIGHT_MM, SliceImage, TrainingVolume

_POSITIVE_COUNT = 28
_NEGATIVE_COUNT = 4
_REAL_ARM_FRACTION = 0.3  # of the negatives
_SPLICED_FRACTION = 0.2
_SPLICE_TOLERANCE_MM = 4.0
_LEG_WEIGHT = 0.55  # legs change slowly along z, and would otherwise be a third of every batch


class Batch(NamedTuple):
    """The targets belong to the first `len(height_mm)` images; the remaining images are negatives."""

    images: NDArray[np.float32]
    height_mm: NDArray[np.float32]
    small_view: NDArray[np.float32]
    log_size: NDArray[np.float32]
    organ_bounds: NDArray[np.float32]


class BatchSampler:
    def __init__(self, volumes: Sequence[TrainingVolume]) -> None:
        labelled_slices = [
            (volume, int(index))
            for volume in volumes
            for index in np.flatnonzero(np.isfinite(volume.height_mm))
            if volume.centres[index]
        ]
        if not labelled_slices:
            raise CtlocError("No annotated slice shows a body, so there is nothing to train on.")
        self.targets = OrganTargets(volumes)
        self._arms = [image for volume in volumes for image in volume.extract_arms()]
        self._slices = sorted(labelled_slices, key=lambda pair: pair[0].height_mm[pair[1]])
        self.heights_mm = np.array([volume.height_mm[index] for volume, index in self._slices])
        bands = (self.heights_mm // 30).astype(int)
        weights = np.array([volume.weight for volume, _ in self._slices])
        weights /= np.sqrt(np.bincount(bands, weights)[bands])  # oversamples rare heights
        self._cumulative_weights = np.cumsum(
            weights * np.where(self.heights_mm < MAX_LEG_HEIGHT_MM, _LEG_WEIGHT, 1)
        )

    def sample_batch(self, augmenter: Augmenter) -> Batch:
        draws = augmenter.random.random(_POSITIVE_COUNT + _NEGATIVE_COUNT) * self._cumulative_weights[-1]
        sources = [self._slices[index] for index in np.searchsorted(self._cumulative_weights, draws)]
        positives, *targets = zip(
            *(self._sample_positive(augmenter, *source) for source in sources[:_POSITIVE_COUNT]), strict=True
        )
        negatives = [self._sample_negative(augmenter, *source) for source in sources[_POSITIVE_COUNT:]]
        return Batch(
            np.stack([*positives, *negatives]), *(np.array(target, np.float32) for target in targets)
        )

    def _sample_negative(self, augmenter: Augmenter, volume: TrainingVolume, index: int) -> SliceImage:
        if self._arms and augmenter.draw_bernoulli(_REAL_ARM_FRACTION):
            return generate_arm_negative(augmenter, self._arms[augmenter.random.integers(len(self._arms))])
        return generate_negative(augmenter, volume, index)

    def _sample_positive(self, augmenter: Augmenter, volume: TrainingVolume, index: int) -> tuple:
        """Patients are scarce, so some images splice two slices from the same height."""
        example = self._augment_example(augmenter, volume, index)
        image, height_mm, is_small_view, *_ = example
        if is_small_view or height_mm < MAX_LEG_HEIGHT_MM or not augmenter.draw_bernoulli(_SPLICED_FRACTION):
            return example
        index_bounds = np.searchsorted(
            self.heights_mm, [height_mm - _SPLICE_TOLERANCE_MM, height_mm + _SPLICE_TOLERANCE_MM]
        )
        other_example = self._augment_example(
            augmenter, *self._slices[augmenter.random.integers(*index_bounds)]
        )
        if other_example[2]:
            return other_example
        means = ((a + b) / 2 for a, b in zip(example[1:-1], other_example[1:-1], strict=True))
        # Either half may show an organ's end.
        bounds = np.sort(np.concatenate([example[-1], other_example[-1]], -1))[..., [0, -1]]
        return augmenter.splice_images(image, other_example[0]), *means, bounds

    def _augment_example(self, augmenter: Augmenter, volume: TrainingVolume, index: int) -> tuple:
        image, shift_mm, is_small_view, scale = augmenter.augment_slice(volume, index)
        z_mm, height_mm = volume.z_mm[index] + shift_mm, volume.height_mm[index] + shift_mm
        return (
            image,
            height_mm,
            is_small_view,
            np.log(scale),
            self.targets.get_bounds(volume, z_mm, height_mm),
        )
