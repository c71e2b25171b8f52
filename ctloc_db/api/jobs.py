"""`client.jobs`: the queue."""

from ctloc_db.api.methods import Methods
from ctloc_db.results import Job, QueueSummary, State
from ctloc_db.store import queue


class QueueMethods(Methods):
    def summary(self) -> list[QueueSummary]:
        """Returns the queue's depth, throughput and failures for each kind of job."""
        with self._context.database.snapshot() as connection:
            return queue.get_queue_summary(connection)

    def show(self, job: int) -> Job:
        from ctloc_db.workflows.jobs.inspect import get_job

        return get_job(self._context, job)

    def retry(self, *jobs: int) -> list[int]:
        """Retries `jobs` now; by default, all jobs that failed or are backing off. Returns their ids."""
        from ctloc_db.workflows.jobs.inspect import retry_jobs

        return retry_jobs(self._context, jobs)

    def clear(self, *, failed: bool = False, waiting: bool = False) -> int:
        """Removes completed jobs, and optionally `failed` and `waiting` jobs. Returns the number removed."""
        is_selected: dict[State, bool] = {"done": True, "failed": failed, "waiting": waiting}
        with self._context.database.transaction() as connection:
            return queue.clear_jobs(connection, [state for state in is_selected if is_selected[state]])

    def list(self, state: State | None = None, limit: int | None = 50) -> list[Job]:
        """Lists jobs, the newest first. `state` is "waiting", "running", "done" or "failed"."""
        from ctloc_db.workflows.jobs.inspect import list_jobs

        return list_jobs(self._context, state, limit)
