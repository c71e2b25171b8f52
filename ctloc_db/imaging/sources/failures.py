"""The three kinds of failure, the same for classic DICOM and DICOMweb.

- A server failure is an `UnavailableError`: the server does not respond, or fails even `CONTROL_QUERY`.
- A request failure is a `RefusalError`. It concerns one study or series, and never ends a run.
- A truncated response has fewer instances than the series. The client retrieves the whole series instead,
  and if that is truncated too, it is a request failure.
"""

from collections.abc import Callable, Iterable, Iterator

from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging.sources.dates import MIN_RESULT_CAP
from ctloc_db.imaging.volume import Skipped

CONTROL_QUERY = {"StudyInstanceUID": "2.25.0"}  # matches no study, so no damaged data can make it fail
INSTANCE_COUNT = "NumberOfSeriesRelatedInstances"
MAX_CONSECUTIVE_SERVER_FAILURES = 3


def isolate_failures[Item](
    source: str, urls: Iterable[str | Skipped], read_url: Callable[[str], Iterable[Item]]
) -> Iterator[Item | Skipped]:
    """Chains `read_url` over the URLs under `source`. A URL that fails yields a `Skipped`."""
    failure_count = 0
    for url in urls:
        if isinstance(url, Skipped):
            yield url
            continue
        try:
            yield from read_url(url)
        except RefusalError as refusal:
            yield Skipped(source, refusal.reason, refusal.message, (url,))
        except UnavailableError as error:
            failure_count += 1
            if failure_count == MAX_CONSECUTIVE_SERVER_FAILURES or url == source.rstrip("/"):
                raise
            yield Skipped(source, Reason.UNAVAILABLE, str(error), (url,))
            continue
        failure_count = 0


def may_be_truncated(row_count: int, instance_count: int | None) -> bool:
    """Whether a series' instance list may be silently capped. Not every server returns `instance_count`."""
    return row_count >= MIN_RESULT_CAP if instance_count is None else row_count < instance_count


def check_complete(received_count: int, expected_count: int, status: int = 0) -> None:
    """`status` is the DIMSE status of the retrieval."""
    if (missing_count := expected_count - received_count) > 0:
        suffix = f" (status {status:04X})" if status else ""
        message = f"The server did not send {missing_count} of {expected_count} images{suffix}"
        raise RefusalError(Reason.UNREADABLE, message)
