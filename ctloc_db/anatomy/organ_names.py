"""Validates the organ name of a new label."""

import re
from collections.abc import Collection

from ctloc_db.anatomy.names import normalise_name
from ctloc_db.anatomy.organs import MAX_ORGAN_NAME_LENGTH, find_organ, normalise_organ_name, suggest_organ
from ctloc_db.anatomy.ranges import RANGE_SPELLINGS
from ctloc_db.errors import UsageError

# Targets, lesions and planning aids: their position depends on the disease or the plan, not on anatomy.
_TARGET_WORD = re.compile(r"\w{0,2}[gcpi]tv\w*|prv")
_PLANNING_WORD = re.compile(
    r"(?:tumou?r|lesion|nodule|cyst|target|ring|marker|fiducial)s?|boost|bolus"
    r"|couch\w*|table|opt|opti|avoid|avoidance|dose|isodose|iso|isocent(?:er|re)|artifact|artefact"
)
_OUTLINE = re.compile(r"(?:body|external|skin|patient|outline|outer)(?:contour|outline)?\d*")
_RESERVED_NAME = re.compile(r"nan|inf|infinity|na|null|none|(?:vertebrae?)?(?:[ctlsd]|th)\d+")


def is_target(text: str) -> bool:
    """Whether `text` names a radiotherapy target or margin, or a structure derived from one."""
    return any(map(_TARGET_WORD.fullmatch, _split_words(text)))


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{3})(?=[A-Z])", " ", text).casefold())


def is_body_outline(text: str) -> bool:
    return bool(_OUTLINE.fullmatch(normalise_name(text)))


def is_planning_structure(text: str) -> bool:
    """Whether `text` names a target, a lesion, the body's outline or a planning aid, such as "PTV_70"."""
    if text.startswith("_") or is_body_outline(text):  # "_" is TG-263's mark for an aid
        return True
    return is_target(text) or any(map(_PLANNING_WORD.fullmatch, _split_words(text)))


def parse_organ(text: str, site_organs: Collection[str] = ()) -> str:
    """The name under which a label for `text` is stored. `site_organs` are the names already in use."""
    if organ := find_organ(text, site_organs):
        return organ
    # The messages omit `text`: a shifted column could put a patient's name there, and errors are logged.
    name = normalise_organ_name(text)
    if name is None:
        raise UsageError(
            f"An organ name has 2 to {MAX_ORGAN_NAME_LENGTH} characters: a letter, then letters, digits, "
            "spaces, hyphens or underscores"
        )
    if normalise_name(name) in RANGE_SPELLINGS or _RESERVED_NAME.fullmatch(normalise_name(name)):
        raise UsageError("The organ name is reserved for a landmark, a region or a missing value")
    if is_planning_structure(name):
        raise UsageError("A target, a lesion or a planning structure is not an organ")
    if suggestion := suggest_organ(name):
        raise UsageError(
            f"Unknown organ. Did you mean {suggestion}? If it is another organ, give it a more distinct name"
        )
    return name
