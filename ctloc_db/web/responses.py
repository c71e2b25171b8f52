"""Builds responses: JSON in the CLI's format, pixels and errors."""

import json
import logging
from http import HTTPStatus
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ctloc_db.errors import CtlocError, Reason, RefusalError, UsageError, describe_error
from ctloc_db.imaging.rendering import RenderedImage

_STATUS_BY_REASON = {
    Reason.NOT_FOUND: 404,
    Reason.CHANGED: 409,
    Reason.TOO_LARGE: 413,
    Reason.INTERNAL_ERROR: 500,
    Reason.UNAVAILABLE: 503,
}
_log = logging.getLogger(__name__)


def make_json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content, default=str) + "\n", status, media_type="application/json")


def make_pixel_response(image: RenderedImage) -> Response:
    rows, columns = image.hu.shape
    geometry = {"Rows": rows, "Columns": columns, "Width-Mm": image.width_mm, "Height-Mm": image.height_mm}
    geometry |= {} if image.at is None else {"At": image.at}
    headers = {f"X-{name}": f"{value:g}" for name, value in geometry.items()}
    return Response(image.hu.astype("<i2").tobytes(), headers=headers, media_type="application/octet-stream")


def make_error_response(error: Exception) -> Response:
    status, reason, message = _classify_error(error)
    if status == 500:
        _log.error(message)  # a traceback could quote a path or a name
    response = make_json_response({"status": "error", "reason": reason, "message": message}, status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _classify_error(error: Exception) -> tuple[int, str, str]:
    if isinstance(error, HTTPException):
        return error.status_code, HTTPStatus(error.status_code).phrase.lower().replace(" ", "-"), error.detail
    if isinstance(error, RequestValidationError):
        problems = (f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()[:5])
        return 400, "bad-request", "; ".join(problems)
    if isinstance(error, UsageError):
        return 400, "bad-request", str(error)
    if isinstance(error, ClientDisconnect):
        return 400, "bad-request", "The client disconnected before the request was complete"
    if type(error) is CtlocError:
        return 409, "conflict", str(error)
    reason, message = describe_error(error)
    return _STATUS_BY_REASON.get(reason, 422 if isinstance(error, RefusalError) else 500), reason, message
