"""The descriptive DICOM attributes of a series. `SeriesMetadata` defines their parsing and storage."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time
from typing import Annotated, Any, NamedTuple, get_args

_MAX_TEXT_LENGTH = 256  # DICOM allows 64


def parse_number(text: str | None) -> float | None:
    try:
        value = float((text or "").replace(",", "."))
    except ValueError:
        return None
    return value if abs(value) < 2**31 else None  # NaN fails the comparison too


def parse_integer(text: str | None) -> int | None:
    value = parse_number(text) if text else None
    return None if value is None else int(value)


def parse_date(text: str) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(text.replace(".", ""))  # ACR-NEMA dates contain dots
    return None


def _parse_time(text: str) -> time | None:
    with suppress(ValueError):
        return time.fromisoformat(text.replace(":", "")[:6]).replace(tzinfo=None)
    return None


def _parse_text(text: str) -> str | None:
    return text[:_MAX_TEXT_LENGTH].encode(errors="replace").decode() or None


def _is_derived(image_type: str) -> bool | None:
    return not image_type.upper().startswith("ORIGINAL") if image_type else None


class Attribute(NamedTuple):
    """A DICOM attribute whose value representation is a string."""

    keyword: str
    tag: int
    parse: Callable[[str], object]  # returns None for an empty or malformed value
    per_instance: bool = False  # whether the value can differ between the instances of one series
    frame_keyword: str = ""  # the equivalent keyword in a multi-frame file, which takes precedence

    def read_value(self, tags: Mapping[str, str]) -> object:
        return self.parse(tags.get(self.frame_keyword, "")) or self.parse(tags.get(self.keyword, ""))


@dataclass(frozen=True)
class SeriesMetadata:
    """The field names are columns of the `details` table. Free text can hold a name, so `repr` omits it."""

    study_date: Annotated[date | None, Attribute("StudyDate", 0x00080020, parse_date)] = None
    study_time: Annotated[time | None, Attribute("StudyTime", 0x00080030, _parse_time)] = None
    series_number: Annotated[int | None, Attribute("SeriesNumber", 0x00200011, parse_integer)] = None
    acquisition_number: Annotated[
        int | None,
        Attribute(
            "AcquisitionNumber",
            0x00200012,
            parse_integer,
            per_instance=True,
            frame_keyword="FrameAcquisitionNumber",
        ),
    ] = None
    kernel: Annotated[
        str | None, Attribute("ConvolutionKernel", 0x00181210, _parse_text, per_instance=True)
    ] = None
    derived: Annotated[bool | None, Attribute("ImageType", 0x00080008, _is_derived, per_instance=True)] = None
    series_description: Annotated[str | None, Attribute("SeriesDescription", 0x0008103E, _parse_text)] = (
        field(default=None, repr=False)
    )
    contrast_agent: Annotated[str | None, Attribute("ContrastBolusAgent", 0x00180010, _parse_text)] = field(
        default=None, repr=False
    )

    @classmethod
    def parse_tags(cls, tags: Mapping[str, str]) -> SeriesMetadata:
        values: dict[str, Any] = {name: attribute.read_value(tags) for name, attribute in ATTRIBUTES.items()}
        return cls(**values)

    @property
    def study_date_text(self) -> str | None:
        return self.study_date.isoformat() if self.study_date else None


_HINTS = {name: get_args(hint) for name, hint in SeriesMetadata.__annotations__.items()}
ATTRIBUTES: dict[str, Attribute] = {name: attribute for name, (_, attribute) in _HINTS.items()}
FIELD_TYPES: dict[str, type] = {name: get_args(optional)[0] for name, (optional, _) in _HINTS.items()}
