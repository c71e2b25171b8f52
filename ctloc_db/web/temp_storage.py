"""Private temporary directories for uploads and downloads, deleted when the server stops."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fastapi import HTTPException
from filelock import FileLock, Timeout


class TempStorage:
    """Several servers may share `root`. On startup, each deletes the directories of killed servers."""

    def __init__(self, root: Path, max_transfers: int) -> None:
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
        with FileLock(root / "lock"):
            for server_directory in root.glob("server-*"):
                with suppress(Timeout, FileNotFoundError), FileLock(server_directory / "lock", timeout=0):
                    erase_directory(server_directory)
            self._directory = Path(tempfile.mkdtemp(prefix="server-", dir=root)).resolve()
            self._liveness_lock = FileLock(self._directory / "lock", thread_local=False)
            self._liveness_lock.acquire()
        self._transfer_semaphore = threading.BoundedSemaphore(max_transfers)

    @contextmanager
    def open_transfer(self) -> Iterator[Path]:
        """Yields a new directory. It is erased if the block raises; otherwise the caller must erase it."""
        if not self._transfer_semaphore.acquire(blocking=False):
            raise HTTPException(429, "Too many transfers are in progress; try again", {"Retry-After": "1"})
        directory = None
        try:
            directory = Path(tempfile.mkdtemp(dir=self._directory))
            yield directory
        except BaseException:
            if directory:
                erase_directory(directory)
            raise
        finally:
            self._transfer_semaphore.release()

    def close(self) -> None:
        erase_directory(self._directory)
        self._liveness_lock.release()


def erase_directory(directory: Path) -> None:
    """Truncates the files first, because a reader's cache may still have one open."""
    for file in directory.rglob("*"):
        with suppress(OSError):
            os.truncate(file, 0)
    shutil.rmtree(directory, ignore_errors=True)


def create_temporary_file(directory: Path) -> IO[bytes]:
    """The file is deleted when closed or garbage-collected, so an aborted download leaves nothing."""
    return tempfile.TemporaryFile(dir=directory.parent)
