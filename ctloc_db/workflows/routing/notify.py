"""POSTs a match to a URL. The URL can contain a secret, so no message quotes any part of it."""

import json
from dataclasses import dataclass, field, fields
from urllib.parse import urlsplit

from ctloc_db.errors import Reason, RefusalError, UnavailableError, UsageError
from ctloc_db.results import Delivery, Match
from ctloc_db.series_metadata import SeriesMetadata

CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 30
_TRANSIENT_STATUSES = (408, 425, 429)
# Paths and free text can contain a patient's name.
_PRIVATE_KEYS = {"source", "location", "tags", "tags_error"} | {
    attribute.name for attribute in fields(SeriesMetadata) if not attribute.repr
}


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)

    def __post_init__(self) -> None:
        import requests

        try:
            requests.Request("POST", self.url).prepare()
            is_valid = urlsplit(self.url).scheme in ("http", "https")
        except ValueError, AttributeError, TypeError:
            is_valid = False
        if not is_valid:
            raise UsageError("The value must be a URL such as https://host/path.")

    def __str__(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/..."


def post_match(webhook: Webhook, match: Match, delivery: Delivery) -> None:
    """Raises unless the server responds with a 2xx status."""
    import requests

    body = {key: value for key, value in vars(match).items() if key not in _PRIVATE_KEYS}
    body |= {"route": delivery.route, "delivery": delivery.delivery, "resend": delivery.resend}
    login = requests.utils.get_auth_from_url(webhook.url)
    try:
        with requests.post(
            webhook.url,
            data=json.dumps(body, default=str),
            # Unlike delivery ids, volume ids are not reused after a restore.
            headers={
                "Content-Type": "application/json",
                "Idempotency-Key": f"ctloc-{delivery.volume}-{delivery.delivery}",
            },
            auth=login if any(login) else lambda request: request,  # with None, requests reads ~/.netrc
            timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
            allow_redirects=False,
            stream=True,  # the response body is never read
        ) as response:
            status = response.status_code
    except requests.Timeout:
        raise UnavailableError("The `notify` server did not respond in time") from None
    except requests.exceptions.SSLError:
        raise UnavailableError(
            "The `notify` server failed the TLS check; REQUESTS_CA_BUNDLE can name your site's certificates"
        ) from None
    except OSError:
        raise UnavailableError("The `notify` server cannot be reached, or closed the connection") from None
    if status >= 500 or status in _TRANSIENT_STATUSES:
        raise UnavailableError(f"The `notify` server failed (HTTP {status})")
    if 300 <= status < 400:
        raise RefusalError(
            Reason.REJECTED, f"The `notify` server redirects (HTTP {status}); give the final URL"
        )
    if not 200 <= status < 300:
        raise RefusalError(Reason.REJECTED, f"The `notify` server refused the request (HTTP {status})")
