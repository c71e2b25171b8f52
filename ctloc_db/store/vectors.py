"""Projected vectors, and which atlas volumes vote under which model."""

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import exists, insert, select

from ctloc_db.store.bulk import copy_rows
from ctloc_db.store.database import Connection
from ctloc_db.store.partitions import VectorTable, get_partition_name
from ctloc_db.store.schema.models import archive_vectors, atlas_vectors, voters
from ctloc_db.store.schema.volumes import volumes
from ctloc_db.store.statements import execute_statement, fetch_column, fetch_scalar


def write_vectors(
    connection: Connection,
    table: VectorTable,
    model_id: int,
    volume_id: int,
    slice_indices: NDArray[np.intp],
    vectors: NDArray[np.float32],
    *,
    votes_for_positions: bool = True,
) -> None:
    """Stores the vectors of non-empty slices. For `atlas_vectors`, also adds the volume to `voters`."""
    is_finite = np.isfinite(vectors[:, 0])
    types = {"volume_id": "int8", "model_id": "int4", "slice_index": "int4", "embedding": "vector"}
    rows = zip(slice_indices[is_finite].tolist(), vectors[is_finite], strict=True)
    copy_rows(
        connection, get_partition_name(table, model_id), types, ((volume_id, model_id, *row) for row in rows)
    )
    if table == "atlas_vectors":
        statement = insert(voters).values(
            volume_id=volume_id,
            model_id=model_id,
            vector_count=int(is_finite.sum()) if votes_for_positions else 0,
        )
        execute_statement(connection, statement)


def delete_vectors(connection: Connection, volume_id: int) -> None:
    """Removes a volume's vectors under every model."""
    for table in (atlas_vectors, archive_vectors, voters):
        execute_statement(connection, table.delete().filter_by(volume_id=volume_id))


def has_archive_vectors(connection: Connection, model_id: int, volume_id: int) -> bool:
    query = select(archive_vectors).filter_by(model_id=model_id, volume_id=volume_id)
    return fetch_scalar(connection, select(exists(query)))


def get_applied_model_ids(connection: Connection, volume_id: int) -> set[int]:
    return set(fetch_column(connection, select(voters.c.model_id).filter_by(volume_id=volume_id)))


def list_volumes_without_vectors(connection: Connection, model_id: int) -> list[int]:
    voter_ids = select(voters.c.volume_id).filter_by(model_id=model_id)
    return sorted(fetch_column(connection, select(volumes.c.id).filter_by(role="atlas").except_(voter_ids)))


def delete_empty_voters(connection: Connection, volume_id: int) -> None:
    """Deletes the volume's `voters` rows without vectors, so that new pixels or features are backfilled."""
    has_vectors = exists().where(
        atlas_vectors.c.volume_id == volume_id, atlas_vectors.c.model_id == voters.c.model_id
    )
    execute_statement(connection, voters.delete().filter_by(volume_id=volume_id).where(~has_vectors))
