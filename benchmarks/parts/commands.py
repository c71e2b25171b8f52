"""The common commands and methods, each on a small and a large input. `maintenance` has the others."""

from collections.abc import Callable
from functools import partial

from benchmarks.bench import Bench, print_header, print_row, time_once_ms
from benchmarks.synthetic.scenarios import Scenario, open_scenario
from ctloc_db import Client

PATIENT_ID = "patient-0"  # of the scan and its prior

Case = tuple[list[object] | None, Callable[[Client], object] | None]
"""A command's arguments, and the same job through the library."""


def measure(bench: Bench) -> None:
    columns: list[dict[str, float]] = []
    for large in (False, True):
        with open_scenario(bench, large) as scenario:
            commands = {
                name: arguments for name, (arguments, _) in _list_cases(scenario).items() if arguments
            }
            columns.append(
                {
                    name: bench.run_command(scenario.database, *arguments).ms
                    for name, arguments in commands.items()
                }
            )
        with open_scenario(bench, large) as scenario, bench.connect(scenario.database) as client:
            client.locate(
                scenario.prior, plot=scenario.output_directory / "first.png"
            )  # loads the model and matplotlib
            methods = {name: method for name, (_, method) in _list_cases(scenario).items() if method}
            columns.append({name: time_once_ms(partial(method, client)) for name, method in methods.items()})
    print_header(
        "Commands and methods (ms)",
        "job",
        *(f"{a}, {b}" for a in ("small", "large") for b in ("command", "method")),
    )
    for name in _list_cases(scenario):
        print_row(name, *(column.get(name, "") for column in columns))


