"""Middleware that checks each request's Host, Origin, token and size, and adds the security headers."""

import hmac
import re
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.limits import check_limit
from ctloc_db.web.limits import Limits
from ctloc_db.web.responses import make_error_response

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_UPLOAD_PATHS = ("/api/locate", "/api/uploads")
_PUBLIC_PATH_PATTERN = re.compile(
    r"/|/docs|/static/[\w/-]+\.(js|css|svg)"
)  # static files, which contain no data
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d{1,5})?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, token: str, allowed_hosts: Iterable[str], limits: Limits) -> None:
        self._app, self._token, self._limits = app, token.encode(), limits
        self._allowed_hosts = {name.lower().strip("[]") for name in (*LOOPBACK_NAMES, *allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        max_bytes = self._limits.upload_bytes if scope["path"] in _UPLOAD_PATHS else self._limits.json_bytes
        received_bytes, has_response_started = 0, False

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise RefusalError(Reason.TOO_LARGE, f"The request is over the limit of {max_bytes:,} bytes")
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._check_host_and_origin(headers)
            if not _PUBLIC_PATH_PATTERN.fullmatch(scope["path"]):
                self._check_token(headers)
            check_limit("The request's size in bytes", int(headers.get("content-length", 0)), max_bytes)
            await self._app(scope, receive_with_limit, send_with_headers)
        except Exception as error:
            response = make_error_response(error)
            if not has_response_started:
                await response(scope, receive, send_with_headers)

    def _check_host_and_origin(self, headers: Headers) -> None:
        """Rejects cross-origin requests and DNS rebinding."""
        host = headers.get("host", "").lower()
        if not (match := _HOST_PATTERN.fullmatch(host)) or (match[1] or match[2]) not in self._allowed_hosts:
            raise HTTPException(421, "The Host header is not allowed; add the name with --allow-host")
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "The Origin header must match the Host header")

    def _check_token(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._token):
            message = "Send the server's token as the header `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
