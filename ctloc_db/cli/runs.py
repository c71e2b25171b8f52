"""`ctloc runs`, and the display of a run's metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctloc_db.cli.output import AsCsv, AsJson, Format, print_rows, print_stderr, print_table, select_format
from ctloc_db.cli.session import open_client
from ctloc_db.errors import UsageError

if TYPE_CHECKING:
    from ctloc_db import Client

app = typer.Typer(no_args_is_help=True, help="List, show, compare and delete stored evaluation runs.")

_MAIN_SETTINGS = ("descriptor", "components", "k1", "k2", "m", "robust")
_COMPARISON_COLUMNS = (
    "context",
    "apart",
    "patients",
    "slices",
    "mean_a_mm",
    "mean_b_mm",
    "over_50_mm_a",
    "over_50_mm_b",
)

Rows = Sequence[dict[str, Any]]
Run = Annotated[int, typer.Argument(help="A run's number.")]
By = Annotated[
    str | None,
    typer.Option(metavar="GROUP", help="Break down by region, volume, manufacturer, thickness or labelling."),
]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Write all tables and plots as a page.")
]
Plot = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Plot the sweep, or else the error along the body (.svg, .png, .pdf)."),
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The run's first context if left out.")]
Limit = Annotated[int, typer.Option(help="The maximum number of rows, up to 100.")]


@dataclass(frozen=True)
class DisplayOptions:
    """Output options. Validated on construction, so that a usage error precedes a long evaluation."""

    output_format: Format
    by: str | None
    report: Path | None
    plot: Path | None

    def __post_init__(self) -> None:
        from ctloc_db.workflows.evaluation.stored_runs import check_breakdown

        check_breakdown(self.by)
        for path, suffixes in ((self.report, (".html", ".htm")), (self.plot, (".svg", ".png", ".pdf"))):
            if path and path.suffix.lower() not in suffixes:
                raise UsageError(f"The name {path} must end in {' or '.join(suffixes)}.")
            if path and (path.is_dir() or not path.parent.is_dir()):
                raise UsageError(f"Cannot write {path}: it must be a file in an existing directory.")

    def print_runs(self, client: Client, runs: Sequence[int], sources: Mapping[int, str]) -> None:
        """Prints one run or a sweep. Writes `report` and `plot` first, in case stdout is a closed pipe."""
        if self.report:
            self.report.write_text(client.runs.report(runs[0]), encoding="utf-8")
        if self.plot:
            plot_name = client.runs.plots(runs[0])[0]
            self.plot.write_bytes(client.runs.plot(runs[0], plot_name, self.plot.suffix[1:].lower()))
        if len(runs) > 1 and not self.by:
            rows = client.runs.sweep(runs[0])
        else:
            rows = [row for run in runs for row in client.runs.summary(run, self.by)]
        if self.by == "volume" and sources:
            rows = [row | {"source": sources[row["scan"]]} for row in rows]
        first_run = client.runs.get(runs[0])
        if self.output_format == "table":
            self._print_tables(client, first_run, len(runs), rows)
        else:
            print_rows(({"model": first_run["model"]} | row for row in rows), self.output_format)

    def _print_tables(self, client: Client, run: dict[str, Any], run_count: int, rows: Rows) -> None:
        from ctloc_db.workflows.evaluation.tables import describe_run, format_rows, pivot_phase_confusion

        sections = {"": [row for row in rows if not row["apart"]]}
        if run_count == 1 and not self.by:
            labelling_rows = client.runs.summary(run["run"], "labelling")
            sections["Only the slices between landmarks:"] = [
                row for row in labelling_rows if row.pop("between_landmarks") and not row["apart"]
            ]
            sections["Organs:"] = [row for row in client.runs.organs(run["run"]) if not row["apart"]]
            sections["Contrast phases, as volumes by label and prediction:"] = pivot_phase_confusion(
                row for row in client.runs.phases(run["run"]) if not row["apart"]
            )
        sections["Volumes reported apart:"] = [row for row in rows if row["apart"]]
        subject = f"Run {run['run']}" if run_count == 1 else f"A sweep of {run_count} runs"
        print(f"{subject}: {describe_run(run)}")
        for heading, section_rows in sections.items():
            if section_rows:
                print(f"\n{heading}".rstrip())
                print_table(format_rows(section_rows, ["apart", "run"] if run_count == 1 else ["apart"]))


@app.command("list")
def list_runs(as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """List the stored runs."""
    from ctloc_db.workflows.evaluation.tables import describe_run, format_settings

    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        runs = client.runs.list()
    rows = (
        {
            "run": run["run"],
            "date": f"{run['created_at']:%Y-%m-%d %H:%M}",
            "what": describe_run(run),
            "settings": format_settings(run, run["swept"] or _MAIN_SETTINGS),
        }
        for run in runs
    )
    print_rows(runs if output_format == "json" else rows, output_format)


@app.command()
def show(
    run: Run,
    by: By = None,
    report: Report = None,
    plot: Plot = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Show a run's metrics."""
    display = DisplayOptions(select_format(as_json, as_csv), by, report, plot)
    with open_client() as client:
        display.print_runs(client, [run], {})


