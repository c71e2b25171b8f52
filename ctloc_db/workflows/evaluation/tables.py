"""Formats the rows of the analytics views for the terminal and the HTML report."""

from collections.abc import Iterable
from typing import Any

from ctloc_db.anatomy.phases import PHASES
from ctloc_db.store.analytics import Row

_FRACTION_TITLES = {
    "vertebra_over_14_mm": "over 14 mm",
    "whole_called_whole": "called whole",
    "partial_called_whole": "wrongly whole",
    "unsure": "unsure",
    "missed": "missed",
    "absent_found": "absent found",
    "over_50_mm": "over 50 mm",
    "refused": "refused",
    "coverage": "in interval",
    "wrong_votes": "wrong votes",
    "over_50_mm_a": "over 50 mm a",
    "over_50_mm_b": "over 50 mm b",
    "b_better": "b better",
    "b_worse": "b worse",
}
_TITLES = _FRACTION_TITLES | {phase: phase for phase in PHASES} | {"vertebra_mean_mm": "at vertebrae mm"}
_COLUMN_ORDER = {"vertebra_mean_mm": -2, "vertebra_over_14_mm": -1, "refused": 1, "slices": 2, "vertebrae": 3}
_HEADER_COLUMNS = ("manufacturer", "slice_thickness_mm")


class _FormattedFloat(float):
    """A float that prints as `text`, so that tables still align it as a number."""

    text: str

    def __new__(cls, value: float, text: str) -> _FormattedFloat:
        number = super().__new__(cls, value)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def format_rows(rows: Iterable[Row], without: Iterable[str] = ()) -> list[Row]:
    """Rounds the numbers, and drops the columns that are all None or listed in `without`."""
    rows = [
        row | {name: "not stated" for name in _HEADER_COLUMNS if row.get(name, "") is None} for row in rows
    ]
    without = set(without)
    columns = [
        name
        for name in (rows[0] if rows else ())
        if name not in without and any(row[name] is not None for row in rows)
    ]
    if "refused" in columns:  # reorder a summary, because an SQL view can only append columns
        key_columns = columns[: columns.index("slices")]
        columns = key_columns + sorted(
            columns[len(key_columns) :], key=lambda name: _COLUMN_ORDER.get(name, 0)
        )
    return [
        {_TITLES.get(name, name.replace("_", " ")): _format_cell(name, row[name]) for name in columns}
        for row in rows
    ]


def pivot_phase_confusion(rows: Iterable[Row]) -> list[Row]:
    """A row for each labelled phase, with a column for each predicted one."""
    pivoted: dict[tuple[bool, str], Row] = {}
    for row in rows:
        key_columns = {"apart": row["apart"], "labelled": row["true_phase"]}
        counts = pivoted.setdefault((row["apart"], row["true_phase"]), key_columns | dict.fromkeys(PHASES, 0))
        counts[row["predicted_phase"]] = row["volumes"]
    return list(pivoted.values())


def describe_run(run: Row) -> str:
    model = run["model"] + (f"@{run['model_version']}" if run["model_version"] else "")
    if run["method"] == "test":
        return f"test of {model}"
    networks = f", a network of {run['training_steps']} steps for each" if run["training_steps"] else ""
    return f"cross-validation from {model}, {run['folds']} folds by patient{networks}"


def format_settings(run: Row, names: Iterable[str] | None = None) -> str:
    settings = run["settings"]
    return " ".join(f"{name}={settings.get(name)}" for name in (sorted(settings) if names is None else names))


def _format_cell(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name == "neighbours":
        return ", ".join(
            f"{neighbour['name'] or 'scan ' + str(neighbour['scan'])} ({neighbour['height_mm']:.0f})"
            for neighbour in value
        )
    if name in _FRACTION_TITLES:
        return _FormattedFloat(value, f"{value:.2%}" if 0 < value < 0.01 else f"{value:.1%}")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("_mm") and name != "slice_thickness_mm" and isinstance(value, float):
        return _FormattedFloat(value, f"{value:.1f}")
    return value
