import numpy as np

from ctloc_db.store import volumes


def test_search_in_transaction_sees_uncommitted_changes(phantoms):
    context, model = phantoms._context, phantoms._context.get_model()
    deleted_id, *remaining_ids = (volume.volume for volume in phantoms.volumes("atlas"))
    queries = np.full((1, 8), 8**-0.5, np.float32)
    with context.database.transaction() as connection:
        volumes.delete_volumes(connection, [deleted_id])
        assert deleted_id in context.atlas.search(model, queries).volume_id
        actual = set(context.database_atlas.search(model, queries, connection).volume_id.ravel())
    assert deleted_id not in actual and actual >= set(remaining_ids)
