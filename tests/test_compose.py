"""The compose files as `docker-compose config` resolves them, which needs no Docker daemon."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

PROGRAM = shutil.which("docker-compose")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs docker-compose")


def resolve_services(*override_files, **environment):
    files = [f"--file={name}" for name in ("docker-compose.yml", *override_files)]
    output = subprocess.check_output(
        [PROGRAM, *files, f"--env-file={os.devnull}", "--profile=web", "config", "--format=json"],
        cwd=Path(__file__).parents[1],
        env={"PATH": os.environ["PATH"], "CTLOC_DB_PASSWORD": "secret"} | environment,
    )
    return json.loads(output)["services"]


@pytest.mark.parametrize("variable", ["CTLOC_DICOMWEB_TOKEN_FILE", "REQUESTS_CA_BUNDLE"])
def test_file_setting_names_mounted_host_file(variable):
    services = resolve_services(**{variable: "/etc/site/file"})
    for service in (services["worker"], services["web"]):
        (mount,) = [
            volume for volume in service["volumes"] if volume["target"] == service["environment"][variable]
        ]
        assert (mount["source"], mount["read_only"]) == ("/etc/site/file", True)


def test_default_worker_has_no_ports_or_file_settings():
    worker = resolve_services()["worker"]
    assert "ports" not in worker
    assert (
        worker["environment"]["CTLOC_DICOMWEB_TOKEN_FILE"]
        == worker["environment"]["REQUESTS_CA_BUNDLE"]
        == ""
    )


def test_dicom_override_publishes_store_and_move_ports():
    options = "--receive 0.0.0.0:11112 --allow CT1@10.0.0.5"
    settings = {"CTLOC_DICOM_MOVE_PORT": "4242", "CTLOC_DICOM_MOVE_FROM": "10.0.0.6"}
    worker = resolve_services(
        "docker-compose.dicom.yml", CTLOC_WORKER_OPTIONS=options, CTLOC_SCANS="/srv/ct scans", **settings
    )["worker"]
    assert worker["command"] == ["worker", "--watch", "/srv/ct scans", *options.split()]
    assert {port["published"]: port["target"] for port in worker["ports"]} == {"11112": 11112, "4242": 4242}
    assert settings.items() <= worker["environment"].items()
