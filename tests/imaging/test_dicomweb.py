"""DICOMweb against a real Orthanc, directly and through a proxy that emulates other servers' quirks."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
import requests
from pydicom import uid

from ctloc_db.arguments import Period
from ctloc_db.errors import RefusalError, UnavailableError, UsageError
from ctloc_db.imaging import limits
from ctloc_db.imaging.originals import read_original_files, reopen_images
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.sources.dicomweb import client, transport
from ctloc_db.imaging.sources.dicomweb.client import DicomWeb
from tests.support.orthanc import find_free_port, run_orthanc
from tests.support.phantom import (
    generate_uid,
    make_datasets,
    make_enhanced_dataset,
    make_phantom,
    transcode_series,
    write_series,
)
from tests.support.reading import get_outcomes, read_whole_grid

HU = make_phantom(12).clip(-1024)


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    with run_orthanc(tmp_path_factory.mktemp("orthanc")) as server:
        yield server


@pytest.fixture(scope="module")
def series_directory(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("scan"), HU, syntax=uid.JPEGLSLossless, Manufacturer="Maker")


@pytest.fixture(scope="module")
def series_url(orthanc, series_directory):
    return orthanc.upload(series_directory)


@pytest.fixture(autouse=True)
def _zero_backoff(monkeypatch):
    monkeypatch.setattr(transport, "BACKOFF_S", 0)
    monkeypatch.setattr(transport, "MAX_RETRY_DELAY_S", 0)


@contextmanager
def run_proxy(url, quirk, tls_context=None):
    """`quirk(forward, path, query, headers)` responds to each request with (status, headers, body)."""
    origin = f"http://{urlsplit(url).netloc}"

    def forward(path, query, headers):
        response = requests.get(
            origin + path, params=query, headers={"Accept": headers["Accept"]}, timeout=30
        )
        return (
            response.status_code,
            {"Content-Type": response.headers.get("Content-Type", "")},
            response.content,
        )

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlsplit(self.path)
            if not (response := quirk(forward, parts.path, parse_qsl(parts.query), dict(self.headers))):
                return  # closes the connection without a response
            status, headers, body = response
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.socket = (
            tls_context.wrap_socket(server.socket, server_side=True) if tls_context else server.socket
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield url.replace(
                origin, f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
            )
        finally:
            server.shutdown()


def remove_parameters(query, *names):
    return [(name, value) for name, value in query if name not in names]


def test_series_matches_local_files(series_url, series_directory):
    (remote,), (local,) = read_scans(series_url), read_scans(series_directory)
    assert np.array_equal(read_whole_grid(remote), HU)
    assert np.array_equal(remote.z_mm, local.z_mm)
    assert (remote.header, remote.fingerprint()) == (local.header, local.fingerprint())
    assert remote.location == series_url
    assert reopen_images(series_url, remote.images[3:5]).images == remote.images[3:5]


def test_only_requested_instances_are_transferred(orthanc, tmp_path):
    directory = write_series(tmp_path, make_phantom(25, 512), pixel_mm=0.7)
    (local,) = read_scans(directory)
    with DicomWeb(orthanc.upload(directory)) as server:
        (volume,) = server.read_scans()
        files = [data for _, data in read_original_files(volume.location, volume.images[4:7], server)]
        assert np.array_equal(volume.read_grid([9]), local.read_grid([9]))
    assert files == [data for _, data in read_original_files(local.location, local.images[4:7])]
    assert 4 < server.bytes_moved / len(files[0]) < 4.3


def test_mixed_study_yields_each_ct_stack(orthanc, monkeypatch):
    monkeypatch.setattr(client, "PAGE_SIZE", 2)
    study_tags = {"StudyInstanceUID": generate_uid(), "PatientID": "p"}
    multiphase_tags = study_tags | {"SeriesInstanceUID": generate_uid()}
    orthanc.upload(make_datasets(HU[:3], Modality="MR", **study_tags))
    urls = [
        orthanc.upload(
            make_datasets(HU[:4], AcquisitionNumber=1, **multiphase_tags)
            + make_datasets(HU[:4], AcquisitionNumber=2, **multiphase_tags)
            + make_datasets(HU[:1], ImagePositionPatient=None, **multiphase_tags)
        ),
        orthanc.upload(
            transcode_series([make_enhanced_dataset(make_datasets(HU, **study_tags))], uid.RLELossless)
        ),
        orthanc.upload(make_datasets(HU[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study_tags)),
    ]
    study_url = f"{orthanc.dicomweb}/studies/{study_tags['StudyInstanceUID']}/"
    assert sorted(DicomWeb(study_url).list_series_urls()) == sorted(urls)
    assert set(DicomWeb(orthanc.dicomweb).list_series_urls()) >= set(urls)
    assert sorted(get_outcomes(read_scans(study_url)), key=str) == [12, 4, 4, "localizer", "no-geometry"]
    assert np.array_equal(read_whole_grid(next(read_scans(urls[1]))), HU)


def test_deleted_instance_is_unreadable(orthanc):
    server = DicomWeb(orthanc.upload(make_datasets(HU[:3])))
    (volume,) = server.read_scans()
    uids = [image.instance_uid for image in volume.images]
    orthanc.delete(uids[1])
    assert np.array_equal(read_whole_grid(volume)[[0, 2]], HU[[0, 2]])
    assert list(volume.unreadable) == [1]
    with pytest.raises(RefusalError, match="did not send"):
        list(server.retrieve_instances(server.url, uids))


def test_unknown_urls_are_not_found(orthanc, series_url):
    for url in (f"{series_url}9", f"{orthanc.dicomweb}/studies/1.2", f"{orthanc.url}/other"):
        assert get_outcomes(read_scans(url)) == ["not-found"]


def cap_page_size(forward, path, query, headers):
    return forward(path, [*remove_parameters(query, "limit"), ("limit", 5)], headers)


def cap_page_size_and_ignore_offset(forward, path, query, headers):
    return cap_page_size(forward, path, remove_parameters(query, "offset"), headers)


def ignore_included_fields(forward, path, query, headers):
    return forward(path, remove_parameters(query, "includefield"), headers)


def omit_series_fields(forward, path, query, headers):
    status, headers, body = forward(path, query, headers)
    if path.endswith("/instances"):
        rows = json.loads(body)
        body = json.dumps(
            [{tag: row[tag] for tag in row.keys() - {"00080060", "00100020"}} for row in rows]
        ).encode()
    return status, headers, body


def reject_included_fields(forward, path, query, headers):
    return (400, {}, b"") if "includefield" in dict(query) else forward(path, query, headers)


def reject_transfer_syntax(forward, path, query, headers):
    return (406, {}, b"") if "transfer-syntax" in headers["Accept"] else forward(path, query, headers)


def return_unknown_syntax(forward, path, query, headers):
    status, headers, body = forward(path, query, headers)
    return status, headers, body.replace(uid.JPEGLSLossless.encode(), b"1.2.840.10008.1.2.4.99")


def reject_multipart(forward, path, query, headers):
    if "multipart" in headers["Accept"]:
        return 406, {}, b""
    if "json" in headers["Accept"]:
        return forward(path, query, headers)
    response = forward(
        path, query, {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
    )
    return 200, {"Content-Type": "application/dicom"}, transport.HttpResponse(*response).get_single_part()


def cap_total_rows(forward, path, query, headers):
    is_later_page = int(dict(query).get("offset", 0)) > 0
    return (204, {}, b"") if is_later_page else cap_page_size(forward, path, query, headers)


def fail_instance_searches(forward, path, query, headers):
    return (500, {}, b"") if path.endswith("/instances") else forward(path, query, headers)


def make_empty_page_quirk(status):
    def quirk(forward, *request):
        response = forward(*request)
        return (status, {}, b"") if response[2].strip() == b"[]" else response

    return quirk


@pytest.mark.parametrize(
    "quirk",
    [
        cap_page_size,
        cap_page_size_and_ignore_offset,
        ignore_included_fields,
        omit_series_fields,
        reject_included_fields,
        reject_transfer_syntax,
        return_unknown_syntax,
        reject_multipart,
        cap_total_rows,
        fail_instance_searches,
        make_empty_page_quirk(200),
        make_empty_page_quirk(204),
    ],
)
def test_server_quirks_do_not_change_volume(quirk, series_url):
    with run_proxy(series_url, quirk) as url:
        (volume,) = read_scans(url)
        assert (len(volume), volume.header) == (len(HU), next(read_scans(series_url)).header)
        assert np.array_equal(volume.read_grid([0, 11]), HU[[0, 11]])


def test_truncated_study_list_is_refused(orthanc, series_url):
    def add_truncation_warning(forward, path, query, headers):
        status, headers, body = forward(path, remove_parameters(query, "offset"), headers)
        return (
            status,
            headers | {"Warning": "299 pacs: There are 7 additional results that can be requested"},
            body,
        )

    with (
        run_proxy(orthanc.dicomweb, add_truncation_warning) as url,
        pytest.raises(RefusalError, match="caps its results"),
    ):
        list(DicomWeb(url).list_series_urls())


@pytest.mark.parametrize(
    ("corrupt", "error"),
    [
        (lambda headers, body: (206, headers, b""), RefusalError),
        (lambda headers, body: (200, headers, body[:-300]), RefusalError),
        (lambda headers, body: (200, headers, body[:-900] + body[-300:]), RefusalError),
        (lambda headers, body: (200, headers, body.replace(b"2.25.", b"2.26.")), RefusalError),
        (lambda headers, body: (200, headers | {"Content-Length": len(body)}, body[:-300]), UnavailableError),
        (lambda headers, body: (503, {}, b""), UnavailableError),
        (lambda headers, body: (302, {"Location": "/elsewhere"}, b""), RefusalError),
    ],
    ids=["partial", "truncated", "missing-middle", "other-image", "disconnected", "busy", "redirect"],
)
def test_corrupt_instance_response_raises(corrupt, error, series_url):
    instance_uid = next(read_scans(series_url)).images[0].instance_uid
    with (
        run_proxy(series_url, lambda forward, *request: corrupt(*forward(*request)[1:])) as url,
        pytest.raises(error),
    ):
        list(DicomWeb(url).retrieve_instances(url, [instance_uid]))


@pytest.mark.parametrize("fault", [None, (500, {}, b"")], ids=["dropped-connection", "500"])
def test_each_request_survives_one_transient_fault(fault, series_url):
    requested = set()

    def fail_once(forward, path, query, headers):
        is_repeat = (path, *query) in requested or "StudyInstanceUID" in dict(query)
        requested.add((path, *query))
        return forward(path, query, headers) if is_repeat else fault

    with run_proxy(series_url, fail_once) as url:
        assert np.array_equal(read_whole_grid(next(read_scans(url))), HU)


def test_500_for_every_request_is_server_failure(series_url):
    with run_proxy(series_url, lambda *request: (500, {}, b"")) as url:
        for source in (url, url.partition("/studies")[0]):
            with pytest.raises(UnavailableError, match="HTTP 500"):
                list(read_scans(source))


def test_truncated_metadata_is_refused(series_url):
    def truncate_metadata(forward, path, query, headers):
        status, headers, body = cap_total_rows(forward, path, query, headers)
        return status, headers, body and json.dumps(json.loads(body)[:5]).encode()

    with run_proxy(series_url, truncate_metadata) as url:
        (skipped,) = read_scans(url)
    assert skipped.message == "The server did not send 7 of 12 images"


def test_413_narrows_date_range_and_optional_study_fields_are_requested(orthanc):
    times = ("0800", "0900", "1000")
    urls = [orthanc.upload(make_datasets(HU[:1], StudyDate="19860301", StudyTime=time)) for time in times]
    orthanc.upload(mr_series := make_datasets(HU[:1], StudyDate="19860302", Modality="MR"))
    paths = []

    def limit_studies(forward, path, query, headers):
        paths.append(path)
        status, headers, body = forward(path, query, headers)
        if not path.endswith("/studies"):
            return status, headers, body
        omitted = {"00080030", "00080061"} - {value for name, value in query if name == "includefield"}
        rows = [{tag: row[tag] for tag in row.keys() - omitted} for row in json.loads(body)]
        return (413, {}, b"") if len(rows) > 2 else (status, headers, json.dumps(rows).encode())

    with run_proxy(orthanc.dicomweb, limit_studies) as url:
        server = DicomWeb(url)
        actual = list(server.list_series_urls(Period(date(1986, 3, 1), date(1986, 3, 2))))
        assert server._find_studies({"StudyDate": "19860301", "StudyTime": "0700-0830"}).rows[0]["StudyTime"]
    assert sorted(actual_url.replace(url, orthanc.dicomweb) for actual_url in actual) == sorted(urls)
    assert not any(mr_series[0].StudyInstanceUID in path for path in paths)


def test_oversized_response_is_refused(series_url, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 100)
    assert get_outcomes(read_scans(series_url)) == ["too-large"]


def test_non_json_response_is_skipped(series_url):
    with run_proxy(series_url, lambda *request: (200, {}, b"<html>Sign in</html>")) as url:
        (skipped,) = read_scans(url)
    assert "DICOM JSON" in skipped.message


def test_credentials_are_read_from_environment(tmp_path, monkeypatch):
    with run_orthanc(tmp_path, login=("reader", "right-secret")) as server:
        url = server.upload(make_datasets(HU[:2]))
        monkeypatch.setenv("CTLOC_DICOMWEB_USER", "reader")
        monkeypatch.setenv("CTLOC_DICOMWEB_PASSWORD", "wrong-secret")
        with pytest.raises(UnavailableError, match=r"401.*no credentials.*CTLOC_DICOMWEB_SERVER"):
            list(read_scans(url))
        monkeypatch.setenv("CTLOC_DICOMWEB_SERVER", server.dicomweb)
        with pytest.raises(UnavailableError, match="CTLOC_DICOMWEB_PASSWORD") as error:
            list(read_scans(url))
        assert "secret" not in str(error.value)
        monkeypatch.setenv("CTLOC_DICOMWEB_PASSWORD", "right-secret")
        assert get_outcomes(read_scans(url)) == [2]


def test_token_is_sent_as_bearer(series_url, monkeypatch):
    def require_token(forward, path, query, headers):
        return (
            forward(path, query, headers) if headers.get("Authorization") == "Bearer abc" else (401, {}, b"")
        )

    monkeypatch.setenv("CTLOC_DICOMWEB_TOKEN", "abc\n")
    with run_proxy(series_url, require_token) as url:
        monkeypatch.setenv("CTLOC_DICOMWEB_SERVER", url.partition("/studies")[0])
        assert len(next(read_scans(url))) == len(HU)


@pytest.mark.parametrize(
    ("server", "path", "is_sent"),
    [
        ("http://127.0.0.1:{port}/web", "/web/studies", True),
        ("HTTP://127.0.0.1:{port}/web/", "/web", True),
        ("http://127.0.0.1:{port}", "/web", True),
        ("", "/web", False),
        ("https://127.0.0.1:{port}/web", "/web", False),
        ("http://localhost:{port}/web", "/web", False),
        ("http://127.0.0.1/web", "/web", False),
        ("http://127.0.0.1:{port}/web", "/web-2", False),
        ("http://127.0.0.1:{port}/web", "/changes", False),
        *(
            ("http://127.0.0.1:{port}/web", f"/web/{parent_segment}other", False)
            for parent_segment in ("../", "%2e%2e/", "..%2F", "..;/")
        ),
    ],
)
def test_credentials_are_sent_only_under_configured_url(server, path, is_sent, monkeypatch):
    def echo_authorization(forward, path, query, headers):
        return 200, {}, headers.get("Authorization", "").encode()

    monkeypatch.setenv("CTLOC_DICOMWEB_TOKEN", "abc")
    with run_proxy("http://127.0.0.1", echo_authorization) as url:
        monkeypatch.setenv("CTLOC_DICOMWEB_SERVER", server.format(port=urlsplit(url).port))
        assert transport.Transport(url).get(url + path, "*/*").body == (b"Bearer abc" if is_sent else b"")


@pytest.mark.parametrize(
    "url", ["http://a:secret@{}/web", "http://a:se/cret@{}", "http://{}/web?token=secret"]
)
def test_url_with_credentials_is_refused_unquoted(url):
    with pytest.raises(UsageError) as error:
        list(read_scans(url.format(f"127.0.0.1:{find_free_port()}")))
    assert "cret" not in str(error.value)


def test_unreachable_or_unresponsive_server_is_unavailable(monkeypatch):
    monkeypatch.setattr(transport, "READ_TIMEOUT_S", 0.1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}/dicom-web"
        with pytest.raises(UnavailableError, match="cannot be reached"):
            list(read_scans(url))
        server.listen()
        with pytest.raises(UnavailableError, match="in time"):
            list(read_scans(url))


def test_rate_limited_server_is_listed_by_date(orthanc):
    urls = [orthanc.upload(make_datasets(HU[:1], StudyDate=f"1987030{day}")) for day in (1, 2, 3)]
    request_counter = count()

    def limit_and_throttle(forward, path, query, headers):
        if path == "/dicom-web/series" or int(dict(query).get("limit", 0)) > 200:
            return 400, {}, b""
        return (
            (429, {"Retry-After": "1"}, b"")
            if next(request_counter) % 3 < 2
            else forward(path, query, headers)
        )

    with run_proxy(orthanc.dicomweb, limit_and_throttle) as url:
        (actual_url,) = DicomWeb(url).list_series_urls(Period(date(1987, 3, 2), date(1987, 3, 2)))
        assert actual_url.replace(url, orthanc.dicomweb) == urls[1]
        assert get_outcomes(read_scans(actual_url)) == [1]


@pytest.mark.parametrize("setting", ["FILE", "COMMAND"])
def test_token_is_renewed_and_sent_only_to_configured_server(setting, series_url, tmp_path, monkeypatch):
    token_path, run_log, sent_headers = tmp_path / "token", tmp_path / "runs", []

    def require_token(forward, path, query, headers):
        sent_headers.append(headers.get("Authorization"))
        return (
            forward(path, query, headers) if sent_headers[-1] == f"Bearer {valid_token}" else (401, {}, b"")
        )

    command = f"sh -c 'echo >> {run_log}; cat {token_path}'"
    monkeypatch.setenv(f"CTLOC_DICOMWEB_TOKEN_{setting}", str(token_path) if setting == "FILE" else command)
    with run_proxy(series_url, require_token) as url, run_proxy(series_url, require_token) as other_url:
        monkeypatch.setenv("CTLOC_DICOMWEB_SERVER", url.partition("/studies")[0])
        server = DicomWeb(url)
        for valid_token in ("first-secret", "second-secret"):
            token_path.write_text(f"{valid_token}\n")
            assert get_outcomes(server.read_scans()) == [len(HU)]
        if setting == "COMMAND":
            assert run_log.read_text() == "\n\n"  # one run for each token
        with pytest.raises(UnavailableError, match="sent no credentials"):
            list(read_scans(other_url))
        assert sent_headers[-1] is None
        valid_token = "third"
        token_path.unlink()
        with pytest.raises(UnavailableError, match=f"TOKEN_{setting}") as error:
            list(server.read_scans())
        assert "secret" not in str(error.value) and str(tmp_path) not in str(error.value)


def test_https_accepts_custom_ca_bundle(series_url, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls_context.load_cert_chain(certificate, key)
    with run_proxy(series_url, lambda forward, *request: forward(*request), tls_context) as url:
        with pytest.raises(UnavailableError, match="TLS check"):
            list(read_scans(url))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert url.startswith("https://") and np.array_equal(read_whole_grid(next(read_scans(url))), HU)
