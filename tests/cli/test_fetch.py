import io
import json

from tests.support.orthanc import find_free_port
from tests.support.phantom import make_phantom, write_series


def test_fetch_succeeds_on_empty_stdin(empty_client, ctloc, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    assert ctloc("fetch", "-", "--range", "t12", "--out", tmp_path)[:2] == (0, "")


def test_unavailable_server_produces_json_result(empty_client, ctloc, tmp_path):
    url, out = f"http://127.0.0.1:{find_free_port()}/dicom-web/studies/1/series/2", ("--out", tmp_path)
    for command in (
        ("align", url, url),
        ("fetch", url, "--range", "t12", *out),
        ("fetch", 1, "--like", url, *out),
    ):
        status, stdout, _ = ctloc(*command, "--json")
        assert (status, json.loads(stdout)["reason"]) == (1, "unavailable")


def test_fetch_exits_1_if_any_volume_is_refused(phantoms, ctloc, tmp_path):
    even = write_series(tmp_path / "even", make_phantom(12))
    uneven = write_series(tmp_path / "uneven", make_phantom(6, seed=1), [0, 5, 10, 12, 14, 22])
    status, stdout, _ = ctloc(
        "fetch", even, uneven, "--range", "0:1", "--format", "nifti", "--out", tmp_path / "out", "--json"
    )
    assert [json.loads(line)["reason"] for line in stdout.splitlines()] == [None, "no-geometry"]
    assert status == 1