@app.command()
def organs(run: Run, as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """Show the errors of the organs' ends, and how often each verdict was right."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        if not (rows := client.runs.organs(run)):
            print_stderr(
                f"Run {run} scored no organ. That needs organ labels, and a model that finds organs."
            )
        _print_metrics(rows, output_format)


@app.command()
def phases(run: Run, as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """Show how many volumes of each labelled contrast phase got each answer."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        if not (rows := client.runs.phases(run)):
            print_stderr(f"Run {run} scored no contrast phase. That needs phase labels.")
        _print_metrics(rows, output_format)


@app.command()
def compare(run_a: Run, run_b: Run, as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """Compare two runs on the slices that both located, and show which is better."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        if not (rows := client.runs.compare(run_a, run_b)):
            raise UsageError("RUN_A and RUN_B must be different runs with located slices in common.")
    if output_format != "table":
        print_rows(rows, output_format)
        return
    _print_metrics([{name: row[name] for name in _COMPARISON_COLUMNS} for row in rows], output_format)
    print()
    for row in rows:
        print(_format_verdict(row))


def _format_verdict(row: dict[str, Any]) -> str:
    subject = row["context"] + (", apart" if row["apart"] else "")
    better_run = {"a is better": row["run_a"], "b is better": row["run_b"]}.get(row["verdict"])
    verdict = row["verdict"] if better_run is None else f"run {better_run} is better"
    change = (
        f"From run {row['run_a']} to {row['run_b']} the mean error changes by {row['difference_mm']:+.1f} mm"
    )
    if row["difference_low_mm"] is not None:
        change += (
            f" (95% interval by patient: {row['difference_low_mm']:+.1f} to {row['difference_high_mm']:+.1f})"
        )
    return f"{subject}: {verdict}. {change}."


@app.command()
def worst(
    run: Run, context: Context = None, limit: Limit = 20, as_json: AsJson = False, as_csv: AsCsv = False
) -> None:
    """List the slices with the largest errors, and their neighbours."""
    with open_client() as client:
        _print_metrics(client.runs.worst(run, context, limit), select_format(as_json, as_csv))


@app.command()
def suspects(
    run: Run, context: Context = None, limit: Limit = 20, as_json: AsJson = False, as_csv: AsCsv = False
) -> None:
    """List the volumes whose labels agree least with the others', to find bad annotations."""
    with open_client() as client:
        _print_metrics(client.runs.suspects(run, context, limit), select_format(as_json, as_csv))


@app.command()
def delete(runs: Annotated[list[int], typer.Argument(help="The runs' numbers.")]) -> None:
    """Delete runs with their predictions."""
    with open_client() as client:
        client.runs.delete(*runs)


def _print_metrics(rows: Rows, output_format: Format) -> None:
    from ctloc_db.workflows.evaluation.tables import format_rows

    print_rows(format_rows(rows) if output_format == "table" else rows, output_format)
