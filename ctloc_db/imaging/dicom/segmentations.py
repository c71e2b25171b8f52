"""Reads the ROIs of DICOM RTSTRUCT and DICOM SEG files as areas in planes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.annotation_files.rois import MAX_ROI_COUNT, MAX_ROI_NAME_LENGTH
from ctloc_db.anatomy.labels import make_annotation_error
from ctloc_db.anatomy.organ_parts import split_structure_name
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging import limits
from ctloc_db.imaging.dicom.decoders import CODECS, decode_frame
from ctloc_db.imaging.dicom.headers import check_deflated_size, is_dicom
from ctloc_db.imaging.dicom.pixels import UNCOMPRESSED_SYNTAXES
from ctloc_db.imaging.files import HEAD_BYTES, translate_parse_errors

MAX_FILE_BYTES, MAX_FRAME_COUNT = 2 * limits.GIB, 100_000
_CONTOUR_DATA = 0x30060050
_MIN_CONTOUR_AREA_MM2 = 0.1  # rounded collinear points have a smaller area, with an arbitrary normal
# Values of RTROIInterpretedType. AVOIDANCE is absent, since planning systems give it to organs at risk.
_PLANNING_TYPE = re.compile(
    r"[GCPI]TV|EXTERNAL|SUPPORT|FIXATION|BOLUS|MARKER|REGISTRATION|ISOCENTER|DOSE_REGION|CONTROL"
    r"|\w+_VOLUME|BRACHY_\w+"
)
_DEFAULT_LABEL = re.compile(r"(?i)(segment)?[ _]?\d*")
_LESION_CATEGORIES = {"49755003", "M-01000"}  # "Morphologically Altered Structure" in SNOMED CT and RT


class Plane(NamedTuple):
    """An ROI's section in one contour or frame."""

    point_mm: NDArray[np.float64]  # in the plane; for a frame, its centre
    normal: NDArray[np.float64]
    area_mm2: float
    touches_border: bool = False

    def get_z_mm(self, centre_mm: tuple[float, float]) -> float:
        """The plane's z at the x and y of `centre_mm`, which matters under gantry tilt."""
        return float(self.point_mm[2] - self.normal[:2] @ (centre_mm - self.point_mm[:2]) / self.normal[2])


@dataclass
class PlanarRoi:
    name: str
    is_planning_type: bool
    planes: list[Plane] = field(default_factory=list)


@dataclass
class DicomSegmentation:
    modality: str
    frame_of_reference_uids: set[str]
    series_uids: set[str]  # of the images that it was drawn on
    instance_uids: set[str]
    rois: list[PlanarRoi]


