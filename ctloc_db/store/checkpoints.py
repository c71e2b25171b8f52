"""The checkpoint up to which each watched directory and change feed has been queued."""

from collections.abc import Sequence

from sqlalchemy import select

from ctloc_db.store.database import Connection
from ctloc_db.store.schema.jobs import followed
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement


def get_checkpoints(connection: Connection, names: Sequence[str]) -> dict[str, str]:
    query = select(*followed.c["name", "mark"]).where(equals_any(followed.c.name, names))
    return dict(execute_statement(connection, query).fetchall())


def update_checkpoint(connection: Connection, name: str, old_value: str | None, new_value: str) -> bool:
    """Compare-and-set. Returns False if another worker has already replaced `old_value`."""
    return bool(
        execute_statement(
            connection, build_upsert(followed, followed.c.mark == old_value, name=name, mark=new_value)
        ).rowcount
    )


def write_checkpoint(connection: Connection, name: str, value: str) -> None:
    execute_statement(connection, build_upsert(followed, name=name, mark=value))
