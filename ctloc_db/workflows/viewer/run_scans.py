"""Opens the scans of an evaluation run that are not stored volumes."""

import re
from typing import Any

from ctloc_db.catalog.context import Context
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.read import read_scans_or_skip
from ctloc_db.imaging.volume import Volume
from ctloc_db.store import runs

_ID_PATTERN = re.compile(r"run([0-9]{1,9})-([0-9]{1,9})")


def parse_run_scan_id(scan_id: str) -> tuple[int, int] | None:
    """The run id and the scan number in an id such as "run3-12"."""
    return (int(match[1]), int(match[2])) if (match := _ID_PATTERN.fullmatch(scan_id)) else None


def attach_scan_ids(context: Context, run_id: int, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds `scan_id` and `location` to the worst slices in `rows`, and to their neighbours."""
    unstored_scans = _read_unstored_scans(context, run_id)

    def attach_scan_id(row: dict[str, Any]) -> dict[str, Any]:
        if row["scan"] in unstored_scans:
            return row | {"scan_id": f"run{run_id}-{row['scan']}", "location": unstored_scans[row["scan"]][0]}
        return row | {"scan_id": row["volume"] and str(row["volume"]), "location": None}

    return [
        attach_scan_id(row) | {"neighbours": list(map(attach_scan_id, row["neighbours"]))} for row in rows
    ]


def has_run_scan(context: Context, run_id: int, scan_number: int) -> bool:
    return scan_number in _read_unstored_scans(context, run_id)


def open_run_scan(context: Context, run_id: int, scan_number: int) -> Volume:
    if not (record := _read_unstored_scans(context, run_id).get(scan_number)):
        raise RefusalError(Reason.NOT_FOUND, f"Run {run_id} has no scan {scan_number}")
    location, fingerprint = record
    for scan in read_scans_or_skip(location):
        if isinstance(scan, Volume) and scan.fingerprint() == fingerprint:
            return scan
    raise RefusalError(Reason.CHANGED, "The scan's files have moved or changed since it was evaluated")


def _read_unstored_scans(context: Context, run_id: int) -> dict[int, tuple[str, str]]:
    with context.database.snapshot() as connection:
        return runs.get_unstored_scans(connection, run_id)
