import csv
import json
import shutil

import numpy as np
import pydicom
import pytest

from ctloc_db.errors import Reason, UsageError
from ctloc_db.imaging.volume import Header, Image, Skipped, Volume
from ctloc_db.workflows.ingest import annotated_scans
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan, list_table_scans, read_annotated_scans


def make_volume(series=1, frame="1.9", z_mm=range(0, 200, 5)):
    images = [Image(instance_uid=f"{series}.{n}", instance_number=n) for n in range(1, len(z_mm) + 1)]
    header = Header(study_uid="1.1", series_uid=str(series), frame_of_reference_uid=frame)
    return Volume("scan", None, np.array(z_mm, float), images, header, (0, 0), None, None)


def summarise_results(items):
    return [
        item.message
        if isinstance(item, Skipped)
        else {a.landmark or a.position: a.z_mm for a in item.annotations}
        for item in items
    ]


@pytest.fixture
def table(tmp_path):
    def write_table(*lines):
        (tmp_path / "table.csv").write_text("\n".join(lines))
        return tmp_path / "table.csv"

    return write_table


@pytest.fixture
def stub_directory(monkeypatch):
    def set_volumes(*volumes):
        monkeypatch.setattr(annotated_scans, "read_scans", lambda path: iter(volumes))
        return "directory"

    return set_volumes


@pytest.mark.parametrize("collection", ["corpus", "dicom"])
def test_real_landmark_tables_are_accepted(shared, collection):
    path = shared / collection / "landmarks.csv"
    expected = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        expected.setdefault((row["scan"], row["patient"]), {})[row["landmark"]] = float(row["z_mm"])
    actual = list(read_annotated_scans(landmarks=path))
    assert summarise_results(actual) == list(expected.values())
    assert [scan.patient for scan in actual] == [patient for _, patient in expected]
    assert list_table_scans(path) == [path.parent / scan for scan, _ in expected]


def test_instance_uid_and_number_resolve_to_z_mm(shared, table):
    scan = shared / "dicom" / "abdomen-5mm"
    headers = [pydicom.dcmread(path, stop_before_pixels=True) for path in scan.iterdir()]
    low, high = sorted(headers, key=lambda header: header.ImagePositionPatient[2])[5:25:19]
    path = table(
        "landmark,instance_uid,instance_number", f"L3,{low.SOPInstanceUID},", f"T12,,{high.InstanceNumber}"
    )
    (actual,) = summarise_results(read_annotated_scans(scan, landmarks=path))
    assert actual == pytest.approx({"l3": low.ImagePositionPatient[2], "t12": high.ImagePositionPatient[2]})


def test_table_reports_missing_scan_and_selects_named_scan(shared, table):
    scan = shared / "corpus" / "volumes" / "totalsegmentator-example.nii.gz"
    path = table("scan,patient,landmark,z_mm", "doe/missing,doe,l3,5", f"{scan},b,l3,222", ",b,l4,1")
    no_scan, missing, annotated = read_annotated_scans(landmarks=path)
    assert (no_scan.message, missing.reason) == ("Line 4: No scan is named", Reason.NOT_FOUND)
    assert "doe" not in missing.message
    assert list_table_scans(path) == [no_scan, path.parent / "doe/missing", scan]
    for reference in (scan, annotated.volume):
        assert summarise_results(read_annotated_scans(reference, landmarks=path)) == [{"l3": 222}]
    assert "No row" in summarise_results(read_annotated_scans("other", landmarks=path))[0]
    assert summarise_results(read_annotated_scans(scan, landmarks=table("landmark,z_mm", "l4,190"))) == [
        {"l4": 190}
    ]


def test_segmentation_with_shifted_origin_yields_landmarks(shared, tmp_path):
    volumes = shared / "corpus" / "volumes"
    mask = shutil.copy(shared / "corpus" / "totalsegmentator-example-labels.nii.gz", tmp_path)
    (actual,) = summarise_results(
        read_annotated_scans(volumes / "totalsegmentator-example.nii.gz", segmentation=mask)
    )
    assert set(actual) == {"l1", "l2", "l3", "l4", "l5", "iliac_crest", "femoral_head"}  # T11 and T12 are cut
    assert [actual["l3"], actual["iliac_crest"], actual["femoral_head"]] == pytest.approx(
        [222, 180, 56], abs=4
    )
    (skipped,) = summarise_results(read_annotated_scans(volumes / "hcc-007.nii.gz", segmentation=mask))
    assert "not made from this scan" in skipped


