"""Maps each slice of scan A to the matching slice of scan B, without loading a stored volume's pixels."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.copies import has_same_patient
from ctloc_db.catalog.patients.hashing import PatientKeyError, is_real_id
from ctloc_db.catalog.references import VolumeRef, open_indexed_volume, resolve_single_volume
from ctloc_db.catalog.stored_volume import OpenedVolume, open_volume
from ctloc_db.errors import Reason, UsageError
from ctloc_db.features.body import find_body_centre
from ctloc_db.features.learned import ORGAN, SPINE, LearnedDescriptor
from ctloc_db.features.spine import BINS_MM
from ctloc_db.imaging.grid import PIXEL_MM
from ctloc_db.imaging.volume import Volume
from ctloc_db.inference.blas_threads import limit_blas_threads
from ctloc_db.inference.model import Model, StoredModel
from ctloc_db.inference.pipeline import run_inference
from ctloc_db.options import Follow
from ctloc_db.prediction.alignment import CLOSE_MM, Correspondence, Stack, find_correspondence
from ctloc_db.prediction.content_match import StackFeatures
from ctloc_db.prediction.gaps import find_nearest_slices, is_covered
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.series_fit import Floats, sample_slices
from ctloc_db.results import AlignedSlice, Alignment
from ctloc_db.store import raw_features, volumes
from ctloc_db.store.rows import Features
from ctloc_db.workflows.locate.locate import get_refusal_message

NO_OVERLAP_MESSAGE = "The scans have no level in common"
_SAMPLE_STEP_MM, _MAX_SLICES = 2.5, 1000
_SHARED_COMPONENT_COUNT = 32  # the leading components encode what all bodies have in common
_ORGAN_RANGE_MM = (980, 1480)  # the height range in which organ ends lie

StackCache = dict[int, tuple[Stack, tuple[str, ...]]]


def check_follow(follow: str | None) -> None:
    if follow not in (None, *get_args(Follow)):
        raise UsageError("`follow` must be bone or organs.")


def align_references(
    context: Context, a: VolumeRef, b: VolumeRef, follow: Follow | None, plot: str | os.PathLike[str] | None
) -> Alignment:
    check_follow(follow)
    if plot is not None:
        from ctloc_db.workflows.align.plot import plot_pairs
        from ctloc_db.workflows.locate.plot import check_image_filename

        check_image_filename(plot)
    pair = resolve_single_volume(context, a, "A"), resolve_single_volume(context, b, "B")
    alignment = align_volumes(context, *pair, follow)
    if plot is not None and alignment.ok:
        plot_pairs(alignment, *pair, plot)
    return alignment


@limit_blas_threads()
def align_volumes(
    context: Context, a: Volume, b: Volume, follow: Follow | None, stack_cache: StackCache | None = None
) -> Alignment:
    """To align `a` with many scans, pass the same `stack_cache`, so that `a` is read once per model."""
    (series_a, rows_a), (series_b, _) = find_stored_series(context, a), find_stored_series(context, b)
    model, stored_features = _find_common_model(context, series_a, series_b)
    if stack_cache is None or isinstance(series_a, OpenedVolume):
        stack_cache = {}
    if model.id not in stack_cache:
        stack_cache[model.id] = _load_stack(context, model, series_a, stored_features)
    (stack_a, notes_a), (stack_b, notes_b) = (
        stack_cache[model.id],
        _load_stack(context, model, series_b, stored_features),
    )
    notes = [*(f"A: {note}" for note in notes_a), *(f"B: {note}" for note in notes_b)]
    if stack_a.slice_features is None or stack_b.slice_features is None:
        notes.append("The two have no features of one kind; index them again for a finer alignment")
    correspondence = find_correspondence(
        stack_a, stack_b, _is_same_patient(context, series_a, series_b), follow
    )
    notes += _make_follow_notes(correspondence, follow) if correspondence else []
    fields: dict[str, Any] = {"source": a.source, "matched_source": b.source, "notes": tuple(notes)}
    fields["corrected"] = any(isinstance(scan, OpenedVolume) and scan.stored.corrected for scan in (a, b))
    if correspondence is None:
        name, refusal = (
            ("A", stack_a.estimate.refusal) if stack_a.estimate.refusal else ("B", stack_b.estimate.refusal)
        )
        assert refusal
        return _make_refusal(a, refusal, f"{name}: {get_refusal_message(refusal)}", fields)
    correspondence = replace(correspondence, z_mm=correspondence.z_mm[rows_a])
    matched_indices = find_nearest_slices(b.z_mm, correspondence.z_mm).tolist()
    is_matched_slice = is_covered(b.z_mm, correspondence.z_mm) & ~np.isin(matched_indices, list(b.unreadable))
    is_matched_slice[list(a.unreadable)] = False
    if not is_matched_slice.any():
        return _make_refusal(a, Reason.NOT_COVERED, NO_OVERLAP_MESSAGE, fields)
    rows = zip(
        a.z_mm.round(3).tolist(),
        a.images,
        correspondence.z_mm.round(2).tolist(),
        matched_indices,
        is_matched_slice,
        strict=True,
    )
    return Alignment(
        status="aligned",
        method=correspondence.method,
        follows=correspondence.follows,
        offset_mm=round(float((correspondence.z_mm - a.z_mm)[is_matched_slice].mean()), 2),
        matrix=_compute_matrix(a, b, correspondence, np.flatnonzero(is_matched_slice)),
        uncertainty_mm=round(correspondence.uncertainty_mm, 1),
        confidence=round(correspondence.confidence, 3),
        slices=[
            AlignedSlice(
                z_mm, image.instance_uid, matched_mm, matched_index, b.images[matched_index].instance_uid
            )
            if is_matched
            else AlignedSlice(z_mm, image.instance_uid)
            for z_mm, image, matched_mm, matched_index, is_matched in rows
        ],
        **fields,
    )


def find_stored_series(context: Context, scan: Volume) -> tuple[Volume, list[int]]:
    """Returns the stored volume that contains `scan`, or else `scan`, and the indices of its slices there.

    A whole series aligns more accurately than some of its slices, and gives every command the same match.
    """
    all_indices = list(range(len(scan)))
    if isinstance(scan, OpenedVolume) or not (context.has_database and scan.header.series_uid):
        return scan, all_indices
    with context.database.snapshot() as connection:
        candidates = volumes.list_by_series(connection, scan.header.series_uid)
    for stored in candidates:
        if stored.slice_count == len(scan) and (indexed := open_indexed_volume(context, scan)):
            return indexed, all_indices
        if stored.slice_count <= len(scan) or not _has_patient(context, stored, scan):
            continue
        series = open_volume(context, stored.id)
        indices = find_nearest_slices(series.z_mm, scan.z_mm).tolist()
        if np.allclose(series.z_mm[indices], scan.z_mm, rtol=0, atol=0.1) and all(
            image.instance_uid and image.instance_uid == series.images[index].instance_uid
            for image, index in zip(scan.images, indices, strict=True)
        ):
            return series, indices
    return scan, all_indices


def _make_follow_notes(correspondence: Correspondence, follow: Follow | None) -> list[str]:
    if follow and not correspondence.follows:
        return [f"The match does not follow {follow}: the model cannot make that out in both scans"]
    if (discrepancy_mm := correspondence.discrepancy_mm) > CLOSE_MM:
        return [f"Bone or organs lie up to {discrepancy_mm:.0f} mm from this match, which follows neither"]
    return []


def _make_refusal(a: Volume, reason: Reason, message: str, fields: dict[str, Any]) -> Alignment:
    rows = zip(a.z_mm.round(3).tolist(), a.images, strict=True)
    slices = [AlignedSlice(z_mm, image.instance_uid) for z_mm, image in rows]
    return Alignment(status="refused", reason=reason, message=message, slices=slices, **fields)


def _find_common_model(context: Context, *pair: Volume) -> tuple[StoredModel, dict[int, Features]]:
    """Returns a model whose features all stored volumes have, the default first, and those features."""
    default = context.get_model()
    stored_volumes = [volume.stored for volume in pair if isinstance(volume, OpenedVolume)]
    if not stored_volumes:
        return default, {}
    with context.database.snapshot() as connection:
        for model_id in dict.fromkeys(
            [
                default.id,
                *(stored_volume.model_id for stored_volume in stored_volumes if stored_volume.model_id),
            ]
        ):
            model = context.database_atlas.get_model_by_id(connection, model_id)
            features_by_volume = {
                stored_volume.id: raw_features.read_features(
                    connection, stored_volume.id, model.descriptor_id
                )
                for stored_volume in stored_volumes
            }
            if all(features_by_volume.values()):
                return model, {
                    volume_id: features for volume_id, features in features_by_volume.items() if features
                }
    return default, {}


def _load_stack(
    context: Context, model: StoredModel, volume: Volume, stored_features: dict[int, Features]
) -> tuple[Stack, tuple[str, ...]]:
    if isinstance(volume, OpenedVolume):
        return build_stack(model, volume.z_mm, volume.estimate, stored_features.get(volume.stored.id)), ()
    slice_indices = np.union1d(
        sample_slices(volume.z_mm, _SAMPLE_STEP_MM, _MAX_SLICES),
        model.select_required_slices(volume.z_mm, False),
    )
    inference = run_inference(context.atlas, model, volume, slice_indices)
    stack = build_stack(model, volume.z_mm, inference.prediction.estimate, inference.features)
    return stack, inference.get_notes(volume)


def build_stack(
    model: Model, volume_z_mm: Floats, estimate: PositionEstimate, features: Features | None
) -> Stack:
    if features is None:
        return Stack(volume_z_mm, estimate)
    rows = sample_slices(volume_z_mm[features.slice_indices], _SAMPLE_STEP_MM, _MAX_SLICES)
    rows = rows[np.isfinite(features.values[rows, 0])]
    indices, values = features.slice_indices[rows], features.values[rows]
    z_mm, height_mm = volume_z_mm[indices], estimate.height_mm[indices]
    centred = model.projection.subtract_mean(values).astype(np.float64)
    shared_components = model.projection.components[: min(_SHARED_COMPONENT_COUNT, centred.shape[1] // 4)]

    def select_features(part_values: np.ndarray, low_mm: float, high_mm: float) -> StackFeatures:
        is_in_range = (height_mm > low_mm) & (height_mm < high_mm)
        return StackFeatures(z_mm[is_in_range], *[part_values[is_in_range].astype(np.float64)] * 2)

    columns = model.descriptor.columns if isinstance(model.descriptor, LearnedDescriptor) else {}
    features_by_target: dict[Follow, StackFeatures] = {}
    if SPINE in columns:
        features_by_target["bone"] = select_features(values[:, columns[SPINE]], BINS_MM[0], BINS_MM[-1])
    if organ_logits := [
        values[:, organ_columns][:, :2] for name, organ_columns in columns.items() if name.startswith(ORGAN)
    ]:
        features_by_target["organs"] = select_features(np.tanh(np.hstack(organ_logits) / 2), *_ORGAN_RANGE_MM)
    slice_features = StackFeatures(z_mm, centred, centred - centred @ shared_components.T @ shared_components)
    return Stack(volume_z_mm, estimate, slice_features, features_by_target)


def _has_patient(context: Context, stored: volumes.StoredVolume, scan: Volume) -> bool:
    with suppress(PatientKeyError):
        return has_same_patient(context, stored, scan)
    return False


def _is_same_patient(context: Context, a: Volume, b: Volume) -> bool:
    if isinstance(a, OpenedVolume) and isinstance(b, OpenedVolume):
        return a.stored.patient == b.stored.patient
    for opened, scan in ((a, b), (b, a)):  # a stored header has no patient id
        if (
            isinstance(opened, OpenedVolume)
            and opened.stored.header_patient
            and _has_patient(context, opened.stored, scan)
        ):
            return True
    has_same_id = (a.header.patient_id, a.header.issuer) == (b.header.patient_id, b.header.issuer)
    has_same_study = a.header.study_uid is not None and a.header.study_uid == b.header.study_uid
    return has_same_study or (has_same_id and is_real_id(a.header.patient_id or ""))


def _compute_matrix(
    a: Volume, b: Volume, correspondence: Correspondence, covered_indices: np.ndarray
) -> list[list[float]]:
    """Fits a line to the matched z values, and adds an in-plane shift that aligns the centres."""
    z_a, z_b = a.z_mm[covered_indices], correspondence.z_mm[covered_indices]
    is_scaled = correspondence.method == "standard-body" and len(covered_indices) > 1
    matrix = np.eye(4)
    matrix[2, 2] = np.polyfit(z_a - z_a[0], z_b, 1)[0] if is_scaled else correspondence.direction
    matrix[2, 3] = np.mean(z_b - matrix[2, 2] * z_a)
    frame_uid = a.header.frame_of_reference_uid
    if frame_uid is None or frame_uid != b.header.frame_of_reference_uid:
        matrix[:2, 3] = np.subtract(b.centre_mm, a.centre_mm)
        if not any(isinstance(volume, OpenedVolume) for volume in (a, b)):
            middle = covered_indices[[len(covered_indices) // 2]]
            matrix[:2, 3] += _compute_centre_offset(
                b, find_nearest_slices(b.z_mm, correspondence.z_mm[middle])
            ) - _compute_centre_offset(a, middle)
    rounded: list[list[float]] = (matrix.round(6) + 0.0).tolist()
    return rounded


def _compute_centre_offset(volume: Volume, index: np.ndarray) -> np.ndarray:
    """Returns the (x, y) offset in mm from the image centre to the body centre."""
    (pixels,) = volume.read_grid(index.tolist())
    centre = find_body_centre(pixels)
    return (np.subtract(centre, (np.array(pixels.shape) - 1) / 2) * PIXEL_MM)[::-1] if centre else np.zeros(2)
