import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db import Reason
from ctloc_db.prediction.calibration import HeldOutVolume, fit_calibration
from ctloc_db.prediction.neighbours import Neighbours
from ctloc_db.prediction.position_estimate import (
    Calibration,
    estimate_slice_positions,
    estimate_volume_positions,
)
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.prediction.vote import Votes, compute_votes

CALIBRATION = Calibration(base_mm=12, per_spread=1, per_distance_mm=0, furthest=0.2)


def make_neighbours(heights_mm, distances):
    ids = np.arange(len(distances))[None]
    return Neighbours(np.array([distances], float), ids, ids, ids, np.array([heights_mm]) / 1700)


def make_votes(height_mm, distance=0.02, spread_mm=2.0):
    height_mm = np.asarray(height_mm, float)
    return Votes(*np.broadcast_arrays(height_mm, spread_mm, distance, 0.0, 0.0))


def estimate_positions(z_mm, height_mm, distance=0.02):
    z_mm = np.asarray(z_mm, float)
    sampled_indices = sample_slices(z_mm)
    return estimate_volume_positions(
        z_mm, sampled_indices, make_votes(height_mm, distance)[sampled_indices], CALIBRATION
    )


def test_paper_vote_averages_and_robust_vote_ignores_outlier():
    candidates = make_neighbours([1000, 1010, 1600], [0.1, 0.1, 0.1])
    assert compute_votes(candidates, robust=False).height_mm == pytest.approx(1203.33, abs=0.01)
    assert compute_votes(candidates, robust=True).height_mm == pytest.approx(1005)


def test_distant_neighbours_do_not_outvote_single_close_neighbour():
    assert compute_votes(
        make_neighbours([300, 1650, 1655, 1660], [0.02, 0.4, 0.4, 0.4]), robust=True
    ).height_mm == pytest.approx(300)


@pytest.mark.parametrize("robust", [False, True])
def test_missing_neighbours_do_not_vote(robust):
    assert compute_votes(make_neighbours([900, np.nan], [0.1, np.inf]), robust).height_mm == pytest.approx(
        900
    )
    assert np.isnan(compute_votes(make_neighbours([900, 800], [np.inf, np.inf]), robust).height_mm).all()


def test_few_inliers_give_wide_interval():
    def compute_half_interval_mm(heights_mm):
        return CALIBRATION.compute_half_interval_mm(
            compute_votes(make_neighbours(heights_mm, [0.02, 0.5, 0.5, 0.5]), robust=True)
        )[0]

    assert compute_half_interval_mm([700, 780, 800, 810]) == 95
    assert compute_half_interval_mm([700, 710, 720, 810]) == pytest.approx(12, abs=0.1)


def test_few_inliers_require_smaller_distance():
    for heights_mm, reason in (([700, 780, 800], Reason.UNFAMILIAR), ([700, 705, 710], None)):
        votes = compute_votes(make_neighbours(heights_mm, [0.15, 0.5, 0.5]), robust=True)
        assert estimate_slice_positions(votes, CALIBRATION, refuse=True).reasons[0] == reason


def test_refused_slices_have_reasons():
    votes = make_votes([900, 900, 900, np.nan], [0.02, 0.5, 0.02, np.nan], [2, 2, 300, np.nan])
    estimate = estimate_slice_positions(votes, CALIBRATION, refuse=True)
    assert list(estimate.reasons) == [None, Reason.UNFAMILIAR, Reason.AMBIGUOUS, Reason.EMPTY]
    np.testing.assert_array_equal(estimate.low_mm, [886, np.nan, np.nan, np.nan])
    assert list(estimate_slice_positions(votes, CALIBRATION, refuse=False).reasons) == [
        None,
        None,
        None,
        Reason.EMPTY,
    ]


@pytest.mark.parametrize("slope", [0.88, 1, 1.15, 1.7, 2.8])
def test_fit_recovers_slope_despite_noise_and_outliers(slope):
    random = np.random.default_rng(1)
    z_mm = np.arange(0, 450 / slope, 2.0) - 700
    true_mm = 1000 + slope * (z_mm - z_mm[0])
    voted_mm = true_mm + random.normal(0, 7, len(z_mm))
    is_outlier = random.random(len(z_mm)) < 0.15
    voted_mm[is_outlier] = random.uniform(0, 1700, is_outlier.sum())
    estimate = estimate_positions(z_mm, voted_mm)
    assert np.abs(estimate.height_mm - true_mm).mean() < 3
    assert not estimate.is_upside_down


def test_fit_follows_patient_proportions():
    z_mm = np.arange(0, 800, 5.0)
    true_mm = 850 + np.interp(z_mm, [0, 400, 800], [0, 370, 800])
    linear_fit_mm = np.polyval(np.polyfit(z_mm, true_mm, 1), z_mm)
    assert (
        np.abs(estimate_positions(z_mm, true_mm).height_mm - true_mm).mean()
        < np.abs(linear_fit_mm - true_mm).mean() / 2
    )


def test_fit_detects_upside_down_scan():
    z_mm = np.arange(0, 200, 5.0)
    estimate = estimate_positions(z_mm, 1400 - z_mm)
    assert estimate.is_upside_down
    np.testing.assert_allclose(estimate.height_mm, 1400 - z_mm, atol=1)


