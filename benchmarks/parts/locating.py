"""`locate` with the starter atlas, against merely reading the files, and the time to start."""

import statistics
import sys
from functools import partial
from pathlib import Path

import pydicom
from pydicom import uid

from benchmarks.bench import CTLOC, Bench, print_header, print_row, run_process, time_median_ms
from benchmarks.synthetic.series import ensure_thin_series
from ctloc_db.store.embedded import EmbeddedServer

_READ_SCRIPT = """
import pathlib, sys, pydicom
for file in pathlib.Path(sys.argv[1]).iterdir(): pydicom.dcmread(file).pixel_array
"""
# The steps of `ctloc locate`, each of which writes its time.
_STARTUP_SCRIPT = """
import sys, time
def step(name, last=[time.perf_counter()]):
    print(name, 1000 * (time.perf_counter() - last[0]), sep=":", file=sys.stderr)
    last[0] = time.perf_counter()
from ctloc_db.cli.main import main; main(["locate", "--help"]); step("import and build the command line")
from ctloc_db import connect; step("import the library")
client = connect(); step("connect")
client._context.get_model().descriptor.size; step("load the model")
client.locate(sys.argv[1]); step("locate 99 slices")
"""


def measure(bench: Bench) -> None:
    _compare_models(bench)
    _compare_with_pydicom(bench)
    _measure_startup(bench)


def _compare_models(bench: Bench) -> None:
    series = bench.get_series_path("chest-implicit")
    files = sorted(series.iterdir())
    print_header(
        "Through a client (ms a slice)", "model", "a single slice", f"each of {len(files)} slices alone"
    )
    with bench.connect(bench.ensure_starter_database()) as client:
        for model in ("learned", "paper"):
            locate = partial(client.locate, model=model)
            single_ms = statistics.median(time_median_ms(partial(locate, file), 0) for file in files[::10])
            series_ms = time_median_ms(partial(locate, series, each_slice=True), 0)
            print_row(f"`{model}`", single_ms, series_ms / len(files))


def _compare_with_pydicom(bench: Bench) -> None:
    print_header("Against pydicom reading all pixels", "series", "ctloc (ms)", "pydicom (ms)", "ratio")
    thin_count, compressed_count = bench.choose_size(1000, 300), bench.choose_size(30, 6)
    cases = {
        "99 slices": bench.get_series_path("chest-implicit"),
        f"{thin_count:,} slices": ensure_thin_series(bench, thin_count),
        f"{compressed_count} slices, JPEG 2000": ensure_thin_series(
            bench, compressed_count, uid.JPEG2000Lossless
        ),
    }
    with bench.connect(bench.ensure_starter_database()) as client:
        for name, series in cases.items():
            ctloc_ms, baseline_ms = (
                time_median_ms(partial(client.locate, series)),
                time_median_ms(partial(_read_pixels, series)),
            )
            print_row(name, ctloc_ms, baseline_ms, ctloc_ms / baseline_ms)
        # pydicom decodes these only with plugins that ctloc does not install.
        for name, series in {
            f"{compressed_count} slices, JPEG Lossless": ensure_thin_series(
                bench, compressed_count, uid.JPEGLosslessSV1
            ),
            "143 slices, JPEG-LS": bench.get_series_path("chest-jpegls"),
        }.items():
            print_row(name, time_median_ms(partial(client.locate, series)), "", "")
    series, ctloc_times, baseline_times = bench.get_series_path("chest-implicit"), [], []
    for _ in range(bench.choose_size(3, 1)):  # interleaved, so that both run under the same load
        ctloc_times.append(bench.run_command(bench.ensure_starter_database(), "locate", series).ms)
        baseline_times.append(run_process(sys.executable, "-c", _READ_SCRIPT, series).ms)
    ctloc_ms, baseline_ms = statistics.median(ctloc_times), statistics.median(baseline_times)
    print_row("99 slices, the command against a script", ctloc_ms, baseline_ms, ctloc_ms / baseline_ms)


def _measure_startup(bench: Bench) -> None:
    print_header("Starting", "step", "ms")
    series, url = bench.get_series_path("chest-implicit"), bench.get_url(bench.ensure_starter_database())
    for line in run_process(
        sys.executable, "-c", _STARTUP_SCRIPT, series, CTLOC_DATABASE_URL=url
    ).stderr.splitlines():
        name, ms = line.split(":")
        print_row(name, float(ms))
    server = EmbeddedServer(bench.reset_temp_directory() / "home")
    try:
        for name, *arguments in (
            ("first use of an empty home, PostgreSQL installed", "locate", "--example"),
            ("db stop", "db", "stop"),
            ("locate --example, server stopped", "locate", "--example"),
            ("locate --example, server running", "locate", "--example"),
        ):
            print_row(name, run_process(CTLOC, *arguments, CTLOC_HOME=str(server.home)).ms)
    finally:
        server.stop()


def _read_pixels(series: Path) -> None:
    for file in series.iterdir():
        pydicom.dcmread(file).pixel_array  # noqa: B018
