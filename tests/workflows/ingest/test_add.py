"""Adding scans, fitting and training on them, and the starter atlas."""

from dataclasses import replace

import numpy as np
import psycopg
import pytest

import ctloc_db
from ctloc_db import starter
from ctloc_db.imaging.dicom import pixels
from ctloc_db.inference.atlas_file import read_atlas, write_atlas
from tests.support.ingestion import LANDMARKS, query_rows, write_phantom_series
from tests.support.phantom import load_grid, write_series
from tests.support.torso import get_landmarks, render_torso
from tests.support.truth import compute_errors_mm

CHESTS = [f"volumes/lidc-idri-000{number}.nii.gz" for number in range(1, 7)]


def add_with_landmarks(client, directory, scans):
    return [client.add(directory / scan, landmarks=directory / "landmarks.csv")[0] for scan in scans]


def add_torsos(client, directory):
    """Adds the chest scans of six synthetic patients."""
    for seed in range(6):
        heights_mm = np.arange(1120, 1440, 8) + seed
        scan = write_series(directory / str(seed), render_torso(heights_mm, seed), heights_mm)
        assert client.add(scan, landmarks={"t12": 1182, "t3": 1396})[0].status == "added"


def run_query(client, query, *values):
    with psycopg.connect(client.url, options="-c search_path=ctloc,public") as connection:
        return connection.execute(query, values).fetchall()


def test_added_scan_votes_immediately_under_every_model(client, shared):
    (added,) = add_with_landmarks(client, shared / "dicom", ["abdomen-5mm"])
    assert added.status == "added"
    for model in ("paper", "learned"):
        (location,) = client.locate(
            shared / "dicom" / "abdomen-5mm" / "1-20.dcm", model=model, neighbours=True
        )
        nearest = location.slices[0].neighbours[0]
        assert (nearest.volume, location.model_version) == (added.volume, 1) and nearest.distance < 1e-3


def test_add_is_idempotent_and_new_landmarks_update_only_labels(torsos, torso_scans):
    scan, landmarks = torso_scans / "abdomen", get_landmarks("abdomen")
    (added,) = torsos.add(scan, landmarks=landmarks)

    def read_rows(table):  # xmin changes whenever a row is written
        return run_query(
            torsos,
            f"SELECT xmin::text, t::text FROM {table} t WHERE volume_id = %s ORDER BY slice_index",
            added.volume,
        )

    slices, vectors = read_rows("slices"), read_rows("atlas_vectors")
    assert torsos.add(scan, landmarks=landmarks) == [replace(added, status="unchanged")]
    assert read_rows("slices") == slices
    assert torsos.add(scan, landmarks={0.5: -376.4, 0.65: -126.4}) == [replace(added, status="updated")]
    assert read_rows("atlas_vectors") == vectors
    labels = run_query(torsos, "SELECT position FROM slices WHERE volume_id = %s ORDER BY z_mm", added.volume)
    np.testing.assert_allclose(np.ravel(labels), np.linspace(0.5, 0.65, 51), atol=1e-4)


def test_add_rejects_out_of_order_vertebrae(empty_client, torso_scans):
    (result,) = empty_client.add(torso_scans / "abdomen", landmarks={"t12": -330, "l3": -235})
    assert result.failed and "t12" in result.message.lower() and "l3" in result.message.lower()
    assert empty_client.volumes() == []


def test_fit_and_locate_work_without_starter(empty_client, torso_scans, tmp_path):
    with pytest.raises(ctloc_db.CtlocError, match="ctloc add"):
        empty_client.locate(example=True)
    add_torsos(empty_client, tmp_path)
    info = empty_client.model.fit(bone_sectors=12, k2="2")
    assert (info.name, info.default, info.settings["k2"], info.descriptor_settings["bone_sectors"]) == (
        "paper",
        True,
        2,
        12,
    )
    (location,) = empty_client.locate(torso_scans / "chest")
    assert compute_errors_mm(location, get_landmarks("chest")).mean() < 30
    with ctloc_db.connect(empty_client.url) as reconnected:
        assert {volume.origin for volume in reconnected.volumes()} == {"site"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("paper", {"robust": True}),
        ("paper", {"k2": 0}),
        ("paper", {"k2": "many"}),
        ("paper", {"k3": 1}),
        ("No Name", {}),
    ],
)
def test_fit_rejects_invalid_settings(empty_client, name, changes):
    with pytest.raises(ctloc_db.UsageError):
        empty_client.model.fit(name, **changes)


