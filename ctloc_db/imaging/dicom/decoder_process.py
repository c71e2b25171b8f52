"""The child process that decodes compressed frames. It is run by path to minimise imports.

A request is a line of JSON and the frame's bytes; the response is a line of JSON and the pixels' bytes.
"""

import faulthandler
import json
import os
import sys
from contextlib import suppress

_MAX_MEMORY_BYTES = 4 << 30  # a frame's header may declare any size


def serve_requests() -> None:
    import imagecodecs
    import numpy as np

    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    requests, responses = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keeps codec output out of the response stream
    responses.write(b"ready\n")
    responses.flush()
    for line in requests:
        request = json.loads(line)
        data = requests.read(request["size"])
        faulthandler.dump_traceback_later(request["timeout_s"], exit=True)
        pixels = b""
        try:
            decode = getattr(imagecodecs, f"{request['codec']}_decode")
            if request["codec"] == "dicomrle":
                image = np.frombuffer(decode(data, request["dtype"]), request["dtype"])
                image = image.reshape(request["shape"])
            else:
                image = decode(data).squeeze()
            if list(image.shape) != request["shape"]:
                raise ValueError("the decoded shape differs from the requested shape")
            response, pixels = {"dtype": image.dtype.str}, image.tobytes()
        except ImportError:
            response = {"error": "missing"}
        except Exception:
            response = {"error": "damaged"}
        faulthandler.cancel_dump_traceback_later()
        responses.write(json.dumps({**response, "size": len(pixels)}).encode() + b"\n")
        responses.write(pixels)
        responses.flush()


if __name__ == "__main__":
    serve_requests()
