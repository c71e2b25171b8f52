"""The deliveries of the worker's routes, and their jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from psycopg.rows import class_row

from ctloc_db.results import Delivery, DeliveryKind, DeliveryState
from ctloc_db.store import queue
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.deliveries import deliveries
from ctloc_db.store.schema.volumes import details, volumes
from ctloc_db.store.statements import equals_any, execute_statement, fetch_column, fetch_scalar


@dataclass(frozen=True)
class Outcome:
    outcome: Literal["sent", "skipped", "cancelled"]
    reason: str | None = None
    message: str | None = None
    slice_count: int | None = None


_SUPERSEDED = Outcome("cancelled", "superseded", "A newer volume has replaced this one")
_FORGOTTEN = Outcome("cancelled", "forgotten", "The volume was forgotten")


@dataclass(frozen=True)
class RoutedVolume:
    id: int
    study_uid: str | None
    series_uid: str | None
    slice_count: int
    derived: bool | None
    acquisition_number: int | None


_SELECT_ROUTED_VOLUMES = sa.select(
    *volumes.c["id", "study_uid", "series_uid", "slice_count"], *details.c["derived", "acquisition_number"]
).select_from(volumes.outerjoin(details))


def get_routed_volume(connection: Connection, volume_id: int) -> RoutedVolume:
    query = _SELECT_ROUTED_VOLUMES.where(volumes.c.id == volume_id)
    return execute_statement(connection, query, RoutedVolume).fetchall()[0]


def list_related_volumes(
    connection: Connection, route: str, volume: RoutedVolume, pixel_digest: str | None, before: datetime
) -> list[RoutedVolume]:
    """The volumes with the study, series or pixels of `volume` that `route` began to send `before`."""
    related_ids = sa.union(
        sa.select(deliveries.c.latest_volume_id).where(
            deliveries.c.pixel_digest == sa.literal(pixel_digest, sa.Text)
        ),
        *(
            sa.select(volumes.c.id).where(volumes.c[name] == sa.literal(getattr(volume, name), sa.Text))
            for name in ("study_uid", "series_uid")
        ),
    )
    sent_ids = sa.select(deliveries.c.latest_volume_id).where(
        equals_any(deliveries.c.latest_volume_id, fetch_column(connection, related_ids)),
        deliveries.c.route == route,
        deliveries.c.started_at < before,
    )
    query = _SELECT_ROUTED_VOLUMES.where(equals_any(volumes.c.id, fetch_column(connection, sent_ids)))
    return execute_statement(connection, query, RoutedVolume).fetchall()


def get_sent_slice_count(connection: Connection, route: str, volume_id: int) -> int | None:
    """The slice count of the largest version of `volume_id` that `route` began to send, if any."""
    query = sa.select(sa.func.max(deliveries.c.volume_slice_count)).filter_by(
        route=route, latest_volume_id=volume_id
    )
    return fetch_scalar(connection, query.where(deliveries.c.started_at.is_not(None)))


def insert_delivery(
    connection: Connection,
    route: str,
    kind: DeliveryKind,
    volume: RoutedVolume,
    pixel_digest: str | None,
    is_resend: bool,
    outcome: Outcome | None,
) -> None:
    """Also queues the delivery's job, unless it already has an `outcome`."""
    inputs = {"route": route, "volume": volume.id}
    job_id = None if outcome else queue.enqueue_job(connection, "deliver", inputs, route=route)
    statement = deliveries.insert().values(
        route=route,
        kind=kind,
        volume_id=volume.id,
        latest_volume_id=volume.id,
        volume_slice_count=volume.slice_count,
        series_uid=volume.series_uid,
        pixel_digest=pixel_digest,
        resend=is_resend,
        job_id=job_id,
        **vars(outcome) if outcome else {},
    )
    execute_statement(connection, statement)


def start_attempt(connection: Connection, job_id: int) -> Delivery | None:
    """None if the delivery has an outcome, as when a worker was killed before it could close the job."""
    statement = deliveries.update().where(deliveries.c.job_id == job_id, deliveries.c.outcome.is_(None))
    started_at = sa.func.coalesce(deliveries.c.started_at, sa.func.now())
    if not execute_statement(
        connection, statement.values(attempts=deliveries.c.attempts + 1, started_at=started_at)
    ).rowcount:
        return None
    cursor = connection.cursor(row_factory=class_row(Delivery))
    return cursor.execute("SELECT * FROM delivery_log WHERE job = %s", [job_id]).fetchone()


def finish_attempt(connection: Connection, delivery_id: int, outcome: Outcome | None) -> None:
    """`outcome` is None if the attempt failed."""
    times = {"sent_at": sa.func.now()} if outcome and outcome.outcome == "sent" else {"started_at": None}
    statement = deliveries.update().filter_by(id=delivery_id)
    execute_statement(connection, statement.values(**times, **vars(outcome) if outcome else {}))


def replace_volumes(connection: Connection, replaced_ids: Sequence[int], volume: RoutedVolume) -> None:
    """Cancels the pending deliveries of `replaced_ids`, and links those of the same series to `volume`."""
    _cancel_deliveries(connection, replaced_ids, _SUPERSEDED)
    statement = deliveries.update().where(
        equals_any(deliveries.c.latest_volume_id, replaced_ids),
        deliveries.c.series_uid == sa.literal(volume.series_uid, sa.Text),
    )
    execute_statement(connection, statement.values(latest_volume_id=volume.id))


def forget_volumes(connection: Connection, volume_ids: Sequence[int]) -> list[str]:
    """Call after deleting the volumes. Returns the routes that have sent, or are sending, any of them."""
    _cancel_deliveries(connection, volume_ids, _FORGOTTEN)
    # A row whose volume was replaced by another series can no longer be attributed to a patient.
    unattributed_rows = deliveries.update().where(
        ~sa.exists().where(volumes.c.id == deliveries.c.latest_volume_id),
        sa.func.coalesce(deliveries.c.series_uid, deliveries.c.pixel_digest).is_not(None),
    )
    execute_statement(connection, unattributed_rows.values(series_uid=None, pixel_digest=None))
    query = sa.select(deliveries.c.route).where(
        equals_any(deliveries.c.latest_volume_id, volume_ids), deliveries.c.started_at.is_not(None)
    )
    return sorted(fetch_column(connection, query.distinct()))


def _cancel_deliveries(connection: Connection, volume_ids: Sequence[int], outcome: Outcome) -> None:
    """A running job is left to its worker, which finishes it or finds that the volume is gone."""
    is_pending = equals_any(deliveries.c.latest_volume_id, volume_ids) & deliveries.c.outcome.is_(None)
    queue.cancel_jobs(connection, fetch_column(connection, sa.select(deliveries.c.job_id).where(is_pending)))
    statement = deliveries.update().where(is_pending, deliveries.c.job_id.is_(None))
    execute_statement(connection, statement.values(**vars(outcome)))


def list_deliveries(
    connection: Connection,
    route: str | None,
    state: DeliveryState | None,
    limit: int | None,
) -> list[Delivery]:
    """The newest first."""
    query = """SELECT * FROM delivery_log WHERE route = coalesce(%s, route) AND state = coalesce(%s, state)
               ORDER BY delivery DESC LIMIT %s"""
    return connection.cursor(row_factory=class_row(Delivery)).execute(query, [route, state, limit]).fetchall()
