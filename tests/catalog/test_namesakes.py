"""One id for several people, and several ids for one person."""

import io
import json
from dataclasses import replace

import pytest

from ctloc_db import CtlocError, Reason
from tests.support.ingestion import (
    LANDMARKS,
    fetch_files,
    find_patient_volumes,
    get_statuses,
    query_rows,
    read_file_set,
    receive_series,
    write_patient_table,
    write_phantom_series,
)
from tests.support.phantom import make_nifti, make_phantom

JANE = {"PatientName": "Doe^Jane", "PatientBirthDate": "19600102", "PatientSex": "F"}
JOHN = {"PatientName": "Roe^John", "PatientBirthDate": "19750304", "PatientSex": "M"}


def write_scan(directory, seed, **tags):
    return write_phantom_series(
        directory / str(seed), seed, **{"PatientID": "1", "StudyDate": f"200{seed}0101"} | tags
    )


def index_scans(client, directory, *tag_sets):
    return [client.index(write_scan(directory, seed, **tags))[0].volume for seed, tags in enumerate(tag_sets)]


def get_patient_hashes(client, volume_ids):
    patients = {volume.volume: volume.patient for volume in client.volumes()}
    return [patients[volume_id] for volume_id in volume_ids]


@pytest.mark.parametrize("order", [1, -1])
def test_two_people_with_one_id_are_two_patients(phantoms, sql, tmp_path, order):
    first, second = [JANE, JOHN][::order]
    ids = index_scans(phantoms, tmp_path, first, second, first, second)
    hashes = get_patient_hashes(phantoms, ids)
    assert hashes[0] == hashes[2] != hashes[1] == hashes[3]
    assert (find_patient_volumes(phantoms, hashes[0]), find_patient_volumes(phantoms, hashes[1])) == (
        ids[::2],
        ids[1::2],
    )
    assert [prior.volume for prior in phantoms.priors(ids[3])] == [ids[1]]
    assert [row["volume_id"] for row in sql(phantoms, f"SELECT * FROM priors({ids[3]})")] == [ids[1]]
    assert [prior.volume for prior in phantoms.priors(write_scan(tmp_path, 5, **second))] == [ids[3], ids[1]]
    for call in (lambda: find_patient_volumes(phantoms, "1"), lambda: phantoms.forget(patient="1")):
        with pytest.raises(CtlocError, match=f"2 patients have this id.*{hashes[1]}"):
            call()
    assert get_statuses(phantoms.index(tmp_path / "0", tmp_path / "1")) == ["unchanged"] * 2
    forgotten = phantoms.forget(ids[0], whole_patient=True)
    assert (forgotten.volumes, forgotten.namesakes) == (ids[::2], ids[1::2])
    assert find_patient_volumes(phantoms, "1") == ids[1::2]


@pytest.mark.parametrize(
    ("changes", "is_same_person"),
    [
        ({"PatientName": "Smith^Jane"}, True),
        ({"PatientName": "Doe^James", "PatientSex": "M"}, True),
        ({"PatientName": "JANE DOE", "PatientBirthDate": "19600201", "PatientSex": "M"}, True),
        ({"PatientName": "Anonymous", "PatientBirthDate": "19000101", "PatientSex": "O"}, True),
        (dict.fromkeys(JANE), True),
        ({"PatientName": "Roe^Joan", "PatientBirthDate": "19750304"}, False),
        (JOHN | {"PatientBirthDate": None}, False),
    ],
)
def test_corrected_demographics_do_not_split_patient(phantoms, tmp_path, changes, is_same_person):
    hashes = get_patient_hashes(phantoms, index_scans(phantoms, tmp_path, JANE, JANE | changes))
    assert (hashes[0] == hashes[1]) == is_same_person


def test_scan_without_demographics_joins_neither_of_two_people(phantoms, tmp_path):
    ids = index_scans(phantoms, tmp_path, JANE, JOHN, {}, {})
    hashes = get_patient_hashes(phantoms, ids)
    assert len(set(hashes)) == 3 and hashes[2] == hashes[3]


def test_reindexing_separates_patients_stored_without_demographics(phantoms, tmp_path):
    ids = index_scans(phantoms, tmp_path, JANE, JOHN)
    query_rows(
        phantoms, "UPDATE volumes SET patient = header_patient, resolved_patient = NULL, demographics = NULL"
    )
    assert get_statuses(phantoms.index(tmp_path / "0", tmp_path / "1")) == ["unchanged", "updated"]
    assert len(set(get_patient_hashes(phantoms, ids))) == 2


def test_atlas_separates_two_people_with_one_id(phantoms, tmp_path):
    jane, john = (
        phantoms.add(write_scan(tmp_path, seed, **tags), landmarks=LANDMARKS)[0].volume
        for seed, tags in enumerate([JANE, JOHN])
    )
    assert phantoms.forget(john, whole_patient=True).volumes == [john]
    assert find_patient_volumes(phantoms, "1") == [jane]


