"""Limits on input size. `docs/scans.md` lists the same values."""

from ctloc_db.errors import Reason, RefusalError

MIB = 1 << 20
GIB = 1 << 30

MAX_MATRIX = 4096  # rows or columns of a slice
MIN_MATRIX = 8
MAX_FIELD_MM = 1500
MIN_FIELD_MM = 20
MAX_SLICES = 20_000  # in one volume
MAX_TIME_POINTS = 100
MAX_DEFLATED_BYTES = 256 * MIB  # a deflated DICOM file is decompressed in memory
MAX_UNPACKED_BYTES = 8 * GIB  # one file in a zip, or one compressed volume
MAX_ZIP_BYTES = 256 * GIB  # a zip's total uncompressed size, including nested zips
MAX_ZIP_MEMBERS = 500_000
MAX_ZIP_DEPTH = 3
MAX_RESPONSE_BYTES = 2 * GIB  # one response of a DICOMweb server, which is held in memory
MAX_SERIES_BYTES = 4 * GIB  # one transfer to or from a DIMSE server, also held in memory
DECODE_TIMEOUT_S = 60


def check_limit(subject: str, amount: float, limit: int) -> None:
    """Raises `RefusalError` if `amount` exceeds `limit`."""
    if amount > limit:
        raise RefusalError(Reason.TOO_LARGE, f"{subject} is {amount:,.0f}; the limit is {limit:,}")
