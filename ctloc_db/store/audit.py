"""Reads the view `audit` and the function `audit_against`, which implement the audit rules."""

from collections.abc import Sequence
from typing import Any

from psycopg.rows import dict_row

from ctloc_db.store.database import Connection

_SELECT_VERDICTS = "SELECT * FROM audit WHERE volume_id = ANY(%(ids)s)"
_SELECT_LENGTHS = """SELECT *, %(expected)s::text AS expected FROM audit_against(%(expected)s)
                     WHERE volume_id = ANY(%(ids)s)"""


def read_audits(
    connection: Connection, volume_ids: Sequence[int], expected_range: str | None
) -> dict[int, dict[str, Any]]:
    """The lengths refer to `expected_range`, or else to each volume's tag."""
    cursor, rows = connection.cursor(row_factory=dict_row), dict[int, dict[str, Any]]()
    for query in (_SELECT_VERDICTS, _SELECT_LENGTHS) if expected_range else (_SELECT_VERDICTS,):
        for row in cursor.execute(
            query, {"ids": list(volume_ids), "expected": expected_range}, prepare=False
        ):
            rows.setdefault(row.pop("volume_id"), {}).update(row)
    return rows
