"""PostgreSQL's programs: installed once, and shared by every home of one user."""

import logging
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from ctloc_db.errors import UnavailableError
from ctloc_db.store.embedded.account import is_root

MAJOR_VERSION = 18
SPECS = (f"postgresql {MAJOR_VERSION}.*", "pgvector >=0.8")
COMPLETION_MARKER = ".complete"  # written last, so that an interrupted installation is repeated
INSTALL_TIMEOUT_S = 900
ROOT_CACHE = Path("/var/cache/ctloc")  # the server's account cannot enter root's home

log = logging.getLogger(__name__)


def ensure_program_directory(home: Path) -> Path:
    """The directory of `postgres`, `psql` and the other programs. Installs them if they are missing."""
    prefix = _get_cache_directory(home) / f"postgresql-{MAJOR_VERSION}-{platform.machine()}"
    if not ((prefix / COMPLETION_MARKER).exists() and (prefix / "bin" / "postgres").exists()):
        _install_programs(prefix)
    return prefix / "bin"


def _get_cache_directory(home: Path) -> Path:
    if configured_path := os.environ.get("CTLOC_CACHE"):
        return Path(configured_path).expanduser().absolute()
    if is_root():
        return ROOT_CACHE
    cache = platformdirs.user_cache_path("ctloc")
    existing_ancestor = next(directory for directory in (cache, *cache.parents) if os.path.exists(directory))  # noqa: PTH110
    # A container's or a service's user often has no home directory to write to.
    return cache if os.access(existing_ancestor, os.W_OK | os.X_OK) else home / "cache"


def _make_writable_cache(cache: Path) -> None:
    for directory in reversed((cache, *cache.parents)):
        if not directory.exists():
            directory.mkdir(exist_ok=True)
            if is_root():
                directory.chmod(0o755)  # the server's account needs access regardless of the umask
    tempfile.TemporaryFile(dir=cache).close()  # raises the real error now, not a download error later


def _install_programs(prefix: Path) -> None:
    log.warning("Installing PostgreSQL and pgvector from conda-forge (about 40 MB, only once)")
    script = Path(__file__).with_name("download.py")
    try:
        _make_writable_cache(prefix.parent)
        if not (prefix / "bin" / "postgres").exists():
            (prefix / COMPLETION_MARKER).unlink(missing_ok=True)
        subprocess.run(
            [sys.executable, "-P", script, prefix, COMPLETION_MARKER, *SPECS],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            umask=0o022,
            timeout=INSTALL_TIMEOUT_S,
            check=True,
        )
    except OSError as error:
        raise UnavailableError(
            f"Cannot install PostgreSQL in {prefix.parent} ({error.strerror}). "
            "Set CTLOC_CACHE to a writable directory."
        ) from error
    except subprocess.SubprocessError as error:
        cause = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else "timed out"
        raise UnavailableError(
            "Could not install PostgreSQL from conda-forge. The first use needs the network once: "
            "connect (or set HTTPS_PROXY) and try again, or set CTLOC_DATABASE_URL to a PostgreSQL "
            f"server that has pgvector. Cause: {cause}"
        ) from error
