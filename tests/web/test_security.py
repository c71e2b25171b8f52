"""Authentication, Host and Origin checks, and error responses."""

import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from ctloc_db.imaging.read import get_example_path
from tests.support.serving import make_upload_parts


def test_all_routes_require_token(server):
    paths = server.http.get("openapi.json").json()["paths"] | {"/api/openapi.json": ["get"]}
    routes = [(method, re.sub(r"\{\w+\}", "1", path)) for path in paths for method in paths[path]]
    assert len(routes) > 20
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous_client:
        for method, path in routes:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": server.token}):
                response = anonymous_client.request(
                    method, path, headers=headers, params={"token": server.token}
                )
                assert (response.status_code, response.json()["reason"]) == (401, "unauthorized"), path
        assert anonymous_client.get("/").status_code == 200
        assert anonymous_client.get("/docs").headers["location"] == "/#/api"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "other.example"}, 421),
        ({"Host": "localhost.other.example"}, 421),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(server, headers, status):
    for url in (f"{server.url}api/about", server.url):
        response = server.http.get(url, headers=headers)
        assert response.status_code == status
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert (response.headers["referrer-policy"], response.headers["cache-control"]) == (
            "no-referrer",
            "no-store",
        )


def test_allowed_host_is_accepted(archive, serve):
    http = serve(archive.client, names=["Viewer.example"]).http
    headers = {"Host": "viewer.example", "Origin": "https://viewer.example"}
    assert http.get("about", headers=headers).status_code == 200


def test_scan_parameters_reject_paths_and_urls(server, archive, torso_scans):
    for name in (str(torso_scans / "abdomen"), f"{server.url}dicom-web", "."):
        for path, values in [
            ("align", {"a": name, "b": archive.chest}),
            ("find", {"like": name}),
            ("fetch", {"volume": archive.chest, "like": name}),
            ("fetch", {"volume": name, "range": "chest"}),
        ]:
            assert server.http.get(path, params=values).json()["reason"] == "not-found"


@pytest.mark.parametrize(
    ("path", "status", "expected_text"),
    [
        ("nowhere", 404, "Not Found"),
        ("scans/999999", 404, "no volume 999999"),
        ("scans/example/slices/1", 404, "from 0 to 0"),
        ("scans/example/slices/-1", 404, "from 0 to 0"),
        ("scans/example/slices/x", 400, "index"),
        ("scans/example/sections/coronal", 400, "at least 2 slices"),
        ("scans/example/sections/coronal?at=nan", 400, "at"),
        ("scans/1/slices/0", 404, "not at this site"),
        ("find", 400, "exactly one of"),
        ("find?covers=t13", 400, "t13"),
        ("find?covers=chest&tolerance_mm=nan", 400, "tolerance"),
        ("find?covers=chest&patient=%00", 400, "patient"),
        ("find?covers=chest&after=99999999999999999999", 400, "after"),
        ("fetch?volume=99999999999999999999&range=chest", 404, "no volume"),
        ("runs/7", 400, "no run"),
        ("jobs?state=asleep", 400, "state"),
    ],
)
def test_invalid_request_returns_status_and_message(server, path, status, expected_text):
    response = server.http.get(path)
    assert response.status_code == status
    assert response.json().keys() == {"status", "reason", "message"}
    assert expected_text in response.json()["message"]


def test_internal_error_omits_details_from_response_and_log(server, archive, monkeypatch, caplog):
    def raise_key_error(*arguments):
        raise KeyError("a patient's name")

    monkeypatch.setattr(archive.client, "iter_volumes", raise_key_error)
    response = server.http.get("volumes")
    assert (response.status_code, response.json()["reason"]) == (500, "internal-error")
    assert "KeyError" in caplog.text
    assert "patient" not in response.text + caplog.text


@pytest.mark.parametrize(
    ("token", "stop_signal"), [("", signal.SIGINT), ("chosen-token-0123456789", signal.SIGTERM)]
)
def test_serve_prints_link_and_cleans_up_on_signal(archive, tmp_path, token, stop_signal):
    environment = {
        "CTLOC_DATABASE_URL": archive.client.url,
        "CTLOC_HOME": str(tmp_path),
        "CTLOC_TOKEN": token,
    }
    with subprocess.Popen(
        [sys.executable, "-m", "ctloc_db", "serve", "--port", "0"],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url, _, printed_token = process.stdout.readline().strip().partition("#token=")
            assert url.startswith("http://127.0.0.1:")
            assert len(printed_token) == (0 if token else 48)
            headers = {"Authorization": f"Bearer {token or printed_token}"}
            files = make_upload_parts(get_example_path())
            response = httpx.post(
                f"{url}api/uploads", files=files, headers=headers, timeout=120, trust_env=False
            )
            assert response.status_code == 201
        finally:
            process.send_signal(stop_signal)
        assert process.communicate() == ("", "Open this link in a browser. Ctrl+C stops the server.\n")
    assert not list((tmp_path / "uploads").glob("server-*"))


def test_serve_rejects_short_token_and_unavailable_port(empty_client, ctloc, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, _, stderr = ctloc("serve", "--port", listener.getsockname()[1])
    assert (status, "already in use" in stderr) == (1, True)
    assert ctloc("serve", "--port", 70000).status == 2
    monkeypatch.setenv("CTLOC_TOKEN", "secret")
    status, _, stderr = ctloc("serve", "--port", 0)
    assert (status, "secret" in stderr) == (2, False)
