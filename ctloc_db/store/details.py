"""Each volume's descriptive DICOM attributes, and its images' InstanceNumbers."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from ctloc_db.series_metadata import ATTRIBUTES, SeriesMetadata
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import details
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement

_METADATA_COLUMNS = [details.c[name] for name in ATTRIBUTES]


def read_metadata(connection: Connection, volume_id: int) -> tuple[SeriesMetadata, list[int | None]] | None:
    """None for a volume that has not been indexed since the table `details` was added."""
    query = sa.select(*_METADATA_COLUMNS, details.c.instance_numbers).where(details.c.volume_id == volume_id)
    row = execute_statement(connection, query).fetchone()
    return (SeriesMetadata(*row[:-1]), row[-1]) if row else None


def read_metadata_by_volume(connection: Connection, volume_ids: Iterable[int]) -> dict[int, SeriesMetadata]:
    query = sa.select(details.c.volume_id, *_METADATA_COLUMNS).where(
        equals_any(details.c.volume_id, volume_ids)
    )
    return {row[0]: SeriesMetadata(*row[1:]) for row in execute_statement(connection, query)}


def write_metadata(
    connection: Connection, volume_id: int, metadata: SeriesMetadata, instance_numbers: Sequence[int | None]
) -> None:
    if read_metadata(connection, volume_id) != (metadata, list(instance_numbers)):
        execute_statement(
            connection,
            build_upsert(
                details, volume_id=volume_id, instance_numbers=list(instance_numbers), **vars(metadata)
            ),
        )
