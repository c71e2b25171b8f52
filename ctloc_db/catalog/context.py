"""The dependencies of every workflow: the atlas, its database, the home directory and a progress callback."""

from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING

from ctloc_db.anatomy.ranges import BodyRange, RangeLike, parse_range
from ctloc_db.catalog.database_atlas import DatabaseAtlas
from ctloc_db.errors import UsageError
from ctloc_db.inference.atlas import Atlas
from ctloc_db.inference.model import StoredModel

if TYPE_CHECKING:
    from ctloc_db.store.database import Connection, Database

Progress = Callable[[str, int, int | None], object]
"""Called with a task's name, its completed step count, and its total if known. At the end both are equal."""

type VolumeHook = Callable[[Connection, int, list[int]], object]
"""Called last in the transaction that inserts an archive volume, with its id and the ids that it replaces."""


class Context:
    def __init__(
        self,
        atlas: Atlas,
        home: Path,
        progress: Progress | None = None,
        on_new_volume: VolumeHook | None = None,
    ) -> None:
        self.atlas = atlas
        self.home = home
        self.progress: Progress = progress or (lambda task, completed, total: None)
        self.on_new_volume = on_new_volume

    @property
    def has_database(self) -> bool:
        return isinstance(self.atlas, DatabaseAtlas)

    @property
    def database_atlas(self) -> DatabaseAtlas:
        if not isinstance(self.atlas, DatabaseAtlas):
            raise UsageError("Stored volumes are in the database; with an atlas file, name the scan itself.")
        return self.atlas

    @property
    def database(self) -> Database:
        return self.database_atlas.database

    def get_model(self, reference: str | None = None) -> StoredModel:
        return self.atlas.get_model(reference)

    def parse_range(self, range_like: RangeLike) -> BodyRange:
        """Accepts the organs of this atlas, and no others."""
        return parse_range(range_like, self.atlas.list_organs)

    def track_progress[T](self, task: str, items: Iterable[T], total: int | None = None) -> Iterator[T]:
        """Yields `items`, and reports progress after each item."""
        total, completed = len(items) if isinstance(items, Sized) else total, 0
        try:
            self.progress(task, 0, total)
            for completed, item in enumerate(items, 1):
                yield item
                self.progress(task, completed, total)
        finally:
            self.progress(task, completed, completed)
