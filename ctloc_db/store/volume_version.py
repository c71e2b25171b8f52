"""A version token with which caches detect that a stored volume has changed."""

from ctloc_db.store.database import Connection

# `xmin` is the transaction that wrote a row. New positions rewrite the volume's row, and new pixels its
# features and its grid.
_SELECT_VERSION = """
    SELECT md5(concat_ws('-', xmin,
        (SELECT array_agg(xmin ORDER BY descriptor_id) FROM features WHERE volume_id = volumes.id),
        (SELECT xmin FROM grids WHERE volume_id = volumes.id AND slice_index = 0)))
    FROM volumes WHERE id = %s
"""


def get_volume_version(connection: Connection, volume_id: int) -> str | None:
    """A hash that changes with the volume's pixels or positions; None if the volume does not exist."""
    row = connection.execute(_SELECT_VERSION, [volume_id]).fetchone()
    return row[0] if row else None
