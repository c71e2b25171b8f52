"""Decides whether the volumes of an index job may be routed."""

from contextlib import closing

from ctloc_db.catalog.context import Context
from ctloc_db.imaging.sources.server import split_url
from ctloc_db.store import queue
from ctloc_db.store.queue import Inputs
from ctloc_db.urls import is_url
from ctloc_db.workflows.jobs.index_job import FilesNotSettledError
from ctloc_db.workflows.jobs.watch_orthanc import OrthancFeed
from ctloc_db.workflows.routing.loops import Arrival

_UNSTABLE_SERIES_DELAY_S = 10


def resolve_arrival(context: Context, inputs: Inputs) -> Arrival | None:
    """None for a series that was in Orthanc before routing started. Postpones one that is still arriving."""
    sender = inputs.get("sender")
    if "orthanc_id" in inputs:
        with closing(OrthancFeed(context, inputs["source"])) as feed:
            status = feed.get_series_status(inputs["orthanc_id"])
        if not (status and status.is_new):
            return None
        if not status.is_stable:
            raise FilesNotSettledError(_UNSTABLE_SERIES_DELAY_S)
        sender = status.sender
    elif _is_released_feed_job(inputs):
        return None
    with context.database.snapshot() as connection:
        return Arrival(queue.get_queued_at(connection, inputs["job"]), sender)


def _is_released_feed_job(inputs: Inputs) -> bool:
    """Up to schema 0014, the feed's jobs had no `orthanc_id`. No other unlisted series has a base URL."""
    if not is_url(inputs["path"]) or inputs.get("listed"):
        return False
    return bool(split_url(inputs["path"])[2]) and not split_url(inputs["source"])[2]
