"""Runs the server: selects the token, opens the socket and builds the link."""

import logging
import os
import re
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import uvicorn

from ctloc_db.api.base_client import BaseClient
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.web.app import create_app
from ctloc_db.web.limits import Limits
from ctloc_db.web.security import LOOPBACK_NAMES

_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~+/=-]{16,256}")
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_SHUTDOWN_TIMEOUT_S = 5
_log = logging.getLogger(__name__)


def run_server(
    client: BaseClient,
    directory: Path,
    *,
    address: tuple[str, int],
    allowed_hosts: Sequence[str],
    token: str | None,
    ready: Callable[[str], object],
    stop: threading.Event,
    limits: Limits | None = None,
) -> None:
    configured_token = token or os.environ.get("CTLOC_TOKEN", "").strip()
    if configured_token and not _TOKEN_PATTERN.fullmatch(configured_token):
        raise UsageError(
            "The token must have 16 to 256 letters, digits or ._~+/=-. Try `openssl rand -hex 24`."
        )
    token = configured_token or secrets.token_hex(24)
    with _create_listener(*address) as listener:
        host = _LOOPBACK_BY_WILDCARD.get(address[0], address[0])
        if address[0] not in LOOPBACK_NAMES:
            _log.warning("This server does not encrypt. If other machines can reach it, use a TLS proxy.")
        link = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        # Browsers never send a fragment. A configured token is long-lived, so it must not reach logs.
        link += "" if configured_token else f"#token={token}"
        config = uvicorn.Config(
            create_app(client, directory, token, [host, *allowed_hosts], limits),
            log_config=None,
            access_log=False,  # a query string can contain a patient id
            server_header=False,
            ws="none",
            lifespan="on",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        )
        _Server(config, lambda: ready(link), stop).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    if not (0 <= port <= 65535 and host):
        raise UsageError(f"`host` must not be empty, and `port` must be from 0 to 65535 (got {port}).")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such address"
        raise CtlocError(f"Cannot listen on {host}, port {port}: {cause}. Try another.") from None
    # Connections inherit TCP_NODELAY. Without it, a small body waits 40 ms for the headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, ready: Callable[[], object], stop: threading.Event) -> None:
        super().__init__(config)
        self._ready, self._stop = ready, stop

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()
