"""Converts a volume to database rows, and finds or locks its stored row."""

from dataclasses import replace
from functools import cache

import numpy as np

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.predictions import clear_organs_and_attributes
from ctloc_db.imaging.volume import Volume
from ctloc_db.inference.model import StoredModel
from ctloc_db.results import Role
from ctloc_db.store import copies, models, phases, raw_features, vectors, volumes
from ctloc_db.store.database import ATLAS_LOCK, Connection, acquire_lock
from ctloc_db.store.volumes import NewVolume, PatientHashes, Slices, StoredVolume
from ctloc_db.workflows.ingest.source_snapshot import SourceSnapshot


def lock_volume(
    connection: Connection, fingerprint: str, snapshot: SourceSnapshot | None = None
) -> StoredVolume | None:
    """Takes the write locks for `fingerprint`, and returns the matching stored volume, if any."""
    acquire_lock(connection, ATLAS_LOCK, shared=True)
    if snapshot and snapshot.patient_hashes.bare_patient:  # serialises new patients with one id
        acquire_lock(connection, f"patient {snapshot.patient_hashes.bare_patient}")
    if snapshot and (series_uid := snapshot.volume.header.series_uid):
        acquire_lock(connection, series_uid)  # a series and its subset must not be stored concurrently
    acquire_lock(connection, fingerprint)
    match = (
        find_matching_volume(connection, snapshot)
        if snapshot
        else next(iter(volumes.list_by_fingerprint(connection, fingerprint)), None)
    )
    return volumes.select_for_update(connection, match.id) if match else None


def find_matching_volume(connection: Connection, snapshot: SourceSnapshot) -> StoredVolume | None:
    """A different id, identifying tag or pixel means a different volume, unless its only copy changed."""
    same_images = volumes.list_by_fingerprint(connection, snapshot.volume.fingerprint())

    @cache
    def list_anchors(volume_id: int) -> list[str]:
        return [copy.anchor for copy in copies.list_copies(connection, volume_id)]

    if len(same_images) > 1:
        same_images.sort(key=lambda stored: snapshot.anchor not in list_anchors(stored.id))
    for header_hash in snapshot.header_hashes:
        for stored in same_images:
            if stored.header_patient == header_hash and snapshot.has_contents(connection, stored.id):
                return stored
    return next((stored for stored in same_images if list_anchors(stored.id) == [snapshot.anchor]), None)


def make_volume_row(volume: Volume, role: Role, hashes: PatientHashes) -> NewVolume:
    header = volume.header
    return NewVolume(
        **vars(hashes),
        fingerprint=volume.fingerprint(),
        role=role,
        origin="site",
        slice_count=len(volume),
        study_uid=header.study_uid,
        series_uid=header.series_uid,
        frame_of_reference_uid=header.frame_of_reference_uid,
        manufacturer=header.manufacturer,
        body_part_examined=header.body_part_examined,
        slice_thickness_mm=header.slice_thickness_mm,
        centre_x_mm=volume.centre_mm[0],
        centre_y_mm=volume.centre_mm[1],
    )


def make_slice_rows(volume: Volume) -> Slices:
    """The positions and intervals are NaN."""
    nan_values = np.full(len(volume), np.nan)
    uids, frames = [image.instance_uid for image in volume.images], [image.frame for image in volume.images]
    return Slices(volume.z_mm, nan_values, nan_values, nan_values, uids, frames)


def resolve_patient_hashes(
    connection: Connection, stored: StoredVolume | None, snapshot: SourceSnapshot
) -> PatientHashes:
    """Applies a corrected header, but keeps a patient that a landmark table stated."""
    hashes = snapshot.resolve_patient(connection, stored)
    if stored is None or (stored.header_person != hashes.header_person and not stored.stated_patient):
        return hashes
    return replace(
        hashes, patient=stored.patient, stated_patient=stored.stated_patient, stated_with=stored.stated_with
    )


def update_patient_hashes(connection: Connection, stored: StoredVolume, hashes: PatientHashes) -> bool:
    """Returns whether the volume's patient has changed."""
    if stored.origin != "site" or hashes == stored.patient_hashes:
        return False
    volumes.write_patient_hashes(connection, stored.id, hashes)
    old_hashes, new_hashes = (
        (record.patient, record.header_patient, record.stated_patient) for record in (stored, hashes)
    )
    for patient_hash in set(filter(None, new_hashes)) - set(old_hashes) if stored.role == "atlas" else ():
        models.add_patient_alias(connection, stored.patient, patient_hash)
    return old_hashes != new_hashes


def get_default_model(context: Context, connection: Connection) -> StoredModel:
    """The model stays the default while the transaction holds the locks of `lock_volume`."""
    model_id = models.find_model_id(connection, models.DEFAULT_MODEL_KEY)
    return (
        context.get_model()
        if model_id is None
        else context.database_atlas.get_model_by_id(connection, model_id)
    )


def delete_derived_data(connection: Connection, volume_id: int) -> None:
    """Deletes the data computed from the volume's previous pixels."""
    raw_features.delete_features(connection, volume_id)
    vectors.delete_vectors(connection, volume_id)
    phases.write_hu(connection, volume_id, None)
    clear_organs_and_attributes(connection, volume_id)
