import json
import subprocess

import pytest

import ctloc_db
from ctloc_db import CtlocError
from ctloc_db.store import reindex
from ctloc_db.store.embedded import EmbeddedServer
from tests.support.ingestion import (
    LANDMARKS,
    get_statuses,
    list_archive,
    query_rows,
    truncate_file,
    write_landmark_table,
    write_phantom_series,
)


def get_program_path(name, tmp_path):
    return EmbeddedServer(tmp_path).get_program_path(name)


def dump_schema(client, tmp_path, *options):
    command = [get_program_path("pg_dump", tmp_path), "--schema=ctloc", *options, client.url]
    return subprocess.run(command, check=True, capture_output=True).stdout


def test_forget_deletes_rows_paths_and_index_entries(phantoms, ctloc, tmp_path):
    patient_tags = {"PatientID": "ID-4711", "IssuerOfPatientID": "North", "size": 50}
    original_bytes = truncate_file(
        write_phantom_series(tmp_path / "Roe/prior", 1, **patient_tags) / "0001.dcm"
    )
    phantoms.index(tmp_path / "Roe/prior", queue=True)
    phantoms.worker(until_idle=True)
    (tmp_path / "Roe/prior/0001.dcm").write_bytes(original_bytes)
    phantoms.index(tmp_path / "Roe/prior", write_phantom_series(tmp_path / "other", 3, PatientID="ID-4711"))
    phantoms.add(write_phantom_series(tmp_path / "Roe/now", 2, **patient_tags), landmarks=LANDMARKS)
    phantoms.model.fit()
    volume_ids = [volume.volume for volume in phantoms.volumes() if "Roe" in volume.source]
    vector_query = "SELECT vector_send(embedding) FROM {} WHERE volume_id = ANY(%s)"
    # An index stores a vector's floats in native byte order.
    vector_bytes = [
        b"".join(serialised[offset : offset + 4][::-1] for offset in range(4, len(serialised), 4))
        for table in ("atlas_vectors", "archive_vectors")
        for (serialised,) in query_rows(phantoms, vector_query.format(table), volume_ids)
    ]

    def count_indexed_vectors():
        query_rows(phantoms, "CHECKPOINT")
        files = query_rows(
            phantoms,
            "SELECT pg_read_binary_file(pg_relation_filepath(oid)) FROM pg_class WHERE relname ~ 'hnsw'",
        )
        return sum(any(vector[:8] in file for (file,) in files) for vector in vector_bytes)

    assert count_indexed_vectors()
    status, output, _ = ctloc("forget", "--patient", "ID-4711", "--issuer", "North", "--json")
    assert status == 0
    assert json.loads(output).items() >= {"volumes": volume_ids, "refit": ["paper@2"], "retrain": []}.items()
    assert not count_indexed_vectors()
    assert b"Roe" not in dump_schema(phantoms, tmp_path)
    table_query = """SELECT relname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                WHERE relkind = 'r' AND attname = 'volume_id'"""
    for (table,) in query_rows(phantoms, table_query):
        assert not query_rows(phantoms, f"SELECT FROM {table} WHERE volume_id = ANY(%s)", volume_ids)
    assert [volume.source for volume in list_archive(phantoms)] == [str(tmp_path / "other")]

    phantoms.model.fit()
    assert phantoms.forget(patient="ID-4711", issuer="North").refit == ["paper@2"]
    phantoms.model.drop("paper@2")
    with pytest.raises(CtlocError, match="Nothing is stored"):
        phantoms.forget(patient="ID-4711", issuer="North")


def test_forget_is_atomic(phantoms, ctloc, tmp_path):
    first, second, third = (
        phantoms.index(write_phantom_series(tmp_path / str(n), n, PatientID="p"))[0].volume for n in range(3)
    )
    assert [ctloc("forget").status, ctloc("forget", first, 999).status, len(list_archive(phantoms))] == [
        2,
        1,
        3,
    ]
    assert ctloc("forget", first).stdout == f"Volumes removed: {first}\n"
    assert phantoms.forget(second, whole_patient=True).volumes == [second, third]


def test_forget_lists_models_that_used_patient(client):
    result = client.forget(patient=client.volumes()[0].patient)
    assert (result.refit, result.retrain) == (["paper@1"], ["learned@1"])


def test_forget_deletes_stored_predictions(phantoms, tmp_path):
    write_phantom_series(tmp_path / "scan", PatientID="only-evaluated")
    phantoms.evaluate(landmarks=write_landmark_table(tmp_path / "landmarks.csv", "scan"))
    assert query_rows(phantoms, "SELECT FROM predictions")
    assert phantoms.forget(patient="only-evaluated").evaluated_scans == 1
    assert not query_rows(phantoms, "SELECT FROM predictions")


def test_worker_completes_interrupted_reindex(phantoms, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(reindex, "reindex_bloated_partitions", lambda database: 1 / 0)
        phantoms.forget(1)
    for _ in range(2):
        phantoms.worker(until_idle=True)
    assert [(job.kind, job.state) for job in phantoms.jobs.list()] == [("tidy", "done")]


def test_pg_restore_yields_working_database(phantoms, postgres, tmp_path):
    phantoms.index(write_phantom_series(tmp_path / "stored", 1))
    phantoms.index(write_phantom_series(tmp_path / "queued", 2), queue=True)
    (tmp_path / "backup").write_bytes(
        dump_schema(phantoms, tmp_path, "--format=custom", "--extension=vector")
    )
    with postgres.create_database() as url:
        options = ["--no-owner", "--no-privileges", "--single-transaction", "--dbname", url]
        subprocess.run([get_program_path("pg_restore", tmp_path), *options, tmp_path / "backup"], check=True)
        with ctloc_db.connect(url) as restored:
            assert restored.volumes() == phantoms.volumes()
            assert restored.locate(tmp_path / "queued") == phantoms.locate(tmp_path / "queued")
            restored.worker(until_idle=True)
            assert get_statuses(restored.index(tmp_path / "stored", tmp_path / "queued")) == ["unchanged"] * 2
            assert restored.model.fit(k2=2).version == 2
