"""Reads TotalSegmentator's and 3D Slicer's masks as sagittal projections of the relevant structures."""

import json
import math
import re
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from ctloc_db.anatomy.annotation_files.marks import read_text
from ctloc_db.anatomy.annotation_files.rois import MAX_ROI_COUNT, MAX_ROI_NAME_LENGTH, RoiLabeller
from ctloc_db.anatomy.annotation_files.slicer_segments import read_layers
from ctloc_db.anatomy.annotation_files.totalsegmentator import VERSION_2_NAMES
from ctloc_db.anatomy.labels import make_annotation_error
from ctloc_db.anatomy.names import find_landmark
from ctloc_db.anatomy.scale import VERTEBRAE
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.voxel_headers import get_nifti_mm_per_unit

MAX_AXIS_LENGTH, MAX_VOXELS = 20_000, 2**32
SLAB_VOXELS = 2**22
MAX_LABEL = 2**16 - 1

_SINGLE_STRUCTURE_LABELS = (1, 2, 255)  # of a file named for one organ, which may label each side
_VERSION_2_ONLY_LABELS = range(105, 118)  # ribs and sternum; version 1 ends at 104
_PARSE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    zlib.error,
    ImageFileError,
    HeaderDataError,
)
_EXTENSION_LABEL = re.compile(rb'<Label Key="(\d{1,5})"[^<>]*>(?:<!\[CDATA\[)?([^<\]]{1,200})')


@dataclass
class Structure:
    sagittal_projection: NDArray[
        np.int32
    ]  # voxel counts by (posterior-to-anterior index, slice index from the bottom)
    touches_border: NDArray[np.bool_]  # per slice, whether the structure touches the image border


@dataclass
class Masks:
    z_mm: NDArray[np.float64]  # of each slice's centre, ascending
    centre_mm: tuple[float, float]  # patient (LPS) x and y
    voxel_ml: float
    structures: dict[str, Structure | None]  # by name; None if the name is no organ and no vertebra


def read_masks(path: Path, labeller: RoiLabeller | None = None) -> Masks:
    """Reads a label map file, or a directory with one binary mask per structure."""
    if not path.exists():
        raise RefusalError(Reason.NOT_FOUND, "The segmentation does not exist")
    labeller = labeller or RoiLabeller()
    try:
        if path.is_dir():
            return _read_directory(path, labeller)
        return (_read_segments if path.suffix.lower() == ".nrrd" else _read_label_map)(path, labeller)
    except _PARSE_ERRORS:
        message = "The segmentation is damaged, or is neither NIfTI nor .seg.nrrd"
        raise RefusalError(Reason.UNREADABLE, message) from None


def _is_used(name: str, labeller: RoiLabeller) -> bool:
    return find_landmark(name) in VERTEBRAE or labeller.find_part(name) is not None


def _get_nifti_stem(path: Path) -> str:
    return re.sub(r"(?i)\.nii(\.gz)?$", "", path.name)


def _read_directory(directory: Path, labeller: RoiLabeller) -> Masks:
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    files = {_get_nifti_stem(path): path for path in paths if _get_nifti_stem(path) != path.name}
    _check_structure_count(len(files))
    images = {name: _open_nifti(path) for name, path in files.items() if _is_used(name, labeller)}
    if not images:
        raise make_annotation_error(
            "The directory contains no mask with a known name, such as liver.nii.gz or vertebrae_L3.nii.gz. "
            "For RTSTRUCT or SEG, name the file"
        )
    first_image = next(iter(images.values()))
    structures: dict[str, Structure | None] = {name: None for name in files if name not in images}
    for name, image in images.items():
        if image.shape != first_image.shape or not np.allclose(image.affine, first_image.affine, atol=0.01):
            raise make_annotation_error("The masks in the directory differ in shape or affine")
        _project_structures(image, {1: name}, labeller, structures, is_binary=True)
    return _build_masks(first_image, structures)


def _read_label_map(path: Path, labeller: RoiLabeller) -> Masks:
    image, stem = _open_nifti(path), _get_nifti_stem(path)
    names = _read_extension_names(image) or _read_sidecar_names(path, labeller)
    names = names or {label: str(label) for label in labeller.list_mapped_numbers()}
    expected_max_labels: Container[int] = range(MAX_LABEL + 1)
    if not names and _is_used(stem, labeller):
        names = dict.fromkeys(expected_max_labels := _SINGLE_STRUCTURE_LABELS, stem)
    elif not names:
        # Other label schemes also number vertebrae consecutively, and would be misread at a wrong level.
        names, expected_max_labels = VERSION_2_NAMES, _VERSION_2_ONLY_LABELS
    structures: dict[str, Structure | None] = {}
    if _project_structures(image, names, labeller, structures) not in expected_max_labels:
        raise make_annotation_error(
            "The segmentation does not name its labels, and they are not clearly TotalSegmentator 2's. "
            'Put a JSON file of the same name beside it, such as {"29": "vertebrae_L3"}, or use --map 1=liver'
        )
    return _build_masks(image, structures)


def _read_segments(path: Path, labeller: RoiLabeller) -> Masks:
    layers = read_layers(path)
    first_layer = layers[0][0]
    _check_size(first_layer.voxels.shape[0] * first_layer.shape[0], *first_layer.shape[1:])
    _check_structure_count(sum(len(names) for _, names in layers))
    structures: dict[str, Structure | None] = {}
    for layer, names in layers:
        _project_structures(layer, names, labeller, structures)
    return _build_masks(first_layer, structures)


