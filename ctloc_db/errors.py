"""The user-facing exceptions and the reason codes."""

import traceback
from enum import StrEnum
from pathlib import Path


class Reason(StrEnum):
    """Why an input was skipped, refused or given no position. `docs/reasons.md` explains each code."""

    # Reading scans
    NOT_FOUND = "not-found"
    NOT_A_SCAN = "not-a-scan"
    NOT_CT = "not-ct"
    LOCALIZER = "localizer"
    NO_GEOMETRY = "no-geometry"
    STRAY_IMAGE = "stray-image"
    NOT_TRANSVERSE = "not-transverse"
    NOT_HOUNSFIELD = "not-hounsfield"
    UNREADABLE = "unreadable"
    NO_DECODER = "no-decoder"
    TOO_LARGE = "too-large"

    # Predicting positions
    EMPTY = "empty"
    UNFAMILIAR = "unfamiliar"
    AMBIGUOUS = "ambiguous"
    INCONSISTENT = "inconsistent"

    # Annotations
    BAD_ANNOTATION = "bad-annotation"
    SEVERAL_VOLUMES = "several-volumes"

    # Evaluating
    SEEN_PATIENT = "seen-patient"
    DUPLICATE = "duplicate"

    # Aligning and fetching
    NOT_COVERED = "not-covered"
    CHANGED = "changed"
    EXISTS = "exists"
    REJECTED = "rejected"

    # Any job
    UNAVAILABLE = "unavailable"
    INTERNAL_ERROR = "internal-error"


class WarningCode(StrEnum):
    """An anomaly of a volume that was located nonetheless. `docs/reasons.md` explains each code."""

    NO_ORIENTATION = "no-orientation"
    CONFLICTING_ORIENTATION = "conflicting-orientation"
    GAP = "gap"
    UNEVEN_SPACING = "uneven-spacing"
    UNREADABLE_SLICES = "unreadable-slices"
    ROTATION_CORRECTED = "rotation-corrected"
    PADDING = "padding"
    OUT_OF_ORDER = "out-of-order"
    UPSIDE_DOWN = "upside-down"
    SPACING_CORRECTED = "spacing-corrected"
    RIVAL_COUNT = "rival-count"


class CtlocError(Exception):
    """An error that the user can correct. The CLI and the HTTP API show its message without a traceback."""


class UsageError(CtlocError, ValueError):
    """An invalid argument or setting."""


class UnavailableError(CtlocError):
    """A database or server is unreachable; a retry may succeed."""


class RefusalError(CtlocError):
    """Rejected input, with a `reason` code. `message` contains no path and no patient data."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def describe_error(error: Exception) -> tuple[Reason, str]:
    """A reason and a message that are safe to log. Other libraries' messages can contain a path or a name."""
    if isinstance(error, RefusalError):
        return error.reason, error.message
    if isinstance(error, UnavailableError):
        return Reason.UNAVAILABLE, str(error)
    if isinstance(error, OSError) and error.strerror:
        return Reason.UNAVAILABLE, f"Operating system error: {error.strerror}"
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [frame for frame in frames if "ctloc_db" in Path(frame.filename).parts]
    source_location = (
        f" at {Path(package_frames[-1].filename).name}:{package_frames[-1].lineno}" if package_frames else ""
    )
    return (
        Reason.INTERNAL_ERROR,
        f"Internal error in ctloc ({type(error).__name__}{source_location}); please report it",
    )
