"""NIfTI-1 and NIfTI-2 headers, plain or gzipped."""

import io
import re
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.decompress import GZIP_MAGIC, inflate_stream
from ctloc_db.imaging.files import File
from ctloc_db.imaging.voxels.block import CONFLICTING_ORIENTATION, NO_ORIENTATION, RAS_TO_LPS, Block
from ctloc_db.voxel_headers import get_nifti_mm_per_unit

_MAX_HEADER_BYTES = 540
_QUATERNION_FIELDS = ("quatern_b", "quatern_c", "quatern_d")


def read_header(file: File, head: bytes) -> Block | None:
    """Returns None if `file` is not NIfTI."""
    is_compressed = head.startswith(GZIP_MAGIC)
    if is_compressed:
        head = b"".join(inflate_stream(io.BytesIO(head), _MAX_HEADER_BYTES))
    is_nifti1 = head[344:348] in (b"n+1\0", b"ni1\0")
    if not is_nifti1 and head[4:8] not in (b"n+2\0", b"ni2\0"):
        if is_compressed:
            raise RefusalError(
                Reason.NOT_A_SCAN, "The gzip file holds neither NIfTI nor DICOM; unpack it first"
            )
        return None

    import nibabel

    header_class = nibabel.Nifti1Header if is_nifti1 else nibabel.Nifti2Header
    header = repair_header(header_class(head[: header_class.sizeof_hdr], check=False))
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0
    offset = header.get_data_offset()
    if header["magic"].item().startswith(b"ni"):
        file = file.get_sibling(re.sub(r"\.hdr(?=(\.gz)?$)", ".img", PurePath(file.name).name))
    else:
        offset = max(offset, header_class.single_vox_offset)
    affine, notes = read_geometry(header, header.get_best_affine())
    slope, intercept = header.get_slope_inter()
    return Block(
        file=file,
        shape=header.get_data_shape(),
        dtype=header.get_data_dtype(),
        affine=affine,
        offset=offset,
        compressed_offset=0 if is_compressed else None,
        slope=slope or 1.0,
        intercept=intercept or 0.0,
        notes=notes,
        nifti_header=header,
    )


def repair_header(nifti_header: Any) -> Any:
    """A copy without the defects that NIfTI's reference library tolerates and nibabel does not."""
    header = nifti_header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    if (norm := np.linalg.norm([float(header[name]) for name in _QUATERNION_FIELDS])) > 1:  # rounding error
        for name in _QUATERNION_FIELDS:
            header[name] = header[name] / norm
    if header["qform_code"] and not header.get_sform()[:3].any():
        header["sform_code"] = 0
    return header


def read_geometry(
    header: Any, ras_affine: NDArray[np.float64]
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Returns the affine to patient (LPS) mm, and notes on anomalies. Ignores a non-NIfTI `header`."""
    affine = RAS_TO_LPS @ ras_affine
    if not hasattr(header, "get_sform"):
        return affine, ()
    header = repair_header(header)
    affine[:3] *= get_nifti_mm_per_unit(header, affine)
    transform_count = bool(header["sform_code"]) + bool(header["qform_code"])
    if transform_count == 2 and not np.allclose(header.get_sform(), header.get_qform(), atol=0.01):
        return affine, (CONFLICTING_ORIENTATION,)
    return affine, () if transform_count else (NO_ORIENTATION,)
