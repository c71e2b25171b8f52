"""Runs PostgreSQL's programs, which reject root, as another user inside a root-only directory."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

# Under root, the server uses a uid that no distribution assigns: other services run as `nobody`, and
# could read the data. Only initdb, which needs a passwd entry, runs as `nobody`.
SERVER_UID = 65527

# Resolves to the working directory regardless of its parents' permissions and path length.
_WORKING_DIRECTORY = Path("/proc/self/cwd")


def is_root() -> bool:
    return os.geteuid() == 0


def chown_to_nobody(directory: Path) -> None:
    import pwd  # absent on Windows

    nobody = pwd.getpwnam("nobody")
    os.chown(directory, nobody.pw_uid, nobody.pw_gid)


def chown_to_server(directory: Path) -> None:
    # `directory` comes last, so that its owner indicates completion.
    for path in (*directory.rglob("*"), directory):
        os.chown(path, SERVER_UID, SERVER_UID, follow_symlinks=False)


def run_as_owner(
    command: Sequence[str | Path], data_directory: Path, log_file: IO[bytes], *, pass_fds: Sequence[int] = ()
) -> bool:
    """Runs `command` as the owner of `data_directory`. Returns whether it succeeded."""
    owner = data_directory.stat()
    user_options: dict[str, Any] = (
        {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []} if is_root() else {}
    )
    process = subprocess.run(
        command,
        cwd=data_directory,  # applied before the uid changes
        # The caller's environment holds secrets and libpq settings that are not meant for this server.
        env={
            "PGDATA": str(_WORKING_DIRECTORY if _WORKING_DIRECTORY.exists() else data_directory),
            "PATH": os.defpath,
            "LC_ALL": "C",
        },
        stdin=subprocess.DEVNULL,
        stdout=log_file,
        stderr=log_file,
        pass_fds=pass_fds,
        start_new_session=True,
        check=False,
        **user_options,
    )
    return process.returncode == 0
