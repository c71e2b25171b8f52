"""The metadata that identifies a scan in the viewer and in volume lists."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher, PatientKeyError, make_key_file
from ctloc_db.imaging.volume import Volume
from ctloc_db.results import Role
from ctloc_db.series_metadata import SeriesMetadata
from ctloc_db.store import browsing, details, volumes
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.search.list_volumes import get_overviews


@dataclass(frozen=True, kw_only=True)
class Label:
    """A `Match` and a `Prior` have these keys too."""

    volume: int | None
    patient: str | None  # a keyed hash
    study_date: str | None
    series_number: int | None
    acquisition_number: int | None
    series_description: str | None
    location: str | None


@dataclass(frozen=True, kw_only=True)
class VolumeListEntry(Label):
    role: Role
    summary: str
    slice_count: int


def build_label(
    context: Context, volume: Volume, stored: StoredVolume | None, duplicate: StoredVolume | None
) -> Label:
    """`duplicate` is the stored volume with the same images as `volume`."""
    patient = duplicate.patient if duplicate else None
    if duplicate is None:
        with suppress(PatientKeyError, OSError):
            make_key_file(context)  # a new database has no key yet
            hasher = PatientHasher(context)
            patient = hasher.hash_header(volume.header) if hasher.has_key else None
    return _create_label(stored.id if stored else None, patient, volume.header.details, volume.location)


def browse_volumes(
    context: Context,
    volume_ids: Sequence[int],
    volume_filter: browsing.VolumeFilter | None,
    search_text: str,
    before_id: int | None,
    limit: int,
) -> list[VolumeListEntry]:
    with context.database.snapshot() as connection:
        page_ids = browsing.list_newest_volume_ids(
            connection, volume_ids, volume_filter, search_text, before_id, limit
        )
        tags = details.read_metadata_by_volume(connection, page_ids)
        overviews = get_overviews(connection, page_ids)
        stored_volumes = [
            volume for volume_id in page_ids if (volume := volumes.get_volume(connection, volume_id))
        ]
    return [
        VolumeListEntry(
            **vars(
                _create_label(
                    volume.id,
                    volume.patient,
                    tags.get(volume.id, SeriesMetadata()),
                    overviews[volume.id]["location"],
                )
            ),
            role=volume.role,
            summary=overviews[volume.id]["summary"],
            slice_count=volume.slice_count,
        )
        for volume in stored_volumes
    ]


def _create_label(
    volume_id: int | None, patient: str | None, tags: SeriesMetadata, location: str | None
) -> Label:
    return Label(
        volume=volume_id,
        patient=patient,
        study_date=tags.study_date_text,
        series_number=tags.series_number,
        acquisition_number=tags.acquisition_number,
        series_description=tags.series_description,
        location=location,
    )
