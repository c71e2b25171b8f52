"""The job that delivers one volume on one route."""

import socket
from dataclasses import replace

from ctloc_db.catalog.context import Context
from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging.sources.dimse.address import Peer
from ctloc_db.results import Delivery
from ctloc_db.store import deliveries, volumes
from ctloc_db.store.deliveries import Outcome
from ctloc_db.workflows.fetch.fetch import fetch_volumes
from ctloc_db.workflows.routing.notify import CONNECT_TIMEOUT_S, Webhook, post_match
from ctloc_db.workflows.routing.routes_file import Route

_REMOVED = Outcome("cancelled", "removed", "The volume was replaced or forgotten")
_UNMATCHED = Outcome("cancelled", "unmatched", "The volume no longer matches the route's filters")
# The original message names the file, and a `name` template can put a patient's id in that.
_EXISTS_MESSAGE = "The output directory has another file of the same name; nothing was written"


def run_delivery(context: Context, route: Route, job_id: int) -> None:
    """Raises if the attempt fails."""
    with context.database.transaction() as connection:
        delivery = deliveries.start_attempt(connection, job_id)
    if delivery is None:
        return
    outcome = None
    try:
        outcome = _deliver_volume(context, route, delivery)
    finally:
        with context.database.transaction() as connection:
            deliveries.finish_attempt(connection, delivery.delivery, outcome)


def _deliver_volume(context: Context, route: Route, delivery: Delivery) -> Outcome:
    """Matches again, since the volume may have been corrected or the route edited while the job waited."""
    if delivery.attempts > 1 and isinstance(route.destination, Peer):
        _check_reachable(route.destination)
    with context.database.snapshot() as connection:
        if volumes.get_volume(connection, delivery.volume) is None:
            return _REMOVED
        if (match := route.finder.match_volume(connection, delivery.volume)) is None:
            return _UNMATCHED
    if isinstance(route.destination, Webhook):
        post_match(route.destination, match, delivery)
        return Outcome("sent")
    assert route.request
    (result,) = fetch_volumes(context, replace(route.request, volume=[match]), is_delivery=True)
    if result.ok:
        return Outcome("sent", None, ". ".join(result.notes) or None, result.slice_count)
    if result.reason == Reason.NOT_COVERED:
        return Outcome("skipped", result.reason, result.message)
    assert result.reason and result.message
    raise RefusalError(result.reason, _EXISTS_MESSAGE if result.reason == Reason.EXISTS else result.message)


def _check_reachable(peer: Peer) -> None:
    """`fetch` reads all images before it connects, so each retry would download the series from the PACS."""
    try:
        socket.create_connection((peer.host, peer.port), CONNECT_TIMEOUT_S).close()
    except OSError, UnicodeError:
        raise UnavailableError(f"{peer} cannot be reached") from None
