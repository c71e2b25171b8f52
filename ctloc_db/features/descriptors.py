"""The `Descriptor` protocol and the registry of its implementations."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import UsageError
from ctloc_db.features.learned import FEATURES, LearnedDescriptor
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.features.pyramid import PyramidDescriptor


class Descriptor(Protocol):
    """Slice -> raw features. A frozen dataclass whose fields are its settings and, if any, `weights`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]

    @property
    def size(self) -> int: ...

    def extract_features(self, grid: NDArray[np.int16]) -> NDArray[np.float32]:
        """(slice, row, column) on the working grid -> (slice, size); a row of NaN for an empty slice."""


DESCRIPTOR_TYPES: dict[str, type[Descriptor]] = {
    descriptor_type.kind: descriptor_type
    for descriptor_type in (PolarDescriptor, LearnedDescriptor, PyramidDescriptor)
}


def make_descriptor(kind: str, settings: Mapping[str, Any], weights: bytes | None = None) -> Descriptor:
    if kind not in DESCRIPTOR_TYPES:
        raise UsageError(f"There is no descriptor {kind!r}; choose from {', '.join(DESCRIPTOR_TYPES)}.")
    return DESCRIPTOR_TYPES[kind](**settings, **({"weights": weights} if weights else {}))


def get_descriptor_settings(descriptor: Descriptor) -> dict[str, Any]:
    return {
        field.name: getattr(descriptor, field.name) for field in fields(descriptor) if field.name != "weights"
    }


def get_searched_feature_count(descriptor: Descriptor) -> int:
    """The number of leading raw features that are projected and searched."""
    return descriptor.columns[FEATURES].stop if isinstance(descriptor, LearnedDescriptor) else descriptor.size


def get_descriptor_weights(descriptor: Descriptor) -> bytes | None:
    return getattr(descriptor, "weights", None)
