"""Copies slices of a volume from its files or its server, and verifies each file."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctloc_db.catalog.context import Context
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.contents import CHANGED_MESSAGE
from ctloc_db.imaging.dicom import headers, pixels
from ctloc_db.imaging.dicom.slices import parse_slices
from ctloc_db.imaging.files import File, translate_parse_errors
from ctloc_db.imaging.originals import read_original_files, write_nifti
from ctloc_db.imaging.output_directory import make_dicom_filename, stage_files
from ctloc_db.imaging.volume import Image, Volume
from ctloc_db.imaging.voxels.cropping import find_matching_index, make_axis_index
from ctloc_db.imaging.voxels.voxel_file import VoxelFile
from ctloc_db.options import Format
from ctloc_db.prediction.gaps import split_at_gaps
from ctloc_db.templates import Template

_Z_TOLERANCE_MM = 0.05


@dataclass(frozen=True)
class CopyResult:
    copy: Volume  # the copy that was read
    files: list[Path]
    size: int  # bytes received from a server, otherwise bytes written
    fraction: float  # of the whole volume
    source_slices: tuple[int, int, int] | None = None  # (axis, first index, last index) in a voxel file
    mask_count: int = 0  # the masks are the last of `files`


def parse_mask(path: str) -> VoxelFile | Template:
    """A `path` with fields in braces is a template that names each scan's own mask."""
    if "{" in path and not Path(path).exists():
        return Template(path, "masks")
    try:
        return _open_mask(path)
    except RefusalError as refusal:
        raise UsageError(f"A mask must be a NIfTI, NRRD or MetaImage file. {refusal.message}.") from None


def resolve_mask(mask: VoxelFile | Template, values: Mapping[str, object]) -> VoxelFile:
    if isinstance(mask, VoxelFile):
        return mask
    # A header's value must not select another directory.
    path = mask.fill(values, lambda text: re.sub(r"[/\0]|^\.+$", "_", text))
    if not (all(values.get(field) is not None for field in mask.fields) and os.path.isfile(path)):  # noqa: PTH113
        raise RefusalError(Reason.NOT_FOUND, "No file matches the template of a mask for this scan")
    return _open_mask(path)


def _open_mask(path: str) -> VoxelFile:
    return VoxelFile.from_file(File(str(Path(path).absolute())))


def copy_slices(
    context: Context,
    volume: Volume,
    indices: range,
    file_format: Format,
    directory: Path,
    masks: Sequence[VoxelFile] = (),
) -> CopyResult:
    """For a stored volume, reads from the first copy in which the slices at `indices` are intact."""

    def copy_from_source(copy: Volume, rows: list[int]) -> CopyResult:
        initial_bytes, source_slices = copy.bytes_moved, None
        image = copy.images[rows[0]]
        # A DICOM copy may contain only the requested slices.
        reference_volume, reference_indices = (
            (copy, rows) if image.is_voxel_layer else (volume, list(indices))
        )
        mask_indices = [
            find_matching_index(reference_volume, reference_indices, mask.block.shape, mask.block.affine)
            for mask in masks
        ]
        with stage_files(directory) as staging_directory:
            if file_format == "dicom":
                filenames = _write_dicom(
                    context, copy, dict(zip(rows, indices, strict=True)), staging_directory
                )
            elif image.is_voxel_layer and image.path:
                file_indices, scan = (
                    [copy.source_indices[row] for row in rows],
                    VoxelFile.from_file(File(image.path, image.members)),
                )
                filenames, source_slices = (
                    [scan.name],
                    (copy.slice_axis or 0, min(file_indices), max(file_indices)),
                )
                scan.write_part(
                    make_axis_index(source_slices[0], file_indices),
                    staging_directory / scan.name,
                    (image.frame or 0) // len(copy),
                )
            else:  # one file per span, because an array cannot represent a gap
                filenames = []
                for span in split_at_gaps(volume.z_mm[indices]):
                    filenames.append(
                        f"{volume.fingerprint()[:12]}-slices-{indices[span[0]]}-{indices[span[-1]]}.nii.gz"
                    )
                    write_nifti(copy, [rows[row] for row in span], staging_directory / filenames[-1])
            # `bytes_moved` is unchanged if the files were already downloaded to read their headers.
            size = copy.bytes_moved - initial_bytes or sum(
                (staging_directory / name).stat().st_size for name in filenames
            )
            for mask, mask_index in zip(masks, mask_indices, strict=True):
                filenames.append(_find_unused_filename(mask, staging_directory))
                mask.write_part(mask_index, staging_directory / filenames[-1])
        fraction = (
            compute_file_fraction(volume, indices)
            if copy.is_remote or file_format == "dicom"
            else len(indices) / len(volume)
        )
        files = [directory / name for name in filenames]
        return CopyResult(copy, files, size, fraction, source_slices, len(masks))

    return volume.use_copy(indices, copy_from_source)


