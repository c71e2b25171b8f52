"""The DICOM attributes that ctloc reads, as plain text, extracted from pydicom datasets or JSON."""

from collections.abc import Callable, MutableSequence, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ctloc_db.imaging import limits
from ctloc_db.series_metadata import ATTRIBUTES

if TYPE_CHECKING:
    from pydicom import Dataset

Tags = dict[str, str]
"""One frame's attributes by keyword. Several values are joined by backslashes, as in a file."""

KEYWORDS = {
    0x00020002: "MediaStorageSOPClassUID",
    0x00020010: "TransferSyntaxUID",
    0x00080005: "SpecificCharacterSet",
    0x00080008: "ImageType",
    0x00080016: "SOPClassUID",
    0x00080018: "SOPInstanceUID",
    0x00080020: "StudyDate",
    0x00080030: "StudyTime",
    0x00080050: "AccessionNumber",
    0x00080060: "Modality",
    0x00080061: "ModalitiesInStudy",
    0x00080070: "Manufacturer",
    0x00080080: "InstitutionName",
    0x00080090: "ReferringPhysicianName",
    0x00089007: "FrameType",
    0x00100010: "PatientName",
    0x00100020: "PatientID",
    0x00100021: "IssuerOfPatientID",
    0x00100030: "PatientBirthDate",
    0x00100040: "PatientSex",
    0x00101000: "OtherPatientIDs",
    0x00101001: "OtherPatientNames",
    0x00101040: "PatientAddress",
    0x00102154: "PatientTelephoneNumbers",
    0x00120062: "PatientIdentityRemoved",
    0x00180015: "BodyPartExamined",
    0x00180050: "SliceThickness",
    0x00181210: "ConvolutionKernel",
    0x0020000D: "StudyInstanceUID",
    0x0020000E: "SeriesInstanceUID",
    0x00200010: "StudyID",
    0x00200012: "AcquisitionNumber",
    0x00200013: "InstanceNumber",
    0x00200032: "ImagePositionPatient",
    0x00200037: "ImageOrientationPatient",
    0x00200052: "FrameOfReferenceUID",
    0x00200100: "TemporalPositionIdentifier",
    0x00209056: "StackID",
    0x00209128: "TemporalPositionIndex",
    0x00209156: "FrameAcquisitionNumber",
    0x00280002: "SamplesPerPixel",
    0x00280004: "PhotometricInterpretation",
    0x00280008: "NumberOfFrames",
    0x00280010: "Rows",
    0x00280011: "Columns",
    0x00280030: "PixelSpacing",
    0x00280100: "BitsAllocated",
    0x00280101: "BitsStored",
    0x00280103: "PixelRepresentation",
    0x00280120: "PixelPaddingValue",
    0x00280121: "PixelPaddingRangeLimit",
    0x00281052: "RescaleIntercept",
    0x00281053: "RescaleSlope",
    0x00281054: "RescaleType",
} | {attribute.tag: attribute.keyword for attribute in ATTRIBUTES.values()}
SHARED_GROUPS = 0x52009229
PER_FRAME_GROUPS = 0x52009230
PIXEL_DATA = 0x7FE00010
ITEM = b"\xfe\xff\x00\xe0"  # starts each fragment of compressed pixel data

IMPLICIT_LITTLE = "1.2.840.10008.1.2"
EXPLICIT_LITTLE = "1.2.840.10008.1.2.1"
DEFLATED = "1.2.840.10008.1.2.1.99"
EXPLICIT_BIG = "1.2.840.10008.1.2.2"

