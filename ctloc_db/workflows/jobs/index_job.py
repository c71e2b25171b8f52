"""The index job. It indexes a single series directly, and splits a larger source into one job per series.

Required inputs are `source` (as given) and `path` (absolute, or a URL). Optional inputs are `files` (read
only these), `loose` (skip the subdirectories of `path`), `settle_s` (wait for files that are still being
written), `watched` (the directory in which annotation files apply), `rtstruct_map` (RTSTRUCT files label
their series, with these ROI names), `since` and `until` (a server's study dates), `listed` (the series
came from a search), and for routes `sender` (the calling AE title) and `orthanc_id` (the series came from
Orthanc's feed).
"""

import os
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import chain, filterfalse
from pathlib import Path

from ctloc_db.arguments import Period
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import RefusalError
from ctloc_db.imaging.dicom.segmentations import read_dicom_segmentation
from ctloc_db.imaging.files import File, expand_archive, translate_parse_errors
from ctloc_db.imaging.read import read_scans_or_skip
from ctloc_db.imaging.sources.files import read_files
from ctloc_db.imaging.sources.server import split_url
from ctloc_db.imaging.sources.urls import open_server
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.results import Ingested, Kind
from ctloc_db.store.queue import Inputs
from ctloc_db.urls import is_url
from ctloc_db.workflows.ingest.batch import make_skipped_result
from ctloc_db.workflows.ingest.index import index_if_known, index_scans
from ctloc_db.workflows.ingest.server_series import read_listed_series
from ctloc_db.workflows.jobs.submit import queue_source
from ctloc_db.workflows.jobs.watch_directory import AnnotationFinder, is_annotation_file, list_top_level_files

Scan = Volume | Skipped


class FilesNotSettledError(Exception):
    """Files are still being written, so the same job must run again after `delay_s`."""

    def __init__(self, delay_s: float) -> None:
        self.delay_s = delay_s


def index_or_split(context: Context, inputs: Inputs) -> Iterator[Ingested]:
    inputs = dict(inputs)
    source, path, is_retry = inputs["source"], inputs["path"], inputs.pop("tried", False)
    if "files" in inputs:
        files = [File(name, tuple(members)) for name, members in inputs["files"]]
        is_stale = is_retry or not all(os.path.exists(file.path) for file in files)  # noqa: PTH110
        return index_scans(
            context, _read_parent_directories(source, files) if is_stale else list(_read_scans(source, files))
        )
    if is_url(path):
        return _index_server(context, inputs)
    scans = (
        _read_scans(source, map(File, list_top_level_files(path)))
        if inputs.get("loose")
        else read_scans_or_skip(path)
    )
    return _DirectoryIndexer(context, inputs).index_directory(replace(scan, source=source) for scan in scans)


def _index_server(context: Context, inputs: Inputs) -> Iterator[Ingested]:
    source, url = inputs["source"], inputs["path"]
    period = Period(
        **{name: date.fromisoformat(inputs[name]) for name in ("since", "until") if name in inputs}
    )
    with open_server(url) as server:
        if server.is_series:
            scans = read_listed_series(context, server, url) if inputs.get("listed") else server.read_scans()
            yield from index_scans(context, [replace(scan, source=source) for scan in scans])
            return
        series_url = None
        for series_url in context.track_progress("Queueing series", server.list_series_urls(period)):
            if isinstance(series_url, str):
                yield queue_source(context, "index", {"source": source, "path": series_url, "listed": True})
            elif (failed_url := series_url.files[0]) != url and split_url(failed_url)[1]:
                # A separate job identifies the failed study, and retries only that study.
                yield queue_source(context, "index", {"source": source, "path": failed_url})
            else:
                yield make_skipped_result(series_url)
        if series_url is None:
            yield make_skipped_result(server.make_empty_result(period))


