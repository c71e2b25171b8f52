"""Resolves a patient id to stored volumes, for `find`, `priors` and `forget`.

Two patients of `demographics.py` are two people, unless one landmark table gave their scans one id.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.aliases import MAX_STATED_IDS
from ctloc_db.catalog.patients.demographics import hash_patient, resolve_patient
from ctloc_db.catalog.patients.graph import find_reachable
from ctloc_db.catalog.patients.hashing import PatientHasher, check_real_id
from ctloc_db.catalog.stored_volume import OpenedVolume
from ctloc_db.errors import CtlocError, Reason, RefusalError, UsageError
from ctloc_db.imaging.volume import Volume
from ctloc_db.store import volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import PatientHashes, StoredVolume

_MAX_PATIENTS_IN_MESSAGE = 10


class _PatientNode(NamedTuple):
    """A table's id can equal another person's in a header, and then has the same hash."""

    hash: str
    is_from_table: bool = False


@dataclass
class PatientRecords:
    header_hashes: set[str]  # from the headers' ids or the study UIDs
    hashes: set[str]  # `header_hashes`, and the hashes of landmark tables' ids
    volumes: list[StoredVolume]

    def __or__(self, other: PatientRecords) -> PatientRecords:
        return PatientRecords(
            self.header_hashes | other.header_hashes, self.hashes | other.hashes, self.volumes + other.volumes
        )


class PatientResolver:
    """Resolves export aliases, under which an import can restore a patient, only with `hasher`."""

    def __init__(self, connection: Connection, hasher: PatientHasher | None) -> None:
        self._connection, self._hasher = connection, hasher
        atlas_volumes = volumes.list_volumes(connection, "atlas")
        self._table_volumes = [
            volume
            for volume in atlas_volumes
            if volume.stated_patient or volume.header_person not in (None, volume.patient)
        ]
        self._table_hashes = {
            volume.patient for volume in self._table_volumes if volume.patient != volume.header_person
        }
        header_volumes = [volume for volume in self._table_volumes if volume.header_person]
        stated_by_header: defaultdict[str | None, set[str]] = defaultdict(set)
        for volume in header_volumes:
            stated_by_header[volume.header_person].add(volume.stated_patient or volume.patient)
        self._edges: defaultdict[_PatientNode, set[_PatientNode]] = defaultdict(set)
        for volume in header_volumes:
            node, header = self._make_node(volume), _PatientNode(volume.header_person or "")
            self._edges[header].add(node)
            if len(stated_by_header[header.hash]) <= MAX_STATED_IDS:
                self._edges[node].add(header)

    def resolve_volumes(self, stored_volumes: Iterable[StoredVolume]) -> PatientRecords:
        return self._collect_records(map(self._make_node, stored_volumes))

    def resolve_hash(self, patient: str) -> PatientRecords:
        """`patient` is a hash as `volumes` lists it."""
        by_header = self._collect_records([_PatientNode(patient)])
        return (
            by_header
            if by_header.volumes
            else self._collect_records([_PatientNode(patient, is_from_table=True)])
        )

    def resolve_id(
        self, patient_id: str, issuer: str | None, *, include_ambiguous: bool = False
    ) -> PatientRecords:
        """Searches the headers' ids first, then the tables' ids. Refuses an id that several patients have.

        `include_ambiguous` also matches volumes that may be pseudonymised copies joined with an original.
        """
        assert self._hasher
        id_hash = self._hasher.hash_id(patient_id, issuer)
        aliases = {id_hash, self._hasher.get_export_alias(id_hash)}
        by_header = volumes.list_by_header_patient(self._connection, aliases)
        nodes = [_PatientNode(volume.resolved_patient or id_hash) for volume in by_header]
        if not nodes:
            scope = self._hasher.hash_table_id(self._hasher.hash_id(patient_id), (issuer or "").strip())
            nodes = [
                self._make_node(volume)
                for volume in self._table_volumes
                if (aliases & {volume.patient, volume.stated_patient} or volume.stated_with == scope)
                and (include_ambiguous or volume.patient != volume.header_person)
            ]
            nodes += [_PatientNode(id_hash)] * bool(self._collect_records([_PatientNode(id_hash)]).volumes)
        self._check_unambiguous(nodes)
        return self._collect_records(nodes if by_header else [_PatientNode(id_hash), *nodes])

    def list_by_stated_patient(self, patient: str) -> list[StoredVolume]:
        return [volume for volume in self._table_volumes if volume.stated_patient == patient]

    def _check_unambiguous(self, nodes: list[_PatientNode]) -> None:
        distinct_nodes, visited = [], set[_PatientNode]()
        for node in nodes:
            if node not in visited:
                distinct_nodes.append(node)
                visited |= find_reachable([node], self._get_linked_nodes)
        if len(distinct_nodes) > 1:
            listing = "; ".join(map(self._format_patient, distinct_nodes[:_MAX_PATIENTS_IN_MESSAGE]))
            raise CtlocError(
                f"{len(distinct_nodes)} patients have this id, but differ in their demographics, their "
                f"headers' ids or their landmark tables. Give a patient's hash instead: {listing}."
            )

    def _format_patient(self, node: _PatientNode) -> str:
        volume_ids = ", ".join(str(volume.id) for volume in self._collect_records([node]).volumes)
        return f"{node.hash} (volumes {volume_ids})"

    def _make_node(self, volume: StoredVolume) -> _PatientNode:
        return _PatientNode(
            volume.patient, volume.patient != volume.header_person and volume.patient in self._table_hashes
        )

    def _get_linked_nodes(self, node: _PatientNode) -> set[_PatientNode]:
        exported = {node._replace(hash=self._hasher.get_export_alias(node.hash))} if self._hasher else set()
        return self._edges[node] | exported

    def _collect_records(self, start_nodes: Iterable[_PatientNode]) -> PatientRecords:
        nodes = find_reachable(start_nodes, self._get_linked_nodes)
        hashes = {node.hash for node in nodes}
        matches = [
            volume
            for volume in volumes.list_by_patient(self._connection, hashes)
            if self._make_node(volume) in nodes
        ]
        return PatientRecords({node.hash for node in nodes if not node.is_from_table}, hashes, matches)


def resolve_person(
    context: Context, connection: Connection, patient: str, issuer: str | None
) -> PatientRecords:
    """`patient` is an id, or a stored hash, which needs no key."""
    if not (patient.strip() and patient.isprintable()):
        raise UsageError("A patient is a PatientID, or the hash that `find` and `volumes` print.")
    if (person := PatientResolver(connection, None).resolve_hash(patient)).volumes:
        return person
    check_real_id(patient)
    return PatientResolver(connection, PatientHasher(context)).resolve_id(patient, issuer)


def resolve_scan_person(
    context: Context, connection: Connection, scan: Volume
) -> tuple[PatientRecords, PatientHashes]:
    """Also returns the hashes of `scan`, which need not be stored."""
    resolver = PatientResolver(connection, None)
    if isinstance(scan, OpenedVolume):
        return resolver.resolve_volumes([scan.stored]), scan.stored
    hasher = PatientHasher(context)
    hashes = resolve_patient(connection, hasher, hash_patient(hasher, scan))
    if hashes.header_patient is None:
        raise RefusalError(Reason.NOT_FOUND, "The scan has no real PatientID, so its patient cannot be found")
    return resolver.resolve_hash(hashes.patient), hashes


def list_namesakes(
    connection: Connection, person: PatientRecords, *id_hashes: str | None
) -> list[StoredVolume]:
    """Other patients' volumes whose header has an id of `person` or in `id_hashes`, under any issuer."""
    hashes = {*id_hashes, *(volume.bare_patient or volume.header_patient for volume in person.volumes)}
    person_volume_ids = {volume.id for volume in person.volumes}
    return [
        volume for volume in volumes.list_by_bare_id(connection, hashes) if volume.id not in person_volume_ids
    ]
