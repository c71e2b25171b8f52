"""Dumps and restores ctloc's schema, with ctloc's own copy of PostgreSQL's programs."""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO

from ctloc_db.errors import CtlocError
from ctloc_db.store.database import SCHEMA, SESSION_SETTINGS, Database
from ctloc_db.store.definitions import RELEASE_SETTING, get_release
from ctloc_db.store.migrate import get_latest_revision
from ctloc_db.store.partitions import get_vacuum_index_cleanup
from ctloc_db.store.psql import get_client_arguments

_CHECK_NO_SITE_DATA = """
    SET LOCAL search_path = ctloc;
    LOCK volumes, copies, models, runs, procrastinate_jobs, received;
    DO $$ BEGIN
        IF EXISTS (SELECT FROM volumes WHERE origin <> 'starter') OR EXISTS (TABLE copies)
            OR EXISTS (SELECT FROM models WHERE origin <> 'starter') OR EXISTS (TABLE runs)
            OR EXISTS (TABLE procrastinate_jobs) OR EXISTS (TABLE received) THEN
            RAISE 'This database is not empty. Back it up, and pass --replace to overwrite it';
        END IF;
    END $$;
"""
# Other clients would keep their cached models, whose ids may refer to different models after a restore.
_CHECK_NO_OTHER_CLIENTS = """
    DO $$ BEGIN
        FOR attempt IN 1..30 LOOP  -- a backend exits shortly after its client disconnects
            PERFORM FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'ctloc'
                AND pid <> pg_backend_pid();
            IF NOT FOUND THEN RETURN; END IF;
            PERFORM pg_sleep(0.1), pg_stat_clear_snapshot();
        END LOOP;
        RAISE 'Another ctloc is using this database. Stop its workers and viewers first';
    END $$;
"""
_SAVE_VOLUME_SEQUENCE = (
    "SELECT set_config('ctloc.next_volume_id', nextval('ctloc.volumes_id_seq')::text, true);"
)
# A lost database may have issued ids after its backup, and saved results still name them. Only the clock
# bounds those ids, provided that a site stores fewer than 100 volumes per second on average.
_ADVANCE_VOLUME_SEQUENCE = """
    SELECT setval('ctloc.volumes_id_seq', greatest(
        nextval('ctloc.volumes_id_seq'), current_setting('ctloc.next_volume_id')::bigint,
        (100 * extract(epoch FROM clock_timestamp() - '2025-01-01 UTC'))::bigint));
"""
# DROP SCHEMA would also drop an extension installed in it, which the role may be unable to create again.
_DROP_SCHEMA_OBJECTS = """
    SET LOCAL client_min_messages = warning;
    DO $$ BEGIN EXECUTE (
        SELECT string_agg(format('DROP %s IF EXISTS %s CASCADE;', type, identity), '')
        FROM pg_depend member, pg_identify_object(classid, objid, 0)
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'ctloc'::regnamespace
            AND deptype = 'n' AND type <> 'extension' AND NOT EXISTS (
                SELECT FROM pg_depend WHERE (classid, objid, objsubid) = (member.classid, member.objid, 0)
                    AND deptype IN ('e', 'i')));  -- part of an extension, or of another object
    END $$;
"""
_VALIDATE_AND_GRANT = """
    DO $$ BEGIN
        IF to_regclass('ctloc.alembic_version') IS NULL THEN
            RAISE 'The file is not a ctloc backup';
        END IF;
        IF (SELECT count(*) <> 1 OR max(version_num) > '{revision}' FROM ctloc.alembic_version)
            OR (SELECT string_to_array(value, '.')::int[] > string_to_array('{release}', '.')::int[]
                FROM ctloc.settings WHERE name = '{setting}') THEN
            RAISE 'The backup is of a newer ctloc, or lacks its data';
        END IF;
        PERFORM ctloc.grant_views(to_regrole('ctloc_reader')) WHERE to_regrole('ctloc_reader') IS NOT NULL;
    END $$;
"""
_SET_TRANSACTION_TIMEOUT = b"SET transaction_timeout = 0;\n"  # needs PostgreSQL 17 or newer
_PGVECTOR_QUALIFIER = re.compile(
    rb'(?:"(?:[^"]|"")+"|\w+)(?=\.(?:vector\b|vector_\w+_ops\b|<[-=#+]>))'  # before a type, class or operator
)
_SELECT_PGVECTOR_SCHEMA = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"


