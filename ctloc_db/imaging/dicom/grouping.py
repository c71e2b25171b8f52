"""Groups slices into series during a directory walk, in bounded memory.

A series is complete only after the walk, since its files may come in any order. Until then, the least
recently updated series are spilled to a temporary file.
Some exports put each slice in a separate series, so a study's single-image series are merged at the end.
"""

import io
import pickle
import tempfile
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from typing import IO, NamedTuple

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.dicom.series import build_series_volumes
from ctloc_db.imaging.dicom.slices import Slice
from ctloc_db.imaging.dicom.stacking import merge_single_image_series
from ctloc_db.imaging.dicom.tags import Tags
from ctloc_db.imaging.volume import Skipped, Volume

MAX_FILES_IN_MEMORY = 20_000


class SeriesKey(NamedTuple):
    """Anonymisers reuse series UIDs and sometimes drop them, so the UID alone is not enough."""

    patient: str | None
    study: str | None
    uid_or_directory: str | None


def get_series_key(frame: Tags, directory: str | None) -> SeriesKey:
    return SeriesKey(
        frame.get("PatientID"), frame.get("StudyInstanceUID"), frame.get("SeriesInstanceUID", directory)
    )


class _RefusalKey(NamedTuple):
    group: Hashable
    reason: Reason
    message: str


class SeriesGrouper:
    def __init__(self, source: str) -> None:
        self._source = source
        self._groups: OrderedDict[Hashable, list] = OrderedDict()
        self._item_count = 0
        self._spill_offsets: dict[Hashable, array] = defaultdict(lambda: array("q"))
        self._spill_file: IO[bytes] | None = None

    def add_slice(self, parse_result: Slice | RefusalError, group: Hashable, file_name: str | None) -> None:
        """`group` is the slice's series. Files of a group with the same refusal are reported together."""
        is_refused = isinstance(parse_result, RefusalError)
        key = (
            _RefusalKey(group, parse_result.reason, parse_result.message)
            if isinstance(parse_result, RefusalError)
            else group
        )
        self._groups.setdefault(key, []).append(file_name if is_refused else parse_result)
        self._groups.move_to_end(key)
        self._item_count += 1

    def evict_oldest(self) -> Iterator[Volume | Skipped]:
        while self._item_count > MAX_FILES_IN_MEMORY and len(self._groups) > 1:
            key, items = self._groups.popitem(last=False)
            self._item_count -= len(items)
            if isinstance(key, _RefusalKey):
                yield from self._build_results(key, items)
            else:
                self._spill_to_disk(key, items)

    def flush_groups(self) -> Iterator[Volume | Skipped]:
        """Yields the remaining groups, volumes before refusals."""
        keys = dict.fromkeys([*self._spill_offsets, *self._groups])
        last_key_by_study = {key[:2]: key for key in keys if isinstance(key, SeriesKey)}
        single_images: dict[Hashable, list[Slice]] = defaultdict(list)
        try:
            for key in sorted(keys, key=lambda key: isinstance(key, _RefusalKey)):
                items = [*self._load_spilled(key), *self._groups.pop(key, [])]
                if isinstance(key, SeriesKey) and key.study and len(items) == 1:
                    single_images[key[:2]] += items
                else:
                    yield from self._build_results(key, items)
                if isinstance(key, SeriesKey) and last_key_by_study[key[:2]] == key:
                    for slices in merge_single_image_series(single_images.pop(key[:2], [])):
                        yield from build_series_volumes(self._source, slices)
        finally:
            if self._spill_file:
                self._spill_file.close()

    def _build_results(self, key: Hashable, items: list) -> Iterator[Volume | Skipped]:
        if isinstance(key, _RefusalKey):
            yield Skipped(self._source, key.reason, key.message, tuple(dict.fromkeys(filter(None, items))))
        else:
            yield from build_series_volumes(self._source, items)

    def _spill_to_disk(self, key: Hashable, slices: list[Slice]) -> None:
        self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115
        self._spill_offsets[key].append(self._spill_file.seek(0, io.SEEK_END))
        pickle.dump(slices, self._spill_file)

    def _load_spilled(self, key: Hashable) -> Iterator[Slice]:
        for offset in self._spill_offsets.pop(key, ()):
            assert self._spill_file
            self._spill_file.seek(offset)
            yield from pickle.load(self._spill_file)  # written by this object, to an anonymous file
