"""The results of every reader: `Volume`, whose pixels are read on demand, and `Skipped`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import hypot

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.contents import Contents
from ctloc_db.imaging.files import File
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.series_metadata import SeriesMetadata
from ctloc_db.urls import is_url

Grid = NDArray[np.int16]
"""Slices on the working grid: (slice, row, column) in HU, clamped to -1024..3071, 2.5 mm pixels.

Rows run from the patient's front to the back, columns from the patient's right to the left.
"""

Vector = tuple[float, float, float]

CHUNK_SLICES = 64
PIPELINED_CHUNK_SLICES = 16  # of a chunk that one thread describes while another reads the next
_MAX_CACHED_BYTES = 64 << 20  # 800 slices with a field of view of 500 mm


@dataclass(frozen=True, slots=True)
class Image:
    """The location of one slice's original pixels."""

    path: str | None = field(default=None, repr=False)  # an absolute path; None on a server or in memory
    members: tuple[str, ...] = field(default=(), repr=False)  # member names in (nested) zip files
    instance_uid: str | None = None
    instance_number: int | None = None
    frame: int | None = None  # from 0: in a multi-frame file, or along a NIfTI file's slice axis
    version: int = field(default=0, compare=False)  # a digest of its tags and pixels, if a server sent them

    @property
    def is_voxel_layer(self) -> bool:
        """True for NIfTI and other voxel formats, False for DICOM."""
        return self.instance_uid is None and self.frame is not None


@dataclass(frozen=True)
class Header:
    """The volume metadata that ctloc uses. `patient_id` is stored only as a keyed hash."""

    patient_id: str | None = field(default=None, repr=False)
    issuer: str | None = field(default=None, repr=False)
    study_uid: str | None = None
    series_uid: str | None = None
    frame_of_reference_uid: str | None = None
    manufacturer: str | None = None
    body_part_examined: str | None = None
    slice_thickness_mm: float | None = None
    details: SeriesMetadata = field(default_factory=SeriesMetadata)

    def has_same_patient(self, other: Header) -> bool:
        """A server's listing may omit `issuer`."""
        return self.patient_id == other.patient_id and self.issuer in (None, other.issuer)


@dataclass(frozen=True)
class FullSlice:
    """One slice as stored in its file: at full resolution and not reoriented."""

    hu: NDArray[np.float32]  # (row, column)
    origin_mm: Vector  # the first pixel's centre, in the patient's (LPS) frame
    row_step_mm: Vector  # from one row to the next
    column_step_mm: Vector

    def to_patient_orientation(
        self, quarter_turns: int = 0
    ) -> tuple[NDArray[np.float32], tuple[float, float]]:
        """Returns the pixels rotated and flipped to patient orientation (not resampled), and spacing."""
        hu, row_step, column_step = self.hu, self.row_step_mm, self.column_step_mm
        if abs(row_step[0]) > abs(row_step[1]):
            hu, row_step, column_step = hu.T, column_step, row_step
        hu = hu[:: 1 if row_step[1] > 0 else -1, :: 1 if column_step[0] > 0 else -1]
        if quarter_turns % 2:
            row_step, column_step = column_step, row_step
        return np.rot90(hu, quarter_turns), (hypot(*row_step), hypot(*column_step))


