"""Builds a volume from a block of voxels with an affine, in a file or in memory."""

import hashlib
import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctloc_db.errors import Reason, RefusalError, WarningCode
from ctloc_db.imaging import limits
from ctloc_db.imaging.build_volume import build_volume
from ctloc_db.imaging.files import File, decompress_file, translate_parse_errors
from ctloc_db.imaging.grid import Plane
from ctloc_db.imaging.hounsfield import AIR_HU, Pixels
from ctloc_db.imaging.volume import Header, Image, Vector, Volume

NO_ORIENTATION = "The file carries no orientation; the usual one is assumed"
CONFLICTING_ORIENTATION = "The file's qform and sform disagree; the sform is used"
HEADER_NOTES: dict[str, str] = {
    WarningCode.NO_ORIENTATION: NO_ORIENTATION,
    WarningCode.CONFLICTING_ORIENTATION: CONFLICTING_ORIENTATION,
}
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_BATCH_BYTES = 64 * limits.MIB

SliceReader = Callable[[int, Sequence[int]], Iterator[NDArray]]
"""Takes an axis and indices, and yields those slices, each with its slower-varying axis first."""


@dataclass(frozen=True)
class Block:
    """The layout of a file's voxels. The first axis varies fastest; a fourth, if any, is time."""

    file: File
    shape: tuple[int, ...]
    dtype: np.dtype
    affine: NDArray[np.float64]  # voxel index to patient (LPS) mm
    offset: int = 0  # of the first voxel, after decompression
    compressed_offset: int | None = None  # where the gzip or zlib stream starts
    slope: float = 1.0
    intercept: float = 0.0
    notes: tuple[str, ...] = ()
    is_interleaved: bool = False  # whether time varies fastest instead
    nifti_header: Any = None

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def open(self) -> IO[bytes]:
        """Opens the decompressed stream to which `offset` refers."""
        if self.compressed_offset is None:
            return self.file.open()
        return decompress_file(self.file, self.compressed_offset, self.end, self.file.get_version()).open()

    def read_layer(self, stream: IO[bytes], index: int, time: int) -> NDArray:
        """The stored values at one index of the third axis, as (second axis, first axis)."""
        columns, rows, layers = (*self.shape, 1)[:3]
        values_per_voxel = math.prod(self.shape[3:]) if self.is_interleaved else 1
        size = columns * rows * values_per_voxel * self.dtype.itemsize
        stream.seek(self.offset + (index if self.is_interleaved else time * layers + index) * size)
        values = np.frombuffer(stream.read(size), self.dtype).reshape(rows, columns, values_per_voxel)
        return values[..., time if self.is_interleaved else 0]


def build_block_volumes(source: str, file: File, block: Block) -> list[Volume]:
    """One volume for each time point. `file` holds the header."""
    if block.dtype.kind not in "iuf":
        raise RefusalError(Reason.NOT_HOUNSFIELD, "The voxels are colours or vectors")
    if len(block.shape) < 2 or min(block.shape) < 1 or block.offset < 0:
        raise RefusalError(Reason.UNREADABLE, "The header states no valid size")
    shape = (*block.shape, 1)[:3]
    time_count = math.prod(block.shape[3:])
    limits.check_limit("The number of time points", time_count, limits.MAX_TIME_POINTS)
    if block.compressed_offset is not None:
        limits.check_limit("The unpacked size in bytes", block.end, limits.MAX_UNPACKED_BYTES)
    return [
        build_voxel_volume(
            source,
            shape,
            block.affine,
            partial(_read_file_slices, block, time),
            file=file,
            time=time,
            notes=block.notes,
        )
        for time in range(time_count)
    ]


