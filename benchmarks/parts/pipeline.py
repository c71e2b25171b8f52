"""Latencies in a pipeline, each against a baseline without ctloc."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom

import ctloc_db
from benchmarks import peer
from benchmarks.bench import Bench, Job, print_header, print_row, run_process, time_once_ms
from benchmarks.synthetic.series import MIXED, THICK, ensure_thin_series, write_series_batch
from ctloc_db.imaging.files import decompress_file
from ctloc_db.imaging.originals import write_nifti
from ctloc_db.imaging.read import read_scans

_COLD_START_SCRIPT = "import sys, ctloc_db; assert ctloc_db.Locator().locate(sys.argv[1])[0].ok"


def measure(bench: Bench) -> None:
    print_header("In a pipeline", "work", "ctloc (ms)", "against", "its ms", "ratio")
    _measure_indexing(bench, "mixed series, 1 to 5 mm", MIXED)
    _measure_indexing(bench, "series of 3 and 5 mm", THICK)
    _measure_slices(bench)
    _measure_compressed_nifti(bench)
    file = min(bench.get_series_path("chest-implicit").iterdir())
    ctloc_ms, torch_ms = _time_interleaved(
        bench,
        partial(run_process, sys.executable, "-c", _COLD_START_SCRIPT, file),
        partial(run_process, sys.executable, "-c", "import torch"),
    )
    _print_comparison(
        "`Locator()` from a cold start to its first answer", ctloc_ms, "importing PyTorch", torch_ms
    )


def _measure_slices(bench: Bench) -> None:
    """Each job covers a whole series, so that the figures do not depend on one level's organs."""
    series, locator = bench.get_series_path("chest-implicit"), ctloc_db.Locator()
    files, batch_size = sorted(series.iterdir()), bench.choose_size(16, 4)
    lone_ms, peer_lone_ms, series_ms, peer_batch_ms = _time_interleaved(
        bench,
        lambda: [locator.locate(file) for file in files],
        peer.build_inference_job(1),
        partial(locator.locate, series, each_slice=True),
        peer.build_inference_job(batch_size),
    )
    _print_comparison(
        "one slice through `Locator`, from its file",
        lone_ms / len(files),
        "the peer's network on a single slice",
        peer_lone_ms,
    )
    _print_comparison(
        f"each of {len(files)} slices judged alone, for one slice",
        series_ms / len(files),
        f"the peer's network in batches of {batch_size}",
        peer_batch_ms / batch_size,
    )


def _measure_indexing(bench: Bench, name: str, kinds: Sequence[tuple[str, int]]) -> None:
    series = write_series_batch(bench, bench.choose_size(50, 3), kinds)
    os.sync()  # otherwise flushing these files delays the database's commits

    def read_pixels() -> None:
        for file in (file for directory in series for file in directory.iterdir()):
            pydicom.dcmread(file).pixel_array  # noqa: B018

    times = []
    for _ in range(bench.choose_size(2, 1)):
        with (
            bench.copy_database(bench.ensure_starter_database()) as database,
            bench.connect(database) as client,
        ):
            index_series = partial(client.index, series)
            times.append(list(map(time_once_ms, (index_series, index_series, read_pixels))))
            assert len(client.volumes("archive")) == len(series)
    first_ms, second_ms, baseline_ms = np.median(times, axis=0).tolist()
    _print_comparison(f"`index` {len(series)} {name}", first_ms, "pydicom reading their pixels", baseline_ms)
    _print_comparison("`index` them again, with nothing changed", second_ms, "the first time", first_ms)


def _measure_compressed_nifti(bench: Bench) -> None:
    slices = bench.choose_size(250, 60)
    series = ensure_thin_series(bench, slices)

    def write_image(directory: Path) -> None:
        write_nifti(next(read_scans(series)), range(slices), directory / "scan.nii.gz")

    path, locator = bench.ensure_directory(f"nifti-{slices}", write_image) / "scan.nii.gz", ctloc_db.Locator()

    def locate_image() -> None:
        decompress_file.cache_clear()  # every run must decompress the file
        assert locator.locate(path)[0].ok

    ctloc_ms, baseline_ms = _time_interleaved(
        bench, locate_image, lambda: np.asanyarray(nibabel.load(path).dataobj)
    )
    _print_comparison(
        f"`locate` a 512 x 512 x {slices} `.nii.gz`", ctloc_ms, "nibabel loading it", baseline_ms
    )


def _time_interleaved(bench: Bench, *jobs: Job) -> list[float]:
    """Median times after a warm-up. The jobs are interleaved so that they run under the same load."""
    times = [list(map(time_once_ms, jobs)) for _ in range(bench.choose_size(4, 2))]
    return np.median(times[1:], axis=0).tolist()


def _print_comparison(task: str, ctloc_ms: float, baseline: str, baseline_ms: float) -> None:
    ratio = ctloc_ms / baseline_ms
    print_row(task, ctloc_ms, baseline, baseline_ms, f"{ratio:.2f}" if ratio > 0.06 else f"1/{1 / ratio:.0f}")
