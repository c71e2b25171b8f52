import csv
import json

import numpy as np
import pydicom
import pytest

import ctloc_db
from tests.support.phantom import make_nifti


def get_heights(client, volume):
    return np.array([located.height_mm for located in client.stored_location(volume).slices], float)


def get_level_z(client, level):
    return {match.volume: match.first_z_mm for match in client.find(at=level)}


def test_landmark_reaches_every_reader_and_the_frame_of_reference(torsos, index_series, ctloc, sql, tmp_path):
    volume, phase = (index_series(name).volume for name in ("first", "second"))
    upper, distant = index_series("upper", 150, 300).volume, index_series("distant", 380, 480).volume
    other_frame = index_series("other", FrameOfReferenceUID="1.4").volume
    before = {key: torsos.stored_location(key) for key in (volume, phase, upper, distant, other_frame)}
    predicted_mm, unindexed = get_heights(torsos, volume), torsos.locate(tmp_path / "other")

    torsos.fetch(phase, at="l3", out=tmp_path / "out")
    status, stdout, _ = ctloc("correct", volume, "--landmark", "L3=image:14")  # z = 115, 30 mm above L3
    assert status == 0 and f"Carried over to volumes {phase}, {upper}," in stdout
    assert f"volume {distant}: it covers another part" in stdout
    shift_mm = get_heights(torsos, volume) - predicted_mm
    assert shift_mm == pytest.approx(shift_mm[0], abs=0.11) and shift_mm[0] == pytest.approx(-30, abs=5)
    assert get_heights(torsos, upper)[0] == pytest.approx(get_heights(torsos, volume)[20], abs=0.11)
    assert [(match.volume, match.first_z_mm) for match in torsos.find(at="l3") if match.corrected] == [
        (volume, 115),
        (phase, 115),
    ]
    (located,) = torsos.locate(phase, neighbours=True)
    assert located.corrected and located.slices[13].height_mm == 1085 and located.slices[0].neighbours
    assert not torsos.locate(phase, each_slice=True)[0].corrected
    (fetched,) = torsos.fetch(tmp_path / "second", at="l3", out=tmp_path / "out")
    assert fetched.first_z_mm == 115 and fetched.corrected
    (row,) = csv.DictReader((tmp_path / "out/manifest.csv").read_text().splitlines())
    assert (row["z_mm"], row["corrected"]) == ("115.0", "True")
    rows = sql(torsos, "SELECT volume_id FROM archive WHERE corrected ORDER BY 1")
    assert [row["volume_id"] for row in rows] == [volume, phase, upper]
    assert {result.volume for result in torsos.review()} == {distant, other_frame}
    assert torsos.locate(tmp_path / "other") == unindexed  # a correction does not vote

    late = index_series("late")
    assert "carried over" in late.notes[0] and get_level_z(torsos, "l3")[late.volume] == 115
    undone = torsos.correct(volume, undo=True)
    assert (undone.status, undone.carried_to) == ("undone", [phase, upper, late.volume])
    assert {key: torsos.stored_location(key) for key in before} == before
    assert torsos.correct(volume, undo=True).status == "unchanged"
    assert sql(torsos, "TABLE reviews") == sql(torsos, "TABLE correction_errors") == []


def test_own_review_takes_precedence_over_a_carried_landmark(torsos, index_series):
    first, second, accepted = (index_series(name).volume for name in "abc")
    stretched = index_series("d", ImagePositionPatient=lambda index: [0, 0, 50 + 10 * index]).volume
    accepted_z = get_level_z(torsos, "l3")[accepted]
    torsos.correct(accepted, accept=True)
    torsos.correct(first, landmarks={"l3": 115})
    result = torsos.correct(second, landmarks={"l3": 100})
    assert not result.carried_to and f"volume {stretched}: its z coordinates" in result.notes[-1]
    assert [get_level_z(torsos, "l3")[key] for key in (first, second, accepted)] == [115, 100, accepted_z]

    assert torsos.correct(first, landmarks={"t12": 205}).landmarks == {"l3": 115, "t12": 205}
    result = torsos.correct(first, landmarks={"l2": 115})
    assert result.landmarks == {"l2": 115, "t12": 205} and "earlier l3" in result.notes[0]
    assert torsos.correct(first, shift="up").landmarks["l3"] == 115
    assert torsos.correct(first, shift="down").landmarks["l2"] == 115


