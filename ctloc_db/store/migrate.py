"""Migrates a database to the schema that this release requires."""

from pathlib import Path

import psycopg

from ctloc_db.errors import CtlocError
from ctloc_db.store import definitions
from ctloc_db.store.database import SCHEMA, UTF8_HINT, Connection, Database

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# Inside the package in a wheel; beside it in a checkout.
MIGRATIONS = (
    _PACKAGE_DIRECTORY / "migrations"
    if (_PACKAGE_DIRECTORY / "migrations").is_dir()
    else _PACKAGE_DIRECTORY.parent / "migrations"
)
_MIN_PGVECTOR_VERSION = (0, 8)


def get_latest_revision() -> str:
    """Reads the revision from the file names, so that a normal startup need not import alembic."""
    return max(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def get_stored_revision(connection: Connection) -> str | None:
    if not connection.execute(f"SELECT to_regclass('{SCHEMA}.alembic_version')").fetchall()[0][0]:
        return None
    return connection.execute("SELECT max(version_num) FROM alembic_version").fetchall()[0][0]


def get_pgvector_version(connection: Connection) -> tuple[int, ...]:
    """Empty if the extension is not installed in this database."""
    row = connection.execute("SELECT extversion FROM pg_extension WHERE extname = 'vector'").fetchone()
    return tuple(int(part) for part in row[0].split(".")[:3] if part.isdigit()) if row else ()


def ensure_schema(database: Database) -> None:
    with database.snapshot() as connection:
        revision = get_stored_revision(connection)
        if revision == get_latest_revision() and definitions.has_current_definitions(connection, revision):
            return
    if revision and revision > get_latest_revision():
        raise CtlocError(
            f"A newer ctloc has upgraded this database (schema {revision}; this release knows "
            f"{get_latest_revision()}). Upgrade ctloc on this machine."
        )
    upgrade_schema(database)


def is_view_only_role(connection: Connection) -> bool:
    """Whether the role, like `ctloc_reader`, can neither check nor migrate the schema."""
    query = f"SELECT NOT has_table_privilege(to_regclass('{SCHEMA}.alembic_version'), 'SELECT')"
    return bool(connection.execute(query).fetchall()[0][0])


def upgrade_schema(database: Database, revision: str = "head") -> None:
    """The migrations and the current definitions commit in one transaction."""
    from alembic import command
    from alembic.config import Config
    from sqlalchemy.exc import DBAPIError

    with database.advisory_lock("migrating"):
        with database.transaction() as connection:
            _prepare_database(connection)
        database.close()  # the idle connections have not registered pgvector's types
        config = Config(attributes={"database": database})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        try:
            command.upgrade(config, revision)
        except DBAPIError as error:
            raise error.orig or error from None


def _prepare_database(connection: Connection) -> None:
    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8" and get_stored_revision(connection) is None:  # existing data stays accessible
        raise CtlocError(f"This database's encoding is {encoding}. {UTF8_HINT}")
    if not get_pgvector_version(connection):
        try:
            connection.execute("CREATE EXTENSION vector SCHEMA public")
        except psycopg.errors.ReadOnlySqlTransaction:
            raise
        except psycopg.Error as error:
            raise CtlocError(
                f"This database lacks pgvector ({error.diag.message_primary}). Install pgvector on the "
                "server, and have an administrator run CREATE EXTENSION vector."
            ) from error
    if get_pgvector_version(connection) < _MIN_PGVECTOR_VERSION:
        raise CtlocError(
            "ctloc needs pgvector 0.8 or newer. Upgrade it, then run ALTER EXTENSION vector UPDATE."
        )
    # IF NOT EXISTS would require the CREATE privilege even if the schema exists.
    if not connection.execute("SELECT to_regnamespace(%s)", [SCHEMA]).fetchall()[0][0]:
        connection.execute(f"CREATE SCHEMA {SCHEMA}")
