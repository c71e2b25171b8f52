"""Structured logs. An event's fields are ids, counts, reason codes and ctloc's own messages, never paths."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

logger = logging.getLogger("ctloc_db.worker")


def log_event(event: str, level: int = logging.INFO, /, **fields: object) -> None:
    fields = {name: value for name, value in fields.items() if value not in (None, (), [])}
    logger.log(level, "%s %s", event, fields, extra={"event": event, "fields": fields})


@contextmanager
def configure_json_logging() -> Iterator[None]:
    """Sends this process's logs to standard error, one JSON line per record."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLinesFormatter())
    # Other libraries quote headers, paths and SQL in their messages, and ctloc reports their errors itself.
    handler.addFilter(logging.Filter("ctloc_db"))
    logging.root.addHandler(handler)
    logger.setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.root.removeHandler(handler)


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "event": getattr(record, "event", "message"),
        }
        return json.dumps(line | getattr(record, "fields", {"message": record.getMessage()}))
