"""Reads the DICOM tags of `find --tag` from a match's source image on demand, without storing them."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import IO

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import open_volume
from ctloc_db.errors import RefusalError, UnavailableError, UsageError
from ctloc_db.imaging.dicom.tags import PIXEL_DATA, format_value
from ctloc_db.imaging.files import File, translate_parse_errors
from ctloc_db.imaging.originals import get_file_version_digest, read_original_files
from ctloc_db.imaging.volume import Volume
from ctloc_db.results import Match
from ctloc_db.store import copies

MAX_TAGS = 100
_BATCH_SIZE = 100  # matches
_NON_TEXT_VRS = {"SQ", "UN", "NONE", "OB", "OD", "OF", "OL", "OV", "OW"}


def validate_keywords(keywords: Sequence[str]) -> list[str]:
    if not keywords:
        return []
    from pydicom.datadict import dictionary_VR, keyword_dict

    if len(keywords) > MAX_TAGS:
        raise UsageError(f"`tags` can have at most {MAX_TAGS} keywords, not {len(keywords)}.")
    for keyword in keywords:
        if not (isinstance(keyword, str) and keyword and keyword in keyword_dict):
            raise UsageError("`tags` must contain exact DICOM keywords, such as AccessionNumber.")
        if _NON_TEXT_VRS & set(dictionary_VR(keyword).split()):
            raise UsageError(f"{keyword} contains neither text nor numbers.")
    return list(keywords)


def attach_source_tags(
    context: Context, matches: Iterable[Match], keywords: Sequence[str]
) -> Iterator[Match]:
    """Reads the tags of each match's first slice. An unreadable source only sets `tags_error`."""
    for batch in batched(matches, _BATCH_SIZE, strict=False):
        with context.database.snapshot() as connection:
            files = copies.get_dicom_files(connection, {match.volume: match.first_slice for match in batch})
        for match in batch:
            try:
                # An unchanged file needs none of the checks with which a stored volume verifies its copies.
                (path, *members), version = files.get(match.volume, ([""], None))
                if version and version == get_file_version_digest(path):
                    tags = _parse_tags(File(path, tuple(members)).open, keywords)
                else:
                    tags = read_source_tags(open_volume(context, match.volume), match.first_slice, keywords)
            except (RefusalError, UnavailableError) as error:
                yield replace(match, tags=dict.fromkeys(keywords), tags_error=str(error))
            else:
                yield replace(match, tags=tags)


def read_source_tags(volume: Volume, slice_index: int, keywords: Sequence[str]) -> dict[str, str | None]:
    """A voxel file has no tags, and a volume in memory has no file to read them from."""

    def read_tags(copy: Volume, rows: list[int]) -> dict[str, str | None]:
        if copy.images[rows[0]].is_voxel_layer:  # a starter volume's format is known only from its copy
            return dict.fromkeys(keywords)
        ((_, data),) = read_original_files(copy.location, [copy.images[rows[0]]], copy.image_source)
        return _parse_tags(partial(io.BytesIO, data), keywords)

    if volume.images[slice_index].is_voxel_layer or volume.location is None:
        return dict.fromkeys(keywords)
    return volume.use_copy([slice_index], read_tags)


def _parse_tags(open_file: Callable[[], IO[bytes]], keywords: Sequence[str]) -> dict[str, str | None]:
    """Stops at the last of the `keywords`."""
    from pydicom.datadict import keyword_dict
    from pydicom.filereader import read_partial

    last_tag = min(max((keyword_dict[keyword] for keyword in keywords), default=0), PIXEL_DATA - 1)
    with translate_parse_errors("The image's header"), open_file() as stream:
        dataset = read_partial(stream, lambda tag, *_: int(tag) > last_tag, force=True)  # type: ignore[arg-type]
        values = {keyword: dataset.get(keyword, dataset.file_meta.get(keyword)) for keyword in keywords}
    return {keyword: format_value(value) or None for keyword, value in values.items()}
