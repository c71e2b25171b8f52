"""How many of the wrong volumes the top of `review` holds, and how good a corrected answer is."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched, groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import ctloc_db
from benchmarks.bench import print_header, print_row
from benchmarks.held_out.cases import Case
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, VERTEBRAE
from ctloc_db.catalog.estimate_rows import replace_positions
from ctloc_db.imaging.volume import Header, Volume
from ctloc_db.inference.pipeline import run_inference
from ctloc_db.inference.warnings import list_warnings
from ctloc_db.prediction.corrected_estimate import anchor_estimate
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.store import copies, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.embedded import EmbeddedServer

_COPY_COUNT = 10  # of the corpus in the archive, each with other faults
_FAULT_FRACTION = 0.05
_FAULTS = ("spacing", "rotation", "count")
_SPACING_FACTORS = (0.5, 0.8, 1.25, 2.0)
_VERTEBRA_MM = 30.0
_MAX_ERROR_MM = 14.0
_MAX_PHASE_COUNT = 3


@dataclass(frozen=True)
class _Entry:
    case: Case
    study: int
    z_mm: np.ndarray  # in the study's frame of reference
    estimate: PositionEstimate
    quarter_turns: int = 0
    fault: str | None = None

    @property
    def error_mm(self) -> float:
        """The mean over the slices. NaN if the volume was refused."""
        errors_mm = np.abs(self.estimate.height_mm - self.case.true_mm)
        return float(np.nanmean(errors_mm)) if np.isfinite(errors_mm).any() else np.nan


def print_report(cases: Sequence[Case]) -> None:
    # Only one patient has whole legs, so no other fold has reference slices for them.
    trunks = [case for case in cases if not case.is_limb and np.nanmax(case.true_mm) > 800]
    entries = list(_group_studies(trunks))
    print_header(
        "Review", "archive", "volumes", "over 14 mm off", "of those in the first tenth", "fifth", "by cause"
    )
    _report_ranking("with 5% planted faults", _plant_faults(entries))
    _report_ranking("without faults", entries)
    _report_corrections(entries)


def _group_studies(cases: Sequence[Case]) -> Iterator[_Entry]:
    """The corpus has no frames of reference, so a patient's volumes are registered by their labels."""
    cases = sorted(cases, key=lambda case: (case.scan.patient, case.name))
    studies = (
        study
        for _, group in groupby(cases, lambda case: case.scan.patient)
        for study in batched(group, _MAX_PHASE_COUNT, strict=False)
    )
    for number, study in enumerate(studies):
        is_labelled = np.isfinite(study[0].true_mm)
        reference = study[0].true_mm[is_labelled], study[0].z_mm[is_labelled]
        for case in study:
            offsets_mm = np.interp(case.true_mm, *reference, np.nan, np.nan) - case.z_mm
            has_overlap = np.isfinite(offsets_mm).any()
            offset_mm = np.nanmedian(offsets_mm) if has_overlap else np.nanmedian(case.true_mm) + 10_000
            yield _Entry(case, number, case.z_mm + offset_mm, case.estimate_positions())


def _plant_faults(entries: Sequence[_Entry]) -> list[_Entry]:
    rng, study_sizes = np.random.default_rng(0), Counter(entry.study for entry in entries)
    has_phases = np.tile([study_sizes[entry.study] > 1 for entry in entries], _COPY_COUNT)
    archive = [
        replace(entry, study=entry.study + copy * len(entries))
        for copy in range(_COPY_COUNT)
        for entry in entries
    ]
    for number in range(round(_FAULT_FRACTION * len(archive))):
        fault = _FAULTS[number % len(_FAULTS)]
        is_eligible = np.array([entry.fault is None for entry in archive]) & (has_phases | (fault != "count"))
        index = rng.choice(np.flatnonzero(is_eligible))
        archive[index] = replace(_plant_fault(archive[index], fault, rng), fault=fault)
    return archive


