"""Interpolates a position for every slice from a few annotated levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, LANDMARK_HEIGHTS_MM, VERTEBRAE
from ctloc_db.errors import Reason, RefusalError

MAX_ANNOTATIONS = 10_000  # per scan
DUPLICATE_TOLERANCE_MM = 3.0  # the maximum z difference between duplicate annotations of one level
MAX_INVERSION_MM = 40.0  # the maximum order inversion of neighbouring landmarks, such as the carina and T6
MAX_NEIGHBOUR_DISTANCE_MM = 70.0  # landmarks further apart than this on the standard body never swap
# Patient distance / standard-body distance. A newborn has about 0.3; z in centimetres gives 0.1.
MIN_LENGTH_RATIO, MAX_LENGTH_RATIO = 0.18, 1.5


@dataclass(frozen=True)
class Annotation:
    """A level in a volume whose position is known: a landmark, or a plain position in [0, 1]."""

    z_mm: float
    position: float
    landmark: str | None = None

    @classmethod
    def from_landmark(cls, landmark: str, z_mm: float) -> Annotation:
        return cls(z_mm, LANDMARK_HEIGHTS_MM[landmark] / BODY_HEIGHT_MM, landmark)

    @classmethod
    def from_level(cls, level: str | float, z_mm: float) -> Annotation:
        """`level` is a landmark's exact name or a position."""
        return cls.from_landmark(level, z_mm) if isinstance(level, str) else cls(z_mm, level)

    def __str__(self) -> str:
        return f"{self.landmark or f'position {self.position:g}'} (z = {self.z_mm:g} mm)"


def label_slices(z_mm: NDArray[np.float64], annotations: Sequence[Annotation]) -> NDArray[np.float64]:
    """Each slice's position, or NaN outside [0, 1]: linear between annotations, 1 mm per mm beyond."""
    if not annotations:
        return np.full(len(z_mm), np.nan)
    annotations = _drop_redundant_carina(annotations)
    # Sorting z and heights independently keeps the labels monotonic when two neighbours are inverted.
    known_z = np.sort([annotation.z_mm for annotation in annotations])
    known_mm = np.sort([annotation.position for annotation in annotations]) * BODY_HEIGHT_MM
    extrapolated_mm = z_mm - np.clip(z_mm, known_z[0], known_z[-1])
    position = (np.interp(z_mm, known_z, known_mm) + extrapolated_mm) / BODY_HEIGHT_MM
    return np.where((position >= 0) & (position <= 1), position, np.nan)


def _drop_redundant_carina(annotations: Sequence[Annotation]) -> Sequence[Annotation]:
    """The carina moves relative to the spine, so the lung apex or surrounding vertebrae supersede it."""
    names = {annotation.landmark for annotation in annotations}
    sides = {LANDMARK_HEIGHTS_MM[name] > LANDMARK_HEIGHTS_MM["carina"] for name in VERTEBRAE if name in names}
    if "lung_apex" in names or len(sides) == 2:
        return [annotation for annotation in annotations if annotation.landmark != "carina"]
    return annotations


def merge_repeats(annotations: Sequence[Annotation]) -> list[Annotation]:
    """One annotation for each level, at the mean of its `z_mm`, from the lowest level up."""
    z_by_level: dict[tuple[float, str | None], list[float]] = {}
    for annotation in sorted(annotations, key=lambda item: (item.position, item.landmark or "")):
        z_by_level.setdefault((annotation.position, annotation.landmark), []).append(annotation.z_mm)
    return [Annotation(sum(set(z)) / len(set(z)), *level) for level, z in z_by_level.items()]


def check_annotations(annotations: Sequence[Annotation]) -> None:
    """Refuses anatomically impossible `annotations`; the error names the two that conflict."""
    if not annotations:
        raise make_annotation_error("No usable annotation is given for this scan")
    if len(annotations) > MAX_ANNOTATIONS:
        raise make_annotation_error(f"A scan can have at most {MAX_ANNOTATIONS:,} annotations")
    for annotation in annotations:
        if not (np.isfinite(annotation.z_mm) and 0 <= annotation.position <= 1):
            raise make_annotation_error(f"{annotation} needs a finite z_mm and a position from 0 to 1")
    ascending = sorted(annotations, key=lambda annotation: annotation.position)
    z_mm = np.array([annotation.z_mm for annotation in ascending])
    height_mm = np.array([annotation.position for annotation in ascending]) * BODY_HEIGHT_MM
    is_vertebra = np.array([annotation.landmark in VERTEBRAE for annotation in ascending])
    is_position = np.array([annotation.landmark is None for annotation in ascending])
    if is_vertebra.sum() > 1:
        _check_vertebra_order([annotation for annotation in ascending if annotation.landmark in VERTEBRAE])
    for lower_index in range(len(ascending) - 1):
        above = slice(lower_index + 1, None)
        expected_mm, actual_mm = height_mm[above] - height_mm[lower_index], z_mm[above] - z_mm[lower_index]
        is_vertebra_pair = is_vertebra[lower_index] & is_vertebra[above]
        is_position_pair = is_position[lower_index] & is_position[above]
        min_mm = MIN_LENGTH_RATIO * expected_mm - DUPLICATE_TOLERANCE_MM * is_position_pair
        is_invertible = ~is_vertebra_pair & ~is_position_pair & (expected_mm <= MAX_NEIGHBOUR_DISTANCE_MM)
        min_mm[is_invertible] = -MAX_INVERSION_MM
        max_mm = MAX_LENGTH_RATIO * expected_mm + MAX_INVERSION_MM
        is_duplicate = expected_mm == 0
        min_mm[is_duplicate], max_mm[is_duplicate] = -DUPLICATE_TOLERANCE_MM, DUPLICATE_TOLERANCE_MM
        if (conflicts := np.flatnonzero((actual_mm < min_mm) | (actual_mm > max_mm))).size:
            raise _make_conflict_error(ascending[lower_index], ascending[lower_index + 1 + conflicts[0]])


def make_annotation_error(message: str) -> RefusalError:
    return RefusalError(Reason.BAD_ANNOTATION, message)


def _check_vertebra_order(ascending: Sequence[Annotation]) -> None:
    """Runs first, so that the error names misnumbered vertebrae and not a nearby landmark."""
    for lower, upper in pairwise(ascending):
        if lower.landmark != upper.landmark and upper.z_mm <= lower.z_mm:
            raise _make_conflict_error(lower, upper)


def _make_conflict_error(lower: Annotation, upper: Annotation) -> RefusalError:
    expected_mm, actual_mm = (upper.position - lower.position) * BODY_HEIGHT_MM, upper.z_mm - lower.z_mm
    if expected_mm == 0:
        return make_annotation_error(f"One level is given twice: {lower} and {upper}")
    if actual_mm <= 0:
        return make_annotation_error(
            f"Out of order: {upper} must lie above {lower}, and z_mm grows headwards"
        )
    return make_annotation_error(
        f"{upper} and {lower} are {actual_mm:.1f} mm apart, against {expected_mm:.0f} mm on the standard "
        "body. Check their names, and that z_mm is in millimetres"
    )
