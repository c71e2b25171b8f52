"""Converts a frame's bytes to Hounsfield units."""

import io
from itertools import pairwise
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.dicom import decoders, headers, tags
from ctloc_db.imaging.dicom.slices import TRUNCATED, Encoding, Slice
from ctloc_db.imaging.hounsfield import Pixels, blank_margin

UNCOMPRESSED_SYNTAXES = {tags.IMPLICIT_LITTLE, tags.EXPLICIT_LITTLE, tags.DEFLATED, tags.EXPLICIT_BIG}
INCOMPLETE_MESSAGE = "The pixel data is truncated"
_END_OF_JPEG = b"\xff\xd9"


def can_decode(syntax: str) -> bool:
    return syntax in UNCOMPRESSED_SYNTAXES or syntax in decoders.CODECS


def read_file_hu(stream: IO[bytes], dicom_slice: Slice) -> Pixels:
    """`stream` is the whole file, and `dicom_slice.pixels` is the offset of its pixel data."""
    if dicom_slice.encoding.syntax == tags.DEFLATED:
        return read_hu(io.BytesIO(headers.read_dataset(stream, pixels=True).PixelData), dicom_slice)
    if dicom_slice.pixels in (None, TRUNCATED):
        raise _make_truncation_error()
    stream.seek(dicom_slice.pixels)
    return read_hu(stream, dicom_slice)


def read_hu(stream: IO[bytes], dicom_slice: Slice) -> Pixels:
    """`stream` is positioned at the start of the pixel data's value."""
    encoding = dicom_slice.encoding
    if not can_decode(encoding.syntax):
        syntax_label = encoding.syntax if encoding.syntax.replace(".", "").isdigit() else "of this file"
        raise RefusalError(Reason.NO_DECODER, f"There is no decoder for the transfer syntax {syntax_label}")
    stored_values = _read_stored_values(stream, dicom_slice)
    hu = _apply_sign(stored_values, encoding).astype(np.float32)
    slope, intercept = np.float32(encoding.slope), np.float32(encoding.intercept)
    if slope != 1:
        hu *= slope
    if intercept:
        hu += intercept
    if encoding.padding:
        low, high = sorted(np.array(encoding.padding, np.float32) * slope + intercept)
        hu = blank_margin(hu, float(low), float(high))
    return hu


def _read_stored_values(stream: IO[bytes], dicom_slice: Slice) -> NDArray:
    encoding, frame = dicom_slice.encoding, dicom_slice.image.frame or 0
    shape = (dicom_slice.plane.rows, dicom_slice.plane.columns)
    byte_order = ">" if encoding.syntax == tags.EXPLICIT_BIG else "<"
    dtype = np.dtype(f"{byte_order}u{encoding.bits_allocated // 8}")
    size = shape[0] * shape[1] * dtype.itemsize
    if encoding.syntax not in UNCOMPRESSED_SYNTAXES:
        return decoders.decode_frame(
            _read_compressed_frame(stream, dicom_slice, size), encoding.syntax, shape, dtype
        )
    if frame:
        stream.seek(frame * size, io.SEEK_CUR)
    data = _read_exactly(stream, size)
    if data.startswith(tags.ITEM):
        raise RefusalError(
            Reason.UNREADABLE, "The pixels are compressed, but the transfer syntax is an uncompressed one"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def _read_compressed_frame(stream: IO[bytes], dicom_slice: Slice, uncompressed_size: int) -> bytes:
    start, frame_count, frame = stream.tell(), dicom_slice.encoding.frame_count, dicom_slice.image.frame or 0
    if frame_count == 1 or not dicom_slice.fragments:
        dicom_slice.fragments[:] = headers.find_item_offsets(stream)[1:]  # the first item is the offset table
    positions = dicom_slice.fragments[frame : frame + 2] if frame_count > 1 else dicom_slice.fragments[:]
    if len(dicom_slice.fragments) > frame_count + 1 > 2:  # frames of several fragments each
        from pydicom.encaps import get_frame

        stream.seek(start)
        data = get_frame(stream, frame, number_of_frames=frame_count)
    elif len(positions) < 2 or positions[-1] - positions[0] > 4 * uncompressed_size + 65536:
        raise _make_truncation_error()
    else:
        data = b"".join(_read_fragment(stream, *span) for span in pairwise(positions))
    # On a truncated stream, the JPEG decoder fills in the rest and the JPEG-LS decoder takes seconds.
    is_jpeg = decoders.CODECS[dicom_slice.encoding.syntax] in ("jpeg", "jpegls")
    if is_jpeg and _END_OF_JPEG not in data.rstrip(b"\0")[-64:]:
        raise _make_truncation_error()
    return data


def _read_fragment(stream: IO[bytes], start: int, end: int) -> bytes:
    stream.seek(start + 8)
    return _read_exactly(stream, end - start - 8)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise _make_truncation_error()
    return data


def _make_truncation_error() -> RefusalError:
    return RefusalError(Reason.UNREADABLE, INCOMPLETE_MESSAGE)


def _apply_sign(stored_values: NDArray, encoding: Encoding) -> NDArray:
    """Drops the unused high bits, which may hold an overlay, and applies PixelRepresentation."""
    if stored_values.dtype.kind == "i":  # JPEG 2000 carries its own sign
        return stored_values
    if encoding.is_signed:
        stored_values = stored_values.view(stored_values.dtype.str.replace("u", "i"))
    unused_bits = 8 * stored_values.itemsize - encoding.bits_stored
    if unused_bits <= 0:
        return stored_values
    shifted_values = stored_values << unused_bits
    shifted_values >>= unused_bits
    return shifted_values
