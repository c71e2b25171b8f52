"""Resolves scan ids: uploads, stored volumes, evaluated scans and the example, but no path or URL."""

import posixpath
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ctloc_db.api.base_client import BaseClient
from ctloc_db.catalog.references import parse_volume_id
from ctloc_db.errors import Reason, RefusalError
from ctloc_db.imaging.files import File
from ctloc_db.imaging.limits import check_limit
from ctloc_db.imaging.read import get_example_path, read_scans
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.results import Location
from ctloc_db.web.limits import Limits
from ctloc_db.web.temp_storage import erase_directory
from ctloc_db.workflows.viewer.run_scans import has_run_scan, open_run_scan, parse_run_scan_id
from ctloc_db.workflows.viewer.view import View

EXAMPLE = "example"
_MAX_OPEN_VIEWS = 6  # each view may hold 100 MB for its sections
_VIEW_TTL_S = 600  # so that an idle server frees that memory
_NOT_FOUND_MESSAGE = (
    "There is no such scan. If it was an upload, it has expired or been forgotten; send it again"
)


@dataclass
class Upload:
    name: str
    directory: Path
    size: int
    views: dict[str, View]
    skipped: list[Location]
    used_at: float = field(default_factory=time.monotonic)


class ScanCache:
    def __init__(self, client: BaseClient, limits: Limits) -> None:
        self._client, self._limits = client, limits
        self._lock = threading.RLock()
        self._uploads: dict[str, Upload] = {}
        self._open_views: OrderedDict[str, tuple[View, float]] = OrderedDict()

    def locate_upload(
        self, file: Path, source: str, **options: object
    ) -> Iterator[tuple[Volume | None, Location]]:
        """Yields the volumes and locations in `file`, with server paths removed from the results."""
        scans, volume_count = [], 0
        for scan in read_scans(file):
            scans.append(scan)
            volume_count += isinstance(scan, Volume)
            check_limit("The number of volumes", volume_count, self._limits.upload_volumes)
        for scan in scans:
            if isinstance(scan, Skipped):
                volume, location = None, Location(status="skipped", **vars(scan))
            else:
                # With `location=None`, the atlas records no copy of the upload.
                volume = replace(scan, source=source, location=None)
                (location,) = self._client.locate(volume, **options)  # type: ignore[arg-type]
            names = location.files or ([get_upload_path(volume)] if volume and not location.slices else [])
            files = tuple(name.removeprefix(str(file)).lstrip("/") or source for name in names)
            yield (volume if location.slices else None), replace(location, source=source, files=files)

    def add_upload(self, file: Path, source: str, model: str | None) -> Upload:
        """Takes ownership of `file.parent`."""
        upload = Upload(f"u{secrets.token_hex(8)}", file.parent, file.stat().st_size, {}, [])
        for volume, location in self.locate_upload(file, source, model=model, neighbours=True):
            if volume is None:
                upload.skipped.append(location)
            else:
                upload.views[f"{upload.name}-{len(upload.views) + 1}"] = self._client.view(volume, location)
        upload.skipped.sort(key=lambda location: not location.failed)
        if not upload.views or _is_forgotten(upload):  # the first call records stored duplicates
            erase_directory(upload.directory)
            return upload
        with self._lock:
            upload.used_at = time.monotonic()
            self._uploads[upload.name] = upload
            self.evict_idle()
        return upload

    def list_uploads(self) -> list[Upload]:
        """Returns the uploads, most recently used first."""
        with self._lock:
            return sorted(self._uploads.values(), key=lambda upload: -upload.used_at)

    def remove_upload(self, name: str) -> None:
        with self._lock:
            if not (upload := self._uploads.pop(name, None)):
                raise RefusalError(Reason.NOT_FOUND, "There is no such upload")
            for scan in upload.views:
                self._open_views.pop(scan, None)
            erase_directory(upload.directory)

    def evict_idle(self) -> None:
        """Evicts the uploads and views that exceed an age, count or size limit."""
        limits, now, total_bytes = self._limits, time.monotonic(), 0
        with self._lock:
            for rank, upload in enumerate(self.list_uploads(), 1):
                total_bytes += upload.size
                if (
                    rank > limits.uploads_kept
                    or total_bytes > limits.bytes_kept
                    or now - upload.used_at > limits.idle_s
                ):
                    self.remove_upload(upload.name)
            for rank, (scan, (view, opened_at)) in enumerate(reversed(list(self._open_views.items())), 1):
                if rank > _MAX_OPEN_VIEWS or now - opened_at > _VIEW_TTL_S:
                    view.release_sections()
                    del self._open_views[scan]

    def drop_forgotten(self, *uploads: Upload) -> None:
        """Removes each of `uploads` (by default, all) that contains a forgotten volume's images."""
        for upload in filter(_is_forgotten, uploads or self.list_uploads()):
            with suppress(RefusalError):  # a concurrent request removed the upload
                self.remove_upload(upload.name)

    def get_view(self, scan: str, *, refresh: bool = False, transient: bool = False) -> View:
        """Checks on every call that `scan` still exists, because any process may forget a volume.

        `refresh` resolves a stored volume's files again. A `transient` view is not added to the cache.
        """
        if upload := self._uploads.get(scan.partition("-")[0]):
            upload.used_at = time.monotonic()
            self.drop_forgotten(upload)
            view = upload.views.get(scan) if upload.name in self._uploads else None
        else:
            view, _ = self._open_views.get(scan, (None, 0))
            if view is None or refresh or view.is_outdated() or self._is_forgotten_run_scan(scan):
                with self._lock:
                    self._open_views.pop(scan, None)
                view = self._open_view(scan)
        if view is None:
            raise RefusalError(Reason.NOT_FOUND, _NOT_FOUND_MESSAGE)
        if not transient:
            with self._lock:
                self._open_views[scan] = view, time.monotonic()
                self._open_views.move_to_end(scan)
                self.evict_idle()
        return view

    def get_volume(self, scan: str) -> Volume:
        return self.get_view(scan, refresh=True).volume

    def _is_forgotten_run_scan(self, scan: str) -> bool:
        run_scan = parse_run_scan_id(scan)
        return run_scan is not None and not has_run_scan(self._client._context, *run_scan)

    def _open_view(self, scan: str) -> View | None:
        if scan == EXAMPLE:
            (volume,) = read_scans(get_example_path())
            assert isinstance(volume, Volume)
            return self._client.view(replace(volume, source="Example slice", location=None))
        if run_scan := parse_run_scan_id(scan):
            return self._client.view(open_run_scan(self._client._context, *run_scan))
        volume_id = parse_volume_id(scan)
        return None if volume_id is None else self._client.view(volume_id)


def get_upload_path(volume: Volume) -> str:
    """Returns the client-side path of the file or directory that contains `volume`."""
    common_path = posixpath.commonpath([File("", image.members).name.lstrip("/") for image in volume.images])
    return common_path or volume.source


def _is_forgotten(upload: Upload) -> bool:
    return any(view.is_outdated() for view in upload.views.values())
