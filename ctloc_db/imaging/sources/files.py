"""Files, directories and zip archives as a source of volumes."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.decompress import GZIP_MAGIC, inflate_stream
from ctloc_db.imaging.dicom import headers
from ctloc_db.imaging.dicom.grouping import SeriesGrouper, get_series_key
from ctloc_db.imaging.dicom.series import build_stack_volume
from ctloc_db.imaging.dicom.slices import TRUNCATED, Slice, parse_slices
from ctloc_db.imaging.files import (
    HEAD_BYTES,
    File,
    FileEntry,
    expand_archive,
    translate_parse_errors,
    walk_files,
)
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.volume import Image, Skipped, Volume
from ctloc_db.imaging.voxels import nifti, nrrd_metaimage
from ctloc_db.imaging.voxels.block import Block, build_block_volumes

_VOXEL_HEADER_READERS = (
    nifti.read_header,
    nrrd_metaimage.read_nrrd_header,
    nrrd_metaimage.read_metaimage_header,
)


class FileSource(ImageSource):
    def __init__(self, path: str) -> None:
        self._path = path

    def read_scans(self) -> Iterator[Volume | Skipped]:
        source = self._path
        if not (os.path.isdir(source) or os.path.isfile(source)):  # noqa: PTH112, PTH113 (these never raise)
            yield Skipped(source, Reason.NOT_FOUND, "There is no such file or directory")
            return
        is_empty = True
        for result in read_files(source, walk_files(Path(source).resolve())):
            is_empty = False
            yield result
        if is_empty:
            yield Skipped(source, Reason.NOT_A_SCAN, "There are no files to read")

    def read_headers(self, location: str, images: Sequence[Image]) -> list[Slice | RefusalError]:
        return [frame for file in dict.fromkeys(map(_get_file, images)) for frame in _read_slices(file)]

    def build_volume(self, location: str, slices: list[Slice]) -> Volume:
        return build_stack_volume(location, slices)

    def read_originals(self, location: str, images: Sequence[Image]) -> Iterator[bytes]:
        return map(_read_original, images)


def read_files(source: str, files: Iterable[FileEntry]) -> Iterator[Volume | Skipped]:
    """The volumes in `files`, which come from `walk_files` or `expand_archive`."""
    grouper = SeriesGrouper(source)
    for file, head in files:
        directory = file.name.rpartition("/")[0]
        volumes: list[Volume] = []
        try:
            if isinstance(head, RefusalError):
                raise head
            with translate_parse_errors("The header"):
                if head.startswith(GZIP_MAGIC) and headers.is_dicom(inflated_head := _decompress_head(head)):
                    file, head = file.with_gzip_layer(), inflated_head
                if headers.is_dicom(head):
                    frames, offset = header = headers.read_header(head, file.open)
                    if not headers.is_complete(header, head, file.get_size(), file.open):
                        offset = TRUNCATED
                    for parsed_slice in parse_slices(frames, offset, file.path, file.members):
                        grouper.add_slice(parsed_slice, get_series_key(frames[0], directory), file.name)
                else:
                    volumes = build_block_volumes(source, file, read_block(file, head))
        except RefusalError as refusal:
            grouper.add_slice(refusal, directory, file.name)
        yield from volumes
        yield from grouper.evict_oldest()
    yield from grouper.flush_groups()


def _decompress_head(head: bytes) -> bytes:
    return b"".join(inflate_stream(io.BytesIO(head), HEAD_BYTES))


def read_block(file: File, head: bytes) -> Block:
    for read_header in _VOXEL_HEADER_READERS:
        if block := read_header(file, head):
            return block
    if not head:
        raise RefusalError(Reason.NOT_A_SCAN, "The file is empty")
    raise RefusalError(Reason.NOT_A_SCAN, "The file is not DICOM, NIfTI, NRRD, MetaImage or zip")


def reread_volumes(images: Sequence[Image]) -> list[Volume]:
    """The volumes that the files of `images` currently contain."""
    files = (entry for file in dict.fromkeys(map(_get_file, images)) for entry in expand_archive(file))
    return [scan for scan in read_files("", files) if isinstance(scan, Volume)]


def _read_slices(file: File) -> list[Slice | RefusalError]:
    if not os.path.exists(file.path):  # noqa: PTH110 (this never raises)
        return []
    with translate_parse_errors("An image's file"):
        with file.open(sequential=True) as stream:
            head = stream.read(HEAD_BYTES)
        return parse_slices(*headers.read_header(head, file.open), *file)


def _get_file(image: Image) -> File:
    if image.path is None:
        raise UsageError("The volume does not come from files")
    return File(image.path, tuple(image.members))


def _read_original(image: Image) -> bytes:
    with translate_parse_errors("An image's file"):
        with _get_file(image).open() as stream:
            data = stream.read()
        headers.read_instance(data, image.instance_uid)
    return data
