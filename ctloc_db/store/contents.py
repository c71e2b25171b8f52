"""Per-slice hashes and checksums of each DICOM volume, against which its copies are verified."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import select

from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import contents
from ctloc_db.store.statements import build_upsert, execute_statement


@dataclass(frozen=True)
class StoredContents:
    """Mappings keyed by slice index. A slice that was not read has no entry."""

    identities: Mapping[int, str]  # keyed hashes of the files' identifying tags
    checksums: Mapping[int, int]

    def has_identity(self, index: int, digest: str) -> bool:
        """For an unread slice, `digest` may equal the identity of any other slice."""
        if index in self.identities:
            return self.identities[index] == digest
        return not self.identities or digest in self.identities.values()

    def reindex(self, index_map: Mapping[int, int]) -> StoredContents:
        """Maps the slice indices through `index_map`, and drops those that it lacks."""
        return StoredContents(
            {index_map[index]: value for index, value in self.identities.items() if index in index_map},
            {index_map[index]: value for index, value in self.checksums.items() if index in index_map},
        )


def read_contents(connection: Connection, volume_id: int) -> StoredContents | None:
    """None for voxel files, whose fingerprint covers every slice, and for volumes of schema 0009."""
    query = select(*contents.c["identities", "checksums"]).filter_by(volume_id=volume_id)
    if (row := execute_statement(connection, query).fetchone()) is None:
        return None
    return StoredContents(
        *({i: value for i, value in enumerate(array) if value is not None} for array in row)
    )


def write_contents(connection: Connection, volume_id: int, new_contents: StoredContents) -> None:
    indices = range(max(new_contents.identities) + 1)
    arrays = {name: list(map(values.get, indices)) for name, values in vars(new_contents).items()}
    execute_statement(connection, build_upsert(contents, volume_id=volume_id, **arrays))