def dump_schema(database: Database, program_directory: Path, file: IO[bytes]) -> None:
    dbname_option, environment = get_client_arguments(database)
    command = [
        str(program_directory / "pg_dump"),
        "--format=custom",
        f"--schema={SCHEMA}",
        "--no-password",
        dbname_option,
    ]
    command += ["--file=/dev/stdout", "--no-sync"]  # without --file it appends, and writes no data offsets
    process = subprocess.run(command, stdout=file, stderr=PIPE, env=environment, check=False)
    if process.returncode:
        raise CtlocError(
            f"No backup was written. {_describe_failure('pg_dump', process.returncode, process.stderr)}."
        )


def restore_schema(database: Database, program_directory: Path, file: IO[bytes], replace: bool) -> None:
    """Runs in one transaction, which commits only after all of `file` has been read."""
    with database.snapshot() as connection:
        pgvector_schema = connection.execute(_SELECT_PGVECTOR_SCHEMA).fetchall()[0][0]
        index_cleanup = get_vacuum_index_cleanup(connection)
    database.close()
    dbname_option, environment = get_client_arguments(database)
    restore_command = [
        str(program_directory / "pg_restore"),
        f"--schema={SCHEMA}",
        "--no-owner",
        "--no-privileges",
        "--file=-",
    ]
    psql_command = [
        str(program_directory / "psql"),
        "-qXw",
        "--set=ON_ERROR_STOP=1",
        "--set=VERBOSITY=terse",
        dbname_option,
    ]
    with (
        tempfile.TemporaryFile() as stderr_file,
        subprocess.Popen(restore_command, stdin=file, stdout=PIPE, stderr=DEVNULL) as pg_restore,
        subprocess.Popen(
            psql_command, stdin=PIPE, stdout=DEVNULL, stderr=stderr_file, env=environment
        ) as psql,
    ):
        assert pg_restore.stdout and psql.stdin
        is_damaged = False
        with suppress(BrokenPipeError), psql.stdin:
            psql.stdin.write(f"{SESSION_SETTINGS};BEGIN;{'' if replace else _CHECK_NO_SITE_DATA}".encode())
            psql.stdin.write(
                f"{_CHECK_NO_OTHER_CLIENTS}{_SAVE_VOLUME_SEQUENCE}{_DROP_SCHEMA_OBJECTS}".encode()
            )
            psql.stdin.writelines(_adapt_sql(pg_restore.stdout, pgvector_schema, index_cleanup))
            if not (is_damaged := pg_restore.wait() != 0):
                sql = _VALIDATE_AND_GRANT.format(
                    revision=get_latest_revision(), release=get_release(), setting=RELEASE_SETTING
                )
                psql.stdin.write(sql.encode())
                psql.stdin.write(f"{_ADVANCE_VOLUME_SEQUENCE}COMMIT;".encode())
        if psql.wait() or is_damaged:
            stderr_file.seek(0)
            cause = _describe_failure("psql", psql.returncode, stderr_file.read())
            if is_damaged:
                cause = "The file is damaged, or is not a ctloc backup"
            raise CtlocError(f"Nothing was restored. {cause}.")


def _adapt_sql(lines: Iterable[bytes], pgvector_schema: str, index_cleanup: str) -> Iterator[bytes]:
    """Rewrites the statements that depend on the source server. The rows of a COPY pass unchanged."""
    is_copy_data = False
    for line in lines:
        if is_copy_data:
            is_copy_data = line != b"\\.\n"
            yield line
        elif line != _SET_TRANSACTION_TIMEOUT:
            is_copy_data = line.startswith(b"COPY ")
            sql = _PGVECTOR_QUALIFIER.sub(lambda _: pgvector_schema.encode(), line)
            yield re.sub(rb"(?<=vacuum_index_cleanup=)[\w']+", index_cleanup.encode(), sql)


def _describe_failure(program: str, returncode: int, stderr: bytes) -> str:
    """The first line of stderr, since later lines can quote a row's values, or else the exit status."""
    first_line = stderr.decode(errors="replace").partition("\n")[0]
    status = f"on signal {-returncode}" if returncode < 0 else f"with exit status {returncode}"
    return first_line.rpartition("ERROR:")[2].strip().rstrip(".") or f"{program} ended {status}"
