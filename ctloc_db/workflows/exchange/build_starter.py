"""Builds the starter atlas from a directory of public scans with `landmarks.csv` and `sources.csv`."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ctloc_db.anatomy.labels import label_slices
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.context import Progress
from ctloc_db.catalog.patients.hashing import get_starter_patient
from ctloc_db.errors import CtlocError
from ctloc_db.features.descriptors import Descriptor
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.imaging.volume import Skipped
from ctloc_db.inference.atlas_file import AtlasFile, FileModel, FileVolume, write_atlas
from ctloc_db.inference.contrast import measure_volume
from ctloc_db.inference.model import LEARNED, LEARNED_SETTINGS, PAPER, Model, Settings
from ctloc_db.prediction.calibration import fit_calibration
from ctloc_db.workflows.ingest.annotated_scans import (
    AnnotatedScan,
    attach_organ_labels,
    attach_phase_labels,
    read_annotated_scans,
)
from ctloc_db.workflows.models.atlas_sample import PixelScan
from ctloc_db.workflows.models.folds import (
    assign_folds,
    fit_projection,
    group_patients_by_fold,
    predict_held_out_patients,
)
from ctloc_db.workflows.models.network_cache import train_descriptor
from ctloc_db.workflows.models.small_views import simulate_small_views

STARTER_STEPS = 10_800


def build_starter(
    corpus: Path, output_directory: Path, steps: int, networks: Path | None, progress: Progress
) -> None:
    """Writes `atlas.npz` and `CREDITS.md`. Trains six descriptors alike: one ships, five calibrate it."""
    annotated, scans = read_corpus(corpus)
    if not (sources := _read_csv_rows(corpus, "sources.csv")):
        raise CtlocError("The directory needs a sources.csv, for the credits.")
    # Include the public collections' patient ids, so that the original DICOM files are recognised.
    patients = [scan.patient for scan in scans] + [
        get_starter_patient(source["source_patient"]) for source in sources
    ]

    folds = group_patients_by_fold(assign_folds(scans))
    descriptors = [
        train_descriptor(
            [scan for scan in scans if scan.patient not in held_out],
            steps,
            progress,
            cache_directory=networks,
        )
        for held_out in (set(), *folds)
    ]
    limb_names = {Path(row["scan"]).name for row in _read_csv_rows(corpus, "limbs.csv")}
    # The published method confuses a single limb with a neck or head, and loses a quarter of its accuracy.
    non_limb_scans = [
        scan for scan in scans if Path(annotated[scan.volume_id].volume.source).name not in limb_names
    ]
    configurations: list[tuple[str, Settings, list[PixelScan], Sequence[Descriptor]]] = [
        (LEARNED, LEARNED_SETTINGS, scans, descriptors),
        (PAPER, Settings(), _drop_repeated_scans(non_limb_scans), [PolarDescriptor()] * (len(folds) + 1)),
    ]
    models, features = [], {}
    for name, settings, atlas_scans, (descriptor, *fold_descriptors) in configurations:
        feature_scans = [scan.to_feature_scan(descriptor) for scan in atlas_scans]
        held_out = []
        for fold, fold_descriptor in zip(folds, fold_descriptors, strict=True):
            fold_scans = (
                feature_scans
                if fold_descriptor == descriptor
                else [scan.to_feature_scan(fold_descriptor) for scan in atlas_scans]
            )
            views = simulate_small_views(
                [scan for scan in atlas_scans if scan.patient in fold], fold_descriptor
            )
            held_out += predict_held_out_patients(fold_scans + views, fold, settings)
        projection = fit_projection(feature_scans, settings.components)
        row = Model(
            name, descriptor, settings, projection, fit_calibration(held_out, settings.robust)
        ).to_row()
        models.append(FileModel(row, dict.fromkeys(patients, name == LEARNED)))
        features[row.descriptor.digest] = {scan.volume_id: scan.features for scan in feature_scans}

    volumes = [
        FileVolume(
            fingerprint=source.volume.fingerprint(),
            patient=scan.patient,
            name=Path(source.volume.source).name.partition(".")[0],
            manufacturer=source.volume.header.manufacturer,
            slice_thickness_mm=source.volume.header.slice_thickness_mm,
            z_mm=scan.z_mm,
            annotations=source.annotations,
            organs=scan.organs,
            phase=source.phase,
            hu=measure_volume(partial(scan.grid.take, axis=0), scan.z_mm, scan.position * BODY_HEIGHT_MM),
            features={
                digest: values[scan.volume_id]
                for digest, values in features.items()
                if scan.volume_id in values
            },
        )
        for source, scan in zip(annotated, scans, strict=True)
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atlas(AtlasFile(models, volumes, _format_credits(sources)), output_directory / "atlas.npz")
    (output_directory / "CREDITS.md").write_text(_format_credits(sources), encoding="utf-8")


def _drop_repeated_scans(scans: Sequence[PixelScan]) -> list[PixelScan]:
    """One scan for each patient and region, as in the paper. Repeats would bias its projection."""
    kept: list[PixelScan] = []
    for scan in scans:
        middle = np.nanmean(scan.position)
        if not any(
            other.patient == scan.patient and np.nanmin(other.position) < middle < np.nanmax(other.position)
            for other in kept
        ):
            kept.append(scan)
    return kept


def read_corpus(corpus: Path) -> tuple[list[AnnotatedScan], list[PixelScan]]:
    """The scans of `landmarks.csv`. There may also be `limbs.csv`, `*organs.csv` and `phases.csv`."""
    tables = [corpus / "landmarks.csv", *corpus.glob("limbs.csv")]
    labelled_scans: Iterable[AnnotatedScan | Skipped] = (
        scan for table in tables for scan in read_annotated_scans(landmarks=table)
    )
    for organ_table in sorted(corpus.glob("*organs.csv")):
        labelled_scans = attach_organ_labels(labelled_scans, organ_table)
    for phase_table in corpus.glob("phases.csv"):
        labelled_scans = attach_phase_labels(labelled_scans, phase_table)
    annotated, scans = [], []
    for index, scan in enumerate(labelled_scans):
        if isinstance(scan, Skipped):
            raise CtlocError(f"{scan.source}: {scan.message}")
        if not scan.patient:
            raise CtlocError(f"{scan.volume.source}: the landmark table names no patient")
        z_mm, grid = scan.volume.z_mm, np.concatenate(list(scan.volume.iter_chunks()))
        annotated.append(scan)
        position = label_slices(z_mm, scan.annotations)
        scans.append(PixelScan(index, get_starter_patient(scan.patient), z_mm, position, grid, scan.organs))
    return annotated, scans


def _read_csv_rows(corpus: Path, name: str) -> list[dict[str, str]]:
    return [
        row
        for table in corpus.glob(name)
        for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())
    ]


def _format_credits(sources: Sequence[dict[str, str]]) -> str:
    counts = Counter((source["collection"], source["licence"], source["doi"]) for source in sources)
    rows = [
        f"| {name} | {count} | {licence} | {doi} |\n"
        for (name, licence, doi), count in sorted(counts.items())
    ]
    return _CREDITS_HEADER + "".join(rows)


_CREDITS_HEADER = """\
# Credits of the starter atlas

The atlas holds features, labels and network weights derived from these public scans, and none of their
pixels. Its landmarks and organ ends are model-labelled; no clinician checked them.

Most collections come from The Cancer Imaging Archive. The limbs are its Soft-tissue-Sarcoma collection
(Vallières et al. 2015), as cropped by the Image Biomarker Standardisation Initiative. OpenKBP is by Babier
et al. 2021 (MIT, copyright 2021 Aaron Babier), and the TotalSegmentator example by Wasserthal et al. 2023
(Apache-2.0). The Visible Human scans are courtesy of the U.S. National Library of Medicine. The scale's steps
between vertebrae are means over the VerSe centroids (Sekuboyina et al. 2021, CC BY-SA 4.0).

| collection | volumes | licence | DOI |
|---|---|---|---|
"""
