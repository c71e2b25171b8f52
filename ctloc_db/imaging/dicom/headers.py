"""Reads a DICOM file's tags, and the offset of its pixel data, without reading the pixels.

Common files use a fast parser, several times faster than pydicom. Other files (no preamble, big
endian, deflated, functional groups, an uncommon character set) fall back to pydicom.
"""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import IO, TYPE_CHECKING, NamedTuple

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging import limits
from ctloc_db.imaging.decompress import RAW_DEFLATE, inflate_stream
from ctloc_db.imaging.dicom import tags as t

if TYPE_CHECKING:
    from pydicom import Dataset

_META_START = 132
_MAX_FAST_BYTES = 128 * 1024
_UNDEFINED_LENGTH = 0xFFFFFFFF
_DELIMITER_GROUP = 0xFFFE
_END_OF_SEQUENCE = b"\xfe\xff\xdd\xe0\0\0\0\0"
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_unpack_explicit_element = struct.Struct("<HH2sH").unpack_from
_unpack_implicit_element = struct.Struct("<HHI").unpack_from
_unpack_long_length = struct.Struct("<I").unpack_from

_Span = tuple[bytes, t.Tags]  # adjacent top-level elements, and their values; never modified
_SpanKey = tuple[bytes, str | None]  # the first element's tag, and the character set at that element
_previous_spans: dict[tuple[bool, int], dict[_SpanKey, _Span]] = {}  # by `is_explicit` and `stop_tag`


class FileHeader(NamedTuple):
    frames: list[t.Tags]
    pixel_offset: int | None  # of the pixel data's value; None if there is none, or if the file is deflated


def is_dicom(head: bytes) -> bool:
    if head[128:_META_START] == b"DICM":
        return True
    # With no preamble, a file starts with an element of group 2 or 8, in either byte order.
    return len(head) > 32 and head[:2] in (b"\2\0", b"\x08\0", b"\0\x08") and b"1.2.840.10008." in head


def read_header(head: bytes, open_file: Callable[[], IO[bytes]]) -> FileHeader:
    """`head` is the start of the file; the file is opened only if that is not enough."""
    with suppress(ValueError, struct.error):
        return parse_header_fast(head[:_MAX_FAST_BYTES])
    with open_file() as stream:
        with suppress(ValueError, struct.error):  # the header may be longer than `head`
            return parse_header_fast(stream.read(_MAX_FAST_BYTES))
        return parse_header(stream)


def parse_header_bytes(data: bytes) -> FileHeader:
    return read_header(data, lambda: io.BytesIO(data))


def read_instance(data: bytes, uid: str | None) -> FileHeader:
    """Parses the header of the file `data`. Refuses it unless it is instance `uid`, with complete pixels."""
    header = parse_header_bytes(data)
    if header.frames[0].get("SOPInstanceUID") != uid:
        raise RefusalError(Reason.UNREADABLE, "The file holds a different image from the one requested")
    if not is_complete(header, data, len(data), lambda: io.BytesIO(data)):
        raise RefusalError(Reason.UNREADABLE, "The pixel data is missing or truncated")
    return header


def is_complete(header: FileHeader, head: bytes, size: int, open_file: Callable[[], IO[bytes]]) -> bool:
    """Whether a file of `size` bytes holds all its pixel data. Opens it only if `head` is not enough."""
    syntax, offset = header.frames[0]["TransferSyntaxUID"], header.pixel_offset
    if offset is None:
        return syntax == t.DEFLATED
    is_in_head = offset <= len(head) and head[offset - 4 : offset] != b"\xff" * 4
    with io.BytesIO(head) if is_in_head else open_file() as stream:
        stream.seek(offset - 4)
        length = int.from_bytes(stream.read(4), "big" if syntax == t.EXPLICIT_BIG else "little")
        if length != _UNDEFINED_LENGTH:
            return offset + length <= size
        *items, end = find_item_offsets(stream)
        stream.seek(end)
        # Some writers omit the sequence delimiter.
        return stream.read(8) == _END_OF_SEQUENCE or (end == size and len(items) > 1)


def find_item_offsets(stream: IO[bytes]) -> list[int]:
    """The offset of each encapsulated pixel item from the stream's position on, then the end offset."""
    positions = [stream.tell()]
    while (item := stream.read(8)).startswith(t.ITEM):
        positions.append(positions[-1] + 8 + int.from_bytes(item[4:], "little"))
        stream.seek(positions[-1])
    return positions


