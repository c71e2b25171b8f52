"""Each volume's raw features, from which the vectors of any projection can be computed."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
from sqlalchemy import select

from ctloc_db.store.database import Connection
from ctloc_db.store.rows import Features
from ctloc_db.store.rows import round_to_stored_precision as round_to_stored_precision
from ctloc_db.store.schema.volumes import features as features_table
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement

_BATCH_SIZE = 100  # volumes; bounds the memory of one result


def write_features(connection: Connection, volume_id: int, descriptor_id: int, features: Features) -> None:
    statement = build_upsert(
        features_table,
        volume_id=volume_id,
        descriptor_id=descriptor_id,
        slice_indices=features.slice_indices.tolist(),
        data=features.values.astype("<f2").tobytes(),
    )
    execute_statement(connection, statement)


def read_features(connection: Connection, volume_id: int, descriptor_id: int) -> Features | None:
    return dict(iter_features(connection, [volume_id], descriptor_id)).get(volume_id)


def iter_features(
    connection: Connection, volume_ids: Iterable[int], descriptor_id: int
) -> Iterator[tuple[int, Features]]:
    """Each of `volume_ids` that has features for the descriptor, with those features."""
    query = select(*features_table.c["volume_id", "slice_indices", "data"]).filter_by(
        descriptor_id=descriptor_id
    )
    for batch in batched(volume_ids, _BATCH_SIZE, strict=False):
        statement = query.where(equals_any(features_table.c.volume_id, batch))
        for volume_id, indices, data in execute_statement(connection, statement):
            values = np.frombuffer(data, "<f2").reshape(len(indices), -1)
            yield volume_id, Features(np.array(indices), values.astype(np.float32))


def delete_features(connection: Connection, volume_id: int) -> None:
    execute_statement(connection, features_table.delete().filter_by(volume_id=volume_id))
