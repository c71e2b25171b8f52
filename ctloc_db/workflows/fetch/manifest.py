"""The CSV table of the volumes that `fetch` has written to a directory."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from ctloc_db.anatomy.annotation_files.spreadsheet import DELIMITERS
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.escaping import escape_cell
from ctloc_db.imaging.output_directory import lock_directory, replace_file
from ctloc_db.results import Fetched
from ctloc_db.workflows.fetch.columns import FIND_COLUMNS, Columns

MANIFEST_NAMES = ("manifest.csv", "ctloc-manifest.csv")
_LEVEL_FIELDS = (
    *("volume", "series_uid", "study_date", "instance_number", "first_slice", "first_z_mm"),
    *("height_mm", "low_mm", "high_mm", "from_end_mm"),
)
_REQUIRED_COLUMNS = ["file", "volume", "series_uid", "notes"]
# Those that a manifest has come first, in this order. Tags and the user's columns follow.
_KNOWN_COLUMNS = dict.fromkeys(
    (
        *("file", "level", *(name.removeprefix("first_") for name in _LEVEL_FIELDS), "location", "notes"),
        *("name", "complete", "other_files", "picture", *FIND_COLUMNS, "scan_key"),
    )
)

Row = list[str]


class Manifest:
    """Maintains one row per fetched file or directory. The number of rewrites is independent of the rows.

    The first rewrite drops the rows of deleted files. `fetch` overwrites no file, so the remaining rows
    stay valid and their updates are deferred to the last, on exit. A new file's row is appended at once.

    `defers_rewrite` is for many runs of one volume each. The first rewrite then runs only if the manifest
    may already list that volume, or if its size passes a power of two, which amortises the cost.
    """

    def __init__(self, directory: Path, level: str | None, defers_rewrite: bool = False) -> None:
        self.directory, self._level = directory, level
        self._path = directory / MANIFEST_NAMES[0]
        if not level and _is_other_table(self._path):  # such as the output of `find --csv`
            self._path = directory / MANIFEST_NAMES[1]
        self._new_rows: dict[str, dict[str, str]] = {}
        self._has_updates = False
        self._listed_files: set[str] = set()
        self._level_keys: set[tuple[str | None, ...]] = set()  # of the rows at the last rewrite
        self._scan_keys: dict[str, str] = {}  # by casefolded file, since a file system may ignore case
        self._unparsed_text: str | None = None  # casefolded; None unless the first rewrite is deferred
        if self._path.exists():
            with lock_directory(directory):
                self._unparsed_text = _read_appendable_text(self._path) if defers_rewrite else None
                if self._unparsed_text is None:
                    self._rewrite()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_updates and self._path.exists():
            with lock_directory(self.directory):
                self._rewrite()

    def get_scan_key(self, path: Path) -> str | None:
        """Identifies the scan that `path` was named after, if the manifest lists it."""
        self._rewrite_if_listed(name := self._format_path(path))
        return self._scan_keys.get(name.casefold())

    def add_row(self, fetched: Fetched, columns: Columns | None = None) -> None:
        """`columns` are `find`'s and any others."""
        first_file, *other_files = map(Path, fetched.files)
        values = (columns or {}) | {
            "volume": fetched.volume,
            "series_uid": fetched.series_uid,
            "file": self._format_path(
                first_file.parent if fetched.format == "dicom" and not self._level else first_file
            ),
            "other_files": "; ".join(
                self._format_path(file) for file in other_files if file.suffix != ".dcm"
            ),
            "picture": fetched.picture and self._format_path(Path(fetched.picture)),
            "complete": fetched.complete,
            "notes": "; ".join(fetched.notes),
        }
        if self._level:
            values |= {name.removeprefix("first_"): getattr(fetched, name) for name in _LEVEL_FIELDS}
            values["level"] = self._level
        row = {_format_cell(name): _format_cell(value) for name, value in values.items()}
        self._rewrite_if_listed(row["file"])
        if self._level:  # another file's row may give this level of the volume
            self._rewrite_if_listed(row["series_uid"] or f"volume-{fetched.volume}")
        self._new_rows[row["file"]] = row
        self._scan_keys[row["file"].casefold()] = row.get("scan_key", "")
        self._has_updates |= bool(self._level) and _get_level_key(row) in self._level_keys
        if row["file"] in self._listed_files:
            self._has_updates = True
        else:
            self._listed_files.add(row["file"])
            with lock_directory(self.directory):
                self._append_row(row)

    def _rewrite_if_listed(self, cell: str) -> None:
        """Runs a deferred first rewrite if `cell` occurs anywhere in the manifest."""
        if self._unparsed_text and cell.casefold().replace('"', '""') in self._unparsed_text:
            with lock_directory(self.directory):
                self._rewrite()

    def _find_superseded_files(self, header: Row, rows: Mapping[str, Row]) -> set[str]:
        """The rows that give another slice for a level that this run has fetched, as after a correction."""
        new_slices = {_get_level_key(row): row["slice"] for row in self._new_rows.values() if self._level}
        cells_by_file = {name: dict(zip(header, row, strict=False)) for name, row in rows.items()}
        self._level_keys = set(map(_get_level_key, cells_by_file.values()))
        return {
            name
            for name, cells in cells_by_file.items()
            if cells["volume"]
            and new_slices.get(_get_level_key(cells), cells.get("slice")) != cells.get("slice")
        }

    def _format_path(self, path: Path) -> str:
        return _format_cell(path.relative_to(self.directory).as_posix())

    def _append_row(self, row: dict[str, str]) -> None:
        with self._path.open("a+", encoding="utf-8", errors="replace", newline="") as file:
            is_new = not (old_size := file.tell())
            file.seek(0)
            header = _sort_columns(row) if is_new else next(csv.reader(file))  # another run may extend it
            if row.keys() <= set(header):
                cells = [row.get(name, "") for name in header]
                file.write(text := _format_rows([header, cells] if is_new else [cells]))
                new_size = old_size + len(text.encode())
                if self._unparsed_text and new_size.bit_length() > old_size.bit_length():
                    self._has_updates = True
                return
        self._rewrite()

    def _rewrite(self) -> None:
        """Rereads the manifest, since another run may have added rows."""
        old_data = self._path.read_bytes()
        header, rows = _parse_manifest(old_data)
        self._unparsed_text = None
        new_columns = dict.fromkeys(name for row in self._new_rows.values() for name in row)
        header += [name for name in new_columns if name not in header]
        for name, row in self._new_rows.items():
            old_cells = _pad_cells(rows.get(name, []), header)
            rows[name] = [row.get(column, cell) for column, cell in zip(header, old_cells, strict=True)]
        self._listed_files = _find_existing_files(self.directory, rows)
        self._listed_files -= self._find_superseded_files(header, rows)
        table = [
            header,
            *(_pad_cells(row, header) for name, row in rows.items() if name in self._listed_files),
        ]
        if "scan_key" in header:
            file_index, key_index = header.index("file"), header.index("scan_key")
            self._scan_keys = {row[file_index].casefold(): row[key_index] for row in table[1:]}
        order = [header.index(name) for name in _KNOWN_COLUMNS if name in header]
        order += sorted(set(range(len(header))) - set(order))  # by index, since a user's names may repeat
        data = _format_rows([row[index] for index in order] for row in table).encode()
        if data != old_data:
            replace_file(self._path, data)


