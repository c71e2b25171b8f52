"""Reads tables that annotate scans, and defines the landmark table: one row per level and scan."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ctloc_db.anatomy.annotation_files import spreadsheet
from ctloc_db.anatomy.annotation_files.marks import InvalidMark, Mark, read_text
from ctloc_db.anatomy.annotation_files.scan_paths import resolve_scan_paths
from ctloc_db.anatomy.labels import Annotation, make_annotation_error
from ctloc_db.anatomy.names import normalise_name, parse_level
from ctloc_db.errors import UsageError
from ctloc_db.urls import is_url

MAX_TITLE_LINES = 50
MAX_PATH_LENGTH = 4096

SCAN_HEADINGS = ["scan", "scan path", "path", "file", "file name", "folder"]
PATIENT_HEADINGS = {"patient": ["patient", "patient id"], "issuer": ["issuer", "IssuerOfPatientID"]}

_HEADINGS = {
    "scan": SCAN_HEADINGS,
    **PATIENT_HEADINGS,
    "landmark": ["landmark", "landmark name"],
    "position": ["position"],
    "z_mm": ["z_mm", "z"],
    "instance_uid": ["instance_uid", "SOPInstanceUID"],
    "instance_number": ["instance_number"],
}
_LEVEL_COLUMNS = {"landmark", "position"}
_SLICE_COLUMNS = {"z_mm", "instance_uid", "instance_number"}


@dataclass(frozen=True, eq=False)
class TableLayout[Entry]:
    """The columns and the row parser of one kind of table."""

    name: str
    headings: Mapping[str, Sequence[str]]  # each column's spellings
    required_columns: Sequence[set[str]]  # the header has a column from each of these
    example: str  # an example header, for the error about a missing header
    numeric_columns: Sequence[str]  # the columns that share a decimal mark
    parse_entry: Callable[[str, dict[str, str], str | None], Entry]  # (source label, cells, decimal mark)
    nullable_columns: Sequence[str] = ()  # where an empty cell is valid but `N/A` is not

    def match_columns(self, cells: list[str]) -> list[str | None]:
        column_by_heading = {
            normalise_name(heading): column
            for column, headings in self.headings.items()
            for heading in headings
        }
        return [column_by_heading.get(normalise_name(cell)) for cell in cells]


@dataclass
class ScanRows[Entry]:
    """The rows of one scan."""

    path: Path | None = field(repr=False)  # None for a URL
    marks: list[Entry | InvalidMark] = field(default_factory=list)
    patients: set[tuple[str, str | None]] = field(default_factory=set, repr=False)  # (id, issuer)


@dataclass
class Table[Entry]:
    has_scan_column: bool
    scans: dict[str, ScanRows[Entry]]  # by `get_scan_key`, in the order of their first rows
    unassigned_rows: ScanRows[Entry]  # the rows that name no scan


def read_rows[Entry](path: Path, layout: TableLayout[Entry]) -> Table[Entry]:
    """Reads a table without opening its scans. An invalid row becomes an `InvalidMark`, not an error."""
    lines = spreadsheet.split_lines(read_text(path, layout.name))
    delimiter, header_line, header = _find_header(lines, layout)
    columns = _find_column_indices(header, layout)
    rows = [
        (f"Line {line}", cells, _map_cells_to_columns(cells, columns, layout.nullable_columns))
        for line, cells in spreadsheet.parse_rows(lines, delimiter, header_line - 1)
        if any(cells) and cells != header
    ]
    numeric_cells = {row.get(column, "") for _, _, row in rows for column in layout.numeric_columns}
    decimal_mark = spreadsheet.detect_decimal_mark(numeric_cells, delimiter)
    names = {row["scan"] for _, _, row in rows if _is_valid_path(row.get("scan", ""))}
    try:
        paths = resolve_scan_paths({name for name in names if not is_url(name)}, path.parent)
        real_paths = {name: get_scan_key(paths.get(name, name)) for name in names}
    except UnicodeEncodeError:
        message = f"The {layout.name} has a path that the locale cannot encode. Set PYTHONUTF8=1"
        raise make_annotation_error(message) from None
    column_count = max(index for index, heading in enumerate(header) if heading) + 1
    table: Table[Entry] = Table("scan" in columns, {}, ScanRows(None))
    for source_label, cells, row in rows:
        name = row.get("scan", "")
        is_comment = cells[0].startswith("#") and not (
            spreadsheet.is_formula_error(cells[0]) and any(cells[1:])
        )
        if is_comment and not (name in real_paths and os.path.lexists(real_paths[name])):
            continue
        try:
            if any(cells[column_count:]):
                raise UsageError("More cells than the header has. Quote a value that contains the delimiter")
            if table.has_scan_column and name not in names:
                raise UsageError("No scan is named")
            mark: Entry | InvalidMark = layout.parse_entry(source_label, row, decimal_mark)
        except UsageError as error:
            mark = InvalidMark(source_label, str(error))
        scan = table.unassigned_rows
        if name in names:
            scan = table.scans.setdefault(real_paths[name], ScanRows(paths.get(name)))
        scan.marks.append(mark)
        if "patient" in row and not isinstance(mark, InvalidMark):
            scan.patients.add((row["patient"], row.get("issuer")))
    if not table.scans and not table.unassigned_rows.marks:
        raise make_annotation_error(f"The {layout.name} has no rows below its header")
    return table


def get_scan_key(scan: str | os.PathLike[str]) -> str:
    """A canonical key, equal for all spellings of one scan's path or URL."""
    return scan.rstrip("/") if isinstance(scan, str) and is_url(scan) else os.path.realpath(scan)


