"""Detects changed entries in a watched directory, and finds the annotation files of its scans."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from ctloc_db.anatomy.annotation_files.organ_table import ORGAN_TABLE
from ctloc_db.anatomy.annotation_files.table import LANDMARK_TABLE, read_rows
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import RefusalError, UnavailableError, UsageError
from ctloc_db.imaging.files import get_file_version, walk_paths
from ctloc_db.imaging.volume import Skipped
from ctloc_db.store import checkpoints, queue
from ctloc_db.workflows.ingest.add import read_scans_to_add
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan, read_annotated_scans

# Each table's file is named KEY.csv.
_TABLE_LAYOUTS: dict[str, Any] = {"landmarks": LANDMARK_TABLE, "organs": ORGAN_TABLE}
_LANDMARK_SUFFIXES = {".landmarks.csv": "landmarks", ".csv": "landmarks", ".mrk.json": "markups"}
_ORGAN_SUFFIXES = {".organs.csv": "organs"}
_EXTENSION_PATTERN = re.compile(r"\.(nii(\.gz)?|nrrd|nhdr|mha|mhd|dcm|zip)$", re.IGNORECASE)
_TEMPORARY_FILE_PATTERN = re.compile(r"^\.|\.(part|partial|filepart|crdownload|tmp)$", re.IGNORECASE)


class WatchedDirectory:
    """Each direct subdirectory is read by one job, and the top-level files by another.

    RTSTRUCT files label their series unless `rtstruct_map`, the organs of local ROI names, is None.
    """

    def __init__(
        self,
        context: Context,
        directory: str | os.PathLike[str],
        settle_s: float,
        rtstruct_map: Mapping[str, str] | None = None,
    ) -> None:
        self._root = Path(directory).resolve()
        if not self._root.is_dir():
            raise UsageError("A directory to watch does not exist.")
        self._context, self._hasher, self._settle_s = context, PatientHasher(context), settle_s
        self._rtstruct_inputs = {} if rtstruct_map is None else {"rtstruct_map": dict(rtstruct_map)}

    def poll_changes(self) -> int:
        """Queues a job for each entry that changed since any worker's last poll. Returns the job count."""
        root = str(self._root)
        versions = {root: _compute_version(list_top_level_files(root))}
        for directory in self._context.track_progress(
            "Watching", [entry.path for entry in _list_entries(root) if entry.is_dir()]
        ):
            sidecars = [directory + suffix for suffix in _LANDMARK_SUFFIXES | _ORGAN_SUFFIXES]
            tables = [str(self._root / f"{name}.csv") for name in _TABLE_LAYOUTS]
            versions[directory] = _compute_version(
                [*sidecars, *tables, *(path for path, _ in walk_paths(Path(directory)))]
            )
        # Other RTSTRUCT settings have other checkpoints, so that they apply to earlier arrivals too.
        settings = map(repr, self._rtstruct_inputs.values())
        hash_path = partial(self._hasher.hash_values, "watched", root, *settings)
        checkpoint_names = {path: hash_path(path) for path in versions}
        with self._context.database.snapshot() as connection:
            stored_versions = checkpoints.get_checkpoints(connection, list(checkpoint_names.values()))
        job_count = 0
        for path, version in versions.items():
            if version and version != (stored_version := stored_versions.get(checkpoint_names[path])):
                inputs: dict[str, Any] = {
                    "source": path,
                    "path": path,
                    "watched": root,
                    "loose": path == root,
                }
                with self._context.database.transaction() as connection:
                    if checkpoints.update_checkpoint(
                        connection, checkpoint_names[path], stored_version, version
                    ):
                        inputs |= {"settle_s": self._settle_s, **self._rtstruct_inputs}
                        queue.enqueue_job(connection, "index", inputs, delay_s=self._settle_s)
                        job_count += 1
        return job_count


class AnnotationFiles(NamedTuple):
    scan: str
    annotations: dict[str, str]  # as `read_watched_scans` takes them


