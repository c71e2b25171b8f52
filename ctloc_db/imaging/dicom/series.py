"""Builds volumes from the slices of one series, for any pixel source."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from ctloc_db.concurrency import CORE_COUNT, map_in_threads
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.build_volume import build_volume
from ctloc_db.imaging.contents import Contents
from ctloc_db.imaging.dicom import pixels
from ctloc_db.imaging.dicom.slices import TRUNCATED, Slice
from ctloc_db.imaging.dicom.stacking import Stack, group_stacks
from ctloc_db.imaging.files import File, translate_parse_errors
from ctloc_db.imaging.hounsfield import Pixels
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.volume import Skipped, Volume


def read_local_hu(dicom_slice: Slice) -> Pixels:
    """Reads the HU of a slice in a file (`pixels` is their offset) or in memory (`pixels` is their bytes)."""
    if isinstance(dicom_slice.pixels, bytes):
        return pixels.read_hu(io.BytesIO(dicom_slice.pixels), dicom_slice)
    with File(dicom_slice.image.path or "", dicom_slice.image.members).open() as stream:
        return pixels.read_file_hu(stream, dicom_slice)


def build_series_volumes(source: str, slices: Iterable[Slice], **options: Any) -> Iterator[Volume | Skipped]:
    """Groups `slices` into stacks. `options` are passed to `build_stack_volume`."""
    stacks, strays = group_stacks(slices)
    for stack in stacks:
        try:
            yield build_stack_volume(source, stack, **options)
        except RefusalError as refusal:
            yield Skipped(source, refusal.reason, refusal.message, _list_file_names(stack))
    if strays:
        message = "The image fits no stack of its series"
        yield Skipped(source, Reason.STRAY_IMAGE, message, _list_file_names(strays))


def build_stack_volume(
    source: str,
    stack: Stack,
    *,
    read_hu: Callable[[Slice], Pixels] = read_local_hu,
    location: str | None = None,
    thread_count: int | None = None,
    image_source: ImageSource | None = None,
) -> Volume:
    """By default `location` is the files' common path, and only compressed pixels are read in threads."""
    is_compressed = stack[0].encoding.syntax not in pixels.UNCOMPRESSED_SYNTAXES
    contents = Contents(
        {index: dicom_slice.identity for index, dicom_slice in enumerate(stack) if dicom_slice.identity}
    )
    volume = build_volume(
        source=source,
        location=location or _find_common_location(stack),
        header=stack[len(stack) // 2].header,
        images=[dicom_slice.image for dicom_slice in stack],
        planes=[dicom_slice.plane for dicom_slice in stack],
        origins_mm=[dicom_slice.origin_mm for dicom_slice in stack],
        load=partial(
            _load_slices, stack, read_hu, contents, thread_count or (CORE_COUNT + 1 if is_compressed else 1)
        ),
        fingerprint=partial(_compute_fingerprint, stack, read_hu, contents),
    )
    volume.contents, volume.image_source = contents, image_source
    # Record truncated slices now, since some slices may never be read.
    volume.unreadable |= {
        index: pixels.INCOMPLETE_MESSAGE
        for index, dicom_slice in enumerate(stack)
        if dicom_slice.pixels == TRUNCATED
    }
    return volume


def _load_slices(
    stack: Stack,
    read_hu: Callable[[Slice], Pixels],
    contents: Contents,
    thread_count: int,
    indices: Sequence[int],
) -> Iterator[Pixels | RefusalError]:
    def load_slice(index: int) -> Pixels | RefusalError:
        try:
            with translate_parse_errors("The pixels"):
                hu = read_hu(stack[index])
            contents.record_slice(index, stack[index].identity, hu)
            return hu
        except RefusalError as refusal:
            return refusal

    return map_in_threads(load_slice, indices, thread_count)


def _compute_fingerprint(stack: Stack, read_hu: Callable[[Slice], Pixels], contents: Contents) -> str:
    """Also hashes the middle slice's pixels: anonymisers reuse UIDs, and many scans share a geometry."""
    middle = len(stack) // 2
    header = stack[middle].header
    digest = hashlib.sha256(repr((header.study_uid, header.series_uid)).encode())
    for dicom_slice in stack:
        # Adding 0.0 makes -0.0 the same as 0.0.
        coordinates = [
            round(value, 2) + 0.0 for value in (*dicom_slice.origin_mm, *dicom_slice.plane.to_centre_mm)
        ]
        digest.update(repr((dicom_slice.image.instance_uid, dicom_slice.image.frame, coordinates)).encode())
    for hu in _load_slices(stack, read_hu, contents, 1, [middle]):
        if isinstance(hu, RefusalError):  # otherwise a transient error would change the fingerprint
            raise hu
        digest.update(hu.astype("<f4").tobytes())
    return digest.hexdigest()


def _find_common_location(stack: Stack) -> str | None:
    paths = {dicom_slice.image.path for dicom_slice in stack if dicom_slice.image.path}
    if len(paths) <= 1:
        return next(iter(paths), None)
    return os.path.commonpath({path.rpartition(os.sep)[0] + os.sep for path in paths})


def _list_file_names(slices: Iterable[Slice]) -> tuple[str, ...]:
    images = (dicom_slice.image for dicom_slice in slices)
    return tuple(dict.fromkeys(File(image.path, image.members).name for image in images if image.path))
