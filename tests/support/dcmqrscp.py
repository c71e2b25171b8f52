"""DCMTK's archive, for tests. Debian package: `dcmtk`.

It has no setting for its listening address, and admits only CTLOC on this machine.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pydicom
import pytest

from tests.support.ingestion import wait_until
from tests.support.orthanc import NO_DELAY, encode_dataset, find_free_port
from tests.support.pgbouncer import is_listening

CONFIGURATION = """
MaxPDUSize = 131072
MaxAssociations = 16
HostTable BEGIN
ctloc = (CTLOC, localhost, {move_port})
HostTable END
VendorTable BEGIN
VendorTable END
AETable BEGIN
ARCHIVE {directory} RW (500, 1024mb) ctloc
AETable END
"""


class Archive:
    def __init__(self, directory, port):
        self.directory, self.dicom = directory, f"dicom://ARCHIVE@127.0.0.1:{port}"

    def upload(self, datasets):
        files = [self.get_file_path(dataset) for dataset in datasets]
        for file, dataset in zip(files, datasets, strict=True):
            file.write_bytes(encode_dataset(dataset))
        subprocess.run(["dcmqridx", self.directory, *files], check=True, capture_output=True)

    def get_file_path(self, dataset):
        return self.directory / f"{dataset.SOPInstanceUID}.dcm"

    def read_datasets(self):
        return [pydicom.dcmread(file) for file in self.directory.glob("*.dcm")]


@contextmanager
def run_dcmqrscp(directory, *options, move_port=1):
    """`move_port` is the port of the C-MOVE destination CTLOC."""
    if not shutil.which("dcmqrscp"):
        pytest.skip("needs dcmtk")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "dcmqrscp.cfg").write_text(CONFIGURATION.format(directory=directory, move_port=move_port))
    port = find_free_port()
    command = ["dcmqrscp", "--config", directory / "dcmqrscp.cfg", *options, str(port)]
    with (directory / "dcmqrscp.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | NO_DELAY)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(("127.0.0.1", port)), "dcmqrscp")
        yield Archive(directory, port)
    finally:
        process.kill()
        process.wait()
