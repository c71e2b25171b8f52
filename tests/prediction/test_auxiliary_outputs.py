"""The use of the spine, organ and size outputs in a volume's position estimate."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db.anatomy.organs import ORGAN_EDGE_MM, OrganLabel
from ctloc_db.prediction.calibration import HeldOutVolume, fit_calibration
from ctloc_db.prediction.position_estimate import (
    AuxiliaryOutputs,
    Calibration,
    estimate_slice_positions,
    estimate_volume_positions,
)
from ctloc_db.prediction.spacing import Spacing
from ctloc_db.prediction.spine_fit import SpineReader
from ctloc_db.prediction.vote import Votes

CALIBRATION = Calibration(20, 1, 0, 0.2, organs_mm={"liver": (16.0, 8.0)})
BINS_MM = np.arange(900.0, 1561, 6)
Z_MM = np.arange(0, 301, 5.0)
TRUE_MM = 1050 + Z_MM


def make_votes(height_mm, distance=0.02, small_view=-5.0):
    return Votes(*np.broadcast_arrays(height_mm, 2.0, distance, 0.0, small_view))


def estimate_positions(z_mm, votes, **outputs):
    return estimate_volume_positions(
        z_mm, np.arange(len(z_mm)), votes, CALIBRATION, AuxiliaryOutputs(**outputs)
    )


def make_spine_reader(*readings_mm):
    def read_rows(rows):
        densities = sum(
            np.exp(-0.5 * ((BINS_MM - reading_mm[rows, None]) / 5) ** 2) for reading_mm in readings_mm
        )
        return densities / densities.sum(1, keepdims=True)

    return SpineReader(read_rows, BINS_MM, 5.0)


def make_liver_log_odds(low_mm, high_mm, z_mm=Z_MM):
    return {"liver": np.column_stack([z_mm - low_mm, high_mm - z_mm]) / ORGAN_EDGE_MM}


@pytest.mark.parametrize("direction", [1, -1])
def test_spine_overrides_votes_shifted_by_one_vertebra(direction):
    true_mm = TRUE_MM[::direction]
    estimate = estimate_positions(Z_MM, make_votes(true_mm + 24), spine=make_spine_reader(true_mm))
    assert np.abs(estimate.height_mm - true_mm).max() < 3 and not estimate.is_count_ambiguous
    np.testing.assert_allclose(estimate.organ_based_estimate.height_mm, true_mm + 24, atol=1)
    consistent_estimate = estimate_positions(Z_MM, make_votes(true_mm), spine=make_spine_reader(true_mm))
    assert (
        consistent_estimate.half_interval_mm
        < np.minimum(consistent_estimate.organ_based_estimate.half_interval_mm, estimate.half_interval_mm)
    ).all()


def test_uniform_spine_output_preserves_estimate():
    uniform_reader = SpineReader(
        lambda rows: np.full((len(rows), len(BINS_MM)), 1 / len(BINS_MM)), BINS_MM, 5.0
    )
    estimate = estimate_positions(Z_MM, make_votes(TRUE_MM), spine=uniform_reader)
    np.testing.assert_allclose(estimate.height_mm, TRUE_MM, atol=0.5)
    np.testing.assert_allclose(
        estimate.half_interval_mm, estimate.organ_based_estimate.half_interval_mm, rtol=0.12
    )
    assert not estimate.is_count_ambiguous


def test_short_or_sparse_spine_is_not_fitted():
    for z_mm, start_mm in ((Z_MM[:5], 1100), (Z_MM, 400), (Z_MM[::6], 1050)):
        assert (
            estimate_positions(
                z_mm, make_votes(start_mm + z_mm), spine=make_spine_reader(1100 + z_mm)
            ).organ_based_estimate
            is None
        )


def test_ambiguous_count_selects_one_and_interval_covers_both():
    estimate = estimate_positions(
        Z_MM, make_votes(TRUE_MM + 14), spine=make_spine_reader(TRUE_MM, TRUE_MM + 30)
    )
    assert estimate.is_count_ambiguous and np.abs(estimate.height_mm - TRUE_MM).max() < 4
    assert np.median(estimate.high_mm - TRUE_MM) > 28


@given(st.floats(-3, 3))
def test_wrong_z_spacing_is_corrected(log_factor):
    factor, noisy_mm = np.exp(log_factor), TRUE_MM + np.random.default_rng(0).normal(0, 6, len(Z_MM))
    estimate = estimate_positions(
        Z_MM * factor, make_votes(noisy_mm), log_size=0 * Z_MM, organs=make_liver_log_odds(60, 220)
    )
    assert np.abs(estimate.height_mm - TRUE_MM).mean() < 6
    assert estimate.organs["liver"].high.z_mm == pytest.approx(220 * factor, rel=0.02)
    if abs(log_factor) > 0.4:
        assert estimate.spacing.z == pytest.approx(1 / factor, rel=0.05)
    if abs(log_factor) < 0.15:
        assert estimate.spacing == Spacing()


def test_spacing_check_distinguishes_child_from_wrong_pixel_spacing():
    log_half_size = np.full(len(Z_MM), np.log(0.5))
    assert estimate_positions(Z_MM / 2, make_votes(TRUE_MM), log_size=log_half_size).spacing == Spacing()
    assert estimate_positions(
        Z_MM, make_votes(TRUE_MM), log_size=log_half_size
    ).spacing.in_plane == pytest.approx(2)
    assert estimate_positions(Z_MM / 2, make_votes(TRUE_MM)).spacing == Spacing()  # without `log_size`


def test_constant_votes_preserve_spacing():
    assert estimate_positions(Z_MM, make_votes(1200 + Z_MM / 50), log_size=0 * Z_MM).spacing == Spacing()


@pytest.mark.parametrize(
    ("low_mm", "high_mm", "coverage"),
    [
        (60, 220, "whole"),
        (3, 220, "unsure"),
        (60, 296, "unsure"),
        (-2, 220, "unsure"),
        (-25, 120, "partial"),
        (-90, 390, "partial"),
        (320, 480, None),
    ],
)
def test_estimate_gives_organ_ends_and_coverage(low_mm, high_mm, coverage):
    liver = estimate_positions(
        Z_MM, make_votes(TRUE_MM), organs=make_liver_log_odds(low_mm, high_mm)
    ).organs.get("liver")
    assert (liver and liver.coverage) == coverage
    if liver:
        assert [liver.low.z_mm, liver.high.z_mm] == pytest.approx(np.clip([low_mm, high_mm], 0, 300), abs=1)
        assert (liver.low.cut, liver.high.cut) == (low_mm < 0, high_mm > 300)


def test_upside_down_scan_swaps_organ_ends():
    log_odds = {"liver": make_liver_log_odds(60, 220)["liver"][::-1]}
    liver = estimate_positions(Z_MM, make_votes(TRUE_MM[::-1]), organs=log_odds).organs["liver"]
    assert [liver.low.z_mm, liver.high.z_mm] == pytest.approx([80, 240], abs=1)
    assert (liver.low.half_interval_mm, liver.coverage) == (8, "whole")


def test_gap_unrecognised_span_or_small_view_prevents_whole_coverage():
    is_gap, organs = (Z_MM > 110) & (Z_MM < 160), make_liver_log_odds(60, 220)
    gap_estimate = estimate_positions(
        Z_MM[~is_gap], make_votes(TRUE_MM[~is_gap]), organs=make_liver_log_odds(60, 220, Z_MM[~is_gap])
    )
    assert gap_estimate.organs["liver"].coverage == "partial"
    for estimate in (
        estimate_positions(Z_MM, make_votes(TRUE_MM, np.where(Z_MM > 190, 0.9, 0.02)), organs=organs),
        estimate_positions(Z_MM, make_votes(TRUE_MM, np.where(is_gap, 0.9, 0.02)), organs=organs),
        estimate_positions(Z_MM, make_votes(TRUE_MM, small_view=5.0), organs=organs),
    ):
        assert estimate.organs["liver"].coverage == "unsure"
    near_votes = make_votes(TRUE_MM, np.where(Z_MM > 205, 0.9, 0.02))
    near_end = estimate_positions(Z_MM, near_votes, organs=organs).organs["liver"].high
    assert (near_end.z_mm, near_end.half_interval_mm) == pytest.approx((220, 15), abs=2) and not near_end.cut
    assert estimate_positions(Z_MM, make_votes(TRUE_MM)).organs is None


def test_lone_small_view_that_could_be_an_arm_needs_a_near_neighbour():
    calibration = replace(CALIBRATION, others={"small": CALIBRATION, "legs": CALIBRATION})
    height_mm = np.array([500.0, 880, 1300, 1680])
    for distance, small_view, expected in [
        (0.05, 5.0, [True, True, True, True]),
        (0.15, 5.0, [False, False, True, False]),
        (0.15, -5.0, [False, True, True, True]),
    ]:
        estimate = estimate_slice_positions(make_votes(height_mm, distance, small_view), calibration, True)
        assert np.isfinite(estimate.height_mm).tolist() == expected


def test_small_views_legs_and_organs_are_calibrated_separately():
    random = np.random.default_rng(0)

    def make_volume(start_mm, sd_mm, distance, small_view):
        true_mm, distances = start_mm + Z_MM, random.uniform(0, distance, len(Z_MM))
        votes = make_votes(true_mm + random.normal(0, sd_mm, len(Z_MM)), distances, small_view)
        organs = make_liver_log_odds(60 + random.normal(0, 10), 220 + random.normal(0, 3))
        return HeldOutVolume(
            Z_MM, true_mm, votes, AuxiliaryOutputs(organs=organs), {"liver": OrganLabel(60, 220)}
        )

    kinds = [(1050, 5, 0.1, -5.0), (1050, 12, 0.3, 5.0), (450, 25, 0.3, 5.0)]
    calibration = fit_calibration([make_volume(*kind) for kind in kinds * 40], robust=True)
    for kind in kinds:
        test_volume = make_volume(*kind)
        slice_estimate = estimate_slice_positions(test_volume.votes, calibration, refuse=True)
        assert np.nanmean(slice_estimate.half_interval_mm) == pytest.approx(1.645 * kind[1], rel=0.15)
        assert np.isfinite(slice_estimate.height_mm).mean() > (
            0.85 if kind[0] > 800 else 0.4
        ) and slice_estimate.attributes.small_view == (kind[3] > 0)
    assert calibration.organs_mm["liver"] == pytest.approx((16.5, 5), rel=0.4)
    stored = json.dumps(calibration.to_stored())
    assert json.dumps(Calibration.from_stored(json.loads(stored)).to_stored()) == stored
    unlabelled = [replace(make_volume(*kinds[0]), organs={}) for _ in range(3)]
    refitted = fit_calibration(unlabelled, True, previous=calibration)
    assert (refitted.others, refitted.organs_mm) == (calibration.others, calibration.organs_mm)


def test_small_views_with_and_without_spine_are_calibrated_separately():
    random, z_mm = np.random.default_rng(0), Z_MM[:21]

    def make_view(has_spine):
        true_mm = 1280 + z_mm
        votes = make_votes(true_mm + random.normal(0, 8) + random.normal(0, 3, len(z_mm)), small_view=5.0)
        spine = make_spine_reader(true_mm + random.normal(0, 1)) if has_spine else None
        return HeldOutVolume(z_mm, true_mm, votes, AuxiliaryOutputs(spine=spine))

    views = [make_view(index % 4 > 0) for index in range(160)]
    calibration = fit_calibration(views, True, previous=CALIBRATION)

    def compute_coverage(view):
        estimate = estimate_volume_positions(
            z_mm, np.arange(len(z_mm)), view.votes, calibration, view.auxiliary_outputs
        )
        return np.mean(np.abs(estimate.height_mm - view.true_mm) <= estimate.half_interval_mm)

    assert np.mean(list(map(compute_coverage, views[::4]))) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(("starts_mm", "expected_limit"), [((850, 1100, 1390), 0.2), ((1100,) * 3, 0.1)])
def test_distance_limit_is_raised_only_if_atlas_has_every_region(starts_mm, expected_limit):
    distances = np.linspace(0, 0.1, len(Z_MM))
    volumes = [HeldOutVolume(Z_MM, mm + Z_MM, make_votes(mm + Z_MM + 3, distances)) for mm in starts_mm]
    assert fit_calibration(volumes, True, each_slice=True).furthest == pytest.approx(expected_limit, rel=0.02)
