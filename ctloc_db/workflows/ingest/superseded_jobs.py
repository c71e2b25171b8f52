"""Closes the failed `add` jobs whose retry would overwrite labels that were stored later."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ctloc_db.anatomy.annotation_files.table import get_scan_key
from ctloc_db.catalog.context import Context
from ctloc_db.results import Ingested
from ctloc_db.store import copies, queue

_MESSAGE = "A later `add` has labelled this scan, so this job was closed"
# The labels that an argument of `add` writes, where they differ from the argument's name.
_LABELS_BY_ARGUMENT = {"markups": {"landmarks"}, "segmentation": {"landmarks", "organs"}}


def close_superseded_jobs(
    context: Context, results: Iterable[Ingested], annotations: Mapping[str, Any], job_id: float = math.inf
) -> Iterator[Ingested]:
    """Yields the `results` of adding `annotations`. Only jobs older than `job_id` are closed."""
    for result in results:
        if result.ok and result.volume:
            with context.database.transaction() as connection:
                for failed_id, inputs, volume_ids in queue.list_retryable_jobs(connection, "add"):
                    if failed_id > job_id or not _get_labels(annotations) & _get_labels(
                        inputs["annotations"]
                    ):
                        continue
                    locations = [copy.location for copy in copies.list_copies(connection, result.volume)]
                    scan_keys = {
                        get_scan_key(os.fspath(path)) for path in (result.source, *locations) if path
                    }
                    if result.volume in volume_ids or get_scan_key(inputs["path"]) in scan_keys:
                        queue.close_job(connection, failed_id, "superseded", _MESSAGE)
        yield result


def _get_labels(annotations: Mapping[str, Any]) -> set[str]:
    return {
        label
        for name, value in annotations.items()
        if value is not None
        for label in _LABELS_BY_ARGUMENT.get(name, {name})
    }
