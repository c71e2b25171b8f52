"""Reads and replaces all that a user has stated about a scan: its atlas labels, or else its correction."""

import hashlib
from dataclasses import dataclass, field, replace

from ctloc_db.anatomy.labels import Annotation, make_annotation_error
from ctloc_db.anatomy.organ_names import parse_organ
from ctloc_db.anatomy.organs import OrganLabel, OrganLabels
from ctloc_db.anatomy.phases import Phase
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.corrections import replace_correction
from ctloc_db.catalog.phases import update_phase
from ctloc_db.catalog.predictions import clear_organs_and_attributes, write_prediction
from ctloc_db.errors import CtlocError, Reason, RefusalError, UsageError
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.results import Correction, Ingested, Role
from ctloc_db.store import corrections, grids, labels, organ_labels, phases, raw_features, vectors, volumes
from ctloc_db.store.atlas_search import count_atlas_slices
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.ingest.add import add_scans
from ctloc_db.workflows.ingest.annotated_scans import AnnotatedScan, read_annotated_scans
from ctloc_db.workflows.ingest.atlas_organs import find_atlas_organs
from ctloc_db.workflows.ingest.batch import reindex_after_updates
from ctloc_db.workflows.ingest.superseded_jobs import close_superseded_jobs
from ctloc_db.workflows.ingest.volume_rows import get_default_model, lock_volume
from ctloc_db.workflows.review.correct import CorrectionRequest, correct_volume

type Ends = tuple[float | None, float | None]  # an end outside the scan is None


@dataclass(frozen=True, kw_only=True)
class Labels:
    landmarks: dict[str, float] = field(default_factory=dict)  # the z_mm of each
    organs: dict[str, Ends] = field(default_factory=dict)  # the low and the high z_mm of each
    phase: Phase | None = None


@dataclass(frozen=True, kw_only=True)
class StoredLabels(Labels):
    role: Role | None = None  # "archive" for a correction; None if the images are not stored
    volume: int | None = None

    @property
    def etag(self) -> str:
        values = self.role, sorted(self.landmarks.items()), sorted(self.organs.items()), self.phase
        return f'"{hashlib.sha256(repr(values).encode()).hexdigest()[:16]}"'


def read_labels(context: Context, stored: StoredVolume | None) -> StoredLabels:
    if stored is None:
        return StoredLabels()
    with context.database.snapshot() as connection:
        if stored.role == "archive":
            correction = corrections.read_correction(connection, stored.id) or corrections.StoredCorrection()
            landmarks, phase = correction.landmarks, correction.phase
            organs = {name: (ends[0], ends[1]) for name, ends in correction.organs.items() if ends}
        else:
            annotations = volumes.read_annotations(connection, stored.id)
            landmarks = {
                annotation.landmark: annotation.z_mm for annotation in annotations if annotation.landmark
            }
            organs = {
                name: (label.low_z_mm, label.high_z_mm)
                for name, label in organ_labels.read_organ_labels(connection, stored.id).items()
            }
            phase = phases.read_phase_row(connection, stored.id).label
    return StoredLabels(role=stored.role, volume=stored.id, landmarks=landmarks, organs=organs, phase=phase)


def replace_corrected_values(context: Context, previous: StoredLabels, new: Labels) -> Correction:
    if previous.role != "archive" or previous.volume is None:
        raise UsageError("Only an indexed scan that is not in the atlas can be corrected.")
    volume_id = previous.volume

    def correct_values(labels: Labels) -> Correction:
        """Merges `labels` into the correction. Empty `labels` undo it."""
        request = CorrectionRequest(**vars(labels), shift=None, accept=False, undo=labels == Labels())
        return correct_volume(context, volume_id, request)

    is_removal = (
        previous.landmarks.keys() - new.landmarks.keys()
        or previous.organs.keys() - new.organs.keys()
        or (previous.phase and not new.phase)
    )
    if is_removal and new != Labels():
        correct_values(new)  # validates `new` before anything is removed
        correct_values(Labels())
    elif new.landmarks == previous.landmarks and (new.organs or new.phase):
        new = replace(new, landmarks={})  # they may have been carried over, and then stay so
    return correct_values(new)


