"""Compares a snapshot with the stored volumes: it may be a part of one, or supersede some.

A copy is deleted only if its location now holds other data, never because it is unreachable.
An archive volume is deleted with its last copy.
"""

import os
from dataclasses import replace

import numpy as np

from ctloc_db.catalog.copies import get_copy_images
from ctloc_db.imaging.sources.files import reread_volumes
from ctloc_db.imaging.volume import Volume
from ctloc_db.results import Role
from ctloc_db.store import copies, volumes
from ctloc_db.store.copies import Copy
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import Slices, StoredVolume
from ctloc_db.workflows.ingest.source_snapshot import SourceSnapshot
from ctloc_db.workflows.ingest.volume_rows import make_slice_rows

_SliceKeys = dict[tuple[object, ...], int]


def save_partial_copy(connection: Connection, snapshot: SourceSnapshot) -> StoredVolume | None:
    """Saves `snapshot` as a partial copy of a stored superset, if there is one, and returns that volume."""
    volume, snapshot_keys = snapshot.volume, _make_slice_keys(make_slice_rows(snapshot.volume))
    for stored, slices in _list_overlapping_volumes(connection, snapshot, snapshot_keys):
        stored_keys = _make_slice_keys(slices)
        if not (
            snapshot_keys.keys() < stored_keys.keys()
            and _has_same_contents(connection, snapshot, stored, stored_keys, snapshot_keys)
        ):
            continue
        intact_copies = [
            copy
            for copy in copies.list_copies(connection, stored.id)
            if not _has_shrunk(copy, slices, volume)
        ]
        complete_copies = [copy for copy in intact_copies if copy.location and copy.slice_indices is None]
        if complete_copies:
            delete_superseded(connection, snapshot, stored.id, None)
            if not any(_is_at_location(copy, volume) for copy in complete_copies):
                snapshot.save_copy(connection, stored.id, [stored_keys[key] for key in snapshot_keys])
            return stored
    return None


def delete_superseded(
    connection: Connection, snapshot: SourceSnapshot, volume_id: int, role: Role | None
) -> list[int]:
    """Deletes the volumes that `snapshot` replaces, and returns their ids.

    `snapshot` is a complete copy of `volume_id`, stored with `role`, or a partial one if `role` is None.
    An atlas volume is replaced only by an annotated volume that has all its images.
    """
    volume, snapshot_keys = snapshot.volume, _make_slice_keys(make_slice_rows(snapshot.volume))
    replaced_ids, stale_copies, larger_ids = set(), [], set()
    for stored, slices in _list_overlapping_volumes(connection, snapshot, snapshot_keys):
        stored_keys, stored_copies = _make_slice_keys(slices), copies.list_copies(connection, stored.id)
        other_copies = [copy for copy in stored_copies if copy.location and not _is_at_location(copy, volume)]
        has_grown = not other_copies and any(copy.location for copy in stored_copies)
        is_part = role and stored_keys.keys() < snapshot_keys.keys() and stored.role in ("archive", role)
        is_part = is_part and not volumes.would_lose_landmarks(connection, stored.id, volume_id)
        if is_part and (
            has_grown or _has_same_contents(connection, snapshot, stored, stored_keys, snapshot_keys)
        ):
            replaced_ids.add(stored.id)
            new_indices = [snapshot_keys[key] for key in stored_keys]
            for copy in other_copies:
                slice_indices = [new_indices[index] for index in get_copy_images(copy, slices)]
                copies.write_copy(connection, replace(copy, volume_id=volume_id, slice_indices=slice_indices))
        elif (
            stored_keys.keys() == snapshot_keys.keys() and stored.id != volume_id
        ):  # other pixels under the same UIDs
            stale_copies += [copy for copy in stored_copies if _is_at_location(copy, volume)]
        else:
            stale_copies += [copy for copy in stored_copies if _has_shrunk(copy, slices, volume)]
            if len(stored_keys) > len(snapshot_keys):
                larger_ids.add(stored.id)  # its files are intact, but only some were read
    stale_copies += [
        copy
        for copy in copies.list_by_anchor(connection, snapshot.anchors)
        if copy.volume_id not in larger_ids and (copy.volume_id, copy.anchor) != (volume_id, snapshot.anchor)
    ]
    for copy in sorted(stale_copies, key=lambda copy: copy.volume_id):
        # Check the role under the row lock, since the volume may have been added to the atlas meanwhile.
        if (owner := volumes.select_for_update(connection, copy.volume_id)) and owner.role == "atlas":
            copies.clear_location(connection, copy)  # `replace_corrected` looks for such copies
        elif owner:
            copies.delete_copy(connection, copy)
            if not copies.list_copies(connection, owner.id):
                replaced_ids.add(owner.id)
    if replaced_ids:
        volumes.delete_volumes(connection, replaced_ids)
    return sorted(replaced_ids)


def describe_replacements(replaced_ids: list[int]) -> tuple[str, ...]:
    return tuple(f"Replaces volume {volume_id}" for volume_id in replaced_ids)


def _list_overlapping_volumes(
    connection: Connection, snapshot: SourceSnapshot, snapshot_keys: _SliceKeys
) -> list[tuple[StoredVolume, Slices]]:
    """Locks and returns the patient's volumes that contain any of `snapshot_keys`."""
    study_uid, overlapping = snapshot.volume.header.study_uid, []
    for candidate in snapshot.list_series_volumes(connection):
        if candidate.study_uid == study_uid and (
            stored := volumes.select_for_update(connection, candidate.id)
        ):
            slices = volumes.read_slices(connection, stored.id)
            if snapshot_keys.keys() & _make_slice_keys(slices).keys():
                overlapping.append((stored, slices))
    return overlapping


def _has_same_contents(
    connection: Connection,
    snapshot: SourceSnapshot,
    stored: StoredVolume,
    stored_keys: _SliceKeys,
    snapshot_keys: _SliceKeys,
) -> bool:
    index_map = {index: snapshot_keys[key] for key, index in stored_keys.items() if key in snapshot_keys}
    return snapshot.has_contents(connection, stored.id, index_map)


def _is_at_location(copy: Copy, volume: Volume) -> bool:
    paths = {image.path for image in volume.images}
    return copy.location is not None and (
        copy.location == volume.location or any(file and file[0] in paths for file in copy.files or ())
    )


def _has_shrunk(copy: Copy, slices: Slices, volume: Volume) -> bool:
    """Whether `copy` is at the location of `volume` and no longer yields all its slices as one volume."""
    copy_images = list(get_copy_images(copy, slices).values())
    if not _is_at_location(copy, volume) or {(image.instance_uid, image.frame) for image in copy_images} <= {
        (image.instance_uid, image.frame) for image in volume.images
    }:
        return False
    if copy.location != volume.location:
        return not all(os.path.exists(image.path or "") for image in copy_images)  # noqa: PTH110 (this never raises)
    if volume.is_remote:  # a server's series is always read whole
        return True
    uids = {image.instance_uid for image in copy_images}
    return not any(
        len(current) >= len(copy_images) and uids <= {image.instance_uid for image in current.images}
        for current in reread_volumes(copy_images)
    )


def _make_slice_keys(slices: Slices) -> _SliceKeys:
    """Maps each slice's (UID, frame, z) to its index. A slice without a UID matches no other slice."""
    uids = (uid or object() for uid in slices.instance_uids)
    keys = zip(uids, slices.frames, np.round(slices.z_mm, 1).tolist(), strict=True)
    return {key: index for index, key in enumerate(keys)}
