"""Jobs in procrastinate's tables, without arguments: inputs contain paths, so `job_inputs` stores them.

ctloc writes to `procrastinate_jobs` directly only where procrastinate has no API: to reschedule a job,
to reduce its attempt count, to close it, and to delete selected jobs.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from psycopg.rows import class_row
from psycopg.types.json import Json, Jsonb
from sqlalchemy import Text, any_, cast, exists, func, literal_column, select

from ctloc_db.results import Job, Kind, QueueSummary, State
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.jobs import job_inputs, job_reports
from ctloc_db.store.schema.jobs import procrastinate_jobs as jobs
from ctloc_db.store.schema.volumes import volumes
from ctloc_db.store.statements import equals_any, execute_statement, fetch_column, fetch_scalar

Inputs = Mapping[str, Any]

QUEUE = "ctloc"
_STATUS_BY_STATE = {"waiting": "todo", "running": "doing", "done": "succeeded", "failed": "failed"}
# Users wait for `add` and `fit` jobs, and the indexing backlog can last days.
_PRIORITY_BY_KIND = {"add": 1, "fit": 1}
# SQL literals, so that a prepared statement can use procrastinate's partial indexes.
_IS_WAITING, _IS_RUNNING = (jobs.c.status == literal_column(status) for status in ("'todo'", "'doing'"))
_IS_RETRYABLE = (jobs.c.status == "failed") | (_IS_WAITING & (jobs.c.attempts > 0))


def enqueue_job(
    connection: Connection,
    kind: Kind,
    inputs: Inputs,
    *,
    delay_s: float = 0,
    unless: Sequence[State] = (),
    route: str | None = None,
) -> int:
    """Returns the new job's id, or that of a duplicate that is waiting or in a state in `unless`.

    The jobs of a `route` run one at a time, and only on workers that have that route.
    """
    inputs_json = json.dumps(inputs, sort_keys=True)
    digest = hashlib.sha256(f"{kind} {inputs_json}".encode()).hexdigest()
    due_at = fetch_scalar(connection, select(func.now())) + timedelta(seconds=delay_s)
    statuses = [_STATUS_BY_STATE[state] for state in ("waiting", *unless)]
    duplicates = (
        select(jobs.c.id).join(job_inputs).where(job_inputs.c.digest == digest, jobs.c.status.in_(statuses))
    )
    # The row lock prevents workers from fetching the duplicate until this transaction commits.
    if job_id := fetch_scalar(connection, duplicates.limit(1).with_for_update(of=jobs)):
        reschedule = (
            jobs.update().filter_by(id=job_id, attempts=0).where(_IS_WAITING, jobs.c.scheduled_at > due_at)
        )
        execute_statement(connection, reschedule.values(scheduled_at=due_at))
        return job_id
    job_id = _defer_job(connection, kind, due_at if delay_s else None, route)
    execute_statement(
        connection, job_reports.insert().values(job_id=job_id, volume_ids=list_volume_ids(inputs))
    )
    execute_statement(
        connection,
        job_inputs.insert().values(job_id=job_id, digest=digest, inputs=Json(inputs_json, dumps=str)),
    )
    return job_id


def list_volume_ids(inputs: Inputs) -> list[int]:
    """The volumes that a job is known to concern before it runs."""
    return [inputs["volume"]] if "volume" in inputs else []


def get_route_queue(route: str) -> str:
    return f"route {route}"


def _defer_job(connection: Connection, kind: Kind, due_at: datetime | None, route: str | None) -> int:
    import procrastinate  # imported lazily, since most commands only read the queue

    job = procrastinate.jobs.Job(
        queue=get_route_queue(route) if route else QUEUE,
        task_name=kind,
        priority=_PRIORITY_BY_KIND.get(kind, 0),
        scheduled_at=due_at,
        lock=route and get_route_queue(route),
        lock_mode="mutex",  # a job that is backing off does not hold the lock
        queueing_lock=None,
    )
    manager = procrastinate.manager.JobManager(procrastinate.SyncPsycopgConnector())
    try:
        job_id = manager.defer_job(job, connection=connection).id
    except procrastinate.exceptions.ConnectorException as error:
        raise error.__cause__ or error from None
    assert job_id is not None
    return job_id


def start_job(connection: Connection, job_id: int) -> Inputs | None:
    """The job's inputs, plus `tried` on a retry. None if an attempt succeeded but its status was lost."""
    statement = job_reports.update().filter_by(job_id=job_id).values(started_at=func.now())
    last_ended_at = fetch_scalar(connection, statement.returning(job_reports.c.ended_at))
    inputs = get_job_inputs(connection, [job_id]).get(job_id)
    if inputs is None or inputs.get("finished"):
        return None
    return {**inputs, "tried": True} if last_ended_at else inputs


