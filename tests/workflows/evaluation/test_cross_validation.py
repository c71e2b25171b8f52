from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db import CtlocError, UsageError
from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.features.pyramid import PyramidDescriptor
from ctloc_db.workflows.evaluation import cross_validation, evaluate
from ctloc_db.workflows.evaluation.scoring import CONTEXTS, split_into_stacks
from ctloc_db.workflows.exchange import build_starter
from ctloc_db.workflows.models.folds import assign_folds, group_patients_by_fold
from tests.support.phantom import make_phantom, write_series

PREDICTIONS_QUERY = """SELECT scan, context, slice_index, predicted_mm, low_mm, high_mm FROM prediction_errors
             WHERE run = %s ORDER BY 1, 2, 3"""


def to_array(rows, names=("predicted_mm", "low_mm", "high_mm")):
    return np.array([[row[name] for name in names] for row in rows], float)


@given(st.lists(st.floats(0.3, 60), max_size=80), st.sampled_from(CONTEXTS))
def test_stacks_cover_volume_and_respect_context_size(steps, context):
    z_mm = np.cumsum([0, *steps])
    stacks = [np.arange(len(z_mm))[stack] for stack in split_into_stacks(z_mm, context)]
    assert set(np.concatenate(stacks)) == set(range(len(z_mm)))
    if context == "5-slices":
        assert {len(stack) for stack in stacks} == {min(5, len(z_mm))}
    if context.endswith("mm"):
        assert max(np.ptp(z_mm[stack]) for stack in stacks) < int(context[:-3])


def test_last_stack_overlaps_its_predecessor():
    assert split_into_stacks(np.arange(14) * 5.0, "30-mm") == [slice(0, 6), slice(6, 12), slice(8, 14)]


def test_votes_never_come_from_same_fold(empty_client, cohort, sql):
    (run,) = empty_client.evaluate(landmarks=cohort, folds=3, settings={"robust": True}).runs
    fold = {row["scan"]: row["fold"] for row in sql(empty_client, "SELECT * FROM run_volumes")}
    assert fold[6] == fold[7] and set(fold.values()) == {0, 1, 2}
    votes = sql(empty_client, "SELECT scan, neighbour_scan FROM prediction_neighbours")
    assert len(votes) > 1000
    assert all(fold[vote["scan"]] != fold[vote["neighbour_scan"]] for vote in votes)
    summary = empty_client.runs.summary(run)
    assert [(row["context"], row["slices"]) for row in summary] == [(context, 7 * 30) for context in CONTEXTS]
    assert summary[-1]["mean_mm"] < 10 and summary[-1]["vertebra_mean_mm"] < 10
    assert summary[-1]["vertebrae"] == 7 * 2
    vertebra_rows = sql(empty_client, "SELECT * FROM prediction_errors WHERE vertebra IS NOT NULL")
    assert max(abs(row["true_mm"] - LANDMARK_HEIGHTS_MM[row["vertebra"]]) for row in vertebra_rows) < 3
    assert not sql(empty_client, "SELECT FROM volumes")


def test_projection_and_calibration_exclude_own_fold(empty_client, cohort, sql, monkeypatch):
    projection_inputs, calibration_inputs = [], []
    fit_projection, fit_calibration = cross_validation.fit_projection, cross_validation.fit_calibration
    monkeypatch.setattr(
        cross_validation,
        "fit_projection",
        lambda scans, size: (
            projection_inputs.append({scan.volume_id for scan in scans}) or fit_projection(scans, size)
        ),
    )
    monkeypatch.setattr(
        cross_validation,
        "fit_calibration",
        lambda held_out, *args, **options: (
            calibration_inputs.append([np.nanmean(volume.true_mm) for volume in held_out])
            or fit_calibration(held_out, *args, **options)
        ),
    )
    empty_client.evaluate(landmarks=cohort, folds=3, sweep={"k2": [1, 2], "components": [5, 9]})
    scans = sql(empty_client, "SELECT scan, fold, avg(true_mm) AS mm FROM prediction_errors GROUP BY 1, 2")
    other_fold_scans = [[scan for scan in scans if scan["fold"] != fold] for fold in range(3)]
    assert projection_inputs == [
        {scan["scan"] for scan in other_scans} for other_scans in other_fold_scans
    ]  # once for the whole sweep
    for heights, other_scans in zip(calibration_inputs, other_fold_scans * 4, strict=True):
        assert sorted(heights) == pytest.approx(sorted(scan["mm"] for scan in other_scans))


