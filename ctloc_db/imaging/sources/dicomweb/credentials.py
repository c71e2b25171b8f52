"""Credentials for a DICOMweb server. A running process can renew its token."""

import os
import shlex
import subprocess
from base64 import b64encode
from pathlib import Path

from ctloc_db import forks
from ctloc_db.errors import UnavailableError, UsageError

COMMAND_TIMEOUT_S = 60
_lock = forks.Lock()
_header_by_command: dict[str, str] = {}


def get_authorization_header(rejected_header: str | None = None) -> str | None:
    """A token command runs on first use, and again if its cached header equals `rejected_header`."""
    if token := _get_setting("TOKEN").strip():
        return _format_bearer_header(token, "CTLOC_DICOMWEB_TOKEN")
    if path := _get_setting("TOKEN_FILE"):
        return _format_bearer_header(_read_token_file(path), "CTLOC_DICOMWEB_TOKEN_FILE")
    if command := _get_setting("TOKEN_COMMAND").strip():
        with _lock:
            if _header_by_command.get(command) in (None, rejected_header):
                _header_by_command[command] = _format_bearer_header(
                    _run_token_command(command), "CTLOC_DICOMWEB_TOKEN_COMMAND's output"
                )
            return _header_by_command[command]
    credentials = os.fsencode(f"{_get_setting('USER')}:{_get_setting('PASSWORD')}")
    return f"Basic {b64encode(credentials).decode()}" if _get_setting("USER") else None


def _get_setting(name: str) -> str:
    return os.environ.get(f"CTLOC_DICOMWEB_{name}", "")


def _format_bearer_header(token: str, token_source: str) -> str:
    if not token:  # for example while another program rewrites the file
        raise UnavailableError(f"{token_source} contains no token")
    if not (token.isascii() and token.isprintable()):  # the HTTP library's error would quote it
        raise UsageError(f"{token_source} contains characters other than printable ASCII")
    return f"Bearer {token}"


def _read_token_file(path: str) -> str:
    try:
        return Path(path).read_text("latin-1").strip()
    except OSError as error:
        raise UnavailableError(f"Cannot read CTLOC_DICOMWEB_TOKEN_FILE: {error.strerror}") from None


def _run_token_command(command: str) -> str:
    """Error messages omit `command` and its output, since either may contain a secret."""
    try:
        arguments = shlex.split(command)
        process = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_TIMEOUT_S
        )
    except OSError, ValueError:
        problem = "cannot be started"
    except subprocess.TimeoutExpired:
        problem = f"timed out after {COMMAND_TIMEOUT_S} seconds"
    else:
        if not process.returncode:
            return process.stdout.decode("latin-1").strip()
        problem = f"exited with status {process.returncode}"
    raise UnavailableError(f"CTLOC_DICOMWEB_TOKEN_COMMAND {problem}")
