"""Opens a stored volume. Slices and positions are loaded eagerly, and pixels lazily."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ctloc_db.catalog.contents import (
    expect_contents,
    has_contents,
    has_identities,
    hash_identities,
    read_checksums,
    select_archive_slices,
)
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.copies import CopyReader, get_copy_images, has_same_patient
from ctloc_db.catalog.estimate_rows import read_estimate
from ctloc_db.catalog.patients.hashing import PatientHasher, PatientKeyError
from ctloc_db.errors import CtlocError, Reason, RefusalError
from ctloc_db.imaging.originals import get_file_version_digest
from ctloc_db.imaging.volume import FullSlice, Grid, Header, Volume
from ctloc_db.imaging.voxels.block import HEADER_NOTES
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.series_metadata import SeriesMetadata
from ctloc_db.store import copies, details, grids, volumes
from ctloc_db.store.contents import StoredContents, read_contents, write_contents
from ctloc_db.store.copies import Copy
from ctloc_db.store.corrections import StoredCorrection, read_correction
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import Slices, StoredVolume


@dataclass(eq=False, kw_only=True)
class OpenedVolume(Volume):
    """A volume with its database records. Its slices are in the stored order."""

    stored: StoredVolume
    slices: Slices
    copies: CopyReader
    estimate: PositionEstimate  # with `correction` applied
    correction: StoredCorrection | None

    @property
    def bytes_moved(self) -> int:
        return self.copies.bytes_moved

    def use_copy[T](self, indices: Sequence[int], action: Callable[[Volume, list[int]], T]) -> T:
        return self.copies.use_valid_copy(indices, action)


def open_volume(context: Context, volume_id: int) -> OpenedVolume:
    with context.database.snapshot() as connection:
        stored = volumes.get_volume(connection, volume_id)
        if stored is None:
            raise RefusalError(
                Reason.NOT_FOUND, f"There is no volume {volume_id}; `ctloc volumes` lists them"
            )
        slices = volumes.read_slices(connection, volume_id)
        volume_copies = copies.list_copies(connection, volume_id)
        source, location = copies.get_locations(connection, [volume_id]).get(volume_id, (None, None))
        estimate = read_estimate(connection, stored, slices)
        correction = read_correction(connection, volume_id)
        quarter_turns = volumes.read_quarter_turns(connection, volume_id)
        tags, instance_numbers = details.read_metadata(connection, volume_id) or (
            SeriesMetadata(),
            [None] * len(slices.z_mm),
        )
        contents = read_contents(connection, volume_id)
    copy_reader = CopyReader(context, stored, slices, volume_copies, contents)
    return OpenedVolume(
        source=source or stored.name or str(volume_id),
        location=location,
        z_mm=slices.z_mm,
        images=[
            replace(image, instance_number=instance_numbers[index])
            for index, image in get_copy_images(None, slices).items()
        ],
        header=Header(
            study_uid=stored.study_uid,
            series_uid=stored.series_uid,
            frame_of_reference_uid=stored.frame_of_reference_uid,
            manufacturer=stored.manufacturer,
            body_part_examined=stored.body_part_examined,
            slice_thickness_mm=stored.slice_thickness_mm,
            details=tags,
        ),
        centre_mm=(stored.centre_x_mm, stored.centre_y_mm),
        read_grid=partial(_read_grid, context, stored, copy_reader, quarter_turns),
        read_full=partial(_read_full, stored, copy_reader),
        fingerprint=lambda: stored.fingerprint,
        notes=[note for code, note in HEADER_NOTES.items() if code in stored.warnings],
        quarter_turns=quarter_turns,
        stored=stored,
        slices=slices,
        copies=copy_reader,
        estimate=estimate,
        correction=correction,
    )


def find_stored_volume(context: Context, volume: Volume) -> StoredVolume | None:
    """The stored volume that has the same images and identifying tags, under the same patient."""
    if isinstance(volume, OpenedVolume):
        return volume.stored
    fingerprint = volume.fingerprint()
    with context.database.snapshot() as connection:
        candidates = [
            (stored, read_contents(connection, stored.id), _find_copy(connection, stored.id, volume))
            for stored in volumes.list_by_fingerprint(connection, fingerprint)
        ]
    with suppress(PatientKeyError):  # the caller can still read `volume` as an unindexed scan
        for stored, contents, copy in sorted(candidates, key=lambda candidate: candidate[2] is None):
            if has_same_patient(context, stored, volume) and (
                not contents or _is_copy(context, volume, contents, copy)
            ):
                return stored
    return None


def _find_copy(connection: Connection, volume_id: int, volume: Volume) -> Copy | None:
    candidates = copies.list_copies(connection, volume_id) if volume.location else ()
    return next((copy for copy in candidates if copy.location == volume.location), None)


def _is_copy(context: Context, volume: Volume, contents: StoredContents, copy: Copy | None) -> bool:
    """`copy` is the copy at the location of `volume`. A server's slices are compared only when read."""
    if not volume.is_remote:
        is_unchanged = copy and copy.versions == [
            get_file_version_digest(image.path) for image in volume.images
        ]
        return is_unchanged or has_contents(PatientHasher(context), volume, contents)
    hasher = PatientHasher(context)
    is_match = has_identities(hasher, volume, contents)
    if is_match and copy:
        expect_contents(hasher, volume, contents)
    return is_match


