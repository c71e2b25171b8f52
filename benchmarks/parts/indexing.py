"""Workers: their speed, their memory, and the bytes that they store."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from benchmarks.bench import Bench, print_header, print_row
from benchmarks.synthetic.series import write_series_batch

_TABLE_SIZES_SQL = """
    SELECT regexp_replace(relname, '_\\d+$', ''), sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relnamespace = 'ctloc'::regnamespace AND relkind = 'r' GROUP BY 1
"""


def measure(bench: Bench) -> None:
    series = write_series_batch(bench, bench.choose_size(20, 5))
    slices = sum(len(list(directory.iterdir())) for directory in series)
    print_header(
        f"Workers on {len(series)} series of 3 and 5 mm", "workers", "slices a second", "peak MB of each"
    )
    for count in (1, 2):
        elapsed_s, peak_mb = _time_workers(bench, series, count)
        print_row(count, slices / elapsed_s, peak_mb)
    _measure_storage(bench, series)


def _time_workers(bench: Bench, series: Sequence[Path], workers: int) -> tuple[float, float]:
    """Seconds from the first job's start to the last one's end, and a worker's peak memory."""
    with bench.copy_database(bench.ensure_starter_database()) as database:
        with bench.connect(database) as client:
            client.index(*series, queue=True)
            with ThreadPoolExecutor(workers) as threads:
                processes = list(
                    threads.map(
                        lambda _: bench.run_command(database, "worker", "--until-idle"), range(workers)
                    )
                )
            assert len(client.volumes("archive")) == len(series)
        events = [json.loads(line) for worker in processes for line in worker.stderr.splitlines()]
    times = [datetime.fromisoformat(event["time"]) for event in events if "job" in event]
    return (max(times) - min(times)).total_seconds(), max(worker.peak_mb for worker in processes)


def _measure_storage(bench: Bench, series: Sequence[Path]) -> None:
    with bench.copy_database(bench.ensure_starter_database()) as database, bench.connect(database) as client:

        def read_table_sizes() -> dict[str, int]:
            with bench.open_context(database) as context, context.database.connect() as connection:
                connection.execute("VACUUM FULL slices")  # relabelling leaves gaps, which new rows would fill
                return dict(connection.execute(_TABLE_SIZES_SQL).fetchall())

        empty = read_table_sizes()
        client.index(*series[: len(series) * 4 // 5])
        indexed = read_table_sizes()
        for directory in series[len(series) * 4 // 5 :]:
            z_mm = client.locate(directory)[0].slices[0].z_mm
            client.add(directory, landmarks={"l3": z_mm})
        added = read_table_sizes()
        archive, atlas = (
            sum(volume.slices for volume in client.volumes(role) if volume.origin == "site")
            for role in ("archive", "atlas")
        )
    print_header("Bytes stored for a slice, indexes included", "table", "archive", "atlas")
    growth = {
        table: (int(indexed[table] - empty[table]) // archive, int(added[table] - indexed[table]) // atlas)
        for table in sorted(empty)
    }
    for table, byte_counts in growth.items():
        if max(byte_counts) >= 20:
            print_row(table, *byte_counts)
    print_row("all tables", *map(sum, zip(*growth.values(), strict=True)))
