"""The grouping of scans into volumes and into patients."""

import pytest

import ctloc_db
from ctloc_db import CtlocError
from ctloc_db.catalog.patients.hashing import is_real_id
from tests.support.ingestion import (
    LANDMARKS,
    find_patient_volumes,
    get_statuses,
    list_archive,
    query_rows,
    write_patient_table,
    write_phantom_series,
)
from tests.support.phantom import load_grid, make_datasets, make_nifti, make_phantom, save_datasets, set_tags

SAME_UIDS = {"SOPInstanceUID": "1.2.3.4.{}".format, "StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}


def is_seen_patient(client, landmarks):
    return [result.reason for result in client.evaluate(landmarks=landmarks).left_out] == ["seen-patient"]


@pytest.mark.parametrize(
    ("seed", "other_tags"), [(1, {}), (1, {"PatientID": "b"}), (0, {"SeriesInstanceUID": "1.9"})]
)
def test_reused_uids_do_not_merge_scans(phantoms, tmp_path, seed, other_tags):
    tags = SAME_UIDS | {"PatientID": "a"}
    first, second = phantoms.index(
        write_phantom_series(tmp_path / "a", **tags),
        write_phantom_series(tmp_path / "b", seed, **tags | other_tags),
    )
    assert get_statuses([first, second]) == ["indexed", "indexed"]
    phantoms.fetch(first.volume, range=(0, 1), out=tmp_path / "out")
    assert (load_grid(tmp_path / "out")[0] == load_grid(tmp_path / "a")[0]).all()
    assert phantoms.fetch(tmp_path / "b", range=(0, 1), out=tmp_path / "other")[0].volume == second.volume


@pytest.mark.parametrize("patient_id", ["MRN1", "p01"])
def test_table_id_and_header_id_resolve_to_same_patient(phantoms, tmp_path, patient_id):
    ids = [
        phantoms.index(write_phantom_series(tmp_path / scan, seed, PatientID="MRN1"))[0].volume
        for seed, scan in enumerate("ab")
    ]
    phantoms.add(landmarks=write_patient_table(tmp_path, a="p01"))
    assert find_patient_volumes(phantoms, patient_id) == ids
    assert is_seen_patient(phantoms, write_patient_table(tmp_path, b="")) and is_seen_patient(
        phantoms, write_patient_table(tmp_path, b="q7")
    )
    phantoms.model.fit()
    forgotten = phantoms.forget(patient=patient_id)
    assert (forgotten.volumes, forgotten.refit) == (ids, ["paper@2"])
    # The projection was fitted on this patient.
    assert is_seen_patient(phantoms, write_patient_table(tmp_path, b=""))


@pytest.mark.parametrize("is_stored", [False, True])
def test_scans_linked_by_either_id_have_same_fold(phantoms, tmp_path, is_stored):
    for seed, (scan, header) in enumerate(zip("abcde", "11234", strict=True)):
        write_phantom_series(tmp_path / scan, seed, PatientID=header)
    landmarks = write_patient_table(tmp_path, a="", b="p", c="p", d="q", e="r")
    if is_stored:
        phantoms.add(landmarks=landmarks)
    evaluation = phantoms.evaluate(
        landmarks=None if is_stored else landmarks, folds="all", contexts=["slice"]
    )
    fold_by_scan = {
        evaluation.sources[scan][-1]: fold
        for scan, fold in query_rows(phantoms, "SELECT scan, fold FROM run_volumes")
    }
    assert (
        fold_by_scan["a"] == fold_by_scan["b"] == fold_by_scan["c"]
        and len({fold_by_scan["a"], fold_by_scan["d"], fold_by_scan["e"]}) == 3
    )
    assert phantoms.forget(patient="3").evaluated_scans == 1


def test_header_id_of_many_patients_does_not_join_them(phantoms, tmp_path):
    for seed, scan in enumerate("abc"):
        write_phantom_series(tmp_path / scan, seed, PatientID="Study subject")
    ids = [
        result.volume for result in phantoms.add(landmarks=write_patient_table(tmp_path, a="p", b="q", c="r"))
    ]
    assert find_patient_volumes(phantoms, "Study subject") == ids
    assert phantoms.forget(patient="p").volumes == ids[:1]


@pytest.mark.parametrize("is_in_atlas", [False, True])
def test_reindexing_applies_corrected_id(phantoms, tmp_path, is_in_atlas):
    images = make_datasets(make_phantom(), PatientID="WRONG1")
    save_datasets(tmp_path, images)
    (first,) = phantoms.add(tmp_path, landmarks=LANDMARKS) if is_in_atlas else phantoms.index(tmp_path)
    phantoms.model.fit()
    save_datasets(tmp_path, set_tags(images, PatientID="RIGHT1"))
    assert get_statuses(phantoms.index(tmp_path) + phantoms.index(tmp_path)) == ["updated", "unchanged"]
    assert (find_patient_volumes(phantoms, "WRONG1"), find_patient_volumes(phantoms, "RIGHT1")) == (
        [],
        [first.volume],
    )
    assert phantoms.forget(patient="RIGHT1").refit == ["paper@2"] * is_in_atlas


def test_forgotten_patient_is_recognised_after_import(phantoms, tmp_path):
    for seed, scan in enumerate("ab"):
        write_phantom_series(tmp_path / scan, seed, PatientID="MRN7")
    phantoms.add(landmarks=write_patient_table(tmp_path, a="p07"))
    phantoms.model.export(tmp_path / "atlas.npz")
    for patient_id in ("p07", "MRN7"):
        assert len(phantoms.forget(patient=patient_id).volumes) == 1
        phantoms.model.import_(tmp_path / "atlas.npz")
    assert is_seen_patient(phantoms, write_patient_table(tmp_path, a="renamed")) and is_seen_patient(
        phantoms, write_patient_table(tmp_path, b="")
    )
    phantoms.add(landmarks=write_patient_table(tmp_path, a="p07"))
    assert [volume.origin for volume in phantoms.volumes()] == ["site"] * 4


def test_stored_volume_keeps_patient_when_added_to_atlas(phantoms, tmp_path):
    (indexed,) = phantoms.index(write_phantom_series(tmp_path, PatientID="MRN1"))
    for status, reference in (("added", phantoms.open_volume(indexed.volume)), ("unchanged", indexed.volume)):
        assert get_statuses(phantoms.add(reference, landmarks=LANDMARKS)) == [status]
        assert find_patient_volumes(phantoms, "MRN1") == [indexed.volume]


def test_placeholder_id_raises_specific_error(phantoms, tmp_path):
    phantoms.index(write_phantom_series(tmp_path, PatientID="0"))
    for call in (lambda: phantoms.forget(patient="0"), lambda: find_patient_volumes(phantoms, "0")):
        with pytest.raises(CtlocError, match="placeholder"):
            call()


def test_same_id_in_two_tables_does_not_join_patients(phantoms, tmp_path):
    for seed, scan in enumerate("abc"):
        write_phantom_series(tmp_path / scan, seed, PatientID=f"MRN{seed % 2}")
    a, b, c = (
        phantoms.add(landmarks=write_patient_table(tmp_path, **{scan: "p01"}))[0].volume for scan in "abc"
    )
    patient_by_volume = {volume.volume: volume.patient for volume in phantoms.volumes()}
    assert patient_by_volume[a] == patient_by_volume[c] != patient_by_volume[b]
    assert (
        find_patient_volumes(phantoms, "MRN0"),
        find_patient_volumes(phantoms, "MRN1"),
        find_patient_volumes(phantoms, patient_by_volume[b]),
    ) == (
        [a, c],
        [b],
        [b],
    )
    for call in (lambda: phantoms.forget(patient="p01"), lambda: find_patient_volumes(phantoms, "p01")):
        with pytest.raises(CtlocError, match=rf"\(volumes {a}, {c}\); \w+ \(volumes {b}\)"):
            call()
    evaluation = phantoms.evaluate(folds="all", contexts=["slice"])
    folds = query_rows(phantoms, "SELECT DISTINCT fold FROM run_volumes WHERE volume_id = ANY(%s)", [a, b, c])
    assert evaluation.runs and len(folds) == 1
    assert phantoms.forget(a, whole_patient=True).volumes == [a, c]
    assert phantoms.forget(patient="p01").volumes == [b]


@pytest.mark.parametrize("order", [1, -1])
def test_same_id_in_one_table_joins_scans(phantoms, tmp_path, order):
    for seed, scan in enumerate("ab"):
        write_phantom_series(tmp_path / scan, seed, PatientID=f"MRN{seed}")
    make_nifti(make_phantom(seed=3)).to_filename(tmp_path / "c.nii")
    landmarks = write_patient_table(tmp_path, **dict.fromkeys(["a", "b", "c.nii"][::order], "p01"))
    ids = [result.volume for result in phantoms.add(landmarks=landmarks)]
    assert len({volume.patient for volume in phantoms.volumes() if volume.volume in ids}) == 1
    assert (
        find_patient_volumes(phantoms, "MRN0")
        == find_patient_volumes(phantoms, "MRN1")
        == find_patient_volumes(phantoms, "p01")
        == ids
    )
    landmarks.touch()
    assert get_statuses(phantoms.add(landmarks=landmarks)) == ["unchanged"] * 3
    assert phantoms.forget(patient="MRN1").volumes == ids


@pytest.mark.parametrize("is_indexed_first", [False, True])
def test_table_id_equal_to_other_header_id_stays_separate(phantoms, tmp_path, is_indexed_first):
    write_phantom_series(tmp_path / "a", PatientID="MRN1")
    steps = [
        lambda: phantoms.add(landmarks=write_patient_table(tmp_path, a="4711")),
        lambda: phantoms.index(write_phantom_series(tmp_path / "b", 1, PatientID="4711")),
    ]
    ids = [step()[0].volume for step in (steps[::-1] if is_indexed_first else steps)]
    added, indexed = ids[::-1] if is_indexed_first else ids
    assert (find_patient_volumes(phantoms, "MRN1"), find_patient_volumes(phantoms, "4711")) == (
        [added],
        [indexed],
    )
    forgotten = phantoms.forget(patient="4711")
    assert (
        forgotten.volumes == [indexed]
        and f"only in a landmark table, and stay: {added}" in forgotten.notes[0]
    )


@pytest.mark.parametrize(
    "text",
    ["Anonymous Patient", "ANONYM", "anonymized_id", "Patient_ID", "N/A", "No ID", "UNKNOWN PATIENT", "000"],
)
def test_is_real_id_rejects_placeholders(text):
    assert not is_real_id(text)


@pytest.mark.parametrize("text", ["ANON001", "patient0", "Nano", "Ida", "test-7", "p01", "0010"])
def test_is_real_id_accepts_real_ids(text):
    assert is_real_id(text)


def test_forget_reports_and_keeps_same_id_under_another_issuer(phantoms, ctloc, tmp_path):
    without_issuer, north, south = (
        phantoms.index(
            write_phantom_series(tmp_path / str(seed), seed, PatientID="4711", IssuerOfPatientID=issuer)
        )[0].volume
        for seed, issuer in enumerate([None, "North", "South"])
    )
    forgotten = phantoms.forget(patient="4711", issuer="North")
    assert (forgotten.volumes, forgotten.namesakes) == ([north], [without_issuer, south])
    assert f"another issuer, and stay: {south}" in ctloc("forget", "--patient", "4711").stdout
    assert f"another issuer, and stay: {south}" in ctloc("forget", "--patient", "4711").stderr


def test_only_storing_scans_registers_patient_key(torsos, torso_scans, ctloc, tmp_path, monkeypatch):
    monkeypatch.delenv("CTLOC_PATIENT_KEY")
    key_file, scan = torsos._context.home / "patient.key", torso_scans / "abdomen"
    assert ctloc("forget", "--patient", "nobody").status == 1
    assert ctloc("model", "export", tmp_path / "atlas.npz").status == 0
    assert ctloc("model", "import", tmp_path / "atlas.npz").status == 0
    assert find_patient_volumes(torsos, "nobody") == [] and not key_file.exists()
    (tmp_path / "table.csv").write_text(f"scan,patient,landmark,z_mm\n{scan},p1,t12,-235")
    assert ctloc("evaluate", "--landmarks", tmp_path / "table.csv").status == 0
    assert torsos.forget(patient="p1").evaluated_scans == 1

    with ctloc_db.connect(home=tmp_path / "worker") as worker:
        assert get_statuses(worker.index(scan)) == ["indexed"]
    worker_key_file = tmp_path / "worker/patient.key"
    assert worker_key_file.stat().st_mode & 0o777 == 0o600
    assert "another patient key" in ctloc("index", scan).stderr
    key_file.unlink()
    assert "lacks the database's patient key" in ctloc("index", scan).stderr and not key_file.exists()
    assert (
        ctloc("fetch", list_archive(torsos)[0].volume, "--range", "t12", "--out", tmp_path / "out").status
        == 0
    )
    monkeypatch.setenv("CTLOC_PATIENT_KEY", worker_key_file.read_text())
    assert get_statuses(torsos.index(scan)) == ["unchanged"]
