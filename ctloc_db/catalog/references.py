"""Resolves volume references, for every method, command and route.

The store is imported lazily, since it loads SQLAlchemy, which locating a file does not need.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ctloc_db.catalog.context import Context
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.read import read_datasets, read_scans
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.imaging.voxels.in_memory import is_array, is_image, read_array, read_image
from ctloc_db.results import Fetched, Ingested, Match, Neighbour, Result, VolumeInfo

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from pydicom import Dataset

    from ctloc_db.catalog.stored_volume import OpenedVolume
    from ctloc_db.store.volumes import StoredVolume

_StoredRef = int | np.integer | Match | Ingested | Fetched | VolumeInfo | Neighbour
type _InMemoryRef = Dataset | list[Dataset] | np.ndarray | tuple[Any, Any] | SpatialImage | Volume
type VolumeRef = _StoredRef | str | os.PathLike[str] | _InMemoryRef
type VolumeRefs = VolumeRef | Iterable[VolumeRef]
Spacing = float | Sequence[float] | None

_ID_PATTERN = re.compile(r"(?:id:)?([0-9]{1,99})")


def parse_volume_id(reference: object) -> int | None:
    """The id in an integer, in text such as "67" or "id:67", or in a result. Accesses no file."""
    reference = getattr(reference, "volume", reference)
    if isinstance(reference, Integral) and not isinstance(reference, bool):
        return int(reference)
    return (
        int(match[1]) if isinstance(reference, str) and (match := _ID_PATTERN.fullmatch(reference)) else None
    )


def prefer_path(reference: VolumeRef) -> VolumeRef:
    """Treats a number as a path if that path exists, since input files are often named 1, 2, 3."""
    return Path(reference) if _is_numbered_path(reference) else reference  # type: ignore[arg-type]


def is_collection(value: Any) -> bool:
    """A list of datasets is one series, and an array is an image unless it is a 1-D array of references."""
    if is_array(value):
        return value.ndim == 1 and "float" not in str(value.dtype)
    return isinstance(value, Iterable) and not (
        isinstance(value, str | bytes) or is_image(value) or _extract_datasets(value)
    )


def flatten_references(value: Any) -> Iterator[VolumeRef]:
    """The references in arbitrarily nested collections."""
    if is_collection(value):
        for item in value:
            yield from flatten_references(item)
    else:
        yield value


def resolve_volumes(
    context: Context, reference: VolumeRef, source: ImageSource | None = None, spacing_mm: Spacing = None
) -> Iterator[Volume | Skipped]:
    """As `read_scans`. Pass the open `source` of a path or URL, and the spacing of an array."""
    try:
        if isinstance(reference, Volume):
            yield reference
        elif (volume_id := _parse_unambiguous_id(context, reference)) is not None:
            from ctloc_db.catalog.stored_volume import open_volume

            volume = open_volume(context, volume_id)
            _check_reference(reference, volume.stored)
            yield volume
        elif isinstance(reference, str | os.PathLike):
            yield from source.read_scans() if source else read_scans(reference)
        elif datasets := _extract_datasets(reference):
            yield from read_datasets(datasets)
        elif is_image(reference):
            yield from read_image(reference)
        elif not is_array(reference):
            raise UsageError(
                "Name a volume by its id, a result that has one, a path, a URL, pydicom datasets, a nibabel "
                f"or SimpleITK image, or an (array, affine); this {type(reference).__name__} names none."
            )
        elif spacing_mm is None:
            raise UsageError(
                "Give an array with its affine, as the pair (array, affine). A bare array needs spacing_mm, "
                "which only `locate` and `crop` take."
            )
        else:
            yield read_array(reference, spacing_mm)
    except RefusalError as refusal:
        yield Skipped(get_source_name(reference), refusal.reason, refusal.message)


def get_source_name(reference: VolumeRef) -> str:
    """The `source` of a result whose `reference` resolved to no volume."""
    if isinstance(reference, str | os.PathLike):
        return os.fspath(reference)
    if isinstance(reference, Volume):
        return reference.source
    return (
        "image"
        if is_image(reference)
        else "array"
        if is_array(reference)
        else str(parse_volume_id(reference))
    )


def resolve_single_volume(context: Context, reference: VolumeRef, label: str) -> Volume:
    """The only volume of `reference`. Messages use `label` instead, so that they contain no path.

    A series on a server that has been indexed counts as stored, so that no pixels are downloaded.
    """
    volume, skipped = None, []
    for scan in resolve_volumes(context, reference):
        if isinstance(scan, Skipped):
            skipped.append(Result(source="", status="skipped", reason=scan.reason, message=scan.message))
        elif volume is None:
            volume = scan
        else:
            message = f"{label} holds several volumes; name one series, or index them and give its id"
            raise RefusalError(Reason.SEVERAL_VOLUMES, message)
    if volume is None:
        first_failure = max(skipped, key=lambda result: result.failed)
        raise RefusalError(
            first_failure.reason or Reason.NOT_A_SCAN, f"{label} cannot be used: {first_failure.message}"
        )
    return (open_indexed_volume(context, volume) if volume.is_remote else None) or volume


def resolve_path_or_volume(context: Context, reference: VolumeRef) -> str | os.PathLike[str] | Volume:
    """Returns a path or URL unread, so that annotations can select among its volumes."""
    reference = prefer_path(reference)
    if isinstance(reference, str | os.PathLike | Volume) and parse_volume_id(reference) is None:
        return reference
    return resolve_single_volume(context, reference, "The scan")


def resolve_volume_id(context: Context, reference: VolumeRef) -> int:
    """The id of a stored volume. A number is always an id, and a scan resolves to its stored volume."""
    if (volume_id := parse_volume_id(reference)) is not None:
        from ctloc_db.store import volumes

        with context.database.snapshot() as connection:
            if row := volumes.get_volume(connection, volume_id):
                _check_reference(reference, row)
        return volume_id
    if stored := open_indexed_volume(context, resolve_single_volume(context, reference, "The scan")):
        return stored.stored.id
    raise RefusalError(Reason.NOT_FOUND, "This scan is not stored; `ctloc volumes` lists those that are")


def open_indexed_volume(context: Context, volume: Volume) -> OpenedVolume | None:
    """The stored volume that has the same images, under the same patient."""
    from ctloc_db.catalog.stored_volume import OpenedVolume, find_stored_volume, open_volume
    from ctloc_db.store import volumes

    if isinstance(volume, OpenedVolume):
        return volume
    if not context.has_database:
        return None
    if volume.is_remote and volume.header.series_uid:  # a fingerprint would load a slice from the server
        with context.database.snapshot() as connection:
            if not volumes.list_by_series(connection, volume.header.series_uid):
                return None
    stored = find_stored_volume(context, volume)
    return open_volume(context, stored.id) if stored else None


def _check_reference(reference: object, stored: StoredVolume) -> None:
    """A result may come from another database, in which its id referred to another volume."""
    patient, series_uid = (getattr(reference, name, None) for name in ("patient", "series_uid"))
    is_same_patient = patient in (None, stored.patient, stored.header_person, stored.stated_patient)
    if not is_same_patient or series_uid not in (None, stored.series_uid):
        message = f"Volume {stored.id} has another patient or series than this result names; search again"
        raise RefusalError(Reason.CHANGED, message)


def _parse_unambiguous_id(context: Context, reference: VolumeRef) -> int | None:
    if not _is_numbered_path(reference):
        return parse_volume_id(reference)
    if not context.has_database:
        return None
    from ctloc_db.store import volumes

    with context.database.snapshot() as connection:
        if volumes.get_volume(connection, int(str(reference))):
            raise UsageError(
                f"{reference} is both a stored volume and a path; write id:{reference} or ./{reference}"
            )
    return None


def _is_numbered_path(reference: VolumeRef) -> bool:
    return (
        isinstance(reference, str)
        and reference.isdecimal()
        and parse_volume_id(reference) is not None
        and Path(reference).exists()
    )


def _extract_datasets(value: object) -> list[Dataset]:
    """The datasets in `value`. Avoids the slow pydicom import: a dataset implies that it is loaded."""
    pydicom = sys.modules.get("pydicom")
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    return items if pydicom and all(isinstance(item, pydicom.Dataset) for item in items) else []