def _find_header[Entry](lines: list[str], layout: TableLayout[Entry]) -> tuple[str, int, list[str]]:
    for delimiter in spreadsheet.DELIMITERS:
        for line, cells in spreadsheet.parse_rows(lines[:MAX_TITLE_LINES], delimiter):
            columns = set(layout.match_columns(cells))
            if all(columns & alternatives for alternatives in layout.required_columns):
                return delimiter, line, cells
    raise make_annotation_error(f"The {layout.name} has no header such as {layout.example}")


def _find_column_indices[Entry](header: list[str], layout: TableLayout[Entry]) -> dict[str, int]:
    """Each column's index. An exact name takes precedence over a synonym, as `scan` does over `folder`."""
    columns, matched_columns = {}, layout.match_columns(header)
    for column in layout.headings:
        exact_indices = [
            index for index, heading in enumerate(header) if normalise_name(heading) == normalise_name(column)
        ]
        indices = exact_indices or [
            index for index, matched_column in enumerate(matched_columns) if matched_column == column
        ]
        if len(indices) > 1:
            raise make_annotation_error(f"The {layout.name} has more than one column for {column}")
        if indices:
            columns[column] = indices[0]
    return columns


def _map_cells_to_columns(
    cells: list[str], columns: dict[str, int], nullable_columns: Sequence[str]
) -> dict[str, str]:
    return {
        column: cells[index]
        for column, index in columns.items()
        if index < len(cells)
        and cells[index]
        and (column in nullable_columns or not spreadsheet.is_missing_value(cells[index]))
    }


def _is_valid_path(cell: str) -> bool:
    return 0 < len(cell) <= MAX_PATH_LENGTH and "\0" not in cell


def _parse_mark(source_label: str, row: dict[str, str], decimal_mark: str | None) -> Mark:
    level = _parse_row_level(row)
    if not row.keys() & _SLICE_COLUMNS:
        raise UsageError("No z_mm, instance UID or instance number is given")
    z_mm = spreadsheet.parse_number(row["z_mm"], "z_mm", decimal_mark) if "z_mm" in row else None
    number = _parse_instance_number(row["instance_number"]) if "instance_number" in row else None
    return Mark(source_label, level, z_mm, row.get("instance_uid"), number)


def _parse_row_level(row: dict[str, str]) -> str | float:
    levels = [parse_level(row[column]) for column in ("landmark", "position") if column in row]
    if not levels:
        raise UsageError("No landmark or position is given")
    positions = [Annotation.from_level(level, 0).position for level in levels]
    if max(positions) - min(positions) > 0.01:
        raise UsageError("The landmark and the position disagree. Give only one of them")
    return levels[0]


def _parse_instance_number(cell: str) -> int:
    # "1.000" is one or a thousand.
    number = spreadsheet.parse_number(cell, "instance_number", None)
    if not number.is_integer():
        raise UsageError("instance_number is not an integer")
    return int(number)


LANDMARK_TABLE = TableLayout(
    "landmark table",
    _HEADINGS,
    [_LEVEL_COLUMNS, _SLICE_COLUMNS],
    "scan,landmark,z_mm. It must be a CSV file with a column landmark or position, and a column z_mm, "
    "instance_uid or instance_number",
    ["z_mm"],
    _parse_mark,
)
