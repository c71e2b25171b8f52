"""The cursor of the archive's padding check, set by migration 0011. Plain SQL, as `locate` reads it."""

from ctloc_db.store import settings
from ctloc_db.store.database import Connection

_CURSOR_SETTING = "recheck_max_volume_id"


def is_pending(connection: Connection) -> bool:
    """Whether unchecked volumes remain, and `connection` can write their results."""
    if settings.get_setting(connection, _CURSOR_SETTING) is None:
        return False
    query = """SELECT has_table_privilege('slices', 'INSERT') AND NOT pg_is_in_recovery()
                      AND NOT current_setting('default_transaction_read_only')::boolean"""
    return bool(connection.execute(query).fetchall()[0][0])


def pop_volume_id(connection: Connection) -> int | None:
    """Returns the next volume id, or None at the end. Advances the cursor and locks it until the commit."""
    cursor_row = connection.execute(
        "SELECT value FROM settings WHERE name = %s FOR UPDATE", [_CURSOR_SETTING]
    ).fetchone()
    if cursor_row is None:
        return None
    query = "SELECT max(id) FROM volumes WHERE id <= %s"
    volume_id: int | None = connection.execute(query, [int(cursor_row[0])]).fetchall()[0][0]
    if volume_id is None:
        connection.execute("DELETE FROM settings WHERE name = %s", [_CURSOR_SETTING])
    else:
        settings.set_setting(connection, _CURSOR_SETTING, str(volume_id - 1))
    return volume_id
