"""Organ ends from the scale, the vote and the network, with vectors that encode the soft tissue's level."""

import numpy as np
import pytest

from ctloc_db.anatomy.organs import ORGAN_EDGE_MM, OrganLabel
from ctloc_db.prediction.calibration import HeldOutVolume, fit_calibration
from ctloc_db.prediction.neighbours import normalise_vectors
from ctloc_db.prediction.organ_atlas import OrganAtlas, VolumeLabels, VolumeSlices
from ctloc_db.prediction.organ_estimate import OrganQuery, measure_held_out_errors
from ctloc_db.prediction.position_estimate import AuxiliaryOutputs, Calibration, estimate_volume_positions
from tests.prediction.test_auxiliary_outputs import TRUE_MM, Z_MM, make_votes

ENDS_MM = np.array([100.0, 200.0])  # of the spleen in a person whose organs are not shifted


def make_vectors(shift_mm, seed):
    """The vectors of a person whose organs lie `shift_mm` higher against the spine than usual."""
    angles = (Z_MM[:, None] - shift_mm) / [20, 35, 60, 120]
    noise = np.random.default_rng(seed).normal(0, 0.1, (len(Z_MM), 8))
    return normalise_vectors(np.hstack([np.cos(angles), np.sin(angles)]) + noise)


def make_atlas(shifts_mm, label_errors_mm=0, patients=None, direction=1):
    labels, slices, loaded_ids = {}, {}, []
    for index, (shift_mm, error_mm) in enumerate(np.broadcast(shifts_mm, label_errors_mm)):
        ends_mm = (direction * (ENDS_MM + shift_mm) + error_mm)[::direction]
        label = OrganLabel(*(None if np.isnan(end) else end for end in ends_mm))
        labels[index] = VolumeLabels(patients[index] if patients else index, {"spleen": label})
        columns = direction * Z_MM, TRUE_MM, make_vectors(shift_mm, index)
        slices[index] = VolumeSlices(*(column[::direction] for column in columns))
    return OrganAtlas(labels, lambda ids: loaded_ids.extend(ids) or {i: slices[i] for i in ids}), loaded_ids


def find_spleen(atlas, shift_mm, rows=slice(None), neighbour_id=-1, outputs=None):
    query = atlas and OrganQuery(atlas, make_vectors(shift_mm, 9999), np.full((len(Z_MM), 1), neighbour_id))
    indices = np.arange(len(Z_MM))[rows]
    estimate = estimate_volume_positions(
        Z_MM[indices],
        np.arange(len(indices)),
        make_votes(TRUE_MM[indices]),
        Calibration(20, 1, 0, 0.2, organs_mm={"spleen": (20, 20)}),
        AuxiliaryOutputs(organs={} if outputs is None else {"spleen": outputs})[indices],
        query and query[indices],
    )
    return estimate.organs.get("spleen")


def make_outputs(ends_mm, scale_mm):
    inside_mm = ([1, -1] * (Z_MM[:, None] - ends_mm)).clip(-70, 70)
    return np.hstack([inside_mm / ORGAN_EDGE_MM, inside_mm, scale_mm + np.abs(inside_mm) / 10])


def get_ends(organ):
    return np.array([organ.low.z_mm, organ.high.z_mm])


@pytest.mark.parametrize("direction", [1, -1])
def test_vote_follows_organ_against_spine(direction):
    atlas, _ = make_atlas(np.linspace(-30, 30, 12), direction=direction)
    assert get_ends(find_spleen(atlas, 25)) == pytest.approx(ENDS_MM + 25, abs=7)
    assert find_spleen(atlas, 25).coverage == "whole"
    assert find_spleen(atlas, -25, slice(18, None)).coverage != "whole"  # from z 90, above the lower end
    assert find_spleen(atlas, 0, slice(50, None)) is None
    assert find_spleen(atlas, 0, slice(30, 31)).coverage == "partial"


