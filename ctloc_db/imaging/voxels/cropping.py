"""Crops a block of voxels to a slice range, preserving its axes, directions, data type and values."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.volume import Volume
from ctloc_db.imaging.voxels.block import find_slice_axis
from ctloc_db.imaging.voxels.nifti import repair_header

IndexExpression = tuple[slice, ...]
"""Indexes the three spatial axes."""

_Z_TOLERANCE_MM, _CENTRE_TOLERANCE_MM = 0.1, 1.0


def make_axis_index(axis: int, indices: Sequence[int]) -> IndexExpression:
    """Selects `min(indices)` to `max(indices)` along `axis`, and all of the other axes."""
    return tuple(
        slice(min(indices), max(indices) + 1) if dimension == axis else slice(0, None)
        for dimension in range(3)
    )


def find_matching_index(
    volume: Volume, rows: Sequence[int], shape: Sequence[int], affine: NDArray[np.float64]
) -> IndexExpression:
    """Finds the slices `rows` of `volume` in another image, such as a mask, with any axis order."""
    shape = (*shape, 1, 1)[:3]
    axis, frames = find_slice_axis(shape, affine)
    if len(frames) == len(volume):
        indices = np.tile((np.array(shape) - 1) / 2, (len(frames), 1))
        indices[:, axis] = frames
        centres = indices @ affine[:3, :3].T + affine[:3, 3]
        # Converters snap slices with jittered positions to a regular grid.
        tolerance_mm = max(_Z_TOLERANCE_MM, 0.1 * abs(affine[2, axis]))
        centre_offset_mm = np.hypot(*(centres[len(frames) // 2, :2] - volume.centre_mm))
        if (
            np.abs(centres[:, 2] - volume.z_mm).max() <= tolerance_mm
            and centre_offset_mm <= _CENTRE_TOLERANCE_MM
        ):
            return make_axis_index(axis, [frames[row] for row in rows])
    raise RefusalError(Reason.BAD_ANNOTATION, "A mask is not on the scan's grid: its slice positions differ")


def shift_affine(affine: NDArray[np.float64], part: IndexExpression) -> NDArray[np.float64]:
    """Returns the affine of the cropped region `part`."""
    shift = np.eye(4)
    shift[:3, 3] = [axis_slice.start for axis_slice in part]
    return affine @ shift


def shift_header(nifti_header: Any, part: IndexExpression) -> Any:
    """Returns a copy of `nifti_header` with the sform and qform shifted to the region `part`."""
    header = repair_header(nifti_header)
    if header["sform_code"]:
        header.set_sform(shift_affine(header.get_sform(), part), int(header["sform_code"]))
    if header["qform_code"]:
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = shift_affine(
            header.get_qform(), part
        )[:3, 3]
    return header


def crop_nibabel_image(image: Any, part: IndexExpression) -> Any:
    """nibabel's `slicer` drops the qform, and changes scaled values when the result is saved."""
    voxels, affine, index = image.dataobj, shift_affine(image.affine, part), part[: image.ndim]
    if not hasattr(image.header, "get_sform"):
        return type(image)(np.array(voxels[index]), affine, image.header)
    header = shift_header(image.header, part)
    slope, intercept = getattr(voxels, "slope", 1), getattr(voxels, "inter", 0)
    if (slope, intercept) == (1, 0):
        return type(image)(np.array(voxels[index]), affine, header)
    cropped_image = type(image)(voxels.get_unscaled()[index], affine, header)
    cropped_image.header.set_slope_inter(slope, intercept)
    files = cropped_image.make_file_map(
        {file_type: io.BytesIO() for file_type, _ in cropped_image.files_types}
    )
    cropped_image.to_file_map(files)  # nibabel applies scaling only to an image that is loaded from a file
    return type(image).from_file_map(files)
