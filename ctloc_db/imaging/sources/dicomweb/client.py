"""A DICOMweb server as a source of volumes: geometry comes from searches, pixels only when read."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from ctloc_db import forks
from ctloc_db.concurrency import map_in_threads
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.dicom import headers, pixels, tags
from ctloc_db.imaging.dicom.slices import Slice, parse_slices
from ctloc_db.imaging.files import translate_parse_errors
from ctloc_db.imaging.hounsfield import Pixels
from ctloc_db.imaging.sources.dates import MAX_CONSECUTIVE_FAILURES, SearchResult
from ctloc_db.imaging.sources.dicomweb.transport import HttpResponse, Transport, validate_http_url
from ctloc_db.imaging.sources.failures import CONTROL_QUERY, INSTANCE_COUNT, check_complete, may_be_truncated
from ctloc_db.imaging.sources.server import Server, split_url
from ctloc_db.series_metadata import ATTRIBUTES

PAGE_SIZE = 200  # Azure's maximum
_CONNECTION_COUNT = 4
_MAX_INSTANCE_METADATA_REQUESTS = 8  # above this, one request fetches the series' metadata
_JSON_MEDIA_TYPE = "application/dicom+json"
_FILE_MEDIA_TYPES = ('multipart/related; type="application/dicom"', "application/dicom")
_ANY_SYNTAX = "; transfer-syntax=*"  # without this, the server decompresses the file
_ACCEPT_HEADERS = [media_type + syntax for media_type in _FILE_MEDIA_TYPES for syntax in (_ANY_SYNTAX, "")]
_GEOMETRY_KEYWORDS = {"ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns"}
_SERIES_KEYWORDS = {
    *("Modality", "PatientID", "IssuerOfPatientID", "Manufacturer", "BodyPartExamined"),
    *(attribute.keyword for attribute in ATTRIBUTES.values() if not attribute.per_instance),
}
_INSTANCE_KEYWORDS = {
    *(attribute.keyword for attribute in ATTRIBUTES.values() if attribute.per_instance),
    *("SliceThickness", "InstanceNumber"),
    *("FrameOfReferenceUID", "TemporalPositionIdentifier", "NumberOfFrames", "RescaleType"),
}
_INCLUDED_FIELDS = [
    ("includefield", f"{tag:08X}")
    for tag, keyword in sorted(tags.KEYWORDS.items())
    if keyword in _GEOMETRY_KEYWORDS | _SERIES_KEYWORDS | _INSTANCE_KEYWORDS
]
_INSTANCE_COUNT_TAG = "00201209"
# Azure omits these unless they are requested.
_STUDY_FIELDS = [("includefield", "00080061"), ("includefield", "00080030")]  # ModalitiesInStudy, StudyTime
_SERIES_FIELDS = [("includefield", _INSTANCE_COUNT_TAG)]

type _Query = Sequence[tuple[str, Any]]


class DicomWeb(Server):
    validate_url = staticmethod(validate_http_url)

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._transport = Transport(url)
        self._accept = _ACCEPT_HEADERS[0]

    def __exit__(self, *exception: object) -> None:
        self._transport.close()

    @property
    def bytes_moved(self) -> int:
        return self._transport.bytes_moved

    def read_slices(
        self, series_url: str, instance_uids: Sequence[str] | None = None
    ) -> list[Slice | RefusalError]:
        parsed_slices = [
            parsed for frames in self._read_instance_tags(series_url) for parsed in parse_slices(frames, None)
        ]
        return [
            replace(parsed, identity=None) if isinstance(parsed, Slice) else parsed
            for parsed in parsed_slices
        ]

    def get_reader_options(self, series_url: str) -> dict[str, Any]:
        return {
            "read_hu": _SeriesPixels(self, series_url),
            "location": series_url,
            "thread_count": _CONNECTION_COUNT,
        }

    def retrieve_instances(self, series_url: str, instance_uids: Sequence[str]) -> Iterator[bytes]:
        instances = map_in_threads(
            partial(self._retrieve_instance, series_url), instance_uids, _CONNECTION_COUNT
        )
        return (data for data, _ in instances)

    def _find_studies(self, keys: tags.Tags) -> SearchResult:
        return self._search_with_fields(f"{self._base_url}/studies", "StudyInstanceUID", keys, _STUDY_FIELDS)

    def _find_series(self, study_url: str, keys: tags.Tags) -> SearchResult:
        keys = keys or {"Modality": "CT"}
        return self._search_with_fields(f"{study_url}/series", "SeriesInstanceUID", keys, _SERIES_FIELDS)

    def _search_with_fields(
        self, url: str, uid_keyword: str, keys: tags.Tags, fields: _Query
    ) -> SearchResult:
        try:
            return self._search(url, uid_keyword, [*keys.items(), *fields])
        except RefusalError:  # not every server accepts `includefield`
            return self._search(url, uid_keyword, list(keys.items()))

    def _read_instance_tags(self, series_url: str) -> list[list[tags.Tags]]:
        """The frame tags of each instance: from a search if that has the geometry, else from metadata."""
        instance_count = self._get_instance_count(series_url)
        try:
            url = f"{series_url}/instances"
            rows, is_truncated, _ = self._search(
                url, "SOPInstanceUID", _INCLUDED_FIELDS, must_be_complete=True
            )
        except RefusalError:
            rows, is_truncated = [], False
        incomplete_uids = [row["SOPInstanceUID"] for row in rows if _lacks_geometry(row)]
        if (
            is_truncated
            or not rows
            or may_be_truncated(len(rows), instance_count)
            or len(incomplete_uids) > _MAX_INSTANCE_METADATA_REQUESTS
        ):
            instances = self._retrieve_metadata(series_url)
            check_complete(len(instances), instance_count or len(rows))
        else:
            instances = [[row] for row in rows if not _lacks_geometry(row)]
            if instances and not {"Modality", "PatientID"} <= instances[0][0].keys():
                sample_url = _build_instance_url(series_url, instances[0][0]["SOPInstanceUID"])
                sample = self._retrieve_metadata(sample_url)[0][0]
                series_tags = {keyword: sample[keyword] for keyword in _SERIES_KEYWORDS & sample.keys()}
                instances = [[series_tags | row] for (row,) in instances]
            for uid in incomplete_uids:
                instances += self._retrieve_metadata(_build_instance_url(series_url, uid))
        _, study_uid, series_uid = split_url(series_url)
        uids = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
        return [[uids | frame for frame in frames] for frames in instances]

    def _retrieve_metadata(self, url: str) -> list[list[tags.Tags]]:
        instances, _ = _parse_results(self._get_with_retry(f"{url}/metadata", _JSON_MEDIA_TYPE))
        if not instances:
            raise RefusalError(Reason.NOT_FOUND, "The server has no such series")
        return instances

    def _search(
        self, url: str, uid_keyword: str, query: _Query, *, must_be_complete: bool = False
    ) -> SearchResult:
        """Paginates until no row is new: servers cap pages silently, and some ignore the offset.

        One damaged match fails its whole page with HTTP 500, so such a page is requested row by row and that
        match is skipped. With `must_be_complete`, HTTP 500 raises `RefusalError` instead.
        """
        rows_by_uid: dict[str, tags.Tags] = {}
        limit: int | None = PAGE_SIZE
        offset = failed_row_count = consecutive_failures = 0
        while consecutive_failures < MAX_CONSECUTIVE_FAILURES:
            get = self._get_with_retry if limit == 1 else self._transport.get
            response = get(
                url, _JSON_MEDIA_TYPE, [*query, *([("limit", limit)] if limit else []), ("offset", offset)]
            )
            if response.status == 413 or (response.status == 500 and not limit):  # the query is too broad
                return SearchResult(list(rows_by_uid.values()), True, failed_row_count)
            if response.status == 500 and not must_be_complete:
                if limit == 1:
                    offset += 1
                    failed_row_count += 1
                    consecutive_failures += 1
                limit = 1
                continue
            page, has_more = _parse_results(response)
            previous_count, consecutive_failures = len(rows_by_uid), 0
            rows_by_uid |= {row[uid_keyword]: row for row, *_ in page if uid_keyword in row}
            offset += len(page)
            if len(rows_by_uid) > previous_count:
                limit = limit and min(4 * limit, PAGE_SIZE)
            elif limit and len(page) >= limit:
                limit, offset = None, 0  # the server ignores the offset, so request all rows at once
            else:
                return SearchResult(
                    list(rows_by_uid.values()),
                    bool(page) and (has_more or must_be_complete),
                    failed_row_count,
                )
        return SearchResult(list(rows_by_uid.values()), True, failed_row_count - consecutive_failures)

    def _get_with_retry(self, url: str, accept: str, query: _Query = ()) -> HttpResponse:
        """Returns HTTP 500 only if the server passes the control query and then fails this request again."""
        if (response := self._transport.get(url, accept, query)).status != 500:
            return response
        control_response = self._transport.get(
            f"{self._base_url}/studies", _JSON_MEDIA_TYPE, list(CONTROL_QUERY.items())
        )
        self._transport.check_no_internal_error(control_response)
        return self._transport.get(url, accept, query)

    def _retrieve_instance(
        self, series_url: str, uid: str, must_decompress: bool = False
    ) -> tuple[bytes, headers.FileHeader]:
        """Tries the last successful Accept header first, then the others if the server rejects it."""
        accept_headers = [
            header.removesuffix(_ANY_SYNTAX) if must_decompress else header
            for header in (self._accept, *_ACCEPT_HEADERS)
        ]
        for accept in dict.fromkeys(accept_headers):
            response = self._get_with_retry(_build_instance_url(series_url, uid), accept)
            if response.status not in (400, 406, 415):
                break
        if response.status < 400 and not must_decompress:
            self._accept = accept
        if response.status >= 400 or not (data := response.get_single_part()):
            raise RefusalError(
                Reason.UNREADABLE, f"The server did not send an image (HTTP {response.status})"
            )
        with translate_parse_errors("The image that the server sent"):
            return data, headers.read_instance(data, uid)


class _SeriesPixels:
    """Decodes a slice with the retrieved file's header, since the server may have transcoded the file."""

    def __init__(self, server: DicomWeb, series_url: str) -> None:
        self._retrieve = partial(server._retrieve_instance, series_url)
        self._retrieve_cached = lru_cache(maxsize=1)(self._retrieve_decodable)
        self._lock = forks.Lock()

    def __call__(self, listed_slice: Slice) -> Pixels:
        uid, frame = listed_slice.image.instance_uid or "", listed_slice.image.frame
        if frame is None:
            data, parsed_slices = self._retrieve_decodable(uid)
        else:
            with self._lock:
                data, parsed_slices = self._retrieve_cached(uid)
        received_slice = parsed_slices[frame or 0]
        if isinstance(received_slice, RefusalError):
            raise RefusalError(received_slice.reason, received_slice.message)
        listed_size = listed_slice.plane.rows, listed_slice.plane.columns
        if (received_slice.plane.rows, received_slice.plane.columns) != listed_size:
            raise RefusalError(Reason.UNREADABLE, "The server sent an image of another size than it listed")
        if not listed_slice.header.has_same_patient(received_slice.header):
            raise RefusalError(Reason.CHANGED, "The server sent an image of another patient than it listed")
        listed_slice.identity = received_slice.identity
        return pixels.read_file_hu(io.BytesIO(data), received_slice)

    def _retrieve_decodable(self, uid: str) -> tuple[bytes, list[Slice | RefusalError]]:
        data, header = self._retrieve(uid)
        if not pixels.can_decode(header.frames[0]["TransferSyntaxUID"]):
            data, header = self._retrieve(uid, must_decompress=True)
        return data, parse_slices(*header)


