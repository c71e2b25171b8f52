import copy
import json
import logging
import threading

import numpy as np
from pynetdicom import AE

from ctloc_db.results import Fetched
from ctloc_db.store import deliveries
from ctloc_db.workflows.fetch import manifest
from ctloc_db.workflows.fetch.columns import FIND_COLUMNS
from ctloc_db.workflows.routing import loops
from tests.support.destinations import DicomReceiver, run_webhook_server
from tests.support.ingestion import (
    list_archive,
    query_rows,
    read_file_set,
    run_worker_thread,
    wait_until,
    write_phantom_series,
)
from tests.support.orthanc import find_free_port
from tests.support.pgbouncer import is_listening
from tests.support.phantom import generate_uid, make_datasets, make_phantom, save_datasets, set_tags


def write_routes(directory, **routes):
    """Each route is a dict. Its default `match` is every volume."""
    lines = []
    for name, route in routes.items():
        lines += [f"[routes.{name}]", f"match = {{ {route.pop('match', '')} }}"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in route.items()]
    (file := directory / "routes.toml").write_text("\n".join(lines))
    return file


def route_scans(client, routes_file, *paths):
    if paths:
        client.index(*paths, queue=True)
    client.worker(routes=routes_file, until_idle=True)


def list_states(client, route=None):
    return [(delivery.state, delivery.reason) for delivery in reversed(client.routes.log(route))]


def copy_with_new_uids(series, **tags):
    uids = {"SeriesInstanceUID": generate_uid(), "SOPInstanceUID": lambda index: generate_uid()}
    return set_tags(copy.deepcopy(series), **uids | tags)


def test_only_new_matching_volumes_are_delivered(phantoms, ctloc, tmp_path):
    watched = tmp_path / "watched"
    phantoms.index(write_phantom_series(watched / "archived", 1, SliceThickness=2))
    thin = write_phantom_series(watched / "thin", 2, SliceThickness=2, PatientID="thin")
    write_phantom_series(watched / "thick", 3, SliceThickness=5)
    write_phantom_series(watched / "untagged", 4)
    with DicomReceiver("AI").run() as receiver:
        routes_file = write_routes(
            tmp_path,
            node={"match": "covers = [0.61, 0.62], max_thickness = 3", "out": receiver.url},
            whole={"match": 'patient = "thin"', "out": "whole", "name": "{PatientID}"},
            nifti={"match": "max_thickness_mm = 3", "out": "watched/out", "at": 0.61, "format": "nifti"},
            outside={"match": 'patient = "thin"', "out": "outside", "range": "0.1:0.2"},
            arterial={"match": 'phase = ["arterial"]', "out": "arterial"},
        )
        plan = [
            json.loads(line) for line in ctloc("routes", "test", routes_file, "--json").stdout.splitlines()
        ]
        assert [(row["route"], row["slice_count"], row["location"]) for row in plan] == [
            ("node", 12, str(watched / "archived")),
            ("nifti", 1, str(watched / "archived")),
        ]
        assert not (receiver.transfers or phantoms.routes.log() or (watched / "out").exists())

        arguments = "worker", "--watch", watched, "--settle", 0.2, "--routes", routes_file, "--until-idle"
        assert ctloc(*arguments).status == 0
        (thin_id,) = [match.volume for match in phantoms.find(patient="thin")]
        log = [json.loads(line) for line in ctloc("routes", "log", "--json").stdout.splitlines()]
        assert {
            (row["route"], row["state"], row["slice_count"]) for row in log if row["volume"] == thin_id
        } == {
            ("node", "sent", 12),
            ("whole", "sent", 12),
            ("nifti", "sent", 1),
            ("outside", "skipped", None),
        }
        assert all(row["volume"] == thin_id for row in log if row["state"] == "sent")
        assert read_file_set(tmp_path / "whole/thin") == read_file_set(thin)

        phantoms.model.fit(components=6)
        for file in thin.iterdir():
            file.touch()
        phantoms.index(watched / "archived", queue=True)
        assert ctloc(*arguments).status == 0
        assert len(phantoms.routes.log()) == len(log)
        assert [{image.PatientID for image in transfer} for transfer in receiver.transfers] == [{"thin"}]
    assert "node" in ctloc("routes", "log", "--state", "sent").stdout


