"""Full-size DICOM series, resampled from the real ones and with their headers."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian

from benchmarks.bench import Bench
from tests.support.phantom import generate_uid, transcode_series

# Kinds of series: the real one to resample, and the number of slices.
THICK = (("chest-implicit", 99), ("abdomen-5mm", 51))  # 3 and 5 mm apart
MIXED = (*THICK, ("pelvis-prone", 25), ("chest-implicit", 295), ("abdomen-5mm", 201))  # also 1 and 1.25 mm
_NOISE_HU = 8


def ensure_thin_series(bench: Bench, slices: int, syntax: str = ExplicitVRLittleEndian) -> Path:
    """294 mm of the real chest, resampled to `slices` slices. All such series are of one patient."""
    write = partial(_write_resampled, bench.get_series_path("chest-implicit"), slices=slices, syntax=syntax)
    return bench.ensure_directory(f"series-{slices}-{syntax}", write)


def write_series_batch(bench: Bench, count: int, kinds: Sequence[tuple[str, int]] = THICK) -> list[Path]:
    """`count` series that cycle through `kinds`, each with its own noise and patient."""
    root = bench.reset_temp_directory()
    directories = [root / str(seed) for seed in range(count)]
    for seed, directory in enumerate(directories):
        directory.mkdir()
        name, slices = kinds[seed % len(kinds)]
        _write_resampled(bench.get_series_path(name), directory, slices, seed=seed)
    return directories


def _write_resampled(
    source: Path, directory: Path, slices: int, syntax: str = ExplicitVRLittleEndian, seed: int = 0
) -> None:
    file, pixels, z_mm = _read_series(source)
    dataset = pydicom.dcmread(file)
    dataset.PatientID, dataset.StudyInstanceUID = f"patient-{seed}", generate_uid()
    dataset.SeriesInstanceUID, dataset.FrameOfReferenceUID = generate_uid(), generate_uid()
    noise = np.random.default_rng(seed).uniform(0, _NOISE_HU, pixels.shape[1:]).astype(np.float32)
    for number, source_index in enumerate(np.linspace(0, len(pixels) - 1, slices).tolist()):
        below = min(int(source_index), len(pixels) - 2)
        fraction = source_index - below
        mixed = (1 - fraction) * pixels[below].astype(np.float32) + fraction * pixels[below + 1].astype(
            np.float32
        )
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        dataset.InstanceNumber = number + 1
        dataset.ImagePositionPatient[2] = round(float(np.interp(source_index, range(len(z_mm)), z_mm)), 4)
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.add_new("PixelData", "OW", (mixed + noise).astype(pixels.dtype).tobytes())
        pydicom.dcmwrite(
            directory / f"{number:04}.dcm", transcode_series([dataset], syntax)[0], enforce_file_format=True
        )


@cache
def _read_series(source: Path) -> tuple[Path, np.ndarray, list[float]]:
    files = sorted(source.iterdir())
    datasets = sorted(map(pydicom.dcmread, files), key=lambda dataset: dataset.ImagePositionPatient[2])
    z_mm = [float(dataset.ImagePositionPatient[2]) for dataset in datasets]
    return files[0], np.array([dataset.pixel_array for dataset in datasets]), z_mm
