"""Parses rows and numbers in the formats that spreadsheets export."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator

from ctloc_db.errors import UsageError

DELIMITERS = ",;\t|"

_ASCII_PUNCTUATION = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
_UNSIGNED_PATTERNS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)(\{mark}\d*)?(e[-+]?\d{{1,2}})?")
    for mark, group in (".,", ",.")
}
_MAX_MAGNITUDE = 1e5  # so "852.125" is never read as 852,125
_MISSING_VALUE = re.compile(r"(?i)[-\u2013\u2014]|n/?a|<na>|nan|null|none|\\N")
_FORMULA_ERROR = re.compile(r"#(N/?[A-Z]|[A-Z\u00a1-\u042f/0]+[!?])|Err:\d{3}|#n/a")  # in any locale


def is_formula_error(cell: str) -> bool:
    """Whether `cell` is an error value such as `#N/A` or `#REF!`."""
    return bool(_FORMULA_ERROR.fullmatch(cell))


def is_missing_value(cell: str) -> bool:
    """Whether `cell` is what spreadsheets, R, pandas or databases write for an unknown value."""
    return bool(_MISSING_VALUE.fullmatch(cell)) or is_formula_error(cell)


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline=None).readlines()


def parse_rows(lines: list[str], delimiter: str, start: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's first line number and trimmed cells. An unbalanced quote affects only its line."""
    while start < len(lines):
        remaining_lines = (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, line_count = next(reader), reader.line_num
        except csv.Error:
            line = lines[start][: csv.field_size_limit()]
            cells, line_count = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), 1
        yield start + 1, [_trim_cell(cell) for cell in cells]
        start += line_count


def detect_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The decimal mark that `cells` imply (None if they conflict), or else the usual one for `delimiter`."""
    implied_marks = {
        next(iter(candidates)) for cell in cells if len(candidates := _parse_candidates(cell)) == 1
    }
    if implied_marks:
        return implied_marks.pop() if len(implied_marks) == 1 else None
    return {",": ".", ";": ","}.get(delimiter)


def parse_number(cell: str, column: str, decimal_mark: str | None) -> float:
    """`decimal_mark` disambiguates a `cell` such as "1,234"."""
    candidates = _parse_candidates(cell)
    if not candidates:
        raise UsageError(f"{column} is not a number of a plausible size")
    if len(set(candidates.values())) == 1:
        return next(iter(candidates.values()))
    if decimal_mark is None:
        raise UsageError(f"{column} {cell} is ambiguous. Write it without a thousands separator")
    return candidates[decimal_mark]


def _trim_cell(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b\x1a").strip()
    if cell.startswith('="') and cell.endswith('"'):  # `="..."` and `'` both mark a cell as literal text
        return cell[2:-1]
    return cell.removeprefix("'")


def _parse_candidates(cell: str) -> dict[str, float]:
    """The value of `cell` under each decimal mark for which it is a valid number."""
    text = (
        unicodedata.normalize("NFKC", cell).translate(_ASCII_PUNCTUATION).lower().removesuffix("mm").strip()
    )
    is_negative, digits = text.startswith("-"), re.sub(r"^[-+]", "", text).strip()
    candidates = {}
    for decimal_mark, pattern in _UNSIGNED_PATTERNS.items():
        if pattern.fullmatch(digits) and re.match(r"[.,]?\d", digits):
            value = float(re.sub(rf"[^\de+\-{decimal_mark}]", "", digits).replace(decimal_mark, "."))
            if value < _MAX_MAGNITUDE:
                candidates[decimal_mark] = -value if is_negative else value
    return candidates
