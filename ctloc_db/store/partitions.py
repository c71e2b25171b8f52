"""One partition of each vector table per model, with an HNSW index, which isolates the models' vectors."""

import time
from contextlib import suppress
from typing import Literal

from psycopg.errors import LockNotAvailable

from ctloc_db.errors import UnavailableError
from ctloc_db.store.database import Connection
from ctloc_db.store.migrate import get_pgvector_version

VectorTable = Literal["atlas_vectors", "archive_vectors"]

_TABLES: tuple[VectorTable, ...] = ("atlas_vectors", "archive_vectors")
_MAX_DROP_ATTEMPTS = 75
_MIN_VACUUM_SAFE_VERSION = (0, 8, 4)  # with an older pgvector, VACUUM can corrupt an HNSW index


def get_partition_name(table: VectorTable, model_id: int) -> str:
    return f"{table}_{model_id:d}"


def get_vacuum_index_cleanup(connection: Connection) -> str:
    """The value of a partition's `vacuum_index_cleanup` that is safe with this server's pgvector."""
    return "auto" if get_pgvector_version(connection) >= _MIN_VACUUM_SAFE_VERSION else "off"


def create_partitions(connection: Connection, model_id: int) -> None:
    cleanup = get_vacuum_index_cleanup(connection)
    for table in _TABLES:
        name = get_partition_name(table, model_id)
        # ATTACH PARTITION, unlike CREATE TABLE ... PARTITION OF, does not wait for running queries.
        connection.execute(f"CREATE TABLE {name} (LIKE {table}) WITH (vacuum_index_cleanup = {cleanup})")
        connection.execute(f"ALTER TABLE {table} ATTACH PARTITION {name} FOR VALUES IN ({model_id:d})")


def create_indexes(connection: Connection, model_id: int, dimensions: int) -> None:
    """Call after the bulk load: building an index is many times faster than inserting into it."""
    for table in _TABLES:
        name = get_partition_name(table, model_id)
        connection.execute(
            f"CREATE INDEX {name}_hnsw ON {name} "
            f"USING hnsw ((embedding::vector({dimensions:d})) vector_cosine_ops)"
        )
    connection.execute(f"ANALYZE {get_partition_name('atlas_vectors', model_id)}")


def drop_partitions(connection: Connection, model_id: int) -> None:
    """DROP also locks `volumes`, so it retries with a short lock timeout to avoid stalls and deadlocks."""
    names = ", ".join(get_partition_name(table, model_id) for table in _TABLES)
    for _ in range(_MAX_DROP_ATTEMPTS):
        with suppress(LockNotAvailable), connection.transaction():
            connection.execute("SET LOCAL lock_timeout = '200ms'")
            connection.execute(f"DROP TABLE IF EXISTS {names}")
            connection.execute("SET LOCAL lock_timeout TO DEFAULT")
            return
        time.sleep(0.2)
    raise UnavailableError("A long-running query has locked the model's tables. Try again when it has ended.")
