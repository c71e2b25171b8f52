import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db import CtlocError
from ctloc_db.features.projection import Projection
from ctloc_db.features.weighting import WEIGHTINGS, add_neighbour_features

PUBLISHED_WEIGHTINGS = {
    "inverse": lambda x, m: 1 / (x + 1),
    "sigmoid": lambda x, m: 2 / (1 + math.exp(0.3 * x)),
    "polynome": lambda x, m: 1 - x**3 / (m + 0.1) ** 3,
    "linear": lambda x, m: 1 - x / (m + 0.5),
    "inverse-squared": lambda x, m: 1 / (x + 1) ** 2,
    "gaussian": lambda x, m: math.exp(-(x**2) / (2 * (m / 2) ** 2)) if x else 1,
}


@given(st.sampled_from(list(WEIGHTINGS)), st.integers(0, 15), st.integers(1, 12))
def test_neighbour_features_equal_weighted_sum(weighting, m, slice_count):
    vectors = np.random.default_rng(slice_count).normal(size=(slice_count, 3)).astype(np.float32)
    expected = [
        sum(
            PUBLISHED_WEIGHTINGS[weighting](abs(i - j), m) * vectors[j]
            for j in range(slice_count)
            if abs(i - j) <= m
        )
        for i in range(slice_count)
    ]
    np.testing.assert_allclose(add_neighbour_features(vectors, m, weighting), expected, atol=1e-5)


def test_empty_slice_does_not_propagate_nan():
    actual = add_neighbour_features(np.array([[1], [np.nan], [3]], np.float32), 2, "inverse")
    np.testing.assert_allclose(actual[:, 0], [2, np.nan, 3 + 1 / 3], rtol=1e-6)


def test_projection_finds_principal_component_and_ignores_empty_slices():
    random = np.random.default_rng(0)
    features = (random.normal(size=(200, 1)) * [3, 4, 0] + random.normal(5, 0.01, (200, 3))).astype(
        np.float32
    )
    features[0] = np.nan
    projection = Projection.fit(features, 50)
    assert projection.components.shape == (3, 3)
    np.testing.assert_allclose(np.abs(projection.components[0]), [0.6, 0.8, 0], atol=0.01)
    np.testing.assert_allclose(projection.project(features[1:]).mean(0), 0, atol=1e-4)


def test_projection_rejects_identical_slices():
    with pytest.raises(CtlocError, match="different"):
        Projection.fit(np.ones((9, 4), np.float32), 2)
