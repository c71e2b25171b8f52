"""Queues index, add and fit jobs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctloc_db.anatomy.annotation_files.organ_table import ORGAN_TABLE
from ctloc_db.anatomy.annotation_files.phase_table import PHASE_TABLE
from ctloc_db.anatomy.annotation_files.table import TableLayout, get_scan_key
from ctloc_db.arguments import Period
from ctloc_db.catalog.context import Context
from ctloc_db.errors import Reason, UsageError
from ctloc_db.imaging.dicom.segmentations import is_dicom_file
from ctloc_db.imaging.sources.urls import validate_url
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.results import Ingested, Kind, State
from ctloc_db.store import queue
from ctloc_db.store.queue import Inputs
from ctloc_db.urls import is_url
from ctloc_db.workflows.ingest.annotated_scans import PathLike, list_table_scans, read_annotated_scans
from ctloc_db.workflows.ingest.batch import make_skipped_result

_LABEL_TABLES: dict[str, TableLayout[Any]] = {"organs": ORGAN_TABLE, "phases": PHASE_TABLE}
_NOT_FOUND_MESSAGE = "There is no such file or directory"


def submit_job(context: Context, kind: Kind, inputs: Inputs, *unless: State) -> int:
    with context.database.transaction() as connection:
        return queue.enqueue_job(connection, kind, inputs, unless=unless)


def queue_source(context: Context, kind: Kind, inputs: Inputs, *unless: State) -> Ingested:
    return Ingested(source=inputs["source"], status="queued", job=submit_job(context, kind, inputs, *unless))


def queue_index(context: Context, sources: Sequence[str], period: Period) -> Iterator[Ingested]:
    """Queues one job per source. The worker splits that job into one per series."""
    dates = {name: day.isoformat() for name, day in vars(period).items() if day}
    for source in sources:
        if is_url(source):
            yield queue_source(context, "index", {"source": source, "path": validate_url(source), **dates})
        elif os.path.exists(source):  # noqa: PTH110 (this never raises)
            yield queue_source(context, "index", {"source": source, "path": _make_absolute(source)})
        else:
            yield make_skipped_result(Skipped(source, Reason.NOT_FOUND, _NOT_FOUND_MESSAGE))


def queue_add(context: Context, scan: PathLike | Volume | None, **annotations: Any) -> Iterator[Ingested]:
    """Queues one job per scan. `annotations` are as for `read_annotated_scans`."""
    if isinstance(scan, Volume):
        raise UsageError("A volume in memory cannot be queued; add it without `queue`.")
    segmentation = annotations.get("segmentation")
    if scan is None and segmentation is not None and is_dicom_file(Path(segmentation)):
        scan = segmentation  # the job looks up the series that it references
    read_annotated_scans(scan, **annotations)  # validates the arguments, and opens no file
    roi_map = annotations.pop("roi_map", None)
    serialised: Inputs = {
        name: [(_serialise_level(level), float(z_mm)) for level, z_mm in value.items()]
        if hasattr(value, "items")
        else _make_absolute(value)
        for name, value in annotations.items()
        if value is not None
    } | ({"roi_map": roi_map} if roi_map else {})
    scans = (
        _list_annotated_scans(serialised, annotations) if scan is None else [(os.fspath(scan), serialised)]
    )
    for listed_scan, scan_annotations in scans:
        if isinstance(listed_scan, Skipped):
            yield make_skipped_result(listed_scan)
        else:
            source = os.fspath(listed_scan)
            path = validate_url(source) if is_url(source) else _make_absolute(source)
            yield queue_source(
                context, "add", {"source": source, "path": path, "annotations": scan_annotations}
            )


def _list_annotated_scans(
    serialised: Inputs, tables: Mapping[str, Any]
) -> Iterator[tuple[PathLike | Skipped, Inputs]]:
    """Yields each scan with its annotations."""
    landmark_scans = list_table_scans(tables["landmarks"]) if "landmarks" in serialised else []
    yield from ((listed_scan, serialised) for listed_scan in landmark_scans)
    listed_keys = {
        get_scan_key(listed_scan) for listed_scan in landmark_scans if not isinstance(listed_scan, Skipped)
    }
    for name, layout in _LABEL_TABLES.items():
        for listed_scan in list_table_scans(tables[name], layout) if name in serialised else []:
            if isinstance(listed_scan, Skipped) or get_scan_key(listed_scan) not in listed_keys:
                yield listed_scan, {name: serialised[name]}


def queue_fit(context: Context, name: str | None, like: str | None, changes: Mapping[str, Any]) -> int:
    if like:
        context.get_model(like)
    return submit_job(
        context,
        "fit",
        {"name": name, "like": like, "changes": {key: str(value) for key, value in changes.items()}},
    )


def _make_absolute(path: PathLike) -> str:
    return str(Path(path).absolute())


def _serialise_level(level: Any) -> str | float:
    return level if isinstance(level, str) else float(level)
