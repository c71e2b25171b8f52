"""`ctloc evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from ctloc_db.cli import runs
from ctloc_db.cli.options import Changes, Steps, parse_changes
from ctloc_db.cli.output import AsCsv, AsJson, print_stderr, select_format
from ctloc_db.cli.session import format_failure, open_client
from ctloc_db.errors import CtlocError, UsageError


def evaluate(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to test, or to take the settings from.")
    ] = None,
    landmarks: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Use this table's scans. They do not join the atlas."),
    ] = None,
    organs: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="The organ ends of those scans, to be scored too.")
    ] = None,
    phases: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Their contrast phases, to be scored too.")
    ] = None,
    folds: Annotated[
        str | None,
        typer.Option(metavar="N|all", help="Cross-validate in N folds (5), or in one for each patient."),
    ] = None,
    changes: Changes = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUES", help="Try m=0..10, k2=1,3,5 or weighting=all. Repeatable."),
    ] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Score only slice, 5-slices, 30-mm, 100-mm or volume. Repeatable."),
    ] = None,
    apart: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Report scans with matching names separately. Repeatable."),
    ] = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train a new network for each fold.")] = False,
    steps: Steps = None,
    networks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cache the folds' networks in this directory.")
    ] = None,
    by: runs.By = None,
    report: runs.Report = None,
    plot: runs.Plot = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Measure errors on patients that the model has not seen, and store the run.

    With --landmarks alone, test a stored model on those scans. Otherwise cross-validate by patient.

    Try: ctloc evaluate --model paper --sweep k2=1,3,5 --report report.html
    """
    display = runs.DisplayOptions(select_format(as_json, as_csv), by, report, plot)
    settings, sweep_values = parse_changes(changes), _parse_sweep(sweep or [])
    with open_client() as client:
        evaluation = client.evaluate(
            model,
            landmarks=landmarks,
            organs=organs,
            phases=phases,
            folds=folds,
            settings=settings,
            sweep=sweep_values,
            contexts=context or (),
            apart=apart or (),
            retrain=retrain,
            steps=steps,
            networks=networks,
        )
        for result in evaluation.left_out:
            print_stderr(f"{result.source}: {format_failure(result)}")
        for note in evaluation.notes:
            print_stderr(note)
        if not evaluation.runs:
            raise CtlocError("No scan could be scored.")
        display.print_runs(client, evaluation.runs, evaluation.sources)
    if any(result.failed for result in evaluation.left_out):
        raise typer.Exit(1)


def _parse_sweep(arguments: list[str]) -> dict[str, str]:
    sweep: dict[str, str] = {}
    for name, separator, values in (argument.partition("=") for argument in arguments):
        if not separator:
            raise UsageError("--sweep requires NAME=VALUES, such as --sweep m=0..10.")
        sweep[name] = f"{sweep.get(name, '')},{values}"
    return sweep
