"""`client.runs`: stored evaluation runs."""

from ctloc_db.api.methods import Methods
from ctloc_db.store import analytics, runs
from ctloc_db.store.analytics import Row
from ctloc_db.workflows.evaluation.stored_runs import (
    check_breakdown,
    find_run,
    open_run,
    validate_context,
    validate_limit,
)

Rows = list[Row]
PlotNames = list[str]


class RunMethods(Methods):
    """Rows are dicts with the columns of the views in `docs/analytics.md`."""

    def list(self) -> Rows:
        with self._context.database.snapshot() as connection:
            return analytics.list_runs(connection)

    def get(self, run: int) -> Row:
        """Returns a run's method, model and settings."""
        with open_run(self._context, run) as (_, run_row):
            return run_row

    def summary(self, run: int, by: str | None = None) -> Rows:
        """Returns a row for each context, optionally split `by` a group.

        The groups are "region", "volume", "manufacturer", "thickness" and "labelling".
        """
        check_breakdown(by)
        with open_run(self._context, run) as (connection, _):
            return analytics.get_summary(connection, run, by)

    def organs(self, run: int) -> Rows:
        """Returns the errors of organ ends and verdicts: a row for each context and organ, plus totals."""
        with open_run(self._context, run) as (connection, _):
            return analytics.get_organ_summary(connection, run)

    def phases(self, run: int) -> Rows:
        """Returns the number of volumes for each pair of a labelled and a predicted contrast phase."""
        with open_run(self._context, run) as (connection, _):
            return analytics.get_phase_confusion(connection, run)

    def sweep(self, run: int) -> Rows:
        """Returns the summaries of the runs in this run's sweep, if it has one."""
        with open_run(self._context, run) as (connection, run_row):
            return analytics.get_sweep_summaries(connection, run_row["sweep"])

    def compare(self, run_a: int, run_b: int) -> Rows:
        """Compares two runs on the slices that both located."""
        self.get(run_b)
        with open_run(self._context, run_a) as (connection, _):
            return analytics.compare_runs(connection, run_a, run_b)

    def worst(self, run: int, context: str | None = None, limit: int = 20) -> Rows:
        """Lists the slices with the largest errors, and their neighbours. `context` defaults to the first."""
        with open_run(self._context, run) as (connection, run_row):
            return analytics.list_worst_slices(
                connection, run, validate_context(run_row, context), validate_limit(limit)
            )

    def suspects(self, run: int, context: str | None = None, limit: int = 20) -> Rows:
        """Lists the volumes whose labels agree least with the others'."""
        with open_run(self._context, run) as (connection, run_row):
            return analytics.list_suspect_volumes(
                connection, run, validate_context(run_row, context), validate_limit(limit)
            )

    def plots(self, run: int) -> PlotNames:
        """Lists the names that `plot` accepts for this run, the most informative first."""
        from ctloc_db.workflows.evaluation.plots import list_plots

        return list_plots(self.get(run))

    def plot(self, run: int, name: str, format: str = "svg") -> bytes:
        """Renders the plot "sweep", "along-body" or "predicted" as "svg", "png" or "pdf"."""
        from ctloc_db.workflows.evaluation.plots import render_plot

        with open_run(self._context, run) as (connection, run_row):
            return render_plot(connection, run_row, name, format)

    def report(self, run: int) -> str:
        """Returns the run's report as a self-contained HTML page."""
        from ctloc_db.workflows.evaluation.report import render_report

        with open_run(self._context, run) as (connection, run_row):
            return render_report(connection, run_row)

    def delete(self, *run_ids: int) -> None:
        """Deletes all of `run_ids`, or none if any run does not exist."""
        with self._context.database.transaction() as connection:
            runs.delete_runs(connection, [find_run(connection, run)["run"] for run in run_ids])
