"""A real Orthanc with DICOMweb, for tests. Debian packages: `orthanc` and `orthanc-dicomweb`.

Orthanc has no setting for its listening address. It rejects HTTP clients that are not on loopback,
and its DICOM port is closed unless a test opens it.
"""

import io
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pydicom
import pytest
import requests

PROGRAM = shutil.which("Orthanc") or "/usr/sbin/Orthanc"
PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"
NO_DELAY = {"TCP_NODELAY": "1"}  # otherwise DCMTK waits 40 ms at each message


class Orthanc:
    def __init__(self, settings, login):
        self.dicom = f"dicom://ORTHANC@127.0.0.1:{settings['DicomPort']}"
        self.url = f"http://127.0.0.1:{settings['HttpPort']}"
        self.dicomweb = f"{self.url}/dicom-web"
        self.storage_directory = Path(settings["StorageDirectory"])
        self.session = requests.Session()
        self.session.auth = login

    def upload(self, scan):
        """Stores a directory's files or a list of datasets, and returns the last one's series URL."""
        for item in sorted(scan.iterdir()) if isinstance(scan, Path) else scan:
            data = item.read_bytes() if isinstance(item, Path) else encode_dataset(item)
            self.session.post(f"{self.url}/instances", data=data, timeout=30).raise_for_status()
        last = pydicom.dcmread(io.BytesIO(data), stop_before_pixels=True)
        return f"{self.dicomweb}/studies/{last.StudyInstanceUID}/series/{last.SeriesInstanceUID}"

    def delete(self, uid):
        """Removes the study, series or instance with this UID."""
        for resource in self.session.post(f"{self.url}/tools/lookup", data=str(uid), timeout=30).json():
            self.session.delete(self.url + resource["Path"], timeout=30).raise_for_status()

    def delete_files(self, datasets):
        """Simulates lost storage: the instances stay in Orthanc's index."""
        uids = {dataset.SOPInstanceUID for dataset in datasets}
        for path in self.storage_directory.glob("*/*/*"):
            if pydicom.dcmread(path, stop_before_pixels=True).SOPInstanceUID in uids:
                path.unlink()


@contextmanager
def run_orthanc(directory, login=None, **settings):
    """An Orthanc with its data in `directory`. `login` is (user, password); the rest is configuration."""
    if not (Path(PROGRAM).exists() and Path(PLUGIN).exists()):
        pytest.skip("needs orthanc and orthanc-dicomweb")
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    configuration = {
        "HttpPort": find_free_port(),
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "DicomPort": find_free_port(),
        "AuthenticationEnabled": bool(login),
        "RegisteredUsers": dict([login] if login else []),
        "StorageDirectory": str(directory / "storage"),
        "IndexDirectory": str(directory / "storage"),
        "SyncStorageArea": False,
        "HttpThreadsCount": 16,
        "Plugins": [PLUGIN],
        "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
    } | settings
    (directory / "orthanc.json").write_text(json.dumps(configuration))
    with (directory / "orthanc.log").open("w") as log:
        process = subprocess.Popen(
            [PROGRAM, str(directory / "orthanc.json")], stdout=log, stderr=log, env=os.environ | NO_DELAY
        )
    orthanc = Orthanc(configuration, login)
    try:
        _wait_until_ready(orthanc, process, directory / "orthanc.log")
        yield orthanc
    finally:
        orthanc.session.close()
        process.kill()
        process.wait()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until_ready(orthanc, process, log):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if orthanc.session.get(f"{orthanc.url}/system", timeout=5).ok:
                return
        time.sleep(0.05)
    raise RuntimeError(f"Orthanc did not start:\n{log.read_text()[-2000:]}")


def encode_dataset(dataset):
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, dataset, enforce_file_format=True)
    return buffer.getvalue()
