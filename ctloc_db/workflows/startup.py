"""Opens a database for use: starts it, migrates it and loads the starter atlas, as far as needed."""

import os
from pathlib import Path

from ctloc_db import starter
from ctloc_db.catalog.context import Context, Progress
from ctloc_db.catalog.database_atlas import DatabaseAtlas
from ctloc_db.errors import UsageError
from ctloc_db.inference.model import BOOLEAN_WORDS
from ctloc_db.store import recheck, settings
from ctloc_db.store.database import Database
from ctloc_db.store.embedded import EmbeddedServer
from ctloc_db.store.embedded.home import get_default_home
from ctloc_db.store.migrate import ensure_schema, is_view_only_role

STARTER_SETTING = "starter"  # the loaded version, or `STARTER_EXCLUDED`
STARTER_EXCLUDED = "left-out"
_RECHECK_TIMEOUT_S = 10.0  # for each start; workers and `model apply` check the rest of a large archive


def create_context(
    url: str | None = None, home: str | os.PathLike[str] | None = None, progress: Progress | None = None
) -> Context:
    """Resolves the database from the arguments or the environment, without connecting."""
    directory = Path(home).expanduser().absolute() if home else get_default_home()
    if url := url or os.environ.get("CTLOC_DATABASE_URL", "").strip():
        database = Database(url.replace("postgresql+psycopg://", "postgresql://", 1))
    else:
        server = EmbeddedServer(directory)
        database = Database(server.url, server)
    return Context(DatabaseAtlas(database), directory, progress)


def prepare_database(context: Context, with_starter: bool | None = None) -> None:
    """If `with_starter` is None, uses CTLOC_STARTER, else the stored setting, else True."""
    if with_starter is None:
        with_starter = _read_starter_variable()
    with context.database.snapshot() as connection:
        if is_view_only_role(connection):
            return
    ensure_schema(context.database)
    _ensure_starter(context, with_starter)
    with context.database.snapshot() as connection:
        is_recheck_pending = recheck.is_pending(connection)
    if is_recheck_pending:
        from ctloc_db.workflows.models.recheck import recheck_archive

        recheck_archive(context, _RECHECK_TIMEOUT_S)


def _ensure_starter(context: Context, with_starter: bool | None) -> None:
    if _is_starter_current(context, with_starter):
        return
    with context.database.advisory_lock("loading the starter atlas"):
        if _is_starter_current(context, with_starter):
            return
        from ctloc_db.store import volumes

        if with_starter is not False:
            from ctloc_db.inference.atlas_file import read_atlas
            from ctloc_db.workflows.exchange.install import install_atlas

            install_atlas(context, read_atlas(starter.ATLAS), "starter", switch=True)
        with context.database.transaction() as connection:
            settings.set_setting(
                connection,
                STARTER_SETTING,
                STARTER_EXCLUDED if with_starter is False else str(starter.VERSION),
            )
            volumes.analyse_tables(connection)


def _is_starter_current(context: Context, with_starter: bool | None) -> bool:
    with context.database.snapshot() as connection:
        loaded_version = settings.get_setting(connection, STARTER_SETTING)
        if loaded_version is None:
            return False
        if loaded_version == STARTER_EXCLUDED:
            return not with_starter
        # A replica waits until the newer atlas is installed on its primary.
        return (
            with_starter is False or int(loaded_version) >= starter.VERSION or settings.is_replica(connection)
        )


def _read_starter_variable() -> bool | None:
    value = os.environ.get("CTLOC_STARTER", "").strip().lower()
    try:
        return BOOLEAN_WORDS[value] if value else None
    except KeyError:
        raise UsageError("CTLOC_STARTER must be 0 or 1.") from None
