"""Destinations for routes on the loopback interface: a C-STORE receiver and an HTTP server."""

import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pynetdicom import AE, StoragePresentationContexts, evt

from tests.support.orthanc import find_free_port


class DicomReceiver:
    """`transfers` has the datasets of each released association. It refuses connections until run."""

    def __init__(self, title):
        self.title, self.port = title, find_free_port()
        self.url = f"dicom://{title}@127.0.0.1:{self.port}"
        self.transfers, self.on_store = [], lambda image_count: None

    @contextmanager
    def run(self):
        datasets = defaultdict(list)

        def store_image(event):
            datasets[event.assoc].append(event.dataset)
            self.on_store(len(datasets[event.assoc]))
            return 0

        entity = AE(self.title)
        entity.supported_contexts = StoragePresentationContexts
        handlers = [
            (evt.EVT_C_STORE, store_image),
            (evt.EVT_RELEASED, lambda event: self.transfers.append(datasets.pop(event.assoc, []))),
        ]
        entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)
        try:
            yield self
        finally:
            entity.shutdown()


@contextmanager
def run_webhook_server():
    """Records `requests` as (path, headers, body), and responds with the status that `respond()` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append((self.path, self.headers, json.loads(body)))
            self.send_response(server.respond())
            self.send_header("Location", f"{server.url}/redirected")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.respond = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            lambda: 204,
        )
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
