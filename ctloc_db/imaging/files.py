"""Finds and opens files, in directories and in (nested) zip files."""

import errno
import io
import os
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from ctloc_db.concurrency import CORE_COUNT
from ctloc_db.errors import CtlocError, Reason, RefusalError, UnavailableError
from ctloc_db.imaging import limits
from ctloc_db.imaging.decompress import DecompressedBuffer, inflate_stream

HEAD_BYTES = 16 * 1024  # enough to detect every format, and for most DICOM headers
STAGE_PREFIX = ".partial-"  # of `fetch`'s staging directory, which remains if the process is killed
_MAX_STREAMED_BYTES = 8 * limits.MIB  # larger members are extracted once, as seeking in a zip is slow
_GZIP_MEMBER = "/"  # pseudo-member for a gzip file's content; no zip member has this name
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_TRANSIENT_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE, errno.ETIMEDOUT}
_IGNORED_NAMES = {"__MACOSX", ".DS_Store", "Thumbs.db", "DICOMDIR"}


class File(NamedTuple):
    """A file on disk, or a member of (nested) zip files."""

    path: str
    members: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "/".join(part for part in (self.path, *self.members) if part != _GZIP_MEMBER)

    def with_gzip_layer(self) -> File:
        return File(self.path, (*self.members, _GZIP_MEMBER))

    def get_sibling(self, name: str) -> File:
        if self.members:
            member = posixpath.join(posixpath.dirname(self.members[-1]), name)
            return File(self.path, (*self.members[:-1], member))
        return File(str(Path(self.path).with_name(name)))

    def get_version(self) -> tuple[int, ...]:
        """Changes when the file does, so it can serve as a cache key."""
        return *get_file_version(self.path), os.getpid()

    def get_size(self) -> int:
        if not self.members:
            return get_file_version(self.path)[0]
        if self.members[-1] != _GZIP_MEMBER:
            return (
                _open_archive(File(self.path, self.members[:-1]), self.get_version())
                .getinfo(self.members[-1])
                .file_size
            )
        with self.open() as stream:
            return stream.seek(0, io.SEEK_END)

    def open(self, *, sequential: bool = False) -> IO[bytes]:
        """If `sequential` is true, the caller must not seek, and a large zip member is streamed."""
        if not self.members:
            # The default buffer would read 128 KiB for each header.
            return open(self.path, "rb", buffering=4096)  # noqa: PTH123
        version = self.get_version()
        container = File(self.path, self.members[:-1])
        if self.members[-1] == _GZIP_MEMBER:
            return decompress_file(container, 0, limits.MAX_UNPACKED_BYTES, version).open()
        archive = _open_archive(container, version)
        member = archive.getinfo(self.members[-1])
        limits.check_limit("The unpacked size in bytes", member.file_size, limits.MAX_UNPACKED_BYTES)
        if member.flag_bits & 1:
            raise RefusalError(Reason.UNREADABLE, "The zip file is encrypted; unpack it first")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # `zipfile` decompresses the other methods with unbounded memory use.
            raise RefusalError(Reason.NO_DECODER, "The zip file does not use deflate; unpack it first")
        if member.file_size > _MAX_STREAMED_BYTES and not sequential:
            return _extract_member(archive, member).open()
        return archive.open(member)


@contextmanager
def translate_parse_errors(subject: str) -> Iterator[None]:
    """Parsers raise arbitrary exceptions on corrupt input, and their messages may quote a path or a name."""
    try:
        yield
    except CtlocError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
            raise UnavailableError(f"{subject} cannot be read now: {error.strerror}") from None
        cause = error.strerror if isinstance(error, OSError) and error.strerror else "damaged or truncated"
        raise RefusalError(Reason.UNREADABLE, f"{subject} cannot be read: {cause}") from None


FileEntry = tuple[File, bytes | RefusalError]
"""A file with its first bytes, or with the error from reading them."""


def walk_files(root: Path) -> Iterator[FileEntry]:
    """Yields every file under `root`, including zip members."""
    for path, refusal in walk_paths(root):
        yield from [(File(path), refusal)] if refusal else expand_archive(File(path))


