"""Sends DICOM files to a server by C-STORE, from memory."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pydicom
from pynetdicom import build_context

from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging.dicom import headers, pixels, tags
from ctloc_db.imaging.dicom.slices import parse_slices
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.sources.dimse.address import Peer
from ctloc_db.imaging.sources.dimse.association import get_status, make_abort_error, open_association

_UNCOMPRESSED_SYNTAXES = [tags.EXPLICIT_LITTLE, tags.IMPLICIT_LITTLE]


def send_files(
    peer: Peer, files: Sequence[bytes], track_progress: Callable[[Sequence[bytes]], Iterable[bytes]] = iter
) -> None:
    """Decompresses a file only if `peer` requires that. Raises unless `peer` accepts all `files`."""
    proposals = {
        (class_uid, syntax)
        for class_uid, stored_syntax in map(_read_class_and_syntax, files)
        for syntax in (stored_syntax, *_UNCOMPRESSED_SYNTAXES)
    }
    failure_counts: Counter[int] = Counter()
    with open_association(peer, [build_context(*proposal) for proposal in sorted(proposals)]) as association:
        accepted = {
            (context.abstract_syntax, context.transfer_syntax[0]) for context in association.accepted_contexts
        }
        for data in track_progress(files):
            class_uid, stored_syntax = _read_class_and_syntax(data)
            if not any(
                (class_uid, syntax) in accepted for syntax in (stored_syntax, *_UNCOMPRESSED_SYNTAXES)
            ):
                raise RefusalError(Reason.REJECTED, f"{peer} accepts no images of this SOP class")
            with translate_parse_errors("An image's file"):
                dataset: Any = pydicom.dcmread(io.BytesIO(data), force=True)
                dataset.file_meta.TransferSyntaxUID, dataset.SOPClassUID = stored_syntax, class_uid
                if (class_uid, stored_syntax) not in accepted and stored_syntax not in _UNCOMPRESSED_SYNTAXES:
                    dataset = _decompress_dataset(dataset, data)
            try:
                status = get_status(peer, association.send_c_store(dataset))
            except RuntimeError:  # the association has ended
                raise make_abort_error(peer) from None
            except ValueError:
                raise RefusalError(
                    Reason.UNREADABLE, "An image's file cannot be encoded for sending"
                ) from None
            if status and status >> 12 != 0xB:  # 0xBxxx statuses are warnings
                failure_counts[status] += 1
    if failure_counts:
        codes = ", ".join(f"{status:04X}" for status in sorted(failure_counts))
        message = f"{peer} refused {failure_counts.total()} of {len(files)} images (status {codes})"
        if all(status >> 8 == 0xA7 for status in failure_counts):  # out of resources
            raise UnavailableError(message)
        raise RefusalError(Reason.REJECTED, message)


def _read_class_and_syntax(data: bytes) -> tuple[str, str]:
    frame_tags = headers.parse_header_bytes(data).frames[0]
    if not (class_uid := frame_tags.get("SOPClassUID") or frame_tags.get("MediaStorageSOPClassUID")):
        raise RefusalError(Reason.UNREADABLE, "An image has no SOP class, so it cannot be sent")
    return class_uid, frame_tags["TransferSyntaxUID"]


def _decompress_dataset(dataset: pydicom.Dataset, data: bytes) -> pydicom.Dataset:
    """Uses ctloc's decoders, since pydicom's are not installed."""
    frames = []
    for parsed in parse_slices(*headers.parse_header_bytes(data)):
        if isinstance(parsed, RefusalError):
            raise parsed
        unscaled = replace(parsed, encoding=parsed.encoding._replace(slope=1, intercept=0, padding=None))
        dtype = f"<{'i' if parsed.encoding.is_signed else 'u'}{parsed.encoding.bits_allocated // 8}"
        frames.append(pixels.read_file_hu(io.BytesIO(data), unscaled).astype(dtype))
    decompressed = pydicom.Dataset()
    decompressed.update({element.tag: element for element in dataset if element.tag.group != 0x7FE0})
    decompressed.add_new(tags.PIXEL_DATA, "OW", np.array(frames).tobytes())
    decompressed.file_meta = dataset.file_meta
    decompressed.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    return decompressed
