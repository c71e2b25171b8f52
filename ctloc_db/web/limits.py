"""The server's request and cache limits. `docs/http.md` lists the same values."""

from dataclasses import dataclass

from ctloc_db.imaging.limits import GIB


@dataclass(frozen=True)
class Limits:
    """The field names are JSON keys of `GET /api/about`."""

    upload_bytes: int = 4 * GIB
    upload_files: int = 20_000
    upload_volumes: int = 100
    uploads_kept: int = 16  # above this or `bytes_kept`, the least recently used upload is evicted
    bytes_kept: int = 8 * GIB
    idle_s: float = 3600  # an upload that is unused for this long is evicted
    transfers: int = 8  # concurrent uploads and downloads
    stalled_s: float = 60  # an upload that receives no data for this long is aborted
    json_bytes: int = 64 * 1024
