"""`ctloc add`."""

from typing import Annotated

import typer

from ctloc_db.cli.options import Queue, RoiMap
from ctloc_db.cli.output import AsJson
from ctloc_db.cli.session import open_client, report_ingested


def add(
    scan: Annotated[
        str | None,
        typer.Argument(help="A path, URL or volume id. Omit it if a table, RTSTRUCT or SEG names the scans."),
    ] = None,
    landmarks: Annotated[
        str | None, typer.Option(metavar="FILE.csv", help="A table of landmarks or positions.")
    ] = None,
    segmentation: Annotated[
        str | None,
        typer.Option(metavar="MASK", help="TotalSegmentator's or Slicer's output, RTSTRUCT or SEG."),
    ] = None,
    roi_map: RoiMap = None,
    markups: Annotated[str | None, typer.Option(metavar="FILE.json", help="3D Slicer's markups.")] = None,
    organs: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="A table of organ ends. It needs no landmarks."),
    ] = None,
    phases: Annotated[
        str | None,
        typer.Option(metavar="FILE.csv", help="A table of contrast phases. It needs no landmarks."),
    ] = None,
    queue: Queue = False,
    as_json: AsJson = False,
) -> None:
    """Add annotated scans to the atlas, where they vote immediately.

    A volume alone, once corrected or accepted, is added with its current answer as labels.
    """
    with open_client() as client:
        results = client.iter_add(
            scan,
            landmarks=landmarks,
            segmentation=segmentation,
            markups=markups,
            organs=organs,
            phases=phases,
            map=roi_map,
            queue=queue,
        )
        report_ingested(results, as_json)
