"""Builds a `Volume` from slice geometry and a pixel loader, for any input format."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from ctloc_db.errors import Reason, RefusalError, WarningCode
from ctloc_db.imaging import limits
from ctloc_db.imaging.grid import Plane
from ctloc_db.imaging.hounsfield import (
    AIR_HU,
    Pixels,
    blank_padding,
    blank_undeclared_margin,
    is_hounsfield,
)
from ctloc_db.imaging.volume import FullSlice, Grid, Header, Image, Vector, Volume
from ctloc_db.prediction.gaps import compute_max_step_mm

Loader = Callable[[Sequence[int]], Iterator[Pixels | RefusalError]]
"""Yields, for each slice index, the full-resolution HU or the `RefusalError` from reading it."""


def build_volume(
    *,
    source: str,
    location: str | None,
    header: Header,
    images: Sequence[Image],
    planes: Sequence[Plane],
    origins_mm: Sequence[Vector],
    load: Loader,
    fingerprint: Callable[[], str],
    notes: Sequence[str] = (),
) -> Volume:
    """The slices must be sorted by the z of their centres, ascending."""
    limits.check_limit("The number of slices", len(images), limits.MAX_SLICES)
    centres = np.array(origins_mm) + [plane.to_centre_mm for plane in planes]
    x_mm, y_mm, _ = centres[len(centres) // 2].tolist()
    reader = _Reader(planes, origins_mm, load)
    return Volume(
        source=source,
        location=location,
        z_mm=centres[:, 2].copy(),
        images=images,
        header=header,
        centre_mm=(x_mm, y_mm),
        read_grid=reader.read_grid,
        read_full=reader.read_full,
        fingerprint=cache(fingerprint),
        unreadable=reader.unreadable,
        notes=[*notes, *describe_gaps(centres[:, 2]).values()],
    )


class _Reader:
    def __init__(self, planes: Sequence[Plane], origins_mm: Sequence[Vector], load: Loader) -> None:
        self.unreadable: dict[int, str] = {}
        self._planes = planes
        self._origins_mm = origins_mm
        self._load = load
        self._shape = list(map(max, zip(*(plane.grid_shape for plane in set(planes)), strict=True)))
        self._is_hounsfield = False
        self._min_value, self._max_value = np.inf, -np.inf  # tracked until `_is_hounsfield` is true

    def read_grid(self, indices: Sequence[int]) -> Grid:
        slice_indices = self._resolve_indices(indices)
        grid = np.full((len(slice_indices), *self._shape), AIR_HU, np.int16)
        refusal_message = None
        for target, index, hu in zip(grid, slice_indices, self._load(slice_indices), strict=True):
            if isinstance(hu, RefusalError):
                self._record_unreadable(index, hu)
                continue
            self.unreadable.pop(index, None)
            try:
                self._check_hounsfield(hu)
            except RefusalError as refusal:
                refusal_message = refusal.message  # the exception's traceback would keep the pixels in memory
            _paste_centred(target, self._planes[index].to_grid(blank_undeclared_margin(hu)))
        if refusal_message and not self._is_hounsfield:
            value_range = (
                f"The slices that were read hold values from {self._min_value:g} to {self._max_value:g}"
            )
            raise RefusalError(Reason.NOT_HOUNSFIELD, f"{refusal_message}. {value_range}")
        return grid

    def read_full(self, indices: Sequence[int]) -> Iterator[FullSlice]:
        slice_indices = self._resolve_indices(indices)
        for index, hu in zip(slice_indices, self._load(slice_indices), strict=True):
            if isinstance(hu, RefusalError):
                raise hu
            plane = self._planes[index]
            yield FullSlice(
                blank_padding(hu), self._origins_mm[index], plane.row_step_mm, plane.column_step_mm
            )

    def _check_hounsfield(self, hu: Pixels) -> None:
        if not self._is_hounsfield:
            try:
                self._is_hounsfield = is_hounsfield(hu)
            finally:
                if not self._is_hounsfield:
                    self._min_value = min(self._min_value, float(hu.min()))
                    self._max_value = max(self._max_value, float(hu.max()))

    def _resolve_indices(self, indices: Sequence[int]) -> list[int]:
        return [range(len(self._planes))[index] for index in indices]

    def _record_unreadable(self, index: int, refusal: RefusalError) -> None:
        self.unreadable[index] = refusal.message
        if refusal.reason != Reason.UNREADABLE or len(self.unreadable) == len(self._planes):
            raise refusal


def _paste_centred(target: Grid, image: Grid) -> None:
    """The field of view may change within a volume; `target` is sized for the largest field of view."""
    rows, columns = image.shape
    top, left = (target.shape[0] - rows) // 2, (target.shape[1] - columns) // 2
    target[top : top + rows, left : left + columns] = image


def describe_gaps(z_mm: np.ndarray) -> dict[WarningCode, str]:
    if len(z_mm) < 2:
        return {}
    steps = np.diff(z_mm)
    gaps = np.flatnonzero(steps > compute_max_step_mm(z_mm))
    notes = {}
    if len(gaps):
        largest_gap = gaps[np.argmax(steps[gaps])]
        prefix = "A gap" if len(gaps) == 1 else f"{len(gaps)} gaps, the widest"
        notes[WarningCode.GAP] = (
            f"{prefix} of {steps[largest_gap]:.1f} mm above z = {z_mm[largest_gap]:.1f} mm"
        )
    regular_steps = np.delete(steps, gaps)
    if len(regular_steps) and regular_steps.max() > 1.4 * regular_steps.min():
        notes[WarningCode.UNEVEN_SPACING] = (
            f"The slice spacing changes, from {regular_steps.min():.2g} to {regular_steps.max():.2g} mm"
        )
    return notes
