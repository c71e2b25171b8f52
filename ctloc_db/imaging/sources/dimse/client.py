"""A DIMSE server as a source of volumes.

C-FIND returns no geometry, so reading headers requires retrieving the images. The retrieved files stay in
memory for the lifetime of their volume.
"""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pynetdicom import build_context

from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging import limits
from ctloc_db.imaging.dicom import headers, pixels, tags
from ctloc_db.imaging.dicom.slices import Slice, parse_slices
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.hounsfield import Pixels
from ctloc_db.imaging.sources.dates import SearchResult
from ctloc_db.imaging.sources.dimse.address import UID_PATTERN, parse_peer
from ctloc_db.imaging.sources.dimse.association import (
    build_identifier,
    get_status,
    make_abort_error,
    open_association,
)
from ctloc_db.imaging.sources.dimse.retrieval import IMAGE_CLASSES, NoConnectionError, Retrieval
from ctloc_db.imaging.sources.failures import CONTROL_QUERY, INSTANCE_COUNT, check_complete, may_be_truncated
from ctloc_db.imaging.sources.server import Server, split_url

FIND = "1.2.840.10008.5.1.4.1.2.2.1"  # in the Study Root model
_PENDING_STATUSES = (0xFF00, 0xFF01)
_RETURN_KEYS = {  # the first is the level's unique key
    "STUDY": ("StudyInstanceUID", "StudyDate", "StudyTime", "ModalitiesInStudy"),
    "SERIES": ("SeriesInstanceUID", "Modality", INSTANCE_COUNT),
    "IMAGE": ("SOPInstanceUID", "SOPClassUID"),
}
# Frozen: `Image.version` is stored, so changing this set would make every indexed series look changed.
_VERSION_KEYWORDS = frozenset(
    """
    AccessionNumber AcquisitionNumber BitsAllocated BitsStored BodyPartExamined Columns ContrastBolusAgent
    ConvolutionKernel FrameAcquisitionNumber FrameOfReferenceUID FrameType ImageOrientationPatient
    ImagePositionPatient ImageType InstanceNumber InstitutionName IssuerOfPatientID Manufacturer
    MediaStorageSOPClassUID ModalitiesInStudy Modality NumberOfFrames OtherPatientIDs OtherPatientNames
    PatientAddress PatientBirthDate PatientID PatientIdentityRemoved PatientName PatientSex
    PatientTelephoneNumbers PhotometricInterpretation PixelPaddingRangeLimit PixelPaddingValue
    PixelRepresentation PixelSpacing ReferringPhysicianName RescaleIntercept RescaleSlope RescaleType Rows
    SOPClassUID SOPInstanceUID SamplesPerPixel SeriesDescription SeriesInstanceUID SeriesNumber
    SliceThickness SpecificCharacterSet StackID StudyDate StudyID StudyInstanceUID StudyTime
    TemporalPositionIdentifier TemporalPositionIndex TransferSyntaxUID
    """.split()  # noqa: SIM905 (a literal would take a line for each keyword)
)


@dataclass(eq=False)
class _RetrievedFile:
    data: bytes
    offset: int | None = None  # of the pixel data


class _Listing(NamedTuple):
    image_uids: list[str]  # instances that may be CT images
    other_uids: list[str]
    instance_count: int | None
    has_failed: bool

    @property
    def may_be_truncated(self) -> bool:
        row_count = len(self.image_uids) + len(self.other_uids)
        return self.has_failed or may_be_truncated(row_count, self.instance_count)


