"""The entries of annotation files, before they are matched with a scan's slices."""

from dataclasses import dataclass
from pathlib import Path

from ctloc_db.anatomy.labels import make_annotation_error
from ctloc_db.errors import Reason, RefusalError

MAX_TEXT_BYTES = 200 * 2**20


@dataclass(frozen=True, slots=True)
class Mark:
    """A level and at least one identifier of its slice."""

    source_label: str  # the location in the file, such as "Line 7"
    level: str | float  # a landmark's exact name, or a position
    z_mm: float | None = None
    instance_uid: str | None = None
    instance_number: int | None = None


@dataclass(frozen=True, slots=True)
class InvalidMark:
    """A row or point that cannot be used."""

    source_label: str
    problem: str

    def __str__(self) -> str:
        return f"{self.source_label}: {self.problem}"


def read_text(path: Path, description: str) -> str:
    """The text of an annotation file, which error messages call `description`."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_TEXT_BYTES:
                raise RefusalError(Reason.TOO_LARGE, f"The {description} is over {MAX_TEXT_BYTES >> 20} MB")
            return file.read(MAX_TEXT_BYTES).decode("utf-8-sig")
    except OSError as error:
        reason = Reason.NOT_FOUND if isinstance(error, FileNotFoundError) else Reason.UNREADABLE
        raise RefusalError(reason, f"Cannot read the {description}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise make_annotation_error(
            f'The {description} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
        ) from None
