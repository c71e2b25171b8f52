"""The paper's neighbour features: each slice's vector plus those of the `m` slices on either side."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import UsageError

WEIGHTINGS: dict[str, Callable[[NDArray[np.float64], int], NDArray[np.float64]]] = {
    "inverse": lambda x, m: 1 / (x + 1),
    "sigmoid": lambda x, m: 2 / (1 + np.exp(0.3 * x)),
    "polynome": lambda x, m: 1 - x**3 / (m + 0.1) ** 3,
    "linear": lambda x, m: 1 - x / (m + 0.5),
    "inverse-squared": lambda x, m: 1 / (x + 1) ** 2,  # printed as 1 / x^2, which is undefined at 0
    "gaussian": lambda x, m: np.exp(-(x**2) / (2 * (m / 2) ** 2)),
}


def check_weighting(weighting: str) -> None:
    if weighting not in WEIGHTINGS:
        raise UsageError(f"There is no weighting {weighting!r}; choose from {', '.join(WEIGHTINGS)}.")


def add_neighbour_features(vectors: NDArray[np.float32], m: int, weighting: str) -> NDArray[np.float32]:
    """The sum is truncated at the volume's ends. An empty slice (a row of NaN) adds nothing and stays NaN."""
    check_weighting(weighting)
    radius = min(m, len(vectors) - 1)
    if radius <= 0:
        return vectors
    finite_vectors, summed = np.nan_to_num(vectors), vectors.copy()
    weights = WEIGHTINGS[weighting](np.arange(1.0, radius + 1), m).astype(np.float32)
    for distance, weight in enumerate(weights, 1):
        summed[distance:] += weight * finite_vectors[:-distance]
        summed[:-distance] += weight * finite_vectors[distance:]
    return summed