class Dimse(Server):
    validate_url = staticmethod(parse_peer)

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._peer = parse_peer(url)
        self._bytes_moved = 0
        self._has_delivered = False
        # Cached by `get_series_version`, which saves `read_slices` two associations.
        self._last_listing: dict[str, _Listing] = {}
        self._file_cache: WeakValueDictionary[tuple[str, str], _RetrievedFile] = WeakValueDictionary()

    @property
    def bytes_moved(self) -> int:
        return self._bytes_moved

    def get_series_version(self, series_url: str) -> tuple[Any, ...] | None:
        """The instance UIDs and one image's hash, since tools that rewrite a series often keep its UIDs."""
        image_uids, other_uids, instance_count, has_failed = listing = self._list_instances(series_url)
        self._last_listing = {series_url: listing}
        if has_failed or not image_uids or (instance_count and listing.may_be_truncated):
            return None
        (sample,) = self._run_retrieval(series_url, [image_uids[len(image_uids) // 2]]).files.values()
        with translate_parse_errors("The image that the server sent"):
            version = (
                image_uids,
                other_uids,
                _compute_image_version(sample, headers.parse_header_bytes(sample)),
            )
        # The suffix invalidates checkpoints stored without it, which may cover only part of the series.
        return (*version, "uncounted") if listing.may_be_truncated else version

    def read_slices(
        self, series_url: str, instance_uids: Sequence[str] | None = None
    ) -> list[Slice | RefusalError]:
        other_uids: list[str] = []
        if instance_uids is not None:
            files = self._retrieve_files(series_url, instance_uids)
        else:
            listing = self._last_listing.pop(series_url, None) or self._list_instances(series_url)
            files, other_uids = self._retrieve_series(series_url, listing), listing.other_uids
            if not (files or other_uids):
                raise RefusalError(Reason.NOT_FOUND, "The server has no such series")
        parsed_slices = [
            parsed for uid, data in files.items() for parsed in self._parse_file(series_url, uid, data)
        ]
        return parsed_slices + [RefusalError(Reason.NOT_A_SCAN, "The object is no CT image")] * bool(
            other_uids
        )

    def get_reader_options(self, series_url: str) -> dict[str, Any]:
        return {"read_hu": _read_hu, "location": series_url}

    def retrieve_instances(self, series_url: str, instance_uids: Sequence[str]) -> Iterator[bytes]:
        files = {uid: file.data for uid in instance_uids if (file := self._file_cache.get((series_url, uid)))}
        if missing_uids := [uid for uid in instance_uids if uid not in files]:
            files |= self._retrieve_files(series_url, missing_uids)
        for uid in instance_uids:
            with translate_parse_errors("The image that the server sent"):
                headers.read_instance(files[uid], uid)
            yield files[uid]

    def _find_studies(self, keys: tags.Tags) -> SearchResult:
        return self._find("STUDY", keys)

    def _find_series(self, study_url: str, keys: tags.Tags) -> SearchResult:
        return self._find("SERIES", {"StudyInstanceUID": split_url(study_url)[1]} | keys)

    def _list_instances(self, series_url: str) -> _Listing:
        instance_count = self._get_instance_count(series_url)
        rows, is_truncated, _ = self._find("IMAGE", _get_series_keys(series_url))
        class_by_uid = {row["SOPInstanceUID"]: row.get("SOPClassUID", IMAGE_CLASSES[0]) for row in rows}
        image_uids = {uid for uid, class_uid in class_by_uid.items() if class_uid in IMAGE_CLASSES}
        return _Listing(
            sorted(image_uids), sorted(class_by_uid.keys() - image_uids), instance_count, is_truncated
        )

    def _find(self, level: str, keys: tags.Tags) -> SearchResult:
        rows, status, unique_key = [], 0, _RETURN_KEYS[level][0]
        identifier = build_identifier(level, dict.fromkeys(_RETURN_KEYS[level], "") | keys)
        with open_association(self._peer, [build_context(FIND, tags.IMPLICIT_LITTLE)]) as association:
            if not association.accepted_contexts:
                raise UnavailableError(f"{self._peer} offers no C-FIND in the Study Root model")
            try:
                responses = list(association.send_c_find(identifier, FIND))
            except RuntimeError:  # the association has ended
                raise make_abort_error(self._peer) from None
        for response, match in responses:
            if (status := get_status(self._peer, response)) in _PENDING_STATUSES and match is not None:
                row = tags.extract_frame_tags(match)[0]
                with suppress(ValueError, TypeError):  # the count is absent or malformed
                    row[INSTANCE_COUNT] = str(int(match.get(INSTANCE_COUNT)))
                rows += [row] if UID_PATTERN.fullmatch(row.get(unique_key, "")) else []
        # Statuses for too many matches vary: out of resources, unable to process, cancelled, a warning.
        may_be_too_broad = status >> 8 == 0xA7 or status >> 12 in (0xB, 0xC, 0xF)
        if status and level == "STUDY" and (keys == CONTROL_QUERY or not may_be_too_broad):
            raise UnavailableError(f"{self._peer} refused a search (status {status:04X})")
        if status and not rows:
            self._find("STUDY", CONTROL_QUERY)
        return SearchResult(rows, status != 0)

    def _retrieve_series(self, series_url: str, listing: _Listing) -> dict[str, bytes]:
        """Raises `RefusalError` unless all images arrive, including those that `listing` omits."""
        image_uids, other_uids, instance_count, has_failed = listing
        limits.check_limit("The number of images in the series", len(image_uids), limits.MAX_SLICES)
        if not listing.may_be_truncated and (other_uids or not image_uids):
            return self._retrieve_files(series_url, image_uids) if image_uids else {}
        # A failed search shows that the series is damaged, whether or not the server can connect.
        retrieval = self._run_retrieval(series_url, image_uids, is_series_level=True, is_damaged=has_failed)
        if not (instance_count or retrieval.is_instance_count_known) and listing.may_be_truncated:
            message = f"The server neither lists nor sends the whole series (status {retrieval.status:04X})"
            raise RefusalError(Reason.UNREADABLE, message)
        expected_count = max(retrieval.series_instance_count, instance_count or 0)
        expected_count -= len(set(other_uids) - retrieval.files.keys())
        check_complete(len(retrieval.files), expected_count, retrieval.status)
        return {uid: data for uid, data in retrieval.files.items() if uid not in other_uids}

    def _retrieve_files(self, series_url: str, uids: Sequence[str]) -> dict[str, bytes]:
        files = self._run_retrieval(series_url, uids, may_fall_back=True).files
        return {uid: files[uid] for uid in uids}

    def _run_retrieval(
        self,
        series_url: str,
        uids: Sequence[str],
        *,
        is_series_level: bool = False,
        is_damaged: bool = False,
        may_fall_back: bool = False,
    ) -> Retrieval:
        """Raises `RefusalError` unless `uids` arrive. `may_fall_back` permits a SERIES-level retry."""
        uids = list(dict.fromkeys(uids))
        retrieval = Retrieval(self._peer, _get_series_keys(series_url), None if is_series_level else uids)
        try:
            retrieval.run(uids)
        except NoConnectionError:
            if not ((may_fall_back and retrieval.status) or is_damaged or self._has_delivered):
                raise
        finally:
            self._bytes_moved += retrieval.bytes_moved
        self._has_delivered |= bool(retrieval.files)
        if retrieval.status and not retrieval.files:
            if may_fall_back:
                return self._run_retrieval(series_url, uids, is_series_level=True)
            self._find("STUDY", CONTROL_QUERY)
        check_complete(len(retrieval.files.keys() & uids), len(uids), retrieval.status)
        return retrieval

    def _parse_file(self, series_url: str, uid: str, data: bytes) -> list[Slice | RefusalError]:
        try:
            with translate_parse_errors("The image that the server sent"):
                header = headers.parse_header_bytes(data)
                file = self._file_cache[series_url, uid] = _RetrievedFile(data, header.pixel_offset)
                parsed_slices, version = (
                    parse_slices(header.frames, file),
                    _compute_image_version(data, header),
                )
        except RefusalError as refusal:
            return [refusal]
        for parsed in parsed_slices:
            if isinstance(parsed, Slice):
                parsed.image = replace(parsed.image, version=version)
        return parsed_slices


def _read_hu(ct_slice: Slice) -> Pixels:
    file = ct_slice.pixels
    return pixels.read_file_hu(io.BytesIO(file.data), replace(ct_slice, pixels=file.offset))


def _compute_image_version(data: bytes, header: headers.FileHeader) -> int:
    """Hashes the pixels and `_VERSION_KEYWORDS` only, since a server may modify other tags on sending."""
    frames = [
        sorted((key, frame[key]) for key in _VERSION_KEYWORDS & frame.keys()) for frame in header.frames
    ]
    digest = hashlib.sha256(repr(frames).encode())
    digest.update(memoryview(data)[header.pixel_offset or 0 :])
    return int.from_bytes(digest.digest()[:7])


def _get_series_keys(series_url: str) -> tags.Tags:
    _, study_uid, series_uid = split_url(series_url)
    return {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
