"""Body regions, named with DICOM's `BodyPartExamined` terms, and the formatting of ranges."""

from collections.abc import Iterable
from math import inf

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM, VERTEBRAE

# (lowest, highest) height in mm, from the top down. The boundaries are C2, T1, T10/T11, the iliac crest and
# the ischium; the knee and the foot extend 50 mm and 20 mm past their joints.
REGIONS_MM: dict[str, tuple[float, float]] = {
    "head": (1525, 1700),
    "neck": (1433, 1525),
    "chest": (1225, 1433),
    "abdomen": (1033, 1225),
    "pelvis": (829, 1033),
    "thigh": (515, 829),
    "knee": (415, 515),
    "leg": (100, 415),
    "foot": (0, 100),
}

LEVEL_TOLERANCE_MM = 2.5  # half a slice, so that a single slice can be at a level
_SPAN_TOLERANCE_MM = LEVEL_TOLERANCE_MM - 0.1  # the heights of a summary are rounded to 0.1 mm
_MIN_OVERLAP_MM = 25  # a region that a scan overlaps by less is not listed
_MIN_FULL_REGION_FRACTION = 0.7  # with less overlap, a region is qualified as "upper" or "lower"
_MAX_VERTEBRA_DISTANCE_MM = 17


def get_region(height_mm: float) -> str:
    return next((name for name, (low, _) in REGIONS_MM.items() if height_mm >= low), "foot")


def list_regions(low_mm: float, high_mm: float) -> list[str]:
    """The regions that the range overlaps, from the top down."""
    middle_region = get_region((low_mm + high_mm) / 2)
    return [
        name
        for name, (low, high) in REGIONS_MM.items()
        if name == middle_region or min(high, high_mm) - max(low, low_mm) >= _MIN_OVERLAP_MM
    ]


def format_level(height_mm: float, span_mm: tuple[float, float] = (-inf, inf)) -> str:
    """Formats `height_mm` as "T12", or "35 mm below the vertex".

    A landmark outside `span_mm`, the lowest and highest height of a scan, is named only with an offset.
    """
    distances_mm = {name: abs(landmark_mm - height_mm) for name, landmark_mm in LANDMARK_HEIGHTS_MM.items()}
    low_mm, high_mm = span_mm[0] - _SPAN_TOLERANCE_MM, span_mm[1] + _SPAN_TOLERANCE_MM
    covered = {name for name, landmark_mm in LANDMARK_HEIGHTS_MM.items() if low_mm <= landmark_mm <= high_mm}
    covered_vertebrae = [name for name in VERTEBRAE if name in covered]
    if covered_vertebrae and min(distances_mm[name] for name in VERTEBRAE) <= _MAX_VERTEBRA_DISTANCE_MM:
        return min(covered_vertebrae, key=distances_mm.__getitem__).upper()
    nearest = min(distances_mm, key=distances_mm.__getitem__)
    name = nearest.upper() if nearest in VERTEBRAE else "the " + nearest.replace("_", " ")
    offset_mm = max(5 * round(distances_mm[nearest] / 5), 5)
    if offset_mm <= 10 and nearest in covered:
        return name
    return f"{offset_mm} mm {'above' if height_mm > LANDMARK_HEIGHTS_MM[nearest] else 'below'} {name}"


def format_spans(spans_mm: Iterable[tuple[float, float]]) -> str:
    """Formats the (lowest, highest) heights of a scan's contiguous spans, ordered from the top down."""
    return "; ".join(dict.fromkeys(format_range(*span) for span in spans_mm))


def format_range(low_mm: float, high_mm: float) -> str:
    """For example "T2 to L1: chest, upper abdomen"."""
    levels = " to ".join(
        dict.fromkeys(format_level(end_mm, (low_mm, high_mm)) for end_mm in (high_mm, low_mm))
    )
    region_names = []
    for name in list_regions(low_mm, high_mm):
        low, high = REGIONS_MM[name]
        is_partial = min(high, high_mm) - max(low, low_mm) < _MIN_FULL_REGION_FRACTION * (high - low)
        qualifier = "upper " if high_mm > high else "lower " if low_mm < low else ""
        region_names.append(
            qualifier + name
            if is_partial and name in ("neck", "chest", "abdomen", "pelvis", "thigh")
            else name
        )
    return f"{levels}: {', '.join(region_names)}"
