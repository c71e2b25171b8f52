"""Lists the scans to index under a path or URL, without downloading unchanged series again."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ctloc_db.arguments import ALL_DATES, Period
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import Reason, RefusalError, UnavailableError, UsageError
from ctloc_db.imaging.read import read_scans_or_skip
from ctloc_db.imaging.sources.server import Server, check_period, split_url
from ctloc_db.imaging.sources.urls import open_server, validate_url
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.results import Ingested
from ctloc_db.store import checkpoints, copies, volumes
from ctloc_db.urls import is_url
from ctloc_db.workflows.locate.locate import REFUSAL_MESSAGES

_RETRYABLE_REASONS = (
    Reason.UNREADABLE,
    Reason.NO_DECODER,
    Reason.TOO_LARGE,
    Reason.NOT_FOUND,
    Reason.UNAVAILABLE,
)

Scan = Volume | Skipped | Ingested


def check_source(source: str, period: Period) -> None:
    if is_url(source):
        check_period(validate_url(source), period)
    elif period != ALL_DATES:
        raise UsageError("Dates choose among a server's studies; a directory or file is indexed whole.")


def list_scans_to_index(context: Context, source: str, period: Period) -> Iterator[Scan]:
    """A series that is named by its own URL is always read."""
    if not is_url(source) or split_url(source)[2]:
        yield from read_scans_or_skip(source)
        return
    server = open_server(source)
    try:
        for scan in server.read_all_series(partial(read_listed_series, context, server), period):
            if isinstance(scan, Skipped) and scan.reason == Reason.UNAVAILABLE:
                context.database_atlas.has_model()  # raises if the database is unavailable
            yield scan
    except UnavailableError as error:
        context.database_atlas.has_model()
        yield Skipped(source, Reason.UNAVAILABLE, str(error))


def read_listed_series(context: Context, server: Server, series_url: str) -> Iterator[Scan]:
    """Skips the download if the checkpoint matches the series version and the stored image versions."""
    try:
        series_version = server.get_series_version(series_url)
    except RefusalError:
        series_version = None
    if series_version is None:
        yield from server.read_series_scans(series_url)
        return
    hasher = PatientHasher(context)
    name, (versions, results) = (
        hasher.hash_values("series", series_url),
        _list_current_volumes(context, series_url),
    )
    with context.database.snapshot() as connection:
        checkpoint = checkpoints.get_checkpoints(connection, [name]).get(name)
    digest, *skipped = json.loads(checkpoint or "[null]")
    if digest == hasher.hash_values(series_version, sorted(versions)):
        yield from (replace(result, source=server.url) for result in results)
        yield from (
            Skipped(server.url, Reason(reason), message, (series_url,)) for reason, message in skipped
        )
        return
    scans = list(server.read_series_scans(series_url))
    versions = [[image.version for image in scan.images] for scan in scans if isinstance(scan, Volume)]
    skipped = [(scan.reason, scan.message) for scan in scans if isinstance(scan, Skipped)]
    instance_uids = {
        image.instance_uid for scan in scans if isinstance(scan, Volume) for image in scan.images
    }
    # The version of a truncated instance list would not change when the series grows.
    if instance_uids <= set(series_version[0]) and not any(
        reason in _RETRYABLE_REASONS for reason, _ in skipped
    ):
        with context.database.transaction() as connection:
            new_checkpoint = json.dumps([hasher.hash_values(series_version, sorted(versions)), *skipped])
            checkpoints.update_checkpoint(connection, name, checkpoint, new_checkpoint)
    yield from scans


def _list_current_volumes(context: Context, series_url: str) -> tuple[list[list[int]], list[Ingested]]:
    """The image versions and the index result of each volume at `series_url` that needs no prediction."""
    versions, results, model = [], [], context.get_model()
    with context.database.snapshot() as connection:
        for stored in volumes.list_by_series(connection, split_url(series_url)[2]):
            reason = Reason(stored.reason) if stored.reason else None
            for copy in copies.list_copies(connection, stored.id):
                if copy.location == series_url and (stored.role == "atlas" or stored.model_id == model.id):
                    versions.append(copy.versions or [])
                    results.append(
                        Ingested(
                            source=series_url,
                            status="refused" if reason else "unchanged",
                            reason=reason,
                            message=reason and REFUSAL_MESSAGES[reason],
                            volume=stored.id,
                            location=series_url,
                        )
                    )
    return versions, results
