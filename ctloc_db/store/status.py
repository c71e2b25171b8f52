"""A database's versions, size and volume counts."""

from typing import Any

from sqlalchemy import func, select

from ctloc_db.store.database import Connection
from ctloc_db.store.migrate import get_latest_revision, get_pgvector_version, get_stored_revision
from ctloc_db.store.schema.volumes import volumes
from ctloc_db.store.statements import execute_statement


def get_database_status(connection: Connection) -> dict[str, Any]:
    version, is_replica, size_bytes = connection.execute(
        "SELECT current_setting('server_version'), pg_is_in_recovery(), pg_database_size(current_database())"
    ).fetchall()[0]
    status = {
        "postgresql": version,
        "pgvector": ".".join(map(str, get_pgvector_version(connection))) or None,
        "replica": is_replica,
        "size_mb": round(size_bytes / 1e6, 1),
        "schema": get_stored_revision(connection),
        "schema_needed": get_latest_revision(),
    }
    if status["schema"] == status["schema_needed"]:
        counts = dict(
            execute_statement(
                connection, select(volumes.c.role, func.count()).group_by(volumes.c.role)
            ).fetchall()
        )
        status |= {f"{role}_volumes": counts.get(role, 0) for role in ("atlas", "archive")}
    return status
