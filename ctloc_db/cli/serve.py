"""`ctloc serve`."""

from contextlib import suppress
from typing import Annotated

import typer

import ctloc_db
from ctloc_db.cli.output import print_stderr


def serve(
    port: Annotated[int, typer.Option(help="The port to listen on; 0 selects a free port.")] = 8765,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or address by which other machines reach this server."),
    ] = None,
) -> None:
    """Start the viewer and the HTTP API, and print the link.

    The link contains a generated token. Set CTLOC_TOKEN to use your own token, which is never printed.
    """

    def print_link(link: str) -> None:
        print(link, flush=True)
        print_stderr("Open this link in a browser. Ctrl+C stops the server.")

    with ctloc_db.connect() as client, suppress(KeyboardInterrupt):
        client.serve(port, host=host, allow_host=allow_host or (), ready=print_link)
