"""Reads in-memory images: nibabel, SimpleITK, an array with its affine, or a bare array.

Neither library is imported here: a caller that has such an image has already imported it.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging import limits
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.volume import Volume
from ctloc_db.imaging.voxels import nifti
from ctloc_db.imaging.voxels.block import RAS_TO_LPS, apply_rescale, build_affine, build_voxel_volume
from ctloc_db.imaging.voxels.cropping import IndexExpression, crop_nibabel_image, shift_affine

_AXIS_ORDER_HINT = (
    "A bare array must be (slice, row, column), with the lowest slice first and spacing_mm in that order. "
    "For any other order, pass the image itself, or the pair (array, affine)"
)


@dataclass(frozen=True)
class InMemoryImage:
    """An image with patient coordinates. Axes are in the source object's index order."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64]  # voxel index to patient (LPS) mm
    load: Callable[[], tuple[NDArray, float, float]]  # the values, with their slope and intercept
    crop: Callable[[IndexExpression], Any]  # returns an image of the same type
    notes: tuple[str, ...] = ()


def is_array(value: Any) -> bool:
    """True for a NumPy array or a tensor."""
    return hasattr(value, "__dlpack__")


def is_image(value: Any) -> bool:
    return _find_wrapper(value) is not None


def wrap_image(value: Any) -> InMemoryImage:
    if not (wrapper := _find_wrapper(value)):
        raise UsageError(
            f"Expected a nibabel or SimpleITK image, or an (array, affine) pair, not {type(value).__name__}."
        )
    return wrapper(value)


def read_image(value: Any) -> list[Volume]:
    """One volume for each time point. Their `source` is "image"."""
    image = wrap_image(value)
    if len(image.shape) < 2 or not math.prod(image.shape):
        raise UsageError("The image must have at least two axes and one voxel.")
    shape, load_voxels = (*image.shape, 1)[:3], cache(image.load)
    limits.check_limit("The number of time points", math.prod(image.shape[3:]), limits.MAX_TIME_POINTS)

    def read_slices(time: tuple[int, ...], axis: int, indices: Sequence[int]) -> Iterator[NDArray]:
        with translate_parse_errors("The voxels"):  # nibabel loads its file lazily
            values, slope, intercept = load_voxels()
        if values.dtype.kind not in "iuf" or values.shape != image.shape:
            raise RefusalError(Reason.NOT_HOUNSFIELD, "The voxels are colours, vectors or not numeric")
        time_index: tuple[Any, ...] = (..., *time)
        slices = np.moveaxis(values[time_index].reshape(shape), axis, 0)
        return (apply_rescale(slices[index].T, slope, intercept) for index in indices)

    return [
        build_voxel_volume("image", shape, image.affine, partial(read_slices, time), notes=image.notes)
        for time in np.ndindex(image.shape[3:])
    ]


def read_array(hu: Any, spacing_mm: float | Sequence[float]) -> Volume:
    """A volume from HU in patient orientation, with its lowest slice first and at z = 0.

    `hu` is (row, column) or (slice, row, column), and `spacing_mm` has a number for each axis; one
    number is enough for a single slice. Rows run from front to back, columns from right to left.
    """
    values, spacing = _to_numeric_array(hu), np.array(_to_numeric_array(spacing_mm), float, ndmin=1)
    if values.ndim not in (2, 3) or not values.size:
        raise UsageError("The array must hold numbers, as (row, column) or (slice, row, column)")
    if values.ndim == 2 and spacing.shape == (1,):
        spacing = spacing.repeat(2)
    if spacing.shape != (values.ndim,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise UsageError(f"The spacing must be {values.ndim} positive numbers, in mm, one for each axis")
    is_stack = values.ndim == 3
    if not is_stack:
        values, spacing = values[None], np.array([1.0, *spacing])
    elif all(first == second != third for first, second, third in (values.shape, spacing.round(3))):
        raise RefusalError(
            Reason.NO_GEOMETRY, f"The slices seem to lie along the last axis. {_AXIS_ORDER_HINT}"
        )

    def read_slices(axis: int, indices: Sequence[int]) -> Iterator[NDArray]:
        return (values[index] for index in indices)

    volume = build_voxel_volume("array", values.shape[::-1], np.diag([*spacing[::-1], 1.0]), read_slices)
    return (
        replace(volume, slice_axis=0, refusal_hint=_AXIS_ORDER_HINT)
        if is_stack
        else replace(volume, slice_axis=None)
    )


def _to_numeric_array(value: Any) -> NDArray:
    try:
        values = np.asarray(value)
    except TypeError, ValueError, RuntimeError:  # a tensor with gradients raises `RuntimeError`
        values = np.asarray(None)
    if values.dtype.kind not in "iuf":
        raise UsageError("The array, its spacing and its affine must hold numbers, and not be on a GPU")
    return values


def _find_wrapper(value: Any) -> Callable[[Any], InMemoryImage] | None:
    nibabel, itk = sys.modules.get("nibabel.spatialimages"), sys.modules.get("SimpleITK")
    if isinstance(value, getattr(nibabel, "SpatialImage", ())):
        return _wrap_nibabel
    if isinstance(value, getattr(itk, "Image", ())):
        return _wrap_simpleitk
    match value:
        case (array, affine) if is_array(array) and _is_affine(affine):
            return _wrap_pair
    return None


def _is_affine(value: Any) -> bool:
    """A 4 x 4 array cannot be a slice, because it is below `limits.MIN_MATRIX`."""
    if isinstance(value, list | tuple):
        return len(value) == 4 and all(isinstance(row, list | tuple) and len(row) == 4 for row in value)
    return getattr(value, "shape", None) == (4, 4)


def _wrap_nibabel(image: Any) -> InMemoryImage:
    if image.affine is None:
        raise RefusalError(Reason.NO_GEOMETRY, "The image has no affine")
    affine, notes = nifti.read_geometry(image.header, image.affine)

    def load_voxels() -> tuple[NDArray, float, float]:
        voxels = image.dataobj
        if hasattr(voxels, "get_unscaled"):  # scaling a whole file at once would take four times the memory
            return voxels.get_unscaled(), float(voxels.slope), float(voxels.inter)
        return np.asarray(voxels), 1, 0

    return InMemoryImage(image.shape, affine, load_voxels, partial(crop_nibabel_image, image), notes)


def _wrap_simpleitk(image: Any) -> InMemoryImage:
    axis_count = image.GetDimension()
    steps = (np.reshape(image.GetDirection(), (axis_count, axis_count)) * image.GetSpacing()).T
    return InMemoryImage(
        image.GetSize(),
        build_affine(steps, image.GetOrigin()),
        lambda: (sys.modules["SimpleITK"].GetArrayViewFromImage(image).T, 1, 0),
        lambda part: image[part[:axis_count]],
    )


def _wrap_pair(pair: Any) -> InMemoryImage:
    array, affine = pair[0], _to_numeric_array(pair[1]).astype(float)
    return InMemoryImage(
        tuple(array.shape),
        RAS_TO_LPS @ affine,
        lambda: (_to_numeric_array(array), 1, 0),
        lambda part: (array[part[: array.ndim]], shift_affine(affine, part)),
    )
