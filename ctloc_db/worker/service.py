"""The worker service: consumes jobs, renews their leases, and polls the configured sources."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path

from ctloc_db.arguments import PathLike
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import CtlocError, UsageError, describe_error
from ctloc_db.store import queue
from ctloc_db.worker.consumer import JobConsumer
from ctloc_db.worker.logs import log_event
from ctloc_db.workflows.ingest.inbox import Inbox
from ctloc_db.workflows.jobs import run
from ctloc_db.workflows.jobs.watch_directory import WatchedDirectory
from ctloc_db.workflows.jobs.watch_orthanc import OrthancFeed
from ctloc_db.workflows.routing.routes_file import Route, read_routes

_POLL_INTERVAL_S = 5.0
_MAINTENANCE_INTERVAL_S = 30.0
_MAX_BACKOFF_S = 60.0  # after an error
_MAX_POLL_TIME_FRACTION = 0.2  # of the elapsed time, per source


def run_worker(
    context: Context,
    *,
    watch: Sequence[PathLike],
    orthanc: Sequence[str],
    receive: str | int | None,
    allow: Sequence[str],
    inbox: Path,
    rtstruct_map: Mapping[str, str] | None,
    routes_file: str | None,
    settle_s: float,
    lease_s: float,
    until_idle: bool,
    stop: threading.Event,
) -> None:
    if not (0 <= settle_s <= 86_400 and 1 <= lease_s <= 3600):
        raise UsageError(
            f"`settle_s` must be from 0 to 86,400 and `lease_s` from 1 to 3,600, "
            f"not {settle_s} and {lease_s}."
        )
    if until_idle and (orthanc or receive is not None):
        raise UsageError("--until-idle cannot be combined with --orthanc or --receive.")
    if (receive is None) == bool(allow):
        raise UsageError("A receiver needs both --receive PORT and --allow AE_TITLE for each sender.")
    routes = {} if routes_file is None else read_routes(context, routes_file)
    _check_output_directories(routes.values(), [*watch, *[inbox] * (receive is not None)])
    PatientHasher(context, create=True)  # a worker without the database's key would fail every job

    def raise_if_stopped(task: str, done: int, total: int | None) -> None:
        if stop.is_set() and done != total:
            raise run.WorkerShutdown

    route_queues = list(map(queue.get_route_queue, routes))
    # Shutdown does not interrupt a delivery, since its destination would receive a part and then the whole.
    delivery_consumer = JobConsumer(Context(context.atlas, context.home), route_queues, routes, lease_s, stop)
    context = Context(context.atlas, context.home, raise_if_stopped)
    consumer, exit_event = JobConsumer(context, [queue.QUEUE], routes, lease_s, stop), threading.Event()
    directories = [WatchedDirectory(context, directory, settle_s, rtstruct_map) for directory in watch]
    feeds = [OrthancFeed(context, url, has_routes=bool(routes)) for url in orthanc]

    def maintain_leases() -> None:
        worker_ids = consumer.get_active_worker_ids() | delivery_consumer.get_active_worker_ids()
        for job_id in run.maintain_leases(context, worker_ids, lease_s):
            log_event("job_taken_over", logging.WARNING, job=job_id)

    def poll_directories() -> int:
        return sum(directory.poll_changes() for directory in directories)

    def stop_if_idle() -> None:
        is_idle = partial(run.is_idle, context, [queue.QUEUE, *route_queues], settle_s if watch else 0)
        if is_idle() and not poll_directories() and is_idle():
            stop.set()

    with ExitStack() as stack:
        stack.enter_context(_stop_on_signals(stop))
        if receive is not None:
            from ctloc_db.worker.cstore import Sender, parse_address, run_receiver

            address, senders = parse_address(receive), list(map(Sender.parse, allow))
            stack.enter_context(run_receiver(Inbox(context, inbox, settle_s), address, senders))
        run.enqueue_maintenance(context)
        # Lease renewal continues after `stop`, until the running job ends.
        stack.enter_context(
            _run_periodically("lease", maintain_leases, lease_s / 5, exit_event, has_fixed_interval=True)
        )
        stack.enter_context(
            _run_periodically(
                "upkeep", lambda: run.enqueue_maintenance(context), _MAINTENANCE_INTERVAL_S, stop
            )
        )
        poll_interval_s = min(_POLL_INTERVAL_S, max(settle_s / 2, 0.1))
        for feed in feeds if routes else ():
            with suppress(CtlocError):  # polling repeats the request, and logs the error
                feed.ensure_routing_start()
        sources: list[WatchedDirectory | OrthancFeed] = [*directories, *feeds]
        for source_number, source in enumerate(sources, 1):
            name = f"{'orthanc' if isinstance(source, OrthancFeed) else 'watch'} (source {source_number})"
            stack.enter_context(_run_periodically(name, source.poll_changes, poll_interval_s, stop))
        if until_idle:
            stack.enter_context(_run_periodically("idle", stop_if_idle, 0.1, stop))
        log_event("worker_started", routes=list(routes))
        _warn_of_other_routes(context, route_queues)
        if routes:
            stack.enter_context(_run_in_thread(delivery_consumer, stop))
        consumer.run()
    log_event("worker_stopped")


def _check_output_directories(routes: Iterable[Route], input_directories: Iterable[PathLike]) -> None:
    """Scans in a route's output directory are never routed, so it must not contain an input directory."""
    for route, directory in product(routes, input_directories):
        if isinstance(route.destination, Path) and Path(directory).resolve().is_relative_to(
            route.destination
        ):
            raise UsageError(
                f"In the routes file, routes.{route.name}.out: The directory must not be or contain "
                "a watched directory or the inbox, since its files would be indexed and delivered in a loop."
            )


