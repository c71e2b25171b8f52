import json

import numpy as np
import pytest

from ctloc_db import CtlocError, Reason
from ctloc_db.store import runs
from tests.support.phantom import make_phantom, write_series


@pytest.fixture
def fitted_client(empty_client, write_cohort_table):
    """A client whose default model was fitted on the patients a to d."""
    list(empty_client.add(landmarks=write_cohort_table(dict(enumerate("abcd")))))
    empty_client.model.fit("own", robust=True)
    return empty_client


def list_refused_files(evaluation):
    assert {result.reason for result in evaluation.left_out} <= {Reason.SEEN_PATIENT}
    return [result.source.rpartition("/")[2] for result in evaluation.left_out]


def test_scored_predictions_match_locate(fitted_client, cohort, write_cohort_table, sql):
    fitted_client.evaluate(landmarks=write_cohort_table({4: "e"}))
    for context in ("slice", "volume"):
        (location,) = fitted_client.locate(cohort.parent / "scan-4.nii", each_slice=context == "slice")
        rows = sql(fitted_client, "SELECT * FROM prediction_errors WHERE context = %s ORDER BY z_mm", context)
        actual = np.array([[row["predicted_mm"], row["low_mm"], row["high_mm"]] for row in rows], float)
        expected = np.array(
            [
                [located_slice.height_mm, located_slice.low_mm, located_slice.high_mm]
                for located_slice in location.slices
            ],
            float,
        )
        assert np.isfinite(actual).any()
        assert actual == pytest.approx(expected, abs=0.3, nan_ok=True)
    votes = sql(
        fitted_client,
        """SELECT n.height_mm, s.position * 1700 AS label_mm FROM prediction_neighbours n
           LEFT JOIN slices s ON (s.volume_id, s.slice_index) = (n.neighbour_volume, n.neighbour_slice)""",
    )
    assert votes and all(vote["height_mm"] == pytest.approx(vote["label_mm"], abs=0.01) for vote in votes)


def test_known_patients_are_refused_by_id_and_fingerprint(fitted_client, write_cohort_table):
    evaluation = fitted_client.evaluate(
        landmarks=write_cohort_table({4: "renamed", 0: "renamed", 5: "b", 6: "new"})
    )
    assert list_refused_files(evaluation) == ["scan-4.nii", "scan-0.nii", "scan-5.nii"]
    assert {row["scan"] for row in fitted_client.runs.summary(evaluation.runs[0], "volume")} == {4}


def test_patient_added_after_fit_is_refused(fitted_client, write_cohort_table):
    list(fitted_client.add(landmarks=write_cohort_table({4: "late"})))
    evaluation = fitted_client.evaluate(landmarks=write_cohort_table({5: "late"}))
    assert (list_refused_files(evaluation), evaluation.runs, fitted_client.runs.list()) == (
        ["scan-5.nii"],
        [],
        [],
    )


def test_patient_deleted_after_fit_is_refused(fitted_client, write_cohort_table, sql):
    sql(fitted_client, "DELETE FROM volumes WHERE id = 1")
    assert list_refused_files(fitted_client.evaluate(landmarks=write_cohort_table({0: "a"}))) == [
        "scan-0.nii"
    ]


def test_starter_patients_are_refused(client, shared, tmp_path, ctloc):
    write_series(tmp_path / "by-header", make_phantom(), PatientID="ACRIN-FLT-Breast_001")
    write_series(tmp_path / "by-table", make_phantom(seed=1))
    write_series(tmp_path / "unknown-patient", make_phantom(seed=2))
    (tmp_path / "table.csv").write_text(
        "scan,patient,landmark,z_mm\nby-header,p1,t12,20\nby-table,HCC_007,t12,20\nunknown-patient,p2,t12,20\n"
        f"{shared}/corpus/volumes/hcc-006.nii.gz,p3,t12,100\n"
    )
    for model in ("learned", "paper"):
        status, stdout, stderr = ctloc(
            "evaluate", "--model", model, "--landmarks", tmp_path / "table.csv", "--by", "volume", "--json"
        )
        assert status == 1 and stderr.count("refused (seen-patient)") == 3
        assert {json.loads(line)["source"] for line in stdout.splitlines()} == {
            str(tmp_path / "unknown-patient")
        }


def test_cross_validation_excludes_training_patients(client, write_cohort_table, sql):
    with pytest.raises(CtlocError, match="--retrain"):
        client.evaluate("learned")
    sql(client, "DELETE FROM volumes WHERE id BETWEEN 13 AND 105")  # for speed
    list(client.add(landmarks=write_cohort_table({0: "a", 1: "b", 2: "c", 3: "d", 4: "HCC-007"})))
    evaluation = client.evaluate(contexts=["slice"])
    actual = [evaluation.sources[row["scan"]] for row in client.runs.summary(evaluation.runs[0], "volume")]
    assert [source[-10:] for source in actual] == [f"scan-{number}.nii" for number in range(4)]
    assert client.runs.get(evaluation.runs[0])["model"] == "learned"


def test_delete_predictions_removes_predictions_and_votes(fitted_client, write_cohort_table, sql):
    (run,) = fitted_client.evaluate(
        landmarks=write_cohort_table({4: "e", 5: "f", 6: "g"}), contexts=["slice"]
    ).runs
    first, second, _ = sql(fitted_client, "SELECT * FROM run_volumes WHERE volume_id IS NULL ORDER BY scan")
    with fitted_client._context.database.transaction() as connection:
        assert runs.delete_predictions(connection) == 0
        assert runs.delete_predictions(connection, patients=[first["patient"]]) == 1
        assert runs.delete_predictions(connection, fingerprints=[second["fingerprint"]]) == 1
    assert sql(fitted_client, "SELECT scan FROM predictions UNION SELECT scan FROM run_votes") == [
        {"scan": 3}
    ]
    sql(fitted_client, "DELETE FROM volumes")
    assert not sql(fitted_client, "SELECT FROM prediction_neighbours")
    assert fitted_client.runs.summary(run)[0]["slices"] == 30


def test_fallback_to_paper_model_discards_earlier_notes(client, write_cohort_table, sql):
    client.add(landmarks=write_cohort_table({0: "a"}))
    sql(client, "DELETE FROM volumes WHERE id BETWEEN 7 AND 105")  # for speed
    sql(client, "DELETE FROM features WHERE (volume_id, descriptor_id) = (1, 1)")
    assert "paper instead" in client.evaluate(contexts=["slice"]).notes[0]
