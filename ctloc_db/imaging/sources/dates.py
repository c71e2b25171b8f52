"""Lists a server's studies in date windows that are small enough to avoid truncated results.

Servers cap their results, often silently. The cap is constant, so a result is complete if it is shorter than
an earlier one. Otherwise the window is bisected and queried again: by date, and within a day by time.
The window of a failed search is bisected too, which isolates a damaged study.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, time
from typing import NamedTuple

from ctloc_db.arguments import ALL_DATES, Period
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.dicom.tags import Tags
from ctloc_db.series_metadata import parse_date

MIN_RESULT_CAP = 20  # a shorter result is complete, unless the server reports truncation
MAX_CONSECUTIVE_FAILURES = 20  # of searches that cannot be narrowed; bounds the requests if all of them fail
_ALL_MINUTES = range(24 * 60)


class SearchResult(NamedTuple):
    rows: list[Tags]
    is_truncated: bool  # the server reports more matches
    failed_row_count: int = 0  # matches that the server failed to return


class FailedSearch(NamedTuple):
    """The narrowest search that fails. The server returns no UID, so `keys` identify the studies."""

    keys: Tags
    message: str


class _Window(NamedTuple):
    days: range
    minutes: range = _ALL_MINUTES

    @property
    def keys(self) -> Tags:
        if self.days == ALL_DATES.days:
            return {}  # so that studies without a date match too
        days = dict.fromkeys(f"{date.fromordinal(day):%Y%m%d}" for day in (self.days[0], self.days[-1]))
        if self.minutes == _ALL_MINUTES:
            return {"StudyDate": "-".join(days)}
        # Some servers compare times as strings, so the start is unpadded and the end has full precision.
        times = f"{_format_time(self.minutes[0])}-{_format_time(self.minutes[-1])}59.999999"
        return {"StudyDate": "-".join(days), "StudyTime": times}

    def bisect(self, rows: list[Tags]) -> list[_Window]:
        """Returns no windows if `rows` show that a narrower query would have the same result."""
        axis, parse_value = (
            ("days", _parse_study_day) if len(self.days) > 1 else ("minutes", _parse_study_minute)
        )
        span = getattr(self, axis)
        values = sorted(value for row in rows if (value := parse_value(row)) is not None)
        if len(span) == 1 or (rows and not values) or any(value not in span for value in values):
            return []
        median = values[(len(values) - 1) // 2] if values else span[len(span) // 2]
        size = min(median - span.start + 1, len(span) - 1)
        return [self._replace(**{axis: half}) for half in (span[:size], span[size:])]


def list_studies(period: Period, find: Callable[[Tags], SearchResult]) -> Iterator[str | FailedSearch]:
    """Yields the UIDs of studies that may contain CT, then raises `RefusalError` if any were omitted."""
    traversal = _WindowTraversal(find)
    for row in traversal.list_rows(_Window(period.days)):
        # Filter by modality on the client: Orthanc paginates before it matches the modality.
        may_contain_ct = "CT" in row.get("ModalitiesInStudy", "CT").split("\\")
        if may_contain_ct and (period == ALL_DATES or (_parse_study_day(row) or 0) in period.days):
            yield row["StudyInstanceUID"]
    if not traversal.has_results:
        raise RefusalError(Reason.NOT_FOUND, "The server rejects even the narrowest search")
    for window, study_count in traversal.failures:
        studies_text = (
            "a study" if study_count == 1 else f"{study_count} studies" if study_count else "studies"
        )
        date_suffix = f" on {date.fromordinal(window.days[0])}" if len(window.days) == 1 else ""
        yield FailedSearch(window.keys, f"The server fails to list {studies_text}{date_suffix}")
    if days := traversal.find_incomplete_days():
        date_suffix = f" on {date.fromordinal(days[0])}" if len(days) == 1 else ""
        message = f"The server caps its results, and may have more studies{date_suffix} than it lists"
        raise RefusalError(Reason.TOO_LARGE, message)


class _WindowTraversal:
    def __init__(self, find: Callable[[Tags], SearchResult]) -> None:
        self._find, self._max_row_count = find, MIN_RESULT_CAP
        self._visited_uids: set[str] = set()
        self._capped_row_counts: set[int] = set()
        self._unverified_results: list[tuple[range, int, bool]] = []  # days, row count, is_truncated
        self._consecutive_failures = 0
        self.failures: list[tuple[_Window, int]] = []  # with the number of studies, or 0 if it is unknown
        self.has_results = False

    def list_rows(self, window: _Window) -> Iterator[Tags]:
        rows, is_truncated, failed_row_count = self._find(window.keys)
        self._max_row_count = max(self._max_row_count, len(rows))
        for row in rows:
            if row["StudyInstanceUID"] not in self._visited_uids:
                self._visited_uids.add(row["StudyInstanceUID"])
                yield row
        has_failed = bool(failed_row_count or (is_truncated and not rows))
        self.has_results |= bool(rows) or not is_truncated
        if not has_failed:
            self._consecutive_failures = 0
        may_be_capped = is_truncated or len(rows) >= self._max_row_count
        halves = window.bisect(rows) if may_be_capped or has_failed else []
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            halves = []
        if rows and may_be_capped and not halves:
            self._unverified_results.append((window.days, len(rows), is_truncated))
        first_failure_index = len(self.failures)
        for half in halves:
            try:
                for row in self.list_rows(half):
                    self._capped_row_counts.add(len(rows))
                    yield row
            except RefusalError:  # not every server can search by time
                if not (rows or failed_row_count):
                    raise
                self._unverified_results.append((half.days, len(rows), is_truncated))
        failed_study_counts = {count for _, count in self.failures[first_failure_index:]}
        if not (has_failed or is_truncated) and failed_study_counts == {0}:
            # Only the narrower searches fail, so this result cannot be verified.
            del self.failures[first_failure_index:]
            self._unverified_results.append((window.days, len(rows), is_truncated))
        # A study without a date or time matches neither half.
        remaining_count = failed_row_count - sum(count for _, count in self.failures[first_failure_index:])
        if remaining_count > 0 or (has_failed and not halves):
            self.failures.append((window, remaining_count))
            self._consecutive_failures += 1

    def find_incomplete_days(self) -> range | None:
        """An unverified result counts as truncated if its row count is a known cap or a round number."""
        for days, row_count, is_truncated in self._unverified_results:
            is_cap = row_count in self._capped_row_counts or row_count % 500 == 0
            if is_truncated or (row_count == self._max_row_count and is_cap):
                return days
        return None


def _parse_study_day(row: Tags) -> int | None:
    return day.toordinal() if (day := parse_date(row.get("StudyDate", ""))) else None


def _parse_study_minute(row: Tags) -> int | None:
    with suppress(ValueError):
        study_time = time.fromisoformat(row.get("StudyTime", "").replace(":", "")[:4])
        return 60 * study_time.hour + study_time.minute
    return None


def _format_time(minute: int) -> str:
    return f"{minute // 60:02}{minute % 60:02}"
