"""The phases of intravenous contrast, and their spellings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from ctloc_db.anatomy.names import normalise_name
from ctloc_db.errors import UsageError

# "enhanced" means with contrast, in a phase that the scan does not show.
Phase = Literal["non_contrast", "arterial", "portal_venous", "delayed", "enhanced", "unknown"]
PHASES: tuple[Phase, ...] = get_args(Phase)
CONTRAST_PHASES: tuple[Phase, ...] = ("arterial", "portal_venous", "delayed")
DEFAULT_PREFERRED_PHASE: Phase = "portal_venous"
# The regions whose HU show the phase. The names are keys in the database and in atlas files.
REGIONS = ("aorta", "heart", "liver", "spleen", "portal_vein", "renal_pelves")

_SYNONYMS = {
    "non_contrast": ["native", "unenhanced", "non-enhanced", "pre-contrast", "no contrast"],
    "arterial": ["early arterial", "late arterial", "corticomedullary"],
    "portal_venous": ["portal", "venous", "nephrographic"],
    "delayed": ["excretory", "equilibrium"],
    "enhanced": ["contrast", "contrast-enhanced"],
}
_PHASE_BY_SPELLING = {
    normalise_name(spelling) + suffix: phase
    for phase in PHASES
    for spelling in (phase, *_SYNONYMS.get(phase, ()))
    for suffix in ("", "phase")
}


@dataclass(frozen=True)
class PhaseExample:
    """A labelled volume."""

    patient: str
    phase: Phase
    hu: Mapping[str, int]  # of each of `REGIONS` that the volume shows


def parse_phase(text: object) -> Phase:
    """The phase that `text` spells. The error omits `text`, which may come from a shifted column."""
    if isinstance(text, str) and (phase := _PHASE_BY_SPELLING.get(normalise_name(text))):
        return phase
    raise UsageError(f"A phase must be one of {', '.join(PHASES)}.")


def parse_phases(texts: object) -> tuple[Phase, ...]:
    """Accepts None, one spelling, or several in a list or separated by commas."""
    if isinstance(texts, str):
        return tuple(map(parse_phase, texts.split(",")))
    if isinstance(texts, Iterable):
        return tuple(phase for text in texts for phase in parse_phases(str(text)))
    return () if texts is None else (parse_phase(texts),)


def expand_phases(phases: Iterable[Phase]) -> set[Phase]:
    """The phases that a filter for `phases` matches: "enhanced" includes every phase with contrast."""
    matching = set(phases)
    return matching.union(CONTRAST_PHASES) if "enhanced" in matching else matching


def get_undecided_phases(phases: Iterable[Phase]) -> set[Phase]:
    """The answers that a filter for `phases` rejects, although the scan may be in one of `phases`."""
    matching = expand_phases(phases)
    undecided: set[Phase] = {"unknown", "enhanced"} if matching & set(CONTRAST_PHASES) else {"unknown"}
    return undecided - matching
