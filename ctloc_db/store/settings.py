"""The key-value table `settings`. Plain SQL, since `locate` reads it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctloc_db.store.database import Connection


def get_setting(connection: Connection, name: str) -> str | None:
    row = connection.execute("SELECT value FROM settings WHERE name = %s", [name]).fetchone()
    return row[0] if row else None


def set_setting(connection: Connection, name: str, value: str) -> None:
    connection.execute(
        """INSERT INTO settings (name, value) VALUES (%s, %s)
           ON CONFLICT (name) DO UPDATE SET value = excluded.value""",
        [name, value],
    )


def set_default_setting(connection: Connection, name: str, value: str) -> str | None:
    """Inserts `value` unless `name` is already set. Returns the stored value."""
    connection.execute(
        "INSERT INTO settings (name, value) VALUES (%s, %s) ON CONFLICT DO NOTHING", [name, value]
    )
    return get_setting(connection, name)


def is_replica(connection: Connection) -> bool:
    return bool(connection.execute("SELECT pg_is_in_recovery()").fetchall()[0][0])
