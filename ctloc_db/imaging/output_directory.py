"""Writes files to an output directory: all or none, and without overwriting existing files."""

import fcntl
import filecmp
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.files import STAGE_PREFIX

_URL_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # one slash, since a `Path` drops the second
_UID_PATTERN = re.compile(r"[0-9]+(\.[0-9]+)*")
_MAX_UID_LENGTH = 64


def validate_output_directory(out: str | os.PathLike[str]) -> Path:
    """Returns `out` as a directory path. The directory need not exist yet."""
    if _URL_PATTERN.match(name := os.fspath(out)):
        raise UsageError("The output must be a directory, or a server as dicom://AE@HOST:PORT.")
    existing_ancestor = next(filter(os.path.lexists, (Path(name), *Path(name).parents)), "")
    if not name or "\0" in name or not os.path.isdir(existing_ancestor):  # noqa: PTH112 (this never raises)
        raise UsageError("The output must be a directory.")
    return Path(name)


def make_dicom_filename(slice_index: int, uid: str | None, data: bytes) -> str:
    """Filenames sort in slice order. `uid` is untrusted, so it is used only if it is well-formed."""
    is_valid_uid = uid and len(uid) <= _MAX_UID_LENGTH and _UID_PATTERN.fullmatch(uid)
    return f"{slice_index:05}-{uid if is_valid_uid else hashlib.sha256(data).hexdigest()[:32]}.dcm"


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yields a staging directory whose files move to `directory` if the block raises no exception."""
    with open_staging_directory(directory) as staging_directory:
        yield staging_directory
        move_files({file: directory / file.name for file in sorted(staging_directory.iterdir())})


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yields a temporary subdirectory of `directory`. On an exception, removes the directories it created."""
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=directory) as staging_directory:
            yield Path(staging_directory)
    except BaseException:
        for path in created_directories:
            with suppress(OSError):
                path.rmdir()
        raise


def move_files(targets: Mapping[Path, Path]) -> None:
    """Moves each file by one atomic rename, so a killed process leaves only complete files.

    An existing target with the same content is kept. If its content differs, no file is moved.
    """
    new_files = [file for file, target in targets.items() if _is_move_needed(file, target)]
    try:
        for file in new_files:
            targets[file].parent.mkdir(parents=True, exist_ok=True)
            file.replace(targets[file])
    except BaseException:
        for file in new_files:
            if not file.exists():
                targets[file].unlink(missing_ok=True)
        raise


def has_conflict(entry: Path, targets: Mapping[Path, Path]) -> bool:
    """Whether `move_files` would be refused, or `entry`, a target or their directory, holds other data."""
    try:
        for file, target in targets.items():
            _is_move_needed(file, target)
    except RefusalError:
        return True
    if entry.is_dir():
        return not set(entry.iterdir()) <= set(targets.values())
    return os.path.lexists(entry) and entry not in targets.values()


def _is_move_needed(file: Path, target: Path) -> bool:
    """An empty `target` may be overwritten: it has no data to lose, and a crash can leave one."""
    if not os.path.lexists(target) or (target.is_file() and not target.lstat().st_size):
        return True
    if target.is_file() and filecmp.cmp(file, target, shallow=False):
        return False
    message = f"Another file named {file.name} already exists in the directory; nothing was written"
    if target.name != file.name:  # it comes from a template, so it can contain a patient id
        message = "Another file already has this scan's name in the directory; nothing was written"
    raise RefusalError(Reason.EXISTS, message)


def replace_file(path: Path, data: bytes) -> None:
    """Writes `path` atomically. The caller must hold the lock of its directory."""
    temporary_path = path.with_name(STAGE_PREFIX + path.name)  # fixed, so killed runs leave at most one
    try:
        with temporary_path.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """A file cannot hold the lock, because `replace_file` replaces its inode."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
