"""Sends slices of a volume to a DICOM server without writing them to disk."""

from functools import partial

from ctloc_db.catalog.context import Context
from ctloc_db.imaging import limits
from ctloc_db.imaging.sources.dimse.address import Peer
from ctloc_db.imaging.volume import Volume
from ctloc_db.workflows.fetch.files import CopyResult, compute_file_fraction, read_verified_files


def send_slices(context: Context, volume: Volume, indices: range, peer: Peer) -> CopyResult:
    """Verifies all files before sending any, because a transfer cannot be undone."""
    from ctloc_db.imaging.sources.dimse.sending import send_files  # pynetdicom is slow to import

    def read_files(copy: Volume, rows: list[int]) -> tuple[Volume, list[bytes]]:
        files, size = [], 0
        for _, data in read_verified_files(context, copy, rows):
            limits.check_limit(
                "The size of the slices in bytes", size := size + len(data), limits.MAX_SERIES_BYTES
            )
            files.append(data)
        return copy, files

    copy, files = volume.use_copy(indices, read_files)
    send_files(peer, files, partial(context.track_progress, "Sending slices"))
    return CopyResult(copy, [], sum(map(len, files)), compute_file_fraction(volume, indices))
