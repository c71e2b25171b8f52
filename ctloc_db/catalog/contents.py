"""Compares a scan with a stored volume beyond the fingerprint, which covers only the middle slice."""

from collections import deque
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.imaging.contents import Identity
from ctloc_db.imaging.volume import Volume
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.store.contents import StoredContents

ARCHIVE_STEP_MM = 2.5


def select_archive_slices(z_mm: NDArray[np.float64]) -> NDArray[np.intp]:
    """The slices that `index` reads, and whose features and checksums it stores.

    They are the fit's samples, and enough slices between those to be about `ARCHIVE_STEP_MM` apart.
    """
    samples = sample_slices(z_mm)
    step_counts = np.round(np.diff(z_mm[samples]) / ARCHIVE_STEP_MM).clip(1, np.diff(samples))
    sample_steps = np.r_[0, step_counts.cumsum()]
    return np.interp(np.arange(sample_steps[-1] + 1), sample_steps, samples).round().astype(np.intp)


def read_identities(volume: Volume) -> Mapping[int, Identity]:
    """Empty unless the volume is DICOM. A server's listing has none, so its middle slice is loaded."""
    if volume.contents is None:
        return {}
    if not volume.contents.identities:
        volume.fingerprint()
    return volume.contents.identities


def read_checksums(volume: Volume, indices: Iterable[int]) -> Mapping[int, int]:
    """Loads the slices in `indices` that have not been read yet."""
    assert volume.contents and volume.read_full
    volume.contents.records_checksums = True
    deque(volume.read_full(sorted(set(indices) - volume.contents.checksums.keys())), maxlen=0)
    return volume.contents.checksums


def hash_identities(hasher: PatientHasher, volume: Volume) -> dict[int, str]:
    hash_identity = cache(hasher.hash_identity)
    return {index: hash_identity(identity) for index, identity in read_identities(volume).items()}


def has_identities(hasher: PatientHasher, volume: Volume, expected: StoredContents) -> bool:
    return all(starmap(expected.has_identity, hash_identities(hasher, volume).items()))


def has_contents(hasher: PatientHasher, volume: Volume, expected: StoredContents) -> bool:
    """The tags are compared twice, since a server returns them only with the pixels."""
    return (
        has_identities(hasher, volume, expected)
        and expected.checksums.items() <= read_checksums(volume, expected.checksums).items()
        and has_identities(hasher, volume, expected)
    )


def expect_contents(hasher: PatientHasher, volume: Volume, expected: StoredContents) -> None:
    """Makes `volume` refuse to read or deliver a slice that differs from `expected`."""
    assert volume.contents
    volume.contents.set_expected(
        expected.checksums,
        lambda index, identity: expected.has_identity(index, hasher.hash_identity(identity)),
    )