def _plant_fault(entry: _Entry, fault: str, rng: np.random.Generator) -> _Entry:
    case, estimate = entry.case, entry.estimate
    if fault == "count":  # with the same warnings and intervals, so that only the other phases reveal it
        height_mm = estimate.height_mm + rng.choice([-_VERTEBRA_MM, _VERTEBRA_MM])
        return replace(entry, estimate=replace(estimate, height_mm=height_mm.clip(0, BODY_HEIGHT_MM)))
    if fault == "spacing":
        factor = rng.choice(_SPACING_FACTORS)
        z_mm = entry.z_mm[0] + factor * (entry.z_mm - entry.z_mm[0])
        return replace(entry, z_mm=z_mm, estimate=case.estimate_positions(z_factor=factor))
    grid = np.ascontiguousarray(np.rot90(case.scan.grid, int(rng.integers(1, 4)), (1, 2)))
    volume = Volume("", None, case.z_mm, [], Header(), (0, 0), lambda rows: grid[list(rows)], str)
    atlas: Any = SimpleNamespace(
        search=lambda _, vectors: case.search(vectors), get_organ_atlas=lambda _: None
    )
    model: Any = case.model
    result = run_inference(atlas, model, volume, model.select_required_slices(case.z_mm, False))
    return replace(entry, estimate=result.prediction.estimate, quarter_turns=result.quarter_turns)


def _report_ranking(name: str, archive: Sequence[_Entry]) -> None:
    with _open_empty_database() as client:
        with client._context.database.transaction() as connection:
            entries_by_id = {_store_entry(connection, entry): entry for entry in archive}
        ranked = [entries_by_id[result.volume] for result in client.review()]
    is_wrong = np.array([entry.error_mm > _MAX_ERROR_MM for entry in ranked])
    causes = np.array([entry.fault or "natural" for entry in ranked])
    tenth = len(ranked) // 10
    print_row(
        name,
        len(ranked),
        is_wrong.sum(),
        *(f"{is_wrong[:count].sum() / max(is_wrong.sum(), 1):.0%}" for count in (tenth, 2 * tenth)),
        ", ".join(
            f"{cause} {(is_wrong & (causes == cause))[:tenth].sum()} of {(causes[is_wrong] == cause).sum()}"
            for cause in np.unique(causes[is_wrong])
        ),
    )


@contextmanager
def _open_empty_database() -> Iterator[ctloc_db.Client]:
    with tempfile.TemporaryDirectory() as directory:
        server = EmbeddedServer(Path(directory), durable=False)
        server.start()
        try:
            with ctloc_db.connect(server.url, home=directory, starter=False) as client:
                yield client
        finally:
            server.stop()


def _store_entry(connection: Connection, entry: _Entry) -> int:
    study, z_mm, nulls = str(entry.study), entry.z_mm, [None] * len(entry.z_mm)
    row = volumes.NewVolume(
        patient=study,
        fingerprint="",
        role="archive",
        origin="site",
        slice_count=len(z_mm),
        study_uid=study,
        frame_of_reference_uid=study,
    )
    slices = replace_positions(volumes.Slices(z_mm, z_mm, z_mm, z_mm, nulls, nulls), entry.estimate)
    volume_id = volumes.insert_volume(connection, row, slices)
    warnings = list_warnings([], z_mm, entry.estimate, entry.quarter_turns)
    volumes.update_volume(connection, volume_id, warnings=warnings)
    copies.write_copy(connection, copies.Copy(volume_id, "", "", "", "scan", "/scan", None, None, None))
    return volume_id


def _report_corrections(entries: Sequence[_Entry]) -> None:
    """Corrects each volume with one annotated vertebra, and scores the other annotated vertebrae."""
    print_header("After one landmark", "other vertebrae", "count", "mean error", "in the 90% interval")
    rows = []
    for entry in entries:
        z_mm = entry.case.z_mm
        vertebrae = [
            a for a in entry.case.annotations if a.landmark in VERTEBRAE and z_mm[0] <= a.z_mm <= z_mm[-1]
        ]
        for stated in vertebrae:
            anchor = [stated.z_mm, stated.position * BODY_HEIGHT_MM]
            estimate = anchor_estimate(z_mm, entry.estimate, [anchor], [stated.z_mm])
            rows += [
                (
                    abs(other.z_mm - stated.z_mm),
                    abs(np.interp(other.z_mm, z_mm, estimate.height_mm) - other.position * BODY_HEIGHT_MM),
                    np.interp(other.z_mm, z_mm, estimate.half_interval_mm),
                )
                for other in vertebrae
                if other is not stated
            ]
    distance_mm, error_mm, half_interval_mm = np.array([row for row in rows if np.isfinite(row[1])]).T
    for name, is_selected in {"within 100 mm": distance_mm <= 100, "further": distance_mm > 100}.items():
        coverage = np.mean((error_mm <= half_interval_mm)[is_selected])
        print_row(name, is_selected.sum(), f"{error_mm[is_selected].mean():.1f} mm", f"{coverage:.0%}")
