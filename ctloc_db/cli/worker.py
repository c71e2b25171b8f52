"""`ctloc worker`."""

from typing import Annotated

import typer

import ctloc_db
from ctloc_db.cli.options import RoiMap


def worker(
    watch: Annotated[
        list[str] | None, typer.Option(metavar="DIR", help="Index the scans that arrive in this directory.")
    ] = None,
    rtstruct: Annotated[
        bool, typer.Option("--rtstruct", help="Add the organs of watched RTSTRUCT files to the atlas.")
    ] = False,
    roi_map: RoiMap = None,
    orthanc: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Poll this Orthanc server's change feed.")
    ] = None,
    receive: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Receive by C-STORE; on loopback by default.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AE_TITLE[@ADDRESS]", help="A sender to accept; with no address, from loopback."
        ),
    ] = None,
    inbox: Annotated[
        str | None, typer.Option(metavar="DIR", help="Store received images here, not in CTLOC_HOME/inbox.")
    ] = None,
    routes: Annotated[
        str | None,
        typer.Option(metavar="FILE.toml", help="Deliver each new volume that matches a route in this file."),
    ] = None,
    settle: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Read a series once its files are unchanged for this long."),
    ] = 30,
    lease: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Requeue a job if its worker is unresponsive for this long."),
    ] = 30,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Stop when no job is running, due or settling.")
    ] = False,
) -> None:
    """Run queued jobs, and index scans from directories, Orthanc or DICOM senders. Logs are JSON lines."""
    from ctloc_db.worker.logs import configure_json_logging

    with configure_json_logging(), ctloc_db.connect() as client:
        client.worker(
            watch=watch or (),
            orthanc=orthanc or (),
            receive=receive,
            allow=allow or (),
            inbox=inbox,
            rtstruct=rtstruct,
            map=roi_map,
            routes=routes,
            settle_s=settle,
            lease_s=lease,
            until_idle=until_idle,
        )
