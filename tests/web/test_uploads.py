"""Uploads in every supported format return the CLI's result and are deleted afterwards."""

import http.client
import json
import shutil
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctloc_db.imaging.read import get_example_path
from ctloc_db.web.openapi import LocationSchema, Upload
from tests.support.ingestion import truncate_file, wait_until, write_phantom_series
from tests.support.phantom import load_grid
from tests.support.serving import TIMEOUT_S, make_upload_parts

SLICE_BYTES = get_example_path().read_bytes()


def build_expected_json(location, source):
    return json.loads(json.dumps(location.as_dict())) | {"source": source, "location": None}


def test_directory_zip_and_raw_body_match_cli_result(server, archive, torso_scans, tmp_path):
    directory = torso_scans / "pelvis"
    (location,) = archive.client.locate(directory)
    zip_path = tmp_path / shutil.make_archive(tmp_path / "scan", "zip", directory)
    for request_options, source in [
        ({"files": make_upload_parts(directory)}, "pelvis"),
        ({"files": make_upload_parts(zip_path)}, "scan.zip"),
        ({"content": zip_path.read_bytes()}, "upload"),
    ]:
        (result,) = server.http.post("locate", **request_options).json()
        assert result == build_expected_json(location, source)
    assert result.keys() == LocationSchema.model_fields.keys()
    assert not server.list_stored_files()


def test_locate_applies_query_options(server, archive):
    (location,) = archive.client.locate(example=True, model="paper", each_slice=True, neighbours=True)
    response = server.http.post("locate?model=paper&each_slice=true&neighbours=true", content=SLICE_BYTES)
    assert response.json() == [build_expected_json(location, "upload")]
    assert server.http.post("locate?model=nobody", content=SLICE_BYTES).status_code == 400


def test_detached_header_resolves_voxel_file(server, torso_scans):
    hu, _ = load_grid(torso_scans / "abdomen")
    header = (
        f"ObjectType = Image\nNDims = 3\nDimSize = {' '.join(map(str, hu.shape[::-1]))}\n"
        "ElementSpacing = 2.5 2.5 5\nElementType = MET_SHORT\nElementDataFile = ct.raw\n"
    )
    files = [("a", ("ct.mhd", header.encode())), ("b", ("ct.raw", hu.tobytes()))]
    (located,) = [entry for entry in server.http.post("locate", files=files).json() if entry["slices"]]
    assert "abdomen" in located["regions"]


def test_filenames_never_become_paths_and_server_directory_is_hidden(archive, serve, torso_scans, tmp_path):
    running_server = serve(archive.client)
    slices = [content for _, (_, content) in make_upload_parts(torso_scans / "pelvis")][:6]
    names = ["../../up.dcm", f"{tmp_path}/absolute.dcm", "same", "same", "C:\\Müller\\1.dcm", "x" * 600]
    files = [("file", part) for part in zip([*names, "notes.txt"], [*slices, b"text"], strict=True)]
    response = running_server.http.post("uploads", files=files)
    upload = Upload.model_validate(response.json())
    assert sum(len(scan.slices) for scan in upload.scans) == 6
    assert [entry.files for entry in upload.skipped] == [("notes.txt",)]
    assert str(running_server.directory) not in response.text + running_server.http.get("uploads").text
    (stored_file,) = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"]
    assert stored_file.name == "files"
    assert (
        stat.S_IMODE(stored_file.parent.stat().st_mode)
        == stat.S_IMODE(running_server.directory.stat().st_mode)
        == 0o700
    )
    assert running_server.http.delete(f"uploads/{upload.upload}").status_code == 204
    assert not running_server.list_stored_files()
    assert running_server.http.get(f"scans/{upload.scans[0].scan}/slices/0").status_code == 404


@settings(max_examples=30)
@given(st.lists(st.text('a/\\:;=%" \n\0ü💀', min_size=1, max_size=6), min_size=1, max_size=4))
def test_all_files_are_reported_for_any_filename(server, names):
    results = server.http.post("locate", files=[("file", (name, b"text")) for name in names]).json()
    assert sum(len(result["files"]) for result in results) == len(names)
    assert not server.list_stored_files()


def test_non_scan_upload_is_reported_and_deleted(server):
    response = server.http.post("uploads", files={"file": ("report.pdf", b"%PDF-1.4")}).json()
    assert (response["upload"], response["scans"]) == (None, [])
    assert [(entry["reason"], entry["files"]) for entry in response["skipped"]] == [
        ("not-a-scan", ["report.pdf"])
    ]
    assert not server.list_stored_files()


