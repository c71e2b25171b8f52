"""`forget` deletes all of a patient's files that this database received, and no other file."""

import shutil

import pytest

import ctloc_db
from ctloc_db.workflows.ingest.inbox import Inbox
from tests.support.ingestion import (
    fetch_files,
    list_archive,
    read_directory,
    read_file_set,
    receive_series,
    write_phantom_series,
)
from tests.support.phantom import generate_uid, make_datasets, make_phantom, save_datasets


@pytest.fixture
def inbox(tmp_path):
    return tmp_path / "inbox"


def test_forget_keeps_copy_of_inbox(phantoms, inbox, tmp_path):
    (result,) = receive_series(phantoms, inbox, write_phantom_series(tmp_path / "sent"))
    before = read_directory(copy := shutil.copytree(inbox, tmp_path / "copy"))
    phantoms.index(copy)
    assert phantoms.forget(result.volume).received_folders == 1
    assert (read_directory(copy), list((inbox / "series").iterdir())) == (before, [])


def test_forget_keeps_inbox_of_other_database(phantoms, postgres, phantom_template, tmp_path):
    inbox = phantoms._context.home / "inbox"
    receive_series(phantoms, inbox, write_phantom_series(tmp_path / "sent", PatientID="4711"))
    with postgres.create_database(source_url=phantom_template) as url, ctloc_db.connect(url) as other:
        other.index(inbox)
        assert other.forget(patient="4711").received_folders == 0
    assert read_file_set(inbox) == read_file_set(tmp_path / "sent")


@pytest.mark.parametrize("patient_id", ["4711", "Anonymous"])
def test_forget_deletes_received_localizers(phantoms, inbox, tmp_path, patient_id):
    study = {"PatientID": patient_id, "StudyInstanceUID": generate_uid()}
    receive_series(
        phantoms, inbox, write_phantom_series(tmp_path / "scout", slices=1, ImageType=["LOCALIZER"], **study)
    )
    receive_series(
        phantoms,
        inbox,
        write_phantom_series(tmp_path / "coronal", ImageOrientationPatient=[1, 0, 0, 0, 0, -1], **study),
    )
    (axial,) = receive_series(phantoms, inbox, write_phantom_series(tmp_path / "axial", **study))
    phantoms.index(tmp_path / "axial")
    receive_series(phantoms, inbox, write_phantom_series(tmp_path / "other", 1, PatientID="Anonymous"))
    assert phantoms.forget(axial.volume, whole_patient=True).received_folders == 3
    assert (
        read_file_set(inbox) == read_file_set(tmp_path / "other")
        and len(read_directory(tmp_path / "axial")) == 12
    )
    assert len(phantoms.jobs.list()) == 1


def test_forget_finds_patient_with_only_localizer(phantoms, inbox, tmp_path):
    receive_series(
        phantoms,
        inbox,
        write_phantom_series(tmp_path / "scout", slices=1, ImageType=["LOCALIZER"], PatientID="4711"),
    )
    assert phantoms.forget(patient="4711").received_folders == 1 and not read_directory(inbox)


def test_forget_keeps_other_phase_and_user_files(phantoms, inbox, tmp_path):
    tags = {"SeriesInstanceUID": generate_uid(), "StudyInstanceUID": generate_uid(), "PatientID": "4711"}
    for number in (1, 2):
        results = receive_series(
            phantoms,
            inbox,
            save_datasets(
                tmp_path / str(number),
                make_datasets(make_phantom(seed=number), AcquisitionNumber=number, **tags),
            ),
        )
    (directory,) = (inbox / "series").iterdir()
    (directory / "notes.txt").write_text("mine")
    shutil.copy(tmp_path / "1/0000.dcm", directory / "key image.dcm")
    user_files = {b"mine", (tmp_path / "1/0000.dcm").read_bytes()}
    phantoms.forget(results[0].volume)
    assert read_file_set(inbox) == read_file_set(tmp_path / "2") | user_files
    assert fetch_files(phantoms, results[1].volume) == read_file_set(tmp_path / "2")
    phantoms.forget(results[1].volume)
    assert read_file_set(inbox) == user_files


def test_worker_deletes_from_previously_unreachable_inbox(phantoms, inbox, tmp_path):
    receive_series(phantoms, inbox, write_phantom_series(tmp_path / "sent", PatientID="4711"))
    inbox.rename(tmp_path / "moved")
    result = phantoms.forget(patient="4711")
    assert result.received_folders == 0 and "cannot be deleted from here" in result.notes[0]
    (tmp_path / "moved").rename(inbox)
    phantoms.worker(until_idle=True)
    assert (read_directory(inbox), list_archive(phantoms)) == ({}, [])


@pytest.mark.parametrize("inbox_name", ["home/inbox", "custom"])
def test_forget_deletes_series_received_after_backup(phantoms, tmp_path, inbox_name):
    phantoms.db.backup(tmp_path / "backup")
    inbox = tmp_path / inbox_name
    receive_series(phantoms, inbox, write_phantom_series(tmp_path / "bob", 1, PatientID="bob"))
    receive_series(phantoms, inbox, write_phantom_series(tmp_path / "eve", 2, PatientID="eve"))
    phantoms.close()
    with ctloc_db.connect(home=tmp_path / "home") as client:
        client.db.restore(tmp_path / "backup", replace=True)
        assert client.forget(patient="bob").received_folders == 1
    assert read_file_set(inbox) == read_file_set(tmp_path / "eve")


def test_forget_deletes_from_moved_inbox_and_keeps_other_volume(phantoms, inbox, database_url, tmp_path):
    tags = {"SeriesInstanceUID": generate_uid(), "StudyInstanceUID": generate_uid(), "PatientID": "4711"}
    for number in (1, 2):
        results = receive_series(
            phantoms,
            inbox,
            write_phantom_series(tmp_path / str(number), number, AcquisitionNumber=number, **tags),
        )
    phantoms.db.backup(tmp_path / "backup")
    (tmp_path / "home").mkdir()
    inbox = inbox.rename(tmp_path / "home/inbox")
    with ctloc_db.connect(database_url, home=tmp_path / "home", starter=False) as client:
        client.db.restore(tmp_path / "backup")
        client.forget(results[0].volume)
        assert read_file_set(inbox) == read_file_set(tmp_path / "2")
        assert client.forget(patient="4711").received_folders == 1
    assert read_directory(inbox) == {}


def test_forget_reports_unrecorded_inbox(phantoms, inbox, database_url, tmp_path):
    phantoms.db.backup(tmp_path / "backup")
    receive_series(phantoms, inbox, write_phantom_series(tmp_path / "sent", PatientID="4711"))
    with ctloc_db.connect(database_url, starter=False) as client:
        client.db.restore(tmp_path / "backup")
        client.index(inbox)
        (note,) = client.forget(patient="4711").notes
        assert str(inbox) in note and "no record" in note
        assert read_file_set(inbox) == read_file_set(tmp_path / "sent")
        Inbox(client._context, inbox, 0)  # as a receiver does when it starts
        assert client.forget(patient="4711").received_folders == 1
    assert read_directory(inbox) == {}