def test_noise_does_not_reverse_short_stack():
    assert not estimate_positions([0, 5, 10], [1210, 1203, 1198]).is_upside_down


def test_two_slices_keep_their_distance_unless_inconsistent():
    estimate = estimate_positions([0, 20], [1200, 1210])
    assert estimate.height_mm == pytest.approx([1195, 1215], abs=1)
    assert (estimate.half_interval_mm > 8).all() and (estimate.half_interval_mm < 15).all()
    assert estimate_positions([0, 20], [1200, 900]).refusal == Reason.INCONSISTENT


def test_unfamiliar_slices_are_extrapolated_with_wider_intervals():
    z_mm = np.arange(0, 900, 5.0)
    estimate = estimate_positions(
        z_mm, np.where(z_mm < 600, 1650, 200 + z_mm), np.where(z_mm < 600, 0.6, 0.02)
    )
    np.testing.assert_allclose(estimate.height_mm, 200 + z_mm, atol=2)
    assert estimate.half_interval_mm[0] > 3 * estimate.half_interval_mm[-20]


def test_fit_refuses_second_stack_but_ignores_constant_outliers():
    z_mm = np.r_[0:100:5.0, 200:400:5.0]
    assert estimate_positions(z_mm, np.where(z_mm < 200, 1050, 1280) + z_mm).refusal == Reason.INCONSISTENT
    assert estimate_positions(z_mm, np.where(z_mm < 200, 1690, 280 + z_mm)).height_mm[0] == pytest.approx(
        280, abs=3
    )


def test_few_familiar_slices_do_not_prevent_refusal():
    z_mm = np.arange(0, 300, 5.0)
    assert estimate_positions(z_mm, 1400 + z_mm, np.where(z_mm < 20, 0.02, 0.6)).refusal == Reason.UNFAMILIAR


@given(st.integers(0, 10_000), st.integers(1, 60))
def test_random_votes_give_monotonic_bounded_heights_or_refusal(seed, slice_count):
    random = np.random.default_rng(seed)
    z_mm = np.cumsum(random.choice([0.5, 3, 5, 80], slice_count, p=[0.3, 0.3, 0.38, 0.02]))
    estimate = estimate_positions(
        z_mm, (random.uniform(0, 1500) + z_mm + random.standard_cauchy(slice_count) * 10).clip(0, 1700)
    )
    if estimate.refusal:
        assert np.isnan(estimate.height_mm).all() and all(estimate.reasons)
    else:
        assert (np.diff(estimate.height_mm) * (-1 if estimate.is_upside_down else 1) >= 0).all()
        assert (
            np.diff(
                [0 * z_mm, estimate.low_mm, estimate.height_mm, estimate.high_mm, 0 * z_mm + 1700], axis=0
            )
            >= 0
        ).all()


def test_sampling_includes_ends_and_bounds_sample_count():
    assert list(sample_slices(np.arange(10) * 5.0)) == list(range(10))
    for slice_count in (500, 5000, 50_000):
        sampled_indices = sample_slices(np.arange(slice_count) * 0.6)
        assert (sampled_indices[0], sampled_indices[-1]) == (0, slice_count - 1) and 60 <= len(
            sampled_indices
        ) <= 162


def test_calibrated_intervals_cover_90_percent_of_test_labels():
    random = np.random.default_rng(0)

    def make_volume():
        z_mm, spread_mm = np.arange(60) * 5.0, random.uniform(1, 10, 60)
        error = random.normal(0, 3) + random.normal(0, 1 + spread_mm)
        return HeldOutVolume(
            z_mm,
            1100 + z_mm,
            Votes(1100 + z_mm + error, spread_mm, random.uniform(0, 0.1, 60), 0 * z_mm, 0 * z_mm),
        )

    calibration = fit_calibration([make_volume() for _ in range(100)], robust=True)
    test_volumes = [make_volume() for _ in range(100)]
    for estimate_volume in (
        lambda volume: estimate_slice_positions(volume.votes, calibration, refuse=True),
        lambda volume: estimate_volume_positions(volume.z_mm, np.arange(60), volume.votes, calibration),
    ):
        is_covered = [
            np.abs((estimate := estimate_volume(volume)).height_mm - volume.true_mm)
            <= estimate.half_interval_mm
            for volume in test_volumes
        ]
        assert 0.84 < np.mean(is_covered) < 0.95


def test_region_with_larger_errors_gets_wider_intervals():
    random, z_mm = np.random.default_rng(0), np.arange(20) * 5.0

    def make_volume(start_mm, sd_mm):
        return HeldOutVolume(z_mm, start_mm + z_mm, make_votes(start_mm + z_mm + random.normal(0, sd_mm, 20)))

    calibration = fit_calibration([make_volume(*kind) for kind in [(1080, 12), (1280, 6)] * 100], robust=True)
    abdomen, chest = calibration.compute_half_interval_mm(make_votes([1130, 1330]))
    assert abdomen == pytest.approx(1.645 * 12, rel=0.1) and chest < 0.8 * abdomen
