"""The loop of `add` and `index`: an invalid scan or an unavailable server does not abort the batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ctloc_db.anatomy.regions import format_spans
from ctloc_db.catalog.context import Context
from ctloc_db.errors import CtlocError, RefusalError, UnavailableError, describe_error
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.results import Ingested
from ctloc_db.store import volumes
from ctloc_db.store.reindex import reindex_bloated_partitions


def ingest_scans[Scan](
    context: Context,
    task: str,
    scans: Iterable[Scan | Skipped | Ingested],
    store_scan: Callable[[Scan], Ingested],
    get_volume: Callable[[Scan], Volume],
    total: int | None = None,
) -> Iterator[Ingested]:
    """An `Ingested` in `scans` is yielded unchanged."""
    for scan in context.track_progress(task, scans, total):
        if isinstance(scan, Skipped | Ingested):
            yield make_skipped_result(scan) if isinstance(scan, Skipped) else scan
            continue
        volume = get_volume(scan)
        try:
            result = replace(store_scan(scan), location=volume.location)
        except Exception as error:
            if isinstance(error, UnavailableError):
                context.database_atlas.has_model()  # raises if the database is unavailable
            elif isinstance(error, CtlocError) and not isinstance(error, RefusalError):
                raise
            result = make_skipped_result(Skipped(volume.source, *describe_error(error), volume.suspect_files))
        yield result


def attach_summaries(context: Context, results: Iterable[Ingested]) -> Iterator[Ingested]:
    for result in results:
        if not (result.ok and result.volume):
            yield result
            continue
        with context.database.snapshot() as connection:
            spans_mm = volumes.get_height_spans_mm(connection, [result.volume])[result.volume]
        yield replace(result, summary=format_spans(spans_mm) or None)


def reindex_after_updates(context: Context, results: Iterable[Ingested]) -> Iterator[Ingested]:
    """Removes replaced vectors from the indexes, since a site may run no worker that would do so."""
    has_updates = False
    for result in results:
        has_updates = has_updates or result.status == "updated"
        yield result
    if has_updates:
        reindex_bloated_partitions(context.database)


def make_skipped_result(skipped: Skipped) -> Ingested:
    return Ingested(status="skipped", **vars(skipped))
