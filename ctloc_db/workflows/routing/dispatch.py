"""Queues the deliveries of a new volume, in the transaction that stores it."""

from collections.abc import Collection

from ctloc_db.store import deliveries
from ctloc_db.store.database import Connection
from ctloc_db.store.deliveries import Outcome
from ctloc_db.workflows.routing.loops import Arrival, LoopDetector
from ctloc_db.workflows.routing.routes_file import Route

_NOT_GROWN = Outcome("skipped", "not-grown", "This route has sent the series, and it has no more slices now")


def queue_deliveries(
    routes: Collection[Route],
    arrival: Arrival,
    connection: Connection,
    volume_id: int,
    replaced_ids: list[int],
) -> None:
    volume = deliveries.get_routed_volume(connection, volume_id)
    if replaced_ids:
        deliveries.replace_volumes(connection, replaced_ids, volume)
    detector = LoopDetector(connection, routes, volume, arrival)
    for route in routes:
        if (match := route.finder.match_volume(connection, volume_id)) is None:
            continue
        outcome = None
        if sent_slice_count := deliveries.get_sent_slice_count(connection, route.name, volume_id):
            # A destination that returns altered images in place would otherwise receive them forever.
            outcome = None if volume.slice_count > sent_slice_count else _NOT_GROWN
        elif message := detector.describe_return(route, match.location):
            outcome = Outcome("skipped", "returned", message)
        is_resend = bool(sent_slice_count) and not outcome
        deliveries.insert_delivery(
            connection, route.name, route.kind, volume, detector.pixel_digest, is_resend, outcome
        )
