"""Header parsing that scans and segmentations share: length units and NRRD syntax."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError

_MM_PER_UNIT = {
    unit: mm
    for mm, units in {
        1.0: ("mm", "millimeter", "", "?", "???", "unknown"),
        10.0: ("cm", "centimeter"),
        1000.0: ("m", "meter"),
        0.001: ("um", "\u03bcm", "micrometer", "micron"),
        25.4: ("in", "inch", "inche"),
    }.items()
    for unit in units
}
_NRRD_TYPES = {
    "i1": ("signed char", "int8", "int8_t"),
    "u1": ("uchar", "unsigned char", "uint8", "uint8_t"),
    "i2": ("short", "short int", "signed short", "signed short int", "int16", "int16_t"),
    "u2": ("ushort", "unsigned short", "unsigned short int", "uint16", "uint16_t"),
    "i4": ("int", "signed int", "int32", "int32_t"),
    "u4": ("uint", "unsigned int", "uint32", "uint32_t"),
    "i8": (
        *("longlong", "long long", "long long int", "signed long long", "signed long long int"),
        *("int64", "int64_t"),
    ),
    "u8": ("ulonglong", "unsigned long long", "unsigned long long int", "uint64", "uint64_t"),
    "f4": ("float",),
    "f8": ("double",),
}
_NRRD_SPACES = {  # by the signs that convert to LPS
    (1, 1, 1): "lpst?|leftposteriorsuperior(time)?",
    (-1, -1, 1): "rast?|rightanteriorsuperior(time)?",
    (1, -1, 1): "last?|leftanteriorsuperior(time)?",
}


def get_mm_per_unit(units: Sequence[str], steps: NDArray[np.float64]) -> NDArray[np.float64]:
    """The factor for each of `units`, or 1 if they would make the shortest of `steps` implausible for CT."""
    names = [unit.casefold().replace("metre", "meter").removesuffix("s") for unit in units]
    if not _MM_PER_UNIT.keys() >= set(names):
        raise RefusalError(Reason.NO_GEOMETRY, "The unit of the voxel spacing is not mm, cm, m, um or inch")
    factors = np.array([_MM_PER_UNIT[name] for name in names])
    spacings_mm = np.linalg.norm(steps * factors, axis=1)
    is_plausible = 0.01 < spacings_mm.min(where=spacings_mm > 0, initial=np.inf) < 100
    return factors if is_plausible else np.ones(len(factors))


def get_nifti_mm_per_unit(header: Any, affine: NDArray[np.float64]) -> float:
    unit = {1: "m", 3: "um"}.get(int(header["xyzt_units"]) % 8, "mm")
    return float(get_mm_per_unit([unit], affine[:3, :1].T)[0])


@dataclass(frozen=True)
class NrrdHeader:
    """Field names and enumerated values are case-insensitive, which pynrrd's reader does not allow for."""

    fields: dict[str, str]  # by name in lower case, without spaces
    key_values: dict[str, str]

    @classmethod
    def read(cls, stream: IO[bytes]) -> NrrdHeader:
        """Leaves `stream` at the first byte after the header."""
        fields, key_values = {}, {}
        stream.readline()  # the magic number
        while line := stream.readline().decode(errors="replace").strip():
            if not line.startswith("#"):
                name, separator, value = map(str.strip, re.split("(:=?)", line, maxsplit=1))
                if separator == ":=":
                    key_values[name] = value
                else:
                    fields[name.lower().replace(" ", "")] = value
        return cls(fields, key_values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.fields["sizes"].split()))

    @property
    def dtype(self) -> np.dtype:
        """A void type if the values are not numbers."""
        name = self.fields["type"].lower()
        code = next((code for code, names in _NRRD_TYPES.items() if name in names), "V1")
        return np.dtype((">" if self.fields.get("endian", "").lower() == "big" else "<") + code)

    @property
    def is_compressed(self) -> bool:
        if (encoding := self.fields["encoding"].lower()) not in ("raw", "gzip", "gz"):
            raise RefusalError(Reason.NO_DECODER, "Only raw and gzip NRRD files are read")
        return encoding != "raw"

    @property
    def is_oriented(self) -> bool:
        return self._get_signs() is not None and "spacedirections" in self.fields

    def get_geometry(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each axis's step and the origin, in patient (LPS) mm. A non-spatial axis has a step of zero."""
        origin = _parse_vector(self.fields.get("spaceorigin", "none"))
        if "spacedirections" in self.fields:
            vectors = re.findall(r"\(.*?\)|none", self.fields["spacedirections"].lower())
            steps = np.array([_parse_vector(vector) for vector in vectors])
            units = shlex.split(self.fields.get("spaceunits", ""))
        elif "spacings" in self.fields:
            first_axis = int(self.is_interleaved)
            spacings = np.array(self.fields["spacings"].split(), float)
            steps = np.eye(len(spacings), 3, -first_axis) * np.nan_to_num(spacings)[:, None]
            units = shlex.split(self.fields.get("units", ""))[first_axis:]
        else:
            raise RefusalError(Reason.NO_GEOMETRY, "The file states no voxel spacing")
        factors = get_mm_per_unit([*units, "", "", ""][:3], steps) * (self._get_signs() or 1)
        return steps * factors, origin * factors

    @property
    def first_kind(self) -> str:
        return (self.fields.get("kinds") or "domain").lower().split()[0]

    @property
    def is_interleaved(self) -> bool:
        """Whether the first axis is time or a list, as in 3D Slicer's sequences."""
        return len(self.shape) > 2 and self.first_kind in ("list", "time", "scalar", "stub")

    def _get_signs(self) -> tuple[int, int, int] | None:
        space = re.sub("[- ]", "", self.fields.get("space", "").lower())
        return next(
            (signs for signs, pattern in _NRRD_SPACES.items() if re.fullmatch(pattern, space)),
            None,
        )


def _parse_vector(text: str) -> NDArray[np.float64]:
    """The three spatial components; a fourth is time."""
    components = [] if text.lower() == "none" else text.strip("()").split(",")
    return np.append(np.array(components, float), (0, 0, 0))[:3]
