"""Looks up a stored run and validates the arguments of queries on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ctloc_db.catalog.context import Context
from ctloc_db.errors import UsageError
from ctloc_db.store import analytics
from ctloc_db.store.analytics import Row
from ctloc_db.store.database import Connection


@contextmanager
def open_run(context: Context, run: int) -> Iterator[tuple[Connection, Row]]:
    with context.database.snapshot() as connection:
        yield connection, find_run(connection, run)


def check_breakdown(by: str | None) -> None:
    if by is not None and by not in analytics.BREAKDOWNS:
        raise UsageError(f"There is no breakdown by {by!r}; choose from {', '.join(analytics.BREAKDOWNS)}.")


def find_run(connection: Connection, run: int) -> Row:
    if not (row := analytics.get_run(connection, run) if isinstance(run, int) else None):
        raise UsageError(f"There is no run {run!r}; `ctloc runs list` shows them.")
    return row


def validate_context(run: Row, context: str | None) -> str:
    if context not in (None, *run["contexts"]):
        raise UsageError(f"Run {run['run']} has no context {context!r}; it has {', '.join(run['contexts'])}.")
    return str(context or run["contexts"][0])


def validate_limit(limit: int) -> int:
    if not 1 <= limit <= analytics.MAX_WORST_SLICES:
        raise UsageError(f"`limit` must be from 1 to {analytics.MAX_WORST_SLICES}, not {limit}.")
    return limit
