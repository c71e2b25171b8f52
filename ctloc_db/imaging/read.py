"""Entry points that read a path or pydicom datasets as `Volume` and `Skipped` results."""

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging.dicom import tags
from ctloc_db.imaging.dicom.grouping import SeriesGrouper, get_series_key
from ctloc_db.imaging.dicom.slices import Slice, parse_slices
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.sources.urls import open_source
from ctloc_db.imaging.volume import Skipped, Volume

if TYPE_CHECKING:
    from pydicom import Dataset


def read_scans(path: str | os.PathLike[str]) -> Iterator[Volume | Skipped]:
    """Yields the volumes in a directory, a file or a zip, or under a server's URL. Only headers are read.

    Bad input is yielded as `Skipped`, never raised, and at least one item is yielded. An
    unreachable server raises `UnavailableError`, and a URL that holds credentials `UsageError`.
    """
    yield from open_source(os.fspath(path)).read_scans()


def read_scans_or_skip(source: str) -> Iterator[Volume | Skipped]:
    """Like `read_scans`, but yields `Skipped` if the server is unreachable."""
    try:
        yield from read_scans(source)
    except UnavailableError as error:
        yield Skipped(source, Reason.UNAVAILABLE, str(error))


def read_datasets(datasets: Sequence[Dataset]) -> Iterator[Volume | Skipped]:
    """Yields the volumes in in-memory `datasets`. Their `source` is "dataset"."""
    grouper = SeriesGrouper("dataset")
    dataset_indices: dict[int, int] = {}  # by `id(image)`, because UIDs may repeat
    for index, dataset in enumerate(datasets):
        try:
            with translate_parse_errors("The dataset"):
                frames = tags.extract_frame_tags(dataset)
                for parse_result in parse_slices(frames, bytes(dataset.get("PixelData") or b"")):
                    grouper.add_slice(parse_result, get_series_key(frames[0], None), None)
                    if isinstance(parse_result, Slice) and parse_result.image.frame is None:
                        dataset_indices[id(parse_result.image)] = index
        except RefusalError as refusal:
            grouper.add_slice(refusal, None, None)
    for scan in grouper.flush_groups():
        if isinstance(scan, Volume) and all(id(image) in dataset_indices for image in scan.images):
            scan.source_indices = [dataset_indices[id(image)] for image in scan.images]
        yield scan


def get_example_path() -> Path:
    """A real CT slice of a head, bundled with pydicom."""
    package = find_spec("pydicom")
    assert package and package.origin
    return Path(package.origin).parent / "data" / "test_files" / "693_J2KI.dcm"
