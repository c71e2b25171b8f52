"""The identifying tags and pixel checksums of a DICOM volume, used to detect a modified copy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from ctloc_db.errors import Reason, RefusalError

CHANGED_MESSAGE = (
    "The images at the source have changed since they were indexed; "
    "index them again (for a server, by the series URL)"
)
IDENTIFYING_KEYWORDS = (
    *("PatientName", "PatientBirthDate", "PatientSex", "OtherPatientIDs", "OtherPatientNames"),
    *("PatientAddress", "PatientTelephoneNumbers", "PatientIdentityRemoved", "AccessionNumber", "StudyDate"),
    *("StudyID", "InstitutionName", "ReferringPhysicianName"),
)


@dataclass(frozen=True, slots=True)
class Identity:
    """One file's values of `IDENTIFYING_KEYWORDS`. The values are stored only as keyed hashes."""

    values: tuple[str, ...] = field(repr=False)

    def __getitem__(self, keyword: str) -> str:
        return self.values[IDENTIFYING_KEYWORDS.index(keyword)]


@dataclass
class Contents:
    """Filled as slices are read. A slice that differs from its recorded or expected values is refused."""

    identities: dict[int, Identity] = field(default_factory=dict)  # by slice index
    checksums: dict[int, int] = field(default_factory=dict)  # CRC-32 of the HU
    records_checksums: bool = False  # locating needs none, so it computes only those that it must verify
    _is_expected: Callable[[int, Identity], bool] | None = None

    def set_expected(
        self, checksums: Mapping[int, int], is_expected: Callable[[int, Identity], bool]
    ) -> None:
        self.checksums |= checksums
        self._is_expected = is_expected

    def has_expectation(self, index: int) -> bool:
        return self._is_expected is not None and index in self.checksums

    def record_slice(self, index: int, identity: Identity | None, hu: NDArray[np.float32] | None) -> None:
        if identity:
            if self._is_expected and not self._is_expected(index, identity):
                raise RefusalError(Reason.CHANGED, CHANGED_MESSAGE)
            self.identities[index] = identity
        if hu is not None and (self.records_checksums or index in self.checksums):
            checksum = isal_zlib.crc32(np.ascontiguousarray(hu, "<f4").data)
            if self.checksums.setdefault(index, checksum) != checksum:
                raise RefusalError(Reason.CHANGED, CHANGED_MESSAGE)
