import json
import re
import shutil

import pytest

import ctloc_db
from tests.support.contrast import HU_BY_PHASE, write_abdomen
from tests.support.ingestion import get_statuses, query_rows


def write_table(path, *rows):
    path.write_text("\n".join(["Scan;Contrast phase", *(";".join(row) for row in rows)]))
    return path


def list_phases(client, **options):
    return [match.phase for match in client.find(at="l1", **options)]


def execute_sql(client, statement):
    with client._context.database.transaction() as connection:
        connection.execute(statement)


def test_labels_vote_at_once_reclassify_the_archive_and_travel_in_atlas_files(torsos, tmp_path, ctloc):
    scans = [
        write_abdomen(tmp_path / "scans" / phase, phase, 6, PatientID="6", StudyDate="20190101")
        for phase in HU_BY_PHASE
    ]
    assert get_statuses(torsos.index(scans)) == ["indexed"] * 3
    assert list_phases(torsos, patient="6") == ["unknown"] * 3

    for phase in HU_BY_PHASE:
        write_abdomen(tmp_path / phase, phase, 1, PatientID="1")
    table = write_table(
        tmp_path / "phases.csv", *((phase, phase.title().replace("_", " ")) for phase in HU_BY_PHASE)
    )
    assert ctloc("add", "--phases", table).status == 0
    assert get_statuses(torsos.add(phases=table)) == ["unchanged"] * 3
    status, stdout, _ = ctloc("locate", *scans, "--json")
    locations = [json.loads(line) for line in stdout.splitlines()]
    assert (status, [location["phase"] for location in locations]) == (0, list(HU_BY_PHASE))
    for location, hu in zip(locations, HU_BY_PHASE.values(), strict=True):
        assert (location["aorta_hu"], location["liver_hu"]) == pytest.approx((hu[0] + 6, hu[1] + 6), abs=3)
    assert torsos.locate(scans[1], each_slice=True)[0].phase == "unknown"

    torsos.model.export(tmp_path / "atlas.npz")
    assert [location.phase for location in ctloc_db.Locator(tmp_path / "atlas.npz").locate(*scans)] == list(
        HU_BY_PHASE
    )

    today = write_abdomen(tmp_path / "today", "portal_venous", 6, PatientID="6", StudyDate="20200101")
    expected_phases = ["portal_venous", "non_contrast", "arterial"]
    torsos.model.apply()
    assert [prior.phase for prior in torsos.priors(today)] == expected_phases
    (indexed,) = torsos.index(today)
    query = "SELECT phase FROM priors(%s) WITH ORDINALITY JOIN series USING (volume_id) ORDER BY ordinality"
    assert [row[0] for row in query_rows(torsos, query, indexed.volume)] == expected_phases
    execute_sql(
        torsos, f"DELETE FROM volumes WHERE id = {indexed.volume}; UPDATE volumes SET phase = 'unknown'"
    )

    other_table = write_table(
        tmp_path / "other.csv",
        *((str(write_abdomen(tmp_path / f"other-{phase}", phase, 3)), phase) for phase in HU_BY_PHASE),
    )
    torsos.add(phases=other_table)
    status, stdout, _ = ctloc("evaluate", "--model", "paper", "--folds", 3, "--context", "slice")
    assert status == 0 and re.search(r"portal_venous( +0){2} +2( +0){3}", stdout)
    query = "SELECT true_phase, predicted_phase, volumes FROM phase_confusion"
    assert set(query_rows(torsos, query)) == {(phase, phase, 2) for phase in HU_BY_PHASE}

    # The scans to test are in the archive, whose volumes do not vote.
    (landmarks := tmp_path / "landmarks.csv").write_text(f"scan,landmark,z_mm\n{scans[1]},l1,151")
    write_table(other_table, (str(scans[1]), "delayed"))
    (run,) = torsos.evaluate(landmarks=landmarks, phases=other_table, contexts=["slice"]).runs
    assert [(row["true_phase"], row["predicted_phase"]) for row in torsos.runs.phases(run)] == [
        ("delayed", "arterial")
    ]
    assert "Contrast phases" in torsos.runs.report(run)

    moved_directory = shutil.move(tmp_path / "scans", tmp_path / "moved")
    torsos.model.apply()
    assert list_phases(torsos, patient="6") == list(HU_BY_PHASE)
    shutil.move(moved_directory, tmp_path / "scans")

    # The state that an earlier release leaves.
    execute_sql(torsos, "DELETE FROM enhancement; UPDATE volumes SET phase = NULL, aorta_hu = NULL")
    torsos.model.apply()
    assert list_phases(torsos, patient="1") == list(HU_BY_PHASE)
    assert torsos.count_unjudged(patient="6", phase="arterial")["unknown"] == 3
    assert get_statuses(torsos.index(scans)) == ["unchanged"] * 3
    assert list_phases(torsos, patient="6", phase="enhanced") == ["arterial", "portal_venous"]

    torsos.add(phases=write_table(table, ("arterial", "delayed")), queue=True)
    torsos.worker(until_idle=True)
    assert torsos.locate(tmp_path / "arterial")[0].phase == "delayed"


def test_invalid_rows_are_reported_and_store_no_label(torsos, tmp_path):
    for phase in ("arterial", "portal_venous"):
        write_abdomen(tmp_path / "study" / phase, phase)
    rows = [
        ("study", "arterial"),
        ("study/arterial", "arterial"),
        ("study/arterial", "delayed"),
        ("study/portal_venous", "late"),
        ("missing", "delayed"),
    ]
    results = torsos.add(phases=write_table(tmp_path / "phases.csv", *rows))
    assert get_statuses(results) == ["skipped"] * 4
    for result, expected in zip(
        results, ("2 volumes", "more than one phase", "Line 5: A phase must be", "no such"), strict=True
    ):
        assert expected in result.message
    assert query_rows(torsos, "TABLE phase_labels") == []
