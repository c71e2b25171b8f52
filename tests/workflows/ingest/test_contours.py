"""Organ labels from RTSTRUCT and SEG files."""

import json

import numpy as np
import pydicom
import pytest
from pydicom import uid

from ctloc_db import UsageError
from ctloc_db.anatomy.annotation_files.totalsegmentator import VERSION_2_NAMES
from ctloc_db.anatomy.organ_parts import OrganPart, find_organ_part
from ctloc_db.workflows.ingest.annotated_scans import read_annotated_scans
from ctloc_db.workflows.jobs.watch_directory import WatchedDirectory
from tests.support.contours import read_series, write_rtstruct, write_seg
from tests.support.ingestion import query_rows, write_phantom_series
from tests.support.phantom import make_nifti, make_phantom, write_series


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """30 slices from z = 0 to 145. A frame of 61 x 61 bits does not end on a byte boundary."""
    write_series(directory := tmp_path_factory.mktemp("ct"), make_phantom(30, 61))
    return directory


def get_ends(annotated_scan):
    return {organ: (label.low_z_mm, label.high_z_mm) for organ, label in annotated_scan.organs.items()}


def read_stored_labels(client):
    return query_rows(client, "SELECT organ, low_z_mm, high_z_mm FROM organ_labels ORDER BY organ")


def test_structure_set_labels_whole_organs_and_reports_every_other_roi(scan, tmp_path):
    used = {
        "Heart": [1, *range(10, 21, 2)],  # on every second slice, and a stray contour
        "Lung_L": range(8, 30),
        "Lt Parotid": range(20, 26),
        "Parotid_R": range(21, 28),
        "Lung_R": range(6, 28),
        "Milz (ö)": range(5),
    }
    left = {
        "no organ": ["BODY", "GTV", "PTV_70", "Lungs-GTV", "CouchSurface", "Ring1", "Heart_PRV5", "Prostate"],
        "only one side": ["Kidney_L"],
        "too short": ["SpinalCord"],
        "partial": ["Liver~"],
        "perhaps pancreas": ["Pancrease"],
        "unknown name": ["Magen"],
        "excluded": ["Thyroid"],
    }
    rois = used | {name: range(2, 28) for names in left.values() for name in names} | {"Bladder": []}
    path = write_rtstruct(tmp_path / "rs.dcm", read_series(scan), rois, {"Prostate": "CTV"})
    roi_map = ["milz (Ö)=spleen", "Thyroid=", "Herz=heart"]
    (result,) = read_annotated_scans(scan, segmentation=path, roi_map=roi_map)
    expected = {"heart": (50, 100), "lungs": (30, None), "parotids": (100, 135), "spleen": (None, 20)}
    assert get_ends(result) == expected and not result.annotations
    assert all(name in result.notes[0] for name in used) and result.notes[-1] == "No ROI is named Herz"
    for cause, names in (left | {"empty": ["Bladder"]}).items():
        assert any(note.startswith(f"Left {', '.join(names)} (") and cause in note for note in result.notes)

    (result,) = read_annotated_scans(scan, segmentation=path, roi_map={"Kidney_L": "kidneys"})
    assert get_ends(result)["kidneys"] == (10, 135)


def test_contour_has_no_end_where_its_planes_run_out(scan, tmp_path):
    rois = {"BODY": range(20), "Liver": range(8, 20), "Spleen": range(1, 12, 2), "Heart": range(1, 19)}
    path = write_rtstruct(tmp_path / "rs.dcm", read_series(scan)[:20], rois)
    (result,) = read_annotated_scans(scan, segmentation=path)
    assert get_ends(result) == {"liver": (40, None), "spleen": (None, 55), "heart": (5, 90)}


def test_collinear_contour_is_ignored(scan, tmp_path):
    path = write_rtstruct(tmp_path / "rs.dcm", read_series(scan), {"Heart": range(5, 15)})
    dataset = pydicom.dcmread(path)
    # In a tilted plane, rounding gives these points a small area with an arbitrary normal.
    points = [43.3, 7.08, 70, 43.3, 8.057, 70.293, 43.3, 9.034, 70.587]
    dataset.ROIContourSequence[0].ContourSequence[0].ContourData = points
    dataset.save_as(path)
    (result,) = read_annotated_scans(scan, segmentation=path)
    assert get_ends(result) == {"heart": (25, 65)}


