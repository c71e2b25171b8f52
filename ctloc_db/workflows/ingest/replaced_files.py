"""Distinguishes a file that was corrected and added again from one overwritten with another scan."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.prediction.series_fit import select_evenly_spaced_slices
from ctloc_db.store import copies, grids, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.ingest.source_snapshot import SourceSnapshot

_THUMBNAIL_SIZE = (48, 48)
_SAMPLE_COUNT, _MAX_SLICES = 5, 1000
_MIN_CORRELATION = 0.995  # two different scans stay below this, even for one patient


def replace_corrected(
    connection: Connection, snapshot: SourceSnapshot, volume_id: int
) -> tuple[list[int], list[int]]:
    """Deletes corrected atlas volumes from the same location. Returns the deleted and the remaining ids."""
    new = volumes.get_volume(connection, volume_id)
    corrected_ids: list[int] = []
    remaining_ids: list[int] = []
    for old_id in sorted(
        {copy.volume_id for copy in copies.list_by_anchor(connection, snapshot.anchors) if not copy.location}
    ):
        if (
            new
            and old_id != volume_id
            and (old := volumes.select_for_update(connection, old_id))
            and old.role == "atlas"
        ):
            (corrected_ids if _is_correction(connection, new, old) else remaining_ids).append(old_id)
    volumes.delete_volumes(connection, corrected_ids)
    return corrected_ids, remaining_ids


def _is_correction(connection: Connection, new: StoredVolume, old: StoredVolume) -> bool:
    if old.origin != "site" or old.header_person != new.header_person:
        return False
    if volumes.would_lose_landmarks(connection, old.id, new.id):
        return False
    if len({new.stated_patient, old.stated_patient} - {None}) > 1:
        return False
    if new.fingerprint == old.fingerprint and copies.filter_located_volumes(connection, [old.id]):
        return False  # a change to this copy does not invalidate the other copies
    if new.series_uid:
        uids, old_uids = (
            set(volumes.read_slices(connection, volume.id).instance_uids) for volume in (new, old)
        )
        return old.series_uid == new.series_uid and old_uids <= uids
    marks, old_marks = (volumes.read_annotations(connection, volume.id) for volume in (new, old))
    return (len(marks) > 1 and marks == old_marks) or _has_same_images(connection, new, old)


def _has_same_images(connection: Connection, new: StoredVolume, old: StoredVolume) -> bool:
    """Ignores changes to the spacing, the orientation, the slice order and the scale of values."""
    samples, old_thumbnails = (
        _read_thumbnails(connection, new, _SAMPLE_COUNT),
        _read_thumbnails(connection, old, _MAX_SLICES),
    )
    variants = [
        np.rot90(mirrored, quarter_turns, (1, 2))
        for mirrored in (samples, samples[:, ::-1])
        for quarter_turns in range(4)
    ]
    similarity = (np.tensordot(variant, old_thumbnails, ((1, 2), (1, 2))).max(axis=1) for variant in variants)
    return bool(max(map(np.median, similarity)) > _MIN_CORRELATION)


def _read_thumbnails(connection: Connection, volume: StoredVolume, max_count: int) -> NDArray[np.float32]:
    """With zero mean and unit norm, so that dot products are correlations."""
    indices = select_evenly_spaced_slices(volume.slice_count, max_count).tolist()
    grid = grids.read_grid(connection, volume.id, indices)
    thumbnails = np.array(
        [cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for image in grid], np.float32
    )
    thumbnails -= thumbnails.mean(axis=(1, 2), keepdims=True)
    return thumbnails / np.linalg.norm(thumbnails, axis=(1, 2), keepdims=True).clip(1)