@pytest.mark.parametrize("system", ["LPS", "RAS"])
def test_markups_file_yields_landmarks(tmp_path, system):
    points = [
        {"label": "T12", "position": [3, 4, 150]},
        {"label": "F-2", "description": "L3", "position": [3, 4, 50.5]},
        {"label": "L4", "position": [0, 0, 0], "positionStatus": "undefined"},
        {"label": "F-4", "position": [3, 4, 10]},
    ]
    ruler = {"type": "Line", "controlPoints": [{"label": "L-1", "position": [0, 0, 0]}]}
    path = tmp_path / "points.mrk.json"
    point_list = {"type": "Fiducial", "coordinateSystem": system, "controlPoints": points}
    path.write_text(json.dumps({"markups": [point_list, ruler]}))
    message, actual = summarise_results(read_annotated_scans(make_volume(), markups=path))
    assert message.startswith("Point 4: Unknown landmark 'F-4'")
    assert actual == {"l3": 50.5, "t12": 150}


@pytest.mark.parametrize("text", ["", "[]", '{"markups": [1]}', pytest.param("[" * 100_000, id="deep")])
def test_invalid_markups_file_is_refused(tmp_path, text):
    (tmp_path / "points.json").write_text(text)
    assert (
        "not a 3D Slicer"
        in summarise_results(read_annotated_scans(make_volume(), markups=tmp_path / "points.json"))[0]
    )


def test_mapping_yields_landmarks():
    assert summarise_results(read_annotated_scans(make_volume(), landmarks={"T12": 150, 0.64: 60})) == [
        {0.64: 60, "t12": 150}
    ]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"landmarks": {"t13": 1}}, {"landmarks": {"t12": None}}, {"landmarks": "a", "markups": "b"}],
)
def test_invalid_arguments_raise_immediately(arguments):
    with pytest.raises(UsageError):
        read_annotated_scans(make_volume(), **arguments)


def test_outlier_skips_row_and_shifted_frame_skips_scan(table):
    path = table("landmark,z_mm", "t12,150", "l1,1200", "l3,50")
    assert summarise_results(read_annotated_scans(make_volume(), landmarks=path)) == [
        "Line 3: l1 (z = 1200 mm) lies outside the scan, which runs from z = 0 to 195 mm",
        {"l3": 50, "t12": 150},
    ]
    (skipped,) = summarise_results(
        read_annotated_scans(make_volume(), landmarks={"t12": 250, "l2": 185, "l3": 150})
    )
    assert skipped.startswith("t12 (z = 250 mm) lies outside")


def test_rows_with_missing_or_conflicting_slice_are_skipped(table):
    path = table("landmark,z_mm,instance_number", "l4,,999", "l3,50,11", "l2,85,3")
    missing, conflicting, actual = summarise_results(read_annotated_scans(make_volume(), landmarks=path))
    assert missing == "Line 2: The scan has no slice with this instance number"
    assert "different slices" in conflicting
    assert actual == {"l3": 50}


def test_scan_with_two_patients_is_refused(table):
    path = table("patient,landmark,z_mm", "ann,l3,50", "bob,t12,150")
    assert summarise_results(read_annotated_scans(make_volume(), landmarks=path)) == [
        "Line 2: The rows of this scan name more than one patient"
    ]


def test_phases_share_annotations_within_their_range(stub_directory):
    scan = stub_directory(
        make_volume(1), make_volume(2, z_mm=range(100, 200)), make_volume(3, z_mm=range(500, 600))
    )
    results = list(read_annotated_scans(scan, landmarks={"t12": 150, "l3": 50}))
    assert [type(item) for item in results] == [AnnotatedScan, AnnotatedScan, Skipped]


def test_unrelated_volumes_require_instance_uids(stub_directory, table):
    scan = stub_directory(make_volume(1, "8"), make_volume(2, "9"), make_volume(3, None))
    (skipped,) = read_annotated_scans(scan, landmarks={"t12": 150})
    assert skipped.reason == Reason.SEVERAL_VOLUMES
    results = list(read_annotated_scans(scan, landmarks=table("landmark,instance_uid", "t12,2.3", "t12,3.9")))
    assert [item.volume.header.series_uid for item in results] == ["2", "3"]
    assert summarise_results(results) == [{"t12": 10}, {"t12": 40}]


def test_ambiguous_instance_number_is_refused(stub_directory, table):
    scan = stub_directory(make_volume(1), make_volume(2, z_mm=range(200)))
    results = summarise_results(
        read_annotated_scans(scan, landmarks=table("landmark,instance_number", "t12,30"))
    )
    assert results[0].startswith("Line 2: Several slices")
