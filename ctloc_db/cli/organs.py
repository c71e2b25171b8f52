"""`ctloc organs`."""

from dataclasses import fields
from typing import Annotated

import typer

import ctloc_db
from ctloc_db.cli.options import Atlas
from ctloc_db.cli.output import AsCsv, AsJson, print_csv, print_rows, print_stderr, print_table, select_format
from ctloc_db.cli.session import open_client_or_locator


def organs(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this model, not the default.")
    ] = None,
    atlas: Atlas = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List the organs that can be searched, with their labelled people and their error."""
    output_format = select_format(as_json, as_csv)
    with open_client_or_locator(atlas) as client:
        results = client.organs(model=model)
    if output_format == "csv":
        print_csv(map(vars, results), [field.name for field in fields(ctloc_db.OrganInfo)])
    elif output_format == "json":
        print_rows(map(vars, results), output_format)
    else:
        print_table(
            [
                {
                    "organ": result.organ,
                    "people": result.people,
                    "mean error (mm)": result.mean_error_mm,
                    "note": "reported as a level, even if absent" if result.optional else None,
                }
                for result in results
            ]
        )
    if not results:
        print_stderr("This model finds no organs. That takes a `robust` model, and labels from `ctloc add`.")