def _get_level_key(row: Mapping[str, str]) -> tuple[str | None, ...]:
    return row.get("volume"), row.get("series_uid"), row.get("level")


def _sort_columns(row: Mapping[str, str]) -> Row:
    return list(dict.fromkeys([*(name for name in _KNOWN_COLUMNS if name in row), *row]))


def _pad_cells(cells: Row, header: Row) -> Row:
    return (cells + [""] * len(header))[: len(header)]


def _is_other_table(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file:
        first_line = file.readline().replace(b"\0", b"")  # also of UTF-16
    return not all(name.encode() in first_line for name in _REQUIRED_COLUMNS)


def _read_appendable_text(path: Path) -> str | None:
    """The casefolded text, or None if another CSV dialect or a truncated last row requires a rewrite."""
    with suppress(UnicodeDecodeError):
        text = path.read_bytes().decode()
        if text.startswith("file,") and text.endswith("\n") and not _is_other_table(path):
            return text.casefold()
    return None


def _parse_manifest(data: bytes) -> tuple[Row, dict[str, Row]]:
    """Returns the header and each file's last row. Accepts the CSV dialects of spreadsheets."""
    try:
        text = data.decode("utf-8-sig") or ",".join(_REQUIRED_COLUMNS)
        delimiter = max(DELIMITERS, key=text.partition("\n")[0].count)
        header, *records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        file_index, *_ = map(header.index, _REQUIRED_COLUMNS)
    except ValueError, csv.Error:
        message = (
            "The existing manifest is not UTF-8 CSV with a manifest's columns. Save it as such or move it"
        )
        raise RefusalError(Reason.EXISTS, message) from None
    length_indices = [index for index, name in enumerate(header) if name in _KNOWN_COLUMNS and "_mm" in name]
    rows = {}
    for line_number, cells in enumerate(records, 2):
        if any(cells[len(header) :]):
            message = (
                f"Line {line_number} of the manifest has more cells than the header. Correct it or delete it"
            )
            raise RefusalError(Reason.EXISTS, message)
        row = _pad_cells(cells, header)
        for index in length_indices:
            row[index] = row[index].replace(",", ".")
        row[file_index] = _format_cell(row[file_index])
        rows[row[file_index]] = row
    return header, rows


def _find_existing_files(directory: Path, rows: Mapping[str, Row]) -> set[str]:
    """Returns the keys of `rows` that name data. Keys are escaped, so they cannot be used as paths."""
    subdirectories = {Path(name).parent for name in rows}
    paths = (path for subdirectory in subdirectories for path in (directory / subdirectory).glob("*"))
    return {
        name
        for path in paths
        if (name := _format_cell(os.path.relpath(path, directory))) in rows
        # `fetch` replaces an empty file.
        and (path.stat().st_size if path.is_file() else any(path.glob("*")))
    }


def _format_cell(value: object) -> str:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    return escape_cell(value) if isinstance(value, str) else "" if value is None else str(value)


def _format_rows(rows: Iterable[Row]) -> str:
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(rows)
    return buffer.getvalue()
