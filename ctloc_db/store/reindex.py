"""Rebuilds the vector indexes, which retain deleted vectors while `vacuum_index_cleanup` is off."""

import time
from collections.abc import Sequence

from ctloc_db.store import settings
from ctloc_db.store.database import Connection, Database, translate_errors

_DUE = "due"
_MIN_DEAD_ROWS = 1000
_MIN_DEAD_FRACTION = 0.2
# The setting "rebuilt PARTITION" is the deleted-row count at the last rebuild, or `_DUE`.
_SELECT_PARTITION_STATISTICS = """
    SELECT class.relname, pg_stat_get_tuples_deleted(class.oid), pg_stat_get_live_tuples(class.oid),
           coalesce(settings.value, '0')
    FROM pg_inherits JOIN pg_class class ON class.oid = inhrelid
    LEFT JOIN settings ON settings.name = 'rebuilt ' || class.relname
    WHERE inhparent IN ('atlas_vectors'::regclass, 'archive_vectors'::regclass)
"""


def schedule_reindex(connection: Connection, volume_ids: Sequence[int]) -> None:
    """Marks the partitions with vectors of `volume_ids` as due. Call in the transaction that deletes them."""
    rows = connection.execute(
        """SELECT relname FROM pg_class WHERE oid IN (
               SELECT tableoid FROM atlas_vectors WHERE volume_id = ANY(%(ids)s)
               UNION SELECT tableoid FROM archive_vectors WHERE volume_id = ANY(%(ids)s)) ORDER BY 1""",
        {"ids": list(volume_ids)},
    )
    for (partition,) in rows.fetchall():
        settings.set_setting(connection, f"rebuilt {partition}", _DUE)


def find_bloated_partitions(connection: Connection) -> dict[str, int]:
    """The partitions to rebuild, each with its count of deleted rows."""
    return {
        partition: deleted_count
        for partition, deleted_count, live_count, last_rebuild in connection.execute(
            _SELECT_PARTITION_STATISTICS
        ).fetchall()
        if last_rebuild == _DUE
        or _count_dead_rows(deleted_count, int(last_rebuild))
        >= max(_MIN_DEAD_ROWS, _MIN_DEAD_FRACTION * live_count)
    }


def reindex_bloated_partitions(database: Database) -> list[str]:
    """Blocks neither readers nor writers. An interrupted rebuild remains due."""
    with translate_errors(), database.connect() as connection:
        # A blocking lock call would hold a snapshot, and deadlock with the running REINDEX CONCURRENTLY.
        while not _try_reindex_lock(connection):
            time.sleep(0.2)
        partitions = find_bloated_partitions(connection)
        for partition, deleted_count in partitions.items():
            name = f"rebuilt {partition}"
            settings.set_setting(connection, name, _DUE)
            version = _get_setting_version(connection, name)
            _drop_invalid_indexes(connection, partition)
            connection.execute(f"REINDEX TABLE CONCURRENTLY {partition}")
            connection.execute(  # unless it became due again meanwhile
                "UPDATE settings SET value = %s WHERE name = %s AND xmin::text = %s",
                [str(deleted_count), name, version],
            )
        return list(partitions)


def _count_dead_rows(deleted_count: int, previous_count: int) -> int:
    """The server resets its statistics after a crash."""
    return deleted_count - previous_count if deleted_count >= previous_count else deleted_count


def _try_reindex_lock(connection: Connection) -> bool:
    query = "SELECT pg_try_advisory_lock(hashtext('ctloc'), hashtext('rebuilding'))"
    return connection.execute(query).fetchall()[0][0]


def _get_setting_version(connection: Connection, name: str) -> str:
    return connection.execute("SELECT xmin::text FROM settings WHERE name = %s", [name]).fetchall()[0][0]


def _drop_invalid_indexes(connection: Connection, partition: str) -> None:
    query = "SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid = %s::regclass AND NOT indisvalid"
    for (index,) in connection.execute(query, [partition]).fetchall():
        connection.execute(f"DROP INDEX CONCURRENTLY {index}")
