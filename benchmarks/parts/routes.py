"""Every route of the HTTP API, on a small and a large input, through a real server on the loopback."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from benchmarks.bench import CTLOC, Bench, print_header, print_row
from benchmarks.synthetic.scenarios import Scenario, open_scenario

_BOUNDARY = secrets.token_hex(16)


def measure(bench: Bench) -> None:
    columns = []
    for large in (False, True):
        with open_scenario(bench, large) as scenario:
            with bench.connect(scenario.database) as client:
                client.index(scenario.scan, scenario.prior)
            start = time.perf_counter()
            with _run_server(bench, scenario) as server:
                columns.append({"`ctloc serve` is ready": 1000 * (time.perf_counter() - start)})
                columns[-1] |= _time_routes(server, scenario)
    print_header("HTTP routes (ms)", "request", "small", "large")
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))


@contextmanager
def _run_server(bench: Bench, scenario: Scenario) -> Iterator[httpx.Client]:
    token = secrets.token_hex(16)
    environment = {"CTLOC_DATABASE_URL": bench.get_url(scenario.database), "CTLOC_TOKEN": token}
    command = [CTLOC, "serve", "--port", "0"]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            link = process.stdout.readline().split()[-1]
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(base_url=f"{link}api", headers=headers, timeout=600, trust_env=False) as server:
                yield server
        finally:
            process.terminate()


def _time_routes(server: httpx.Client, scenario: Scenario) -> dict[str, float]:
    times = {}

    def send_request(request: str, note: str = "", **content: object) -> httpx.Response:
        method, path = request.split()
        start = time.perf_counter()
        response = server.request(method, path.format(**names), **content).raise_for_status()
        times[f"`{request}`{note}"] = 1000 * (time.perf_counter() - start)
        return response

    def send_scan(request: str) -> httpx.Response:
        return send_request(
            request,
            content=_iter_multipart_body(scenario),
            headers={"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"},
        )

    names: dict[str, object] = {"stored": scenario.volume}
    for _ in range(2):  # the first loads the model
        send_request("POST /locate", ", one slice", content=min(scenario.prior.iterdir()).read_bytes())
    send_scan("POST /locate")
    upload = send_scan("POST /uploads").json()
    names |= {"upload": upload["upload"], "scan": upload["scans"][0]["scan"]}
    for path in (
        "/uploads",
        "/scans/{stored}",
        "/scans/{scan}/slices/50",
        "/scans/{scan}/slices/50/neighbours",
        "/scans/{scan}/sections/coronal",
        "/scans/{scan}/sections/sagittal",
        "/scans/{scan}/landmarks",
        "/find?covers=t12:l3",
        "/find?like={scan}&limit=10",
        "/align?a={scan}&b={stored}",
        "/fetch?volume={stored}&range=t12:l1",
        "/fetch/plan?volume={stored}&range=t12:l1",
        "/range?range=liver",
        "/priors?scan={stored}&undated=true",
        "/audit",
        "/review",
        "/volumes/{stored}/correction",
        "/corrections/summary",
        "/deliveries",
        "/organs",
        "/scans",
        "/scans/{stored}/version",
        "/volumes",
        "/about",
        "/models",
        "/runs",
        "/runs/1",
        "/runs/1/worst",
        "/runs/1/plots/along-body",
        "/jobs",
        "/jobs/summary",
    ):
        send_request(f"GET {path}")
    send_request("POST /jobs/1/retry")
    send_request("POST /volumes/{stored}/correction", json={"shift": "up"})
    send_request("POST /scans/{scan}/landmarks/preview", json=scenario.landmarks)
    send_request("PUT /scans/{scan}/landmarks", json=scenario.landmarks)
    names["prior"] = scenario.volume + 1
    server.post(f"/volumes/{names['prior']}/correction", json={"accept": True}).raise_for_status()
    send_request("POST /volumes/{prior}/promotion")
    send_request("DELETE /uploads/{upload}")
    return times


def _iter_multipart_body(scenario: Scenario) -> Iterator[bytes]:
    """Streamed, with one file open at a time."""
    for file in scenario.scan.iterdir():
        head = (
            f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="files"; filename="{file.name}"\r\n\r\n'
        )
        yield head.encode() + file.read_bytes() + b"\r\n"
    yield f"--{_BOUNDARY}--\r\n".encode()
