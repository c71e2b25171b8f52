"""The columns that describe a fetched volume, for the manifest and for the templates of names and masks."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import OpenedVolume
from ctloc_db.errors import UsageError
from ctloc_db.imaging.volume import Volume
from ctloc_db.results import Audited, Match, Prior
from ctloc_db.templates import Template
from ctloc_db.workflows.search.find import get_match
from ctloc_db.workflows.search.source_tags import read_source_tags, validate_keywords

type Columns = dict[str, Any]

# The keys of `--json` that describe a result rather than its volume.
_RESULT_KEYS = {"tags", "tags_error", "status", "reason", "message", "files", "notes"}
FIND_COLUMNS = [field.name for field in fields(Match) if field.name not in _RESULT_KEYS]
_PIPED_ONLY_COLUMNS = ("source", "location", "distance")  # a path can contain a patient's name
_MAX_PIPED_COLUMNS = 300
_EXTENSION_PATTERN = re.compile(r"(?i)(\.(nii|hdr|img|nrrd|nhdr|mha|mhd|dcm|zip))?(\.gz)?$")


def get_piped_columns(reference: object) -> Columns:
    """The values of a result or a piped line, including its tags. Other references have none."""
    if not isinstance(reference, Match | Prior | Audited | SimpleNamespace):
        return {}
    values = vars(reference) | (tags if isinstance(tags := getattr(reference, "tags", None), dict) else {})
    if len(values) > _MAX_PIPED_COLUMNS:
        raise UsageError(f"A piped result can have at most {_MAX_PIPED_COLUMNS} keys, not {len(values)}.")
    return {
        key: value for key, value in values.items() if not (key in _RESULT_KEYS or isinstance(value, dict))
    }


def describe_slices(
    context: Context, volume: Volume, stored: OpenedVolume | None, indices: range, piped_columns: Columns
) -> Columns:
    """`find`'s columns for the slices `indices`, and then the other `piped_columns`."""
    columns: Columns = dict.fromkeys(FIND_COLUMNS) | piped_columns
    if match := stored and get_match(context, stored.stored.id, indices):
        return columns | {
            name: getattr(match, name) for name in FIND_COLUMNS if name not in _PIPED_ONLY_COLUMNS
        }
    values = vars(volume.header) | vars(volume.header.details)
    values |= {"source": volume.source, "location": volume.location, "slice_count": len(indices)}
    for end, index in (("first", indices[0]), ("last", indices[-1])):
        values |= {f"{end}_{name}": value for name, value in asdict(volume.images[index]).items()}
        values |= {f"{end}_slice": index, f"{end}_z_mm": round(float(volume.z_mm[index]), 3)}
    return columns | {name: values[name] for name in FIND_COLUMNS if name in values}


def list_template_keywords(templates: Sequence[Template], references: Iterable[object]) -> list[str]:
    """Validates the fields of `templates`, and returns those that are DICOM keywords."""
    if not templates:
        return []
    from pydicom.datadict import keyword_dict

    known_fields = {*FIND_COLUMNS, *keyword_dict, "stem", "parent"}
    known_fields.update(name for reference in references for name in get_piped_columns(reference))
    for template in templates:
        template.validate_fields(
            known_fields, "Use a column of `find`, such as study_date, a DICOM keyword, stem or parent."
        )
    return validate_keywords(
        list(
            dict.fromkeys(name for template in templates for name in template.fields if name in keyword_dict)
        )
    )


def read_missing_tags(volume: Volume, index: int, keywords: Sequence[str], columns: Columns) -> Columns:
    missing_keywords = [keyword for keyword in keywords if columns.get(keyword) is None]
    return read_source_tags(volume, index, missing_keywords) if missing_keywords else {}


def get_path_fields(volume: Volume) -> Columns:
    """The template fields that come from the scan's path."""
    path = PurePath(volume.location or "")
    return {
        "source": volume.source,
        "location": volume.location,
        "stem": remove_extension(path.name),
        "parent": path.parent.name,
    }


def remove_extension(filename: str) -> str:
    return _EXTENSION_PATTERN.sub("", filename)