def walk_paths(root: Path) -> Iterator[tuple[str, RefusalError | None]]:
    """Yields paths in name order, with any access error. Follows symlinks, visiting each directory once."""
    if not root.is_dir():
        yield str(root), None
        return
    visited_directories = set()
    pending_directories = [str(root)]
    while pending_directories:
        directory = pending_directories.pop()
        try:
            with translate_parse_errors("The directory"):
                stat_result = Path(directory).stat()
                if (identity := (stat_result.st_dev, stat_result.st_ino or directory)) in visited_directories:
                    continue
                visited_directories.add(identity)
                entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except RefusalError as refusal:
            yield directory, refusal
            continue
        subdirectories = []
        for entry in entries:
            if _is_ignored(entry.name):
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
                yield (
                    entry.path,
                    RefusalError(Reason.NOT_FOUND, "The target of a symbolic link does not exist"),
                )
            elif entry.is_dir():
                subdirectories.append(entry.path)
            elif entry.is_file():  # opening a pipe would block indefinitely
                yield entry.path, None
        pending_directories += reversed(subdirectories)


def expand_archive(file: File) -> Iterator[FileEntry]:
    """Yields `file`, or its members if it is a zip."""
    return _expand_file(file, _ZipBudget())


@dataclass
class _ZipBudget:
    member_count: int = 0
    size_bytes: int = 0

    def add_members(self, members: list[zipfile.ZipInfo]) -> None:
        self.member_count += len(members)
        self.size_bytes += sum(member.file_size for member in members)
        limits.check_limit("The number of files in the zip", self.member_count, limits.MAX_ZIP_MEMBERS)
        limits.check_limit("The zip's unpacked size in bytes", self.size_bytes, limits.MAX_ZIP_BYTES)


def _expand_file(file: File, budget: _ZipBudget) -> Iterator[FileEntry]:
    names: list[str] | None = None
    try:
        with translate_parse_errors("The file"):
            with file.open(sequential=True) as stream:
                head = stream.read(HEAD_BYTES)
            if head.startswith(_ZIP_MAGIC):
                limits.check_limit("The nesting of zip files", len(file.members) + 1, limits.MAX_ZIP_DEPTH)
                members = _open_archive(file, file.get_version()).infolist()
                budget.add_members(members)
                names = sorted({member.filename for member in members if not member.is_dir()})
    except RefusalError as refusal:
        yield file, refusal
        return
    if names is None:
        yield file, head
    for name in names or ():
        if not any(map(_is_ignored, name.split("/"))):
            yield from _expand_file(File(file.path, (*file.members, name)), budget)


def _is_ignored(name: str) -> bool:
    return name in _IGNORED_NAMES or name.startswith(("._", STAGE_PREFIX))


@lru_cache(maxsize=CORE_COUNT + 1)
def decompress_file(file: File, start: int, size: int, version: tuple[int, ...]) -> DecompressedBuffer:
    """Decompresses at most `size` bytes of the gzip or zlib stream at `start`. Caches one per thread."""
    with file.open() as stream:
        stream.seek(start)
        return DecompressedBuffer(inflate_stream(stream, size))


@lru_cache(maxsize=limits.MAX_ZIP_DEPTH + CORE_COUNT)
def _open_archive(file: File, version: tuple[int, ...]) -> zipfile.ZipFile:
    if not file.members:
        return zipfile.ZipFile(file.path)
    stream = file.open()
    if isinstance(stream, zipfile.ZipExtFile):
        with stream:
            return zipfile.ZipFile(io.BytesIO(stream.read(_MAX_STREAMED_BYTES)))
    return zipfile.ZipFile(stream)


@lru_cache(maxsize=CORE_COUNT + 1)
def _extract_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> DecompressedBuffer:
    with archive.open(member) as stream:
        return DecompressedBuffer(iter(partial(stream.read, limits.MIB), b""))


def get_file_version(path: str) -> tuple[int, int, int]:
    """Copying can preserve a file's size and modification time, but not its change time."""
    stat_result = os.stat(path)  # noqa: PTH116
    return stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns
