import csv
import io
import json
import shutil
from datetime import date

import numpy as np
import psycopg
import pytest

import ctloc_db
from ctloc_db.series_metadata import SeriesMetadata
from ctloc_db.store import details
from tests.support.ingestion import get_statuses, query_rows, write_phantom_series
from tests.support.orthanc import run_orthanc
from tests.support.phantom import make_datasets, make_nifti, make_phantom, save_datasets

WHOLE_BODY = (0, 1)
TAGS = {
    "PatientID": "4711",
    "StudyDate": "19990123",
    "StudyTime": "0815",
    "SeriesNumber": 3,
    "AcquisitionNumber": 2,
    "SeriesDescription": "Secret Müller",
    "SpecificCharacterSet": "ISO_IR 100",
    "ContrastBolusAgent": "Secret iohexol",
    "ConvolutionKernel": "B30f",
    "SliceThickness": 5,
    "AccessionNumber": "Accession7",
    "InstanceNumber": lambda index: 40 - index,
}


def get_volume_ids(matches):
    return [match.volume for match in matches]


def dump_tables(client, role=None):
    """Returns the contents of every table and view that `role` can read, as text."""
    with psycopg.connect(client.url) as connection:
        connection.execute(f"SET ROLE {role or 'NONE'}")
        tables_query = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'ctloc'"
        return str(
            [
                connection.execute(f"TABLE ctloc.{name}").fetchall()
                for (name,) in connection.execute(tables_query)
            ]
        )


def test_find_outputs_series_metadata_and_requested_tags(phantoms, ctloc, tmp_path):
    (stored,) = phantoms.index(write_phantom_series(tmp_path / "scan", **TAGS))
    arguments = "find", "--patient", "4711", "--tag", "AccessionNumber", "--tag", "ImageType", "--tag", "KVP"
    (row,) = csv.DictReader(io.StringIO(ctloc(*arguments, "--csv").stdout))
    expected = {
        **{"study_date": "1999-01-23", "series_description": "Secret Müller", "slice_thickness_mm": "5.0"},
        **{"kernel": "B30f", "contrast_agent": "Secret iohexol", "derived": "False"},
        **{"series_number": "3", "acquisition_number": "2"},
        **{"first_instance_number": "40", "last_instance_number": "29"},
        **{"AccessionNumber": "Accession7", "ImageType": "ORIGINAL\\PRIMARY\\AXIAL", "KVP": ""},
    }
    assert {name: row[name] for name in expected} == expected
    assert json.loads(ctloc(*arguments, "--json").stdout)["AccessionNumber"] == "Accession7"
    assert "±" in ctloc("find", "--at", "0.615", "--patient", "4711").stdout
    assert "Accession7" not in dump_tables(phantoms)
    assert "Secret" not in dump_tables(phantoms, "ctloc_reader")

    shutil.rmtree(tmp_path / "scan")
    status, stdout, stderr = ctloc(*arguments, "--json")
    assert (status, json.loads(stdout)["AccessionNumber"]) == (1, None) and "could not be read" in stderr
    assert "Secret" in dump_tables(phantoms)
    phantoms.forget(stored.volume)
    assert "Secret" not in dump_tables(phantoms)


@pytest.mark.parametrize("charset", ["ISO_IR 192", "ISO_IR 144"])
def test_description_is_decoded_and_invalid_values_are_absent(phantoms, tmp_path, charset):
    tags = {"SpecificCharacterSet": charset, "SeriesDescription": "Грудь", "PatientID": "a"}
    with pytest.warns(UserWarning):
        phantoms.index(
            write_phantom_series(tmp_path / "scan", **tags, StudyDate="19991345", StudyTime="noon")
        )
    (match,) = phantoms.find(patient="a")
    assert (match.series_description, match.study_date) == ("Грудь", None)


def test_phases_of_one_series_give_separate_rows(phantoms, tmp_path):
    tags = {"SeriesInstanceUID": "1.2", "StudyInstanceUID": "1.1", "PatientID": "a"}
    for phase in (1, 2):
        save_datasets(
            tmp_path, make_datasets(make_phantom(seed=phase), **tags, AcquisitionNumber=phase), f"{phase}-"
        )
    phantoms.index(tmp_path)
    assert sorted(match.acquisition_number for match in phantoms.find(patient="a")) == [1, 2]


def test_reindexing_restores_missing_metadata(phantoms, ctloc, tmp_path):
    (stored,) = phantoms.index(write_phantom_series(tmp_path / "scan", **TAGS))
    query_rows(phantoms, "DELETE FROM details")
    arguments = "find", "--patient", "4711", "--since", "1999-01-23", "--json"
    status, stdout, stderr = ctloc(*arguments)
    assert (status, stdout) == (0, "") and "not known: 1" in stderr
    assert phantoms.count_unjudged(patient="4711", best_per_study=True)["unranked"] == 1
    assert get_statuses(phantoms.index(tmp_path / "scan")) == ["unchanged"]
    phantoms.add(stored.volume, landmarks={0.6: 0.0, 0.632: 55.0})
    status, stdout, stderr = ctloc(*arguments)
    assert (json.loads(stdout)["first_instance_number"], stderr) == (40, "")


@pytest.mark.parametrize("protocol", ["dicomweb", "dicom"])
def test_server_volumes_have_same_metadata_as_files(phantoms, tmp_path, protocol):
    permissions = {f"DicomAlwaysAllow{operation}": True for operation in ("Find", "Get")}
    with run_orthanc(tmp_path, DicomServerEnabled=protocol == "dicom", **permissions) as orthanc:
        orthanc.upload(make_datasets(make_phantom(), **TAGS))
        phantoms.index(getattr(orthanc, protocol))
        (match,) = phantoms.find(patient="4711", tags="AccessionNumber")
    assert (match.study_date, match.series_description, match.kernel) == (
        "1999-01-23",
        "Secret Müller",
        "B30f",
    )
    assert (match.contrast_agent, match.series_number, match.first_instance_number) == (
        "Secret iohexol",
        3,
        40,
    )
    assert match.tags == {"AccessionNumber": "Accession7"}


def test_volumes_command_lists_local_volumes_first(client, ctloc, tmp_path):
    client.add(write_phantom_series(tmp_path / "scan"), landmarks={0.6: 0.0, 0.632: 55.0})
    _, stdout, stderr = ctloc("volumes")
    assert len(stdout.splitlines()) == 2 and "starter atlas" in stderr
    _, local_line, starter_line, *_ = ctloc("volumes", "--role", "atlas").stdout.splitlines()
    assert local_line.endswith("scan") and "starter" in starter_line


def test_import_reports_added_volumes(phantoms, database_url, ctloc, monkeypatch, tmp_path):
    phantoms.model.export(tmp_path / "atlas.npz")
    monkeypatch.setenv("CTLOC_DATABASE_URL", database_url)
    monkeypatch.setenv("CTLOC_STARTER", "0")
    first_output, second_output = (ctloc("model", "import", tmp_path / "atlas.npz").stdout for _ in range(2))
    assert (
        "volumes: 3." in first_output
        and first_output.count("abdomen") == 3
        and "volumes: 0." in second_output
    )


def test_voxel_file_has_no_tags(phantoms, tmp_path):
    make_nifti(make_phantom()).to_filename(tmp_path / "scan.nii")
    (stored,) = phantoms.index(tmp_path / "scan.nii")
    (match,) = phantoms.find(touches=WHOLE_BODY, after=stored.volume - 1, tags="AccessionNumber")
    assert (match.tags, match.tags_error, match.first_instance_number) == (
        {"AccessionNumber": None},
        None,
        None,
    )


def test_patient_filter_includes_volumes_without_positions(empty_client, store_volume):
    volume_ids = [
        store_volume(np.arange(1050, 1300, 5), patient="a"),
        store_volume(np.full(9, np.nan), np.arange(9), patient="a"),
    ]
    store_volume(np.arange(1050, 1300, 5), patient="b")
    assert [(match.volume, match.slice_count) for match in empty_client.find(patient="a")] == [
        (volume_ids[0], 50),
        (volume_ids[1], 9),
    ]


def test_filters_and_best_per_study_match_brute_force(empty_client, store_volume, ctloc, monkeypatch):
    monkeypatch.setattr("ctloc_db.workflows.search.find._PAGE_SIZE", 7)
    rng, attributes = np.random.default_rng(0), {}

    def choose_value(*values):
        return values[rng.integers(len(values))]

    for _ in range(60):
        study = choose_value("a", "b"), choose_value(None, *"123456")
        low, thickness, year = (
            choose_value(1050, 1050, 1200),
            choose_value(1, 3, 5, None),
            choose_value(2001, 2002, 2003, None),
        )
        kernel, derived, is_small_view = (
            choose_value("B30f", "LUNG", "Br59d"),
            choose_value(False, True),
            choose_value(False, True),
        )
        fields = {"patient": study[0], "study_uid": study[1], "slice_thickness_mm": thickness}
        volume = store_volume(np.arange(low, low + 150, 10), **fields)
        with empty_client._context.database.transaction() as connection:
            tags = SeriesMetadata(study_date=year and date(year, 1, 1), kernel=kernel, derived=derived)
            details.write_metadata(connection, volume, tags, range(15))
            connection.execute("UPDATE volumes SET small_view = %s WHERE id = %s", [is_small_view, volume])
        if low == 1050:
            rank = derived, is_small_view, kernel != "B30f", thickness or 99, volume
            attributes[volume] = (study if study[1] else volume), thickness, year, rank
    filters = {"covers": "t12:l3", "max_thickness_mm": 3, "since": "2002-01-01", "until": date(2003, 1, 1)}
    candidate_ids = [
        volume_id
        for volume_id, (_, thickness, year, _) in attributes.items()
        if (thickness or 0) <= 3 and year != 2001
    ]
    matching_ids = [
        volume_id for volume_id in candidate_ids if attributes[volume_id][1] and attributes[volume_id][2]
    ]
    assert get_volume_ids(empty_client.find(**filters)) == matching_ids != []
    assert empty_client.count_unjudged(**filters)["untagged"] == len(candidate_ids) - len(matching_ids) > 0
    arguments = "--covers", "t12:l3", "--max-thickness", 3, "--since", "2002-01-01", "--until", "2003-01-01"
    searched_ids = {volume_id for volume_id in candidate_ids if volume_id < matching_ids[-2]}
    stderr = ctloc("find", *arguments, "--limit", len(matching_ids) - 1).stderr
    assert f"stopped at volume {matching_ids[-2]}," in stderr
    assert f"is not known: {len(searched_ids - set(matching_ids))}." in stderr
    for options, volume_ids in ((filters, matching_ids), ({"covers": "t12:l3"}, list(attributes))):
        best_ids = [
            volume_id
            for volume_id in volume_ids
            if attributes[volume_id][3]
            == min(
                attributes[other_id][3]
                for other_id in volume_ids
                if attributes[other_id][0] == attributes[volume_id][0]
            )
        ]
        assert get_volume_ids(empty_client.find(**options, best_per_study=True)) == best_ids
        assert (
            get_volume_ids(empty_client.find(**options, best_per_study=True, after=best_ids[0], limit=3))
            == best_ids[1:4]
        )
    assert len(best_ids) < len(attributes)


def test_is_sharp_recognises_vendor_kernel_names(empty_client):
    sharp = ["BONEPLUS", "LUNG", "B70f", "Bl57d\\3", "I50f", "FC51", "FC30", "YB", "L"]
    soft = ["STANDARD", "SOFT", "B31f", "Br40d\\3", "FC08", "FC13", "B", "C", "UB"]
    query = "SELECT kernel FROM unnest(%s::text[]) AS kernel WHERE is_sharp(kernel)"
    assert [kernel for (kernel,) in query_rows(empty_client, query, sharp + soft)] == sharp


@pytest.mark.parametrize(
    "options",
    [
        *({"max_thickness_mm": value} for value in (0, float("nan"), "3")),
        *({"tags": value} for value in ("accession", "PixelData", [""], [5])),
        {"since": "yesterday"},
        {"since": "2002-01-01", "until": "2001-01-01"},
    ],
)
def test_invalid_filter_raises_usage_error(empty_template, options):
    with ctloc_db.connect(empty_template, starter=False) as client, pytest.raises(ctloc_db.UsageError):
        client.find("chest", **options)
