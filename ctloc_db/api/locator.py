"""`Locator`: locating, cropping and fetching without a database."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from ctloc_db import starter
from ctloc_db.api.scans import ScanMethods
from ctloc_db.arguments import PathLike, coerce_path
from ctloc_db.catalog.context import Context, Progress
from ctloc_db.imaging.originals import get_file_version_digest
from ctloc_db.inference.file_atlas import FileAtlas

_STARTER = "starter"


class Locator(ScanMethods):
    """Loads the starter atlas, or a file from `ctloc model export`, into memory.

    It needs no database or network. It can be shared between threads and forked processes, and its pickle
    contains the file's path rather than the atlas.
    """

    def __init__(self, atlas: PathLike = _STARTER, *, progress: Progress | None = None) -> None:
        self._atlas = _STARTER if atlas == _STARTER else str(Path(coerce_path(atlas, "The atlas")).absolute())
        self._version = get_file_version_digest(self._atlas) if self._atlas != _STARTER else starter.VERSION
        path = starter.ATLAS if self._atlas == _STARTER else Path(self._atlas)
        super().__init__(Context(FileAtlas(path), path.parent, progress))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_locator, (self._atlas, self._version)


@lru_cache(maxsize=2)  # a process pool pickles the locator with every task
def _unpickle_locator(atlas: str, version: int) -> Locator:
    return Locator(atlas)
