"""Parses the spellings of landmark names."""

import difflib
import re
import unicodedata
from functools import lru_cache
from itertools import product

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM, VERTEBRAE
from ctloc_db.errors import UsageError

_SYNONYMS = {
    "vertex": ["top of head", "top of the head", "head top"],
    "lung_apex": ["lung apices", "apex of lung", "apex of the lung", "pulmonary apex"],
    "carina": ["tracheal bifurcation", "tracheal carina"],
    "iliac_crest": ["crista iliaca"],
    "femoral_head": ["femur head", "head of femur"],
    "ischium": ["ischial tuberosity", "ischial tuberosities"],
    "knee": ["knee joint"],
    "ankle": ["ankle joint"],
}


def normalise_name(text: str) -> str:
    """Case-folds `text` and removes spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


_LANDMARK_BY_SYNONYM = {
    normalise_name(spelling): name
    for name in LANDMARK_HEIGHTS_MM
    for spelling in (name, *_SYNONYMS.get(name, ()))
}
# Every accepted spelling, as `normalise_name` normalises it. Th12, D12 and "vertebra T012" are T12.
LANDMARK_SPELLINGS = {
    prefix + letters + padding + name[1:] + suffix: name
    for name in VERTEBRAE
    for letters in (("t", "th", "d") if name[0] == "t" else (name[0],))
    for prefix, padding, suffix in product(("", "vertebra", "vertebrae"), ("", "0"), ("", "vertebra"))
} | {spelling + plural: name for spelling, name in _LANDMARK_BY_SYNONYM.items() for plural in ("", "s")}


def get_spelling_key(text: str) -> str:
    """The key of `text` in a table of spellings. It is empty for a disc such as "T1-2", which is not T12."""
    return "" if re.search(r"\d\D+\d", text) else normalise_name(text)


def find_landmark(text: str) -> str | None:
    """The landmark that `text` spells, or None."""
    return LANDMARK_SPELLINGS.get(get_spelling_key(text))


def parse_landmark(text: str) -> str:
    """The landmark that `text` spells; the error for an unknown one gives the nearest names."""
    if name := find_landmark(text):
        return name
    # `text` is omitted if it resembles a path or an id, as from a shifted column, since errors are logged.
    quoted = f" {text!r}" if re.fullmatch(r"[^\d/\\^]{0,30}(\d\d?[^\d/\\^]{0,12}){0,2}", text) else ""
    raise UsageError(
        f"Unknown landmark{quoted}. The nearest names are {_suggest_names(normalise_name(text)[:40])}"
    )


def parse_level(text: str | float) -> str | float:
    """A landmark's exact name, or a position if `text` is a number."""
    try:
        position = float(str(text).replace(",", "."))
    except ValueError:
        return parse_landmark(str(text))
    if not 0 <= position <= 1:
        raise UsageError("A position must lie between 0 (the soles) and 1 (the top of the head)")
    return position


@lru_cache(maxsize=256)
def _suggest_names(key: str) -> str:
    if vertebra_match := re.fullmatch(r"([ctl])(\d\d?)", key):
        same_section = [name for name in VERTEBRAE if name[0] == vertebra_match[1]]
        names = sorted(same_section, key=lambda name: abs(int(name[1:]) - int(vertebra_match[2])))
    else:
        names = [
            _LANDMARK_BY_SYNONYM[match]
            for match in difflib.get_close_matches(key, _LANDMARK_BY_SYNONYM, n=8, cutoff=0)
        ]
    return ", ".join(list(dict.fromkeys(names))[:3])
