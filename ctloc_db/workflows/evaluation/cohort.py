"""Loads the annotated scans of an evaluation from the stored atlas or from a landmark table."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.labels import Annotation, label_slices, make_annotation_error
from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.anatomy.phases import Phase
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, VERTEBRAE
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.aliases import PatientAliases
from ctloc_db.catalog.patients.hashing import PatientHasher, get_starter_patient, is_real_id
from ctloc_db.catalog.stored_volume import find_stored_volume
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.features.descriptors import Descriptor
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.inference.contrast import measure_volume
from ctloc_db.prediction.gaps import find_nearest_slices, is_covered
from ctloc_db.starter import is_public
from ctloc_db.store import copies, models, organ_labels, volumes
from ctloc_db.store.rows import round_to_stored_precision
from ctloc_db.store.runs import RunVolume
from ctloc_db.store.volumes import NewVolume, PatientHashes, StoredVolume
from ctloc_db.workflows.ingest.annotated_scans import (
    AnnotatedScan,
    attach_organ_labels,
    attach_phase_labels,
    read_annotated_scans,
)
from ctloc_db.workflows.ingest.volume_rows import make_volume_row
from ctloc_db.workflows.models.atlas_sample import MAX_SLICES, PixelScan, load_feature_scans, load_pixel_scans
from ctloc_db.workflows.models.folds import FeatureScan

MAX_FEATURE_SLICES = 200_000  # bounds the memory of features; `MAX_SLICES` bounds that of pixels


@dataclass
class Subject:
    """An annotated scan with either its features per descriptor or its pixels."""

    record: RunVolume
    source: str = field(repr=False)
    patient: str = field(repr=False)  # equal for scans that must share a fold; never stored
    aliases: set[str] = field(repr=False)  # every hash by which a model may record the patient
    z_mm: NDArray[np.float64]
    annotations: Sequence[Annotation]
    organs: OrganLabels
    features: dict[Descriptor, NDArray[np.float32]]
    grid: NDArray[np.int16] | None = None
    phase: Phase | None = None  # the label, if it comes from a table
    hu: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.position = label_slices(self.z_mm, self.annotations)
        annotated_z_mm = [annotation.z_mm for annotation in self.annotations]
        self.between_landmarks = (self.z_mm >= min(annotated_z_mm)) & (self.z_mm <= max(annotated_z_mm))
        self.vertebra = np.full(len(self.z_mm), None, object)  # vertebra names, set at the nearest slices
        for annotation in self.annotations:
            landmark_z_mm = np.array([annotation.z_mm])
            if annotation.landmark in VERTEBRAE and is_covered(self.z_mm, landmark_z_mm).all():
                self.vertebra[find_nearest_slices(self.z_mm, landmark_z_mm)] = annotation.landmark

    def to_pixel_scan(self) -> PixelScan:
        assert self.grid is not None
        return PixelScan(self.record.scan, self.patient, self.z_mm, self.position, self.grid, self.organs)

    def to_feature_scan(self, descriptor: Descriptor) -> FeatureScan:
        if descriptor not in self.features:
            self.features[descriptor] = self.to_pixel_scan().to_feature_scan(descriptor).features
        features = self.features[descriptor]
        return FeatureScan(
            self.record.scan, self.patient, self.z_mm, self.position, features, descriptor, self.organs
        )


class Identities(PatientAliases):
    """Also links patients that share a study, a fingerprint, or an id of any spelling and issuer.

    Some aliases contain a plain id, so aliases are never stored.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._hasher = context, PatientHasher(context)
        super().__init__(context, self._hasher)
        with context.database.snapshot() as connection:
            atlas = volumes.list_volumes(connection, "atlas")
            model_patients = {
                name
                for model in models.list_models(connection)
                for name in models.get_model_patients(connection, model.id)
            }
        for volume in atlas:
            self.register_patient(volume.patient, volume.study_uid)
        # Locally added scans of the starter's public patients are stored only under hashed ids.
        for name in filter(is_public, model_patients | {volume.patient for volume in atlas}):
            for convert_case in (str.lower, str.upper):
                self.link_aliases(name, self._hasher.hash_id(convert_case(name.partition(":")[2])))

    def register_scan(self, scan: AnnotatedScan, fingerprint: str) -> NewVolume:
        """Returns the row that `ctloc add` would store for `scan`, with its id if already stored."""
        header, hasher = scan.volume.header, self._hasher
        patient = hasher.hash_stated_id(scan.patient, header) or hasher.hash_volume(scan.volume)
        header_patient = hasher.hash_header(header)
        self.register_patient(patient, header_patient)
        for patient_hash, patient_id in ((patient, scan.patient), (header_patient, header.patient_id)):
            if patient_hash and patient_id and is_real_id(patient_id):
                self.link_aliases(patient_hash, get_starter_patient(patient_id))
                self.link_aliases(patient_hash, hasher.hash_id(patient_id))
        self.register_patient(patient, header.study_uid)
        with self._context.database.snapshot() as connection:
            duplicates = volumes.list_by_fingerprint(
                connection, fingerprint, hasher.get_export_fingerprint(fingerprint)
            )
        for duplicate in duplicates:
            if duplicate.role == "atlas":
                self.link_aliases(patient, duplicate.patient)
        if stored := find_stored_volume(self._context, scan.volume):
            return replace(stored, patient=patient, header_patient=header_patient)
        return make_volume_row(
            scan.volume, "atlas", PatientHashes(patient=patient, header_patient=header_patient)
        )


