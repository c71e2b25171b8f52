"""Previews routes on the stored volumes, and lists deliveries."""

from collections.abc import Iterable, Iterator
from typing import get_args

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import open_volume
from ctloc_db.errors import RefusalError, UnavailableError, UsageError, describe_error
from ctloc_db.imaging.sources.dimse.address import Peer
from ctloc_db.results import Delivery, DeliveryState, PlannedDelivery
from ctloc_db.store import deliveries
from ctloc_db.workflows.fetch.fetch import select_format
from ctloc_db.workflows.fetch.selection import make_selector
from ctloc_db.workflows.routing.routes_file import Route


def plan_deliveries(context: Context, routes: Iterable[Route]) -> Iterator[PlannedDelivery]:
    """Contacts no destination, and writes nothing."""
    for route in routes:
        destination, request = route.destination, route.request
        select_slices = request and make_selector(context, request)
        for match in context.track_progress("Matching volumes", route.finder.iter_matches()):
            slice_count = reason = message = None
            if request and select_slices:
                try:
                    volume = open_volume(context, match.volume)
                    select_format(volume, "dicom" if isinstance(destination, Peer) else request.format)
                    slice_count = len(select_slices(volume, volume, {}).indices)
                except (RefusalError, UnavailableError) as error:
                    reason, message = describe_error(error)
            yield PlannedDelivery(
                route=route.name,
                kind=route.kind,
                destination=destination.url if isinstance(destination, Peer) else str(destination),
                volume=match.volume,
                series_uid=match.series_uid,
                slice_count=slice_count,
                reason=reason,
                message=message,
                summary=match.summary,
                source=match.source,
                location=match.location,
            )


def list_deliveries(
    context: Context, route: str | None, state: DeliveryState | None, limit: int | None
) -> list[Delivery]:
    if state not in (None, *get_args(DeliveryState)):
        raise UsageError(f"`state` must be one of {', '.join(get_args(DeliveryState))}.")
    if limit is not None and not 0 < limit < 2**31:
        raise UsageError(f"`limit` must be from 1 to {2**31 - 1:,}, not {limit}.")
    if route is not None and not route.isprintable():
        raise UsageError("`route` must be the name of a route.")
    with context.database.snapshot() as connection:
        return deliveries.list_deliveries(connection, route, state, limit)
