"""Parses a frame's tags into a transverse CT `Slice` with patient coordinates, or a `RefusalError`."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.contents import IDENTIFYING_KEYWORDS, Identity
from ctloc_db.imaging.dicom.tags import EXPLICIT_LITTLE, Tags
from ctloc_db.imaging.grid import Plane
from ctloc_db.imaging.volume import Header, Image, Vector
from ctloc_db.series_metadata import ATTRIBUTES, SeriesMetadata, parse_integer, parse_number

CT_CLASSES = "1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1", "1.2.840.10008.5.1.4.1.1.2.2"
TRUNCATED = -1  # the value of `Slice.pixels` for a truncated file
_LOCALIZERS = {"LOCALIZER", "SCOUT", "TOPOGRAM"}
_SPECTRAL_MAPS = {"EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "MAT_FRACTIONAL", "MAT_MODIFIED", "MAT_SPECIFIC"}
_VARIANT_KEYWORDS = (
    "TemporalPositionIdentifier",
    "TemporalPositionIndex",
    "StackID",
    "ConvolutionKernel",
    "SliceThickness",
    "PixelSpacing",
    "ImageType",
)


class Encoding(NamedTuple):
    """The storage format of a frame's values, and their conversion to HU."""

    syntax: str
    frame_count: int
    bits_allocated: int
    bits_stored: int
    is_signed: bool
    slope: float
    intercept: float
    padding: tuple[int, int] | None


@dataclass(slots=True)
class Slice:
    image: Image
    header: Header
    identity: Identity | None  # None until the file is downloaded, since listings omit these tags
    plane: Plane
    origin_mm: Vector
    z_mm: float
    acquisition: int
    time_point: int
    variant: Hashable  # other tag values that may distinguish two stacks of one series
    encoding: Encoding
    pixels: Any  # the source's reference to the pixels, such as their offset in the file
    fragments: list[int]  # fragment offsets, shared by an instance's frames and filled on first use


def parse_slices(
    frames: list[Tags], pixels: object, path: str | None = None, members: tuple[str, ...] = ()
) -> list[Slice | RefusalError]:
    """Returns a `Slice` or a `RefusalError` for each frame of one instance."""
    results: list[Slice | RefusalError] = []
    fragments: list[int] = []
    for frame, tags in enumerate(frames):
        instance_number = parse_integer(tags.get("InstanceNumber"))
        is_multi_frame = len(frames) > 1
        image = Image(
            path, members, tags.get("SOPInstanceUID"), instance_number, frame if is_multi_frame else None
        )
        try:
            results.append(_parse_slice(tags, image, len(frames), pixels, fragments))
        except RefusalError as refusal:
            results.append(RefusalError(refusal.reason, refusal.message))  # holds no traceback
    return results


def _check_modality(tags: Tags) -> None:
    modality = tags.get("Modality") or ("CT" if tags.get("SOPClassUID") in CT_CLASSES else "not stated")
    if modality.upper() != "CT":
        raise RefusalError(Reason.NOT_CT, f"Modality is {_sanitise_code(modality)}")


def _parse_slice(tags: Tags, image: Image, frame_count: int, pixels: object, fragments: list[int]) -> Slice:
    sop_class = tags.get("SOPClassUID") or tags.get("MediaStorageSOPClassUID")
    if "Rows" not in tags and sop_class in (None, *CT_CLASSES):
        raise RefusalError(Reason.UNREADABLE, "The file holds no image; it may be truncated")
    _check_modality(tags)
    _check_image_type(tags.get("FrameType") or tags.get("ImageType", ""), tags.get("RescaleType", "HU"))
    if "Rows" not in tags:
        raise RefusalError(Reason.NOT_A_SCAN, "The file is a report or other data, not an image")
    origin = _parse_numbers(tags.get("ImagePositionPatient"), "ImagePositionPatient", 3)
    if (parse_integer(tags.get("NumberOfFrames")) or 1) != frame_count:
        raise RefusalError(Reason.NO_GEOMETRY, "The frames have no per-frame positions")
    plane = _parse_plane(*map(tags.get, ("Rows", "Columns", "ImageOrientationPatient", "PixelSpacing")))
    return Slice(
        image=image,
        header=_parse_header(tuple(map(tags.get, _HEADER_KEYWORDS))),
        identity=_parse_identity(tuple(map(tags.get, IDENTIFYING_KEYWORDS))),
        plane=plane,
        origin_mm=(origin[0], origin[1], origin[2]),
        z_mm=origin[2] + plane.to_centre_mm[2],
        acquisition=parse_integer(tags.get("FrameAcquisitionNumber"))
        or parse_integer(tags.get("AcquisitionNumber"))
        or 0,
        time_point=parse_integer(tags.get("TemporalPositionIndex"))
        or parse_integer(tags.get("TemporalPositionIdentifier"))
        or 0,
        variant=_intern_value(tuple(map(tags.get, _VARIANT_KEYWORDS))),
        encoding=_parse_encoding(frame_count, tuple(map(tags.get, _ENCODING_KEYWORDS))),
        pixels=pixels,
        fragments=fragments,
    )


# The slices of a series repeat most values. The caches below parse each once and store it once.


@lru_cache(maxsize=256)
def _intern_value(value: Hashable) -> Hashable:
    return value