def _warn_of_other_routes(context: Context, route_queues: Sequence[str]) -> None:
    with context.database.snapshot() as connection:
        job_count = queue.count_waiting_in_other_queues(connection, [queue.QUEUE, *route_queues])
    if job_count:
        message = "These deliveries wait for a worker whose routes file has their route"
        log_event("routes_missing", logging.WARNING, jobs=job_count, message=message)


@contextmanager
def _run_in_thread(consumer: JobConsumer, stop_event: threading.Event) -> Iterator[None]:
    """If `consumer` raises, the whole worker stops with that exception."""
    with ThreadPoolExecutor(1, "deliveries") as executor:
        future = executor.submit(consumer.run)
        future.add_done_callback(lambda _: stop_event.set())
        try:
            yield
        finally:
            stop_event.set()
        future.result()


@contextmanager
def _run_periodically(
    name: str,
    action: Callable[[], int | None],
    interval_s: float,
    stop_event: threading.Event,
    has_fixed_interval: bool = False,
) -> Iterator[None]:
    """Repeats `action` in a thread. Backs off if it is slow or fails, unless `has_fixed_interval`."""

    def run_loop() -> None:
        delay_s = 0.0
        while not stop_event.wait(delay_s):
            start_time = time.monotonic()
            try:
                if job_count := action():
                    log_event("jobs_queued", by=name, jobs=job_count)
                delay_s = (time.monotonic() - start_time) / _MAX_POLL_TIME_FRACTION
            except run.WorkerShutdown:
                return
            except Exception as error:
                reason, message = describe_error(error)
                log_event("check_failed", logging.WARNING, by=name, reason=reason, message=message)
                delay_s = min(2 * delay_s, _MAX_BACKOFF_S)
            delay_s = interval_s if has_fixed_interval else max(delay_s, interval_s)

    thread = threading.Thread(target=run_loop, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(timeout=5)  # an unresponsive server must not delay shutdown


@contextmanager
def _stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """The first signal sets `stop` for a graceful shutdown; a second goes to the previous handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGTERM, signal.SIGINT)
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            with suppress(TypeError):  # the handler was not installed from Python
                signal.signal(signal_number, handler)

    def handle_signal(*_: object) -> None:
        restore_handlers()
        threading.Thread(target=stop.set).start()  # the interrupted code may hold the event's lock

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