def test_interval_widens_with_few_people_and_inconsistent_labels():
    def get_half_interval(*arguments, **options):
        return find_spleen(make_atlas(*arguments, **options)[0], 0).low.half_interval_mm

    many, few, single = (get_half_interval(np.zeros(count)) for count in (20, 3, 1))
    assert many < few < single and single > 25
    assert get_half_interval(np.zeros(6), patients=[7] * 6) == pytest.approx(single, rel=0.1)
    assert get_half_interval(np.zeros(20), np.linspace(-40, 40, 20)) > 3 * many


def test_held_out_error_excludes_all_of_a_persons_volumes():
    atlas, _ = make_atlas(np.zeros(4), [0, 0, 30, 30], patients=[1, 1, 2, 2])
    errors_mm, _ = measure_held_out_errors(atlas, "spleen")
    assert errors_mm == pytest.approx(np.full((2, 2), 30), abs=3)


def test_organ_without_any_labelled_upper_end_is_never_whole():
    labels = {0: VolumeLabels(0, {"spleen": OrganLabel(100, None)})}
    slices = VolumeSlices(Z_MM[:30], TRUE_MM[:30], make_vectors(0, 0)[:30])
    spleen = find_spleen(OrganAtlas(labels, lambda ids: {0: slices}), 0)
    assert spleen.coverage == "unsure" and spleen.high.z_mm + spleen.high.margin_mm > Z_MM[-1]


def test_large_atlas_loads_only_recent_and_similar_volumes():
    atlas, loaded_ids = make_atlas(np.zeros(400))
    find_spleen(atlas, 0, neighbour_id=3)
    assert len(loaded_ids) < 100 and {3, 399} <= set(loaded_ids) and atlas.count_people("spleen") == 400


def test_network_outweighs_vote_only_where_certain():
    atlas, _ = make_atlas(np.linspace(-30, 30, 12))
    certain, uncertain = (
        find_spleen(atlas, 0, outputs=make_outputs(ENDS_MM + 15, scale)) for scale in (1, 30)
    )
    assert get_ends(certain) == pytest.approx(ENDS_MM + 15, abs=4)
    assert get_ends(uncertain) == pytest.approx(ENDS_MM, abs=4)
    beyond_scan = find_spleen(None, 0, outputs=make_outputs(np.array([-200, 200]), 2))
    assert (beyond_scan.coverage, beyond_scan.low.cut) == ("partial", True)


def test_usual_length_corrects_the_uncertain_end():
    atlas, _ = make_atlas(np.linspace(-30, 30, 12))
    spleen = find_spleen(atlas, 0, outputs=make_outputs(ENDS_MM + np.array([0, 25]), np.array([30, 0.5])))
    assert spleen.low.z_mm > ENDS_MM[0] + 3


def test_calibration_scales_intervals_and_records_error():
    errors_mm = np.random.default_rng(0).normal(0, 10, (40, 2))
    volumes = [
        HeldOutVolume(
            Z_MM,
            TRUE_MM,
            make_votes(TRUE_MM + error_mm[0] / 3),
            AuxiliaryOutputs(organs={"spleen": make_outputs(ENDS_MM + error_mm, 2)}),
            {"spleen": OrganLabel(*ENDS_MM)},
        )
        for error_mm in errors_mm
    ]
    calibration = fit_calibration(volumes, robust=True)
    assert calibration.organ_errors_mm["spleen"] == pytest.approx(np.abs(errors_mm).mean(), abs=0.5)
    volume = volumes[0]
    organs = estimate_volume_positions(
        Z_MM, np.arange(len(Z_MM)), volume.votes, calibration, volume.auxiliary_outputs
    ).organs
    assert np.mean(np.abs(errors_mm) < organs["spleen"].low.half_interval_mm) == pytest.approx(0.9, abs=0.06)
    assert fit_calibration(volumes[:3], True, calibration).organ_scales == calibration.organ_scales
