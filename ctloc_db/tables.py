"""Converts results to flat tables, for notebooks."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from ctloc_db.results import Location

_TEXT_SEPARATORS = {"notes": "; ", "files": "; "}  # their items can contain spaces


def to_records(results: Any, *, slices: bool = False) -> list[dict[str, Any]]:
    """Returns a flat dictionary for each result, or with `slices` for each slice of a location or alignment.

    `results` is one result of any method, or an iterable of them. All dictionaries have the same keys.
    """
    records = []
    for result in results if isinstance(results, Iterable) else [results]:
        values = dict(result.as_dict() if hasattr(result, "as_dict") else vars(result))
        values.pop("tags", None)  # each tag is also a key of its own
        slice_values = values.pop("slices") if isinstance(values.get("slices"), list) else []
        if isinstance(result, Location):
            values["lowest_mm"], values["highest_mm"] = result.range_mm or (None, None)
        record = dict(_flatten_values(values))
        # A slice has its own `reason`.
        records += [record | dict(_flatten_values(each)) for each in (slices and slice_values) or [{}]]
    keys = dict.fromkeys(key for record in records for key in record)
    return [keys | record for record in records]


def to_dataframe(results: Any, *, slices: bool = False) -> Any:
    """Like `to_records`, but returns a pandas DataFrame. Only this function needs pandas."""
    import pandas

    return pandas.DataFrame(to_records(results, slices=slices))


def _flatten_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys are joined, as in `liver_coverage`. Lists become text, and nested lists are omitted."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_values(value, "" if name == "organs" else f"{prefix}{name}_")
        elif name.endswith("_interval_mm") and prefix:
            for bound, bound_mm in zip(("min", "max"), value or (None, None), strict=True):
                yield f"{prefix}{name.removesuffix('mm')}{bound}_mm", bound_mm
        elif not isinstance(value, list | tuple):
            yield prefix + name, value.value if isinstance(value, Enum) else value
        elif name not in ("runs_mm", "matrix", "neighbours", "outcomes"):
            yield prefix + name, _TEXT_SEPARATORS.get(name, " ").join(map(str, value))
