"""Applies the labels of a watched annotation file only when they change, so that later edits persist."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.catalog.stored_volume import find_stored_volume
from ctloc_db.errors import RefusalError
from ctloc_db.imaging.volume import Skipped
from ctloc_db.results import Ingested
from ctloc_db.store import checkpoints, organ_labels, volumes
from ctloc_db.workflows.ingest.add import add_scans
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan


def add_watched_scans(
    context: Context, scans: Iterable[AnnotatedScan | Skipped], segmentation: str | None
) -> Iterator[Ingested]:
    """Each volume has a checkpoint for its landmarks, its organ table and each `segmentation` path.

    A checkpoint hashes the parsed labels and not the file, because one table can list many scans.
    """
    hasher = PatientHasher(context, create=True)
    for scan in scans:
        if isinstance(scan, Skipped):
            yield from add_scans(context, [scan])
        else:
            label_source = segmentation or ("landmarks" if scan.annotations else "organs")
            yield _add_watched_scan(context, hasher, scan, label_source)


def _add_watched_scan(
    context: Context, hasher: PatientHasher, scan: AnnotatedScan, label_source: str
) -> Ingested:
    digest = hasher.hash_values(
        sorted((annotation.z_mm, annotation.position) for annotation in scan.annotations),
        sorted((organ, astuple(label)) for organ, label in scan.organs.items()),
    )
    try:
        stored = find_stored_volume(context, scan.volume)
    except RefusalError:  # `add_scans` reports it
        stored = None
    with context.database.snapshot() as connection:
        name = hasher.hash_values("watched labels", stored and stored.id, label_source)
        if stored and checkpoints.get_checkpoints(connection, [name]).get(name) == digest:
            # `add_scans` still runs, with the stored labels: it links the scans of a table's patient.
            scan = replace(
                scan,
                annotations=volumes.read_annotations(connection, stored.id) if scan.annotations else [],
                organs=organ_labels.read_organ_labels(connection, stored.id) if scan.organs else {},
            )
            if not (scan.annotations or scan.organs):  # the user has deleted them
                return Ingested(source=scan.volume.source, status="unchanged", volume=stored.id)
    (result,) = add_scans(context, [scan])
    if result.ok:
        with context.database.transaction() as connection:
            name = hasher.hash_values("watched labels", result.volume, label_source)
            checkpoints.write_checkpoint(connection, name, digest)
    return result
