"""`ctloc db`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctloc_db.cli.output import AsJson, escape_unprintable, print_rows, print_stderr
from ctloc_db.cli.session import open_client

if TYPE_CHECKING:
    from ctloc_db.api.db import DatabaseMethods

app = typer.Typer(no_args_is_help=True, help="Connect to, inspect, stop, upgrade or back up the database.")


@app.command()
def url() -> None:
    """Print the database's URL, starting the embedded server if necessary."""
    print(_get_database().url())


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def psql(context: typer.Context) -> None:
    """Run psql on the database. Further arguments go to psql: ctloc db psql -c 'TABLE models'"""
    raise typer.Exit(min(abs(_get_database().psql(*context.args)), 1))


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show whether the server is running and what it stores, without starting it."""
    _print_status(_get_database().status(), as_json)


@app.command()
def stop() -> None:
    """Stop the embedded server. The next command starts it again."""
    _get_database().stop()


@app.command()
def upgrade(as_json: AsJson = False) -> None:
    """Migrate the schema and load a newer starter atlas now, rather than on next use."""
    with open_client() as client:
        _print_status(client.db.status(), as_json)


@app.command()
def backup(file: Annotated[str, typer.Argument(metavar="FILE", help="A new file.")]) -> None:
    """Write the whole database to one file."""
    result = _get_database().backup(file)
    print(escape_unprintable(f"Wrote {result.file} ({result.size / 1e6:.1f} MB)."))
    print_stderr("\n".join(result.notes))


@app.command()
def restore(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file from `ctloc db backup`.")],
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the existing data.")] = False,
) -> None:
    """Restore a backup. If the restore fails, nothing changes."""
    result = (database := _get_database()).restore(file, replace=replace)
    database_status = database.status()
    atlas_count, archive_count = database_status["atlas_volumes"], database_status["archive_volumes"]
    print(f"Restored {atlas_count} atlas and {archive_count} archive volumes.")
    print_stderr("\n".join(result.notes))


def _get_database() -> DatabaseMethods:
    from ctloc_db.api.db import get_database_methods

    return get_database_methods()


def _print_status(database_status: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_rows([database_status], "json")
        return
    for name, value in database_status.items():
        text = ("yes" if value else "no") if isinstance(value, bool) else str(value)
        print(f"{name.replace('_', ' '):16} {escape_unprintable(text)}")