def backfill_contents(context: Context, hasher: PatientHasher, volume_id: int) -> None:
    """Reads the contents of a volume of schema 0009, if its copy can be reached."""

    def read_copy(copy: Volume, rows: list[int]) -> StoredContents:
        checksums = read_checksums(copy, select_archive_slices(copy.z_mm).tolist())
        return StoredContents(hash_identities(hasher, copy), checksums)

    with suppress(CtlocError):
        volume = open_volume(context, volume_id)
        contents = volume.copies.use_valid_copy(range(len(volume)), read_copy, needs_all_slices=True)
        with context.database.transaction() as connection:
            if volumes.select_for_update(connection, volume_id) and not read_contents(connection, volume_id):
                write_contents(connection, volume_id, contents)


def _normalise_indices(stored: StoredVolume, indices: Sequence[int]) -> list[int]:
    return [range(stored.slice_count)[index] for index in indices]


def _read_grid(
    context: Context,
    stored: StoredVolume,
    copy_reader: CopyReader,
    quarter_turns: int,
    indices: Sequence[int],
) -> Grid:
    """Reads the stored grid of an atlas volume if there is one, and else a copy."""
    indices = _normalise_indices(stored, indices)
    if stored.role == "atlas":
        sorted_indices, order = np.unique(indices, return_inverse=True)
        with context.database.snapshot() as connection:
            grid = grids.read_grid(connection, stored.id, sorted_indices.tolist())
        if len(grid):
            return grid[order]

    def read_copy(copy: Volume, rows: list[int]) -> Grid:
        grid = copy.rotate_grid(quarter_turns).read_grid(rows)
        if unreadable_rows := copy.unreadable.keys() & rows:
            raise RefusalError(Reason.UNREADABLE, copy.unreadable[min(unreadable_rows)])
        return grid

    # The grid's size depends on all slices.
    return copy_reader.use_valid_copy(indices, read_copy, needs_all_slices=True)


def _read_full(stored: StoredVolume, copy_reader: CopyReader, indices: Sequence[int]) -> Iterator[FullSlice]:
    def read_copy(copy: Volume, rows: list[int]) -> Iterator[FullSlice]:
        assert copy.read_full
        return iter(list(copy.read_full(rows)))

    return (
        copy_reader.use_valid_copy(_normalise_indices(stored, indices), read_copy)
        if len(indices)
        else iter(())
    )
