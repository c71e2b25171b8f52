"""`db backup` and `db restore`."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher, PatientKeyError
from ctloc_db.errors import CtlocError, Reason, RefusalError
from ctloc_db.results import Backup
from ctloc_db.store import backup as dumps
from ctloc_db.store import volumes
from ctloc_db.store.embedded.programs import ensure_program_directory
from ctloc_db.store.migrate import ensure_schema, get_stored_revision
from ctloc_db.workflows.ingest.inbox import list_inboxes, mark_unrecorded
from ctloc_db.workflows.startup import prepare_database

_EXCLUSIONS_NOTE = (
    "The file does not hold the patient key (CTLOC_PATIENT_KEY, or patient.key in CTLOC_HOME), "
    "the inbox of files received by C-STORE, or your scans."
)


def create_backup(context: Context, file: Path) -> Backup:
    """Does not migrate an older schema, so that a site can back up before it upgrades."""
    if os.path.lexists(file):
        raise RefusalError(Reason.EXISTS, "That file exists, and a backup never overwrites one.")
    if not file.parent.is_dir():
        raise RefusalError(Reason.NOT_FOUND, "The directory for the backup does not exist.")
    with context.database.snapshot() as connection:
        if get_stored_revision(connection) is None:
            raise CtlocError("ctloc has stored nothing in this database, so there is nothing to back up.")
    try:
        with tempfile.TemporaryFile(dir=file.parent) as dump:  # unlinked, so that a kill leaves nothing
            dumps.dump_schema(context.database, ensure_program_directory(context.home), dump)
            dump.seek(0)
            _copy_atomically(dump, file)
    except OSError as error:
        raise CtlocError(f"No backup was written. {error.strerror}.") from error
    return Backup(str(file), file.stat().st_size, (f"{_EXCLUSIONS_NOTE} Back those up separately.",))


def _copy_atomically(source: IO[bytes], file: Path) -> None:
    """Writes `file` with mode 0600, since a backup holds paths and descriptions."""
    with tempfile.NamedTemporaryFile(
        dir=file.parent, prefix="ctloc-", suffix=".partial", delete_on_close=False
    ) as partial:
        shutil.copyfileobj(source, partial)
        partial.flush()
        os.fsync(partial.fileno())
        Path(partial.name).rename(file)


def restore_backup(context: Context, file: Path, replace: bool) -> Backup:
    if not file.is_file():
        raise RefusalError(Reason.NOT_FOUND, "There is no such backup file.")
    with file.open("rb") as stream:
        ensure_schema(context.database)  # which also provides pgvector and the read-only role
        inboxes = list_inboxes(context)
        dumps.restore_schema(context.database, ensure_program_directory(context.home), stream, replace)
    context.database_atlas.clear_model_cache()
    ensure_schema(context.database)
    mark_unrecorded(context, inboxes)
    prepare_database(context)
    with context.database.transaction() as connection:
        volumes.analyse_tables(connection)
    notes = [_EXCLUSIONS_NOTE, "Repeat each `ctloc forget` and `ctloc index` made since the backup."]
    try:
        PatientHasher(context)
    except PatientKeyError as error:
        notes.append(str(error))
    return Backup(str(file), file.stat().st_size, tuple(notes))