@pytest.mark.parametrize("settings", [{"m": 2, "weighting": "sigmoid", "k1": 2}, {"components": 8, "k2": 4}])
def test_in_memory_fold_matches_stored_model_searched_in_sql(
    empty_client, cohort, write_cohort_table, sql, settings, monkeypatch
):
    sweep = {name: [value] for name, value in settings.items()} | {"components": [20, 8]}
    in_memory_run = empty_client.evaluate(landmarks=cohort, folds="all", sweep=sweep, contexts=CONTEXTS).runs[
        1
    ]
    list(
        empty_client.add(
            landmarks=write_cohort_table({number: f"Secret-{min(number, 5)}" for number in range(1, 7)})
        )
    )
    empty_client.model.fit("own", **settings | {"components": 8})
    monkeypatch.setattr("ctloc_db.catalog.database_atlas._MAX_FETCHED_BYTES", 0)
    (stored_run,) = empty_client.evaluate("own", landmarks=write_cohort_table({0: "Secret-0"})).runs
    expected = to_array(sql(empty_client, PREDICTIONS_QUERY, stored_run), ["predicted_mm"])
    assert len(expected) == 5 * 30
    actual = to_array(sql(empty_client, PREDICTIONS_QUERY, in_memory_run), ["predicted_mm"])
    assert np.isclose(actual[: len(expected)], expected).mean() > 0.95  # rounding breaks ties arbitrarily
    distances_query = """SELECT distance FROM prediction_neighbours WHERE run = %s AND scan = 1
                   ORDER BY context, slice_index, rank"""
    actual, expected = (
        to_array(sql(empty_client, distances_query, run), ["distance"]) for run in (in_memory_run, stored_run)
    )
    assert actual == pytest.approx(expected, abs=2e-5)


def test_atlas_and_landmark_table_give_same_run(empty_client, cohort, sql):
    options = {"sweep": {"descriptor": "polar,pyramid"}, "contexts": ["slice"]}
    table_runs = empty_client.evaluate(landmarks=cohort, **options).runs
    list(empty_client.add(landmarks=cohort))
    for table_run, atlas_run in zip(table_runs, empty_client.evaluate(**options).runs, strict=True):
        assert to_array(sql(empty_client, PREDICTIONS_QUERY, table_run)) == pytest.approx(
            to_array(sql(empty_client, PREDICTIONS_QUERY, atlas_run))
        )
        assert empty_client.runs.summary(table_run)[0]["median_mm"] < 15


def test_scans_of_one_study_share_fold_despite_different_patient_ids(empty_client, tmp_path, sql):
    lines = ["scan,patient,landmark,z_mm"]
    for number in range(5):
        write_series(
            tmp_path / f"s{number}", make_phantom(12, seed=number), StudyInstanceUID=f"1.2.{number % 4}"
        )
        lines.append(f"s{number},p{number},t12,20")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    empty_client.evaluate(landmarks=tmp_path / "table.csv", folds="all", contexts=["slice"])
    folds = [row["fold"] for row in sql(empty_client, "SELECT fold FROM run_volumes ORDER BY scan")]
    assert folds[0] == folds[4] and len(set(folds)) == 4


def test_retrain_requests_same_networks_as_starter_build(empty_client, cohort, monkeypatch, tmp_path):
    calls = []

    def record_call(scans, steps, progress, cache_directory):
        calls.append(
            ([(scan.grid.tobytes(), scan.position.tobytes()) for scan in scans], steps, cache_directory)
        )
        return replace(PolarDescriptor(), bone_sectors=10 + len(calls))

    monkeypatch.setattr(evaluate, "train_descriptor", record_call)
    options = {"retrain": True, "steps": 7, "networks": tmp_path, "sweep": {"k2": [2, 3]}}
    runs = empty_client.evaluate(landmarks=cohort, **options).runs
    _, scans = build_starter.read_corpus(cohort.parent)
    assert calls == [
        (
            [(scan.grid.tobytes(), scan.position.tobytes()) for scan in scans if scan.patient not in fold],
            7,
            tmp_path,
        )
        for fold in group_patients_by_fold(assign_folds(scans))
    ]
    assert empty_client.runs.get(runs[1])["training_steps"] == 7


