"""Coerces callers' arguments to the types that the workflows take."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from numbers import Integral
from typing import Any

from ctloc_db.errors import UsageError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Texts = str | Sequence[str]

_MIN_DATE, _MAX_DATE = date(1800, 1, 1), date(2999, 12, 31)


@dataclass(frozen=True)
class Period:
    """An inclusive range of study dates."""

    since: date | None = None
    until: date | None = None

    def __post_init__(self) -> None:
        if not _MIN_DATE <= (self.since or _MIN_DATE) <= (self.until or _MAX_DATE) <= _MAX_DATE:
            raise UsageError("`since` and `until` must be from 1800 to 2999, with `since` <= `until`.")

    @property
    def days(self) -> range:
        return range((self.since or _MIN_DATE).toordinal(), (self.until or _MAX_DATE).toordinal() + 1)


ALL_DATES = Period()


def coerce_list(value: Any) -> list[Any]:
    """Wraps a single string or path in a list."""
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def coerce_path(value: object, description: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{description} must be a path, not {type(value).__name__}.")
    return os.fsdecode(value)


def coerce_paths(paths: object, description: str) -> tuple[str, ...]:
    """Accepts one path or nested iterables of paths."""
    if isinstance(paths, Iterable) and not isinstance(paths, str | bytes):
        return tuple(path for item in paths for path in coerce_paths(item, description))
    return (coerce_path(paths, description),)


def coerce_date(value: date | str | None) -> date | None:
    try:
        text = f"{value:%Y-%m-%d}" if isinstance(value, date) else value
        return None if text is None else date.fromisoformat(text)
    except TypeError, ValueError:
        raise UsageError("A date must have the format YYYY-MM-DD, such as 2024-12-31.") from None


def coerce_id(value: object) -> str | None:
    """Accepts a patient id or issuer as an integer too, since tables often store them as numbers."""
    if isinstance(value, bool) or not isinstance(value, str | Integral | None):
        raise UsageError(f"A patient id or issuer must be a string, not {type(value).__name__}.")
    return None if value is None else str(value)
