"""`ctloc jobs`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ctloc_db.cli.output import AsCsv, AsJson, escape_unprintable, print_rows, print_table, select_format
from ctloc_db.cli.session import open_client

if TYPE_CHECKING:
    from ctloc_db.results import Job

app = typer.Typer(help="List, inspect and retry queued jobs. With no subcommand, list them.")

StateOption = Annotated[
    Literal["waiting", "running", "done", "failed"] | None, typer.Option(help="Only jobs in this state.")
]
Limit = Annotated[int, typer.Option(min=0, help="The maximum number of jobs; 0 for all.")]


@app.callback(invoke_without_command=True)
def _list_jobs_by_default(
    context: typer.Context,
    state: StateOption = None,
    limit: Limit = 50,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    if not context.invoked_subcommand:
        list_jobs(state, limit, as_json, as_csv)


@app.command("list")
def list_jobs(
    state: StateOption = None, limit: Limit = 50, as_json: AsJson = False, as_csv: AsCsv = False
) -> None:
    """List jobs, the newest first."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        jobs = client.jobs.list(state, limit or None)
    print_rows(
        map(vars if output_format == "json" else _flatten_job, jobs),
        output_format,
        ("job", "kind", "state", "attempts", "volumes", "reason", "source"),
    )


@app.command()
def summary(as_json: AsJson = False, as_csv: AsCsv = False) -> None:
    """Show the queue's depth, throughput and failures."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        print_rows(map(vars, client.jobs.summary()), output_format)


@app.command()
def show(job: int, as_json: AsJson = False) -> None:
    """Show a job's state and outcomes."""
    with open_client() as client:
        job_info = client.jobs.show(job)
    if as_json:
        print_rows([vars(job_info)], "json")
        return
    for name, value in _flatten_job(job_info).items():
        if value not in (None, ""):
            print(escape_unprintable(f"{name}: {value}"))
    print_table(
        [
            {name: outcome[name] for name in ("count", "status", "reason", "message")}
            for outcome in job_info.outcomes
        ]
    )


@app.command()
def retry(
    ids: Annotated[
        list[int] | None,
        typer.Argument(metavar="[JOB]...", help="By default, all failed or backing-off jobs."),
    ] = None,
) -> None:
    """Retry failed jobs."""
    with open_client() as client:
        print(f"Jobs queued again: {len(client.jobs.retry(*ids or ()))}")


@app.command()
def clear(
    failed: Annotated[bool, typer.Option("--failed", help="Also remove failed jobs.")] = False,
    waiting: Annotated[bool, typer.Option("--waiting", help="Also cancel waiting jobs.")] = False,
) -> None:
    """Remove completed jobs."""
    with open_client() as client:
        print(f"Jobs removed: {client.jobs.clear(failed=failed, waiting=waiting)}")


def _flatten_job(job: Job) -> dict[str, Any]:
    volumes = " ".join(map(str, job.volumes[:5])) + (" ..." if len(job.volumes) > 5 else "")
    text_fields = {"volumes": volumes, "files": "; ".join(job.files)}
    return {name: value for name, value in vars(job).items() if name != "outcomes"} | text_fields
