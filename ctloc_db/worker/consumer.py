"""Consumes jobs from procrastinate's queue, and reconnects after database restarts."""

import asyncio
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import procrastinate
import psycopg
from procrastinate.exceptions import ProcrastinateException
from procrastinate.jobs import Job

from ctloc_db.catalog.context import Context
from ctloc_db.errors import UnavailableError, describe_error
from ctloc_db.results import Kind
from ctloc_db.store.database import SCHEMA, SESSION_SETTINGS
from ctloc_db.store.queue import QUEUE, get_route_queue
from ctloc_db.worker.logs import log_event
from ctloc_db.workflows.jobs.index_job import FilesNotSettledError
from ctloc_db.workflows.jobs.run import JobReport, WorkerShutdown, get_max_attempts, run_job
from ctloc_db.workflows.routing.routes_file import Route

_POLL_INTERVAL_S = 1.0  # NOTIFY covers new jobs only, not due or requeued ones
_RECONNECT_DELAY_S = 1.0
_MAX_BACKOFF_S = 3600
_MAX_DELIVERY_BACKOFF_S = 900
# With a short timeout, the first worker to reconnect after an outage would deregister the others.
_STALLED_WORKER_TIMEOUT_S = 86_400


class _JobFailedError(Exception):
    """Signals failure to procrastinate, with no details that could leak into a log."""

    def __init__(self, retry_in_s: float | None) -> None:
        self.retry_in_s = retry_in_s


class _ExplicitRetryStrategy(procrastinate.BaseRetryStrategy):
    def get_retry_decision(self, *, exception: BaseException, job: Job) -> procrastinate.RetryDecision | None:
        if isinstance(exception, _JobFailedError) and exception.retry_in_s is not None:
            return procrastinate.RetryDecision(
                retry_at=datetime.now(UTC) + timedelta(seconds=exception.retry_in_s)
            )
        return None


class _Connector(procrastinate.PsycopgConnector):
    """Flags failed writes. They can leave a job assigned to this worker, which must then register again."""

    has_failed = False

    async def execute_query_async(self, query: Any, **arguments: Any) -> None:
        try:
            await super().execute_query_async(query, **arguments)
        except ProcrastinateException:
            self.has_failed = True
            raise


async def _configure_connection(connection: psycopg.AsyncConnection[Any]) -> None:
    """Runs after connecting, since a pooler rejects settings in the startup message."""
    await connection.execute(f"SET search_path = {SCHEMA}; {SESSION_SETTINGS}")
    await connection.commit()


def _describe_connection_error(error: BaseException) -> str:
    """The first line of a connection error; only the type of other errors, which could quote a row."""
    while isinstance(error, ProcrastinateException) and error.__cause__:
        error = error.__cause__
    is_safe = isinstance(error, UnavailableError | psycopg.OperationalError)
    return str(error).partition("\n")[0] if is_safe else type(error).__name__


def compute_backoff_s(attempt_count: int, kind: str = "index") -> int | None:
    """The delay after `attempt_count` attempts, or None if that was the last attempt."""
    max_backoff_s = _MAX_DELIVERY_BACKOFF_S if kind == "deliver" else _MAX_BACKOFF_S
    return (
        min(2 * 3 ** (attempt_count - 1), max_backoff_s) if attempt_count < get_max_attempts(kind) else None
    )


class JobConsumer:
    """Runs as many jobs at a time as it has `queues`."""

    def __init__(
        self,
        context: Context,
        queues: Sequence[str],
        routes: Mapping[str, Route],
        lease_s: float,
        stop_event: threading.Event,
    ) -> None:
        self._context, self._queues, self._routes = context, queues, routes
        self._lease_s, self._stop_event = lease_s, stop_event
        self._running_jobs: dict[int, Job] = {}

    def get_active_worker_ids(self) -> set[int]:
        """procrastinate's worker id, while a job runs."""
        return {job.worker_id for job in self._running_jobs.copy().values() if job.worker_id is not None}

    def run(self) -> None:
        """Returns once `stop_event` is set and the current jobs have ended."""
        while not self._stop_event.is_set():
            try:
                self._context.database_atlas.has_model()  # starts the embedded server if it has stopped
                asyncio.run(self._consume_jobs())
            except (UnavailableError, ProcrastinateException, psycopg.Error) as error:
                log_event("database_lost", logging.WARNING, message=_describe_connection_error(error))
            self._stop_event.wait(_RECONNECT_DELAY_S)

    async def _consume_jobs(self) -> None:
        # A job whose final state could not be stored is requeued, so suppress asyncio's error log.
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
        # A thread for each job and one for DNS lookups. The default size depends on the core count.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(self._queues) + 1))
        connector = _Connector(
            conninfo=self._context.database.url,
            kwargs={"application_name": "ctloc worker", "connect_timeout": 10},
            configure=_configure_connection,
            min_size=1,
            max_size=2,
            timeout=5,
        )
        app = procrastinate.App(connector=connector)
        for kind in get_args(Kind):
            app.task(name=kind, queue=QUEUE, pass_context=True, retry=_ExplicitRetryStrategy())(self._run_job)
        async with app.open_async():
            worker = asyncio.create_task(
                app.run_worker_async(
                    queues=self._queues,
                    concurrency=len(self._queues),
                    fetch_job_polling_interval=_POLL_INTERVAL_S,
                    install_signal_handlers=False,
                    update_heartbeat_interval=self._lease_s / 5,
                    stalled_worker_timeout=_STALLED_WORKER_TIMEOUT_S,
                )
            )
            while not (self._stop_event.is_set() or worker.done() or connector.has_failed):
                await asyncio.wait([worker], timeout=0.1)
            worker.cancel()  # procrastinate lets the running job end first
            with suppress(asyncio.CancelledError):
                await worker

    def _run_job(self, context: procrastinate.JobContext) -> None:
        job, start_time = context.job, time.monotonic()
        assert job.id is not None
        job_fields = {"job": job.id, "kind": job.task_name, "attempt": job.attempts + 1}
        job_fields["route"] = next(
            (name for name in self._routes if job.queue == get_route_queue(name)), None
        )
        log_event("job_started", **job_fields)
        self._running_jobs[job.id] = job
        try:
            report = run_job(self._context, job.id, job.task_name, self._routes)  # type: ignore[arg-type]
        except WorkerShutdown:
            log_event("job_put_back", **job_fields)
            raise _JobFailedError(retry_in_s=0) from None
        except FilesNotSettledError as error:
            log_event("job_put_back", **job_fields, retry_in_s=error.delay_s)
            raise _JobFailedError(error.delay_s) from None
        except Exception as error:  # even the report could not be stored
            report = JobReport(True, True, *describe_error(error))
        finally:
            del self._running_jobs[job.id]
        # The shutdown signal may also have killed the decoder processes, so such a failure is transient.
        is_transient = report.is_transient or (report.failed and self._stop_event.is_set())
        retry_in_s = compute_backoff_s(job.attempts + 1, job.task_name) if is_transient else None
        event = "job_done" if not report.failed else "job_failed" if retry_in_s is None else "job_postponed"
        log_event(
            event,
            logging.WARNING if report.failed else logging.INFO,
            **job_fields,
            seconds=round(time.monotonic() - start_time, 3),
            volumes=report.volumes[:20],
            reason=report.reason,
            message=report.message,
            retry_in_s=retry_in_s,
        )
        if report.failed:
            raise _JobFailedError(retry_in_s)
