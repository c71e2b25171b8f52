"""The protocol-independent base class of server clients."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote, urlencode

from ctloc_db.arguments import ALL_DATES, Period
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.dicom.series import build_series_volumes, build_stack_volume
from ctloc_db.imaging.dicom.slices import Slice
from ctloc_db.imaging.dicom.tags import Tags
from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.sources.dates import SearchResult, list_studies
from ctloc_db.imaging.sources.failures import INSTANCE_COUNT, isolate_failures
from ctloc_db.imaging.volume import Image, Skipped, Volume

_URL_PATTERN = re.compile(
    r"(?P<base>.*?)(/studies(/(?P<study>[^/]+)(/series(/(?P<series>[^/]+))?)?)?)?", re.DOTALL
)


def split_url(url: str) -> tuple[str, str, str]:
    """The server's base URL, study UID and series UID. An absent UID is an empty string."""
    match = _URL_PATTERN.fullmatch(url.rstrip("/"))
    assert match
    return match["base"], unquote(match["study"] or ""), unquote(match["series"] or "")


def check_period(url: str, period: Period) -> None:
    if period != ALL_DATES and split_url(url)[1]:
        raise UsageError("`since` and `until` require a server's base URL, without a study or series.")


class Server(ImageSource):
    """A source at a server's base URL, a study URL or a series URL. Volume locations are series URLs."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._base_url, self._study_uid, self._series_uid = split_url(url)

    @property
    def is_series(self) -> bool:
        return bool(self._series_uid)

    def list_series_urls(self, period: Period = ALL_DATES) -> Iterator[str | Skipped]:
        """Yields the URL of each series that may be CT, and a `Skipped` for each study that fails.

        Raises `RefusalError` at the end if the server truncates the study list.
        """
        if self._series_uid:
            return iter([self.url.rstrip("/")])
        study_urls = [self.url.rstrip("/")] if self._study_uid else self._list_study_urls(period)
        return isolate_failures(self.url, study_urls, self._list_series_urls)

    def _list_study_urls(self, period: Period) -> Iterator[str | Skipped]:
        for study in list_studies(period, self._find_studies):
            if isinstance(study, str):
                yield f"{self._base_url}/studies/{quote(study, safe='')}"
            else:
                search_url = f"{self._base_url}/studies?{urlencode(study.keys)}".rstrip("?")
                yield Skipped(self.url, Reason.UNREADABLE, study.message, (search_url,))

    def _list_series_urls(self, study_url: str) -> Iterator[str]:
        rows, is_truncated, failed_row_count = self._find_series(study_url, {})
        for row in rows:
            if row.get("Modality", "CT") == "CT":
                yield f"{study_url}/series/{quote(row['SeriesInstanceUID'], safe='')}"
        if is_truncated or failed_row_count:
            reason = Reason.TOO_LARGE if rows and not failed_row_count else Reason.UNREADABLE
            raise RefusalError(reason, "The server does not list all series of the study")

    def _get_instance_count(self, series_url: str) -> int | None:
        """The series' NumberOfSeriesRelatedInstances, if the server returns it."""
        study_url, series_uid = series_url.rpartition("/series/")[0], split_url(series_url)[2]
        with suppress(RefusalError, KeyError, ValueError):
            for row in self._find_series(study_url, {"SeriesInstanceUID": series_uid}).rows:
                if row["SeriesInstanceUID"] == series_uid:
                    return int(row[INSTANCE_COUNT]) or None
        return None

    def make_empty_result(self, period: Period = ALL_DATES) -> Skipped:
        """The result for a URL without CT series. An empty `period`, such as a holiday, is no failure."""
        if period == ALL_DATES:
            return Skipped(self.url, Reason.NOT_FOUND, "The server has no CT series there")
        return Skipped(self.url, Reason.NOT_CT, "The server has no CT series in this period")

    def read_scans(self) -> Iterator[Volume | Skipped]:
        return self.read_all_series(self.read_series_scans)

    def read_all_series[Item](
        self, read_series: Callable[[str], Iterable[Item]], period: Period = ALL_DATES
    ) -> Iterator[Item | Skipped]:
        """Chains `read_series` over `list_series_urls`. Raises only if the server fails."""
        is_empty = True
        try:
            for item in isolate_failures(self.url, self.list_series_urls(period), read_series):
                is_empty = False
                yield item
            if is_empty:
                yield self.make_empty_result(period)
        except RefusalError as refusal:
            yield Skipped(self.url, refusal.reason, refusal.message)

    def read_series_scans(self, series_url: str) -> Iterator[Volume | Skipped]:
        try:
            parsed_slices = self.read_slices(series_url)
        except RefusalError as refusal:
            parsed_slices = [refusal]
        if slices := [parsed for parsed in parsed_slices if isinstance(parsed, Slice)]:
            yield from build_series_volumes(
                self.url, slices, image_source=self, **self.get_reader_options(series_url)
            )
        refusals = (
            (parsed.reason, parsed.message) for parsed in parsed_slices if isinstance(parsed, RefusalError)
        )
        for reason, message in dict.fromkeys(refusals):
            yield Skipped(self.url, reason, message, (series_url,))

    def get_series_version(self, series_url: str) -> tuple[Any, ...] | None:
        """A value that changes with the series, or None if `read_slices` is no more expensive.

        The first element is the instance UIDs that the version covers.
        """
        return None

    def read_headers(self, location: str, images: Sequence[Image]) -> list[Slice | RefusalError]:
        return self.read_slices(location, [image.instance_uid or "" for image in images])

    def build_volume(self, location: str, slices: list[Slice]) -> Volume:
        return build_stack_volume(location, slices, image_source=self, **self.get_reader_options(location))

    def read_originals(self, location: str, images: Sequence[Image]) -> Iterator[bytes]:
        return self.retrieve_instances(location, [image.instance_uid or "" for image in images])

    @staticmethod
    @abstractmethod
    def validate_url(url: str) -> object:
        """Raises `UsageError` if `url` is malformed or contains credentials. Sends no request."""

    @abstractmethod
    def read_slices(
        self, series_url: str, instance_uids: Sequence[str] | None = None
    ) -> list[Slice | RefusalError]:
        """A slice or refusal for each frame of the series, or at least of `instance_uids`."""

    @abstractmethod
    def get_reader_options(self, series_url: str) -> dict[str, Any]:
        """The keyword arguments of `build_stack_volume` that make a volume read pixels from the server."""

    @abstractmethod
    def retrieve_instances(self, series_url: str, instance_uids: Sequence[str]) -> Iterator[bytes]:
        """The stored files of `instance_uids`, in order. Raises `RefusalError` if one is incomplete."""

    @abstractmethod
    def _find_studies(self, keys: Tags) -> SearchResult:
        """The studies that match, each with its StudyInstanceUID, StudyDate, StudyTime, ModalitiesInStudy."""

    @abstractmethod
    def _find_series(self, study_url: str, keys: Tags) -> SearchResult:
        """At least the CT series that match, each with its SeriesInstanceUID, Modality and INSTANCE_COUNT."""
