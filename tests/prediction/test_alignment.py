"""Alignment of synthetic features."""

from dataclasses import replace

import numpy as np
import pytest

from ctloc_db.errors import Reason
from ctloc_db.prediction.alignment import Stack, find_correspondence
from ctloc_db.prediction.content_match import StackFeatures
from ctloc_db.prediction.gaps import is_covered
from ctloc_db.prediction.organ_ends import DetectedOrgan, OrganEnd
from ctloc_db.prediction.position_estimate import PositionEstimate


def make_sinusoids(seed, height_mm, length_mm):
    random = np.random.default_rng(seed)
    return np.sin(height_mm[:, None] * random.normal(0, 1 / length_mm, 48) + random.uniform(0, 7, 48))


def make_stack(z_mm, height_mm, patient_seed=1, error_mm=0.0, has_position=True):
    """A scan whose true heights are `height_mm`, and whose predictions are `error_mm` too high."""
    z_mm, height_mm = np.array(z_mm, float), np.array(height_mm, float)
    noise = np.random.default_rng(len(z_mm)).normal(0, 0.03, (len(z_mm), 48))
    residuals = 0.3 * make_sinusoids(patient_seed, height_mm, 15) + noise
    predicted_mm = height_mm + error_mm if has_position else np.full(len(z_mm), np.nan)
    reasons = np.array([None if has_position else Reason.UNFAMILIAR] * len(z_mm), object)
    features = StackFeatures(z_mm, np.hstack([make_sinusoids(0, height_mm, 40), residuals]), residuals)
    return Stack(z_mm, PositionEstimate(predicted_mm, np.full(len(z_mm), 10.0), reasons), features)


@pytest.mark.parametrize("seed", range(12))
def test_same_patient_aligns_despite_spacing_origin_and_height_errors(seed):
    random = np.random.default_rng(seed)
    a = random.uniform(1000, 1100) + np.arange(0, random.choice([1, 60, 400]), random.uniform(1, 7))
    b = np.arange(random.uniform(900, 1000), 1200, random.uniform(1, 7))
    origin, direction = random.uniform(-2000, 2000), random.choice([1, -1])
    first = make_stack(a, a, error_mm=random.normal(0, 12))
    second = make_stack((origin + direction * b)[::direction], b[::direction])
    forward, backward = find_correspondence(first, second), find_correspondence(second, first)
    assert (forward.method, backward.method) == ("content", "content")
    assert np.abs(forward.z_mm - (origin + direction * a)).max() < 1.5
    assert np.abs(backward.z_mm - b[::direction]).max() < 1.5
    assert (direction * np.diff(forward.z_mm) > 0).all()


def test_long_scan_alignment_follows_deformation():
    height = np.arange(800, 1700, 2.5)
    z_b = height + 8 * np.tanh((height - 1300) / 150)
    actual = find_correspondence(make_stack(height, height), make_stack(z_b, height))
    assert np.abs(actual.z_mm - z_b).mean() < 1.5


def test_different_patients_align_by_height_with_lower_confidence():
    height = np.arange(1000, 1300, 3.0)
    first = make_stack(height, height)
    actual = find_correspondence(first, make_stack(0.9 * height, height, patient_seed=2))
    assert actual.method == "standard-body" and actual.z_mm == pytest.approx(0.9 * height)
    assert actual.confidence < 0.6 < 0.9 < find_correspondence(first, first).confidence


def test_noisy_heights_give_monotonic_map():
    height = np.arange(1000, 1300, 3.0)
    errors = np.random.default_rng(0).normal(0, 6, len(height)) + 300 * (np.arange(len(height)) % 30 == 0)
    actual = find_correspondence(
        make_stack(height, height, error_mm=errors), make_stack(height, height, 2, errors[::-1])
    )
    assert (np.diff(actual.z_mm) >= 0).all() and np.abs(actual.z_mm - height).mean() < 5


def test_refused_stack_matches_only_same_patient():
    height = np.arange(500, 700, 3.0)
    refused = make_stack(height, height, has_position=False)
    assert find_correspondence(refused, make_stack(height + 50, height)).z_mm == pytest.approx(
        height + 50, abs=0.5
    )
    assert find_correspondence(refused, make_stack(height, height, patient_seed=2)) is None


@pytest.mark.parametrize("noise", [0, 0.03])
def test_uniform_stacks_give_no_match(noise):
    def make_cylinder(slice_count):
        z_mm = np.arange(slice_count) * 2.5
        features = 1 + np.random.default_rng(slice_count).normal(0, noise, (slice_count, 128))
        return replace(
            make_stack(z_mm, z_mm, has_position=False), slice_features=StackFeatures(z_mm, features, features)
        )

    assert find_correspondence(make_cylinder(60), make_cylinder(90)) is None


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2), (2, 1), (3, 3), (2, 5), (5, 1)])
def test_very_short_stacks_align(sizes):
    a, b = (1200 + 2.5 * np.arange(size) for size in sizes)
    assert find_correspondence(make_stack(a, a), make_stack(b - 70, b)).z_mm == pytest.approx(a - 70, abs=1.5)


@pytest.mark.parametrize("gap_mm", [4, 10, 200])
def test_adjacent_scans_do_not_overlap(gap_mm):
    a, b = np.arange(1000, 1101, 2.5), 1100 + gap_mm + np.arange(0, 100, 2.5)
    actual = find_correspondence(make_stack(a, a, error_mm=8), make_stack(b, b))
    assert not is_covered(b, actual.z_mm).any()