def test_forget_keeps_received_files_of_namesake(phantoms, tmp_path):
    inbox = tmp_path / "inbox"
    (jane,) = receive_series(phantoms, inbox, write_scan(tmp_path, 0, **JANE))
    receive_series(phantoms, inbox, write_scan(tmp_path, 1, **JOHN))
    receive_series(phantoms, inbox, write_scan(tmp_path, 2, ImageType=["LOCALIZER"], **JOHN))
    phantoms.forget(jane, whole_patient=True)
    assert read_file_set(inbox) == read_file_set(tmp_path / "1") | read_file_set(tmp_path / "2")


def test_demographics_are_not_stored_as_text(phantoms, tmp_path):
    index_scans(phantoms, tmp_path, JANE, JANE | {"PatientID": "2"})
    first, second = query_rows(phantoms, "SELECT demographics FROM volumes WHERE role = 'archive'")
    assert not set(first[0]) & {*second[0], *JANE.values()}


@pytest.mark.parametrize("order", [1, -1])
def test_missing_issuer_does_not_split_patient(phantoms, tmp_path, order):
    ids = index_scans(phantoms, tmp_path, *[JANE, JANE | {"IssuerOfPatientID": "North"}][::order])
    assert find_patient_volumes(phantoms, "1") == find_patient_volumes(phantoms, "1", issuer="North") == ids
    assert [prior.volume for prior in phantoms.priors(ids[1])] == ids[:1]
    assert phantoms.forget(ids[0], whole_patient=True).volumes == ids


def test_commands_report_same_id_under_another_issuer(phantoms, ctloc, tmp_path):
    id_without_issuer, id_with_issuer = index_scans(phantoms, tmp_path, {}, {"IssuerOfPatientID": "North"})
    assert (
        f"another issuer or with other demographics: {id_without_issuer}."
        in ctloc("priors", id_with_issuer).stderr
    )
    assert f"demographics: {id_with_issuer}." in ctloc("priors", write_scan(tmp_path, 2)).stderr
    assert f"demographics: {id_with_issuer}." in ctloc("find", "--patient", "1").stderr
    assert (
        f"demographics: {id_without_issuer}." in ctloc("find", "--patient", "1", "--issuer", "North").stderr
    )
    assert f"and stay: {id_with_issuer}." in ctloc("forget", id_without_issuer, "--whole-patient").stdout


@pytest.fixture
def table_writer(tmp_path):
    for seed, name in enumerate("abc"):
        make_nifti(make_phantom(seed=seed)).to_filename(tmp_path / f"{name}.nii")
    return lambda names, patient="p01": write_patient_table(
        tmp_path, **{f"{name}.nii": patient for name in names}
    )


def test_table_id_is_scoped_to_its_table(phantoms, table_writer):
    ids = [result.volume for names in ("ab", "c") for result in phantoms.add(landmarks=table_writer(names))]
    hashes = get_patient_hashes(phantoms, ids)
    assert hashes[0] == hashes[1] != hashes[2]
    with pytest.raises(CtlocError, match="2 patients have this id"):
        phantoms.forget(patient="p01")
    assert get_statuses(phantoms.add(landmarks=table_writer("ab"))) == ["unchanged"] * 2
    assert phantoms.forget(ids[2], whole_patient=True).volumes == ids[2:]
    assert find_patient_volumes(phantoms, "p01") == ids[:2]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_edited_table_keeps_patient_hash(phantoms, table_writer, names):
    (first,) = phantoms.add(landmarks=table_writer("a"))
    expected = get_patient_hashes(phantoms, [first.volume]) * 2
    ids = [result.volume for result in phantoms.add(landmarks=table_writer(names))]
    assert get_patient_hashes(phantoms, ids) == expected


def test_issuer_column_joins_ids_across_tables(phantoms, table_writer):
    ids = []
    for name, issuer in zip("abc", ["North", "North", "South"], strict=True):
        header, *lines = (path := table_writer(name)).read_text().splitlines()
        path.write_text("\n".join([f"{header},issuer", *(f"{line},{issuer}" for line in lines)]))
        ids.append(phantoms.add(landmarks=path)[0].volume)
    assert find_patient_volumes(phantoms, "p01", issuer="North") == ids[:2]
    assert find_patient_volumes(phantoms, "p01", issuer="South") == ids[2:]


def test_table_id_does_not_join_header_with_same_id(phantoms, table_writer, tmp_path):
    phantoms.add(landmarks=table_writer("a", "1"))
    ids = index_scans(phantoms, tmp_path, {})
    assert phantoms.forget(ids, whole_patient=True).volumes == ids


@pytest.mark.parametrize("changes", [{"patient": "0" * 32}, {"series_uid": "1.2.3"}])
def test_result_of_another_database_is_refused(phantoms, ctloc, tmp_path, monkeypatch, changes):
    (volume_id,) = index_scans(phantoms, tmp_path, JANE)
    (match,) = phantoms.find(patient="1")
    assert len(fetch_files(phantoms, match)) == 12
    stale = replace(match, **changes)
    assert fetch_files(phantoms, stale) == Reason.CHANGED
    with pytest.raises(CtlocError, match=f"Volume {volume_id} has another patient or series"):
        phantoms.forget(stale)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(stale.as_dict()).encode())))
    status, stdout, _ = ctloc("fetch", "-", "--range", "0:1", "--out", tmp_path / "out")
    assert status == 1 and "(changed)" in stdout and not (tmp_path / "out").exists()
