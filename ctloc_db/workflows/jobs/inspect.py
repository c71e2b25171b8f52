"""Lists jobs and their outcomes, and retries failed jobs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ctloc_db.catalog.context import Context
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.results import Job, State
from ctloc_db.store import queue
from ctloc_db.store.database import ID_RANGE, Connection


def list_jobs(context: Context, state: State | None, limit: int | None) -> list[Job]:
    if state not in (None, *get_args(State)):
        raise UsageError(f"`state` must be one of {', '.join(get_args(State))}.")
    if limit is not None and not 0 < limit < 2**31:
        raise UsageError(f"`limit` must be from 1 to {2**31 - 1:,}, not {limit}.")
    with context.database.snapshot() as connection:
        return _attach_sources(connection, queue.list_jobs(connection, state, limit))


def get_job(context: Context, job_id: int) -> Job:
    with context.database.snapshot() as connection:
        if not (int(job_id) in ID_RANGE and (job := queue.get_job(connection, job_id))):
            raise CtlocError(f"There is no job {job_id}. `ctloc jobs` lists them.")
        return _attach_sources(connection, [job])[0]


def retry_jobs(context: Context, job_ids: Sequence[int]) -> list[int]:
    for job in (get_job(context, job_id) for job_id in job_ids):
        if job.state not in ("failed", "waiting"):
            raise CtlocError(f"Job {job.job} is {job.state}; only a failed job can be retried.")
    with context.database.transaction() as connection:
        return queue.retry_jobs(connection, job_ids or None)


def _attach_sources(connection: Connection, jobs: list[Job]) -> list[Job]:
    inputs = queue.get_job_inputs(connection, [job.job for job in jobs])
    return [
        replace(job, source=job_inputs.get("path"), files=job_inputs.get("failed_files", []))
        for job in jobs
        for job_inputs in [inputs.get(job.job, {})]
    ]
