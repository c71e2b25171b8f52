"""`ctloc find`."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import typer

import ctloc_db
from ctloc_db.cli.options import expand_options
from ctloc_db.cli.output import (
    AsCsv,
    AsJson,
    describe_warnings,
    print_csv,
    print_rows,
    print_stderr,
    select_format,
)
from ctloc_db.cli.session import open_client, report_namesakes
from ctloc_db.options import FindOptions

if TYPE_CHECKING:
    from ctloc_db.workflows.search.find import VolumeFinder

_TAG_FIELDS = ("tags", "tags_error")


@expand_options
def find(options: FindOptions, as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """Search the archive by anatomy.

    Example: ctloc find --covers t12:l3
    """
    output_format = select_format(as_json, as_csv)
    patient, issuer, tags = options.patient, options.issuer, list(dict.fromkeys(options.tags))
    volume_ids: list[int] = []
    failed_volume_ids: list[int] = []
    with open_client() as client:
        finder = client._create_finder(options)
        matches = report_tag_errors(finder.iter_matches(), volume_ids, failed_volume_ids)
        if output_format == "csv":
            columns = [field.name for field in fields(ctloc_db.Match) if field.name not in _TAG_FIELDS]
            print_csv((match.as_dict() for match in matches), columns + tags)
        elif output_format == "json":
            print_rows((match.as_dict() for match in matches), output_format)
        elif rows := list(map(_build_match_row, matches)):
            visible_columns = [
                name for name in rows[0] if name in tags or any(row[name] is not None for row in rows)
            ]
            print_rows(rows, output_format, visible_columns)
        else:
            hint = (
                " If the scans name an issuer of the id, give --issuer too." if patient and not issuer else ""
            )
            print_stderr(f"No indexed volume matches.{hint}")
        if patient:
            report_namesakes(client.find_namesakes(patient=patient, issuer=issuer))
        report_unjudged(finder, options, volume_ids)
    if failed_volume_ids:
        raise typer.Exit(1)


def report_unjudged(finder: VolumeFinder, options: FindOptions, volume_ids: list[int]) -> None:
    """`volume_ids` are those of the matches."""
    is_truncated = len(volume_ids) == options.limit and options.like is None
    unjudged_counts = finder.count_unjudged(volume_ids[-1] if is_truncated else None)
    if is_truncated and any(unjudged_counts.values()):
        print_stderr(f"The search stopped at volume {volume_ids[-1]}, and so do these counts.")
    if count := unjudged_counts["unsure"]:
        print_stderr(f"Left out, as the scan may cut the organ: {count}. --coverage unsure lists them.")
    if count := unjudged_counts["unexamined"]:
        listing_hint = "" if options.like else ", and --coverage unexamined lists them"
        print_stderr(
            f"Not yet examined for this: {count}. `ctloc model apply` or a worker does that{listing_hint}."
        )
    if count := unjudged_counts["untagged"]:
        print_stderr(f"Left out, as the date or thickness is not known: {count}.")
    if count := unjudged_counts["unknown"]:
        print_stderr(f"Left out, as the contrast phase is unknown: {count}.")
    if count := unjudged_counts["unranked"]:
        print_stderr(f"Ranked without their kernel and image type: {count}.")


def report_tag_errors[R: ctloc_db.Match | ctloc_db.Audited](
    matches: Iterable[R], volume_ids: list[int], failed_volume_ids: list[int]
) -> Iterator[R]:
    """Appends each match's id to `volume_ids`, and to `failed_volume_ids` if its tags cannot be read."""
    for match in matches:
        volume_ids.append(match.volume)
        if match.tags_error:
            print_stderr(f"The tags of volume {match.volume} could not be read: {match.tags_error}")
            failed_volume_ids.append(match.volume)
        yield match


def _build_match_row(match: ctloc_db.Match) -> dict[str, Any]:
    is_single_slice = match.slice_count == 1
    instance_numbers = dict.fromkeys((match.first_instance_number, match.last_instance_number))
    row: dict[str, Any] = {
        "volume": match.volume,
        "date": match.study_date,
        "description": match.series_description,
        "phase": None if match.phase == "unknown" else match.phase,
        "images": None if None in instance_numbers else " to ".join(map(str, instance_numbers)),
        "slices": match.first_slice if is_single_slice else f"{match.first_slice} to {match.last_slice}",
        "z (mm)": f"{match.first_z_mm:.1f}" + ("" if is_single_slice else f" to {match.last_z_mm:.1f}"),
    }
    has_interval = match.low_mm is not None and match.high_mm is not None
    row["90% interval"] = (
        f"±{((match.high_mm or 0) - (match.low_mm or 0)) / 2:.0f} mm" if has_interval else None
    )
    row |= {"distance": match.distance, "warnings": describe_warnings(match), **match.tags}
    return row | {"whole volume": match.summary, "location": match.location}
