import math

import numpy as np
import pytest

from ctloc_db import UsageError
from ctloc_db.features.body import compute_body_mask, crop_square, find_body_centre
from ctloc_db.features.polar import PolarDescriptor
from tests.support.phantom import make_phantom


def compute_reference_histogram(pixels, sector_count, shell_count, is_relevant, get_weight, printed_form):
    """A per-pixel implementation of the paper's definition."""
    mask = compute_body_mask(pixels)
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    height, width = rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1
    hits, misses = np.zeros((2, shell_count, sector_count))
    for row in range(rows[0], rows[-1] + 1):
        for column in range(columns[0], columns[-1] + 1):
            y, x = row - (rows[0] + rows[-1]) / 2, column - (columns[0] + columns[-1]) / 2
            shell = int(math.hypot(x, y) / (math.hypot(height, width) / 2) * shell_count)
            sector = min(int((math.atan2(y, x) + math.pi) / (2 * math.pi) * sector_count), sector_count - 1)
            (hits if is_relevant(pixels[row, column], mask[row, column]) else misses)[shell, sector] += 1
    weights = np.array([[get_weight(shell + 1)] for shell in range(shell_count)])
    with np.errstate(invalid="ignore"):
        fractions = (
            weights * hits / (hits + misses) if printed_form else weights * hits / (weights * hits + misses)
        )
    return np.where(hits + misses == 0, -0.25, fractions).ravel()


@pytest.mark.parametrize("printed_form", [False, True])
def test_histograms_match_reference_implementation(printed_form):
    pixels = make_phantom(size=90)[7]
    # Odd counts keep pixels off the sectors' borders, where rounding could go either way.
    descriptor = PolarDescriptor(
        bone_sectors=7, bone_shells=10, air_sectors=5, air_shells=3, printed_form=printed_form
    )
    bone = compute_reference_histogram(
        pixels, 7, 10, lambda hu, is_inside: hu >= 300 and is_inside, lambda shell: shell**2, printed_form
    )
    air = compute_reference_histogram(
        pixels,
        5,
        3,
        lambda hu, is_inside: hu <= -500 and (is_inside or printed_form),
        lambda shell: 1,
        printed_form,
    )
    np.testing.assert_allclose(
        descriptor.extract_features(pixels[None])[0], np.concatenate([bone, air]), atol=1e-5
    )


def test_default_descriptor_has_384_bins_with_some_outside_crop():
    features = PolarDescriptor().extract_features(make_phantom(size=90))
    assert features.shape == (12, 384)
    assert (features == -0.25).any(axis=1).all()


def test_features_ignore_table_and_translation():
    pixels = make_phantom(size=90)[3]
    translated = np.pad(pixels, ((5, 40), (30, 0)), constant_values=-1000)
    translated[79:81, 10:115] = 400
    translated[100:102] = 200
    expected, actual = (PolarDescriptor().extract_features(image[None]) for image in (pixels, translated))
    np.testing.assert_array_equal(expected, actual)


def test_body_mask_includes_both_legs_and_lungs():
    pixels = np.full((60, 120), -1000, np.int16)
    pixels[10:50, 10:50] = pixels[15:45, 70:100] = 40
    pixels[20:40, 20:40] = -900
    mask = compute_body_mask(pixels)
    assert mask[30, 30] == mask[30, 85] == 1
    assert mask[30, 60] == 0


def test_empty_slice_has_no_features_or_centre():
    air = np.full((1, 50, 50), -1000, np.int16)
    assert np.isnan(PolarDescriptor().extract_features(air)).all()
    assert find_body_centre(air[0]) is None


@pytest.mark.parametrize("centre", [(2, 3), (-40, 2), (4, 90)])
def test_crop_square_pads_with_air(centre):
    pixels = np.arange(48, dtype=np.int16).reshape(6, 8)
    top, left = centre[0] + 98, centre[1] + 98
    expected = np.pad(pixels, 100, constant_values=-1000)[top : top + 5, left : left + 5]
    np.testing.assert_array_equal(crop_square(pixels, centre, 5), expected)


def test_descriptor_rejects_zero_shells():
    with pytest.raises(UsageError):
        PolarDescriptor(bone_shells=0)