def get_job_inputs(connection: Connection, job_ids: Sequence[int]) -> dict[int, Inputs]:
    query = select(job_inputs.c.job_id, job_inputs.c.inputs).where(equals_any(job_inputs.c.job_id, job_ids))
    return dict(execute_statement(connection, query).fetchall())


def write_report(
    connection: Connection,
    job_id: int,
    reason: str | None,
    message: str | None,
    outcomes: Sequence[Mapping[str, Any]],
    volume_ids: Sequence[int],
) -> None:
    statement = job_reports.update().values(
        ended_at=func.now(),
        reason=reason,
        message=message,
        outcomes=Jsonb(outcomes),
        volume_ids=list(volume_ids),
    )
    execute_statement(connection, statement.filter_by(job_id=job_id))


def write_inputs(connection: Connection, job_id: int, inputs: Inputs) -> None:
    statement = job_inputs.update().values(inputs=Json(json.dumps(inputs, sort_keys=True), dumps=str))
    execute_statement(connection, statement.filter_by(job_id=job_id))


def drop_inputs(connection: Connection, job_id: int) -> None:
    """Keeps only the `path`, which `jobs` lists. The job then neither runs nor counts as a duplicate."""
    path = get_job_inputs(connection, [job_id]).get(job_id, {}).get("path")
    write_inputs(connection, job_id, {"finished": True, "path": path})
    execute_statement(connection, job_inputs.update().filter_by(job_id=job_id).values(digest=""))


def list_retryable_jobs(connection: Connection, kind: Kind) -> list[tuple[int, Inputs, list[int]]]:
    """The id, inputs and volume ids of each failed or backing-off job of `kind`."""
    query = select(jobs.c.id, job_inputs.c.inputs, job_reports.c.volume_ids).select_from(
        jobs.join(job_inputs).join(job_reports)
    )
    return execute_statement(connection, query.where(_IS_RETRYABLE, jobs.c.task_name == kind)).fetchall()


def close_job(connection: Connection, job_id: int, reason: str, message: str) -> None:
    """Marks a failed or backing-off job as done without running it."""
    statement = jobs.update().filter_by(id=job_id).where(_IS_RETRYABLE).values(status="succeeded")
    if execute_statement(connection, statement).rowcount:
        report = job_reports.update().values(ended_at=func.now(), reason=reason, message=message)
        execute_statement(connection, report.filter_by(job_id=job_id))
        drop_inputs(connection, job_id)


def discount_attempt(connection: Connection, job_id: int) -> None:
    execute_statement(connection, jobs.update().filter_by(id=job_id).values(attempts=jobs.c.attempts - 1))


def delete_waiting_duplicates(connection: Connection, job_id: int) -> None:
    """For a running job that will run again: `enqueue_job` merges only with jobs that are waiting."""
    digest = select(job_inputs.c.digest).filter_by(job_id=job_id).scalar_subquery().correlate(None)
    duplicates = select(job_inputs.c.job_id).where(
        job_inputs.c.digest == digest, job_inputs.c.job_id != job_id
    )
    execute_statement(connection, jobs.delete().where(_IS_WAITING, jobs.c.id.in_(duplicates)))


def cancel_jobs(connection: Connection, job_ids: Sequence[int]) -> None:
    """Deletes the jobs that are not running."""
    execute_statement(connection, jobs.delete().where(equals_any(jobs.c.id, job_ids), ~_IS_RUNNING))


def is_idle(connection: Connection, queues: Sequence[str], horizon: timedelta) -> bool:
    """Whether no job in `queues` is running, due, or due for its first attempt within `horizon`."""
    due_at, is_in_queues = func.coalesce(jobs.c.scheduled_at, func.now()), jobs.c.queue_name.in_(queues)
    is_due = (due_at <= func.now()) | ((jobs.c.attempts == 0) & (due_at <= func.now() + horizon))
    return not fetch_scalar(
        connection,
        select(exists().where(_IS_RUNNING, is_in_queues) | exists().where(_IS_WAITING, is_due, is_in_queues)),
    )


