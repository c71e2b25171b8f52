"""The whole work of the `find` command in a large archive: its search, its counts and its output."""

import io
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from unittest.mock import patch

from psycopg.types.json import Json

from benchmarks.bench import Bench, print_header, print_row, time_median_ms
from benchmarks.synthetic.archive import ensure_archive_database
from benchmarks.synthetic.atlas import SLICES
from ctloc_db import Client
from ctloc_db.cli import find as find_command
from ctloc_db.imaging.originals import get_file_version_digest
from ctloc_db.options import FindOptions

_PATIENT = "c4ca4238a0b923820dcc509a6f75849b"
_LIVER = {"covers": "liver"}
_FILTERS = {"max_thickness_mm": 3, "since": "2010-01-01", "until": "2019-12-31", "phase": "portal_venous"}
_QUERIES: dict[str, dict[str, object]] = {
    "`--covers t12:l3`": {"covers": "t12:l3"},
    "`--covers chest`": {"covers": "chest"},
    "`--touches chest`": {"touches": "chest"},
    "`--at l3`": {"at": "l3"},
    "`--covers liver`": _LIVER,
    "`--covers heart`": {"covers": "heart"},
    "a range that only the last tenth covers": {"covers": "0.92:0.98"},
    "a rare range": {"covers": "0.59:0.785"},
    "a range that nothing covers": {"covers": "head:pelvis"},
    "two organs that nothing covers": {"covers": ["liver", "lungs"]},
    "`--patient`": {"patient": _PATIENT},
    "a range in one month": {"covers": "t12:l3", "since": "2020-01-01", "until": "2020-01-31"},
    "the liver and a thickness": _LIVER | {"max_thickness_mm": 1},
    "the liver in the last five of twenty years": _LIVER | {"since": "2020-01-01"},
    "the liver and a phase": _LIVER | {"phase": "portal_venous"},
    "the liver and a phase that nothing has": _LIVER | {"phase": "delayed"},
    "the liver and `--best-per-study`": _LIVER | {"best_per_study": True},
    "the liver, a thickness, ten years, a phase and `--best-per-study`": _LIVER
    | _FILTERS
    | {"best_per_study": True},
    "`--at l3 --tag AccessionNumber`": {"at": "l3", "tags": ["AccessionNumber"]},
}


def measure(bench: Bench) -> None:
    slices = bench.archive_slices or bench.choose_size(10_000_000, 200_000)
    with bench.connect(ensure_archive_database(bench, slices)) as client:
        _assign_real_file(bench, client)
        print_header(f"`find --json --limit 100` in {slices:,} slices", "query", "matches", "ms")
        for name, query in _QUERIES.items():
            job = partial(_run_command, client, FindOptions(**query, limit=100))
            print_row(name, job(), time_median_ms(job, 0.3))


def _run_command(client: Client, options: FindOptions) -> int:
    """Runs the command on an open `client`, which excludes Python's startup. Returns the match count."""
    with (
        patch.object(find_command, "open_client", partial(nullcontext, client)),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()),
    ):
        find_command.find.__wrapped__(options, as_json=True)
    return stdout.getvalue().count("\n")


def _assign_real_file(bench: Bench, client: Client) -> None:
    """Makes one real file every slice of the first volumes, so that `--tag` has something to read."""
    path = str(min(bench.get_series_path("abdomen-5mm").iterdir()))
    with client._context.database.transaction() as connection:
        connection.execute(
            "UPDATE copies SET files = %s, versions = %s WHERE volume_id < 1000",
            [Json([[path]] * SLICES), [get_file_version_digest(path)] * SLICES],
        )
