"""`ctloc audit`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any

import typer

import ctloc_db
from ctloc_db.cli.find import report_tag_errors, report_unjudged
from ctloc_db.cli.options import expand_options, make_option
from ctloc_db.cli.output import (
    AsCsv,
    AsJson,
    Format,
    print_csv,
    print_rows,
    print_stderr,
    print_table,
    select_format,
)
from ctloc_db.cli.session import open_client
from ctloc_db.options import AuditOptions


@expand_options
def audit(
    options: AuditOptions,
    by: Annotated[
        list[str] | None,
        make_option("KEYWORD", "Give medians for each value of a tag, such as ProtocolName. Repeatable."),
    ] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Check each volume's BodyPartExamined against its anatomy, and measure over- and under-scanning.

    Example: ctloc audit --expect lungs --by ProtocolName
    """
    output_format, has_range = select_format(as_json, as_csv), options.expect is not None
    volume_ids: list[int] = []
    failed_volume_ids: list[int] = []
    with open_client() as client:
        if by:
            groups = client.summarise_audit(by, **vars(options))
            _print_groups(groups, by, output_format, has_range)
            if error_count := sum(group.tags_error_count for group in groups):
                print_stderr(f"Grouped as having no tag, as their source could not be read: {error_count}.")
        else:
            results = report_tag_errors(client.iter_audit(**vars(options)), volume_ids, failed_volume_ids)
            if output_format == "csv":
                columns = [
                    field.name for field in fields(ctloc_db.Audited) if not field.name.startswith("tags")
                ]
                print_csv((result.as_dict() for result in results), [*columns, *dict.fromkeys(options.tags)])
            elif output_format == "json":
                print_rows((result.as_dict() for result in results), output_format)
            else:
                _print_volumes(list(results), has_range)
            error_count = len(failed_volume_ids)
        report_unjudged(client._create_finder(options), options, volume_ids)
    if error_count:
        raise typer.Exit(1)


def _print_groups(
    groups: Sequence[ctloc_db.AuditGroup], keys: Sequence[str], output_format: Format, has_range: bool
) -> None:
    if output_format == "csv":
        columns = [field.name for field in fields(ctloc_db.AuditGroup) if field.name != "values"]
        print_csv((group.as_dict() for group in groups), [*dict.fromkeys(keys), *columns])
    elif output_format == "json":
        print_rows((group.as_dict() for group in groups), output_format)
    else:
        print_table(
            [
                {key: "(none)" if value is None else value for key, value in group.values.items()}
                | {"volumes": group.volume_count, "measured": group.measured_count}
                | (
                    {"incomplete": group.incomplete_count}
                    if has_range
                    else {"wrong tags": group.mismatch_count}
                )
                | _get_lengths(group, "median_", has_range)
                for group in groups
            ]
        )
        print_stderr(
            "The lengths are medians of the measured volumes." if groups else "No indexed volume matches."
        )


def _print_volumes(results: Sequence[ctloc_db.Audited], has_range: bool) -> None:
    print_table(
        [
            {"volume": result.volume, "tag": result.body_part_examined, "suggested": result.suggested}
            | {"verdict": _get_verdict(result, has_range)}
            | _get_lengths(result, "", has_range)
            | {
                **result.tags,
                "shows": result.summary + " (corrected)" * result.corrected,
                "location": result.location,
            }
            for result in sorted(results, key=lambda result: _get_rank(result, has_range))
        ]
    )
    judged_count = sum(result.complete is not None if has_range else result.judged for result in results)
    unjudged_count = len(results) - judged_count
    if not results:
        print_stderr("No indexed volume matches.")
    elif has_range:
        print_stderr(f"Incomplete: {sum(result.complete is False for result in results)} of {judged_count}.")
        if unjudged_count:
            print_stderr(
                "Not judged, as the scan may cut an organ, was not examined for it, or was not placed: "
                f"{unjudged_count}."
            )
    else:
        print_stderr(f"Wrong tags: {sum(result.mismatch for result in results)} of {judged_count}.")
        if unjudged_count:
            print_stderr(
                "Not judged, as the tag is missing or unknown, or the scan was not placed: "
                f"{unjudged_count}. --expect measures without the tag."
            )


def _get_rank(result: ctloc_db.Audited, has_range: bool) -> tuple[bool, ...]:
    """Faults come first. With a range, the scans of other anatomy come last."""
    return (result.above_mm is None, result.complete is not False) if has_range else (not result.mismatch,)


def _get_verdict(result: ctloc_db.Audited, has_range: bool) -> str:
    if not has_range:
        return "wrong" if result.mismatch else "fits" if result.judged else "not judged"
    if result.complete is None:
        return "not judged" if result.above_mm is None else "unsure"
    return "complete" if result.complete else "not shown" if result.above_mm is None else "incomplete"


def _get_lengths(result: object, prefix: str, has_range: bool) -> dict[str, Any]:
    names = {"mm above": "above_mm", "mm below": "below_mm"}
    if has_range:
        names |= {"missing above": "missing_above_mm", "missing below": "missing_below_mm"}
    lengths_mm = {title: getattr(result, prefix + name) for title, name in names.items()}
    return {title: None if length is None else round(length) for title, length in lengths_mm.items()}