@lru_cache(maxsize=256)
def _check_image_type(image_type: str, rescale_type: str) -> None:
    type_values = {word.strip() for word in image_type.upper().split("\\")}
    if type_values & _LOCALIZERS:
        raise RefusalError(Reason.LOCALIZER, "The image is a localizer")
    if maps := type_values & _SPECTRAL_MAPS:
        raise RefusalError(Reason.NOT_HOUNSFIELD, f"The image is a spectral map ({min(maps)})")
    # US is "unspecified", which converters also write for HU; the pixel values are checked later.
    if not re.fullmatch(r"HU|US|HOUN.*", rescale_type.upper()):
        raise RefusalError(Reason.NOT_HOUNSFIELD, f"RescaleType is {_sanitise_code(rescale_type)}, not HU")


@lru_cache(maxsize=256)
def _parse_plane(
    rows: str | None, columns: str | None, orientation: str | None, spacing: str | None
) -> Plane:
    cosines = _parse_numbers(orientation, "ImageOrientationPatient", 6)
    row_mm, column_mm = _parse_numbers(spacing, "PixelSpacing", 2)
    if min(row_mm, column_mm) <= 0:
        raise RefusalError(Reason.NO_GEOMETRY, "PixelSpacing is missing or not valid")
    return Plane(
        int(_parse_numbers(rows, "Rows", 1)[0]),
        int(_parse_numbers(columns, "Columns", 1)[0]),
        row_step_mm=_compute_step(cosines[3:], row_mm),
        column_step_mm=_compute_step(cosines[:3], column_mm),
    )


def _compute_step(direction: list[float], length_mm: float) -> Vector:
    x, y, z = (value * length_mm / (math.hypot(*direction) or 1) for value in direction)
    return x, y, z


_HEADER_KEYWORDS = (
    "SliceThickness",
    "PatientID",
    "IssuerOfPatientID",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "FrameOfReferenceUID",
    "Manufacturer",
    "BodyPartExamined",
    *(attribute.keyword for attribute in ATTRIBUTES.values()),
    *(attribute.frame_keyword for attribute in ATTRIBUTES.values() if attribute.frame_keyword),
)


@lru_cache(maxsize=256)
def _parse_header(values: tuple[str | None, ...]) -> Header:
    tags = {key: text.replace("\0", "") for key, text in zip(_HEADER_KEYWORDS, values, strict=True) if text}
    thickness, patient, issuer, study, series, frame, manufacturer, body_part = map(
        tags.get, _HEADER_KEYWORDS[:8]
    )
    metadata = SeriesMetadata.parse_tags(tags)
    return Header(
        patient, issuer, study, series, frame, manufacturer, body_part, parse_number(thickness), metadata
    )


@lru_cache(maxsize=256)
def _parse_identity(values: tuple[str | None, ...]) -> Identity:
    """Writers add or drop the empty components at the end of a name."""
    return Identity(tuple((value or "").rstrip("^= ") for value in values))


_ENCODING_KEYWORDS = (
    "TransferSyntaxUID",
    "SamplesPerPixel",
    "PhotometricInterpretation",
    "BitsAllocated",
    "BitsStored",
    "PixelRepresentation",
    "RescaleSlope",
    "RescaleIntercept",
    "PixelPaddingValue",
    "PixelPaddingRangeLimit",
)


@lru_cache(maxsize=256)
def _parse_encoding(frame_count: int, values: tuple[str | None, ...]) -> Encoding:
    tags = {keyword: value for keyword, value in zip(_ENCODING_KEYWORDS, values, strict=True) if value}
    is_monochrome = tags.get("PhotometricInterpretation", "MONOCHROME2").startswith("MONOCHROME")
    if not is_monochrome or (parse_integer(tags.get("SamplesPerPixel")) or 1) != 1:
        raise RefusalError(Reason.NOT_HOUNSFIELD, "The image is in colour")
    bits_allocated = parse_integer(tags.get("BitsAllocated")) or 16
    if bits_allocated not in (8, 16, 32):
        raise RefusalError(Reason.NOT_HOUNSFIELD, f"The image has {bits_allocated} bits per pixel")
    slope = parse_number(tags.get("RescaleSlope")) or 1.0
    if bits_allocated == 8 and abs(slope) < 4:
        raise RefusalError(Reason.NOT_HOUNSFIELD, "The image is 8-bit, windowed to 0-255")
    is_signed = parse_integer(tags.get("PixelRepresentation")) == 1
    return Encoding(
        syntax=tags.get("TransferSyntaxUID", EXPLICIT_LITTLE),
        frame_count=frame_count,
        bits_allocated=bits_allocated,
        bits_stored=max(1, min(parse_integer(tags.get("BitsStored")) or bits_allocated, bits_allocated)),
        is_signed=is_signed,
        slope=slope,
        intercept=parse_number(tags.get("RescaleIntercept")) or 0.0,
        padding=_parse_padding(tags, is_signed),
    )


def _parse_padding(tags: Tags, is_signed: bool) -> tuple[int, int] | None:
    """Writers confuse the signedness of the two padding tags, so only their low 16 bits are used."""
    declared_values = (
        parse_integer(tags.get("PixelPaddingValue")),
        parse_integer(tags.get("PixelPaddingRangeLimit")),
    )
    sign_offset = 0x8000 if is_signed else 0
    bounds = [(value + sign_offset) % 0x10000 - sign_offset for value in declared_values if value is not None]
    return (min(bounds), max(bounds)) if bounds else None


def _parse_numbers(text: str | None, keyword: str, count: int) -> list[float]:
    values = [value for value in map(parse_number, (text or "").split("\\")) if value is not None]
    if len(values) != count:
        raise RefusalError(Reason.NO_GEOMETRY, f"{keyword} is missing or not valid")
    return values


def _sanitise_code(code: str) -> str:
    """Messages are logged, so `code` is quoted only if it has the format of a DICOM code."""
    return code if re.fullmatch(r"[\w /%]{1,16}", code, re.ASCII) else "unknown"
