"""Processes file-based scans concurrently, and other scans sequentially."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from ctloc_db.concurrency import CORE_COUNT, map_in_threads
from ctloc_db.imaging.volume import Skipped, Volume


def map_scans_concurrently[Item, Result](
    function: Callable[[Item], Result], scans: Iterable[Item]
) -> Iterator[Result]:
    """Like `map`, but scans in files are processed on all cores.

    Other scans are processed sequentially: a server must not get more concurrent requests, and an
    in-memory image is large and may be overwritten when `scans` yields the next item.
    """
    for is_concurrent, group in groupby(scans, lambda scan: isinstance(scan, Skipped) or is_in_files(scan)):
        yield from map_in_threads(function, group, CORE_COUNT if is_concurrent else 1)


def is_in_files(scan: object) -> bool:
    return isinstance(scan, Volume) and bool(scan.location) and not scan.is_remote
