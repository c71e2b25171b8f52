"""NRRD and MetaImage headers, with the voxels in the same file or in a sibling file."""

import io
import math
import re
from dataclasses import replace
from itertools import islice
from pathlib import PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.files import File
from ctloc_db.imaging.voxels.block import NO_ORIENTATION, Block, build_affine
from ctloc_db.voxel_headers import NrrdHeader, get_mm_per_unit

_META_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
_MAX_HEADER_BYTES = 1 << 20


def read_nrrd_header(file: File, head: bytes) -> Block | None:
    """Returns None if `file` is not NRRD."""
    if not head.startswith(b"NRRD000"):
        return None
    with file.open() as file_stream:
        stream = io.BytesIO(file_stream.read(_MAX_HEADER_BYTES))
    header = NrrdHeader.read(stream)
    fields, shape, is_compressed = header.fields, header.shape, header.is_compressed
    steps, origin = header.get_geometry()
    is_scalar = header.is_interleaved or header.first_kind in ("domain", "space", "???", "none")
    is_interleaved = header.is_interleaved or (len(shape) > 3 and not steps[0].any())
    if is_interleaved:
        shape, steps = (*(*shape[1:], 1)[:3], shape[0]), steps[1:]
    data_file, start = (
        (_resolve_data_file(file, fields["datafile"]), 0) if "datafile" in fields else (file, stream.tell())
    )
    if line_count := int(fields.get("lineskip", 0)):
        with data_file.open() as file_stream:
            file_stream.seek(start)
            start += sum(map(len, islice(io.BytesIO(file_stream.read(_MAX_HEADER_BYTES)), line_count)))
    dtype, skip_bytes = header.dtype if is_scalar else np.dtype("V1"), int(fields.get("byteskip", 0))
    block = _build_block(
        data_file,
        shape,
        dtype,
        build_affine(steps, origin),
        start,
        skip_bytes,
        is_compressed,
        header.is_oriented,
    )
    return replace(block, is_interleaved=is_interleaved)


def read_metaimage_header(file: File, head: bytes) -> Block | None:
    """Returns None if `file` is not MetaImage."""
    if not re.match(rb"\s*\w+\s*=", head):
        return None
    with file.open() as stream:
        head = stream.read(_MAX_HEADER_BYTES)
    last_line = re.search(rb"^[ \t]*ElementDataFile\s*=.*\n?", head, re.MULTILINE)
    if not last_line:
        return None
    lines = (line.partition("=") for line in head[: last_line.end()].decode(errors="replace").splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}

    def parse_numbers(*keys: str) -> NDArray | None:
        return next((np.array(fields[key].split(), float) for key in keys if key in fields), None)

    def is_true(*keys: str) -> bool:
        return any(fields.get(key, "").startswith(("T", "t", "1")) for key in keys)

    shape = tuple(int(size) for size in fields["DimSize"].split())
    if "BinaryData" in fields and not is_true("BinaryData"):
        raise RefusalError(Reason.NO_DECODER, "MetaImage files with their voxels as text are not read")
    spacing = parse_numbers("ElementSpacing", "ElementSize")
    if spacing is None:
        raise RefusalError(Reason.NO_GEOMETRY, "The file states no voxel spacing")
    directions = parse_numbers("TransformMatrix", "Orientation", "Rotation")
    axes = np.eye(len(shape)) if directions is None else directions.reshape(len(shape), -1)
    steps = axes * spacing[:, None]
    origin = parse_numbers("Offset", "Position", "Origin")
    affine = build_affine(steps, () if origin is None else origin)
    affine[:3] *= get_mm_per_unit([fields.get("DistanceUnits", "")], affine[:3, :3].T)
    is_scalar = fields.get("ElementNumberOfChannels", "1") == "1"
    byte_order = ">" if is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    dtype = np.dtype(
        byte_order
        + (_META_TYPES.get(fields["ElementType"].removesuffix("_ARRAY"), "V1") if is_scalar else "V1")
    )
    name = fields["ElementDataFile"]
    data_file, start = (
        (file, last_line.end()) if name.upper() == "LOCAL" else (_resolve_data_file(file, name), 0)
    )
    skip_bytes = int(fields.get("HeaderSize", 0))
    if skip_bytes > 0:  # unlike NRRD's byte skip, it counts from the start of the file, before decompression
        start, skip_bytes = skip_bytes, 0
    block = _build_block(
        data_file, shape, dtype, affine, start, skip_bytes, is_true("CompressedData"), directions is not None
    )
    slope = float(fields.get("ElementToIntensityFunctionSlope", 1))
    return replace(block, slope=slope, intercept=float(fields.get("ElementToIntensityFunctionOffset", 0)))


def _build_block(
    data_file: File,
    shape: tuple[int, ...],
    dtype: np.dtype,
    affine: NDArray,
    start: int,
    skip_bytes: int,
    is_compressed: bool,
    is_oriented: bool,
) -> Block:
    notes = () if is_oriented else (NO_ORIENTATION,)
    if is_compressed:
        return Block(data_file, shape, dtype, affine, offset=skip_bytes, compressed_offset=start, notes=notes)
    offset = start + skip_bytes
    if skip_bytes == -1:  # the voxels are the file's last bytes
        with data_file.open() as stream:
            offset = stream.seek(0, io.SEEK_END) - math.prod(shape) * dtype.itemsize
    return Block(data_file, shape, dtype, affine, offset=offset, notes=notes)


def _resolve_data_file(file: File, name: str) -> File:
    """Resolves `name` in the directory of `file`, so that a header cannot reference any other directory."""
    if name.upper().startswith("LIST") or re.search(r"%\d*d", name):
        raise RefusalError(Reason.NO_DECODER, "Voxels that are spread over several files are not read")
    return file.get_sibling(PureWindowsPath(name).name)
