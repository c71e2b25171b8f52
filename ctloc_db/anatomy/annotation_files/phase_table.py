"""The phase table: a row for each scan."""

from dataclasses import dataclass

from ctloc_db.anatomy.annotation_files.table import PATIENT_HEADINGS, SCAN_HEADINGS, TableLayout
from ctloc_db.anatomy.phases import Phase, parse_phase


@dataclass(frozen=True, slots=True)
class PhaseMark:
    source_label: str  # the location in the file, such as "Line 7"
    phase: Phase


PHASE_TABLE = TableLayout(
    "phase table",
    {"scan": SCAN_HEADINGS, **PATIENT_HEADINGS, "phase": ["phase", "contrast phase"]},
    [{"phase"}],
    "scan,phase. It must be a CSV file with a column phase",
    (),
    lambda source_label, row, _: PhaseMark(source_label, parse_phase(row.get("phase"))),
)
