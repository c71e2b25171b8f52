"""Segmentations saved by 3D Slicer (`.seg.nrrd`), whose segments lie in one layer or in several."""

import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.typing import NDArray

from ctloc_db.anatomy.labels import make_annotation_error
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.voxel_headers import NrrdHeader


@dataclass(frozen=True)
class Layer:
    """One layer, with the part of nibabel's image interface that `masks.py` uses."""

    shape: tuple[int, ...]
    affine: NDArray[np.float64]
    voxels: ArrayProxy  # of all layers; the layer axis varies fastest
    index: int

    @property
    def dataobj(self) -> Layer:
        return self

    def __getitem__(self, key: tuple[slice, ...]) -> NDArray[Any]:
        return np.asarray(self.voxels[:, *key][self.index])


def read_layers(path: Path) -> list[tuple[Layer, dict[int, str]]]:
    """Each layer that contains a segment, with the segment's name for each of its labels."""
    with path.open("rb") as file:
        header, data = NrrdHeader.read(file), io.BytesIO(file.read())
    names: dict[int, dict[int, str]] = {}
    for layer_index, label, name in _iter_segments(header.key_values):
        names.setdefault(layer_index, {})[label] = name
    if not names:
        raise make_annotation_error("The NRRD file names no segments. Save it from 3D Slicer as .seg.nrrd")
    if not header.is_oriented:
        raise RefusalError(Reason.NO_GEOMETRY, "The segmentation states no anatomical space and directions")
    layer_count, *shape = (1, *header.shape)[-4:]
    steps, origin = header.get_geometry()
    affine = np.eye(4)
    affine[:3] = np.diag([-1, -1, 1]) @ np.column_stack([*steps[-3:], origin])  # LPS to RAS
    stream = gzip.GzipFile(fileobj=data) if header.is_compressed else data
    voxels = ArrayProxy(stream, ((layer_count, *shape), header.dtype), mmap=False)
    return [
        (Layer(tuple(shape), affine, voxels, layer_index), labels) for layer_index, labels in names.items()
    ]


def _iter_segments(fields: dict[str, str]) -> Iterator[tuple[int, int, str]]:
    for key, name in fields.items():
        if key_match := re.fullmatch(r"(Segment(\d+))_Name", key):
            # Files from Slicer before version 4.11 have one layer per segment.
            layer = fields.get(f"{key_match[1]}_Layer") or key_match[2]
            label = fields.get(f"{key_match[1]}_LabelValue") or 1
            yield int(layer), int(label), name
