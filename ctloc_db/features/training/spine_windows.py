"""Samples augmented windows of the spine radiograph, simulating other patients and scanners."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.features.body import BACKGROUND_HU, crop_square, find_body_centre
from ctloc_db.features.spine import (
    BAND_COUNT,
    BINS_MM,
    BOX_SIZE,
    ROW_MM,
    compute_radiograph_rows,
    find_spine_centre,
    split_sides,
)
from ctloc_db.features.training.augment import Augmenter
from ctloc_db.features.training.volume import PIXEL_MM, Point, TrainingVolume

_ROWS_PER_BATCH = 600
_POSE_COUNT = 10
_SMALL_VIEW_COUNT = 8
_MIN_WINDOW_MM = 60
_MAX_CENTRE_ERROR_PIXELS = 10
_SMALL_VIEW_FRACTION = 0.25  # of the windows; a small view may miss the spine
_OVERSAMPLED_HEIGHTS_MM = (1000, 1300)  # the heights at which organs predict the level worst


@dataclass(frozen=True)
class _Radiograph:
    z_mm: NDArray[np.float64]
    height_mm: NDArray[np.float64]
    poses: list[NDArray[np.float32]]  # each (slice, band, column); those after `_POSE_COUNT` are small views
    misses_spine: list[NDArray[np.bool_]]  # for each pose and slice
    weight: float


class SpineWindowSampler:
    def __init__(self, volumes: Sequence[TrainingVolume]) -> None:
        augmenter = Augmenter(np.random.default_rng(0))
        self.radiographs = [
            radiograph for volume in volumes if (radiograph := _build_radiograph(volume, augmenter))
        ]
        oversampled_masks = [
            (radiograph.height_mm > _OVERSAMPLED_HEIGHTS_MM[0])
            & (radiograph.height_mm < _OVERSAMPLED_HEIGHTS_MM[1])
            for radiograph in self.radiographs
        ]
        self._cumulative_weights = np.cumsum(
            [
                radiograph.weight * np.ptp(radiograph.z_mm) * (0.2 + mask.mean())
                for radiograph, mask in zip(self.radiographs, oversampled_masks, strict=True)
            ]
        )

    def sample_batch(self, augmenter: Augmenter) -> list[np.ndarray]:
        """Returns equal-length windows, each row's height or NaN, and whether each row misses the spine."""
        row_count = int(augmenter.draw_uniform(_MIN_WINDOW_MM, 360) / ROW_MM)
        indices = np.searchsorted(
            self._cumulative_weights,
            augmenter.random.random(_ROWS_PER_BATCH // row_count) * self._cumulative_weights[-1],
        )
        windows = [_sample_window(self.radiographs[index], row_count, augmenter) for index in indices]
        return [np.stack(arrays) for arrays in zip(*windows, strict=True)]


def _build_radiograph(volume: TrainingVolume, augmenter: Augmenter) -> _Radiograph | None:
    is_in_range = (volume.height_mm > BINS_MM[0] - 20) & (volume.height_mm < BINS_MM[-1] + 20)
    spine_centres = [
        (index, find_spine_centre(volume.grid[index], body_centre))
        for index in map(int, np.flatnonzero(is_in_range))
        if (body_centre := volume.centres[index]) and not volume.is_small_view(index)
    ]
    slice_indices = [index for index, _ in spine_centres]
    if not slice_indices or np.ptp(volume.z_mm[slice_indices]) < _MIN_WINDOW_MM:
        return None
    boxes = np.array([crop_square(volume.grid[index], centre, BOX_SIZE) for index, centre in spine_centres])
    poses = [compute_radiograph_rows(boxes)]
    for _ in range(_POSE_COUNT - 1):
        transform = cv2.getRotationMatrix2D(
            (BOX_SIZE / 2, BOX_SIZE / 2), augmenter.random.normal(0, 6), augmenter.draw_uniform(0.9, 1.1)
        )
        transform[1, 2] += augmenter.random.normal(-1, 3)
        poses.append(
            compute_radiograph_rows(
                np.array(
                    [
                        cv2.warpAffine(box, transform, (BOX_SIZE, BOX_SIZE), borderValue=BACKGROUND_HU)
                        for box in boxes
                    ]
                )
            )
        )
    misses_spine = [np.zeros(len(boxes), bool)] * _POSE_COUNT
    for _ in range(_SMALL_VIEW_COUNT):
        rows, is_missed = _simulate_small_view(volume, spine_centres, augmenter)
        poses.append(rows)
        misses_spine.append(is_missed)
    return _Radiograph(
        volume.z_mm[slice_indices], volume.height_mm[slice_indices], poses, misses_spine, volume.weight
    )


def _simulate_small_view(
    volume: TrainingVolume, spine_centres: Sequence[tuple[int, Point]], augmenter: Augmenter
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The radiograph of a random small view, and whether each of its rows misses the spine."""
    size = int(augmenter.draw_uniform(140, 230) / PIXEL_MM)
    offset = augmenter.draw_uniform(-42, 0), augmenter.random.normal(0, 16)
    view_centre = np.mean([centre for _, centre in spine_centres], 0) + offset
    is_outside = np.hypot(*(np.indices((size, size)) - size / 2)) > size * augmenter.random.choice([0.5, 1])
    boxes, misses_spine = [], []
    for index, centre in spine_centres:
        view = crop_square(volume.grid[index], tuple(view_centre), size)
        view[is_outside] = BACKGROUND_HU
        detected_centre = find_spine_centre(view, find_body_centre(view) or (0, 0))
        boxes.append(crop_square(view, detected_centre, BOX_SIZE))
        misses_spine.append(
            np.hypot(*(view_centre - size / 2 + detected_centre - centre)) > _MAX_CENTRE_ERROR_PIXELS
        )
    return compute_radiograph_rows(np.array(boxes)), np.array(misses_spine)


def _sample_window(radiograph: _Radiograph, row_count: int, augmenter: Augmenter) -> tuple[np.ndarray, ...]:
    random, draw_uniform, draw_bernoulli = augmenter.random, augmenter.draw_uniform, augmenter.draw_bernoulli
    z_mm = np.arange(row_count) * ROW_MM * np.exp(random.normal(0, 0.07))
    slack_mm = np.ptp(radiograph.z_mm) - z_mm[-1]
    z_mm += radiograph.z_mm[0] + slack_mm * np.clip(draw_uniform(-0.2, 1.2), 0, 1)
    is_inside = (z_mm >= radiograph.z_mm[0] - 1) & (z_mm <= radiograph.z_mm[-1] + 1)
    step_mm = (
        draw_uniform(5, 10) if draw_bernoulli(0.2) else draw_uniform(1, 5)
    )  # each row is the nearest slice
    slice_z_mm = z_mm + (draw_uniform(0, step_mm) - z_mm + step_mm / 2) % step_mm - step_mm / 2
    is_small_view = draw_bernoulli(_SMALL_VIEW_FRACTION)
    pose = _POSE_COUNT + random.integers(_SMALL_VIEW_COUNT) if is_small_view else random.integers(_POSE_COUNT)
    rows = radiograph.poses[pose]

    # Scoliosis or an oblique patient shifts one side in z relative to the other.
    column_offsets = np.arange(BOX_SIZE, dtype=np.float32) - BOX_SIZE / 2
    z_shift_mm = column_offsets * random.normal(0, 0.35 if draw_bernoulli(0.2) else 0.1) + np.abs(
        column_offsets
    ) * random.normal(0, 0.15)
    source_rows = np.interp(slice_z_mm[:, None] + z_shift_mm, radiograph.z_mm, np.arange(len(rows))).astype(
        np.float32
    )
    columns = column_offsets * np.exp(random.normal(0, 0.07)) * random.choice([-1, 1]) + BOX_SIZE / 2 - 0.5
    columns = (columns + random.normal(0, 0.5, (row_count, 1))).astype(np.float32)
    if draw_bernoulli(0.3):  # thick slices
        rows = np.asarray(cv2.blur(rows.reshape(len(rows), -1), (1, 3)), np.float32).reshape(rows.shape)
    image = np.stack(
        [cv2.remap(rows[:, band], columns, source_rows, cv2.INTER_LINEAR) for band in range(BAND_COUNT)], 1
    )

    image = np.maximum(image * np.exp(random.normal(0, 0.25)) + draw_uniform(-0.1, 0.05), 0)  # bone density
    image += random.standard_normal(image.shape, np.float32) * draw_uniform(0, 0.05)
    if draw_bernoulli(0.15):
        _add_rods(image, augmenter)
    if draw_bernoulli(0.25):  # a view of the spine alone
        image[..., np.abs(column_offsets) > draw_uniform(22, 40)] = 0
    for _ in range(random.integers(0, 3)):  # a lesion, an operation, contrast agent or metal
        row, column = random.integers(row_count), random.integers(BOX_SIZE)
        patch = image[row : row + random.integers(2, 10), :, column : column + random.integers(3, 20)]
        patch[:, random.random(BAND_COUNT) < 0.6] = 0 if draw_bernoulli(0.6) else draw_uniform(0.2, 1.5)
    image = np.clip(image, 0, 1.5).astype(np.float32) * is_inside[:, None, None]
    height_mm = np.where(is_inside, np.interp(z_mm, radiograph.z_mm, radiograph.height_mm), np.nan)
    misses_spine = np.interp(z_mm, radiograph.z_mm, radiograph.misses_spine[pose]) > 0.5
    return split_sides(image), height_mm.astype(np.float32), misses_spine


def _add_rods(image: NDArray[np.float32], augmenter: Augmenter) -> None:
    """Simulates a spinal fusion: posterior rods, screws in some vertebrae, and lateral streaks."""
    random, draw_uniform = augmenter.random, augmenter.draw_uniform
    start = random.integers(-20, len(image))
    fused_rows = image[max(start, 0) : max(start + random.integers(15, 70), 0)]
    midline_distances = np.abs(np.arange(BOX_SIZE) - BOX_SIZE / 2)
    fused_rows[:, 2:4, midline_distances < draw_uniform(5, 11)] = draw_uniform(1, 1.5)
    has_screw = random.random(len(fused_rows)) < draw_uniform(0, 0.35)
    fused_rows[has_screw, :2] += (np.abs(midline_distances - draw_uniform(3, 7)) < 2) * draw_uniform(0.5, 1.5)
    streaks = (
        random.random((len(fused_rows), 2, 1))
        * draw_uniform(0, 0.7)
        * np.exp(-midline_distances / draw_uniform(8, 30))
    )
    fused_rows[:, 2:4] += streaks