def _parse_results(response: HttpResponse) -> tuple[list[list[tags.Tags]], bool]:
    """The frame tags of each result, and whether the server warns of additional results."""
    if response.status == 500:
        raise RefusalError(Reason.UNREADABLE, "The server fails to read the series (HTTP 500)")
    if response.status == 413:
        raise RefusalError(Reason.TOO_LARGE, "The server refuses to send the series' metadata (HTTP 413)")
    if response.status >= 400:
        message = f"The server has no such study or series, or no DICOMweb there (HTTP {response.status})"
        raise RefusalError(Reason.NOT_FOUND, message)
    if response.status == 206:
        raise RefusalError(Reason.UNREADABLE, "The server sent a partial response (HTTP 206)")
    with translate_parse_errors("The server's response, which should be DICOM JSON,"):
        results = list(map(_parse_result, json.loads(response.body.strip() or b"[]")))
    return results, "additional results" in response.headers.get("Warning", "").lower()


def _parse_result(result: dict) -> list[tags.Tags]:
    frames = tags.extract_json_frame_tags(result)
    if values := result.get(_INSTANCE_COUNT_TAG, {}).get("Value"):
        frames[0][INSTANCE_COUNT] = str(values[0])
    return frames


def _lacks_geometry(row: tags.Tags) -> bool:
    may_be_ct = row.get("Modality", "CT") == "CT"
    return may_be_ct and (not row.keys() >= _GEOMETRY_KEYWORDS or row.get("NumberOfFrames", "1") != "1")


def _build_instance_url(series_url: str, uid: str) -> str:
    return f"{series_url}/instances/{quote(uid, safe='')}"