class AnnotationFinder:
    """Finds the landmark file and the organ table of a scan in a watched directory."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)
        self._get_table_scans = cache(_read_table_scans)

    def find_for_scan(self, location: str | None) -> AnnotationFiles | None:
        if not location:
            return None
        landmarks = self._find_nearest(location, "landmarks", _LANDMARK_SUFFIXES)
        organs = self._find_nearest(location, "organs", _ORGAN_SUFFIXES)
        if not (landmarks and organs):
            return landmarks or organs
        organ_scan = {} if organs.scan == landmarks.scan else {"organ_scan": organs.scan}
        return AnnotationFiles(landmarks.scan, landmarks.annotations | organs.annotations | organ_scan)

    def _find_nearest(
        self, location: str, table_name: str, suffixes: Mapping[str, str]
    ) -> AnnotationFiles | None:
        """The nearest sidecar file of `location` or a parent directory, or table that lists the scan."""
        ancestors = [
            path for path in (Path(location), *Path(location).parents) if path.is_relative_to(self._root)
        ]
        for depth, path in enumerate(ancestors):
            for suffix, kind in suffixes.items() if path != self._root else ():
                sidecar = _EXTENSION_PATTERN.sub("", str(path)) + suffix
                if os.path.isfile(sidecar):  # noqa: PTH113 (this never raises)
                    return AnnotationFiles(str(path), {kind: sidecar})
            if not os.path.isfile(table := path / f"{table_name}.csv"):  # noqa: PTH113
                continue
            table_scans = self._get_table_scans(table)
            if table_scans is None and depth <= 1 and (path != self._root or depth == 0):
                return AnnotationFiles(str(path), {table_name: str(table)})
            for scan in ancestors[: depth + 1]:
                if table_scans and os.path.realpath(scan) in table_scans:
                    return AnnotationFiles(str(scan), {table_name: str(table)})
        return None


def read_watched_scans(
    context: Context, scan: str, organs: str | None = None, organ_scan: str | None = None, **annotations: Any
) -> Iterator[AnnotatedScan | Skipped]:
    """Reads `organs` separately, so that a bad organ table does not keep `scan` out of the atlas.

    `organ_scan` is the path that `organs` describes, if that is a parent or a child of `scan`.
    """
    if scan == annotations.get("segmentation"):  # a structure set whose series another job indexes
        from ctloc_db.workflows.ingest.segmentations import find_referenced_volume

        if not (volume := find_referenced_volume(context, Path(scan))):
            raise UnavailableError("The series that the RTSTRUCT references is not in the archive")
        yield from read_scans_to_add(context, volume, **annotations)
    elif annotations:
        yield from read_scans_to_add(context, scan, **annotations)
    if organs:
        yield from read_annotated_scans(organ_scan or scan, organs=organs)


def list_top_level_files(directory: str) -> list[str]:
    return [entry.path for entry in _list_entries(directory) if entry.is_file()]


def is_annotation_file(path: str) -> bool:
    """Whether `path` is a markups file or a valid table. The job of its scan reports on its content."""
    if path.endswith(".csv"):
        for layout in _TABLE_LAYOUTS.values():
            with suppress(RefusalError):
                read_rows(Path(path), layout)
                return True
    return path.endswith(".mrk.json")


def _read_table_scans(table: Path) -> set[str] | None:
    """None if `table` is invalid or has no scan column; it then applies to its own directory."""
    with suppress(RefusalError):
        if (content := read_rows(table, _TABLE_LAYOUTS[table.stem])).has_scan_column:
            return set(content.scans)
    return None


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        return sorted(
            (entry for entry in entries if not _TEMPORARY_FILE_PATTERN.search(entry.name)),
            key=attrgetter("name"),
        )


def _compute_version(paths: list[str]) -> str | None:
    """None if none of the files exists."""
    digest, is_empty = hashlib.sha256(), True
    for path in paths:
        with suppress(OSError):
            digest.update(ascii((path, get_file_version(path))).encode())
            is_empty = False
    return None if is_empty else digest.hexdigest()[:32]