def test_delivery_reads_no_earlier_output(phantoms, tmp_path, monkeypatch):
    routes_file = write_routes(tmp_path, all={"out": "out", "name": "{PatientID}", "qc": True})
    with manifest.Manifest(out := tmp_path / "out", None) as earlier:
        out.mkdir()
        (out / "earlier").write_text("pixels")
        columns = dict.fromkeys([*FIND_COLUMNS, "name", "scan_key", "PatientID"]) | {"remark": "x" * 5000}
        earlier.add_row(Fetched(source="", status="fetched", files=(str(out / "earlier"),)), columns)
    monkeypatch.delattr(manifest, "_parse_manifest")
    route_scans(phantoms, routes_file, write_phantom_series(tmp_path / "scan", PatientID="id-1"))
    assert list_states(phantoms) == [("sent", None)]
    assert (out / "manifest.csv").read_text().splitlines()[2].startswith("id-1,")
    assert [path.name for path in (out / "qc").iterdir()] == ["volume-4-slices-0-11.png"]


def test_delivery_commits_with_its_volume(phantoms, tmp_path, monkeypatch):
    routes_file, insert_delivery = write_routes(tmp_path, all={"out": "out"}), deliveries.insert_delivery

    def insert_and_fail(*arguments):
        insert_delivery(*arguments)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(deliveries, "insert_delivery", insert_and_fail)
    route_scans(phantoms, routes_file, write_phantom_series(tmp_path / "scan"))
    assert (list_archive(phantoms), phantoms.routes.log()) == ([], [])
    assert [job.kind for job in phantoms.jobs.list()] == ["index"]


def test_grown_series_is_resent_and_forget_cancels(phantoms, tmp_path):
    images, scan, receiver = make_datasets(make_phantom()), tmp_path / "scan", DicomReceiver("DOWN")
    routes_file = write_routes(tmp_path, up={"out": "out"}, down={"out": receiver.url})
    for image_count in (8, 12):
        route_scans(phantoms, routes_file, save_datasets(scan, images[:image_count]))
    assert [(sent.slice_count, sent.resend) for sent in phantoms.routes.log("up")] == [(12, True), (8, False)]
    assert list_states(phantoms, "down") == [("cancelled", "superseded"), ("waiting", "unavailable")]

    altered = set_tags(images, PixelData=lambda index: (make_phantom(seed=1)[index] + 1024).tobytes())
    route_scans(phantoms, routes_file, save_datasets(scan, altered))
    assert list_states(phantoms, "up")[2:] == [("skipped", "not-grown")]
    assert not any(delivery.resend for delivery in phantoms.routes.log("down"))

    phantoms.jobs.retry()
    phantoms.worker(until_idle=True)  # without the route, it neither runs the delivery nor waits for it
    (note,) = phantoms.forget(patient=images[0].PatientID).notes
    assert "route up has delivered" in note
    assert list_states(phantoms, "down")[2:] == [("cancelled", "forgotten")]
    assert phantoms.jobs.list("waiting") == []
    assert query_rows(phantoms, "SELECT DISTINCT series_uid, pixel_digest FROM deliveries") == [(None, None)]


