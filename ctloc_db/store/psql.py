"""Runs psql on ctloc's database."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ctloc_db.errors import CtlocError
from ctloc_db.store.database import SCHEMA, Database


def run_psql(database: Database, arguments: Sequence[str]) -> int:
    program = database.embedded.get_program_path("psql") if database.embedded else shutil.which("psql")
    if not program:
        raise CtlocError("Install PostgreSQL's client, psql, and put it on the PATH.")
    dbname_option, environment = get_client_arguments(database)
    environment["PGOPTIONS"] = f"{os.environ.get('PGOPTIONS', '')} -c search_path={SCHEMA},public"
    psql = subprocess.Popen([program, dbname_option, *arguments], env=environment)
    while True:
        with suppress(KeyboardInterrupt):  # psql handles Ctrl-C by cancelling its query
            return psql.wait()


def get_client_arguments(database: Database) -> tuple[str, dict[str, str]]:
    """The `--dbname` option and the environment for PostgreSQL's client programs."""
    options: dict[str, Any] = conninfo_to_dict(database.url)
    environment = dict(os.environ)
    if password := options.pop("password", None):  # other users can read a command line
        environment["PGPASSWORD"] = password
    return f"--dbname={make_conninfo(**options)}", environment