class _DirectoryIndexer:
    def __init__(self, context: Context, inputs: Inputs) -> None:
        self._context, self._inputs, self._hasher = context, inputs, PatientHasher(context)
        self._settle_s = inputs.get("settle_s", 0)
        self._annotation_finder = AnnotationFinder(inputs["watched"]) if "watched" in inputs else None
        self._has_unsettled_files = False
        self._rtstruct_paths: list[str] = []
        self._location_by_series: dict[str | None, str | None] = {}

    def index_directory(self, scans: Iterator[Scan]) -> Iterator[Ingested]:
        """Defers queueing until a second scan needs work, so that a single series takes one job."""
        pending_scans: list[Scan] = []
        must_split = self._annotation_finder is not None  # so that each bad scan fails in a separate job
        for scan in self._context.track_progress("Reading headers", scans):
            if self._annotation_finder and isinstance(scan, Skipped) and scan.files:
                if not (other_files := tuple(filterfalse(is_annotation_file, scan.files))):
                    continue
                scan = replace(scan, files=other_files)
            if result := self._get_immediate_result(scan):
                yield result
            elif pending_scans or must_split:
                yield from map(self._queue_scan, [*pending_scans, scan])
                pending_scans, must_split = [], True
            else:
                pending_scans.append(scan)
        yield from index_scans(self._context, pending_scans)
        # The newest structure set's labels are written last.
        yield from map(self._queue_rtstruct, sorted(self._rtstruct_paths, key=os.path.getmtime))
        if self._has_unsettled_files:
            raise FilesNotSettledError(self._settle_s)

    def _get_immediate_result(self, scan: Scan) -> Ingested | None:
        annotation_files = (
            self._annotation_finder.find_for_scan(scan.location)
            if self._annotation_finder and isinstance(scan, Volume)
            else None
        )
        paths = [
            *(file.path for file in _list_scan_files(scan)),
            *(annotation_files.annotations.values() if annotation_files else ()),
        ]
        if self._settle_s and any(
            abs(time.time() - _get_change_time(path)) < self._settle_s for path in paths
        ):
            self._has_unsettled_files = True
            return Ingested(source=scan.source, status="queued", message="Its files are still arriving")
        if isinstance(scan, Skipped):
            if "rtstruct_map" in self._inputs and scan.message == "Modality is RTSTRUCT":
                self._rtstruct_paths += filter(os.path.isfile, scan.files)  # a member of a zip is no file
            return None if make_skipped_result(scan).failed and scan.files else make_skipped_result(scan)
        if "rtstruct_map" in self._inputs and not self._inputs.get("loose"):
            self._location_by_series[scan.header.series_uid] = scan.location
        if annotation_files:
            inputs = {
                "source": annotation_files.scan,
                "path": annotation_files.scan,
                "annotations": annotation_files.annotations,
            }
            return self._queue_files("add", inputs, paths)
        return index_if_known(self._context, scan, self._hasher)

    def _queue_rtstruct(self, path: str) -> Ingested:
        """The job reads a series that this job saw, and otherwise waits for it to be indexed."""
        locations = []
        with suppress(RefusalError):  # the job reports a damaged file
            series_uids = read_dicom_segmentation(Path(path), lambda name: False).series_uids
            locations = [self._location_by_series.get(series_uid) for series_uid in sorted(series_uids)]
        annotations = {"segmentation": path, "roi_map": self._inputs["rtstruct_map"]}
        inputs = {"source": path, "path": next(filter(None, locations), path), "annotations": annotations}
        return self._queue_files("add", inputs, [path])

    def _queue_scan(self, scan: Scan) -> Ingested:
        files = _list_scan_files(scan)
        path = scan.location if isinstance(scan, Volume) else files[0].path
        inputs = {"source": scan.source, "path": path, "files": files}
        inputs |= {"sender": self._inputs["sender"]} if "sender" in self._inputs else {}
        return self._queue_files("index", inputs, [file.path for file in files])

    def _queue_files(self, kind: Kind, inputs: Inputs, paths: list[str]) -> Ingested:
        if not self._annotation_finder:
            return queue_source(self._context, kind, inputs)
        # A watched directory is read repeatedly, and a bad scan must fail only once per version.
        version = {"watched": True, "changed_at": max(map(_get_change_time, paths))}
        return queue_source(self._context, kind, {**inputs, **version}, "failed")


def _read_scans(source: str, files: Iterable[File]) -> Iterator[Scan]:
    return read_files(source, chain.from_iterable(map(expand_archive, files)))


def _read_parent_directories(source: str, files: list[File]) -> Iterator[Scan]:
    """Rereads the parent directories of `files`: a damaged file may have been removed or renamed."""
    listed_paths = {file.path for file in files}
    zip_paths = set(filter(zipfile.is_zipfile, listed_paths))
    directories = sorted({Path(path).parent for path in listed_paths - zip_paths})
    with translate_parse_errors("The directory"):
        paths = [
            *sorted(zip_paths),
            *(path for directory in directories for path in list_top_level_files(str(directory))),
        ]
    for scan in _read_scans(source, map(File, paths)):
        # Other damaged scans in these directories have separate jobs.
        is_intact_series = isinstance(scan, Volume) and not (scan.unreadable or scan.images[0].is_voxel_layer)
        if is_intact_series or any(file.path in listed_paths for file in _list_scan_files(scan)):
            yield scan


def _list_scan_files(scan: Scan) -> list[File]:
    if isinstance(scan, Volume):
        return list(dict.fromkeys(File(image.path or "", image.members) for image in scan.images))
    return list(map(File, dict.fromkeys(map(_resolve_containing_file, scan.files))))


def _resolve_containing_file(name: str) -> str:
    return next(filter(os.path.isfile, map(str, Path(name).parents)), name)


def _get_change_time(path: str) -> float:
    """A missing file, such as a temporary file of a copy, counts as changed now."""
    try:
        return os.lstat(path).st_ctime
    except OSError:
        return time.time()
