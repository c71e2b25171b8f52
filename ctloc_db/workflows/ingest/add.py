"""Adds annotated scans to the atlas, each in one transaction that also writes its vectors."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ctloc_db.anatomy.labels import MAX_INVERSION_MM, Annotation, label_slices, make_annotation_error
from ctloc_db.anatomy.organs import KNOWN_ORGANS, OrganLabels, find_organ
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.catalog.phases import describe_phase_label, update_atlas_phase
from ctloc_db.catalog.stored_volume import OpenedVolume, find_stored_volume
from ctloc_db.catalog.vectors import write_all_atlas_vectors
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.dicom.segmentations import is_dicom_file
from ctloc_db.imaging.volume import CHUNK_SLICES, Grid, Skipped, Volume
from ctloc_db.inference.pipeline import run_inference
from ctloc_db.inference.warnings import describe_rotation
from ctloc_db.results import Ingested
from ctloc_db.store import grids, models, organ_labels, phases, vectors, volumes
from ctloc_db.store.atlas_search import count_atlas_slices
from ctloc_db.store.database import Connection, acquire_lock
from ctloc_db.store.volumes import PatientHashes, StoredVolume
from ctloc_db.workflows.ingest import supersede, volume_rows
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan, PathLike, read_annotated_scans
from ctloc_db.workflows.ingest.atlas_organs import find_atlas_organs
from ctloc_db.workflows.ingest.batch import ingest_scans, make_skipped_result
from ctloc_db.workflows.ingest.replaced_files import replace_corrected
from ctloc_db.workflows.ingest.source_snapshot import SourceSnapshot, check_readable

_MAX_DISAGREEMENT_MM = 100.0


@dataclass(frozen=True)
class _UprightGrid:
    grid: Grid
    quarter_turns: int  # relative to the header's orientation


def read_scans_to_add(
    context: Context, scan: PathLike | Volume | None, **annotations: Any
) -> Iterator[AnnotatedScan | Skipped]:
    """Like `read_annotated_scans`, with the atlas's organs and the stored series of an RTSTRUCT or SEG."""
    if (segmentation := annotations.get("segmentation")) is None:
        return read_annotated_scans(scan, **annotations)
    # Imported here because nibabel is slow to import.
    from ctloc_db.workflows.ingest.segmentations import find_referenced_volume

    if scan in (None, segmentation) and is_dicom_file(path := Path(segmentation)):
        try:
            scan = find_referenced_volume(context, path) or path.parent
        except RefusalError as error:
            return iter([Skipped(str(path), error.reason, error.message)])
    with context.database.snapshot() as connection:
        site_organs = organ_labels.list_organ_names(connection)
    return read_annotated_scans(scan, site_organs=site_organs, **annotations)


def add_scans(context: Context, scans: Iterable[AnnotatedScan | Skipped]) -> Iterator[Ingested]:
    hasher = PatientHasher(context, create=True)
    return ingest_scans(
        context,
        "Adding scans",
        scans,
        lambda scan: _add_scan(context, scan, hasher),
        lambda scan: scan.volume,
    )


def _add_scan(context: Context, scan: AnnotatedScan, hasher: PatientHasher) -> Ingested:
    """Reads pixels between two transactions, so that a slow source blocks no other writer."""
    if not (scan.annotations or scan.phase):
        if not scan.organs:
            message = "The segmentation gives no landmark and no organ. `--map` names the organ of an ROI"
            skipped = Skipped(scan.volume.source, Reason.BAD_ANNOTATION, message)
            return replace(make_skipped_result(skipped), notes=scan.notes)
        if result := _label_stored_volume(context, scan):
            return result
    snapshot = SourceSnapshot(context, _open_source_volume(scan.volume), hasher)
    check_readable(snapshot.volume)
    fingerprint, stated_hash = (
        snapshot.volume.fingerprint(),
        hasher.hash_stated_id(scan.patient, snapshot.volume.header),
    )
    snapshot.prefetch_contents()
    upright = None
    while True:
        with context.database.transaction() as connection:
            if stated_hash:  # the scans that share this hash are updated together
                acquire_lock(connection, stated_hash)
            stored = volume_rows.lock_volume(connection, fingerprint, snapshot)
            is_in_atlas = stored is not None and stored.role == "atlas"
            if upright or (stored and is_in_atlas and _has_current_grid(connection, stored, snapshot)):
                hashes = volume_rows.resolve_patient_hashes(connection, stored, snapshot)
                if stated_hash:
                    hashes = _apply_stated_patient(connection, hasher, hashes, stated_hash, scan.id_scope)
                elif scan.patient:  # the table agrees with the header
                    hashes = snapshot.resolve_patient(connection, stored)
                return _store_scan(context, connection, hasher, scan, snapshot, stored, hashes, upright)
            quarter_turns = volumes.read_quarter_turns(connection, stored.id) if stored else 0
        volume = snapshot.volume.cache_grid()
        if not is_in_atlas:
            quarter_turns = _detect_quarter_turns(context, scan.annotations, volume, quarter_turns)
        upright = _UprightGrid(_read_whole_grid(volume.rotate_grid(quarter_turns)), quarter_turns)


