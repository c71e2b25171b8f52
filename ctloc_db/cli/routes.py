"""`ctloc routes`."""

from collections import Counter
from typing import Annotated, Literal

import typer

from ctloc_db.cli.output import AsCsv, AsJson, print_rows, print_stderr, select_format
from ctloc_db.cli.session import open_client

app = typer.Typer(no_args_is_help=True, help="Test a routes file, and list the deliveries of workers.")

_TABLE_LIMIT = 50

StateOption = Annotated[
    Literal["waiting", "running", "sent", "failed", "skipped", "cancelled"] | None,
    typer.Option(help="Only deliveries in this state."),
]
Limit = Annotated[
    int | None,
    typer.Option(min=0, help=f"The maximum number; 0 for all. Default: {_TABLE_LIMIT} in a table, else all."),
]


@app.command("test")
def test_routes(
    file: Annotated[str, typer.Argument(metavar="FILE.toml")], as_json: AsJson = False, as_csv: AsCsv = False
) -> None:
    """Show what would go where if the stored volumes arrived now. Sends nothing."""
    output_format = select_format(as_json, as_csv)
    with open_client() as client:
        plan = client.routes.test(file)
    columns = ("route", "destination", "volume", "slice_count", "summary", "reason", "location")
    print_rows(map(vars, plan), output_format, columns)
    counts = Counter(planned.route for planned in plan if not planned.reason)
    totals = ", ".join(f"{route} {count}" for route, count in counts.items()) or "none"
    print_stderr(f"The file is valid, and nothing was sent. Volumes that would be delivered: {totals}.")


@app.command("log")
def list_deliveries(
    route: Annotated[str | None, typer.Option(metavar="NAME", help="Only this route.")] = None,
    state: StateOption = None,
    limit: Limit = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List deliveries, the newest first."""
    output_format = select_format(as_json, as_csv)
    if limit is None and output_format == "table":
        limit = _TABLE_LIMIT
    with open_client() as client:
        deliveries = client.routes.log(route, state, limit or None)
    if output_format != "table":
        print_rows(map(vars, deliveries), output_format)
        return
    rows = [
        {
            "delivery": delivery.delivery,
            "queued": f"{delivery.queued_at.astimezone():%Y-%m-%d %H:%M:%S}",
            "route": delivery.route,
            "volume": delivery.volume,
            "state": delivery.state + " (resend)" * delivery.resend,
            "slices": delivery.slice_count,
            "attempts": delivery.attempts,
            "job": delivery.job,
            "message": delivery.message,
        }
        for delivery in deliveries
    ]
    print_rows(rows, output_format)
    if not rows:
        print_stderr("There are no such deliveries.")
