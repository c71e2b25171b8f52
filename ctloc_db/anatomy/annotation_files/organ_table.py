"""The organ table: a row for each labelled organ of each scan."""

from dataclasses import dataclass

from ctloc_db.anatomy.annotation_files import spreadsheet
from ctloc_db.anatomy.annotation_files.table import PATIENT_HEADINGS, SCAN_HEADINGS, TableLayout
from ctloc_db.anatomy.organ_parts import OrganPart, parse_organ_part
from ctloc_db.anatomy.organs import KNOWN_ORGANS, OrganLabel
from ctloc_db.errors import UsageError

_END_COLUMNS = ("low_z_mm", "high_z_mm")
_MIN_LENGTH_MM, _MIN_LARGE_ORGAN_LENGTH_MM = 1.0, 20.0  # the second detects ends given in centimetres


@dataclass(frozen=True, slots=True)
class OrganMark:
    source_label: str  # the location in the file, such as "Line 7"
    part: OrganPart
    label: OrganLabel


def _parse_organ_mark(source_label: str, row: dict[str, str], decimal_mark: str | None) -> OrganMark:
    part = parse_organ_part(row.get("organ", ""))
    for column in _END_COLUMNS:
        if spreadsheet.is_missing_value(row.get(column, "")):
            raise UsageError(
                f"{column} is not a number but a missing-value marker. Leave the cell empty if the organ "
                "extends past that end of the scan, and delete the row if the end is unknown"
            )
    low, high = (
        spreadsheet.parse_number(row[column], column, decimal_mark) if column in row else None
        for column in _END_COLUMNS
    )
    is_large = part.organ in KNOWN_ORGANS and KNOWN_ORGANS[part.organ].min_length_mm > 0
    min_length_mm = _MIN_LARGE_ORGAN_LENGTH_MM if is_large else _MIN_LENGTH_MM
    if low is not None and high is not None and high - low < min_length_mm:
        raise UsageError(
            f"high_z_mm must be at least {min_length_mm:g} above low_z_mm. z is in mm, and grows headwards"
        )
    return OrganMark(source_label, part, OrganLabel(low, high))


def _list_heading_spellings(*words: str) -> list[str]:
    return [
        f"{name} {unit}" for word in words for name in (word, f"{word} z", f"z {word}") for unit in ("", "mm")
    ]


ORGAN_TABLE = TableLayout(
    "organ table",
    {
        "scan": SCAN_HEADINGS,
        **PATIENT_HEADINGS,
        "organ": ["organ", "organ name"],
        "low_z_mm": _list_heading_spellings("low", "lowest", "min"),
        "high_z_mm": _list_heading_spellings("high", "highest", "max"),
    },
    [{"organ"}, *({end} for end in _END_COLUMNS)],
    "scan,organ,low_z_mm,high_z_mm. It must be a CSV file with the last three of these columns",
    _END_COLUMNS,
    _parse_organ_mark,
    nullable_columns=_END_COLUMNS,
)
