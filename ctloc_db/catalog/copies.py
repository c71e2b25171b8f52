"""Reads a stored volume's images from the first copy that is unchanged since indexing."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ctloc_db.catalog.contents import expect_contents
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher, is_real_id
from ctloc_db.errors import CtlocError, Reason, RefusalError
from ctloc_db.imaging.contents import CHANGED_MESSAGE
from ctloc_db.imaging.originals import get_file_version_digest, reopen_images
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.sources.files import reread_volumes
from ctloc_db.imaging.sources.urls import open_source
from ctloc_db.imaging.volume import Image, Volume
from ctloc_db.store.contents import StoredContents
from ctloc_db.store.copies import Copy, is_missing_path
from ctloc_db.store.volumes import Slices, StoredVolume
from ctloc_db.urls import is_url

NO_IMAGES_MESSAGE = "The volume's images are not at this site; index them first"


def get_copy_images(copy: Copy | None, slices: Slices) -> dict[int, Image]:
    """The images of `copy`, by slice index."""
    slice_indices = (copy and copy.slice_indices) or range(len(slices.z_mm))
    files = (copy and copy.files) or [None] * len(slice_indices)
    return {
        index: Image(
            file[0] if file else None,
            tuple(file[1:]) if file else (),
            slices.instance_uids[index],
            frame=slices.frames[index],
        )
        for index, file in zip(slice_indices, files, strict=True)
    }


def has_same_patient(context: Context, stored: StoredVolume, volume: Volume) -> bool:
    """Needs the patient key only if the stored volume's header had an id."""
    if stored.header_patient is None:
        return not is_real_id(volume.header.patient_id or "")
    return stored.header_patient in PatientHasher(context).get_header_hashes(volume.header)


class CopyReader:
    def __init__(
        self,
        context: Context,
        stored: StoredVolume,
        slices: Slices,
        copies: Sequence[Copy],
        contents: StoredContents | None,
    ) -> None:
        self._context, self._stored, self._slices, self._contents = context, stored, slices, contents
        located_copies = [copy for copy in copies if copy.location]
        # The copies may be an original and its de-identified version.
        if contents is None and stored.series_uid:
            located_copies = sorted(located_copies, key=lambda copy: is_missing_path(copy.location or ""))[:1]
        self._copies = sorted(located_copies, key=lambda copy: is_url(copy.location or ""))
        self._sources: dict[str, ImageSource] = {}
        # By anchor: the volume and its file digests.
        self._verified_copies: dict[str, tuple[Volume, list[int]]] = {}

    @property
    def bytes_moved(self) -> int:
        return sum(source.bytes_moved for source in self._sources.values())

    def use_valid_copy[T](
        self,
        indices: Sequence[int],
        action: Callable[[Volume, list[int]], T],
        *,
        needs_all_slices: bool = False,
    ) -> T:
        """Calls `action` with a copy and the positions of `indices` in that copy.

        After an error, tries the next copy. Unless `needs_all_slices`, the volume may contain only `indices`.
        """
        errors: list[CtlocError] = []
        for copy in self._copies:
            images = get_copy_images(copy, self._slices)
            if not images.keys() >= set(indices):
                continue
            try:
                volume, rows = self._open_copy(copy, images, indices, needs_all_slices)
                volume.source, volume.location = copy.source or volume.source, copy.location
                return action(volume, rows)
            except CtlocError as error:
                if getattr(error, "reason", None) == Reason.EXISTS:  # an error of the output, not of the copy
                    raise
                errors.append(error)
        raise errors[0] if errors else RefusalError(Reason.NOT_FOUND, NO_IMAGES_MESSAGE)

    def _open_copy(
        self, copy: Copy, images: dict[int, Image], indices: Sequence[int], needs_all_slices: bool
    ) -> tuple[Volume, list[int]]:
        """Reads only as much of `copy` as is needed to verify that `indices` are unchanged."""
        location, get_digest = copy.location or "", cache(get_file_version_digest)
        row_by_index = {index: row for row, index in enumerate(images)}
        rows = [row_by_index[index] for index in indices]

        def has_file_digests(digests: Sequence[int] | None) -> bool:
            return digests is not None and all(
                get_digest(images[i].path) == digests[row_by_index[i]] for i in indices
            )

        volume, digests = self._verified_copies.get(copy.anchor, (None, None))
        if volume and has_file_digests(digests):
            return volume, rows
        if copy.anchor not in self._sources:
            self._sources[copy.anchor] = open_source(location)
        source, is_remote = self._sources[copy.anchor], is_url(location)
        is_unchanged = not is_remote and has_file_digests(copy.versions)
        is_dicom = self._stored.origin == "site" and not images[indices[0]].is_voxel_layer

        # An image's version verifies that image, so the other images need not be opened.
        if is_dicom and not needs_all_slices and (is_unchanged or (is_remote and any(copy.versions or ()))):
            sorted_indices = sorted(set(indices))
            partial_volume = reopen_images(location, [images[index] for index in sorted_indices], source)
            versions = [copy.versions and copy.versions[row_by_index[index]] for index in sorted_indices]
            if is_unchanged or [image.version for image in partial_volume.images] == versions:
                return partial_volume, np.searchsorted(sorted_indices, indices).tolist()

        # Otherwise verify the fingerprint of the whole copy, and the checksums of the slices that are read.
        all_images = list(images.values())
        digests = [get_digest(image.path) for image in all_images]
        candidates = [reopen_images(location, all_images, source)] if is_dicom else reread_volumes(all_images)
        volume = (
            candidates[0]
            if is_unchanged and len(candidates) == 1
            else self._select_matching_volume(copy, candidates)
        )
        if self._contents and not is_unchanged:
            expect_contents(PatientHasher(self._context), volume, self._contents.reindex(row_by_index))
        self._verified_copies[copy.anchor] = volume, digests
        return volume, rows

    def _select_matching_volume(self, copy: Copy, candidates: list[Volume]) -> Volume:
        """Compares fingerprint and patient, since tools that rewrite those often keep the UIDs."""
        if not candidates:
            raise RefusalError(Reason.NOT_FOUND, "The images are no longer where they were")
        for volume in candidates:
            if volume.fingerprint() == copy.fingerprint and has_same_patient(
                self._context, self._stored, volume
            ):
                return volume
        raise RefusalError(Reason.CHANGED, CHANGED_MESSAGE)
