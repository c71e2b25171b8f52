"""Keeps a client usable after `fork`, as in a data loader's worker processes.

A child inherits the parent's connections, and locks that only the parent's other threads could release.
The owner of such a resource registers a handler that discards it in the child.
"""

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_handlers: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def register_fork_handler[T](owner: T, handler: Callable[[T], object]) -> None:
    """Calls `handler(owner)` in every child process that is forked during the lifetime of `owner`."""
    _handlers[owner] = handler


def detach_after_fork(stream: Any) -> None:
    """Redirects `stream` to `os.devnull` in a child, so the child cannot corrupt it or keep it open."""
    register_fork_handler(stream, _detach_stream)


def _detach_stream(stream: Any) -> None:
    if not stream.closed:
        with open(os.devnull, "wb") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), stream.fileno(), inheritable=False)


class Lock:
    """A thread lock that is reset to unlocked in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        register_fork_handler(self, Lock.__init__)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _run_fork_handlers() -> None:
    for owner, handler in list(_handlers.items()):
        handler(owner)


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_run_fork_handlers)
