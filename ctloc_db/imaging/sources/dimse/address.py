"""DIMSE addresses and AE titles. Importing this module does not load pynetdicom."""

import os
import re
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote

from ctloc_db.errors import UsageError
from ctloc_db.imaging.sources.server import split_url

Network = IPv4Network | IPv6Network
TITLE_PATTERN = re.compile(r"[ -\[\]-~]{1,16}")
# Laxer than the standard, as servers are. Excludes wildcards and lists, which would match other images.
UID_PATTERN = re.compile(r"[0-9A-Za-z._-]{1,128}")
_BASE_URL_PATTERN = re.compile(
    r"dicom://([^@/:]+)@(?:([\w.-]+)|\[([0-9a-f:.]+)\]):([0-9]{1,5})", re.I | re.ASCII
)


class Peer(NamedTuple):
    title: str
    host: str
    port: int
    url: str

    def __str__(self) -> str:
        return f"The DICOM server {self.title} at {self.host}:{self.port}"


def is_dimse_url(source: str) -> bool:
    return source.lower().startswith("dicom://")


def parse_peer(url: str) -> Peer:
    """The error message omits `url`, which may contain a password by mistake."""
    base_url, *uids = split_url(url)
    match = _BASE_URL_PATTERN.fullmatch(base_url)
    title = unquote(match[1]).strip() if match else ""
    has_valid_uids = all(map(UID_PATTERN.fullmatch, filter(None, uids)))
    if not (match and TITLE_PATTERN.fullmatch(title) and 0 < int(match[4]) < 65536 and has_valid_uids):
        raise UsageError(
            "A DICOM URL looks like dicom://AE_TITLE@host:104, optionally followed by /studies/UID/series/UID"
        )
    return Peer(title, match[2] or match[3], int(match[4]), base_url)


def get_calling_title() -> str:
    if not TITLE_PATTERN.fullmatch(title := os.environ.get("CTLOC_DICOM_TITLE", "").strip() or "CTLOC"):
        raise UsageError(
            "CTLOC_DICOM_TITLE must be an AE title: up to 16 ASCII characters, with no backslash."
        )
    return title


def get_move_address() -> tuple[str, int] | None:
    """The host and port to listen on during a C-MOVE, or None if unset. The host may be empty."""
    text = os.environ.get("CTLOC_DICOM_MOVE_PORT", "").strip()
    return parse_host_and_port(text, "CTLOC_DICOM_MOVE_PORT") if text else None


def get_move_senders() -> list[Network]:
    """The networks that may send during a C-MOVE, in addition to the queried server."""
    try:
        networks = os.environ.get("CTLOC_DICOM_MOVE_FROM", "").replace(",", " ").split()
        return [ip_network(network, strict=False) for network in networks]
    except ValueError:
        raise UsageError("CTLOC_DICOM_MOVE_FROM must list addresses like 10.0.0.5,10.0.1.0/24.") from None


def parse_host_and_port(text: str | int, setting_name: str) -> tuple[str, int]:
    host, _, port = str(text).rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise UsageError(f"Write {setting_name} as PORT or HOST:PORT.")
    return host.strip("[]"), int(port)


def is_in_network(address: str, network: Network | None) -> bool:
    """A `network` of None means the loopback addresses."""
    ip = ip_address(address)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip in network if network else ip.is_loopback