_FUNCTIONAL_GROUPS = (
    0x00189329,  # CTImageFrameTypeSequence
    0x00209111,  # FrameContentSequence
    0x00209113,  # PlanePositionSequence
    0x00209116,  # PlaneOrientationSequence
    0x00289110,  # PixelMeasuresSequence
    0x00289145,  # PixelValueTransformationSequence
)
_SHORT_TAGS = {0x00280000 | element for element in (0x2, 0x10, 0x11, 0x100, 0x101, 0x103, 0x120, 0x121)}
_PERSON_NAME_TAGS = {0x00100010, 0x00101001}
_CODECS: dict[str | None, str] = {"ISO_IR 100": "latin-1", "ISO_IR 192": "utf-8"}
_JSON_KEYWORDS = {f"{tag:08X}": keyword for tag, keyword in KEYWORDS.items()}


def extract_frame_tags(dataset: Dataset) -> list[Tags]:
    """The tags of each frame of a pydicom dataset."""
    frames = _merge_frame_tags(
        dataset, _extract_dataset_tags, lambda item, tag: item[tag].value if tag in item else ()
    )
    meta = _extract_dataset_tags(dataset.file_meta) if getattr(dataset, "file_meta", None) else {}
    return [tags | meta for tags in frames]


def extract_json_frame_tags(instance: dict) -> list[Tags]:
    """The tags of each frame of an instance in DICOM's JSON model."""
    return _merge_frame_tags(
        instance, _extract_json_tags, lambda item, tag: item.get(f"{tag:08X}", {}).get("Value") or ()
    )


def decode_element(tag: int, value: bytes, character_set: str | None = None) -> str:
    """Decodes a little-endian element's `value`. Raises `ValueError` for an unsupported character set."""
    if tag in _SHORT_TAGS:
        return str(int.from_bytes(value[:2], "little"))
    if b"\x1b" in value:
        raise ValueError("an escape to another character set")
    text = value.decode(_CODECS.get(character_set, "ascii")).strip(" \0")
    return text.rstrip("=") if tag in _PERSON_NAME_TAGS else text  # pydicom drops empty trailing name groups


def _merge_frame_tags(
    root: Any, extract_tags: Callable[[Any], Tags], get_items: Callable[[Any, int], Sequence]
) -> list[Tags]:
    """Precedence: per-frame functional groups, then shared functional groups, then top-level tags."""

    def extract_group_tags(groups: Any) -> Tags:
        items = (item for tag in _FUNCTIONAL_GROUPS for item in get_items(groups, tag))
        return {keyword: text for item in items for keyword, text in extract_tags(item).items()}

    common_tags = extract_tags(root)
    for groups in get_items(root, SHARED_GROUPS):
        common_tags |= extract_group_tags(groups)
    per_frame_groups = get_items(root, PER_FRAME_GROUPS)
    limits.check_limit("The number of frames", len(per_frame_groups), limits.MAX_SLICES)
    return [common_tags | extract_group_tags(groups) for groups in per_frame_groups] or [common_tags]


def _extract_json_tags(item: dict) -> Tags:
    texts = {key: format_value(item[key].get("Value")) for key in _JSON_KEYWORDS.keys() & item.keys()}
    return {_JSON_KEYWORDS[key]: text for key, text in texts.items() if text}


def _extract_dataset_tags(dataset: Dataset) -> Tags:
    texts = {tag: _get_element_text(dataset, tag) for tag in KEYWORDS.keys() & map(int, dataset.keys())}
    return {KEYWORDS[tag]: text for tag, text in texts.items() if text}


def _get_element_text(dataset: Dataset, tag: int) -> str:
    """Prefers the raw bytes: pydicom's conversion is slow, and its warnings quote invalid values."""
    element: Any = dataset.get_item(tag)
    if isinstance(element.value, bytes) and element.value and getattr(element, "is_little_endian", True):
        with suppress(ValueError):
            return decode_element(tag, element.value)
    try:
        return format_value(dataset[tag].value)
    except ValueError, TypeError, OverflowError:
        return ""  # a malformed value counts as absent


def format_value(value: object) -> str:
    if isinstance(value, MutableSequence):
        return "\\".join(map(format_value, value))
    return "" if value is None else str(value).strip(" \0")
