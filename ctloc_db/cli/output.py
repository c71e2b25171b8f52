"""Prints results to standard output as a table, JSON lines or CSV, and messages to standard error."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import typer

from ctloc_db.errors import UsageError
from ctloc_db.escaping import escape_cell
from ctloc_db.escaping import escape_unprintable as escape_unprintable

Format = Literal["table", "json", "csv"]
AsJson = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each result.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def select_format(as_json: bool, as_csv: bool = False) -> Format:
    if as_json and as_csv:
        raise UsageError("Choose --json or --csv, not both.")
    return "json" if as_json else "csv" if as_csv else "table"


def print_rows(
    rows: Iterable[Mapping[str, Any]], output_format: Format, table_columns: Sequence[str] | None = None
) -> None:
    """JSON and CSV stream every column; a table shows `table_columns`, or all."""
    if output_format == "json":
        for row in rows:
            print(json.dumps(row, default=str), flush=True)
    elif output_format == "csv":
        print_csv(rows)
    else:
        print_table([{name: row[name] for name in table_columns or row} for row in rows])


def print_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if columns:
        writer.writerow(columns)
    for row in rows:
        if not columns:
            writer.writerow(columns := list(row))
        writer.writerow(_format_csv_cell(row.get(name)) for name in columns)


def print_table(rows: Sequence[Mapping[str, Any]], indent: str = "") -> None:
    if not rows:
        return
    columns = []
    for name in rows[0]:
        cells = [name, *("" if row[name] is None else escape_unprintable(str(row[name])) for row in rows)]
        justify = str.rjust if any(isinstance(row[name], int | float) for row in rows) else str.ljust
        width = max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    for line in zip(*columns, strict=True):
        print(indent + "  ".join(line).rstrip())


def sample_rows[Row](rows: Sequence[Row], count: int) -> list[Row]:
    """Returns at most `count` evenly spaced rows, including the first and the last."""
    return [
        rows[index]
        for index in sorted({round(step * (len(rows) - 1) / (count - 1)) for step in range(count)})
    ]


def describe_warnings(result: Any) -> str | None:
    """A table cell for the `corrected` flag and the `warnings` of `result`."""
    return ", ".join(["corrected"] * result.corrected + result.warnings) or None


def print_stderr(message: str) -> None:
    print(*map(escape_unprintable, message.split("\n")), sep="\n", file=sys.stderr)


def _format_csv_cell(value: object) -> object:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    return escape_cell(value) if isinstance(value, str) else value
