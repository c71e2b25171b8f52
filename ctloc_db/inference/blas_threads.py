"""Limits NumPy's BLAS to one thread while ctloc uses it.

The matrices are small. On a busy machine each product would wait some milliseconds for a second thread to
be scheduled, which made `align` thirty times slower. The host program's setting is restored afterwards.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy  # noqa: F401 (threadpoolctl finds only loaded libraries)
from threadpoolctl import LibController, ThreadpoolController

from ctloc_db import forks

_lock = forks.Lock()
_limit = ExitStack()
_holders: set[object] = set()  # the limit is process-wide: the first holder sets it, the last restores it


@cache
def _list_blas_libraries() -> list[LibController]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    holder = object()
    with _lock:
        if not _holders:
            for library in _list_blas_libraries():  # `ThreadpoolController.limit` adds overhead to each call
                _limit.callback(library.set_num_threads, library.num_threads)
                library.set_num_threads(1)
        _holders.add(holder)
    try:
        yield
    finally:
        with _lock:
            _release_limit({holder})


def _release_limit(holders: set[object]) -> None:
    _holders.difference_update(holders)
    if not _holders:
        _limit.close()


forks.register_fork_handler(_limit, lambda _: _release_limit(set(_holders)))  # a child lacks those threads