def test_truncated_file_is_reported_by_client_filename(server, tmp_path):
    directory = write_phantom_series(tmp_path / "scan", slices=3)
    truncate_file(directory / "0001.dcm")
    for upload_path, name in ((directory, "scan/0001.dcm"), (directory / "0001.dcm", "0001.dcm")):
        (result,) = server.http.post("locate", files=make_upload_parts(upload_path)).json()
        assert result["files"] == [name]


PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.mark.parametrize(
    ("content_type", "body", "expected_text"),
    [
        ("application/dicom", b"", "Send the scan"),
        ("multipart/form-data; boundary=b", PART_HEADER + b"half a fi", "truncated"),
        ("multipart/form-data; boundary=b", b"no boundary here", "malformed"),
        ("multipart/form-data", PART_HEADER, "malformed"),
        (
            "multipart/form-data; boundary=b",
            PART_HEADER.replace(b'; filename="a"', b"") + b"a\r\n--b--",
            "a file",
        ),
    ],
)
def test_malformed_body_is_rejected(server, content_type, body, expected_text):
    response = server.http.post("uploads", content=body, headers={"Content-Type": content_type})
    assert response.status_code == 400
    assert expected_text in response.json()["message"]
    assert not server.list_stored_files()


def test_requests_over_limits_return_413(archive, serve):
    running_server = serve(
        archive.client, upload_bytes=20_000, upload_files=2, upload_volumes=0, json_bytes=100
    )
    for response in [
        running_server.http.post("uploads", content=bytes(20_001)),
        running_server.http.post("locate", content=iter([bytes(10_001)] * 2)),  # no Content-Length
        running_server.http.post("uploads", files=[("file", (name, b"x")) for name in "abc"]),
        running_server.http.post("uploads", content=SLICE_BYTES),
        running_server.http.put("scans/example/landmarks", json={"t12": "1" * 100}),
    ]:
        assert (response.status_code, response.json()["reason"]) == (413, "too-large")
    assert not running_server.list_stored_files()


def test_about_reports_limits_under_stable_keys(server):
    assert server.http.get("about").json()["limits"].keys() == {
        *("upload_bytes", "upload_files", "upload_volumes", "json_bytes"),
        *("uploads_kept", "bytes_kept", "idle_s", "transfers", "stalled_s"),
    }


@pytest.mark.parametrize("limit", [{"uploads_kept": 2}, {"bytes_kept": 2 * len(SLICE_BYTES)}])
def test_least_recently_used_upload_is_evicted(archive, serve, limit):
    running_server = serve(archive.client, **limit)
    first, second = running_server.upload(get_example_path()), running_server.upload(get_example_path())
    running_server.http.get(f"scans/{first}")
    third = running_server.upload(get_example_path())
    assert [running_server.http.get(f"scans/{scan}").status_code for scan in (first, second, third)] == [
        200,
        404,
        200,
    ]
    assert len(running_server.list_stored_files()) == 2


def test_idle_upload_expires(archive, serve):
    running_server = serve(archive.client, idle_s=0.2)
    scan = running_server.upload(get_example_path())
    wait_until(lambda: not running_server.list_stored_files())
    assert "send it again" in running_server.http.get(f"scans/{scan}").json()["message"]


def begin_upload(running_server):
    connection = http.client.HTTPConnection(running_server.http.base_url.netloc.decode(), timeout=TIMEOUT_S)
    headers = {"Authorization": f"Bearer {running_server.token}", "Content-Length": "100"}
    connection.request("POST", "/api/uploads", b"a start", headers)
    return connection


def test_transfer_limit_applies_until_client_disconnects(archive, serve):
    running_server = serve(archive.client, transfers=1)
    connection = begin_upload(running_server)
    wait_until(running_server.list_stored_files)
    assert running_server.http.post("locate", content=SLICE_BYTES).status_code == 429
    connection.close()
    wait_until(lambda: running_server.http.post("locate", content=SLICE_BYTES).status_code == 200)
    assert not running_server.list_stored_files()


def test_stalled_upload_times_out(archive, serve):
    connection = begin_upload(serve(archive.client, stalled_s=0.1))
    assert connection.getresponse().status == 408
    connection.close()


def test_startup_deletes_directories_of_killed_servers_only(archive, serve, tmp_path):
    running_server = serve(archive.client)
    scan = running_server.upload(get_example_path())
    orphan_directory = tmp_path / "uploads" / "server-killed" / "upload"
    orphan_directory.mkdir(parents=True)
    (orphan_directory / "file").write_bytes(SLICE_BYTES)
    serve(archive.client)
    assert not orphan_directory.parent.exists()
    assert running_server.http.get(f"scans/{scan}/slices/0").status_code == 200
