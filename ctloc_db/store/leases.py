"""Job leases: a worker owns a job while procrastinate receives that worker's heartbeats."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from procrastinate.connector import BaseConnector
from procrastinate.jobs import Status
from procrastinate.manager import JobManager
from psycopg.rows import dict_row
from sqlalchemy import func, select

from ctloc_db.store.database import Connection, acquire_lock
from ctloc_db.store.schema.jobs import job_reports
from ctloc_db.store.statements import execute_statement


class _TransactionConnector(BaseConnector):
    """Runs procrastinate's statements in ctloc's transaction. Only its `defer_job` accepts a connection."""

    def __init__(self, connection: Connection) -> None:
        self._cursor = connection.cursor(row_factory=dict_row)

    async def execute_query_async(self, query: str, **arguments: Any) -> None:
        self._cursor.execute(query, arguments)

    async def execute_query_all_async(self, query: str, **arguments: Any) -> list[dict[str, Any]]:
        return self._cursor.execute(query, arguments).fetchall()


def renew_lease(connection: Connection, worker_id: int) -> None:
    asyncio.run(JobManager(_TransactionConnector(connection)).update_heartbeat(worker_id))


def requeue_stalled_jobs(
    connection: Connection, lease_s: float, get_max_attempts: Callable[[str], int], reason: str, message: str
) -> list[int]:
    """Requeues the jobs whose lease has expired, or fails them after the last attempt. Returns their ids."""
    # Without the lock, a concurrent call could requeue a job that a worker has just fetched again.
    acquire_lock(connection, "taking over jobs")
    now, server_started_at = execute_statement(
        connection, select(func.now(), func.pg_postmaster_start_time())
    ).fetchall()[0]
    if now - server_started_at < timedelta(seconds=lease_s):
        return []  # no heartbeat could be recorded while the server was down
    manager, job_ids = JobManager(_TransactionConnector(connection)), []
    for job in asyncio.run(manager.get_stalled_jobs(seconds_since_heartbeat=lease_s)):
        assert job.id is not None
        asyncio.run(
            manager.retry_job(job, retry_at=now)
            if job.attempts + 1 < get_max_attempts(job.task_name)
            else manager.finish_job(job, Status.FAILED, delete_job=False)
        )
        update_report = job_reports.update().filter_by(job_id=job.id)
        execute_statement(connection, update_report.values(ended_at=now, reason=reason, message=message))
        job_ids.append(job.id)
    return job_ids
