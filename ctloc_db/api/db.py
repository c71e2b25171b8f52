"""`client.db`: database administration."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctloc_db.api.methods import Methods
from ctloc_db.arguments import PathLike, coerce_path
from ctloc_db.errors import CtlocError
from ctloc_db.results import Backup
from ctloc_db.store.psql import run_psql
from ctloc_db.workflows.startup import create_context, prepare_database

if TYPE_CHECKING:
    from sqlalchemy import Engine, Table


class DatabaseMethods(Methods):
    def url(self) -> str:
        """Returns the database's URL, for psql, pandas or Grafana."""
        # Reading an external server's URL must not create a schema there.
        if self._context.database.embedded:
            prepare_database(self._context)
        return self._context.database.url

    def engine(self) -> Engine:
        """Returns a SQLAlchemy engine, such as for `pandas.read_sql`. View names need no schema prefix."""
        from ctloc_db.store.engine import build_engine

        return build_engine(self._context.database)

    @property
    def views(self) -> Mapping[str, Table]:
        """The published views as SQLAlchemy tables, by name: `select(client.db.views["run_summary"])`."""
        from ctloc_db.store.engine import get_published_views

        return get_published_views(self._context.database)

    def status(self) -> dict[str, Any]:
        """Reports whether the server is running and what it stores, without starting it."""
        from ctloc_db.store.status import get_database_status

        server = self._context.database.embedded
        server_info: dict[str, Any] = (
            {"server": "embedded", "home": str(server.home)} if server else {"server": "external"}
        )
        if server and not server.is_running():
            return server_info | {"running": False}
        with self._context.database.snapshot() as connection:
            return server_info | {"running": True} | get_database_status(connection)

    def upgrade(self) -> dict[str, Any]:
        """Migrates the schema and loads a newer starter atlas, as `connect` does. Returns the status."""
        prepare_database(self._context)
        return self.status()

    def backup(self, file: PathLike) -> Backup:
        """Writes the whole database to a new file. Workers can keep running during the backup."""
        from ctloc_db.workflows.backup import create_backup

        return create_backup(self._context, Path(coerce_path(file, "The backup")))

    def restore(self, file: PathLike, *, replace: bool = False) -> Backup:
        """Restores a backup, or changes nothing if that fails. Overwriting existing data needs `replace`."""
        from ctloc_db.workflows.backup import restore_backup

        return restore_backup(self._context, Path(coerce_path(file, "The backup")), replace)

    def stop(self) -> None:
        """Stops the embedded server. The next call starts it again."""
        server = self._context.database.embedded
        if not server:
            raise CtlocError(
                "CTLOC_DATABASE_URL specifies an external server. ctloc stops only its embedded server."
            )
        self._context.database.close()
        server.stop()

    def psql(self, *arguments: str) -> int:
        """Runs psql in ctloc's schema, and returns its exit status."""
        self.url()  # initialises the embedded server
        return run_psql(self._context.database, arguments)


def get_database_methods() -> DatabaseMethods:
    """Returns `DatabaseMethods` without initialising the database, for inspecting or stopping it."""
    return DatabaseMethods(create_context())