def is_dicom_file(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return is_dicom(file.read(HEAD_BYTES))
    except OSError:
        return False


def read_dicom_segmentation(path: Path, is_used: Callable[[str], object]) -> DicomSegmentation:
    """Reads the planes of the ROIs whose names satisfy `is_used`."""
    import pydicom

    with translate_parse_errors("The segmentation"):
        limits.check_limit("The segmentation's size in bytes", path.stat().st_size, MAX_FILE_BYTES)
        with path.open("rb") as file:
            check_deflated_size(file)
            file.seek(0)
            dataset = pydicom.dcmread(file, force=True)
        if dataset.get("Modality") == "RTSTRUCT":
            return _read_structure_set(dataset, is_used)
        if dataset.get("Modality") == "SEG":
            return _read_segmentation_object(dataset, is_used)
    raise make_annotation_error("The segmentation is a DICOM file, but neither RTSTRUCT nor SEG")


def _read_structure_set(dataset: Any, is_used: Callable[[str], object]) -> DicomSegmentation:
    definitions = _list_items(dataset, "StructureSetROISequence")
    limits.check_limit("The number of ROIs", len(definitions), MAX_ROI_COUNT)
    # pydicom reads a truncated file without an error, and these sequences come last.
    if "ROIContourSequence" not in dataset or _is_truncated(dataset):
        raise RefusalError(Reason.UNREADABLE, "The structure set is truncated or has no contours")
    types = {
        item.get("ReferencedROINumber"): str(item.get("RTROIInterpretedType")).upper()
        for item in _list_items(dataset, "RTROIObservationsSequence")
    }
    rois = {
        item.ROINumber: PlanarRoi(
            _clean_name(item.get("ROIName")) or str(item.ROINumber),
            bool(_PLANNING_TYPE.fullmatch(types.get(item.ROINumber, ""))),
        )
        for item in definitions
    }
    for item in _list_items(dataset, "ROIContourSequence"):
        if (roi := rois.get(item.ReferencedROINumber)) and is_used(roi.name):
            roi.planes += filter(None, map(_measure_contour, _list_items(item, "ContourSequence")))
    frames = _list_items(dataset, "ReferencedFrameOfReferenceSequence")
    series = [
        series
        for frame in frames
        for study in _list_items(frame, "RTReferencedStudySequence")
        for series in _list_items(study, "RTReferencedSeriesSequence")
    ]
    images = [image for item in series for image in _list_items(item, "ContourImageSequence")]
    return DicomSegmentation(
        "RTSTRUCT",
        _collect_uids(definitions, "ReferencedFrameOfReferenceUID")
        or _collect_uids([*frames, dataset], "FrameOfReferenceUID"),
        _collect_uids(series, "SeriesInstanceUID"),
        _collect_uids(images, "ReferencedSOPInstanceUID"),
        list(rois.values()),
    )


def _is_truncated(dataset: Any) -> bool:
    last_element = dataset.get_item(max(dataset.keys()))
    is_sized = last_element.is_raw and last_element.length != 0xFFFFFFFF
    return bool(is_sized and len(last_element.value or b"") < last_element.length)


def _measure_contour(contour: Any) -> Plane | None:
    """None for a point, a line or an open contour."""
    if not str(contour.get("ContourGeometricType")).startswith("CLOSED") or _CONTOUR_DATA not in contour:
        return None
    # The raw bytes parse about ten times faster than pydicom's decimal strings.
    text = (contour.get_item(_CONTOUR_DATA).value or b"").strip(b" \0")
    points = np.array(text.split(b"\\") if text else [], np.float64).reshape(-1, 3)
    if len(points) < 3:
        return None
    offsets = points - (centre := points.mean(axis=0))
    normal = np.cross(offsets, np.roll(offsets, -1, axis=0)).sum(axis=0) / 2  # its length is the area
    area_mm2 = float(np.linalg.norm(normal))
    return None if area_mm2 < _MIN_CONTOUR_AREA_MM2 else _make_plane(centre, normal, area_mm2)


def _make_plane(
    point_mm: NDArray[np.float64], normal: NDArray[np.float64], area_mm2: float, touches_border: bool = False
) -> Plane:
    if not (np.isfinite([*point_mm, area_mm2]).all() and abs(normal[2]) > np.hypot(*normal[:2])):
        raise RefusalError(Reason.NO_GEOMETRY, "The segmentation does not lie in transverse planes")
    return Plane(point_mm, normal, area_mm2, touches_border)


def _read_segmentation_object(dataset: Any, is_used: Callable[[str], object]) -> DicomSegmentation:
    segments = _list_items(dataset, "SegmentSequence")
    limits.check_limit("The number of segments", len(segments), MAX_ROI_COUNT)
    rois = {
        item.SegmentNumber: _describe_segment(item, is_used)
        for item in segments
        if item.SegmentNumber  # 0 is a label map's background
    }
    if used_rois := {number: roi for number, roi in rois.items() if is_used(roi.name)}:
        _read_segment_planes(dataset, used_rois)
    series = _list_items(dataset, "ReferencedSeriesSequence")
    images = [image for item in series for image in _list_items(item, "ReferencedInstanceSequence")]
    return DicomSegmentation(
        "SEG",
        _collect_uids([dataset], "FrameOfReferenceUID"),
        _collect_uids(series, "SeriesInstanceUID"),
        _collect_uids(images, "ReferencedSOPInstanceUID"),
        list(rois.values()),
    )


def _describe_segment(segment: Any, is_used: Callable[[str], object]) -> PlanarRoi:
    """Its name is its label, with the side from its coded type, which may be all that tells a pair apart."""
    codes = _list_items(segment, "SegmentedPropertyTypeCodeSequence")
    name = _clean_name(segment.get("SegmentLabel")) or str(segment.SegmentNumber)
    coded_name = _clean_name(codes[0].get("CodeMeaning")) if codes else ""
    if _DEFAULT_LABEL.fullmatch(name) and not is_used(name) and is_used(coded_name):
        name = coded_name
    modifiers = [
        str(modifier.get("CodeMeaning")).lower()
        for item in (*codes, segment)
        for modifier in _list_items(item, "SegmentedPropertyTypeModifierCodeSequence")
    ]
    side = next((modifier for modifier in modifiers if modifier in ("left", "right")), None)
    if side and not split_structure_name(name)[1] and is_used(f"{name} {side}"):
        name = f"{name} {side}"
    categories = _collect_uids(_list_items(segment, "SegmentedPropertyCategoryCodeSequence"), "CodeValue")
    return PlanarRoi(name, bool(categories & _LESION_CATEGORIES))


def _read_segment_planes(dataset: Any, rois: dict[int, PlanarRoi]) -> None:
    shared_groups, frame_groups = (
        _list_items(dataset, keyword)
        for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
    )
    limits.check_limit("The number of frames", len(frame_groups), MAX_FRAME_COUNT)
    limits.check_limit("The segmentation's matrix", max(dataset.Rows, dataset.Columns), limits.MAX_MATRIX)
    is_label_map = dataset.get("SegmentationType") == "LABELMAP"
    is_fractional = dataset.get("SegmentationType") == "FRACTIONAL"
    threshold = dataset.MaximumFractionalValue / 2 if is_fractional else 0
    for own_groups, pixels in zip(frame_groups, _iter_frames(dataset), strict=True):
        get_group = partial(_get_functional_group, [own_groups, *shared_groups])
        if is_label_map:
            masks = {number: pixels == number for number in np.unique(pixels).tolist() if number in rois}
        else:
            number = get_group("SegmentIdentificationSequence").ReferencedSegmentNumber
            masks = {number: pixels > threshold} if number in rois else {}
        if not masks:
            continue
        # The steps from one column to the next, and from one row to the next.
        steps_mm = np.array(get_group("PlaneOrientationSequence").ImageOrientationPatient, float).reshape(
            2, 3
        )
        steps_mm *= np.array(get_group("PixelMeasuresSequence").PixelSpacing, float)[::-1, None]
        origin_mm = np.array(get_group("PlanePositionSequence").ImagePositionPatient, float)
        centre_mm = origin_mm + (np.array(pixels.shape[::-1]) - 1) / 2 @ steps_mm
        normal = np.cross(*steps_mm)
        for number, mask in masks.items():
            if area_mm2 := np.count_nonzero(mask) * float(np.linalg.norm(normal)):
                touches_border = bool(mask[[0, -1]].any() or mask[:, [0, -1]].any())
                rois[number].planes.append(_make_plane(centre_mm, normal, area_mm2, touches_border))


def _get_functional_group(groups: list[Any], keyword: str) -> Any:
    return next(item for group in groups for item in _list_items(group, keyword))


def _iter_frames(dataset: Any) -> Iterator[NDArray[Any]]:
    """Decodes one frame at a time. Compressed frames use the decoders of scans, which limit their memory."""
    from pydicom.encaps import generate_frames
    from pydicom.pixels import iter_pixels

    shape, syntax = (dataset.Rows, dataset.Columns), dataset.file_meta.TransferSyntaxUID
    frame_count, pixel_count = int(dataset.get("NumberOfFrames") or 1), dataset.Rows * dataset.Columns
    if syntax in CODECS:
        dtype = np.dtype(np.uint16 if dataset.BitsAllocated == 16 else np.uint8)
        for frame in generate_frames(dataset.PixelData, number_of_frames=frame_count):
            yield decode_frame(frame, syntax, shape, dtype)
    elif syntax not in UNCOMPRESSED_SYNTAXES:
        raise RefusalError(Reason.NO_DECODER, "The segmentation's compression is not supported")
    elif dataset.BitsAllocated == 1:  # a frame need not start on a byte boundary
        packed = np.frombuffer(dataset.PixelData, np.uint8)
        for start in range(0, frame_count * pixel_count, pixel_count):
            bits = np.unpackbits(packed[start // 8 : (start + pixel_count + 7) // 8], bitorder="little")
            yield bits[start % 8 :][:pixel_count].reshape(shape)
    else:
        yield from iter_pixels(dataset)


def _list_items(dataset: Any, keyword: str) -> list[Any]:
    return list(dataset.get(keyword) or ())


def _collect_uids(items: list[Any], keyword: str) -> set[str]:
    return {str(value) for item in items if (value := item.get(keyword))}


def _clean_name(value: object) -> str:
    return str(value or "").strip()[:MAX_ROI_NAME_LENGTH]
