"""Runs one job, and records its outcome. Every job is idempotent."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from ctloc_db.catalog.context import Context
from ctloc_db.errors import CtlocError, Reason, RefusalError, UnavailableError, UsageError, describe_error
from ctloc_db.imaging.read import read_scans_or_skip
from ctloc_db.imaging.volume import Volume
from ctloc_db.results import Ingested, Kind
from ctloc_db.store import leases, queue, reindex
from ctloc_db.store.queue import Inputs
from ctloc_db.workflows.ingest.add import add_scans, read_scans_to_add
from ctloc_db.workflows.ingest.inbox import delete_forgotten
from ctloc_db.workflows.ingest.index import index_scans
from ctloc_db.workflows.ingest.superseded_jobs import close_superseded_jobs
from ctloc_db.workflows.jobs.arrivals import resolve_arrival
from ctloc_db.workflows.jobs.index_job import FilesNotSettledError, index_or_split
from ctloc_db.workflows.jobs.watch_directory import read_watched_scans
from ctloc_db.workflows.jobs.watched_labels import add_watched_scans
from ctloc_db.workflows.locate.locate import REFUSAL_MESSAGES
from ctloc_db.workflows.models import apply
from ctloc_db.workflows.models.fit import fit_model
from ctloc_db.workflows.routing.deliver import run_delivery
from ctloc_db.workflows.routing.dispatch import queue_deliveries
from ctloc_db.workflows.routing.routes_file import Route

MAX_ATTEMPTS = 10
MAX_DELIVERY_ATTEMPTS = 300  # three days, so that a destination may be down for a weekend
DONE_JOB_RETENTION = timedelta(days=30)
_MAX_OUTCOMES = 100
_QUOTED_CELL_PATTERN = re.compile(r"""(?<=Unknown landmark) (['"]).*\1""")
_TRANSIENT_REASONS = (Reason.UNAVAILABLE, Reason.INTERNAL_ERROR)


class WorkerShutdown(BaseException):
    """Interrupts a long job when its worker stops. `except Exception` does not catch it."""


@dataclass(frozen=True)
class JobReport:
    """Contains no path or header value, so that it may be logged."""

    failed: bool = False
    is_transient: bool = False  # a retry may succeed
    reason: str | None = None
    message: str | None = None
    volumes: tuple[int, ...] = ()


def run_job(context: Context, job_id: int, kind: Kind, routes: Mapping[str, Route]) -> JobReport:
    with context.database.transaction() as connection:
        inputs = queue.start_job(connection, job_id)
    if inputs is None:
        return JobReport()
    outcomes: Counter[tuple[str, Reason | None, str | None]] = Counter()
    volume_ids, failed_files, report, has_usable_result = (
        queue.list_volume_ids(inputs),
        [],
        JobReport(),
        False,
    )
    try:
        for result in _run_handler(context, kind, {**inputs, "job": job_id}, routes) or ():
            outcomes[result.status, result.reason, result.message] += 1
            has_usable_result = has_usable_result or result.status != "skipped"
            if result.volume:
                volume_ids.append(result.volume)
            if result.failed:
                failed_files += _list_failed_files(result, inputs)
            if _get_severity(result_report := _build_result_report(result)) > _get_severity(report):
                report = result_report
    except WorkerShutdown:
        with context.database.transaction() as connection:
            queue.discount_attempt(connection, job_id)
        raise
    except FilesNotSettledError:
        with context.database.transaction() as connection:
            queue.discount_attempt(connection, job_id)
            queue.delete_waiting_duplicates(connection, job_id)
        raise
    except Exception as error:
        report = _build_error_report(error, kind)
    if has_usable_result and not report.failed and report.reason not in REFUSAL_MESSAGES:
        report = JobReport()  # a skipped localizer next to a stored scan is not reported
    volume_ids = list(dict.fromkeys(volume_ids))
    outcome_rows = [
        {"status": status, "reason": reason, "message": message, "count": count}
        for (status, reason, message), count in outcomes.most_common(_MAX_OUTCOMES)
    ]
    with context.database.transaction() as connection:
        queue.write_report(connection, job_id, report.reason, report.message, outcome_rows, volume_ids)
        if has_usable_result and not report.failed:
            queue.drop_inputs(connection, job_id)
        else:
            failed_files = list(dict.fromkeys(failed_files))[:_MAX_OUTCOMES]
            queue.write_inputs(connection, job_id, {**inputs, "failed_files": failed_files})
    return replace(report, volumes=tuple(volume_ids))


def _run_handler(
    context: Context, kind: Kind, inputs: Inputs, routes: Mapping[str, Route]
) -> Iterable[Ingested] | None:
    if kind == "deliver":
        run_delivery(context, routes[inputs["route"]], inputs["job"])
        return None
    if routes and kind in ("index", "add") and (arrival := resolve_arrival(context, inputs)):
        hook = partial(queue_deliveries, routes.values(), arrival)
        context = Context(context.atlas, context.home, context.progress, hook)
    return _JOB_HANDLERS[kind](context, inputs)


def get_max_attempts(kind: str) -> int:
    return MAX_DELIVERY_ATTEMPTS if kind == "deliver" else MAX_ATTEMPTS


def maintain_leases(context: Context, worker_ids: Iterable[int], lease_s: float) -> list[int]:
    """Renews the leases of `worker_ids`, and requeues the jobs of workers whose lease has expired.

    procrastinate stops its heartbeats on shutdown or connection loss, although the job keeps running.
    """
    for worker_id in worker_ids:
        with context.database.transaction() as connection:
            leases.renew_lease(connection, worker_id)
    with context.database.transaction() as connection:
        message = "Its worker stopped responding; it may have been killed, or run out of memory"
        return leases.requeue_stalled_jobs(connection, lease_s, get_max_attempts, Reason.UNAVAILABLE, message)


def enqueue_maintenance(context: Context) -> None:
    """Queues the maintenance jobs that the database's state requires, whichever process caused it."""
    delete_forgotten(context)
    with context.database.transaction() as connection:
        queue.clear_jobs(connection, ["done"], DONE_JOB_RETENTION)
        if reindex.find_bloated_partitions(connection):
            queue.enqueue_job(connection, "tidy", {}, unless=["running"])
        if apply.is_apply_pending(context, connection) and not queue.has_unfinished_job(connection, "apply"):
            queue.enqueue_job(connection, "apply", {})


def is_idle(context: Context, queues: Sequence[str], horizon_s: float) -> bool:
    with context.database.snapshot() as connection:
        return queue.is_idle(connection, queues, timedelta(seconds=horizon_s))


def _run_add_job(context: Context, inputs: Inputs) -> Iterable[Ingested]:
    annotations: dict[str, Any] = {
        name: annotation if isinstance(annotation, str) else dict(annotation)
        for name, annotation in inputs["annotations"].items()
    }
    if inputs.get("watched"):
        scans = read_watched_scans(context, inputs["path"], **annotations)
        added = add_watched_scans(context, scans, annotations.get("segmentation"))
    else:
        added = add_scans(context, read_scans_to_add(context, inputs["path"], **annotations))
    results = list(map(_redact_cells, close_superseded_jobs(context, added, annotations, inputs["job"])))
    yield from results
    added_ids = {result.volume for result in results if result.ok}
    if inputs.get("watched") and (context.database_atlas.has_model() or not added_ids):
        # Series without usable annotations still belong in the archive.
        archive_results = index_scans(
            context, (scan for scan in read_scans_or_skip(inputs["path"]) if isinstance(scan, Volume))
        )
        yield from (result for result in archive_results if result.volume not in added_ids)


def _redact_cells(result: Ingested) -> Ingested:
    """Removes quoted cells: a misaligned table can have a patient's name in its landmark column."""
    return replace(result, message=result.message and _QUOTED_CELL_PATTERN.sub("", result.message))


def _run_fit_job(context: Context, inputs: Inputs) -> None:
    fit_model(context, inputs["name"], inputs["like"], inputs["changes"])
    enqueue_maintenance(context)


def _run_apply_job(context: Context, inputs: Inputs) -> None:
    """Processes one batch and queues the next, so that new scans do not wait for the whole archive."""
    model, includes_all = context.get_model(), inputs.get("everything", False)
    after_id = inputs["after"] if inputs.get("model") == model.id else 0
    last_id = apply.apply_to_batch(context, model, after_id, Counter(), everything=includes_all)
    if last_id is not None:
        with context.database.transaction() as connection:
            queue.enqueue_job(
                connection, "apply", {"model": model.id, "after": last_id, "everything": includes_all}
            )


def _run_reindex_job(context: Context, inputs: Inputs) -> None:
    reindex.reindex_bloated_partitions(context.database)


_JOB_HANDLERS: dict[Kind, Callable[[Context, Inputs], Iterable[Ingested] | None]] = {
    "index": index_or_split,
    "add": _run_add_job,
    "fit": _run_fit_job,
    "apply": _run_apply_job,
    "tidy": _run_reindex_job,
}


def _build_result_report(result: Ingested) -> JobReport:
    # A volume that cannot be located is stored with its reason, and a retry would change nothing.
    has_failed = result.failed and result.status != "refused"
    return JobReport(has_failed, result.reason in _TRANSIENT_REASONS, result.reason, result.message)


def _list_failed_files(result: Ingested, inputs: Inputs) -> list[str]:
    if result.files or result.reason != Reason.BAD_ANNOTATION:
        return list(result.files)
    return [
        path
        for path in inputs.get("annotations", {}).values()
        if isinstance(path, str) and Path(path).is_file()
    ]


def _get_severity(report: JobReport) -> tuple[bool, bool, bool]:
    return report.is_transient, report.failed, report.reason is not None


def _build_error_report(error: Exception, kind: Kind) -> JobReport:
    if isinstance(error, CtlocError) and not isinstance(error, RefusalError | UnavailableError):
        # A missing model or key can be fixed before a retry; a refit's invalid settings cannot.
        return JobReport(True, kind != "fit" and not isinstance(error, UsageError), None, str(error))
    reason, message = describe_error(error)
    return JobReport(True, reason in _TRANSIENT_REASONS, reason, message)
