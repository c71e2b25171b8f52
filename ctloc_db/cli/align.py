"""`ctloc align`."""

from pathlib import Path
from typing import Annotated

import typer

import ctloc_db
from ctloc_db.cli.options import VOLUME_HELP, FollowOption, make_option
from ctloc_db.cli.output import (
    AsCsv,
    AsJson,
    escape_unprintable,
    print_csv,
    print_rows,
    print_stderr,
    print_table,
    sample_rows,
    select_format,
)
from ctloc_db.cli.session import format_failure, get_refusal_fields, open_client
from ctloc_db.errors import RefusalError, UnavailableError

_MAX_TABLE_ROWS = 9


def align(
    a: Annotated[str, typer.Argument(metavar="A", help=f"{VOLUME_HELP} May be a single slice.")],
    b: Annotated[str, typer.Argument(metavar="B", help=VOLUME_HELP)],
    follow: FollowOption = None,
    plot: Annotated[Path | None, make_option("FILE", "Plot pairs of matched slices.")] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """For each slice of A, find the matching slice of B.

    Example: ctloc align today/ 17
    """
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        try:
            alignment = client.align(a, b, follow=follow, plot=plot)
        except (RefusalError, UnavailableError) as error:
            alignment = ctloc_db.Alignment(source=a, matched_source=b, **get_refusal_fields(error))
    if output_format == "json":
        print_rows([alignment.as_dict()], output_format)
    elif output_format == "csv":
        print_csv(map(vars, alignment.slices))
    elif alignment.ok:
        _print_alignment(alignment)
    if not alignment.ok:
        print_stderr(f"ctloc: {format_failure(alignment)}")
        raise typer.Exit(1)


def _print_alignment(alignment: ctloc_db.Alignment) -> None:
    matched_slices = [
        aligned_slice
        for aligned_slice in reversed(alignment.slices)
        if aligned_slice.matched_z_mm is not None
    ]
    method_text = "their own content" if alignment.method == "content" else "the standard body"
    method_text += f", following {alignment.follows}" if alignment.follows else ""
    method_text += ", with a correction" * alignment.corrected
    print(f"{len(matched_slices)} of A's {len(alignment.slices)} slices are in B, matched by {method_text}")
    print(
        f"offset {alignment.offset_mm:+.1f} mm, within {alignment.uncertainty_mm} mm (90%); "
        f"confidence {alignment.confidence:.2f}"
    )
    for note in alignment.notes:
        print(f"note: {escape_unprintable(note)}")
    print_table(
        [
            {
                "z in A (mm)": round(aligned_slice.z_mm, 1),
                "z in B (mm)": round(aligned_slice.matched_z_mm or 0, 1),
                "slice of B": aligned_slice.matched_slice,
            }
            for aligned_slice in sample_rows(matched_slices, _MAX_TABLE_ROWS)
        ]
    )
