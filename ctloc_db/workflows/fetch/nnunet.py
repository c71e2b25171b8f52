"""Writes a raw dataset of nnU-Net v2: imagesTr, labelsTr and dataset.json."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.originals import open_nifti_output
from ctloc_db.imaging.output_directory import lock_directory, replace_file
from ctloc_db.workflows.fetch.columns import remove_extension
from ctloc_db.workflows.fetch.files import CopyResult
from ctloc_db.workflows.fetch.naming import Targets

_FILE_ENDING = ".nii.gz"
_IMAGE_ENDING = f"_0000{_FILE_ENDING}"
_MAX_LABEL = 1000
_GRID_TOLERANCE_MM = 1.0
_NEW_DESCRIPTION = {
    "channel_names": {"0": "CT"},
    "labels": {"background": 0},
    "numTraining": 0,
    "file_ending": _FILE_ENDING,
    # The default reader keeps each file's own axes, and rejects the shear of a tilted gantry.
    "overwrite_image_reader_writer": "NibabelIOWithReorient",
}


class NnunetDataset:
    """Converts each volume to a case, and updates dataset.json on exit. The user's edits of it are kept."""

    def __init__(self, directory: Path, mask_paths: Sequence[str]) -> None:
        self._directory, self._path = directory, directory / "dataset.json"
        # One mask brings its own label values. Of several, each is one label, named after its file.
        names = list(map(_get_label_name, mask_paths)) if mask_paths[1:] else []
        self._label_names = {names.index(name) + 1: name for name in names}  # the first mask of each name
        self._max_label = len(mask_paths)
        labels = self._read_description()["labels"]
        for value, name in self._label_names.items():
            if labels.get(name, value) != value:
                message = f"In dataset.json, the name of mask {value} has another value; reorder the masks"
                raise RefusalError(Reason.EXISTS, message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not (self._directory / "imagesTr").is_dir():
            return
        with lock_directory(self._directory):
            description = self._read_description()
            labels = description["labels"]
            # nnU-Net requires consecutive labels, but not that each occurs.
            for value in sorted(set(range(self._max_label + 1)) - _get_label_values(labels)):
                name = self._label_names.get(value)
                labels = labels | {name if name and name not in labels else f"label_{value}": value}
            case_count = len(list((self._directory / "imagesTr").glob(f"*{_IMAGE_ENDING}")))
            description |= {"labels": labels, "numTraining": case_count}
            replace_file(self._path, (json.dumps(description, indent=2) + "\n").encode())

    def convert_case(self, staged: CopyResult) -> CopyResult:
        """Converts the staged files to a gzipped image and, if there are masks, one label map on its grid."""
        import nibabel

        image_path, *mask_paths = staged.files
        if len(mask_paths) != staged.mask_count:
            raise RefusalError(
                Reason.NO_GEOMETRY, "The slices have a gap, so they fit no single nnU-Net image"
            )
        (case_directory := image_path.parent / "case").mkdir()
        files = [case_directory / f"image{_FILE_ENDING}"]
        if image_path.suffix.lower() == ".gz":
            image_path.replace(files[0])
        else:
            with image_path.open("rb") as source, open_nifti_output(files[0]) as target:
                shutil.copyfileobj(source, target)
        if mask_paths:
            image: Any = nibabel.load(files[0])
            values = _merge_masks([_read_mask(path, image) for path in mask_paths])
            self._max_label = max(self._max_label, int(values.max()))
            label_map = type(image)(values, None, image.header)
            label_map.set_data_dtype(np.min_scalar_type(values.max()))
            label_map.header.set_slope_inter(1, 0)
            label_map.header.extensions.clear()
            files.append(case_directory / f"label{_FILE_ENDING}")
            with open_nifti_output(files[1]) as target:
                label_map.to_stream(target)
        return replace(staged, files=files)

    def list_targets(self, case: CopyResult, name: str) -> Targets:
        image_path = self._directory / "imagesTr" / (name + _IMAGE_ENDING)
        label_path = self._directory / "labelsTr" / (name + _FILE_ENDING)
        return Targets(image_path, dict(zip(case.files, (image_path, label_path), strict=False)))

    def _read_description(self) -> dict[str, Any]:
        if not self._path.exists():
            return dict(_NEW_DESCRIPTION)
        try:
            description: dict[str, Any] = json.loads(self._path.read_bytes())
            _get_label_values(description["labels"])
            if len(description["channel_names"]) == 1 and description["file_ending"] == _FILE_ENDING:
                return description
        except AttributeError, KeyError, RecursionError, TypeError, ValueError:
            pass
        message = (
            f"The existing dataset.json is not JSON with `labels`, one of `channel_names` and the "
            f"`file_ending` {_FILE_ENDING}. Correct it or move it"
        )
        raise RefusalError(Reason.EXISTS, message)


def _get_label_name(mask_path: str) -> str:
    return re.sub(r"\{.*?\}", "", remove_extension(PurePath(mask_path).name)).strip("_-. ")


def _get_label_values(labels: dict[str, Any]) -> set[int]:
    """A label may be a list of values, which nnU-Net calls a region."""
    return {int(value) for values in labels.values() for value in np.ravel(values)}


def _read_mask(path: Path, image: Any) -> NDArray[np.uint16]:
    """Returns the mask's values in the axis order and directions of `image`."""
    import nibabel
    from nibabel.orientations import io_orientation, ornt_transform

    mask = nibabel.squeeze_image(nibabel.load(path))
    mask = mask.as_reoriented(ornt_transform(io_orientation(mask.affine), io_orientation(image.affine)))
    corners = np.array(list(np.ndindex(2, 2, 2))) * np.subtract(image.shape, 1)
    offsets_mm = nibabel.affines.apply_affine(mask.affine - image.affine, corners)
    if mask.shape != image.shape or np.abs(offsets_mm).max() > _GRID_TOLERANCE_MM:
        message = f"nnU-Net needs a mask on the scan's voxel grid, {image.shape}; this one has {mask.shape}"
        raise RefusalError(
            Reason.BAD_ANNOTATION, message + " at other positions" * (mask.shape == image.shape)
        )
    values = np.asanyarray(mask.dataobj)
    labels = set(np.unique(values).tolist())
    if not labels <= set(range(_MAX_LABEL + 1)):
        raise RefusalError(Reason.BAD_ANNOTATION, f"A mask's values must be integers from 0 to {_MAX_LABEL}")
    return (values > 0 if labels <= {0, 255} else values).astype(np.uint16)


def _merge_masks(masks: Sequence[NDArray[np.uint16]]) -> NDArray[np.uint16]:
    """Mask N of several becomes label N. Where they overlap, the later one wins."""
    if len(masks) == 1:
        return masks[0]
    values = np.zeros_like(masks[0])
    for label, mask in enumerate(masks, 1):
        if len(np.unique(mask[mask > 0])) > 1:
            message = f"Mask {label} has several labels; with several masks, each must be binary"
            raise RefusalError(Reason.BAD_ANNOTATION, message)
        values[mask > 0] = label
    return values
