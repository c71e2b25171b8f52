import csv
import json

import pytest

from ctloc_db import UsageError
from ctloc_db.anatomy.organs import OrganLabel
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan, read_annotated_scans
from ctloc_db.workflows.models.atlas_sample import list_atlas_volumes, load_feature_scans, load_pixel_scans

ORGAN_LABELS_QUERY = "SELECT organ, low_z_mm, high_z_mm FROM organ_labels ORDER BY volume_id, organ"


@pytest.fixture
def organs(cohort, tmp_path):
    """Writes an organ table, whose rows begin with a scan's number in the cohort."""

    def write_table(*rows):
        path = tmp_path / f"organs-{len(list(tmp_path.iterdir()))}.csv"
        lines = (f"{cohort.parent}/scan-{row[0]}.nii{row[1:]}" for row in rows)
        path.write_text("\n".join(["scan,organ,low_z_mm,high_z_mm", *lines]))
        return path

    return write_table


def read_organ_labels(sql, client):
    return [tuple(row.values()) for row in sql(client, ORGAN_LABELS_QUERY)]


def test_organ_labels_are_stored_loaded_and_deleted_with_volume(
    empty_client, write_cohort_table, organs, sql
):
    client, table = empty_client, write_cohort_table({0: "a", 1: "b"})
    first, _ = client.add(landmarks=table, organs=organs("0,liver,20,110", "0,lungs,90,"))
    labels = [{"liver": OrganLabel(20, 110), "lungs": OrganLabel(90, None)}, {}]
    assert [scan.organs for scan in load_pixel_scans(client._context)] == labels
    feature_scans = load_feature_scans(
        client._context, PolarDescriptor(), list_atlas_volumes(client._context, False)
    )
    assert [scan.organs for scan in feature_scans] == labels

    assert {result.status for result in client.add(landmarks=table)} == {"unchanged"}
    updated_table = organs("0,liver,25,110", "1,kidneys,,60")
    for status in ("updated", "unchanged"):
        assert [result.status for result in client.add(organs=updated_table)] == [status] * 2
    assert read_organ_labels(sql, client) == [("liver", 25, 110), ("lungs", 90, None), ("kidneys", None, 60)]
    assert [result.status for result in client.add(first.volume, organs=organs("0,lungs,95,"))] == ["updated"]
    client.forget(first.volume)
    assert read_organ_labels(sql, client) == [("kidneys", None, 60)]


@pytest.mark.parametrize("queue", [False, True])
def test_organ_table_updates_existing_atlas_scans(empty_client, write_cohort_table, organs, sql, queue):
    empty_client.add(landmarks=write_cohort_table({0: "a"}))
    organ_table = organs("0,liver,20,110", "1,lungs,90,")
    assert (
        len(empty_client.add(landmarks=write_cohort_table({1: "b", 2: "c"}), organs=organ_table, queue=queue))
        == 3
    )
    if queue:
        empty_client.worker(until_idle=True)
        assert {job.state for job in empty_client.jobs.list()} == {"done"}
    assert read_organ_labels(sql, empty_client) == [("liver", 20, 110), ("lungs", 90, None)]


def test_invalid_row_skips_only_its_organ(empty_client, write_cohort_table, organs, sql, ctloc, tmp_path):
    table = organs(
        *("0,liver,20,110", "0,Doe^Jane,20,110", "0,lungs,110,20", "0,lungs,-900,", "0,lungs,x,"),
        *("0,kidneys,,60", "0,kidneys,,70", "1,liver,20,110"),
    )
    status, stdout, _ = ctloc("add", "--landmarks", write_cohort_table({0: "a"}), "--organs", table, "--json")
    messages = sorted(json.loads(line)["message"] or "" for line in stdout.splitlines())
    causes = ["", "", "An organ name has", "headwards", "outside", "not a number", "other ends"]
    assert all(cause in message for cause, message in zip(causes, messages, strict=True))
    assert (
        status == 1
        and "Doe" not in stdout
        and read_organ_labels(sql, empty_client) == [("liver", 20, 110)] * 2
    )
    (result,) = empty_client.add(landmarks=write_cohort_table({2: "c"}), organs=tmp_path / "none.csv")
    assert result.reason == "not-found" and len(empty_client.volumes()) == 2
    with pytest.raises(UsageError, match="--landmarks"):
        empty_client.evaluate(organs=table)


def test_spreadsheet_table_without_scan_column_requires_scan(cohort, tmp_path):
    table = tmp_path / "organs.csv"
    table.write_text("My organs\r\nOrgan;Lowest z (mm);Highest z (mm)\r\nLiver;20,5;110\r\nlung;90;\r\n")
    (scan,) = read_annotated_scans(cohort.parent / "scan-0.nii", landmarks={"t12": 20}, organs=table)
    assert scan.organs == {"liver": OrganLabel(20.5, 110), "lungs": OrganLabel(90, None)}
    (skipped,) = read_annotated_scans(organs=table)
    assert "no scan column" in skipped.message


def test_table_merges_a_pair_and_rejects_one_side(cohort, tmp_path):
    table = tmp_path / "organs.csv"
    rows = "kidney_left,20,90\nKidney_R,10,80\nParotid_L,100,130\nthyroid,100,118"
    table.write_text(f"organ,low_z_mm,high_z_mm\n{rows}")
    invalid_row, scan = read_annotated_scans(cohort.parent / "scan-0.nii", organs=table)
    assert scan.organs == {"kidneys": OrganLabel(10, 90), "thyroid": OrganLabel(100, 118)}
    assert invalid_row.message.startswith("Line 4: The table gives only one side of the parotids")


def test_totalsegmentator_masks_match_corpus_labels(shared):
    corpus, name = shared / "corpus", "volumes/totalsegmentator-example.nii.gz"
    (scan,) = read_annotated_scans(
        corpus / name, segmentation=corpus / "totalsegmentator-example-labels.nii.gz"
    )
    rows = [row for row in csv.reader((corpus / "organs.csv").read_text().splitlines()) if row[0] == name]
    assert isinstance(scan, AnnotatedScan) and len(rows) == 3 and {"spleen", "stomach"} < scan.organs.keys()
    for _, organ, *ends in rows:
        expected = [float(end) if end else None for end in ends]
        assert list(vars(scan.organs[organ]).values()) == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("marker", ["#N/A", "NaN", "n/a", "NA", "null", "-", "#REF!", "#NV", "<NA>", "inf"])
def test_missing_value_marker_is_invalid_organ_end(marker, cohort, tmp_path):
    table = tmp_path / "organs.csv"
    table.write_text(f"low_z_mm,high_z_mm,organ\n{marker},110,liver\n90,{marker},lungs\n,60,kidneys\n")
    *invalid_rows, scan = read_annotated_scans(
        cohort.parent / "scan-0.nii", landmarks={"t12": 20}, organs=table
    )
    assert scan.organs == {"kidneys": OrganLabel(None, 60)}
    assert [row.message.split(" is not")[0] for row in invalid_rows] == [
        "Line 2: low_z_mm",
        "Line 3: high_z_mm",
    ]


def test_spreadsheet_error_is_not_patient_id_or_comment(cohort, tmp_path):
    table = tmp_path / "landmarks.csv"
    table.write_text(f"scan,patient,landmark,z_mm\n{cohort.parent}/scan-0.nii,#REF!,t12,20\n#N/A,a,t8,125\n")
    invalid_row, scan = read_annotated_scans(landmarks=table)
    assert scan.patient is None and invalid_row.message == "Line 3: No scan is named"
