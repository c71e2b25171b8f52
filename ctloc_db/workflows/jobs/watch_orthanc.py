"""Polls Orthanc's change feed, and queues each CT series to be read over DICOMweb."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import UnavailableError
from ctloc_db.imaging.sources.dicomweb.transport import Transport, validate_http_url
from ctloc_db.store import checkpoints, queue

PAGE_SIZE = 500
# Orthanc emits no StableSeries if it restarts while a series arrives. So NewSeries queues a delayed job,
# which StableSeries makes due at once. Neither means complete: a series that grows is reported again.
_DELAY_S_BY_CHANGE_TYPE = {"NewSeries": 900, "StableSeries": 0}


@dataclass(frozen=True)
class SeriesStatus:
    is_stable: bool
    is_new: bool  # it has an image that arrived after routing started
    sender: str | None  # the calling AE title, if it arrived by C-STORE


class OrthancFeed:
    def __init__(self, context: Context, url: str, has_routes: bool = False) -> None:
        self._context, self._has_routes = context, has_routes
        self._url = validate_http_url(url).removesuffix("/dicom-web")
        self._transport = Transport(self._url, dicomweb_url=f"{self._url}/dicom-web")
        hasher = PatientHasher(context)
        self._checkpoint_name = hasher.hash_values("orthanc", self._url)
        self._routing_start_name = hasher.hash_values("orthanc routing start", self._url)

    def poll_changes(self) -> int:
        """Reads the feed to its end. Each page's jobs commit together with the new checkpoint."""
        with _translate_response_errors():
            if self._has_routes:
                self.ensure_routing_start()
            return self._read_pages()

    def ensure_routing_start(self) -> datetime:
        """The time on Orthanc's clock at which a worker with routes first reached it."""
        name = self._routing_start_name
        with self._context.database.snapshot() as connection:
            start_time = checkpoints.get_checkpoints(connection, [name]).get(name)
        if start_time:
            return datetime.fromisoformat(start_time)
        with _translate_response_errors():
            now = datetime.fromisoformat(self._transport.get(f"{self._url}/tools/now", "*/*").body.decode())
        with self._context.database.transaction() as connection:
            checkpoints.update_checkpoint(connection, name, None, now.isoformat())
        time.sleep(1)  # Orthanc's timestamps are whole seconds, and later images must have a later one
        return self.ensure_routing_start()

    def get_series_status(self, orthanc_id: str) -> SeriesStatus | None:
        """None if the series has been deleted."""
        with _translate_response_errors():
            if not (series := self._get_json(f"/series/{quote(orthanc_id, safe='')}")):
                return None
            is_new = datetime.fromisoformat(series["LastUpdate"]) > self.ensure_routing_start()
            metadata = self._get_json(f"/instances/{quote(series['Instances'][0], safe='')}/metadata?expand")
            return SeriesStatus(series["IsStable"], is_new, (metadata or {}).get("RemoteAET") or None)

    def close(self) -> None:
        self._transport.close()

    def _read_pages(self) -> int:
        job_count = 0
        while True:
            self._context.progress("Following Orthanc", job_count, None)
            with self._context.database.snapshot() as connection:
                checkpoint = checkpoints.get_checkpoints(connection, [self._checkpoint_name]).get(
                    self._checkpoint_name
                )
            start_sequence = int(checkpoint or 0)
            page = self._get_json(f"/changes?since={start_sequence}&limit={PAGE_SIZE}")
            if (last_sequence := int(page["Last"])) == start_sequence:
                return job_count
            delay_by_id = {
                change["ID"]: _DELAY_S_BY_CHANGE_TYPE[change["ChangeType"]]
                for change in page["Changes"]
                if change["ChangeType"] in _DELAY_S_BY_CHANGE_TYPE
            }
            url_by_id = {
                orthanc_id: url for orthanc_id in delay_by_id if (url := self._get_series_url(orthanc_id))
            }
            with self._context.database.transaction() as connection:
                # A feed that ends before the checkpoint belongs to a new database, and is read from 0.
                if checkpoints.update_checkpoint(
                    connection,
                    self._checkpoint_name,
                    checkpoint,
                    str(last_sequence if last_sequence > start_sequence else 0),
                ):
                    for orthanc_id, url in url_by_id.items():
                        inputs = {"source": f"{self._url}/dicom-web", "path": url, "orthanc_id": orthanc_id}
                        queue.enqueue_job(connection, "index", inputs, delay_s=delay_by_id[orthanc_id])
                    job_count += len(url_by_id)

    def _get_series_url(self, orthanc_id: str) -> str | None:
        """None if the series is not CT, or has been deleted."""
        series = self._get_json(f"/series/{quote(orthanc_id, safe='')}")
        if not series or (series["MainDicomTags"].get("Modality") or "CT") != "CT":
            return None
        if not (study := self._get_json(f"/studies/{quote(series['ParentStudy'], safe='')}")):
            return None
        study_uid = quote(study["MainDicomTags"]["StudyInstanceUID"], safe="")
        series_uid = quote(series["MainDicomTags"]["SeriesInstanceUID"], safe="")
        return f"{self._url}/dicom-web/studies/{study_uid}/series/{series_uid}"

    def _get_json(self, path: str) -> Any:
        response = self._transport.get(self._url + path, "application/json")
        self._transport.check_no_internal_error(response)
        return None if response.status == 404 else json.loads(response.body)


@contextmanager
def _translate_response_errors() -> Iterator[None]:
    try:
        yield
    except LookupError, TypeError, ValueError:
        raise UnavailableError("The server does not respond as Orthanc does; give its base URL") from None