def _check_structure_count(count: int) -> None:
    if count > MAX_ROI_COUNT:
        raise RefusalError(Reason.TOO_LARGE, f"The segmentation names over {MAX_ROI_COUNT:,} structures")


def _check_size(*shape: int) -> None:
    if max(shape) > MAX_AXIS_LENGTH or math.prod(shape) > MAX_VOXELS or math.prod(shape[:2]) > 2**25:
        raise RefusalError(Reason.TOO_LARGE, "The segmentation has more voxels than any CT scan")


def _open_nifti(path: Path) -> Any:
    image = nibabel.load(path, keep_file_open=True) if _get_nifti_stem(path) != path.name else None
    if not isinstance(image, nibabel.Nifti1Image) or len(image.shape) < 3 or np.prod(image.shape[3:]) != 1:
        raise make_annotation_error(
            "The segmentation must be a three-dimensional NIfTI file, a directory of them or .seg.nrrd"
        )
    _check_size(*map(int, image.shape))
    if not (image.header["sform_code"] or image.header["qform_code"]):
        raise RefusalError(
            Reason.NO_GEOMETRY, "The segmentation has no orientation: `sform_code` and `qform_code` are 0"
        )
    image.affine[:3] *= get_nifti_mm_per_unit(image.header, image.affine)
    return image


def _read_extension_names(image: Any) -> dict[int, str]:
    pairs = (
        pair for extension in image.header.extensions for pair in _EXTENSION_LABEL.findall(extension.content)
    )
    return {int(label): name.decode(errors="replace") for label, name in pairs if int(label)}


def _read_sidecar_names(path: Path, labeller: RoiLabeller) -> dict[int, str]:
    sidecar_path = path.with_name(f"{_get_nifti_stem(path)}.json")
    if not sidecar_path.exists():
        return {}
    try:
        pairs = [
            (str(key), str(value))
            for key, value in json.loads(read_text(sidecar_path, "list of labels")).items()
        ]
    except ValueError, AttributeError, RecursionError:
        raise make_annotation_error(
            "The JSON file beside the segmentation is not a list of its labels"
        ) from None
    symmetric_pairs = pairs + [(value, key) for key, value in pairs]
    names = {int(label): name[:MAX_ROI_NAME_LENGTH] for label, name in symmetric_pairs if label.isdecimal()}
    _check_structure_count(len(names))
    # Without a known name, the sidecar is unrelated.
    return names if any(_is_used(name, labeller) for name in names.values()) else {}


def _iter_slabs(image: Any) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yields (first plane index, voxels) in the file's order, about `SLAB_VOXELS` at a time."""
    plane_count = max(1, SLAB_VOXELS // (image.shape[0] * image.shape[1]))
    for start in range(0, image.shape[2], plane_count):
        slab = np.asarray(image.dataobj[:, :, start : start + plane_count])
        yield start, slab.reshape(slab.shape[:3])


def _project_structures(
    image: Any,
    names: dict[int, str],
    labeller: RoiLabeller,
    structures: dict[str, Structure | None],
    *,
    is_binary: bool = False,
) -> int:
    """Adds those of `names` that are present to `structures`. Returns the maximum label in `image`."""
    _check_structure_count(len(names))
    used_labels = {label for label, name in names.items() if _is_used(name, labeller)}
    orientation = nibabel.io_orientation(image.affine).astype(int)
    axes = np.argsort(orientation[:, 0])  # the file's axes that point right, anterior and superior
    width, depth, height = (image.shape[axis] for axis in axes)
    max_label = 0
    for start, slab in _iter_slabs(image):
        values = slab.ravel(order="F")
        nonzero_indices = np.flatnonzero(values > 0.5)
        labels = (
            np.ones_like(nonzero_indices)
            if is_binary
            else np.rint(values[nonzero_indices].astype(np.float32).clip(0, MAX_LABEL))
        )
        max_label = max(max_label, int(labels.max(initial=0)))
        for label in np.flatnonzero(np.bincount(labels.astype(np.intp))).tolist():
            if label not in used_labels:
                structures.setdefault(names.get(label, str(label)), None)
                continue
            flat_indices = nonzero_indices[labels == label]
            index = np.array(np.unravel_index(flat_indices, slab.shape, order="F"))
            index[2] += start
            x, y, z = (
                index[axis] if orientation[axis, 1] > 0 else image.shape[axis] - 1 - index[axis]
                for axis in axes
            )
            structure = structures[names[label]] = structures.get(names[label]) or Structure(
                np.zeros((depth, height), np.int32), np.zeros(height, bool)
            )
            np.add.at(structure.sagittal_projection, (y, z), np.int32(1))
            structure.touches_border[z[(x == 0) | (x == width - 1) | (y == 0) | (y == depth - 1)]] = True
    return max_label


def _build_masks(image: Any, structures: dict[str, Structure | None]) -> Masks:
    shape = np.array(image.shape[:3])
    z_axis = int(np.argmax(nibabel.io_orientation(image.affine)[:, 0]))
    centre_x, centre_y, centre_z = nibabel.affines.apply_affine(image.affine, (shape - 1) / 2)
    z_mm = centre_z + abs(image.affine[2, z_axis]) * (np.arange(shape[z_axis]) - (shape[z_axis] - 1) / 2)
    return Masks(z_mm, (-centre_x, -centre_y), abs(np.linalg.det(image.affine)) / 1000, structures)
