"""A script that installs conda packages: `python download.py PREFIX MARKER SPEC...`.

It runs in a subprocess, to isolate the caller from rattler's threads, event loop and umask.
"""

import asyncio
import shutil
import sys
from pathlib import Path

import rattler
from filelock import FileLock

CHANNEL = "conda-forge"


async def install_packages(prefix: Path, specs: list[str]) -> None:
    # Installed files are hard links into the cache, which must be on the file system of `prefix`.
    cache_directory = prefix.with_name(f"{prefix.name}.downloads")
    for stale_directory in (prefix, cache_directory):
        shutil.rmtree(stale_directory, ignore_errors=True)
    records = await rattler.solve(
        [CHANNEL],
        specs,
        gateway=rattler.Gateway(cache_dir=cache_directory / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=cache_directory / "packages",
        execute_link_scripts=False,
        show_progress=False,
    )
    shutil.rmtree(cache_directory)


def main(prefix: Path, marker: str, specs: list[str]) -> None:
    with FileLock(prefix.with_name(f"{prefix.name}.lock"), mode=0o600):
        if not (prefix / marker).exists():
            asyncio.run(install_packages(prefix, specs))
            (prefix / marker).touch()


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    except Exception as error:
        sys.exit(str(error))