def test_accepted_carried_landmark_is_kept_when_a_third_volume_is_corrected(torsos, index_series):
    first, accepted, third = (index_series(name).volume for name in "abc")
    torsos.correct(first, landmarks={"l3": 115})
    torsos.correct(accepted, accept=True)
    assert not torsos.correct(third, landmarks={"l3": 100}).carried_to
    assert get_level_z(torsos, "l3")[accepted] == 115


def test_corrections_survive_new_predictions_and_measure_errors(torsos, index_series, ctloc, sql, tmp_path):
    volume = index_series("scan", Manufacturer="Acme").volume
    accepted = index_series("accepted", FrameOfReferenceUID="1.4", Manufacturer="Acme").volume
    arguments = "--landmark", "l3=115", "--organ", "Liver=image:31:120", "--organ", "lungs=190:"
    assert ctloc("correct", volume, *arguments, "--phase", "arterial").status == 0
    assert ctloc("correct", accepted, "--accept").status == 0
    accepted_mm = get_heights(torsos, accepted)

    torsos.model.use("paper")
    torsos.model.apply()
    for file in (tmp_path / "scan").iterdir():
        file.touch()
    torsos.model.use("robust", apply=False)
    torsos.index(tmp_path / "scan")
    torsos.db.backup(tmp_path / "backup")
    torsos.db.restore(tmp_path / "backup", replace=True)
    assert get_heights(torsos, accepted)[::10] == pytest.approx(accepted_mm[::10], abs=0.11)
    (location,) = map(json.loads, ctloc("locate", volume, "--json").stdout.splitlines())
    assert (location["slices"][13]["height_mm"], location["phase"]) == (1085, "arterial")
    ends = {name: [*organ.values()][:3] for name, organ in location["organs"].items()}
    assert ends == {"liver": [120, 200, "whole"], "lungs": [190, 220, "partial"]}
    assert [match.volume for match in torsos.find(phase="arterial", at="l3")] == [volume]
    assert sql(torsos, "SELECT count(*) FROM organs") == [{"count": 2}] and torsos.review() == []

    rows = sql(torsos, "SELECT * FROM correction_summary WHERE name = 'l3' AND manufacturer = 'Acme'")
    assert {row["model"].partition("@")[0]: float(row["bias_mm"]) for row in rows} == pytest.approx(
        {"paper": 30, "robust": 30}, abs=8
    )
    (row,) = sql(torsos, "SELECT * FROM review_summary WHERE model IS NULL AND manufacturer = 'Acme'")
    assert (row["reviewed"], row["accepted_share"]) == (2, 0.5)
    assert list(torsos.correct(volume, organs={"lungs": None}).organs) == ["liver", "lungs"]
    assert list(torsos.stored_location(volume).organs) == ["liver"]
    torsos.forget(volume, accepted)
    assert sql(torsos, "TABLE corrections") == sql(torsos, "TABLE corrected_predictions") == []


@pytest.mark.parametrize("file_index", [3, 17, None], ids=["pixels", "middle-pixels", "position"])
def test_correction_is_not_carried_onto_changed_images(torsos, index_series, tmp_path, file_index):
    torsos.correct(index_series("scan"), landmarks={"l3": 115}, phase="arterial")
    for index, file in enumerate(sorted((tmp_path / "scan").iterdir())):
        dataset = pydicom.dcmread(file)
        if file_index is None:
            dataset.ImagePositionPatient[2] += 20
        elif index == file_index:
            dataset.PixelData = (dataset.pixel_array + 40).tobytes()
        dataset.save_as(file)
    (result,) = torsos.index(tmp_path / "scan")
    (match,) = torsos.find(at="l3")
    assert not match.corrected and match.phase != "arterial" and "correction was removed" in str(result.notes)


