"""Job inputs and reports, which extend procrastinate's queue, and the checkpoints of watched sources."""

from typing import Any

from sqlalchemy import ARRAY, BigInteger, Column, DateTime, ForeignKey, Integer, Table, Text, func
from sqlalchemy.dialects.postgresql import ENUM, JSON, JSONB

from ctloc_db.store.schema.base import metadata

procrastinate_jobs = Table(  # owned by procrastinate; declares only the columns that ctloc uses
    "procrastinate_jobs",
    metadata,
    Column("id", BigInteger, primary_key=True),
    Column("queue_name", Text),
    Column("task_name", Text),
    Column("status", ENUM("todo", "doing", "succeeded", "failed", name="procrastinate_job_status")),
    Column("scheduled_at", DateTime(timezone=True)),
    Column("attempts", Integer),
)


def _make_job_key_column() -> Column[Any]:
    return Column(
        "job_id", BigInteger, ForeignKey("procrastinate_jobs.id", ondelete="CASCADE"), primary_key=True
    )


job_inputs = Table(  # contains paths, so no view exposes it
    "job_inputs",
    metadata,
    _make_job_key_column(),
    Column("digest", Text, nullable=False, index=True),  # identifies duplicate jobs
    Column("inputs", JSON, nullable=False),
)

job_reports = Table(
    "job_reports",
    metadata,
    _make_job_key_column(),
    Column("queued_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("started_at", DateTime(timezone=True)),
    Column("ended_at", DateTime(timezone=True), index=True),
    Column("reason", Text),
    Column("message", Text),
    Column("outcomes", JSONB, nullable=False, server_default="[]"),
    Column("volume_ids", ARRAY(BigInteger), nullable=False, server_default="{}"),
)

followed = Table(  # the checkpoint of each watched directory and change feed
    "followed",
    metadata,
    Column("name", Text, primary_key=True),  # a keyed hash
    Column("mark", Text, nullable=False),
)
