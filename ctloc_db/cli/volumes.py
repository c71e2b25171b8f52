"""`ctloc volumes`."""

from typing import Annotated, Literal

import typer

from ctloc_db.cli.output import AsCsv, AsJson, describe_warnings, print_rows, print_stderr, select_format
from ctloc_db.cli.session import open_client


def volumes(
    role: Annotated[
        Literal["atlas", "archive"] | None, typer.Option(help="Only the atlas, or only the archive.")
    ] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List the stored volumes, your own first."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        if output_format != "table":
            print_rows(map(vars, client.iter_volumes(role)), output_format)
            return
        stored_volumes = client.volumes(role)
    user_volumes = [volume for volume in stored_volumes if volume.origin != "starter" or volume.location]
    starter_volumes = [
        volume for volume in stored_volumes if volume.origin == "starter" and not volume.location
    ]
    print_rows(
        (
            vars(volume)
            | {"location": volume.location or volume.source, "warnings": describe_warnings(volume)}
            for volume in user_volumes + (starter_volumes if role else [])
        ),
        output_format,
        (
            "volume",
            "role",
            "origin",
            "slices",
            "summary",
            *["warnings"] * any(map(describe_warnings, user_volumes)),
            "location",
        ),
    )
    if starter_volumes and not role:
        print_stderr(f"Volumes of the starter atlas: {len(starter_volumes)}. --role atlas lists them too.")
