"""An ordered parallel map with bounded memory.

It uses threads, since I/O, decompression, resampling and inference all release the GIL. Unlike processes,
threads start immediately and need no `if __name__ == "__main__"` in the user's script.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

CORE_COUNT = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)
"""The cores available to this process, capped at the number that one interpreter can saturate."""

_THREAD_NAME_PREFIX = "ctloc-map"


def count_free_cores() -> int:
    """1 in a thread of `map_in_threads`, whose other threads occupy the other cores."""
    return 1 if threading.current_thread().name.startswith(_THREAD_NAME_PREFIX) else CORE_COUNT


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Like `map`, with a bounded number of pending results. A single item starts no thread."""
    if thread_count == 1:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX)
    futures: deque[Future[Result]] = deque()
    deferred_items: list[Item] = []  # the first item, until there is a second
    failure = None
    try:
        for item in _iter_until_failure(items):
            if isinstance(item, _Failure):
                failure = item.error  # as with `map`, the preceding results are yielded first
            elif futures or deferred_items:
                futures.extend(executor.submit(function, argument) for argument in (*deferred_items, item))
                deferred_items.clear()
            else:
                deferred_items.append(item)
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        yield from map(function, deferred_items)
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
    if failure:
        raise failure


class _Failure:
    def __init__(self, error: Exception) -> None:
        self.error = error


def _iter_until_failure[Item](items: Iterable[Item]) -> Iterator[Item | _Failure]:
    try:
        yield from items
    except Exception as error:
        yield _Failure(error)
