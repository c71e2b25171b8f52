"""Models and features as they are stored: plain arrays, bytes and JSON. Importing this loads no driver."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_DIMENSIONS = 2000  # the limit of pgvector's HNSW index


@dataclass(frozen=True)
class DescriptorRow:
    kind: str
    settings: Mapping[str, Any]
    weights: bytes | None = field(repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(
            json.dumps([self.kind, self.settings], sort_keys=True).encode() + (self.weights or b"")
        ).hexdigest()


@dataclass(frozen=True)
class ModelRow:
    name: str
    descriptor: DescriptorRow
    settings: Mapping[str, Any]
    calibration: Mapping[str, Any]
    mean: NDArray[np.float32]
    components: NDArray[np.float32]

    @property
    def digest(self) -> str:
        text = json.dumps(
            [self.name, self.descriptor.digest, self.settings, self.calibration], sort_keys=True
        )
        return hashlib.sha256(text.encode() + self.mean.tobytes() + self.components.tobytes()).hexdigest()


@dataclass(frozen=True)
class Features:
    slice_indices: NDArray[np.intp]
    values: NDArray[np.float32]  # one row per slice index; NaN for an empty slice


def round_to_stored_precision(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounds to float16, so that computed and stored features give identical results."""
    return values.astype(np.float16).astype(np.float32)