def test_add_promotes_the_corrected_answer(torsos, index_series, ctloc, tmp_path):
    volume = index_series("scan").volume
    assert ctloc("add", volume).status == 2
    torsos.correct(volume, landmarks={"l3": 115}, organs={"liver": (120, 200)}, phase="delayed")
    corrected_mm = get_heights(torsos, volume)
    assert [(result.status, result.volume) for result in torsos.add(volume)] == [("added", volume)]
    torsos.model.use("paper")
    torsos.model.apply()
    (location,) = torsos.locate(volume)
    assert [located.height_mm for located in location.slices] == pytest.approx(corrected_mm, abs=2)
    assert (location.corrected, location.phase, location.organs["liver"].low_z_mm) == (True, "delayed", 120)
    neighbours = torsos.locate(tmp_path / "scan", neighbours=True)[0].slices[13].neighbours
    assert (neighbours[0].volume, round(neighbours[0].position * 1700)) == (volume, 1085)
    assert "in the atlas" in ctloc("correct", volume, "--undo").stderr


def test_refused_voxel_file_can_be_corrected_and_fetched_again(torsos, tmp_path):
    make_nifti(np.full((20, 64, 64), -1000, np.int16)).to_filename(tmp_path / "air.nii")
    (refused,) = torsos.index(tmp_path / "air.nii")
    assert [result.reasons for result in torsos.review()] == [["not-located"]]
    torsos.correct(refused, landmarks={"l3": 50})
    assert get_level_z(torsos, "l3") == {refused.volume: 50}
    for z_mm in (50, 80, 80):  # the file of the first fetch has the name that the second needs
        torsos.correct(refused, landmarks={"l3": z_mm})
        assert torsos.fetch([refused], at="l3", out=tmp_path / "out")[0].ok
        (row,) = csv.DictReader((tmp_path / "out/manifest.csv").read_text().splitlines())
        assert float(row["z_mm"]) == z_mm
    torsos.correct(refused, undo=True)
    assert torsos.stored_location(refused).reason == refused.reason == ctloc_db.Reason.EMPTY


def test_invalid_corrections_change_nothing(torsos, index_series, ctloc, sql):
    volume = index_series("scan").volume
    for arguments, expected_status, expected_message in [
        ("", 2, "Specify either"),
        ("--accept --undo", 2, "Specify either"),
        ("--accept --landmark l3=100", 2, "Specify either"),
        ("--shift up --landmark l3=100", 2, "cannot be combined"),
        ("--landmark l3", 2, "l3=-328.4"),
        ("--landmark l3=100 --landmark L3=110", 2, "twice"),
        ("--landmark l7=100", 2, "nearest names"),
        ("--landmark l3=nan", 2, "finite z"),
        ("--landmark l3=14", 1, "50.0 to 220.0"),
        ("--landmark l3=image:99", 1, "InstanceNumber 99"),
        ("--landmark l3=200 --landmark t12=100", 1, "Out of order"),
        ("--landmark l3=100 --organ liver=100", 2, "two ends"),
        ("--landmark l3=100 --organ livre=100:150", 2, "liver"),
        ("--landmark l3=100 --organ liver=400:500", 1, "outside the volume"),
        ("--organ liver=100:150 --organ Liver=110:150", 2, "twice"),
        ("--organ kidney_left=100:150", 2, "all of kidneys"),
        ("--landmark l3=100 --phase sooner", 2, "portal_venous"),
    ]:
        status, _, stderr = ctloc("correct", volume, *arguments.split())
        assert status == expected_status and expected_message in stderr, arguments
    assert "no volume" in ctloc("correct", 10**30, "--accept").stderr
    assert sql(torsos, "TABLE reviews") == []
