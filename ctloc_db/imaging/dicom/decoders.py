"""Decodes compressed frames in child processes, so that a codec crash affects only one frame.

The children are plain subprocesses: `multiprocessing` would import the user's script again, or fork
a process that has threads. They start on first use and exit with this process.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ctloc_db.concurrency import CORE_COUNT
from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging import limits

_JPEG_FAMILY = "1.2.840.10008.1.2.4."
CODECS = {
    "1.2.840.10008.1.2.5": "dicomrle",
    **{f"{_JPEG_FAMILY}{n}": "jpeg" for n in (50, 51, 57, 70)},
    **{f"{_JPEG_FAMILY}{n}": "jpegls" for n in (80, 81)},
    **{f"{_JPEG_FAMILY}{n}": "jpeg2k" for n in (90, 91, 201, 202, 203)},
    **{f"{_JPEG_FAMILY}{n}": "jpegxl" for n in (110, 112)},
}
"""imagecodecs' name for the codec of each compressed transfer syntax."""
LOSSY_SYNTAXES = {f"{_JPEG_FAMILY}{n}" for n in (50, 51, 81, 91, 112, 203)}  # lossy or optionally lossy


class _DecoderProcess:
    def __init__(self) -> None:
        script = Path(__file__).with_name("decoder_process.py")
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        start_error = UnavailableError("The process that decodes compressed DICOM did not start")
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | environment,
                start_new_session=True,  # so that a terminal signal is not mistaken for a corrupt frame
            )
        except OSError as error:
            raise start_error from error
        assert self.process.stdin and self.process.stdout
        self._requests, self._responses = self.process.stdin, self.process.stdout
        if b"ready\n" not in self._responses:
            self.stop()
            raise start_error

    def send_request(self, request: dict, data: bytes) -> tuple[dict, bytes]:
        """Raises `OSError` or `ValueError` if the child dies."""
        self._requests.write(json.dumps({**request, "size": len(data)}).encode() + b"\n")
        self._requests.write(data)
        self._requests.flush()
        response = json.loads(self._responses.readline())
        pixels = self._responses.read(response["size"])
        if len(pixels) != response["size"]:
            raise BrokenPipeError
        return response, pixels

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._responses.close()
        with suppress(OSError):
            self._requests.close()


class _DecoderPool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle: list[_DecoderProcess] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(CORE_COUNT)

    def send_request(self, request: dict, data: bytes) -> tuple[dict, bytes]:
        with self._slots:
            child = self._acquire_child()
            try:
                result = child.send_request(request, data)
            except BaseException:
                child.stop()
                raise
            self.idle.append(child)
            return result

    def stop(self) -> None:
        with self._lock:
            while self.idle:
                self.idle.pop().stop()

    def _acquire_child(self) -> _DecoderProcess:
        with self._lock:
            while self.idle:
                child = self.idle.pop()
                if child.process.poll() is None:
                    return child
                child.stop()
        return _DecoderProcess()


pool = _DecoderPool()
atexit.register(pool.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)  # the children belong to the parent


def decode_frame(data: bytes, syntax: str, shape: tuple[int, int], dtype: np.dtype) -> NDArray:
    """Returns one frame's values in the codec's dtype, which may be unsigned for signed data."""
    codec = CODECS[syntax]
    request = {"codec": codec, "shape": shape, "dtype": dtype.str, "timeout_s": limits.DECODE_TIMEOUT_S}
    try:
        response, pixels = pool.send_request(request, data)
    except OSError, ValueError:
        raise RefusalError(Reason.UNREADABLE, f"The {codec} decoder crashed or hung on the pixels") from None
    if response.get("error") == "missing":
        raise RefusalError(Reason.NO_DECODER, f"The installed imagecodecs has no {codec} decoder")
    if "error" in response:
        raise RefusalError(Reason.UNREADABLE, f"The compressed ({codec}) pixels are damaged")
    return np.frombuffer(pixels, response["dtype"]).reshape(shape)
