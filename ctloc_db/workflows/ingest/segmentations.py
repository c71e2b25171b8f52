"""Matches a segmentation with the volumes that it was made from, and derives their annotations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.annotation_files.masks import read_masks
from ctloc_db.anatomy.annotation_files.rois import Roi, RoiLabeller
from ctloc_db.anatomy.annotation_files.segmentation import (
    compute_mask_shift_mm,
    extract_landmarks,
    list_mask_rois,
)
from ctloc_db.anatomy.labels import Annotation, make_annotation_error
from ctloc_db.anatomy.organ_names import is_body_outline
from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import open_volume
from ctloc_db.imaging.dicom.segmentations import (
    DicomSegmentation,
    PlanarRoi,
    is_dicom_file,
    read_dicom_segmentation,
)
from ctloc_db.imaging.volume import Volume
from ctloc_db.store.volumes import list_by_series, read_slices
from ctloc_db.workflows.ingest.marks_to_slices import check_one_frame

_PLANE_TOLERANCE_MM = 0.5
_CENTRE_TOLERANCE_MM = 2.5  # a frame with another centre than the scan's is cropped, so its border is no edge


@dataclass(frozen=True)
class SegmentedVolume:
    volume: Volume
    landmarks: list[Annotation]
    organs: OrganLabels
    notes: list[str]


def read_segmentation(
    path: Path, volumes: Sequence[Volume], labeller: RoiLabeller
) -> Iterator[SegmentedVolume]:
    """Yields those of `volumes` that the segmentation describes. Refuses it if there is none."""
    if not is_dicom_file(path):
        yield from _match_masks(path, volumes, labeller)
        return
    segmentation = read_dicom_segmentation(path, labeller.find_part)
    for volume in _select_source_volumes(segmentation, volumes):
        rois = [_project_roi(roi, volume) for roi in segmentation.rois]
        yield SegmentedVolume(
            volume, [], *labeller.label_organs(rois, _get_drawn_range_mm(segmentation, volume))
        )


def find_referenced_volume(context: Context, path: Path) -> Volume | None:
    """The stored volume that the RTSTRUCT or SEG file at `path` references, if there is exactly one."""
    segmentation = read_dicom_segmentation(path, lambda name: False)
    with context.database.snapshot() as connection:
        volume_ids = [
            stored.id
            for series_uid in segmentation.series_uids
            for stored in list_by_series(connection, series_uid)
            if not segmentation.instance_uids
            or segmentation.instance_uids.intersection(read_slices(connection, stored.id).instance_uids)
        ]
    return open_volume(context, volume_ids[0]) if len(volume_ids) == 1 else None


def _match_masks(path: Path, volumes: Sequence[Volume], labeller: RoiLabeller) -> Iterator[SegmentedVolume]:
    masks = read_masks(path, labeller)
    shifts = {volume: compute_mask_shift_mm(masks, volume.z_mm, volume.centre_mm) for volume in volumes}
    matching_shifts = {volume: shift for volume, shift in shifts.items() if shift is not None}
    if not matching_shifts:
        raise make_annotation_error(
            "The segmentation was not made from this scan: they do not cover the same space"
        )
    aligned_shifts = {volume: shift for volume, shift in matching_shifts.items() if abs(shift) < 1}
    matching_shifts = aligned_shifts or matching_shifts
    check_one_frame(list(matching_shifts))
    landmarks = extract_landmarks(masks)
    landmark_notes = [f"Landmarks: {', '.join(mark.landmark or '' for mark in landmarks)}"] * bool(landmarks)
    for volume, shift in matching_shifts.items():
        shifted = [replace(landmark, z_mm=round(landmark.z_mm + shift, 1)) for landmark in landmarks]
        z_range_mm = max(masks.z_mm[0] + shift, volume.z_mm[0]), min(masks.z_mm[-1] + shift, volume.z_mm[-1])
        organs, notes = labeller.label_organs(list_mask_rois(masks, shift), z_range_mm)
        yield SegmentedVolume(volume, shifted, organs, [*landmark_notes, *notes])


def _select_source_volumes(segmentation: DicomSegmentation, volumes: Sequence[Volume]) -> list[Volume]:
    """The referenced volumes, or else those with the same frame of reference and the same slices."""
    referenced = [
        volume
        for volume in volumes
        if any(image.instance_uid in segmentation.instance_uids for image in volume.images)
    ] or [volume for volume in volumes if volume.header.series_uid in segmentation.series_uids]
    frame_uids = segmentation.frame_of_reference_uids
    in_frame = [
        volume
        for volume in referenced or volumes
        if frame_uids == {volume.header.frame_of_reference_uid}
        or (referenced and not (frame_uids and volume.header.frame_of_reference_uid))
    ]
    if not in_frame:
        has_frame = any(volume.header.frame_of_reference_uid for volume in volumes)
        raise make_annotation_error(
            f"The {segmentation.modality} was not made from this scan: their frames of reference differ"
            if has_frame
            else f"The {segmentation.modality} needs its DICOM series: this scan has no frame of reference"
        )
    matching = in_frame if referenced else [v for v in in_frame if _has_same_slices(segmentation, v)]
    if not matching:
        raise make_annotation_error(
            f"The {segmentation.modality} was made from another series, whose slices differ from this scan's"
        )
    check_one_frame(matching)
    return matching


def _has_same_slices(segmentation: DicomSegmentation, volume: Volume) -> bool:
    """In a shorter series than `volume`, a contour could stop at an edge that `volume` does not have."""
    planes_z_mm = {plane.get_z_mm(volume.centre_mm) for roi in segmentation.rois for plane in roi.planes}
    return len(segmentation.instance_uids) in (0, len(volume)) and all(
        np.abs(volume.z_mm - z_mm).min() <= _PLANE_TOLERANCE_MM for z_mm in planes_z_mm
    )


def _get_drawn_range_mm(segmentation: DicomSegmentation, volume: Volume) -> tuple[float, float]:
    """A planning system may have imported only some slices.

    A file with a body outline references all of those. Another may reference only the slices with an ROI.
    """
    z_mm = volume.z_mm[[image.instance_uid in segmentation.instance_uids for image in volume.images]]
    if not (len(z_mm) > 1 and any(is_body_outline(roi.name) for roi in segmentation.rois)):
        z_mm = volume.z_mm
    return float(z_mm[0]), float(z_mm[-1])


def _project_roi(roi: PlanarRoi, volume: Volume) -> Roi:
    """Sums the sections of `roi` that lie in one plane."""
    planes_z_mm = np.round([plane.get_z_mm(volume.centre_mm) for plane in roi.planes], 1)
    z_mm, indices = np.unique(planes_z_mm, return_inverse=True)
    spacing_mm = float(np.ptp(volume.z_mm)) / max(len(volume) - 1, 1)
    touches_border = [
        plane.touches_border and np.hypot(*plane.point_mm[:2] - volume.centre_mm) <= _CENTRE_TOLERANCE_MM
        for plane in roi.planes
    ]
    return Roi(
        roi.name,
        z_mm,
        np.bincount(indices, [plane.area_mm2 for plane in roi.planes]) * spacing_mm / 1000,
        np.bincount(indices, touches_border) > 0,
        roi.is_planning_type,
    )
