"""Stores unannotated scans in the archive with their predicted positions, each in one transaction."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ctloc_db.catalog.carry_over import inherit_landmarks
from ctloc_db.catalog.contents import select_archive_slices
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.corrections import replace_correction
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.catalog.phases import update_atlas_phase, update_phase
from ctloc_db.catalog.predictions import write_prediction
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.concurrent_scans import is_in_files, map_scans_concurrently
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.inference.model import StoredModel
from ctloc_db.inference.pipeline import InferenceResult, run_inference
from ctloc_db.inference.warnings import list_header_warnings
from ctloc_db.results import Ingested
from ctloc_db.store import phases, raw_features, volumes
from ctloc_db.store.corrections import StoredCorrection, list_reviewed_ids_at, read_correction
from ctloc_db.store.database import Connection
from ctloc_db.store.rows import Features
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.ingest import supersede, volume_rows
from ctloc_db.workflows.ingest.atlas_organs import find_atlas_organs
from ctloc_db.workflows.ingest.batch import ingest_scans
from ctloc_db.workflows.ingest.source_snapshot import SourceSnapshot, check_readable
from ctloc_db.workflows.locate.locate import REFUSAL_MESSAGES


@dataclass(frozen=True)
class ArchiveInference:
    model: StoredModel
    inference: InferenceResult
    quarter_turns: int  # total, relative to the header's orientation


@dataclass(frozen=True)
class _PrefetchedScan:
    volume: Volume
    snapshot: SourceSnapshot | None = None
    archive_inference: ArchiveInference | None = None


def index_scans(context: Context, scans: Iterable[Volume | Skipped | Ingested]) -> Iterator[Ingested]:
    """Prefetches files on all cores, but stores scans in input order, as the results are consumed."""
    hasher = PatientHasher(context, create=True)

    def try_prefetch(scan: Volume | Skipped | Ingested) -> _PrefetchedScan | Skipped | Ingested:
        if not isinstance(scan, Volume):
            return scan
        # Ignore prefetch errors: `_index_volume` repeats the read and reports them in input order.
        with suppress(Exception):
            if is_in_files(scan):
                return _prefetch_scan(context, SourceSnapshot(context, scan, hasher))
        return _PrefetchedScan(scan)

    return ingest_scans(
        context,
        "Indexing scans",
        map_scans_concurrently(try_prefetch, scans),
        lambda scan: _index_volume(
            context, scan.snapshot or SourceSnapshot(context, scan.volume, hasher), scan.archive_inference
        ),
        lambda scan: scan.volume,
        len(scans) if isinstance(scans, Sized) else None,
    )


def index_if_known(context: Context, volume: Volume, hasher: PatientHasher) -> Ingested | None:
    """Indexes `volume` if that requires no pixel read. Otherwise returns None."""
    with suppress(RefusalError):
        if (snapshot := SourceSnapshot(context, volume, hasher)).is_unchanged:
            with context.database.transaction() as connection:
                stored = volume_rows.lock_volume(connection, snapshot.volume.fingerprint(), snapshot)
                return _index_without_inference(
                    context, connection, snapshot, stored, volume_rows.get_default_model(context, connection)
                )
    return None


def _prefetch_scan(context: Context, snapshot: SourceSnapshot) -> _PrefetchedScan:
    """Reads the pixels if they will probably be needed. Writes nothing."""
    check_readable(volume := snapshot.volume)
    volume.fingerprint()  # reads pixels, so it is cached before any transaction
    snapshot.prefetch_contents()
    with context.database.snapshot() as connection:
        stored, model = (
            volume_rows.find_matching_volume(connection, snapshot),
            volume_rows.get_default_model(context, connection),
        )
        if (
            (stored.role == "atlas" or _is_current(connection, stored, model))
            if stored
            else snapshot.is_unchanged
        ):
            return _PrefetchedScan(volume, snapshot)
        quarter_turns = volumes.read_quarter_turns(connection, stored.id) if stored else 0
    return _PrefetchedScan(volume, snapshot, run_archive_inference(context, model, volume, quarter_turns))


def _index_volume(
    context: Context, snapshot: SourceSnapshot, archive_inference: ArchiveInference | None
) -> Ingested:
    """Reads pixels between two transactions, so that a slow source never blocks a model switch."""
    check_readable(snapshot.volume)
    fingerprint = snapshot.volume.fingerprint()
    snapshot.prefetch_contents()
    while True:
        with context.database.transaction() as connection:
            stored = volume_rows.lock_volume(connection, fingerprint, snapshot)
            model = volume_rows.get_default_model(context, connection)
            if result := _index_without_inference(context, connection, snapshot, stored, model):
                return result
            if archive_inference and archive_inference.model.id == model.id:
                return _store_inference(context, connection, snapshot, stored, archive_inference)
            # Start from the stored rotation, since not every model detects rotations.
            quarter_turns = volumes.read_quarter_turns(connection, stored.id) if stored else 0
        archive_inference = run_archive_inference(context, model, snapshot.volume, quarter_turns)


def _index_without_inference(
    context: Context,
    connection: Connection,
    snapshot: SourceSnapshot,
    stored: StoredVolume | None,
    model: StoredModel,
) -> Ingested | None:
    """Returns None unless the images are already stored and need no new prediction."""
    if stored is None:
        if (containing := supersede.save_partial_copy(connection, snapshot)) is None:
            return None
        return _make_result(
            snapshot,
            containing.id,
            containing.reason,
            "unchanged",
            f"These images are a part of volume {containing.id}",
        )
    if stored.role == "atlas":
        find_atlas_organs(context, connection, model, stored.id)
        if not phases.is_measured(connection, stored.id):
            update_atlas_phase(connection, model, stored.id)
    if stored.role == "atlas" or (
        _is_current(connection, stored, model)
        and (
            not snapshot.was_rewritten(connection, stored.id)
            or snapshot.has_verified_pixels(connection, stored.id)
        )
    ):
        return _refresh_volume(connection, snapshot, stored)
    return None


def _is_current(connection: Connection, stored: StoredVolume, model: StoredModel) -> bool:
    """False for a located volume whose HU an earlier release did not measure."""
    return stored.model_id == model.id and bool(stored.reason or phases.is_measured(connection, stored.id))


def run_archive_inference(
    context: Context, model: StoredModel, volume: Volume, quarter_turns: int
) -> ArchiveInference:
    slice_indices = select_archive_slices(volume.z_mm)
    inference = run_inference(
        context.atlas, model, volume.rotate_grid(quarter_turns), slice_indices, measures_hu=True
    )
    check_readable(volume)
    return ArchiveInference(model, inference, (quarter_turns + inference.quarter_turns) % 4)


def _store_inference(
    context: Context,
    connection: Connection,
    snapshot: SourceSnapshot,
    stored: StoredVolume | None,
    archive_inference: ArchiveInference,
) -> Ingested:
    volume, model, estimate = (
        snapshot.volume,
        archive_inference.model,
        archive_inference.inference.prediction.estimate,
    )
    extracted = archive_inference.inference.features
    features = replace(extracted, values=raw_features.round_to_stored_precision(extracted.values))
    reviewed_ids = list_reviewed_ids_at(connection, snapshot.anchors)
    if stored is None:
        volume_row = volume_rows.make_volume_row(
            volume, "archive", volume_rows.resolve_patient_hashes(connection, None, snapshot)
        )
        volume_id = volumes.insert_volume(connection, volume_row)
    else:
        volume_id = stored.id
        stored_features = raw_features.read_features(connection, volume_id, model.descriptor_id)
        has_same_pixels = stored_features is not None and _are_features_equal(stored_features, features)
        if volume_id in reviewed_ids and snapshot.has_other_pixels(
            connection, volume_id, not has_same_pixels
        ):
            replace_correction(connection, volume_id, StoredCorrection())
        elif has_same_pixels and stored.model_id == model.id:
            phases.write_hu(connection, volume_id, archive_inference.inference.hu)
            update_phase(connection, model, volume_id)
            return _refresh_volume(connection, snapshot, stored)
        has_new_rotation = archive_inference.quarter_turns != volumes.read_quarter_turns(
            connection, volume_id
        )
        if not has_same_pixels and (has_new_rotation or snapshot.was_rewritten(connection, volume_id)):
            volume_rows.delete_derived_data(connection, volume_id)
        volume_rows.update_patient_hashes(
            connection, stored, volume_rows.resolve_patient_hashes(connection, stored, snapshot)
        )
    volumes.write_quarter_turns(connection, volume_id, archive_inference.quarter_turns)
    phases.write_hu(connection, volume_id, archive_inference.inference.hu)
    slices = volume_rows.make_slice_rows(volume)
    write_prediction(connection, model, volume_id, slices, estimate, features, list_header_warnings(volume))
    snapshot.save_copy(connection, volume_id)
    raw_features.write_features(connection, volume_id, model.descriptor_id, features)
    replaced_ids = supersede.delete_superseded(connection, snapshot, volume_id, "archive")
    notes = [*archive_inference.inference.get_notes(volume), *supersede.describe_replacements(replaced_ids)]
    if not all(read_correction(connection, reviewed_id) for reviewed_id in reviewed_ids):
        notes.append("The images have changed, so their correction was removed")
    elif stored is None and not replaced_ids:
        notes += inherit_landmarks(connection, volume_id)
    if stored is None and context.on_new_volume:
        context.on_new_volume(connection, volume_id, replaced_ids)
    # A corrected landmark gives positions to a volume that the model refuses.
    refusal = estimate.refusal and getattr(volumes.get_volume(connection, volume_id), "reason", None)
    return _make_result(
        snapshot, volume_id, refusal, "updated" if stored or replaced_ids else "indexed", *notes
    )


def _are_features_equal(a: Features, b: Features) -> bool:
    """Compares the slices that both have, since releases differ in the thin slices that they read."""
    _, a_rows, b_rows = np.intersect1d(a.slice_indices, b.slice_indices, return_indices=True)
    return np.array_equal(a.values[a_rows], b.values[b_rows], equal_nan=True)


def _refresh_volume(connection: Connection, snapshot: SourceSnapshot, stored: StoredVolume) -> Ingested:
    has_new_patient = volume_rows.update_patient_hashes(
        connection, stored, volume_rows.resolve_patient_hashes(connection, stored, snapshot)
    )
    snapshot.save_copy(connection, stored.id)
    replaced_ids = (
        []
        if snapshot.is_unchanged
        else supersede.delete_superseded(connection, snapshot, stored.id, "archive")
    )
    notes = (
        *["Its header now names another patient"] * has_new_patient,
        *supersede.describe_replacements(replaced_ids),
    )
    return _make_result(
        snapshot, stored.id, stored.reason, "updated" if has_new_patient else "unchanged", *notes
    )


def _make_result(
    snapshot: SourceSnapshot,
    volume_id: int,
    refusal: str | None,
    status: Literal["indexed", "updated", "unchanged"],
    *notes: str,
) -> Ingested:
    """A `refusal` overrides `status`, so a refused volume is reported each time that it is indexed."""
    reason = Reason(refusal) if refusal else None
    return Ingested(
        source=snapshot.volume.source,
        status="refused" if reason else status,
        reason=reason,
        message=reason and REFUSAL_MESSAGES[reason],
        volume=volume_id,
        notes=notes,
    )