def test_retrain_calibrates_on_small_views_of_other_folds(empty_client, cohort, monkeypatch):
    lengths, fit_calibration = [], cross_validation.fit_calibration

    def simulate_short_views(scans, descriptor):
        views = (
            replace(scan, z_mm=scan.z_mm[:9], position=scan.position[:9], grid=scan.grid[:9])
            for scan in scans
        )
        return [scan.to_feature_scan(descriptor) for scan in views]

    def record_call(held_out, *args, **options):
        lengths.append([len(volume.z_mm) for volume in held_out])
        return fit_calibration(held_out, *args, **options)

    monkeypatch.setattr(evaluate, "train_descriptor", lambda *_, **__: PolarDescriptor())
    monkeypatch.setattr(cross_validation, "simulate_small_views", simulate_short_views)
    monkeypatch.setattr(cross_validation, "fit_calibration", record_call)
    (run,) = empty_client.evaluate(landmarks=cohort, folds=2, retrain=True, contexts=["slice"]).runs
    assert sorted(lengths[0] + lengths[1]) == [9] * 7 + [30] * 7
    assert empty_client.runs.summary(run)[0]["slices"] == 7 * 30  # the views are not scored


@pytest.mark.slow
def test_retrain_trains_and_caches_networks(empty_client, cohort, tmp_path):
    pytest.importorskip("torch")
    organs = tmp_path / "organs.csv"
    rows = (f"{cohort.parent}/scan-{number}.nii,liver,30,{'110' * (number > 0)}\n" for number in range(7))
    organs.write_text("scan,organ,low_z_mm,high_z_mm\n" + "".join(rows))
    list(empty_client.add(landmarks=cohort, organs=organs))
    options = {"folds": 2, "retrain": True, "steps": 1, "networks": tmp_path, "contexts": ["slice", "volume"]}
    (run,) = empty_client.evaluate(**options).runs
    (table_run,) = empty_client.evaluate(landmarks=cohort, organs=organs, **options).runs
    for run_id in (run, table_run):
        liver = empty_client.runs.organs(run_id)[0]
        assert (liver["organ"], liver["whole"], liver["partial"]) == ("liver", 6, 1)
    assert len({path.read_bytes() for path in tmp_path.glob("*-slices-1")}) == 2
    assert empty_client.runs.get(run)["settings"]["descriptor"] == "learned"
    assert empty_client.runs.summary(run)[0]["slices"] == 7 * 30


def test_too_few_patients_error_suggests_remedy(empty_client, write_cohort_table):
    with pytest.raises(CtlocError, match="--landmarks"):
        empty_client.evaluate()
    with pytest.raises(CtlocError, match="at least 3 patients"):
        empty_client.evaluate(landmarks=write_cohort_table({0: "a", 1: "a", 2: "b"}), folds=2)


@pytest.mark.parametrize(
    "options",
    [
        {"folds": 1},
        {"folds": 0},
        {"folds": "many"},
        {"contexts": ["stack"]},
        {"steps": 5},
        {"retrain": True, "model": "paper"},
        {"apart": ["nobody"], "folds": 2},
        {"settings": {"k2": 0}},
        {"sweep": {"k3": "1,2"}},
        {"sweep": {"m": "5..1"}},
        {"sweep": {"m": "0..999999999"}},
        {"sweep": {"bone_sectors": "1..72"}},
        {"sweep": {"starter": "true,false"}},
    ],
)
def test_invalid_options_store_no_run(empty_client, cohort, options):
    with pytest.raises(UsageError):
        empty_client.evaluate(landmarks=cohort, **options)
    assert empty_client.runs.list() == []


def test_pyramid_descriptor_is_translation_invariant():
    body, descriptor = make_phantom(2), PyramidDescriptor()
    features = descriptor.extract_features(
        np.stack([*body, np.roll(body[0], 4, 1), np.full_like(body[0], -1000)])
    )
    assert features.shape == (4, descriptor.size)
    assert features[0] == pytest.approx(features[2]) and features[0] != pytest.approx(features[1])
    assert (features[0] ** 2).sum() == pytest.approx(2 * descriptor.levels)
    assert np.isnan(features[3]).all()


def test_paper_model_meets_error_bounds_on_corpus(client):
    leg_scans = ["visible-human-female", "visible-human-female-b"]
    runs = client.evaluate("paper", sweep={"m": [0, 5]}, apart=leg_scans).runs
    single_slice, with_neighbours = (client.runs.summary(run)[0] for run in runs)
    assert single_slice["slices"] == 7278
    assert 17 < single_slice["mean_mm"] < 22.5 and 0.86 < single_slice["coverage"] < 0.94
    # Compare medians, because a few outliers dominate the mean.
    assert with_neighbours["median_mm"] < single_slice["median_mm"] - 0.2
    assert with_neighbours["over_50_mm"] < 0.9 * single_slice["over_50_mm"]