def _label_stored_volume(context: Context, scan: AnnotatedScan) -> Ingested | None:
    """Adds organ labels to an atlas volume that has landmarks. Returns None if `scan` is no such volume."""
    stored = find_stored_volume(context, scan.volume)
    with context.database.transaction() as connection:
        if not (
            stored
            and volumes.select_for_update(connection, stored.id)
            and volumes.read_annotations(connection, stored.id)
        ):
            return None
        has_changed = _write_organ_labels(connection, stored.id, scan.organs)
        if stored.origin == "site" and context.database_atlas.has_model():
            find_atlas_organs(context, connection, context.get_model(), stored.id)
    return Ingested(
        source=scan.volume.source,
        status="updated" if has_changed else "unchanged",
        volume=stored.id,
        notes=scan.notes,
    )


def _write_organ_labels(connection: Connection, volume_id: int, labels: OrganLabels) -> bool:
    """Keeps the stored spelling of a site's own organ, so that its labels share one name."""
    site_organs = organ_labels.list_organ_names(connection) if labels.keys() - KNOWN_ORGANS.keys() else ()
    renamed = {find_organ(organ, site_organs) or organ: label for organ, label in labels.items()}
    return organ_labels.write_organ_labels(connection, volume_id, renamed)


def _store_scan(
    context: Context,
    connection: Connection,
    hasher: PatientHasher,
    scan: AnnotatedScan,
    snapshot: SourceSnapshot,
    stored: StoredVolume | None,
    hashes: PatientHashes,
    upright: _UprightGrid | None,
) -> Ingested:
    volume, is_new = snapshot.volume, stored is None or stored.role == "archive"
    if stored is None:
        volume_row = volume_rows.make_volume_row(volume, "atlas", hashes)
        volume_id, has_changed = (
            volumes.insert_volume(connection, volume_row, volume_rows.make_slice_rows(volume)),
            True,
        )
    else:
        volume_id, has_changed = stored.id, volume_rows.update_patient_hashes(connection, stored, hashes)
        volumes.promote_to_atlas(connection, volume_id)
    snapshot.save_copy(connection, volume_id)
    if upright:
        has_changed |= _write_grid(connection, volume_id, upright, is_new)
    has_changed |= write_labels(connection, volume_id, scan.annotations)
    has_changed |= _write_organ_labels(connection, volume_id, scan.organs)
    has_changed |= phases.write_phase_label(connection, volume_id, scan.phase)
    write_all_atlas_vectors(context, connection, volume_id, upright.grid if upright else None)
    if model := context.get_model() if context.database_atlas.has_model() else None:
        find_atlas_organs(context, connection, model, volume_id)
    update_atlas_phase(connection, model, volume_id)
    replaced_ids = supersede.delete_superseded(connection, snapshot, volume_id, "atlas")
    corrected_ids, remaining_ids = replace_corrected(connection, snapshot, volume_id) if is_new else ([], [])
    # An import may have duplicated this scan, which must not vote twice.
    for duplicate in volumes.list_by_fingerprint(
        connection, hasher.get_export_fingerprint(volume.fingerprint())
    ):
        models.add_patient_alias(connection, duplicate.patient, hashes.patient)
        if not volumes.would_lose_landmarks(connection, duplicate.id, volume_id):
            volumes.delete_volumes(connection, [duplicate.id])
            replaced_ids.append(duplicate.id)
    replaced_ids += corrected_ids
    notes = (
        *scan.notes,
        *describe_phase_label(connection, volume_id, scan.phase),
        *volume.notes,
        *describe_rotation(volumes.read_quarter_turns(connection, volume_id)),
        *supersede.describe_replacements(replaced_ids),
        *(
            f"Volume {remaining_id}, another scan that was added from this place, still votes"
            for remaining_id in remaining_ids
        ),
    )
    status: Literal["added", "updated", "unchanged"] = (
        "updated" if has_changed or replaced_ids else "unchanged"
    )
    return Ingested(
        source=volume.source,
        status="added" if is_new and not replaced_ids else status,
        volume=volume_id,
        notes=notes,
    )


def _open_source_volume(volume: Volume) -> Volume:
    """Opens a stored volume from a copy: unrotated, and with the patient id in its header."""
    if not isinstance(volume, OpenedVolume):
        return volume
    if volume.stored.role == "atlas":  # only the labels change, so no copy is required
        return replace(volume, location=None)
    return replace(
        volume.copies.use_valid_copy(range(len(volume)), lambda copy, *_: copy, needs_all_slices=True),
        source=volume.source,
    )


