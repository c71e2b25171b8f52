"""The current views, functions and triggers: the files in `sql/`, with constants from `anatomy`.

Function bodies qualify names with the schema, since a caller has its own search path.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from math import inf
from pathlib import Path

from psycopg.sql import quote

from ctloc_db.anatomy.body_parts import BODY_PARTS
from ctloc_db.anatomy.phases import CONTRAST_PHASES, DEFAULT_PREFERRED_PHASE
from ctloc_db.anatomy.ranges import NAMED_RANGES, RANGE_SPELLINGS, SPAN_ORGANS
from ctloc_db.anatomy.regions import REGIONS_MM
from ctloc_db.errors import CtlocError
from ctloc_db.store import settings
from ctloc_db.store.database import Connection

DIGEST_SETTING, RELEASE_SETTING = "definitions_digest", "definitions_release"
_SQL_DIRECTORY = Path(__file__).with_name("sql")
# In dependency order.
_FILE_ORDER = ("roles", "spans", "archive", "ranges", "search", "audit", "review", "evaluation", "jobs")


def has_current_definitions(connection: Connection, revision: str) -> bool:
    """Raises if a newer release stored different definitions, which this one must not revert."""
    if settings.get_setting(connection, DIGEST_SETTING) == _compute_digest(revision):
        return True
    stored_release = settings.get_setting(connection, RELEASE_SETTING) or "0"
    if [*map(int, stored_release.split("."))] > [*map(int, get_release().split("."))]:
        raise CtlocError(
            f"A newer ctloc has upgraded this database (views of release {stored_release}; this is "
            f"{get_release()}). Upgrade ctloc on this machine."
        )
    return False


def apply_definitions(connection: Connection, revision: str) -> None:
    """Replaces each object in place, which preserves its privileges and the views that depend on it."""
    if not has_current_definitions(connection, revision):
        connection.execute(_render_script())
        settings.set_setting(connection, DIGEST_SETTING, _compute_digest(revision))
        settings.set_setting(connection, RELEASE_SETTING, get_release())


def get_release() -> str:
    """The package's version without a suffix such as "rc1"."""
    from importlib.metadata import version

    return re.split(r"\.?[^\d.]", version("ctloc-db"))[0]


def _compute_digest(revision: str) -> str:
    """Includes `revision`, because a migration may drop a view or invalidate derived rows."""
    return hashlib.sha256((revision + _render_script()).encode()).hexdigest()


def _render_script() -> str:
    """Concatenates the files and substitutes each `{{name}}`."""
    region_names = [*reversed(REGIONS_MM)]
    range_fields = {
        key: {field: value for field, value in vars(named_range).items() if value not in (inf, -inf)}
        for key, named_range in NAMED_RANGES.items()
    }
    constants = {
        "level_rows": _format_rows(
            (name, kind, level.low_mm, level.high_mm, level.core_low_mm, level.core_high_mm)
            for key, level in NAMED_RANGES.items()
            for kind, name in [key.split(":")]
            if level.has_heights and (kind == "region" or name not in REGIONS_MM)  # names are unique
        ),
        "named_ranges": quote(json.dumps(range_fields)),
        "range_spellings": quote(json.dumps(RANGE_SPELLINGS)),
        "body_part_rows": _format_rows(BODY_PARTS),
        "contrast_phases": quote(list(CONTRAST_PHASES)),
        "default_preferred_phase": quote(DEFAULT_PREFERRED_PHASE),
        "span_organs": quote(list(SPAN_ORGANS)),
        "region_names": quote(region_names),
        "region_borders_mm": quote([float(REGIONS_MM[name][0]) for name in region_names[1:]]),
    }
    script = "\n".join((_SQL_DIRECTORY / f"{name}.sql").read_text("utf-8") for name in _FILE_ORDER)
    return re.sub(r"\{\{(\w+)\}\}", lambda match: constants[match[1]], script)


def _format_rows(rows: Iterable[tuple[object, ...]]) -> str:
    return ", ".join(f"({', '.join(map(quote, row))})" for row in rows)
