"""The current state of a volume in files or on a server, with a cheap check for changes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ctloc_db.catalog.contents import (
    has_contents,
    has_identities,
    hash_identities,
    read_checksums,
    select_archive_slices,
)
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.demographics import hash_patient, resolve_patient
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.catalog.stored_volume import OpenedVolume, backfill_contents
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.files import get_file_version, translate_parse_errors
from ctloc_db.imaging.originals import hash_file_version
from ctloc_db.imaging.volume import Volume
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.store import copies, details, volumes
from ctloc_db.store.contents import StoredContents, read_contents, write_contents
from ctloc_db.store.copies import Copy
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import PatientHashes, StoredVolume


class SourceSnapshot:
    """The constructor reads no pixels. An in-memory volume has no image locations."""

    def __init__(self, context: Context, volume: Volume, hasher: PatientHasher) -> None:
        self.volume, self._context, self._hasher = volume, context, hasher
        if volume.contents:
            volume.contents.records_checksums = True
        images = volume.images if volume.location else []
        with translate_parse_errors("A file"):
            self._versions = {
                path: get_file_version(path) for path in {image.path for image in images} if path
            }
        self._image_locations = [
            (image.path or f"{volume.location}/{image.instance_uid}", image.members, image.frame or 0)
            for image in images
        ]
        self.anchor = hasher.hash_values(min(self._image_locations, default=None))
        self.stamp = hasher.hash_values(
            (volume.header.patient_id, volume.header.issuer),
            self._image_locations,
            [image.instance_uid for image in images],
            volume.z_mm.tolist(),
            sorted(self._versions.items()),
            *(image.version for image in images if image.version),
        )
        with context.database.snapshot() as connection:
            matching_copies = [
                copy for copy in copies.list_by_anchor(connection, [self.anchor]) if copy.stamp == self.stamp
            ]
        # Whether these exact files are already stored. False for a server, which has no modification times.
        self.is_unchanged = bool(matching_copies and self._versions)
        # Listing a server again must not download it again. A series' own URL is verified in full.
        is_listed = volume.is_remote and volume.source.rstrip("/") != volume.location
        self._trusted_ids = {copy.volume_id for copy in matching_copies if self.is_unchanged or is_listed}
        self._is_prefetched = False
        if self.is_unchanged:
            self.volume = replace(volume, fingerprint=lambda: matching_copies[0].fingerprint)

    @cached_property
    def anchors(self) -> list[str]:
        """For each image, the anchor of a copy that starts at that image."""
        return list(map(self._hasher.hash_values, self._image_locations))

    @cached_property
    def patient_hashes(self) -> PatientHashes:
        """The hashes that follow from the header alone."""
        if isinstance(self.volume, OpenedVolume):
            return self.volume.stored.patient_hashes
        return hash_patient(self._hasher, self.volume)

    def resolve_patient(self, connection: Connection, stored: StoredVolume | None) -> PatientHashes:
        if isinstance(self.volume, OpenedVolume):
            return self.patient_hashes
        return resolve_patient(connection, self._hasher, self.patient_hashes, stored)

    @property
    def header_hashes(self) -> tuple[str | None, str]:
        """The hashes under which this patient's volumes may be stored, the preferred one first."""
        return self.patient_hashes.header_patient, self._hasher.get_header_hashes(self.volume.header)[1]

    def list_series_volumes(self, connection: Connection) -> list[StoredVolume]:
        """The stored volumes with this series UID and this patient, since anonymisers reuse UIDs."""
        series_uid = self.volume.header.series_uid
        candidates = volumes.list_by_series(connection, series_uid) if series_uid else []
        return [stored for stored in candidates if stored.header_patient in self.header_hashes]

    def prefetch_contents(self) -> None:
        """Reads the data that `has_contents` compares, so that no transaction waits for the read."""
        volume = self.volume
        if self.is_unchanged or self._is_prefetched or not volume.contents:
            return
        self._is_prefetched = True
        fingerprint = volume.fingerprint()
        with self._context.database.snapshot() as connection:
            series_volumes = self.list_series_volumes(connection)
            missing_ids = [stored.id for stored in series_volumes if not read_contents(connection, stored.id)]
            locations = copies.get_locations(connection, missing_ids) if missing_ids else {}
        for volume_id, (_, location) in locations.items():
            if location != volume.location:
                backfill_contents(self._context, self._hasher, volume_id)
        for stored in (stored for stored in series_volumes if stored.fingerprint == fingerprint):
            with self._context.database.snapshot() as connection:
                expected = read_contents(connection, stored.id)
            if not (expected and self._is_match(stored.id, expected)):
                read_checksums(volume, select_archive_slices(volume.z_mm).tolist())

    def has_contents(
        self, connection: Connection, volume_id: int, index_map: Mapping[int, int] | None = None
    ) -> bool:
        """Whether the identifying tags and pixels match the recorded contents of `volume_id`, if any.

        `index_map` maps stored slice indices to those of `self.volume`, if one is a subset of the other.
        """
        if not self.volume.contents or (self.is_unchanged and volume_id in self._trusted_ids):
            return True
        expected = read_contents(connection, volume_id)
        return not expected or self._is_match(
            volume_id, expected.reindex(index_map) if index_map else expected
        )

    def _is_match(self, volume_id: int, expected: StoredContents) -> bool:
        compare = has_identities if volume_id in self._trusted_ids else has_contents
        return compare(self._hasher, self.volume, expected)

    def was_rewritten(self, connection: Connection, volume_id: int) -> bool:
        """Whether the images have changed in place since they were stored as `volume_id`."""
        if self.is_unchanged and volume_id in self._trusted_ids:
            return False
        anchored_copies = copies.list_by_anchor(connection, [self.anchor])
        stamps = [copy.stamp for copy in anchored_copies if copy.volume_id == volume_id]
        return any(stamp != self.stamp or not self.has_contents(connection, volume_id) for stamp in stamps)

    def has_verified_pixels(self, connection: Connection, volume_id: int) -> bool:
        """Whether stored digests prove that the slices which give the positions are those of `volume_id`."""
        if not self.volume.contents:  # the fingerprint of a voxel file covers every slice
            return True
        expected = read_contents(connection, volume_id)
        return bool(
            expected
            and expected.checksums.keys() >= set(sample_slices(self.volume.z_mm).tolist())
            and self._is_match(volume_id, expected)
        )

    def has_other_pixels(self, connection: Connection, volume_id: int, has_other_features: bool) -> bool:
        """Whether a slice that was read differs from `volume_id`. Without checksums, the features decide."""
        if not (self.volume.contents and self.was_rewritten(connection, volume_id)):
            return False
        if not (expected := read_contents(connection, volume_id)):
            return has_other_features
        checksums = self.volume.contents.checksums
        return any(
            checksums.get(index, checksum) != checksum for index, checksum in expected.checksums.items()
        )

    def _save_contents(self, connection: Connection, volume_id: int) -> None:
        assert self.volume.contents
        stored = read_contents(connection, volume_id)
        contents = StoredContents(hash_identities(self._hasher, self.volume), self.volume.contents.checksums)
        if stored and self._is_match(volume_id, stored):
            contents = StoredContents(
                {**contents.identities, **stored.identities}, {**contents.checksums, **stored.checksums}
            )
        else:
            copies.reset_versions(connection, volume_id)
        if contents != stored:
            write_contents(connection, volume_id, contents)

    def save_copy(
        self, connection: Connection, volume_id: int, slice_indices: list[int] | None = None
    ) -> None:
        """Records this snapshot as the latest copy of `volume_id`: complete, or only of `slice_indices`."""
        volume = self.volume
        if slice_indices is None and not isinstance(volume, OpenedVolume):
            instance_numbers = [image.instance_number for image in volume.images]
            details.write_metadata(connection, volume_id, volume.header.details, instance_numbers)
            if volume.contents and not self.is_unchanged:
                self._save_contents(connection, volume_id)
        if not volume.location:
            return
        versions = [
            image.version or hash_file_version(self._versions.get(image.path or ""))
            for image in volume.images
        ]
        latest = next(iter(copies.list_copies(connection, volume_id)), None)
        if not latest or (latest.anchor, latest.stamp, latest.versions) != (
            self.anchor,
            self.stamp,
            versions,
        ):
            files = [[image.path, *image.members] if image.path else None for image in volume.images]
            origin_fields = self.anchor, self.stamp, volume.fingerprint(), volume.source, volume.location
            copies.write_copy(connection, Copy(volume_id, *origin_fields, slice_indices, files, versions))


def check_readable(volume: Volume) -> None:
    """Refuses `volume` if a slice read has failed."""
    if volume.unreadable:
        cause = next(iter(volume.unreadable.values()))
        raise RefusalError(Reason.UNREADABLE, f"{cause} in a slice, so the volume is not stored")
