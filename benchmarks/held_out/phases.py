"""The contrast phase of the corpus's scans, as they are and as other protocols would show them."""

import csv
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

import ctloc_db
from benchmarks.bench import print_header, print_row
from benchmarks.held_out.cases import Case
from benchmarks.held_out.views import iter_views
from ctloc_db.anatomy.phases import CONTRAST_PHASES, PHASES, PhaseExample
from ctloc_db.inference.contrast import measure_estimate, measure_volume
from ctloc_db.prediction.phase_vote import PhaseClassifier
from ctloc_db.prediction.series_fit import sample_slices

_TRUNK_MM = (1100, 1300)  # a chest or an abdomen has at least `_MIN_TRUNK_MM` of these heights
_MIN_TRUNK_MM = 30
_TIMING_REPEATS = 3


def print_report(cases: Sequence[Case]) -> None:
    cases = [case for case in cases if case.phase not in (None, "unknown")]
    examples = [
        PhaseExample(
            case.scan.patient,
            case.phase,
            measure_volume(partial(case.scan.grid.take, axis=0), case.z_mm, case.true_mm),
        )
        for case in cases
    ]

    def predict_phase(case: Case) -> str:
        estimate, read_grid = case.estimate_positions(), partial(case.scan.grid.take, axis=0)
        hu = measure_estimate(read_grid, case.z_mm, estimate, np.arange(len(case.z_mm)), True)
        classifier = PhaseClassifier([other for other in examples if other.patient != case.scan.patient])
        return classifier.predict_phase(hu, estimate.attributes.small_view)

    answers = [predict_phase(case) for case in cases]
    print_header("Contrast phase", "label", *PHASES)
    counts = Counter(zip((case.phase for case in cases), answers, strict=True))
    for label in PHASES[:-1]:
        print_row(label, *(counts[label, answer] for answer in PHASES))

    trunks = [(case, answer) for case, answer in zip(cases, answers, strict=True) if _is_trunk(case)]
    columns = (
        "count",
        "answered",
        "contrast right",
        "phase named",
        "phase right",
        "contrast flips",
        "phase flips",
    )
    print_header("Contrast phase by protocol", "scans", *columns)
    print_row(
        "all",
        *_summarise_answers(
            [(case.phase, answer, answer) for case, answer in zip(cases, answers, strict=True)]
        ),
    )
    for name, iter_variants in _VARIANTS.items():
        rows = [
            (case.phase, answer, predict_phase(variant))
            for case, answer in trunks
            for variant in iter_variants(case)
        ]
        print_row(name, *_summarise_answers(rows))


def print_dicom_report(directory: Path, locator: ctloc_db.Locator) -> None:
    """The full-size series, and the CPU time that measuring their HU takes, of that of locating them."""
    measuring_s = []

    def measure_timed(*arguments: object) -> dict[str, int]:
        start_s = time.thread_time()
        hu = measure_estimate(*arguments)
        measuring_s.append(time.thread_time() - start_s)
        return hu

    print_header("Contrast phase of DICOM series", "series", "label", "answer", "measuring", "locating")
    for row in csv.DictReader((directory / "phases.csv").read_text().splitlines()):
        locating_s = []
        measuring_s.clear()
        for _ in range(_TIMING_REPEATS):
            start_s = time.process_time()
            with patch("ctloc_db.inference.pipeline.measure_estimate", measure_timed):
                (location,) = locator.locate(directory / row["scan"])
            locating_s.append(time.process_time() - start_s)
        times = (f"{1000 * min(times_s):.0f} ms" for times_s in (measuring_s, locating_s))
        print_row(row["scan"], row["phase"], location.phase, *times)


def _is_trunk(case: Case) -> bool:
    return np.ptp(case.true_mm[np.isfinite(case.true_mm)].clip(*_TRUNK_MM)) >= _MIN_TRUNK_MM


def _summarise_answers(rows: Sequence[tuple[str, str, str]]) -> tuple[object, ...]:
    """Each row has the label, the answer for the original scan and the answer for its variant."""
    answered = [row for row in rows if row[2] != "unknown"]
    named = [row for row in answered if "enhanced" not in (row[0], row[2])]

    def is_same_contrast(phase: str, other: str) -> bool:
        return (phase == "non_contrast") == (other == "non_contrast")

    def format_share(matches: Sequence[bool]) -> str:
        return f"{sum(matches)} of {len(matches)}"

    return (
        len(rows),
        len(answered),
        format_share([is_same_contrast(label, answer) for label, _, answer in answered]),
        len(named),
        format_share([label == answer for label, _, answer in named]),
        sum(
            original != "unknown" and not is_same_contrast(original, answer)
            for _, original, answer in answered
        ),
        sum(
            original != answer and {original, answer} <= set(CONTRAST_PHASES)
            for _, original, answer in answered
        ),
    )


def _iter_filtered(
    case: Case, filter_slice: Callable[[np.ndarray], np.ndarray], noise_hu: float = 0
) -> Iterator[Case]:
    case = case.select_slices(sample_slices(case.z_mm))
    grid = np.array([filter_slice(pixels) for pixels in case.scan.grid.astype(np.float32)])
    noise = np.random.default_rng(case.scan.volume_id).standard_normal(grid.shape, np.float32)
    yield case.replace_grid((grid + noise_hu * noise).clip(-1024, 3071))


def _scale_iodine(factor: float, pixels: np.ndarray) -> np.ndarray:
    """Scales the HU above those of unenhanced soft tissue, which includes bone."""
    return pixels + (factor - 1) * np.maximum(pixels - 50, 0)


def _iter_thick_slices(case: Case) -> Iterator[Case]:
    indices = sample_slices(case.z_mm, 10)
    grid = [case.scan.grid[np.abs(case.z_mm - z_mm) <= 5].mean(0) for z_mm in case.z_mm[indices]]
    yield case.select_slices(indices).replace_grid(np.array(grid))


def _iter_short_stacks(case: Case) -> Iterator[Case]:
    for low_mm in np.arange(case.z_mm[0], case.z_mm[-1] - 70, 70):
        yield case.select_slices((case.z_mm >= low_mm) & (case.z_mm <= low_mm + 70))


_VARIANTS: dict[str, Callable[[Case], Iterator[Case]]] = {
    "chests and abdomens": lambda case: iter([case]),
    "10 mm slices": _iter_thick_slices,
    "noise of 30 HU": lambda case: _iter_filtered(case, np.copy, 30),
    "sharp kernel": lambda case: _iter_filtered(
        case, lambda pixels: 2 * pixels - cv2.GaussianBlur(pixels, (0, 0), 1), 15
    ),
    "80 kV (iodine x 1.6)": lambda case: _iter_filtered(case, partial(_scale_iodine, 1.6)),
    "weak bolus (iodine x 0.75)": lambda case: _iter_filtered(case, partial(_scale_iodine, 0.75)),
    "70 mm stacks": _iter_short_stacks,
    "small views": lambda case: (
        view for name in ("lumbar spine", "heart") for view in iter_views(case, name)
    ),
}
