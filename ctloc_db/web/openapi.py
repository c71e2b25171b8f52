"""OpenAPI response schemas, derived from the result types that the CLI prints."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, create_model

from ctloc_db.results import Location, Neighbour
from ctloc_db.workflows.viewer.label import Label


def _create_schema(name: str, result_type: Any, **extra_fields: Any) -> Any:
    """Creates a pydantic model with the fields of the dataclass `result_type`, plus `extra_fields`."""
    hints = get_type_hints(result_type)
    types = {field.name: hints[field.name] for field in fields(result_type)} | extra_fields
    return create_model(name, **{key: (field_type, ...) for key, field_type in types.items()})  # type: ignore[call-overload]


LocationSchema = _create_schema("Location", Location, regions=list[str], summary=str)
ScanSchema = _create_schema(
    "Scan",
    Location,
    regions=list[str],
    summary=str,
    scan=str,
    **get_type_hints(Label),
    frame_of_reference_uid=str | None,
    reasons=dict[str, str],  # the message for each reason code in `slices`
    role=Literal["atlas", "archive"] | None,
    levels=list[str | None],
    longest_step_mm=float,  # slices further apart have a gap between them
    version=str | None,
    fingerprint=str | None,  # a digest of the images
)
NeighbourSchema = _create_schema("NeighbourWithLevel", Neighbour, level=str, picture=bool)


class Upload(BaseModel):
    upload: str | None
    scans: list[ScanSchema]  # type: ignore[valid-type]
    skipped: list[LocationSchema]  # type: ignore[valid-type]


@dataclass
class RangeDefinition:
    heights_mm: tuple[float, float] | None  # the lowest and the highest
    organs: tuple[str, ...]  # specified explicitly
    regions_organs: tuple[str, ...]  # implied by the range's regions


@dataclass
class FetchPlan:
    volume: int
    slice_count: int  # including the margin
    margin_mm: float
    complete: bool


class Error(BaseModel):
    status: Literal["error"]
    reason: str
    message: str


def describe_json_response(
    schema: Any, is_list: bool = False, status: int = 200
) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": list[schema] if is_list else schema}}


def describe_binary_response(media_type: str, description: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"description": description, "content": {media_type: {}}}}


PIXEL_RESPONSE = describe_binary_response(
    "application/octet-stream",
    "HU as little-endian int16, row by row. X-Rows, X-Columns, X-Width-Mm and X-Height-Mm give the size.",
)
_FILE_SCHEMA = {"type": "string", "format": "binary"}
FILES_REQUEST_BODY = {
    "requestBody": {
        "required": True,
        "description": "DICOM, NIfTI, NRRD, MetaImage or zip: any number as form parts, or one as the body.",
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"file": {"type": "array", "items": _FILE_SCHEMA}}}
            },
            "application/octet-stream": {"schema": _FILE_SCHEMA},
        },
    }
}
