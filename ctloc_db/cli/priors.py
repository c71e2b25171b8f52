"""`ctloc priors`."""

from dataclasses import fields
from typing import Annotated, Any

import typer

import ctloc_db
from ctloc_db.cli.options import VOLUME_HELP, FollowOption, make_option
from ctloc_db.cli.output import AsCsv, AsJson, print_csv, print_rows, print_stderr, select_format
from ctloc_db.cli.session import open_client, report_namesakes


def priors(
    scan: Annotated[str, typer.Argument(metavar="SCAN", help=VOLUME_HELP)],
    image: Annotated[
        int | None, make_option("INSTANCE_NUMBER", "Also show each prior's image that matches this one.")
    ] = None,
    follow: FollowOption = None,
    undated: Annotated[
        bool, typer.Option("--undated", help="Include volumes whose order in time is unknown.")
    ] = False,
    later: Annotated[bool, typer.Option("--later", help="Include volumes that are later than SCAN.")] = False,
    link: Annotated[
        str | None,
        make_option(
            "TEMPLATE", "Print a viewer's URL, with {study_uid} or other keys. Default: CTLOC_VIEWER_LINK."
        ),
    ] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List the same patient's earlier volumes that overlap a scan, the newest first.

    Example: ctloc priors today/ --image 57
    """
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        all_priors = client.priors(scan, image=image, follow=follow, undated=True, later=later, link=link)
        namesakes = client.find_namesakes(scan)
    selected_priors = [prior for prior in all_priors if undated or prior.earlier is not None]
    if output_format == "csv":
        print_csv(map(vars, selected_priors), [field.name for field in fields(ctloc_db.Prior)])
    elif output_format == "json":
        print_rows(map(vars, selected_priors), output_format)
    elif selected_priors:
        has_image_column = image is not None or any(
            prior.matched_slice is not None for prior in selected_priors
        )
        rows = [_build_prior_row(prior, has_image_column) for prior in selected_priors]
        print_rows(
            rows, output_format, [name for name in rows[0] if any(row[name] is not None for row in rows)]
        )
    else:
        print_stderr(f"No {'other' if later else 'earlier'} volume of this patient overlaps the scan.")
    report_namesakes(namesakes)
    if omitted_count := len(all_priors) - len(selected_priors):
        print_stderr(
            f"Left out, as the dates do not tell which came first: {omitted_count}. --undated lists them."
        )


def _build_prior_row(prior: ctloc_db.Prior, has_image_column: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"volume": prior.volume, "date": prior.study_date, "series": prior.series_number}
    row["order"] = "later" if prior.earlier is False else None
    row["phase"] = None if prior.phase == "unknown" else prior.phase
    row |= {"description": prior.series_description, "overlap (mm)": round(prior.overlap_mm)}
    if has_image_column and prior.matched_slice is None:
        row["image"] = "not reached"
    elif has_image_column:
        instance_number = prior.matched_instance_number
        image_label = f"slice {prior.matched_slice}" if instance_number is None else instance_number
        row["image"] = f"{image_label} (±{prior.uncertainty_mm} mm)"
    row |= {"shows": prior.summary + " (corrected)" * prior.corrected, "location": prior.location}
    return row | {"study UID": prior.study_uid, "image UID": prior.matched_instance_uid, "link": prior.link}
