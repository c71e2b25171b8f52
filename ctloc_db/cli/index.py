"""`ctloc index`."""

from typing import Annotated

import typer

from ctloc_db.cli.options import Queue, make_option
from ctloc_db.cli.output import AsJson
from ctloc_db.cli.session import open_client, report_ingested


def index(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH_OR_URL...", help="Directories, files, DICOMweb URLs or dicom://AE@HOST:PORT."
        ),
    ],
    since: Annotated[
        str | None, make_option("DATE", "Only a server's studies on or after this date: 2024-01-31.")
    ] = None,
    until: Annotated[
        str | None, make_option("DATE", "Only a server's studies on or before this date.")
    ] = None,
    queue: Queue = False,
    as_json: AsJson = False,
) -> None:
    """Locate scans and store them in the archive. A rerun processes only new or changed scans."""
    with open_client() as client:
        report_ingested(client.iter_index(*sources, since=since, until=until, queue=queue), as_json)
