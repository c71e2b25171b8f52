"""Landmarks and ROIs from the structures in a segmentation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.annotation_files.masks import Masks, Structure
from ctloc_db.anatomy.annotation_files.rois import MIN_END_DISTANCE_MM, MIN_STRUCTURE_ML, Roi
from ctloc_db.anatomy.labels import Annotation
from ctloc_db.anatomy.names import find_landmark
from ctloc_db.anatomy.organ_parts import split_structure_name
from ctloc_db.anatomy.scale import VERTEBRAE

SCALP_MM = 6.0
END_TOLERANCE_MM = 6.0  # two reconstructions of one acquisition can end this far apart, beyond their spacing
CENTRE_TOLERANCE_MM = 20.0


@dataclass(frozen=True)
class _StructureLevels:
    """The `z_mm` of a structure's ends and centroids, or None where the scan truncates the structure."""

    bottom: float | None
    top: float | None
    centre: float | None
    anterior_centre: float | None


def compute_mask_shift_mm(
    masks: Masks, z_mm: NDArray[np.float64], centre_mm: tuple[float, float]
) -> float | None:
    """The offset from the z of `masks` to the scan's `z_mm`, or None if `masks` belong to another scan."""
    if np.hypot(*np.subtract(masks.centre_mm, centre_mm)) > CENTRE_TOLERANCE_MM:
        return None
    # The slices are identical, though a format conversion may have shifted the origin.
    if len(masks.z_mm) == len(z_mm) and np.ptp(z_mm - masks.z_mm) < 0.5:
        return float(np.mean(z_mm - masks.z_mm))
    spacing = max(np.ptp(z) / max(len(z) - 1, 1) for z in (z_mm, masks.z_mm))
    has_same_ends = np.abs(masks.z_mm[[0, -1]] - z_mm[[0, -1]]).max() <= END_TOLERANCE_MM + spacing
    return 0.0 if has_same_ends else None


def extract_landmarks(masks: Masks) -> list[Annotation]:
    """The landmarks in `masks`, in the z coordinates of `masks`."""
    levels = {
        _normalise_structure_name(name): structure_levels
        for name, structure in masks.structures.items()
        if structure and (structure_levels := _measure_levels(structure, masks))
    }
    return [
        Annotation.from_landmark(name, z_mm) for name, z_mm in _iter_landmarks(levels) if z_mm is not None
    ]


def list_mask_rois(masks: Masks, shift_mm: float = 0.0) -> list[Roi]:
    """The structures other than vertebrae, with `shift_mm` added to their z."""
    rois = []
    for name, structure in masks.structures.items():
        if structure is None:
            rois.append(Roi(name))
        elif find_landmark(name) not in VERTEBRAE:
            volume_ml = structure.sagittal_projection.sum(axis=0) * masks.voxel_ml
            rows = np.flatnonzero(volume_ml)
            rois.append(
                Roi(name, masks.z_mm[rows] + shift_mm, volume_ml[rows], structure.touches_border[rows])
            )
    return rois


def _normalise_structure_name(name: str) -> str:
    """TotalSegmentator's name, in lower case."""
    if (level := find_landmark(name)) in VERTEBRAE:
        return f"vertebrae_{level}"
    return "_".join(filter(None, split_structure_name(name)))


def _iter_landmarks(levels: dict[str, _StructureLevels]) -> Iterator[tuple[str, float | None]]:
    for name in VERTEBRAE:
        if vertebra := levels.get(f"vertebrae_{name}"):
            # The arch and its processes extend below the vertebral body. C1 is a ring and has no body.
            yield name, vertebra.centre if name == "c1" else vertebra.anterior_centre
    if (skull := levels.get("skull")) and skull.top is not None:
        yield "vertex", skull.top + SCALP_MM
    for landmark, structure, end, combine in (
        ("lung_apex", "lung_upper_lobe", "top", np.max),
        ("iliac_crest", "hip", "top", np.mean),
        ("femoral_head", "femur", "top", np.mean),
        ("ischium", "hip", "bottom", np.mean),
    ):
        sides = [levels.get(f"{structure}_{side}") for side in ("left", "right")]
        ends = [getattr(side, end) for side in sides if side]
        if ends and None not in ends:
            yield landmark, float(combine(ends))


def _measure_levels(structure: Structure, masks: Masks) -> _StructureLevels | None:
    slice_indices = _find_largest_span(structure.sagittal_projection.sum(axis=0))
    projection, z_mm = structure.sagittal_projection[:, slice_indices], masks.z_mm[slice_indices]
    if _is_too_small(structure, masks) or structure.touches_border[slice_indices].any():
        return None
    bottom = float(z_mm[0]) if z_mm[0] - masks.z_mm[0] > MIN_END_DISTANCE_MM else None
    top = float(z_mm[-1]) if masks.z_mm[-1] - z_mm[-1] > MIN_END_DISTANCE_MM else None
    if bottom is None or top is None:
        return _StructureLevels(bottom, top, None, None)
    anterior_half = projection[np.cumsum(projection.sum(axis=1)) >= projection.sum() / 2]
    centre, anterior_centre = (
        float(np.average(z_mm, weights=part.sum(axis=0))) for part in (projection, anterior_half)
    )
    return _StructureLevels(bottom, top, centre, anterior_centre)


def _is_too_small(structure: Structure, masks: Masks) -> bool:
    voxel_counts = structure.sagittal_projection.sum(axis=0)
    return bool(voxel_counts[_find_largest_span(voxel_counts)].sum() * masks.voxel_ml < MIN_STRUCTURE_ML)


def _find_largest_span(voxel_counts: NDArray[np.int64]) -> NDArray[np.intp]:
    """The indices of the contiguous slices with the most voxels, which excludes mislabelled components."""
    nonzero_indices = np.flatnonzero(voxel_counts)
    spans = np.split(nonzero_indices, np.flatnonzero(np.diff(nonzero_indices) > 1) + 1)
    return max(spans, key=lambda span: voxel_counts[span].sum())
