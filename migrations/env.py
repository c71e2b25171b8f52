"""Runs alembic on the database that `ctloc_db.store.migrate` passes, or else on the default database."""

import re

from alembic import context

from ctloc_db.store.database import SCHEMA
from ctloc_db.store.definitions import apply_definitions
from ctloc_db.store.engine import build_engine
from ctloc_db.store.migrate import get_latest_revision
from ctloc_db.store.schema import metadata
from ctloc_db.workflows.startup import create_context

# Tables created by alembic, by procrastinate, and for each model.
UNDECLARED_TABLE_PATTERN = re.compile(r"alembic_version|procrastinate_.*|(atlas|archive)_vectors_\d+")


def is_declared(schema_item, name, item_type, *_):
    return item_type != "table" or not UNDECLARED_TABLE_PATTERN.fullmatch(name)


def assign_revision_id(context, revision, scripts):
    scripts[0].rev_id = f"{int(get_latest_revision()) + 1:04d}"


database = context.config.attributes.get("database") or create_context().database
with build_engine(database).begin() as connection:
    context.configure(
        connection=connection,
        version_table_schema=SCHEMA,
        target_metadata=metadata,
        include_object=is_declared,
        compare_server_default=True,
        process_revision_directives=assign_revision_id,
    )
    context.run_migrations()
    migration = context.get_context()
    # `alembic revision` and `alembic check` have no destination, and must change nothing.
    if migration.opts.get("destination_rev") and migration.get_current_revision() == get_latest_revision():
        apply_definitions(connection.connection.driver_connection, get_latest_revision())
