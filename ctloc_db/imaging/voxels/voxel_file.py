"""Writes a part of a NIfTI, NRRD or MetaImage file as NIfTI, preserving its geometry."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np

from ctloc_db.imaging import limits
from ctloc_db.imaging.files import HEAD_BYTES, File, translate_parse_errors
from ctloc_db.imaging.sources.files import read_block
from ctloc_db.imaging.voxels.block import RAS_TO_LPS, Block
from ctloc_db.imaging.voxels.cropping import IndexExpression, shift_header


@dataclass(frozen=True)
class VoxelFile:
    file: File  # the header file
    block: Block

    @classmethod
    def from_file(cls, file: File) -> VoxelFile:
        with translate_parse_errors("The file"):
            with file.open(sequential=True) as stream:
                head = stream.read(HEAD_BYTES)
            block = read_block(file, head)
        limits.check_limit("The size in bytes", block.end, limits.MAX_UNPACKED_BYTES)
        return cls(file, block)

    @property
    def name(self) -> str:
        """The filename, with its extension replaced by `.nii.gz` unless it is a NIfTI extension."""
        name = PurePath(self.file.name).name
        if re.search(r"(?i)\.nii(\.gz)?$", name):
            return name
        return re.sub(r"(?i)\.(hdr(\.gz)?|nrrd|nhdr|mha|mhd|gz)$", "", name) + ".nii.gz"

    def write_part(self, part: IndexExpression, path: Path, time: int | None = None) -> None:
        """Writes time point `time`, or all time points if `time` is None."""
        import nibabel

        block = self.block
        with translate_parse_errors("The voxels"), block.open() as stream:
            header = self._build_header(stream)
            layers = range((*block.shape, 1)[2])[part[2]]
            times = range(int(np.prod(block.shape[3:]))) if time is None else [time]
            values = np.empty(
                (len(times), len(layers), *block.read_layer(stream, 0, 0)[part[1::-1]].shape), block.dtype
            )
            for t, i in np.ndindex(values.shape[:2]):
                values[t, i] = block.read_layer(stream, layers[i], times[t])[part[1::-1]]
        values = values.T.reshape(values.T.shape[:3] + (block.shape[3:] if time is None else ()), order="F")
        image_class = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        image = image_class(values, None, shift_header(header, part))
        image.header.set_slope_inter(block.slope, block.intercept)  # otherwise nibabel rescales
        with nibabel.openers.ImageOpener(str(path), "wb") as file:
            image.to_stream(file.fobj)

    def _build_header(self, stream: IO[bytes]) -> Any:
        import nibabel

        if (source_header := self.block.nifti_header) is None:
            header = nibabel.Nifti1Header()
            header.set_data_shape(self.block.shape)
            header.set_data_dtype(self.block.dtype)
            header.set_xyzt_units("mm")
            header.set_qform(RAS_TO_LPS @ self.block.affine, "unknown")  # for the spacing
            header.set_sform(RAS_TO_LPS @ self.block.affine, "scanner")
            return header
        header = source_header.copy()
        if self.block.file == self.file:  # extensions may name a mask's labels
            header.extensions = type(source_header).from_fileobj(stream, check=False).extensions
        if not (header["sform_code"] or header["qform_code"]):  # the assumed origin depends on the size
            header.set_sform(header.get_best_affine(), "aligned")
        return header