def replace_atlas_labels(
    context: Context, volume: Volume, annotations: list[Annotation], new: Labels
) -> Ingested:
    """`annotations` are the stored ones, of which those without a landmark's name are kept."""
    positions = {
        annotation.position: annotation.z_mm for annotation in annotations if not annotation.landmark
    }
    levels: dict[str | float, float] = {**positions, **new.landmarks}  # type: ignore[dict-item]
    if not levels and (annotations or not (new.organs or new.phase)):
        raise make_annotation_error("Keep at least one landmark, or take the scan out of the atlas")
    site_organs = context.atlas.list_organs()
    organs = {
        parse_organ(name, site_organs): _make_label(volume, name, ends) for name, ends in new.organs.items()
    }
    scans = read_annotated_scans(volume, landmarks=levels) if levels else [AnnotatedScan(volume, [])]
    labelled_scans = [
        scan if isinstance(scan, Skipped) else replace(scan, organs=organs, phase=new.phase) for scan in scans
    ]
    arguments = {"landmarks": levels or None, "organs": organs or None, "phases": new.phase}
    *omitted_results, result = reindex_after_updates(
        context, close_superseded_jobs(context, add_scans(context, labelled_scans), arguments)
    )
    if result.reason or result.volume is None:
        raise RefusalError(result.reason or Reason.INTERNAL_ERROR, result.message or "")
    if _delete_other_labels(context, result.volume, organs, new.phase) and result.status == "unchanged":
        result = replace(result, status="updated")
    return replace(result, notes=(*result.notes, *(omitted.message or "" for omitted in omitted_results)))


def _delete_other_labels(context: Context, volume_id: int, organs: OrganLabels, phase: Phase | None) -> bool:
    """`add` keeps other organs and a phase, and an earlier correction would override the new ones."""
    with context.database.transaction() as connection:
        volumes.select_for_update(connection, volume_id)
        if correction := corrections.read_correction(connection, volume_id):
            agreeing_organs: dict[str, list[float | None] | None] = {
                name: ends
                for name, ends in correction.organs.items()
                if ends and OrganLabel(*ends) == organs.get(name)
            }
            agreeing_phase = phase if phase == correction.phase else None
            replace_correction(
                connection, volume_id, replace(correction, organs=agreeing_organs, phase=agreeing_phase)
            )
        other_organs = organ_labels.read_organ_labels(connection, volume_id).keys() - organs.keys()
        if not labels.delete_labels(connection, volume_id, other_organs, includes_phase=phase is None):
            return False
        model = get_default_model(context, connection)
        clear_organs_and_attributes(connection, volume_id)
        find_atlas_organs(context, connection, model, volume_id)
        update_phase(connection, model, volume_id)
    return True


def _make_label(volume: Volume, name: str, ends: Ends) -> OrganLabel:
    label = OrganLabel(*ends)
    if label != label.clip_ends(volume.z_mm[0], volume.z_mm[-1]):
        raise make_annotation_error(f"An end of {name} lies outside the scan; give null for it")
    if label.low_z_mm is not None and label.high_z_mm is not None and label.low_z_mm >= label.high_z_mm:
        raise make_annotation_error(f"The low end of {name} must lie below its high end")
    return label


def return_to_archive(context: Context, stored: StoredVolume) -> None:
    """Deletes an atlas volume's labels and grid, and predicts it without its own vote."""
    with context.database.transaction() as connection:
        lock_volume(connection, stored.fingerprint)
        _delete_atlas_data(connection, stored.id)
        model, slices = get_default_model(context, connection), volumes.read_slices(connection, stored.id)
        features = raw_features.read_features(connection, stored.id, model.descriptor_id)
        if features is None or not count_atlas_slices(connection, model.id, 1):
            raise CtlocError("The rest of the atlas cannot place this scan. `ctloc forget` deletes it.")
        estimate = context.database_atlas.predict_stored_volume(model, slices.z_mm, features, connection)
        write_prediction(connection, model, stored.id, slices, estimate, features)


def _delete_atlas_data(connection: Connection, volume_id: int) -> None:
    replace_correction(connection, volume_id, corrections.StoredCorrection())
    volumes.update_volume(connection, volume_id, role="archive")
    volumes.write_annotations(connection, volume_id, [])
    organs = organ_labels.read_organ_labels(connection, volume_id)
    labels.delete_labels(connection, volume_id, organs, includes_phase=True)
    vectors.delete_vectors(connection, volume_id)
    grids.delete_grid(connection, volume_id)
    clear_organs_and_attributes(connection, volume_id)
