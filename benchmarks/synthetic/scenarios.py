"""The small and the large input on which every command, method and route is timed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

from benchmarks.bench import Bench
from benchmarks.synthetic.archive import ensure_full_database
from benchmarks.synthetic.atlas import get_atlas_sizes
from benchmarks.synthetic.series import ensure_thin_series
from tests.support.truth import read_landmarks


@dataclass(frozen=True)
class Scenario:
    database: str  # a temporary copy
    scan: Path
    prior: Path  # of the same patient
    landmarks: dict[str, float]  # of the scan
    table: Path  # the same, as a file
    output_directory: Path  # holds only `table` and routes.toml
    volume: int  # the id that the scan gets when it is indexed


@contextmanager
def open_scenario(bench: Bench, large: bool) -> Iterator[Scenario]:
    chest = bench.get_series_path("chest-implicit")
    scan = ensure_thin_series(bench, bench.choose_size(1000, 300) if large else 99)
    prior = ensure_thin_series(bench, 60)  # writing a series resets the temporary directory
    output_directory, landmarks = bench.reset_temp_directory(), read_landmarks(chest.parent, chest.name)
    (table := output_directory / "landmarks.csv").write_text(
        "scan,landmark,z_mm\n" + "".join(f"{scan},{name},{z_mm}\n" for name, z_mm in landmarks.items())
    )
    (output_directory / "routes.toml").write_text(
        f'[routes.liver]\nmatch = {{ covers = ["liver"] }}\nout = "{output_directory / "route"}"\n'
    )
    slices = get_atlas_sizes(bench)[-1 if large else 0]
    with bench.copy_database(ensure_full_database(bench, slices)) as database:
        with psycopg.connect(bench.get_url(database)) as connection:
            (volume_id,) = connection.execute("SELECT max(id) + 1 FROM ctloc.volumes").fetchone()
        yield Scenario(
            database,
            scan,
            prior,
            landmarks,
            table,
            output_directory,
            volume_id,
        )