@dataclass(eq=False)
class Volume:
    """One stack of transverse slices, in ascending `z_mm`."""

    source: str = field(repr=False)  # as the user gave it
    location: str | None = field(repr=False)  # the absolute file, directory or URL that holds this volume
    z_mm: NDArray[np.float64]
    images: Sequence[Image]
    header: Header
    centre_mm: tuple[float, float]  # patient (LPS) x and y of the working grid's centre
    read_grid: Callable[[Sequence[int]], Grid] = field(repr=False)
    """Reads slices by index. An undecodable slice is returned as air and recorded in `unreadable`."""
    fingerprint: Callable[[], str] = field(repr=False)
    """A digest that stays the same when the same images are copied, renamed or zipped."""
    unreadable: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # anomalies to report, such as a gap
    read_full: Callable[[Sequence[int]], Iterator[FullSlice]] | None = field(default=None, repr=False)
    """Reads slices by index at full resolution. An undecodable slice raises `RefusalError`."""
    slice_axis: int | None = None  # of an array or voxel file, in the source's axis order
    refusal_hint: str = ""  # appended to the message if the volume cannot be located
    contents: Contents | None = field(default=None, repr=False)  # of DICOM files
    quarter_turns: int = 0  # rotation applied by `read` and `read_grid`, relative to the header
    image_source: ImageSource | None = field(default=None, repr=False)  # the server that supplies the pixels

    def __len__(self) -> int:
        return len(self.z_mm)

    @property
    def is_remote(self) -> bool:
        return is_url(self.location or "")

    @property
    def bytes_moved(self) -> int:
        return self.image_source.bytes_moved if self.image_source else 0

    def use_copy[T](self, indices: Sequence[int], action: Callable[[Volume, list[int]], T]) -> T:
        """Calls `action` with a volume that has the original images, and with `indices` mapped to it."""
        return action(self, list(indices))

    @cached_property
    def source_indices(self) -> Sequence[int]:
        """Each slice's index in the source array, file or list. For a directory, in ascending z."""
        frames = [image.frame for image in self.images if image.frame is not None]
        if self.images[0].is_voxel_layer:
            return [frame % len(self) for frame in frames]
        is_single_file = len({image.instance_uid for image in self.images}) == 1
        return frames if frames and is_single_file else range(len(self))

    def read(self, indices: Sequence[int]) -> NDArray[np.float32]:
        """Slices at full resolution, in HU, as (slice, row, column) with `spacing_mm`.

        Rows run from the patient's front to the back, and columns from the right to the left.
        """
        if self.read_full is None:
            raise UsageError("There are no original pixels to read")
        slices = [
            full_slice.to_patient_orientation(self.quarter_turns) for full_slice in self.read_full(indices)
        ]
        if any(not np.allclose(spacing, self.spacing_mm, rtol=1e-3) for _, spacing in slices):
            raise RefusalError(Reason.NO_GEOMETRY, "The pixel spacing changes within this volume")
        return np.array([hu for hu, _ in slices], np.float32)

    @cached_property
    def spacing_mm(self) -> tuple[float, float]:
        """The row spacing and column spacing of the slices that `read` returns."""
        if self.read_full is None:
            raise UsageError("There are no original pixels to read")
        return next(self.read_full([len(self) // 2])).to_patient_orientation(self.quarter_turns)[1]

    @property
    def damaged_files(self) -> tuple[str, ...]:
        """The files of the slices in `unreadable`."""
        images = (self.images[index] for index in sorted(self.unreadable))
        return tuple(dict.fromkeys(File(image.path, image.members).name for image in images if image.path))

    @property
    def suspect_files(self) -> tuple[str, ...]:
        """The files to report if the volume is refused: `damaged_files`, or else `location`."""
        return self.damaged_files or ((self.location,) if self.location else ())

    def rotate_grid(self, quarter_turns: int) -> Volume:
        """The same volume with its slices rotated in the plane, as by `np.rot90`."""
        if not quarter_turns:
            return self
        return replace(
            self,
            quarter_turns=(self.quarter_turns + quarter_turns) % 4,
            read_grid=lambda indices: np.ascontiguousarray(
                np.rot90(self.read_grid(indices), quarter_turns, (1, 2))
            ),
        )

    def cache_grid(self) -> Volume:
        """The same volume, whose `read_grid` decodes each slice once, up to a memory limit."""
        cache: dict[int, Grid] = {}

        def read_grid(indices: Sequence[int]) -> Grid:
            missing_indices, slices = [index for index in indices if index not in cache], dict(cache)
            if missing_indices or not len(indices):
                grid = self.read_grid(missing_indices)
                slices.update(zip(missing_indices, grid, strict=True))
                if sum(pixels.nbytes for pixels in slices.values()) <= _MAX_CACHED_BYTES:
                    cache.update(slices)
                if len(grid) == len(indices):
                    return grid
            # A stored volume's grid is sized for the fields of view of the requested slices only.
            if len({slices[index].shape for index in indices}) > 1:
                return self.read_grid(indices)
            return np.array([slices[index] for index in indices])

        return replace(self, read_grid=read_grid)

    def iter_chunks(self, indices: Sequence[int] | None = None) -> Iterator[Grid]:
        """Reads `CHUNK_SLICES` slices at a time, so that memory use does not grow with the volume."""
        slice_indices = range(len(self)) if indices is None else indices
        for start in range(0, len(slice_indices), CHUNK_SLICES):
            yield self.read_grid(slice_indices[start : start + CHUNK_SLICES])


@dataclass(frozen=True)
class Skipped:
    """A file or series that produced no volume."""

    source: str  # as the user gave it
    reason: Reason
    message: str  # holds no path, so that it may be logged
    files: tuple[str, ...] = field(default=(), repr=False)