def make_run_volume(scan_number: int, volume: NewVolume) -> RunVolume:
    return RunVolume(
        scan_number,
        volume.id if isinstance(volume, StoredVolume) else None,
        volume.fingerprint,
        volume.patient,
        volume.name,
        volume.manufacturer,
        volume.slice_thickness_mm,
        header_patient=volume.header_patient,
    )


def load_atlas_subjects(
    context: Context,
    atlas_volumes: Sequence[StoredVolume],
    descriptors: Sequence[Descriptor],
    identities: Identities,
) -> list[Subject]:
    """Loads the volumes that have features for all `descriptors`, or pixels if `descriptors` is empty."""
    grids = (
        {} if descriptors else {scan.volume_id: scan.grid for scan in load_pixel_scans(context, MAX_SLICES)}
    )
    features = {}
    for descriptor in descriptors:
        scans = load_feature_scans(context, descriptor, atlas_volumes, MAX_FEATURE_SLICES)
        features[descriptor] = {scan.volume_id: scan.features for scan in scans}
        atlas_volumes = [volume for volume in atlas_volumes if volume.id in features[descriptor]]
    subjects: list[Subject] = []
    with context.database.snapshot() as connection:
        sources = copies.get_locations(connection, [volume.id for volume in atlas_volumes])
        for volume in atlas_volumes:
            annotations = volumes.read_annotations(connection, volume.id)
            if annotations and (descriptors or volume.id in grids):
                subjects.append(
                    Subject(
                        make_run_volume(len(subjects) + 1, volume),
                        volume.name or sources.get(volume.id, [f"volume {volume.id}"])[0],
                        identities.get_canonical_alias(volume.patient),
                        identities.get_aliases(volume.patient),
                        volumes.read_slices(connection, volume.id).z_mm,
                        annotations,
                        organ_labels.read_organ_labels(connection, volume.id),
                        {descriptor: values[volume.id] for descriptor, values in features.items()},
                        grids.get(volume.id),
                    )
                )
    return subjects