def test_returned_images_are_not_routed(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(loops, "MAX_RELATED_SERIES", 3)
    original, routes_file = (
        make_datasets(make_phantom(), AcquisitionNumber=1),
        write_routes(tmp_path, a={"out": "out"}),
    )

    def make_sibling(seed, **tags):
        pixels = make_phantom(seed=seed) + np.int16(1024)
        return copy_with_new_uids(original, PixelData=lambda index: pixels[index].tobytes(), **tags)

    derived = {"ImageType": ["DERIVED", "SECONDARY"]}
    save_datasets(tmp_path / "study/original", original)
    save_datasets(tmp_path / "study/reformat", make_sibling(1, **derived))
    route_scans(phantoms, routes_file, tmp_path / "study")
    assert list_states(phantoms) == [("sent", None)] * 2

    returned = {
        "copy": copy.deepcopy(original),
        "part": copy.deepcopy(original[2:9]),
        "coerced-id": set_tags(
            copy.deepcopy(original[2:9]), PatientID="other", StudyInstanceUID=generate_uid()
        ),
        "new-uids": copy_with_new_uids(original),
        "result": make_sibling(2, **derived),
    }
    for name, series in returned.items():
        save_datasets(tmp_path / "returned" / name, series)
    route_scans(phantoms, routes_file, tmp_path / "returned", write_phantom_series(tmp_path / "out/own", 3))
    assert list_states(phantoms)[2:] == [("skipped", "returned")] * 4

    route_scans(
        phantoms,
        routes_file,
        save_datasets(tmp_path / "phase", make_sibling(4, AcquisitionNumber=2, **derived)),
    )
    route_scans(phantoms, routes_file, save_datasets(tmp_path / "past-limit", make_sibling(5)))
    assert list_states(phantoms)[6:] == [("sent", None), ("skipped", "returned")]


def test_destination_that_returns_unrelated_series_does_not_loop(phantoms, tmp_path):
    port = find_free_port()

    def send_series(title, seed):
        entity, series = AE(title), make_datasets(make_phantom(4, seed=seed))
        entity.add_requested_context(series[0].SOPClassUID)
        association = entity.associate("127.0.0.1", port)
        assert {association.send_c_store(image).Status for image in series} == {0}
        association.release()

    with DicomReceiver("AI").run() as receiver:
        options = {"receive": port, "allow": ["AI", "CT"], "inbox": tmp_path / "inbox", "settle_s": 1}
        with run_worker_thread(phantoms, routes=write_routes(tmp_path, ai={"out": receiver.url}), **options):
            wait_until(lambda: is_listening(("127.0.0.1", port)))
            send_series("CT", 1)
            send_series("AI", 2)
            wait_until(
                lambda: sorted(list_states(phantoms), key=str) == [("sent", None), ("skipped", "returned")]
            )
    assert list(map(len, receiver.transfers)) == [4]


def test_post_is_private_and_retried(phantoms, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "ctloc_db")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login pacs password pacs-password")
    scan = write_phantom_series(
        tmp_path / "Quillfeather", SeriesDescription="Zebedee", ContrastBolusAgent="Zebedee"
    )
    with run_webhook_server() as server:
        environment = {
            "NETRC": tmp_path / "netrc",
            "CTLOC_DICOMWEB_SERVER": server.url,
            "CTLOC_DICOMWEB_TOKEN": "t",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        routes_file = write_routes(
            tmp_path, hook={"match": "at = 0.61", "notify": f"{server.url}/s3cr3t?key=s3cr3t"}
        )
        phantoms.index(scan, queue=True)
        stored_text = ""
        for status, state in ((503, "waiting"), (307, "failed"), (404, "failed"), (200, "sent")):
            server.respond = lambda status=status: status
            phantoms.jobs.retry()
            route_scans(phantoms, routes_file)
            (delivery,) = phantoms.routes.log()
            assert delivery.state == state
            for table in ("deliveries", "job_inputs", "job_reports", "procrastinate_jobs"):
                stored_text += str(query_rows(phantoms, f"TABLE {table}"))
    assert "s3cr3t" not in stored_text + caplog.text + str(phantoms.routes.test(routes_file))
    assert {path for path, _, _ in server.requests} == {"/s3cr3t?key=s3cr3t"}
    assert len({headers["Idempotency-Key"] for _, headers, _ in server.requests}) == 1
    _, headers, body = server.requests[-1]
    assert "Authorization" not in headers
    assert "Quillfeather" not in str(body) and "Zebedee" not in str(body)
    (match,) = [match for match in phantoms.find(at=0.61) if match.volume == delivery.volume]
    expected = json.loads(json.dumps(match.as_dict())) | {"route": "hook", "delivery": 1, "resend": False}
    assert body.items() <= expected.items() and {"first_instance_uid", "phase", "resend"} <= body.keys()


def test_hanging_destinations_block_neither_indexing_nor_other_routes(phantoms, tmp_path):
    release, hanging_count = threading.Event(), 8  # more than asyncio's default thread count on two cores
    with run_webhook_server() as server:
        server.respond = lambda: release.wait(60) and 200
        hanging = {f"hanging-{index}": {"notify": server.url} for index in range(hanging_count)}
        with run_worker_thread(phantoms, routes=write_routes(tmp_path, **hanging, healthy={"out": "out"})):
            try:
                phantoms.index(
                    *(write_phantom_series(tmp_path / f"scan-{seed}", seed) for seed in (1, 2)), queue=True
                )
                wait_until(lambda: list_states(phantoms, "healthy") == [("sent", None)] * 2, timeout_s=25)
                assert list_states(phantoms, "hanging-0") == [("running", None), ("waiting", None)]
            finally:
                release.set()
