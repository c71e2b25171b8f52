"""The interface of every source of images."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, Self

if TYPE_CHECKING:
    from ctloc_db.errors import RefusalError
    from ctloc_db.imaging.dicom.slices import Slice
    from ctloc_db.imaging.volume import Image, Skipped, Volume


class ImageSource(Protocol):
    """A path or URL that contains scans. A `location` parameter identifies one volume in the source."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes idle connections."""
        return

    @property
    def bytes_moved(self) -> int:
        """The bytes received over the network so far, including pixel reads of the source's volumes."""
        return 0

    def read_scans(self) -> Iterator[Volume | Skipped]:
        """Yields each volume in the source, and a `Skipped` for each unusable input."""

    def read_headers(self, location: str, images: Sequence[Image]) -> list[Slice | RefusalError]:
        """The current DICOM headers of the `images` that still exist, and possibly of other images."""

    def build_volume(self, location: str, slices: list[Slice]) -> Volume:
        """A volume of `slices` from `read_headers`, which reads its pixels from this source."""

    def read_originals(self, location: str, images: Sequence[Image]) -> Iterator[bytes]:
        """Each image's original DICOM file, in order. Raises `RefusalError` if missing or replaced."""
