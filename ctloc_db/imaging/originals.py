"""Reads the original files and full-resolution pixels of a volume's images."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from isal.igzip import IGzipFile
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.dicom.slices import Slice
from ctloc_db.imaging.files import get_file_version
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.sources.urls import open_source
from ctloc_db.imaging.volume import Image, Volume
from ctloc_db.imaging.voxels.block import RAS_TO_LPS

_MAX_POSITION_ERROR_MM = 0.25  # between a slice and its position under the fitted affine


def read_original_files(
    location: str | None, images: Sequence[Image], source: ImageSource | None = None
) -> Iterator[tuple[Image, bytes]]:
    """Yields the unmodified DICOM files of `images`. A multi-frame file is yielded once.

    Refuses a file that is missing or holds another image. Pass `source` to count transferred bytes.
    """
    if any(image.is_voxel_layer for image in images):
        raise UsageError("The volume does not come from DICOM files")
    unique_images = list(
        {(image.path, image.members, image.instance_uid): image for image in images}.values()
    )
    source = source or open_source(location or "")
    return zip(unique_images, source.read_originals(location or "", unique_images), strict=True)


def reopen_images(location: str, images: Sequence[Image], source: ImageSource | None = None) -> Volume:
    """Builds a volume of only `images`, previously read from `location`. No other file is opened."""
    source = source or open_source(location)
    parse_results = source.read_headers(location, images)
    slices_by_key = {
        _get_image_key(dicom_slice.image): dicom_slice
        for dicom_slice in parse_results
        if isinstance(dicom_slice, Slice)
    }
    if not all(_get_image_key(image) in slices_by_key for image in images):
        raise RefusalError(Reason.NOT_FOUND, "The images are no longer where they were")
    slices = [slices_by_key[_get_image_key(image)] for image in images]
    if len({dicom_slice.header.patient_id for dicom_slice in slices}) > 1:
        raise RefusalError(Reason.CHANGED, "Some of the images now name another patient; index them again")
    return source.build_volume(location, slices)


def read_full_resolution(volume: Volume, indices: Sequence[int]) -> tuple[NDArray, NDArray[np.float64]]:
    """The slices `indices` in HU as stored, and the affine from (column, row, slice) to patient (LPS) mm.

    The array is (slice, row, column): int16 if that is lossless, else float32. Refuses slices that no
    single affine describes, such as slices across a gap.
    """
    if volume.read_full is None or not len(indices):
        raise UsageError("There are no original pixels to read")
    hu: NDArray | None = None
    corners = []
    for index, full_slice in enumerate(volume.read_full(indices)):
        hu = np.empty((len(indices), *full_slice.hu.shape), np.int16) if hu is None else hu
        with np.errstate(invalid="ignore"):  # a value outside the range of int16
            hu[index] = full_slice.hu
        if hu.dtype == np.int16 and not np.array_equal(hu[index], full_slice.hu):
            hu = hu.astype(np.float32)
            hu[index] = full_slice.hu
        steps = np.array([full_slice.column_step_mm, full_slice.row_step_mm])
        corners.append(full_slice.origin_mm + np.array([[0, 0], [hu.shape[2], 0], [0, hu.shape[1]]]) @ steps)
    assert hu is not None
    if len(indices) > 1:
        slice_step = (corners[-1][0] - corners[0][0]) / (len(indices) - 1)
    else:
        slice_step = np.array([0, 0, volume.header.slice_thickness_mm or 1.0])
    expected_corners = corners[0] + np.arange(len(indices))[:, None, None] * slice_step
    if np.abs(np.array(corners) - expected_corners).max() > max(
        _MAX_POSITION_ERROR_MM, 0.1 * abs(slice_step[2])
    ):
        message = "The slices are not evenly spaced, so they fit no single array; fetch them as DICOM"
        raise RefusalError(Reason.NO_GEOMETRY, message)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, slice_step, corners[0][0]])
    return hu, affine


def write_nifti(volume: Volume, indices: Sequence[int], path: Path) -> None:
    """Writes the slices `indices` at full resolution, gzipped if `path` ends in `.gz`."""
    import nibabel

    hu, affine = read_full_resolution(volume, indices)
    image = nibabel.Nifti1Image(hu.T, RAS_TO_LPS @ affine)
    image.header.set_xyzt_units("mm")
    image.set_sform(image.affine, "scanner")
    if np.allclose(image.get_qform(), image.affine, atol=1e-3):  # a qform cannot hold a tilt's shear
        image.set_qform(image.affine, "scanner")
    with open_nifti_output(path) as stream:
        image.to_stream(stream)


@contextmanager
def open_nifti_output(path: Path) -> Iterator[Any]:
    """Compresses a `.gz` file with ISA-L, which is four times faster than nibabel's zlib."""
    with (
        path.open("wb") as file,
        IGzipFile("", "wb", fileobj=file, mtime=0) if path.suffix == ".gz" else file as stream,
    ):
        yield stream


def _get_image_key(image: Image) -> tuple:
    return image.path, tuple(image.members), image.instance_uid, image.frame


def hash_file_version(version: tuple[int, ...] | None) -> int:
    """Hashes a `get_file_version` result to a database integer. None, as for a server, gives 0."""
    return int.from_bytes(hashlib.sha256(repr(version).encode()).digest()[:7]) if version else 0


def get_file_version_digest(path: str | None) -> int:
    try:
        return hash_file_version(get_file_version(path) if path else None)
    except OSError:
        return 0
