"""Names of an organ's parts, such as one kidney or one lobe, and the organ label that parts add up to."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ctloc_db.anatomy.names import normalise_name
from ctloc_db.anatomy.organ_names import parse_organ
from ctloc_db.anatomy.organs import KNOWN_ORGANS, OrganLabel, find_organ
from ctloc_db.errors import UsageError

_SIDES = dict.fromkeys(("left", "lt", "l"), "left") | dict.fromkeys(("right", "rt", "r"), "right")
_IGNORED_WORDS = {"of", "the", "both", "bilateral", "bilat", "combined", "total", "whole"}
_LOBES = {"superior": "upper", "upper": "upper", "middle": "middle", "inferior": "lower", "lower": "lower"}
_LOBE_ABBREVIATIONS = {
    f"{side[0]}{lobe[0]}l": f"{side} {lobe} lobe"
    for side in ("left", "right")
    for lobe in ("upper", "middle", "lower")
}
_RIB_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
# Structures with a part of an organ's extent: (organ, has its lower end, has its upper end).
_SECTIONS = {
    "lung_upper_lobe": ("lungs", False, True),
    "lung_middle_lobe": ("lungs", False, False),
    "lung_lower_lobe": ("lungs", True, False),
    "heart_atrium": ("heart", False, True),
    "heart_ventricle": ("heart", True, False),
    "heart_myocardium": ("heart", True, False),
    "vertebrae_s_1": ("sacrum", False, True),
    "s_1_vertebra": ("sacrum", False, True),
    **{f"rib_{number}": ("ribs", number == 12, number == 1) for number in range(1, 13)},
}


@dataclass(frozen=True)
class OrganPart:
    organ: str
    side: str | None = None  # "left" or "right", for one of a pair
    has_low_end: bool = True
    has_high_end: bool = True
    section: str | None = None  # a key of `_SECTIONS`


def split_structure_name(text: str) -> tuple[str, str | None]:
    """TotalSegmentator's name and the side for `text`, such as "inferior lobe of left lung" or "Lung_LLL"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    words = [
        word
        for token in re.findall(r"[^\W\d_]+|\d+", spaced)
        for word in _LOBE_ABBREVIATIONS.get(token, token).split()
        if word not in _IGNORED_WORDS
    ]
    sides = {_SIDES[word] for word in words if word in _SIDES}
    words = [word for word in words if word not in _SIDES]
    name = "_".join(words)
    if "lobe" in words and (lobe := _LOBES.get("_".join(w for w in words if w not in ("lobe", "lung")))):
        name = f"lung_{lobe}_lobe"
    elif rib_match := re.fullmatch(r"rib_0?(\d\d?)|(\d\d?)_[a-z]{2}_rib", name):
        name = f"rib_{rib_match[1] or rib_match[2]}"
    elif name.removesuffix("_rib") in (ordinals := _RIB_ORDINALS.split()) and "rib" in words:
        name = f"rib_{ordinals.index(words[0]) + 1}"
    return name, sides.pop() if len(sides) == 1 else None


def find_organ_part(text: str, site_organs: Collection[str] = ()) -> OrganPart | None:
    """The organ or part of an organ that `text` names, or None."""
    name, side = split_structure_name(text)
    if name in _SECTIONS:
        parent, has_low_end, has_high_end = _SECTIONS[name]
        side = side if KNOWN_ORGANS[parent].is_paired else None
        return OrganPart(parent, side, has_low_end, has_high_end, name)
    organ = "hip_bones" if name == "hip" and side else find_organ(name)
    if organ and side and KNOWN_ORGANS[organ].is_paired:
        return OrganPart(organ, side)
    if not (organ := find_organ(text, site_organs) or (None if side else organ)):
        return None
    key, spec = normalise_name(text), KNOWN_ORGANS.get(organ)
    if spec and spec.is_paired and find_organ(key) and key not in spec.iter_spellings():  # as in "LUNGL"
        return OrganPart(organ, "left" if key.startswith("left") or key.endswith(("left", "l")) else "right")
    return OrganPart(organ)


def parse_organ_part(text: str) -> OrganPart:
    """Like `find_organ_part`, and takes any other valid name as a site's own organ."""
    return find_organ_part(text) or OrganPart(parse_organ(text))


def merge_part_labels(labelled_parts: Sequence[tuple[OrganPart, OrganLabel]]) -> OrganLabel:
    """The label of one organ. Raises `UsageError` if a missing part could lie beyond one of its ends."""
    parts, labels = zip(*labelled_parts, strict=True)
    low_ends, high_ends = [label.low_z_mm for label in labels], [label.high_z_mm for label in labels]
    label = OrganLabel(
        None if None in low_ends else min(low_ends), None if None in high_ends else max(high_ends)
    )
    for end_z_mm, sides in (
        (label.low_z_mm, {part.side for part in parts if part.has_low_end}),
        (label.high_z_mm, {part.side for part in parts if part.has_high_end}),
    ):
        if end_z_mm is not None and None not in sides and len(sides) < 2:
            is_one_side = len(all_sides := {part.side for part in parts}) == 1 and None not in all_sides
            raise UsageError(f"only {'one side' if is_one_side else 'a part'} of the {parts[0].organ}")
    return label
