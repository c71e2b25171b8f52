"""`ctloc locate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctloc_db.anatomy.regions import format_level
from ctloc_db.cli.options import Atlas
from ctloc_db.cli.output import (
    AsCsv,
    AsJson,
    escape_unprintable,
    print_csv,
    print_rows,
    print_table,
    sample_rows,
    select_format,
)
from ctloc_db.cli.session import format_failure, open_client_or_locator, track_exit_status
from ctloc_db.errors import UsageError

if TYPE_CHECKING:
    from ctloc_db import LocatedSlice, Location


_CSV_COLUMNS = (
    "source",
    "status",
    "reason",
    "model",
    "series_uid",
    "instance_uid",
    "z_mm",
    "position",
    "height_mm",
    "low_mm",
    "high_mm",
    "organs",
    "location",
    "phase",
)
_MAX_TABLE_ROWS = 7


def locate(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Files, directories, zips, PACS URLs or volume ids."),
    ] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="NAME or NAME@VERSION; `paper` is the published method."),
    ] = None,
    each_slice: Annotated[
        bool, typer.Option("--each-slice", help="Locate each slice independently of the others.")
    ] = False,
    neighbours: Annotated[
        bool, typer.Option("--neighbours", help="List the atlas slices that voted for each position.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot a coronal view beside the body scale.")
    ] = None,
    example: Annotated[
        bool, typer.Option("--example", help="Locate a CT slice that comes with pydicom.")
    ] = False,
    atlas: Atlas = None,
) -> None:
    """Say where in the body a slice, a few slices or a scan lies."""
    output_format = select_format(as_json, as_csv)
    if not paths and not example:
        raise UsageError("Specify a PATH to locate, or use --example.")
    with open_client_or_locator(atlas) as client:
        results = client.iter_locate(
            *paths or (),
            model=model,
            each_slice=each_slice,
            neighbours=neighbours,
            plot=plot,
            example=example,
        )
        with track_exit_status(results) as locations:
            if output_format == "json":
                print_rows((location.as_dict() for location in locations), output_format)
            elif output_format == "csv":
                print_csv((row for location in locations for row in _iter_csv_rows(location)), _CSV_COLUMNS)
            else:
                for location in locations:
                    _print_location(location, neighbours)


def _iter_csv_rows(location: Location) -> Iterator[dict[str, Any]]:
    if not location.slices:
        yield vars(location) | {"organs": None}
    for located_slice in location.slices:
        yield vars(location) | vars(located_slice) | {"organs": _list_organs_at(location, located_slice)}


def _list_organs_at(location: Location, located_slice: LocatedSlice) -> list[str]:
    return [
        name
        for name, organ in location.organs.items()
        if organ.low_z_mm - 0.05 <= located_slice.z_mm <= organ.high_z_mm + 0.05
    ]


def _print_location(location: Location, show_neighbours: bool) -> None:
    print(escape_unprintable(location.location or location.source))
    if not location.ok:
        print(f"  {escape_unprintable(format_failure(location))}")
        return
    slice_count = len(location.slices)
    view_suffix = ", small view" * location.small_view + ", corrected" * location.corrected
    details = f"{slice_count} slice{'s' * (slice_count != 1)}{view_suffix}, model {location.model}"
    print(f"  {location.summary}  ({details})")
    if location.phase != "unknown":
        measured_hu = {"aorta": location.aorta_hu, "liver": location.liver_hu}
        hu_texts = [f"{name} {hu} HU" for name, hu in measured_hu.items() if hu is not None]
        print(f"  phase: {', '.join([location.phase, *hu_texts])}")
    for name, organ in location.organs.items():
        print(f"  {name}: {organ.coverage}, z {organ.low_z_mm:.0f} to {organ.high_z_mm:.0f} mm")
    for note in location.notes:
        print(f"  note: {escape_unprintable(note)}")
    for file in location.files:
        print(f"  damaged: {escape_unprintable(file)}")
    slices = [
        located_slice
        for located_slice in reversed(location.slices)
        if not show_neighbours or located_slice.neighbours is not None
    ]
    rows = [
        _build_table_row(located_slice)
        | ({"organs": ", ".join(_list_organs_at(location, located_slice))} if location.organs else {})
        for located_slice in sample_rows(slices, _MAX_TABLE_ROWS)
    ]
    print_table(rows, indent="  ")


def _build_table_row(located_slice: LocatedSlice) -> dict[str, Any]:
    row: dict[str, Any] = {
        "z (mm)": round(located_slice.z_mm, 1),
        "position": None,
        "height (mm)": None,
        "90% interval": None,
    }
    if located_slice.height_mm is None:
        row["level"] = f"cannot place ({located_slice.reason})"
    else:
        row["position"], row["height (mm)"] = f"{located_slice.position:.4f}", round(located_slice.height_mm)
        row |= {
            "90% interval": f"{located_slice.low_mm:.0f} to {located_slice.high_mm:.0f}",
            "level": format_level(located_slice.height_mm),
        }
    if located_slice.neighbours is not None:
        row["neighbours (volume:slice)"] = " ".join(
            f"{neighbour.name or neighbour.volume}:{neighbour.slice_index}"
            for neighbour in located_slice.neighbours
        )
    return row