def count_waiting_in_other_queues(connection: Connection, queues: Sequence[str]) -> int:
    query = select(func.count()).select_from(jobs).where(_IS_WAITING, jobs.c.queue_name.not_in(queues))
    return fetch_scalar(connection, query)


def get_queued_at(connection: Connection, job_id: int) -> datetime:
    return fetch_scalar(connection, select(job_reports.c.queued_at).filter_by(job_id=job_id))


def has_unfinished_job(connection: Connection, kind: Kind) -> bool:
    return fetch_scalar(
        connection, select(exists().where(_IS_WAITING | _IS_RUNNING, jobs.c.task_name == kind))
    )


def list_jobs(connection: Connection, state: State | None, limit: int | None) -> list[Job]:
    """The newest first."""
    query = "SELECT * FROM job_log WHERE state = coalesce(%s, state) ORDER BY job DESC LIMIT %s"
    return connection.cursor(row_factory=class_row(Job)).execute(query, [state, limit]).fetchall()


def get_job(connection: Connection, job_id: int) -> Job | None:
    query = "SELECT * FROM job_log WHERE job = %s"
    return connection.cursor(row_factory=class_row(Job)).execute(query, [job_id]).fetchone()


def get_queue_summary(connection: Connection) -> list[QueueSummary]:
    query = "SELECT * FROM queue_summary ORDER BY kind"
    return connection.cursor(row_factory=class_row(QueueSummary)).execute(query).fetchall()


def retry_jobs(connection: Connection, job_ids: Sequence[int] | None) -> list[int]:
    """Makes failed and backing-off jobs due now, and resets their attempts. `job_ids=None` selects all."""
    statement = jobs.update().where(_IS_RETRYABLE, jobs.c.id == job_inputs.c.job_id)
    if job_ids is not None:
        statement = statement.where(equals_any(jobs.c.id, job_ids))
    reset_statement = statement.values(status="todo", attempts=0, scheduled_at=None)
    return sorted(fetch_column(connection, reset_statement.returning(jobs.c.id)))


def clear_jobs(connection: Connection, states: Sequence[State], older_than: timedelta = timedelta(0)) -> int:
    statement = jobs.delete().where(
        jobs.c.id == job_reports.c.job_id,
        jobs.c.status.in_([_STATUS_BY_STATE[state] for state in states]),
        func.coalesce(job_reports.c.ended_at, job_reports.c.queued_at) <= func.now() - older_than,
    )
    return execute_statement(connection, statement).rowcount


def forget_volumes(
    connection: Connection,
    volume_ids: Sequence[int],
    locations: Sequence[str],
    deleted_directories: Sequence[str],
) -> None:
    """Deletes ended jobs for `volume_ids` or `locations`, and waiting jobs for `deleted_directories`."""
    jobs_by_volume = select(job_reports.c.job_id).where(job_reports.c.volume_ids.op("&&")(list(volume_ids)))
    # Compared as JSON, since a path need not be Unicode.
    path = func.substring(cast(job_inputs.c.inputs, Text), r'"path": ("(?:[^"\\]|\\.)*")', type_=Text)
    jobs_by_path = select(job_inputs.c.job_id).where(
        equals_any(path, map(json.dumps, [*locations, *deleted_directories]))
    )
    obsolete_jobs = select(job_inputs.c.job_id).where(equals_any(path, map(json.dumps, deleted_directories)))
    execute_statement(connection, jobs.delete().where(jobs.c.status == "todo", jobs.c.id.in_(obsolete_jobs)))
    has_ended = jobs.c.status.in_(["succeeded", "failed"])
    execute_statement(
        connection, jobs.delete().where(has_ended, jobs.c.id.in_(jobs_by_volume.union(jobs_by_path)))
    )
    # A done job with no stored volume, such as one that split a directory, may be of any patient.
    has_volume = exists().where(volumes.c.id == any_(job_reports.c.volume_ids))
    unattributed_jobs = select(jobs.c.id).join(job_reports).where(jobs.c.status == "succeeded", ~has_volume)
    execute_statement(connection, job_inputs.delete().where(job_inputs.c.job_id.in_(unattributed_jobs)))
