"""`ctloc review`."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

import typer

import ctloc_db
from ctloc_db.cli.options import expand_options
from ctloc_db.cli.output import AsCsv, AsJson, print_csv, print_rows, print_stderr, select_format
from ctloc_db.cli.session import open_client
from ctloc_db.options import ReviewOptions

_TABLE_ROW_COUNT = 50
_OMITTED_FIELDS = ("tags", "tags_error", "picture_error")


@expand_options
def review(options: ReviewOptions, as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """List the archive's volumes, the most doubtful first, and say why.

    It takes the filters of `find`. Example: ctloc review --at l3 --limit 20 --qc sheets/
    """
    output_format = select_format(as_json, as_csv)
    limit = options.limit or (_TABLE_ROW_COUNT if output_format == "table" else None)
    failed_volume_ids: list[int] = []
    with open_client() as client:
        results = _report_errors(client.iter_review(**vars(options) | {"limit": limit}), failed_volume_ids)
        if output_format == "csv":
            columns = [field.name for field in fields(ctloc_db.Doubtful) if field.name not in _OMITTED_FIELDS]
            print_csv((result.as_dict() for result in results), [*columns, *dict.fromkeys(options.tags)])
        elif output_format == "json":
            print_rows((result.as_dict() for result in results), output_format)
        elif rows := list(map(_build_row, results)):
            print_rows(rows, output_format, [name for name in rows[0] if any(row[name] for row in rows)])
            if len(rows) == limit and not options.limit:
                print_stderr(f"These are the first {limit}. --limit lists more.")
        else:
            print_stderr("No matching volume awaits review.")
    if failed_volume_ids:
        raise typer.Exit(1)


def _report_errors(
    results: Iterable[ctloc_db.Doubtful], failed_volume_ids: list[int]
) -> Iterator[ctloc_db.Doubtful]:
    for result in results:
        for subject, error in {"picture": result.picture_error, "tags": result.tags_error}.items():
            if error:
                print_stderr(f"No {subject} of volume {result.volume}: {error}")
                failed_volume_ids.append(result.volume)
        yield result


def _build_row(result: ctloc_db.Doubtful) -> dict[str, Any]:
    reasons = [
        f"{reason} of {result.disagreement_mm:.0f} mm" if reason == "disagreement" else reason
        for reason in result.reasons
    ]
    return {
        "volume": result.volume,
        "doubt": result.doubt,
        "reasons": ", ".join(reasons),
        "date": result.study_date,
        "description": result.series_description,
        **result.tags,
        "whole volume": result.summary,
        "location": result.location,
        "picture": result.picture,
    }
