"""Point lists saved by 3D Slicer (`.mrk.json`)."""

import json
import re
from pathlib import Path
from typing import Any

from ctloc_db.anatomy.annotation_files.marks import InvalidMark, Mark, read_text
from ctloc_db.anatomy.labels import make_annotation_error
from ctloc_db.anatomy.names import find_landmark, normalise_name, parse_level
from ctloc_db.errors import UsageError

_MM_PER_UNIT = {"mm": 1.0, "um": 0.001}  # all that Slicer's schema allows
_AUTOMATIC_LABEL = re.compile(r"(.+?)(?:_\d+)?-(\d+)")  # the list's name, and the point's number in it


def read_markups(path: Path) -> list[Mark | InvalidMark]:
    """A mark for each defined point, whose label (or else description) names its level."""
    text = read_text(path, "markups file")
    try:
        points = [
            (point, _get_mm_per_unit(markup))
            for markup in json.loads(text)["markups"]
            if normalise_name(markup.get("type") or "Fiducial") == "fiducial"  # not rulers, curves or boxes
            for point in markup.get("controlPoints", [])
        ]
        return [
            _parse_point(f"Point {number}", point, scale)
            for number, (point, scale) in enumerate(points, 1)
            if normalise_name(point.get("positionStatus") or "defined") == "defined"
        ]
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise make_annotation_error("This is not a 3D Slicer point list. Save it as .mrk.json") from None


def _get_mm_per_unit(markup: dict[str, Any]) -> float:
    # LPS and RAS differ only in x and y.
    if normalise_name(markup.get("coordinateSystem", "LPS")) not in ("lps", "ras"):
        raise make_annotation_error("The markups' coordinate system is neither LPS nor RAS")
    units = markup.get("coordinateUnits", "mm")
    unit = units if isinstance(units, str) else units[0]  # or [code, scheme, meaning]
    if unit not in _MM_PER_UNIT:
        raise make_annotation_error("The markups' coordinates are not in millimetres")
    return _MM_PER_UNIT[unit]


def _strip_point_number(label: str) -> str:
    """Strips Slicer's automatic suffix: `T12-1` gives T12 and `T-1` gives T. The disc `L4-5` is kept."""
    label_match = _AUTOMATIC_LABEL.fullmatch(label.strip())
    if not label_match or not (find_landmark(label) or find_landmark(label_match[1])):
        return label
    vertebra = re.fullmatch(r"[ctl](\d+)", find_landmark(label_match[1]) or "")
    return label if vertebra and label_match[2] == str(int(vertebra[1]) + 1) else label_match[1]


def _parse_point(source_label: str, point: dict[str, Any], mm_per_unit: float) -> Mark | InvalidMark:
    label, description = str(point.get("label", "")), str(point.get("description", ""))
    try:
        level = (
            find_landmark(_strip_point_number(label))
            or find_landmark(description)
            or parse_level(_strip_point_number(label))
        )
    except UsageError as error:
        return InvalidMark(source_label, str(error))
    match point.get("position"):
        case [_, _, int(z) | float(z)] if abs(z) < 1e12:  # also false for NaN
            return Mark(source_label, level, z * mm_per_unit)
    return InvalidMark(source_label, "The point's position is not three numbers")
