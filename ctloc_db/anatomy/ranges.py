"""Parses ranges of the standard body, such as "t12:l3", "chest", "liver" or "carina:0.65"."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import inf
from typing import Any

from ctloc_db.anatomy.names import LANDMARK_SPELLINGS, get_spelling_key, normalise_name, parse_level
from ctloc_db.anatomy.organs import KNOWN_ORGANS, ORGAN_BY_SPELLING, ORGANS, find_organ, suggest_organ
from ctloc_db.anatomy.regions import LEVEL_TOLERANCE_MM, REGIONS_MM
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, LANDMARK_HEIGHTS_MM
from ctloc_db.errors import UsageError

RangeLike = str | float | Sequence[str | float]
OrganLister = Callable[[], Collection[str]]  # called only for a name that may be an organ

# A region's border is a convention, and an ordinary chest scan starts within a few mm of it, on either side.
REGION_TOLERANCE_MM = 25.0

# Further `BodyPartExamined` terms, as their highest and lowest region.
COMPOUND_REGIONS = {
    "thorax": ("chest", "chest"),
    "headneck": ("head", "neck"),
    "neckchest": ("neck", "chest"),
    "neckchestabdomen": ("neck", "abdomen"),
    "neckchestabdpelv": ("neck", "pelvis"),
    "chestabdomen": ("chest", "abdomen"),
    "chestabdpelvis": ("chest", "pelvis"),
    "abdomenpelvis": ("abdomen", "pelvis"),
}
# (lowest height, highest height, tolerance at either end). A spine's core ends at its outer vertebrae.
NAMED_SPANS_MM = {
    "brain": (1550, 1700, 25),
    "cervical_spine": (1441, 1551, 8),
    "thoracic_spine": (1167, 1441, 15),
    "lumbar_spine": (1003, 1167, 17),
    "hip": (829, 965, 25),
}
ORGANS_BY_REGION = {"chest": ("lungs",), "abdomen": ("liver", "kidneys")}  # extend beyond the region
# Both a span and an organ. The span serves alone for a volume that has not been examined for the organ.
SPAN_ORGANS = tuple(name for name in NAMED_SPANS_MM if name in KNOWN_ORGANS)
_MAX_TEXT_LENGTH, _MAX_RANGE_COUNT = 200, 20


@dataclass(frozen=True)
class BodyRange:
    """Heights in mm. A scan covers the range if it contains the core, and touches it if it overlaps the core.

    Organs are detected per scan, so a range of only organs has no heights.
    """

    low_mm: float = inf
    high_mm: float = -inf
    core_low_mm: float = inf
    core_high_mm: float = -inf
    organs: tuple[str, ...] = ()  # named explicitly
    implied_organs: tuple[str, ...] = ()  # from `ORGANS_BY_REGION` and `SPAN_ORGANS`

    @property
    def has_heights(self) -> bool:
        return self.low_mm <= self.high_mm

    def with_span_organs(self) -> BodyRange:
        """A copy that also names the `SPAN_ORGANS` that it implies."""
        return replace(
            self, organs=(*self.organs, *(name for name in self.implied_organs if name in SPAN_ORGANS))
        )

    def with_tolerance(self, tolerance_mm: float) -> BodyRange:
        """A copy whose core is inset by `tolerance_mm` at either end, at most to the midpoint."""
        if not self.has_heights:
            raise UsageError(
                "`tolerance_mm` does not apply to an organ; set `coverage` to unsure or partial."
            )
        inset = min(validate_length_mm(tolerance_mm, "`tolerance_mm`"), (self.high_mm - self.low_mm) / 2)
        core_low_mm = self.low_mm + inset
        return replace(self, core_low_mm=core_low_mm, core_high_mm=max(core_low_mm, self.high_mm - inset))


def parse_range(range_like: RangeLike, list_organs: OrganLister | None = None) -> BodyRange:
    """Parses a landmark, region, organ or position, or a pair of these in either order.

    A list of ranges yields the smallest range that contains them all. Without `list_organs`, every known
    organ is accepted, and no other.
    """
    ranges = list(range_like) if isinstance(range_like, list | tuple) else [range_like]
    pairs: list[Sequence[Any]] = [item.split(":") if isinstance(item, str) else [item] for item in ranges]
    if not 0 < len(pairs) <= _MAX_RANGE_COUNT or not all(
        len(pair) <= 2 and all(map(_is_valid_endpoint, pair)) for pair in pairs
    ):
        raise UsageError(
            "A range is one or two landmarks, regions, organs or positions: t12:l3, chest, liver or 0.6:0.7."
        )
    return _merge_ranges([_parse_endpoint(endpoint, list_organs) for pair in pairs for endpoint in pair])


def _merge_ranges(ranges: Sequence[BodyRange]) -> BodyRange:
    return BodyRange(
        min(body_range.low_mm for body_range in ranges),
        max(body_range.high_mm for body_range in ranges),
        min(body_range.core_low_mm for body_range in ranges),
        max(body_range.core_high_mm for body_range in ranges),
        tuple(dict.fromkeys(organ for body_range in ranges for organ in body_range.organs)),
        tuple(dict.fromkeys(organ for body_range in ranges for organ in body_range.implied_organs)),
    )


def parse_level_range(level: object, tolerance_mm: float | None = None) -> BodyRange:
    """A range around `level`. A scan contains the level if it touches this range."""
    if (
        not isinstance(level, str | int | float)
        or ":" in str(level)
        or (level_range := parse_range(level)).organs
    ):
        raise UsageError("`at` takes one level, such as l3.")
    middle_mm = (level_range.low_mm + level_range.high_mm) / 2
    radius_mm = (
        LEVEL_TOLERANCE_MM if tolerance_mm is None else validate_length_mm(tolerance_mm, "`tolerance_mm`")
    )
    return BodyRange(middle_mm, middle_mm, middle_mm - radius_mm, middle_mm + radius_mm)


def validate_length_mm(length_mm: float, description: str) -> float:
    if not 0 <= length_mm <= BODY_HEIGHT_MM:
        raise UsageError(f"{description} must be from 0 to {BODY_HEIGHT_MM:.0f} mm.")
    return length_mm


def _is_valid_endpoint(endpoint: object) -> bool:
    return (
        0 < len(endpoint.strip()) <= _MAX_TEXT_LENGTH
        if isinstance(endpoint, str)
        else isinstance(endpoint, int | float)
    )


def _parse_endpoint(endpoint: str | float, list_organs: OrganLister | None) -> BodyRange:
    named_range = NAMED_RANGES.get(RANGE_SPELLINGS.get(get_spelling_key(str(endpoint)), ""))
    if named_range and (not list_organs or set(named_range.organs) <= set(ORGANS)):
        return named_range
    try:
        height_mm = float(parse_level(endpoint)) * BODY_HEIGHT_MM
    except UsageError as error:
        organs = sorted({*ORGANS, *list_organs()}) if list_organs else []
        if (organ := find_organ(str(endpoint), organs)) in organs:
            return BodyRange(organs=(str(organ),))
        problem = str(error)
        if organ:
            problem = f"The atlas has no labels for the organ {organ}; add some with `ctloc add`"
        elif (suggestion := suggest_organ(str(endpoint), organs)) in organs:
            problem = f"Unknown organ. The nearest name is {suggestion}"
        elif not _resembles_level(str(endpoint)):
            problem = "Unknown landmark, region or organ. A landmark is a name such as l3 or carina"
        regions = ", ".join([*REGIONS_MM, *NAMED_SPANS_MM]).replace("_", "-")
        organ_list = f"; the organs are {', '.join(organs)}" if organs else ""
        raise UsageError(f"{problem}. The regions are {regions}{organ_list}.") from None
    return BodyRange(height_mm, height_mm, height_mm, height_mm)


def _resembles_level(text: str) -> bool:
    return bool(
        re.search(r"\d", text) or get_close_matches(normalise_name(text), LANDMARK_SPELLINGS, cutoff=0.7)
    )


def _build_named_ranges() -> dict[str, BodyRange]:
    ranges = {f"landmark:{name}": BodyRange(mm, mm, mm, mm) for name, mm in LANDMARK_HEIGHTS_MM.items()}
    for name, (low, high) in REGIONS_MM.items():
        region = BodyRange(low, high, implied_organs=ORGANS_BY_REGION.get(name, ()))
        ranges[f"region:{name}"] = region.with_tolerance(min(REGION_TOLERANCE_MM, (high - low) / 4))
    for name, (low, high, tolerance_mm) in NAMED_SPANS_MM.items():
        implied_organs = (name,) if name in SPAN_ORGANS else ()
        ranges[f"stretch:{name}"] = BodyRange(low, high, implied_organs=implied_organs).with_tolerance(
            tolerance_mm
        )
    for name, ends in COMPOUND_REGIONS.items():
        ranges[f"regions:{name}"] = _merge_ranges([ranges[f"region:{end}"] for end in ends])
    return ranges | {
        f"organ:{name}": BodyRange(organs=(name,)) for name in KNOWN_ORGANS if name not in SPAN_ORGANS
    }


# The keys are "kind:name", and the kinds are values of the SQL column `levels.kind`.
# ctloc_db.store.definitions generates the SQL lookups from these two tables.
NAMED_RANGES = _build_named_ranges()
RANGE_SPELLINGS = (
    {
        spelling: f"{'stretch' if name in SPAN_ORGANS else 'organ'}:{name}"
        for spelling, name in ORGAN_BY_SPELLING.items()
    }
    | {spelling: f"landmark:{name}" for spelling, name in LANDMARK_SPELLINGS.items()}
    # The region "knee" overrides the landmark.
    | {normalise_name(key.partition(":")[2]): key for key in NAMED_RANGES}
)