def build_voxel_volume(
    source: str,
    shape: Sequence[int],
    affine: NDArray[np.float64],
    read_slices: SliceReader,
    *,
    file: File | None = None,
    time: int = 0,
    notes: Sequence[str] = (),
) -> Volume:
    steps = affine[:3, :3].T
    axis, frames = find_slice_axis(shape, affine)
    fast_axis, slow_axis = (other for other in range(3) if other != axis)
    limits.check_limit("The number of slices", shape[axis], limits.MAX_SLICES)
    plane = Plane(
        shape[slow_axis], shape[fast_axis], _to_vector(steps[slow_axis]), _to_vector(steps[fast_axis])
    )
    path, members = file or (None, ())

    def load_slices(indices: Sequence[int]) -> Iterator[Pixels]:
        return map(_to_pixels, read_slices(axis, [frames[index] for index in indices]))

    def compute_fingerprint() -> str:
        digest = hashlib.sha256(repr((tuple(shape), (affine.round(3) + 0.0).tolist())).encode())
        for hu in load_slices(range(len(frames))):
            digest.update(hu.data)
        return digest.hexdigest()

    volume = build_volume(
        source=source,
        location=path,
        header=Header(),
        images=[Image(path, members, frame=time * len(frames) + frame) for frame in frames],
        planes=[plane] * len(frames),
        origins_mm=[_to_vector(origin) for origin in affine[:3, 3] + np.outer(frames, steps[axis])],
        load=load_slices,
        fingerprint=compute_fingerprint,
        notes=notes,
    )
    return replace(volume, slice_axis=axis)


def find_slice_axis(shape: Sequence[int], affine: NDArray[np.float64]) -> tuple[int, range]:
    """Returns the axis closest to the patient's z axis, and its indices in ascending z."""
    steps = affine[:3, :3].T
    if not np.isfinite(affine).all() or not np.linalg.det(steps):
        raise RefusalError(Reason.NO_GEOMETRY, "The voxel spacing or the orientation is not valid")
    axis = int(np.argmax(np.abs(steps[:, 2]) / np.linalg.norm(steps, axis=1)))
    return axis, range(shape[axis])[:: 1 if steps[axis, 2] > 0 else -1]


def apply_rescale(values: NDArray, slope: float, intercept: float) -> NDArray:
    return values if (slope, intercept) == (1, 0) else values * slope + intercept


def build_affine(steps: Sequence[ArrayLike] | NDArray, origin: ArrayLike) -> NDArray[np.float64]:
    """A fourth axis is time, and a single slice is assumed to be 1 mm thick."""
    columns = [_pad_to_3d(step) for step in steps[:3]]
    if len(columns) == 2:
        normal = np.cross(columns[0], columns[1])
        columns.append(normal / (np.linalg.norm(normal) or 1))
    return np.vstack([np.column_stack([*columns, _pad_to_3d(origin)]), (0, 0, 0, 1)])


def _pad_to_3d(vector: ArrayLike) -> NDArray[np.float64]:
    return np.append(np.asarray(vector, float), (0, 0, 0))[:3]


def _to_vector(values: NDArray) -> Vector:
    x, y, z = values.tolist()
    return x, y, z


def _to_pixels(values: NDArray) -> Pixels:
    hu = values.astype(np.float32, order="C")
    if values.dtype.kind == "f":
        hu[~np.isfinite(hu)] = AIR_HU
    return hu


def _read_file_slices(block: Block, time: int, axis: int, indices: Sequence[int]) -> Iterator[NDArray]:
    with translate_parse_errors("The voxels"), block.open() as stream:
        # Refuse even if the slices `indices` are intact, because a result covers all slices.
        if stream.seek(0, io.SEEK_END) < block.end:
            raise RefusalError(Reason.UNREADABLE, "The file is truncated")
        for values in _extract_slices(partial(block.read_layer, stream, time=time), block, axis, indices):
            yield apply_rescale(values, block.slope, block.intercept)


def _extract_slices(
    read_layer: Callable[[int], NDArray], block: Block, axis: int, indices: Sequence[int]
) -> Iterator[NDArray]:
    columns, rows, layers = (*block.shape, 1)[:3]
    layer_bytes = columns * rows * block.dtype.itemsize
    if axis == 2:
        yield from map(read_layer, indices)
        return
    # Each slice is spread over the whole file, so each pass reads as many slices as memory allows.
    batch_size = max(1, _BATCH_BYTES * block.shape[axis] // (layer_bytes * layers))
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        slices = np.empty((len(batch_indices), layers, block.shape[1 - axis]), block.dtype)
        for index in range(layers):
            slices[:, index] = (
                read_layer(index)[batch_indices] if axis == 1 else read_layer(index).T[batch_indices]
            )
        yield from slices