def _list_cases(scenario: Scenario) -> dict[str, Case]:
    """In dependency order: a case may use what an earlier one stored."""
    scan, prior, volume, out = scenario.scan, scenario.prior, scenario.volume, scenario.output_directory
    return {
        "--help": (["--help"], None),
        "locate": (["locate", scan, "--json"], lambda c: c.locate(scan)),
        "locate --each-slice": (["locate", scan, "--each-slice"], lambda c: c.locate(scan, each_slice=True)),
        "locate --plot": (
            ["locate", scan, "--plot", out / "a.png"],
            lambda c: c.locate(scan, plot=out / "a.png"),
        ),
        "index": (["index", scan], lambda c: c.index(scan)),
        "index, unchanged": (["index", scan], lambda c: c.index(scan)),
        "index, the prior of 60 slices": (["index", prior], lambda c: c.index(prior)),
        "index --queue": (["index", prior, "--queue"], lambda c: c.index(prior, queue=True)),
        "volumes": (["volumes", "--json"], lambda c: c.volumes()),
        "find, all matches": (["find", "--covers", "t12:l3", "--json"], lambda c: c.find("t12:l3")),
        "find --like": (["find", "--like", volume], lambda c: c.find(like=volume)),
        "find, its counts": (None, lambda c: c.count_unjudged("liver", phase="arterial")),
        "organs": (["organs"], lambda c: c.organs()),
        "audit": (["audit", "--json"], lambda c: c.audit()),
        "audit --by, two volumes": (
            ["audit", "--patient", PATIENT_ID, "--by", "Manufacturer"],
            lambda c: c.summarise_audit("Manufacturer", patient=PATIENT_ID),
        ),
        "review": (["review", "--json"], lambda c: c.review()),
        "review --qc, two volumes": (
            ["review", "--patient", PATIENT_ID, "--qc", out / "qc"],
            lambda c: c.review(patient=PATIENT_ID, qc=out / "qc"),
        ),
        "correct": (["correct", volume, "--shift", "up"], lambda c: c.correct(volume, shift="up")),
        "correct --undo": (["correct", volume, "--undo"], lambda c: c.correct(volume, undo=True)),
        "priors": (
            ["priors", volume, "--undated", "--later"],
            lambda c: c.priors(volume, undated=True, later=True),
        ),
        "routes test": (
            ["routes", "test", out / "routes.toml"],
            lambda c: c.routes.test(out / "routes.toml"),
        ),
        "routes log": (["routes", "log"], lambda c: c.routes.log()),
        "align, files": (["align", scan, prior, "--json"], lambda c: c.align(scan, prior)),
        "align, stored": (["align", volume, volume + 1, "--json"], lambda c: c.align(volume, volume + 1)),
        "fetch --range": (
            ["fetch", volume, "--range", "t12:l1", "--out", out / "range"],
            lambda c: c.fetch(volume, range="t12:l1", out=out / "range"),
        ),
        "fetch --like, as NIfTI": (
            ["fetch", volume, "--like", prior / "0005.dcm", "--format", "nifti", "--out", out / "like"],
            lambda c: c.fetch(volume, like=prior / "0005.dcm", format="nifti", out=out / "like"),
        ),
        "fetch --all": (
            ["fetch", volume, "--all", "--out", out / "all"],
            lambda c: c.fetch(volume, all=True, out=out / "all"),
        ),
        "fetch --layout nnunet": (
            ["fetch", volume, "--range", "lungs", "--layout", "nnunet", "--out", out / "nnunet"],
            lambda c: c.fetch(volume, range="lungs", layout="nnunet", out=out / "nnunet"),
        ),
        "open_volume, and read a slice": (None, lambda c: c.open_volume(volume).read_grid([0])),
        "stored_location": (None, lambda c: c.stored_location(volume)),
        "view, and a section": (None, lambda c: c.view(volume).section("coronal", None, 0)),
        "evaluate --landmarks": (
            ["evaluate", "--landmarks", scenario.table],
            lambda c: c.evaluate(landmarks=scenario.table),
        ),
        "add": (["add", "--landmarks", scenario.table], lambda c: c.add(landmarks=scenario.table)),
        "model list": (["model", "list"], lambda c: c.model.list()),
        "model fit --queue": (["model", "fit", "--queue"], lambda c: c.model.queue_fit()),
        "model apply --queue": (["model", "apply", "--queue"], lambda c: c.model.queue_apply()),
        "runs list": (["runs", "list"], lambda c: c.runs.list()),
        "runs show": (["runs", "show", 1], lambda c: c.runs.summary(1)),
        "runs show --by volume": (
            ["runs", "show", 1, "--by", "volume"],
            lambda c: c.runs.summary(1, "volume"),
        ),
        "runs show --plot": (
            ["runs", "show", 1, "--plot", out / "run.svg"],
            lambda c: c.runs.plot(1, "along-body"),
        ),
        "runs show --report": (["runs", "show", 1, "--report", out / "run.html"], lambda c: c.runs.report(1)),
        "runs.get, .plots and .sweep": (None, lambda c: (c.runs.get(1), c.runs.plots(1), c.runs.sweep(1))),
        "runs compare": (["runs", "compare", 1, 2], lambda c: c.runs.compare(1, 2)),
        "runs worst": (["runs", "worst", 1], lambda c: c.runs.worst(1)),
        "runs suspects": (["runs", "suspects", 1], lambda c: c.runs.suspects(1)),
        "runs delete": (["runs", "delete", 2], lambda c: c.runs.delete(2)),
        "jobs list": (["jobs", "list"], lambda c: c.jobs.list()),
        "jobs summary": (["jobs", "summary"], lambda c: c.jobs.summary()),
        "jobs show": (["jobs", "show", 1], lambda c: c.jobs.show(1)),
        "jobs retry": (["jobs", "retry"], lambda c: c.jobs.retry()),
        "jobs clear --waiting": (["jobs", "clear", "--waiting"], lambda c: c.jobs.clear(waiting=True)),
        "db status": (["db", "status"], lambda c: c.db.status()),
        "db url": (["db", "url"], lambda c: c.db.url()),
        "db psql": (["db", "psql", "--", "-c", "SELECT 1"], None),
        "db upgrade": (["db", "upgrade"], lambda c: c.db.upgrade()),
    }