def test_train_compares_models_and_keeps_default(empty_client, tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    add_torsos(empty_client, tmp_path)
    empty_client.model.fit()
    training = empty_client.model.train("custom", steps=3)
    assert (training.old.model, training.new.model, training.held_out_patients) == ("paper@1", "custom@1", 1)
    assert 0 < training.old.mean_mm < 40 and training.new.mean_mm != training.old.mean_mm
    assert not training.model.default and "chest" in training.covers
    assert run_query(
        empty_client, "SELECT count(*) FROM model_patients WHERE model_id = %s AND trained", training.model.id
    ) == [(5,)]
    with pytest.raises(ctloc_db.CtlocError, match="has not seen"):
        empty_client.model.train("custom", like="custom", steps=1)


def test_fine_tuning_starts_from_starter_weights(client, shared, tmp_path):
    pytest.importorskip("torch", reason="needs the train extra")
    grid, z_mm = load_grid(shared / "dicom" / "abdomen-5mm")
    for index in range(5):  # synthetic patients: this tests the initial weights, not accuracy
        scan = write_series(tmp_path / str(index), grid[index::5], z_mm[index::5])
        assert client.add(scan, landmarks={"t12": -235.4, "l3": -328.4})[0].ok
    training = client.model.train(steps=2)
    old, new = (
        client._context.get_model(name).descriptor.extract_features(grid)[:, :96]
        for name in ("learned", training.new.model)
    )
    assert 0.9 < (old * new).sum(1).mean() < 1
    head = shared / "corpus" / "volumes" / "openkbp-24.nii.gz"
    (before,), (after,) = (client.locate(head, model=name) for name in ("learned", training.new.model))
    assert [located.height_mm for located in after.slices] == pytest.approx(
        [located.height_mm for located in before.slices], abs=3
    )
    assert "head" in training.covers
    assert run_query(
        client,
        "SELECT FROM model_patients WHERE model_id = %s AND patient = 'starter:hcc-007' AND trained",
        training.model.id,
    )


def test_starter_is_small_and_has_credits_and_no_pixels():
    atlas = read_atlas(starter.ATLAS)
    assert starter.ATLAS.stat().st_size < 10e6
    assert (
        atlas.credits == starter.ATLAS.with_name("CREDITS.md").read_text()
        and "model-labelled" in atlas.credits
    )
    assert [model.row.name for model in atlas.models] == ["learned", "paper"]
    assert {values.shape[1:] for volume in atlas.volumes for values in volume.features.values()} == {
        (228,),
        (384,),
    }


def test_add_recognises_starter_scan(client, shared):
    (added,) = add_with_landmarks(client, shared / "corpus", CHESTS[:1])
    assert added.status == "unchanged"
    assert len(client.volumes()) == 127


def test_starter_upgrade_keeps_site_models_current(client, monkeypatch, tmp_path):
    query_rows(client, "DELETE FROM volumes WHERE id > 12")  # the time of each fit grows with the atlas
    client.model.fit("paper", k2=4)
    atlas = read_atlas(starter.ATLAS)
    newer_models = [
        replace(model, row=replace(model.row, settings=model.row.settings | {"k2": 5}))
        for model in atlas.models
    ]
    write_atlas(replace(atlas, models=newer_models, volumes=atlas.volumes[:2]), tmp_path / "atlas.npz")
    monkeypatch.setattr(starter, "ATLAS", tmp_path / "atlas.npz")
    monkeypatch.setattr(starter, "VERSION", starter.VERSION + 1)
    with ctloc_db.connect(client.url) as upgraded:
        current_models = {
            (info.name, info.version, info.default) for info in upgraded.model.list() if info.current
        }
        assert current_models == {("learned", 2, True), ("paper", 2, False)}
        assert len(upgraded.model.list()) == 5 and len(upgraded.volumes()) == 12


def test_add_reads_no_pixels_under_atlas_lock(phantoms, tmp_path, monkeypatch):
    read_hu, locks = pixels.read_hu, []

    def record_locks(*args):
        database_filter = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        locks.extend(
            query_rows(phantoms, f"SELECT FROM pg_locks WHERE locktype = 'advisory' AND {database_filter}")
        )
        return read_hu(*args)

    monkeypatch.setattr(pixels, "read_hu", record_locks)
    assert phantoms.add(write_phantom_series(tmp_path), landmarks=LANDMARKS)[0].status == "added"
    (tmp_path / "0001.dcm").touch()
    assert phantoms.add(tmp_path, landmarks=LANDMARKS)[0].status == "unchanged"
    assert not locks


def test_add_refills_empty_atlas(client, write_cohort_table):
    client.forget([volume.volume for volume in client.volumes("atlas")])
    results = client.add(landmarks=write_cohort_table({0: "a", 1: "b"}))
    assert [result.status for result in results] == ["added", "added"]
    assert [volume.volume for volume in client.volumes("atlas")] == [result.volume for result in results]
