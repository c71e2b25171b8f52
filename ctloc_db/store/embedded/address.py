"""The address of the server's socket, which is in its private data directory."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from ctloc_db.errors import UnavailableError

PORT = 5432  # only part of the socket's name: the server does not listen on the network
SOCKET_NAME = f".s.PGSQL.{PORT}"
MAX_SOCKET_BYTES = 103  # macOS; Linux allows 107
LINKS_PARENT = Path("/tmp")  # not TMPDIR, which may itself be long


def get_socket_directory(data_directory: Path) -> Path:
    """`data_directory`, or a short symlink to it if libpq cannot use that path."""
    path = os.fsencode(data_directory / SOCKET_NAME)
    if len(path) <= MAX_SOCKET_BYTES and path.isascii() and b"," not in path:  # commas separate hosts
        return data_directory
    link = _ensure_link_directory() / hashlib.sha256(path).hexdigest()[:24]
    with contextlib.suppress(FileExistsError):
        link.symlink_to(data_directory)
    return link


def _ensure_link_directory() -> Path:
    directory = LINKS_PARENT / f"ctloc-{os.geteuid()}"
    with contextlib.suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    status = directory.lstat()
    # Another user with write access to `directory` could impersonate the server.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise UnavailableError(
            f"{directory} must be a directory that you own, with mode 0700. "
            "Remove it, or set CTLOC_HOME to a shorter path."
        )
    return directory