def load_table_subjects(
    context: Context,
    landmarks: Path,
    organs: Path | None,
    descriptors: Sequence[Descriptor],
    identities: Identities,
    phases: Path | None = None,
) -> tuple[list[Subject], list[Skipped]]:
    """Reads each scan once for its features, or its pixels if `descriptors` is empty. Stores nothing."""
    subjects: dict[str, Subject] = {}
    skipped, slice_count = [], 0
    max_slices = MAX_FEATURE_SLICES if descriptors else MAX_SLICES
    scans = attach_organ_labels(read_annotated_scans(landmarks=landmarks), organs)
    for scan in context.track_progress(
        "Reading scans", attach_phase_labels(scans, phases) if phases else scans
    ):
        if isinstance(scan, Skipped):
            skipped.append(scan)
            continue
        if (slice_count := slice_count + len(scan.volume)) > max_slices:
            raise UsageError(
                f"The `landmarks` table exceeds the limit of {max_slices:,} slices; list fewer scans."
            )
        try:
            if (fingerprint := scan.volume.fingerprint()) in subjects:
                raise RefusalError(Reason.DUPLICATE, "The table has these images under another name too")
            subjects[fingerprint] = _read_subject(
                scan, fingerprint, len(subjects) + 1, descriptors, identities
            )
        except RefusalError as refusal:
            skipped.append(Skipped(scan.volume.source, refusal.reason, refusal.message))
    for subject in subjects.values():
        subject.aliases = identities.get_aliases(subject.patient)
        subject.patient = identities.get_canonical_alias(subject.patient)
    return list(subjects.values()), skipped


def mark_subjects_apart(subjects: Sequence[Subject], patterns: Iterable[str]) -> None:
    """Matches `patterns` against each source, file name with and without extensions, and volume id."""

    def list_names(subject: Subject) -> tuple[str, ...]:
        filename = Path(subject.source).name
        return subject.source, filename, filename.partition(".")[0], str(subject.record.volume_id or filename)

    for pattern in patterns:
        matches = [
            subject
            for subject in subjects
            if any(name == pattern or fnmatchcase(name, pattern) for name in list_names(subject))
        ]
        if not matches:
            raise UsageError(f"No scan matches the `apart` pattern {pattern!r}.")
        for subject in matches:
            subject.record = replace(subject.record, apart=True)


def find_known_patients(subjects: Sequence[Subject], known_aliases: Collection[str]) -> set[str]:
    """Returns the patients of `subjects` with any alias, from any scan, in `known_aliases`."""
    return {
        subject.patient for subject in subjects if any(alias in known_aliases for alias in subject.aliases)
    }


def _read_subject(
    scan: AnnotatedScan,
    fingerprint: str,
    scan_number: int,
    descriptors: Sequence[Descriptor],
    identities: Identities,
) -> Subject:
    volume = scan.volume
    if np.isnan(position := label_slices(volume.z_mm, scan.annotations)).all():
        raise make_annotation_error("These annotations put no slice on the standard body")
    record = make_run_volume(scan_number, identities.register_scan(scan, fingerprint))
    if record.volume_id is None and volume.location:
        record = replace(record, location=volume.location.encode(errors="backslashreplace").decode())
    return Subject(
        record,
        volume.source,
        record.patient,
        set(),  # set after all scans are registered
        volume.z_mm,
        scan.annotations,
        scan.organs,
        _extract_features(volume, descriptors) if descriptors else {},
        None if descriptors else np.concatenate(list(volume.iter_chunks())),
        scan.phase,
        measure_volume(volume.read_grid, volume.z_mm, position * BODY_HEIGHT_MM) if scan.phase else {},
    )


def _extract_features(
    volume: Volume, descriptors: Sequence[Descriptor]
) -> dict[Descriptor, NDArray[np.float32]]:
    chunks = [
        [descriptor.extract_features(grid) for descriptor in descriptors] for grid in volume.iter_chunks()
    ]
    return {
        descriptor: round_to_stored_precision(np.concatenate(parts))
        for descriptor, parts in zip(descriptors, zip(*chunks, strict=True), strict=True)
    }