def test_coverage_extends_half_step_and_excludes_gaps():
    query_mm = np.array([-3, -2, 7.5, 12, 13, 30, 48, 53, np.nan])
    assert is_covered(np.array([0.0, 15, 30, 45]), query_mm).tolist() == [1, 1, 1, 1, 1, 1, 1, 0, 0]
    assert is_covered(np.array([0.0, 5, 10, 50]), query_mm).tolist() == [0, 1, 1, 1, 0, 0, 1, 0, 0]


def make_breathing_stack(z_mm, organs_moved_mm=0.0, direction=1):
    """One patient, with organs shifted by `organs_moved_mm`. The content mostly follows the organs."""
    content, bone, organs = (z_mm - fraction * organs_moved_mm for fraction in (0.7, 0, 1))
    ascending_mm = direction * z_mm[::direction]
    stack_without_parts = make_stack(ascending_mm, content[::direction])
    residuals = stack_without_parts.slice_features.residuals + (organs_moved_mm > 0) * 0.15 * make_sinusoids(
        9, z_mm, 15
    )
    parts = {
        "bone": make_sinusoids(3, bone[::direction], 12),
        "organs": make_sinusoids(4, organs[::direction], 25),
    }
    parts = {name: StackFeatures(ascending_mm, values, values) for name, values in parts.items()}
    return replace(
        stack_without_parts,
        slice_features=replace(stack_without_parts.slice_features, residuals=residuals),
        part_features=parts,
    )


@pytest.mark.parametrize("seed", range(6))
def test_uncertainty_covers_bone_and_organs_unless_one_is_followed(seed):
    random = np.random.default_rng(seed)
    moved_mm, direction = random.uniform(12, 35), (1, -1)[seed % 2]
    z_mm = np.arange(1080, random.uniform(1200, 1350), random.uniform(2, 5))
    a = make_breathing_stack(z_mm, direction=direction)
    b = make_breathing_stack(np.arange(1040, 1390, 3.0), moved_mm)
    expected_by_part = {"bone": z_mm[::direction], "organs": z_mm[::direction] + moved_mm}
    default = find_correspondence(a, b)
    assert (default.method, default.follows) == ("content", None) and default.confidence < 0.4
    assert (
        max(np.abs(default.z_mm - expected).max() for expected in expected_by_part.values())
        < default.uncertainty_mm
    )
    for name, expected in expected_by_part.items():
        actual = find_correspondence(a, b, follow=name)
        assert actual.follows == name and np.abs(actual.z_mm - expected).max() < 1.5
        assert actual.uncertainty_mm < default.uncertainty_mm


@pytest.mark.parametrize("follow", [None, "bone", "organs"])
def test_partial_scan_aligns_exactly_with_high_confidence(follow):
    z_mm = np.arange(1050, 1350, 3.0)
    full_stack = make_breathing_stack(z_mm)
    partial_stack = replace(
        make_breathing_stack(z_mm[30:70]),
        slice_features=full_stack.slice_features.select_span(z_mm[30], z_mm[69]),
    )
    actual = find_correspondence(partial_stack, full_stack, follow=follow)
    assert np.abs(actual.z_mm - z_mm[30:70]).max() < 0.5
    assert actual.follows == follow and actual.confidence == 0.99 and actual.uncertainty_mm < 3


def test_deformed_trunk_has_higher_uncertainty_than_head_without_part_features():
    correspondences = {}
    for name, z_mm in (("trunk", np.arange(1100, 1300, 3.0)), ("head", np.arange(1500, 1700, 3.0))):
        a, b = make_stack(z_mm, z_mm), make_stack(z_mm, z_mm)
        b = replace(
            b,
            slice_features=replace(
                b.slice_features, residuals=b.slice_features.residuals + 0.3 * make_sinusoids(9, z_mm, 15)
            ),
        )
        correspondences[name] = find_correspondence(a, b, follow="bone")
    assert (
        correspondences["trunk"].follows is None
        and correspondences["trunk"].uncertainty_mm > 10 > correspondences["head"].uncertainty_mm
    )


@pytest.mark.parametrize("direction", [1, -1])
def test_different_patients_align_by_organ_ends(direction):
    height = np.arange(1000, 1400, 3.0)

    def make_patient(seed, direction, moved_mm):
        ends = (
            OrganEnd(z_mm, 10.0, 13.0, False)
            for z_mm in sorted(direction * (np.array([1100, 1250]) + moved_mm))
        )
        cut_end = OrganEnd(1000.0 + 50 * seed, 10.0, 13.0, True)
        organs = {"liver": DetectedOrgan(*ends, "whole"), "lungs": DetectedOrgan(cut_end, cut_end, "partial")}
        base_stack = make_stack(direction * height[::direction], height[::direction], seed)
        return replace(base_stack, estimate=replace(base_stack.estimate, organs=organs))

    a, b = make_patient(1, 1, 0), make_patient(2, direction, 25)
    default, organs = find_correspondence(a, b), find_correspondence(a, b, follow="organs")
    assert (
        default.z_mm == pytest.approx(direction * height)
        and default.uncertainty_mm > 25 > organs.uncertainty_mm
    )
    assert direction * np.interp([1100, 1250], height, organs.z_mm) == pytest.approx([1125, 1275], abs=0.5)
    assert (direction * np.diff(organs.z_mm) > 0).all()


def test_following_organs_allows_for_their_relative_motion_between_similar_scans():
    z_mm = np.arange(1080, 1300, 3.0)
    actual = find_correspondence(make_breathing_stack(z_mm), make_breathing_stack(z_mm, 1.0), follow="organs")
    assert 0.8 < actual.similarity < 0.94 and actual.follows == "organs"
    assert actual.uncertainty_mm > 11 and actual.confidence < 0.6