def _apply_stated_patient(
    connection: Connection, hasher: PatientHasher, hashes: PatientHashes, stated_hash: str, id_scope: object
) -> PatientHashes:
    """Links the scans with `stated_hash` that have the same `id_scope` or the same patient header."""
    header_hash, stated_with = hashes.header_person, hasher.hash_table_id(stated_hash, id_scope)
    linked_volumes = [
        linked
        for linked in volumes.list_by_stated_patient(connection, stated_hash)
        if linked.stated_with == stated_with
        or (header_hash and linked.header_person == header_hash)
        or linked.patient == hashes.patient != stated_hash
    ]
    # Up to schema 0009, scans without a header's id shared `stated_hash` across all tables.
    linked_hashes = (
        linked.patient for linked in linked_volumes if linked.patient != (linked.header_person or stated_hash)
    )
    patient = next(linked_hashes, hasher.hash_values("stated", stated_hash, header_hash or stated_with))
    for linked in linked_volumes:
        volume_rows.update_patient_hashes(connection, linked, replace(linked.patient_hashes, patient=patient))
    return replace(hashes, patient=patient, stated_patient=stated_hash, stated_with=stated_with)


def _has_current_grid(connection: Connection, stored: StoredVolume, snapshot: SourceSnapshot) -> bool:
    return grids.has_grid(connection, stored.id) and not snapshot.was_rewritten(connection, stored.id)


def _read_whole_grid(volume: Volume) -> Grid:
    """Maps the grid from a temporary file, so that memory use does not grow with the volume."""
    with tempfile.TemporaryFile() as file:
        for chunk in volume.iter_chunks():
            file.write(chunk.tobytes())
        check_readable(volume)
        file.flush()
        return np.memmap(file, np.int16, "r", shape=(len(volume), *chunk.shape[1:]))


def _detect_quarter_turns(
    context: Context, annotations: Sequence[Annotation], volume: Volume, quarter_turns: int
) -> int:
    """The rotation of a new atlas scan relative to its header. Refuses a scan that is upside down.

    The prediction is used only if it agrees with `annotations`, since the model may not know the anatomy.
    """
    if not (context.database_atlas.has_model() and (model := context.get_model()).settings.robust):
        return quarter_turns
    with context.database.snapshot() as connection:
        if not count_atlas_slices(connection, model.id, 1):  # the atlas is empty
            return quarter_turns
    volume = volume.rotate_grid(quarter_turns)
    inference = run_inference(context.atlas, model, volume, model.select_required_slices(volume.z_mm, False))
    estimate = inference.prediction.estimate
    z_mm, position = (
        np.array([(annotation.z_mm, annotation.position) for annotation in annotations]).reshape(-1, 2).T
    )
    error_mm = np.abs(np.interp(z_mm, volume.z_mm, estimate.height_mm) - position * BODY_HEIGHT_MM)
    if not (error_mm < _MAX_DISAGREEMENT_MM).all():
        return quarter_turns
    # Annotations further apart show the direction.
    if estimate.is_upside_down and (not annotations or np.ptp(z_mm) <= MAX_INVERSION_MM):
        raise make_annotation_error("The header has this scan upside down, so its labels would be reversed")
    return (quarter_turns + inference.quarter_turns) % 4


def _write_grid(connection: Connection, volume_id: int, upright: _UprightGrid, is_new: bool) -> bool:
    """Stores the grid. Returns whether it replaced a different grid."""
    has_grid = grids.has_grid(connection, volume_id)
    slice_indices = range(len(upright.grid))
    chunks = (slice_indices[start : start + CHUNK_SLICES] for start in slice_indices[::CHUNK_SLICES])
    if has_grid and all(
        np.array_equal(upright.grid[chunk], grids.read_grid(connection, volume_id, chunk)) for chunk in chunks
    ):
        return False
    if has_grid or is_new:  # an archive volume's features cover only some slices
        grids.delete_grid(connection, volume_id)
        volume_rows.delete_derived_data(connection, volume_id)
    grids.write_grid(connection, volume_id, upright.grid)
    volumes.write_quarter_turns(connection, volume_id, upright.quarter_turns)
    vectors.delete_empty_voters(connection, volume_id)
    return has_grid


def write_labels(connection: Connection, volume_id: int, annotations: Sequence[Annotation]) -> bool:
    """Stores the annotations and the labels that they imply. Returns whether either changed."""
    if not annotations:  # the volume votes only for organs, or keeps its stored annotations
        return False
    slices, old_annotations = (
        volumes.read_slices(connection, volume_id),
        volumes.read_annotations(connection, volume_id),
    )
    labels, nan_values = label_slices(slices.z_mm, annotations), np.full(len(slices.z_mm), np.nan)
    if set(annotations) == set(old_annotations) and np.allclose(
        labels, slices.position, atol=1e-5, equal_nan=True
    ):  # the labelling rules can change too
        return False
    volumes.write_annotations(connection, volume_id, annotations)
    labelled_slices = replace(
        slices, position=labels, low_mm=nan_values, high_mm=nan_values, exclusion_reasons=None
    )
    volumes.write_slices(connection, volume_id, labelled_slices)
    # Only labelled slices have vectors, so the vectors stay valid if the same slices are labelled.
    if not old_annotations or not np.array_equal(np.isnan(labels), np.isnan(slices.position)):
        vectors.delete_vectors(connection, volume_id)
    return True
