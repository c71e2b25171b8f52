"""The anomalies of a volume and of its prediction, as codes and as notes."""

from ctloc_db.errors import Reason, WarningCode
from ctloc_db.imaging.build_volume import describe_gaps
from ctloc_db.imaging.volume import Volume
from ctloc_db.imaging.voxels.block import HEADER_NOTES
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import Floats

_EXCLUSIONS = {
    Reason.EMPTY: (WarningCode.PADDING, "empty or padding"),
    Reason.INCONSISTENT: (WarningCode.OUT_OF_ORDER, "out of order"),
}


def list_header_warnings(volume: Volume) -> list[str]:
    """The codes that only the source file shows, so that a new prediction cannot recompute them."""
    return [code for code, note in HEADER_NOTES.items() if note in volume.notes]


def list_warnings(
    header_warnings: list[str], z_mm: Floats, estimate: PositionEstimate, quarter_turns: int
) -> list[str]:
    codes = [*header_warnings, *describe_gaps(z_mm), *describe_prediction(estimate, quarter_turns)]
    codes += [WarningCode.UNREADABLE_SLICES] * (Reason.UNREADABLE in estimate.reasons.tolist())
    return [code.value for code in WarningCode if code in codes]


def describe_prediction(estimate: PositionEstimate, quarter_turns: int) -> dict[WarningCode, str]:
    notes = {WarningCode.ROTATION_CORRECTED: describe_rotation(quarter_turns)[0]} if quarter_turns else {}
    reasons = [] if estimate.refusal else estimate.reasons.tolist()
    for reason, (code, description) in _EXCLUSIONS.items():
        if slice_count := reasons.count(reason):
            notes[code] = f"Slices without a position ({slice_count}): {description}"
    if estimate.is_upside_down:
        notes[WarningCode.UPSIDE_DOWN] = "The header has this scan upside down: positions fall as z rises"
    for spacing_name, factor in (("slice", estimate.spacing.z), ("pixel", estimate.spacing.in_plane)):
        if factor != 1:
            notes[WarningCode.SPACING_CORRECTED] = (
                f"By the anatomy, the {spacing_name} spacing is {factor:.2g} times the header's"
            )
    if estimate.is_count_ambiguous:
        notes[WarningCode.RIVAL_COUNT] = "The spine could also be counted one vertebra higher or lower"
    return notes


def describe_rotation(quarter_turns: int) -> list[str]:
    note = f"The anatomy lies {90 * quarter_turns} degrees off the header; that was corrected"
    return [note] if quarter_turns else []