def test_structure_set_must_match_the_scan(scan, tmp_path):
    series, rois = read_series(scan), {"Heart": range(5, 15)}
    path = write_rtstruct(tmp_path / "rs.dcm", series, rois)
    same_frame = {"FrameOfReferenceUID": series[0].FrameOfReferenceUID}
    write_series(tmp_path / "same", make_phantom(30), **same_frame)
    write_series(tmp_path / "longer", make_phantom(40), **same_frame)
    write_series(tmp_path / "other", make_phantom(30))
    make_nifti(make_phantom(30)).to_filename(tmp_path / "ct.nii")
    (tmp_path / "truncated.dcm").write_bytes(path.read_bytes()[:-1500])
    for scan_path, segmentation, message in (
        (tmp_path / "other", path, "frames of reference differ"),
        (
            scan,
            write_rtstruct(tmp_path / "a.dcm", series, rois, frame_uid="1.2"),
            "frames of reference differ",
        ),
        (tmp_path / "longer", path, "another series"),
        (tmp_path / "ct.nii", path, "needs its DICOM series"),
        (scan, tmp_path / "truncated.dcm", "truncated"),
        (scan, series[0].filename, "neither RTSTRUCT nor SEG"),
    ):
        assert message in list(read_annotated_scans(scan_path, segmentation=segmentation))[-1].message
    (result,) = read_annotated_scans(tmp_path / "same", segmentation=path)
    assert get_ends(result) == {"heart": (25, 70)}


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.DeflatedExplicitVRLittleEndian),
    ],
)
def test_seg_labels_organs(scan, tmp_path, kind, syntax):
    labels = np.zeros((30, 61, 61), np.uint8)
    labels[4:14, 30:40, 10:20], labels[6:16, 30:40, 40:50] = 1, 2
    labels[20:, 20:30, 20:30], labels[8:20, :10, 10:20], labels[2:9, 45:55, 20:30] = 3, 4, 5
    segments = ["Kidney,Right", "Kidney,Left", "Heart", "Liver", "Tumor"]
    path = write_seg(tmp_path / "seg.dcm", read_series(scan), labels, segments, kind, syntax)
    (result,) = read_annotated_scans(scan, segmentation=path)
    assert get_ends(result) == {"kidneys": (20, 75), "heart": (100, None)}
    assert result.notes[0].startswith("Used Kidney right + Kidney left as kidneys")
    assert "Left Liver (cut by the side of the image)" in result.notes


def test_every_totalsegmentator_class_is_an_organ_a_vertebra_or_a_cyst():
    others = {name for name in VERSION_2_NAMES.values() if not find_organ_part(name)}
    assert {name.rpartition("_")[0] for name in others} == {"vertebrae", "kidney_cyst"}
    for name in ("Lung_L", "LUNGL", "lt lung", "LungLeft", "Lung (L)"):
        assert find_organ_part(name) == OrganPart("lungs", "left")
    assert find_organ_part("Lung_RLL") == find_organ_part("lung_lower_lobe_right")
    assert (
        find_organ_part("left 12th rib") == find_organ_part("Twelfth rib left") == find_organ_part("Rib12_L")
    )


def test_command_adds_and_replaces_labels(phantoms, ctloc, tmp_path):
    series = read_series(directory := write_phantom_series(tmp_path / "ct", 1, slices=20))
    path = write_rtstruct(directory / "rs.dcm", series, {"Herz": range(3, 12), "GTV": range(4, 8)})
    status, stdout, _ = ctloc("add", directory, "--segmentation", path, "--json")
    result = json.loads(stdout)
    assert status == 1 and "Herz" not in result["message"] and "Left Herz" in result["notes"][0]
    for roi_map in ("Herz", "Herz=hart", "Herz=ptv", "GTV=heart"):
        assert ctloc("add", directory, "--segmentation", path, "--map", roi_map)[0] == 2
    status, stdout, _ = ctloc("add", "--segmentation", path, "--map", "Herz=My pump")
    assert status == 0 and "added" in stdout and "Used Herz as my_pump; Left GTV" in stdout

    path = write_rtstruct(tmp_path / "rs.dcm", series, {"MyPump": range(5, 20), "Milz": range(1, 9)})
    phantoms.add(segmentation=path, map={"Milz": "spleen"}, queue=True)
    phantoms.worker(until_idle=True)
    assert read_stored_labels(phantoms) == [("my_pump", 25, None), ("spleen", 5, 40)]
    with pytest.raises(UsageError, match="segmentation"):
        phantoms.add(directory, landmarks={"t12": 20}, map={"Milz": "spleen"})


def test_worker_uses_structure_sets_only_on_request(phantoms, tmp_path):
    series = read_series(write_phantom_series(tmp_path / "study/ct", 1))
    write_rtstruct(tmp_path / "study/a.dcm", series, {"Herz": range(3, 10)})
    for rtstruct_map, expected in ((None, []), ({"Herz": "heart"}, [("heart", 15, 45)])):
        assert WatchedDirectory(phantoms._context, tmp_path, 0, rtstruct_map).poll_changes() == 1
        phantoms.worker(until_idle=True)
        assert read_stored_labels(phantoms) == expected
    assert {job.state for job in phantoms.jobs.list()} == {"done"}

    new_series = read_series(write_phantom_series(tmp_path / "new/ct", 2))
    write_rtstruct(tmp_path / "new/a.dcm", new_series, {"Liver": range(1, 11)})
    write_rtstruct(tmp_path / "later.dcm", series, {"Spleen": range(2, 9)})
    WatchedDirectory(phantoms._context, tmp_path, 0, rtstruct_map).poll_changes()
    phantoms.worker(until_idle=True)
    assert read_stored_labels(phantoms) == [*expected, ("liver", 5, 50), ("spleen", 10, 40)]
    assert {(job.state, job.attempts) for job in phantoms.jobs.list()} == {("done", 1)}
    with pytest.raises(UsageError, match="--watch"):
        phantoms.worker(rtstruct=True, until_idle=True)
