"""`ctloc fetch`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

import ctloc_db
from ctloc_db.cli.options import VOLUME_HELP, Atlas, expand_options, make_option
from ctloc_db.cli.output import (
    AsJson,
    escape_unprintable,
    print_rows,
    print_stderr,
)
from ctloc_db.cli.session import format_failure, get_refusal_fields, open_client_or_locator, track_exit_status
from ctloc_db.errors import RefusalError, UnavailableError, UsageError
from ctloc_db.options import OUT_HELP, FetchOptions

_MAX_LINE_BYTES = 1_000_000


@expand_options
def fetch(
    volumes: Annotated[
        list[str],
        typer.Argument(metavar="VOLUME...", help=f"{VOLUME_HELP} With -, the output of find --json."),
    ],
    out: Annotated[str, make_option("DIR", OUT_HELP)],
    options: FetchOptions,
    atlas: Atlas = None,
    as_json: AsJson = False,
) -> None:
    """Copy only the requested slices from a directory or a PACS.

    For several volumes, or with --at, --name or --layout, manifest.csv lists what was written.

    Example: ctloc fetch 17 --range t12:l3 --out liver/
    """
    if "-" in volumes and len(volumes) > 1:
        raise UsageError("VOLUME arguments cannot be combined with - (standard input).")
    # Read all of stdin first, so that an invalid line fails before any file is written.
    references: Any = (
        list(_read_piped_results()) if volumes == ["-"] else volumes[0] if len(volumes) == 1 else volumes
    )
    with open_client_or_locator(atlas) as client:
        try:
            fetched = client.iter_fetch(references, out=out, **vars(options))
        except (RefusalError, UnavailableError) as error:
            fetched = iter([ctloc_db.Fetched(source=options.like or "", **get_refusal_fields(error))])
        else:
            if references == []:
                print_stderr("There is no volume to fetch.")
                return
        with track_exit_status(fetched) as results:
            for result in results:
                if as_json:
                    print_rows([result.as_dict()], "json")
                else:
                    print(escape_unprintable(_format_fetch_result(result)), flush=True)


def _read_piped_results() -> Iterator[SimpleNamespace]:
    """Yields each line's keys: `patient` and `series_uid` validate `volume`, and all go in the manifest."""
    lines = iter(lambda: sys.stdin.buffer.readline(_MAX_LINE_BYTES), b"")
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        value = None
        with suppress(ValueError, RecursionError):
            value = json.loads(line)
        row = value if isinstance(value, dict) else {"volume": value}
        if type(row.get("volume")) is not int:
            raise UsageError(
                f"Line {line_number} of the input is neither a volume's id nor from `find --json`."
            )
        yield SimpleNamespace(row)


def _format_fetch_result(result: ctloc_db.Fetched) -> str:
    name = (result.location or result.source) + (
        "" if result.volume is None else f" (volume {result.volume})"
    )
    if not result.ok:
        return f"{name}: {format_failure(result)}"
    if result.sent_to:
        destination = f"to {result.sent_to}"
    elif result.name and result.format == "nifti":
        destination = f"as {result.files[0]}"
    else:
        destination = f"into {Path(result.files[0]).parent}"
    outcome = (
        f"{result.slice_count} of {result.volume_slice_count} slices {destination}; "
        f"{result.bytes_moved / 1e6:.1f} MB moved, about {result.bytes_saved / 1e6:.1f} MB saved"
    )
    if result.low_mm is not None and result.high_mm is not None:
        image = (
            f"slice {result.first_slice}"
            if result.instance_number is None
            else f"image {result.instance_number}"
        )
        half_interval_mm = (result.high_mm - result.low_mm) / 2
        details = f"±{half_interval_mm:.0f} mm, {result.from_end_mm:.0f} mm from the scan's end"
        outcome = f"{image} ({details}) {destination}"
    return "; ".join([f"{name}: {outcome}", *["corrected"] * result.corrected, *result.notes])
