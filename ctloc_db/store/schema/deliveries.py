"""The deliveries of the worker's routes. A row outlives its job and its volume, and holds no destination."""

from sqlalchemy import BigInteger, Boolean, Column, DateTime, ForeignKey, Identity, Integer, Table, Text, func

from ctloc_db.store.schema.base import metadata

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("route", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("volume_id", BigInteger, nullable=False),
    Column("latest_volume_id", BigInteger, nullable=False, index=True),  # follows a series that is replaced
    Column("volume_slice_count", Integer, nullable=False),
    Column("series_uid", Text),  # null after `forget`, as is `pixel_digest`
    Column("pixel_digest", Text, index=True),
    Column("resend", Boolean, nullable=False),
    Column("job_id", BigInteger, ForeignKey("procrastinate_jobs.id", ondelete="SET NULL"), index=True),
    Column("outcome", Text),  # null while the job determines the state
    Column("reason", Text),
    Column("message", Text),
    Column("slice_count", Integer),
    Column("attempts", Integer, nullable=False, server_default="0"),
    Column("queued_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("started_at", DateTime(timezone=True)),  # of the first attempt that is not known to have failed
    Column("sent_at", DateTime(timezone=True)),
)