def _find_unused_filename(mask: VoxelFile, staging_directory: Path) -> str:
    """Prefixes the directory name on a collision: data sets often give a mask its scan's file name."""
    for name in (mask.name, f"{Path(mask.file.path).parent.name}-{mask.name}"):
        if not (staging_directory / name).exists():
            return name
    raise RefusalError(Reason.EXISTS, "Two masks have the same file name and the same directory name")


def compute_file_fraction(volume: Volume, indices: range) -> float:
    """Counts files rather than slices, because a multi-frame file is transferred whole."""
    instances = [image.instance_uid or index for index, image in enumerate(volume.images)]
    return len({instances[i] for i in indices}) / len(set(instances))


def read_verified_files(context: Context, copy: Volume, rows: Sequence[int]) -> Iterator[tuple[Image, bytes]]:
    """Yields the verified DICOM files of the slices `rows` of `copy`."""
    row_by_image = {copy.images[row]: row for row in rows}
    for image, data in context.track_progress(
        "Fetching slices", read_original_files(copy.location, list(row_by_image), copy.image_source)
    ):
        frames = (
            [
                (row, copy.images[row].frame)
                for row in rows
                if copy.images[row].instance_uid == image.instance_uid
            ]
            if image.frame is not None
            else [(row_by_image[image], 0)]
        )
        _check_file(copy, data, frames)
        yield image, data


def _write_dicom(
    context: Context, copy: Volume, index_by_row: dict[int, int], staging_directory: Path
) -> list[str]:
    """`index_by_row` maps slice indices of `copy` to those of the volume, which name the files."""
    row_by_image, filenames = {copy.images[row]: row for row in index_by_row}, []
    for image, data in read_verified_files(context, copy, list(index_by_row)):
        # A multi-frame file is identical for every range, so its name must be too.
        filenames.append(
            make_dicom_filename(
                index_by_row[row_by_image[image]] if image.frame is None else 0, image.instance_uid, data
            )
        )
        (staging_directory / filenames[-1]).write_bytes(data)
    return filenames


def _check_file(copy: Volume, data: bytes, frames: Sequence[tuple[int, int | None]]) -> None:
    """`frames` pairs slice indices of `copy` with frames of the file. A rewrite may keep the UID."""
    assert copy.contents
    with translate_parse_errors("An image's file"):
        slices = parse_slices(*headers.parse_header_bytes(data))
        for row, frame in frames:
            actual = slices[frame or 0]
            if (
                isinstance(actual, RefusalError)
                or abs(actual.z_mm - copy.z_mm[row]) > _Z_TOLERANCE_MM
                or not copy.header.has_same_patient(actual.header)
            ):
                raise RefusalError(Reason.CHANGED, CHANGED_MESSAGE)
            hu = None
            if copy.contents.has_expectation(row):
                if pixels.can_decode(actual.encoding.syntax):
                    hu = pixels.read_file_hu(io.BytesIO(data), actual)
                else:  # the server transcodes the slice, and `read` verifies it
                    copy.read([row])
            copy.contents.record_slice(row, actual.identity, hu)
