"""The files that the C-STORE receiver writes: a directory for each series, recorded in the database.

Directories and files are named by keyed hashes of their headers.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.errors import RefusalError
from ctloc_db.imaging.dicom import headers
from ctloc_db.imaging.dicom.tags import Tags
from ctloc_db.imaging.files import HEAD_BYTES, File, translate_parse_errors
from ctloc_db.imaging.volume import Header
from ctloc_db.store import copies, queue, received, settings
from ctloc_db.store.database import Connection
from ctloc_db.store.received import ReceivedSeries

_SERIES_KEYWORDS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID")
# Some anonymisers give all images one UID.
_IMAGE_KEYWORDS = ("SOPInstanceUID", "InstanceNumber", "AcquisitionNumber", "ImagePositionPatient")
_TEMP_PREFIX = "._unfinished-"  # readers skip files with this prefix
_UNRECORDED_SETTING = "unrecorded_inboxes"  # inboxes that may hold series without a `received` row


class Inbox:
    def __init__(self, context: Context, directory: Path, settle_s: float) -> None:
        self._context, self._hasher, self._settle_s = context, PatientHasher(context, create=True), settle_s
        self._series_root = directory.resolve() / "series"
        self._series_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for parent in self._series_root.parents[:2]:
            _sync_directory(parent)
        record_unlisted_series(context, self._hasher, directory)

    def store_instance(self, data: bytes, instance_uid: str, sender: str | None = None) -> int:
        """Returns the id of the series' job, once the job and the file are both durable."""
        with translate_parse_errors("The image"):
            tags = headers.read_instance(data, instance_uid).frames[0]
        series = _make_series_record(self._hasher, self._series_root, tags)
        inputs = {
            "source": series.folder,
            "path": series.folder,
            "settle_s": self._settle_s,
            "sender": sender,
        }
        with self._context.database.transaction() as connection:
            # Committed first, so that a crash leaves no file without a record.
            received.record_series(connection, series)
        with self._context.database.transaction() as connection:
            received.record_series(connection, series)  # again, for the lock that makes `forget` wait
            _write_atomically(Path(series.folder, _make_filename(self._hasher, tags)), data)
            return queue.enqueue_job(connection, "index", inputs, delay_s=self._settle_s)


def list_inboxes(context: Context) -> set[str]:
    """Every inbox that this database's receivers are known to have written."""
    with context.database.snapshot() as connection:
        return {
            *received.list_inboxes(connection),
            *json.loads(settings.get_setting(connection, _UNRECORDED_SETTING) or "[]"),
        }


def mark_unrecorded(context: Context, inboxes: set[str]) -> None:
    """Marks `inboxes` and all known ones for `record_unlisted_series`. A restore loses their newer rows."""
    value = json.dumps(sorted(inboxes | list_inboxes(context)))
    with context.database.transaction() as connection:
        settings.set_setting(connection, _UNRECORDED_SETTING, value)


def describe_unrecorded(connection: Connection, locations: Iterable[str]) -> list[str]:
    """A note for each of `locations` that is named like a received series but has no `received` row."""
    matches = (re.match(r"/.*/series/[0-9a-f]{32}(?=/|$)", location) for location in locations)
    directories = {match[0] for match in matches if match}
    return [
        f"The files in {directory} stay, because this database has no record of receiving them."
        for directory in sorted(
            directories - set(received.filter_recorded_directories(connection, directories))
        )
    ]


def record_unlisted_series(context: Context, hasher: PatientHasher, *inboxes: Path) -> None:
    """After a restore or an upgrade from schema 0004, adds the missing rows for the inboxes' series."""
    with context.database.snapshot() as connection:
        if (setting := settings.get_setting(connection, _UNRECORDED_SETTING)) is None:
            return
    for inbox in (*inboxes, *map(Path, json.loads(setting))):
        directories = set(map(str, inbox.resolve().glob("series/*")))
        with context.database.transaction() as connection:
            for directory in map(
                Path, directories - set(received.filter_recorded_directories(connection, directories))
            ):
                records = (
                    _make_series_record(hasher, directory.parent, tags)
                    for file in directory.glob("*")
                    if (tags := _read_received_tags(hasher, file))
                )
                if (series := next(records, None)) and series.folder == str(directory):
                    received.record_series(connection, series)


def delete_forgotten(context: Context) -> tuple[int, list[str]]:
    """Deletes the forgotten series' files. Returns the series count and the unreachable directories."""
    deleted_count, unreachable_directories = 0, []
    with context.database.transaction() as connection:
        for directory in received.select_forgotten_for_update(connection):
            try:
                deleted_count += _delete_series_files(connection, PatientHasher(context), Path(directory))
            except OSError:
                unreachable_directories.append(directory)
    return deleted_count, unreachable_directories


def _delete_series_files(connection: Connection, hasher: PatientHasher, directory: Path) -> bool:
    """Keeps the files of stored volumes, and files that the receiver did not write."""
    directory.parent.stat()
    referenced_names = {  # by file name, since the copies of a moved inbox still have its old path
        Path(file[0]).name
        for recorded_directory in received.list_same_series(connection, str(directory))
        for copy in copies.list_in_directory(connection, recorded_directory)
        for file in copy.files or ()
        if file
    }
    for file in directory.iterdir() if directory.exists() else ():
        if file.name not in referenced_names and (
            file.name.startswith(_TEMP_PREFIX) or _read_received_tags(hasher, file)
        ):
            file.unlink()
    if referenced_names:
        received.set_forgotten(connection, [str(directory)], forgotten=False)
        return False
    received.delete_record(connection, str(directory))
    with suppress(OSError):
        directory.rmdir()
    return True


def _make_series_record(hasher: PatientHasher, parent: Path, tags: Tags) -> ReceivedSeries:
    study_uid, series_uid = (tags.get(keyword) for keyword in _SERIES_KEYWORDS[1:])
    patient_hash = hasher.hash_header(Header(tags.get("PatientID"), tags.get("IssuerOfPatientID")))
    directory = parent / hasher.hash_values(*map(tags.get, _SERIES_KEYWORDS))
    return ReceivedSeries(str(directory), patient_hash or hasher.hash_study(study_uid), study_uid, series_uid)


def _make_filename(hasher: PatientHasher, tags: Tags) -> str:
    return f"{hasher.hash_values(*map(tags.get, _IMAGE_KEYWORDS))}.dcm"


def _read_received_tags(hasher: PatientHasher, file: Path) -> Tags | None:
    """The tags of `file`, or None unless its name is the one that the receiver would assign."""
    if not file.is_file():
        return None
    with file.open("rb") as stream, suppress(RefusalError), translate_parse_errors("The image"):
        tags = headers.read_header(stream.read(HEAD_BYTES), File(str(file)).open).frames[0]
        return tags if file.name == _make_filename(hasher, tags) else None
    return None


def _write_atomically(file: Path, data: bytes) -> None:
    file.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor, temp_path = tempfile.mkstemp(prefix=_TEMP_PREFIX, dir=file.parent)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        Path(temp_path).replace(file)
    finally:
        Path(temp_path).unlink(missing_ok=True)
    _sync_directory(file.parent)
    _sync_directory(file.parents[1])


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
