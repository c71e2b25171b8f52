"""HTTP for DICOMweb: credential scope, timeouts, retries, a response size limit and a byte count."""

import os
import re
from collections.abc import Mapping, Sequence
from email.message import Message
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ctloc_db import forks
from ctloc_db.errors import Reason, RefusalError, UnavailableError, UsageError
from ctloc_db.imaging import limits
from ctloc_db.imaging.sources.dicomweb.credentials import get_authorization_header

CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 120
MAX_RETRIES = 4
BACKOFF_S = 0.5  # doubled on each retry, unless the server sends Retry-After
MAX_RETRY_DELAY_S = 60
_MAX_PREAMBLE_BYTES = 16 * 1024  # of a multipart response, up to its first part's content
_TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
_CREDENTIALS_HINT = (
    "Set CTLOC_DICOMWEB_USER and CTLOC_DICOMWEB_PASSWORD, or CTLOC_DICOMWEB_TOKEN, "
    "and set CTLOC_DICOMWEB_SERVER to the base URL that they belong to"
)


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    def get_single_part(self) -> bytes:
        """The content of a multipart response with one part; empty if the part is incomplete."""
        header = Message()
        header["Content-Type"] = self.headers.get("Content-Type", "")
        if (boundary := header.get_boundary()) is None:
            return self.body
        delimiter = b"--" + re.escape(boundary.encode())
        start = re.search(
            delimiter + rb"[ \t]*\r\n([^\r\n]+\r\n){0,100}\r\n", self.body[:_MAX_PREAMBLE_BYTES]
        )
        end = start and re.compile(rb"\r\n" + delimiter + rb"((--)?[ \t]*\r\n|--\s*\Z)").search(
            self.body, start.end()
        )
        return self.body[start.end() : end.start()] if start and end else b""


def validate_http_url(url: str) -> str:
    """Returns `url` without a trailing slash. Errors omit `url`, since it may contain a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if any(character in url for character in "@?#"):
        raise UsageError(
            f"A DICOMweb URL is stored, so it must not contain credentials or a query. {_CREDENTIALS_HINT}"
        )
    if not is_valid:
        raise UsageError("A DICOMweb URL looks like http://host:port/dicom-web")
    return url.rstrip("/")


class Transport:
    """A thread-safe HTTP session for one server."""

    def __init__(self, url: str, *, dicomweb_url: str | None = None) -> None:
        """If `url` is a server's native API, `dicomweb_url` selects the credentials to send."""
        self.bytes_moved, self._dicomweb_url = 0, dicomweb_url
        self._server_label = f"The DICOMweb server at {urlsplit(validate_http_url(url)).netloc}"
        self._lock = forks.Lock()
        self._open_session()
        # A child process that shared the connections would read its parent's responses.
        forks.register_fork_handler(self, Transport._open_session)

    def _open_session(self) -> None:
        import requests
        from urllib3 import Retry

        retry = Retry(
            status=MAX_RETRIES,
            connect=0,
            read=False,
            other=0,
            status_forcelist=_TRANSIENT_STATUSES,
            backoff_factor=BACKOFF_S,
            retry_after_max=MAX_RETRY_DELAY_S,
            raise_on_status=False,
        )
        self._session = requests.Session()
        self._session.auth = self._add_authorization  # also keeps requests from reading ~/.netrc
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        self._session.headers["Accept-Encoding"] = "identity"

    def get(self, url: str, accept: str, query: Sequence[tuple[str, Any]] = ()) -> HttpResponse:
        """Raises `UnavailableError` for faults of the server, the network or the credentials.

        HTTP 500 is returned, since it may concern only the requested resource.
        """
        response, authorization = self._send_request(url, accept, query)
        if (
            response.status in (401, 403)
            and authorization
            and get_authorization_header(rejected_header=authorization) != authorization
        ):
            response, authorization = self._send_request(url, accept, query)
        self._check_status(response.status, bool(authorization))
        return response

    def _send_request(
        self, url: str, accept: str, query: Sequence[tuple[str, Any]], *, may_retry: bool = True
    ) -> tuple[HttpResponse, Any]:
        """The response, and the Authorization header that was sent."""
        import requests

        try:
            with self._session.get(
                url,
                params=list(query),
                headers={"Accept": accept},
                timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
                allow_redirects=False,  # requests and credentials go only to the given URL
                stream=True,
            ) as response:
                result = HttpResponse(response.status_code, response.headers, self._read_body(response))
                return result, response.request.headers.get("Authorization")
        except requests.Timeout:
            problem = "did not respond in time"
        except requests.exceptions.SSLError:
            problem = "failed the TLS check; REQUESTS_CA_BUNDLE can name your site's certificates"
        except OSError:
            if may_retry:  # a server or proxy may close a keep-alive connection at any time
                return self._send_request(url, accept, query, may_retry=False)
            problem = "cannot be reached, or closed the connection"
        raise UnavailableError(f"{self._server_label} {problem}")

    def check_no_internal_error(self, response: HttpResponse) -> None:
        """For a request that depends on no stored image, so that HTTP 500 is a server failure."""
        if response.status == 500:
            raise UnavailableError(f"{self._server_label} failed (HTTP 500)")

    def close(self) -> None:
        self._session.close()

    def _add_authorization(self, request: Any) -> Any:
        url = self._dicomweb_url or request.url
        if _is_in_credential_scope(url) and (value := get_authorization_header()):
            request.headers["Authorization"] = value
        return request

    def _check_status(self, status: int, has_credentials: bool) -> None:
        if status in (401, 403):
            hint = (
                "Check CTLOC_DICOMWEB_USER and CTLOC_DICOMWEB_PASSWORD, or CTLOC_DICOMWEB_TOKEN"
                if has_credentials
                else f"It was sent no credentials. {_CREDENTIALS_HINT}"
            )
            raise UnavailableError(f"{self._server_label} refused access (HTTP {status}). {hint}")
        if status > 500 or status in _TRANSIENT_STATUSES:
            raise UnavailableError(f"{self._server_label} failed (HTTP {status})")
        if 300 <= status < 400:
            raise RefusalError(Reason.NOT_FOUND, f"{self._server_label} redirects; give the final URL")

    def _read_body(self, response: Any) -> bytes:
        quantity = "The size of the server's response in bytes"
        if (content_length := response.headers.get("Content-Length", "")).isdecimal():
            limits.check_limit(quantity, int(content_length), limits.MAX_RESPONSE_BYTES)
        blocks, size = [], 0
        for block in response.iter_content(limits.MIB):
            blocks.append(block)
            size += len(block)
            with self._lock:
                self.bytes_moved += len(block)
            limits.check_limit(quantity, size, limits.MAX_RESPONSE_BYTES)
        return b"".join(blocks)


def _is_in_credential_scope(url: str) -> bool:
    """Whether `url` is under CTLOC_DICOMWEB_SERVER."""
    if not (server := os.environ.get("CTLOC_DICOMWEB_SERVER", "").strip()):
        return False
    try:
        base, requested = _split_url_segments(validate_http_url(server)), _split_url_segments(url)
    except UsageError:
        raise UsageError("CTLOC_DICOMWEB_SERVER must be a URL like https://host:port/dicom-web") from None
    # Servers may treat any of these characters as a path separator.
    has_parent_segment = ".." in re.split(r"[/\\;]", unquote(urlsplit(url).path))
    return requested[: len(base)] == base and not has_parent_segment


def _split_url_segments(url: str) -> list[object]:
    """The scheme, host, port and each segment of the path."""
    parts = urlsplit(url)
    port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    return [parts.scheme, parts.hostname, port, *map(unquote, parts.path.split("/"))]