def parse_header_fast(data: bytes) -> FileHeader:
    """Raises `ValueError` or `struct.error` unless `data` holds a complete header in a supported encoding."""
    if data[128:_META_START] != b"DICM":
        raise ValueError("no preamble")
    tags: t.Tags = {}
    position = _parse_elements(data, _META_START, tags, is_explicit=True, stop_tag=0x00030000)
    syntax = tags.get("TransferSyntaxUID")
    if syntax in (None, t.DEFLATED, t.EXPLICIT_BIG):
        raise ValueError("unusual transfer syntax")
    is_explicit = syntax != t.IMPLICIT_LITTLE
    if is_explicit != data[position + 4 : position + 6].isalpha():
        raise ValueError("the transfer syntax is misstated")
    position = _parse_elements(data, position, tags, is_explicit=is_explicit, stop_tag=t.SHARED_GROUPS)
    if data[position : position + 2] == b"\x00\x52":
        raise ValueError("functional groups")
    position = _parse_elements(data, position, tags, is_explicit=is_explicit, stop_tag=t.PIXEL_DATA)
    if data[position : position + 4] != b"\xe0\x7f\x10\x00":
        raise ValueError("no pixel data")
    return FileHeader([tags], position + (12 if is_explicit else 8))


def _parse_elements(data: bytes, position: int, tags: t.Tags, *, is_explicit: bool, stop_tag: int) -> int:
    """Adds top-level `KEYWORDS` elements before `stop_tag` to `tags`, and returns the final offset.

    The files of a series differ in few elements. Adjacent elements that equal those of the previous header
    are merged into one span, which then costs the next header one comparison.
    """
    previous_spans, spans = _previous_spans.get((is_explicit, stop_tag), {}), dict[_SpanKey, _Span]()
    merged_key = None
    while True:
        key = data[position : position + 4], tags.get("SpecificCharacterSet")
        span = previous_spans.get(key)
        if span and data.startswith(span[0], position):
            if merged_key:
                merged_bytes, merged_tags = spans[merged_key]
                spans[merged_key] = merged_bytes + span[0], merged_tags | span[1]
            else:
                spans[merged_key := key] = span
        elif span := _parse_element(data, position, key[1], is_explicit, stop_tag):
            spans[key], merged_key = span, None
        else:
            _previous_spans[is_explicit, stop_tag] = spans
            return position
        tags |= span[1]
        position += len(span[0])


def _parse_element(
    data: bytes, start: int, character_set: str | None, is_explicit: bool, stop_tag: int
) -> _Span | None:
    """The top-level element at `start`, with its nested items. None at or beyond `stop_tag`."""
    position, depth = start, 0  # `depth` counts open sequences and items of undefined length
    while True:
        if is_explicit:
            group, element, vr, length = _unpack_explicit_element(data, position)
            if group == _DELIMITER_GROUP:
                (length,) = _unpack_long_length(data, position + 4)
            elif vr in _LONG_VRS:
                (length,) = _unpack_long_length(data, position + 8)
                position += 4
                if vr == b"UN" and length == _UNDEFINED_LENGTH:
                    raise ValueError("a sequence in another encoding")
        else:
            group, element, length = _unpack_implicit_element(data, position)
        position += 8
        tag = group << 16 | element
        if not depth and tag >= stop_tag:
            return None
        if length == _UNDEFINED_LENGTH:
            depth += 1
            continue
        position += length
        if depth:
            depth -= group == _DELIMITER_GROUP and element != 0xE000
        elif length and (keyword := t.KEYWORDS.get(tag)):
            text = t.decode_element(tag, data[position - length : position], character_set)
            return data[start:position], {keyword: text} if text else {}
        if not depth:
            return data[start:position], {}


def parse_header(stream: IO[bytes]) -> FileHeader:
    """Reads any header that pydicom can."""
    dataset = read_dataset(stream, pixels=False)
    frames = t.extract_frame_tags(dataset)
    if frames[0].get("TransferSyntaxUID") == t.DEFLATED:
        return FileHeader(frames, None)
    _, is_little_endian = dataset.original_encoding
    for tags in frames:
        tags.setdefault("TransferSyntaxUID", t.EXPLICIT_LITTLE if is_little_endian else t.EXPLICIT_BIG)
    start = stream.tell()
    element = stream.read(8)
    if element[:4] not in (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10"):
        return FileHeader(frames, None)
    return FileHeader(frames, start + (12 if element[4:6] in _LONG_VRS else 8))


def read_dataset(stream: IO[bytes], *, pixels: bool) -> Dataset:
    import pydicom

    stream.seek(0)
    check_deflated_size(stream)
    stream.seek(0)
    specific_tags = [*t.KEYWORDS, t.SHARED_GROUPS, t.PER_FRAME_GROUPS, t.PIXEL_DATA]
    return pydicom.dcmread(stream, stop_before_pixels=not pixels, force=True, specific_tags=specific_tags)


def check_deflated_size(stream: IO[bytes]) -> None:
    """pydicom decompresses a deflated file in memory, with no size limit."""
    from pydicom import filereader

    filereader.read_preamble(stream, force=True)  # type: ignore[arg-type]
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)  # type: ignore[arg-type]
    if meta.get("TransferSyntaxUID") == t.DEFLATED:
        size = sum(map(len, inflate_stream(stream, limits.MAX_DEFLATED_BYTES + 1, RAW_DEFLATE)))
        limits.check_limit("The deflated file's unpacked size in bytes", size, limits.MAX_DEFLATED_BYTES)
