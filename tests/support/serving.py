"""Runs the real server in a thread."""

import queue
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from ctloc_db.web.limits import Limits
from ctloc_db.web.service import run_server

TIMEOUT_S = 120


@dataclass
class RunningServer:
    link: str  # as printed
    url: str
    token: str
    http: httpx.Client  # sends the token; paths are relative to /api
    directory: Path

    def list_stored_files(self):
        return [path for path in self.directory.rglob("*") if path.is_file() and path.name != "lock"]

    def upload(self, path):
        """The name of the one scan in a file or directory."""
        (scan,) = self.http.post("uploads", files=make_upload_parts(path)).json()["scans"]
        return scan["scan"]


def make_upload_parts(path):
    """A file, or a directory's files, as a browser sends them."""
    files = sorted(entry for entry in path.rglob("*") if entry.is_file()) if path.is_dir() else [path]
    return [("file", (str(file.relative_to(path.parent)), file.read_bytes())) for file in files]


@contextmanager
def run_http_server(client, directory, names=(), **limits):
    links, stop = queue.Queue(), threading.Event()
    options = {"address": ("127.0.0.1", 0), "allowed_hosts": names, "token": None, "limits": Limits(**limits)}
    thread = threading.Thread(
        target=run_server, args=(client, directory), kwargs=options | {"ready": links.put, "stop": stop}
    )
    thread.start()
    try:
        link = links.get(timeout=TIMEOUT_S)
        url, token = link.split("#token=")
        headers = {"Authorization": f"Bearer {token}"}
        with httpx.Client(base_url=f"{url}api", headers=headers, timeout=TIMEOUT_S, trust_env=False) as http:
            yield RunningServer(link, url, token, http, directory)
    finally:
        stop.set()
        thread.join()
