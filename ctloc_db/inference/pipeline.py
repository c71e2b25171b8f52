"""Volume -> working grid -> features -> vectors -> neighbours -> positions."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ctloc_db.concurrency import count_free_cores, map_in_threads
from ctloc_db.errors import Reason
from ctloc_db.features.descriptors import Descriptor
from ctloc_db.features.learned import LearnedDescriptor
from ctloc_db.imaging.concurrent_scans import is_in_files
from ctloc_db.imaging.volume import PIPELINED_CHUNK_SLICES, Volume
from ctloc_db.inference.atlas import Atlas
from ctloc_db.inference.contrast import measure_estimate
from ctloc_db.inference.model import Prediction, StoredModel
from ctloc_db.inference.warnings import describe_prediction
from ctloc_db.prediction.padding import expand_mask, get_probe_indices
from ctloc_db.prediction.series_fit import sample_slices, select_evenly_spaced_slices
from ctloc_db.store.rows import Features

_MIN_ROTATION_LENGTH_MM = 40.0  # a shorter stack could match the atlas in a wrong rotation by chance
_SPARSE_COUNT_BOUNDS = (5, 16)  # of the number of slices read from a server
_SPARSE_STRIDE = 15


@dataclass(frozen=True)
class InferenceResult:
    prediction: Prediction
    features: Features
    quarter_turns: int  # the rotation (as `np.rot90`) that was applied in addition to the header's
    hu: dict[str, int] | None = None  # what the phase is predicted from, if requested and located

    def get_notes(self, volume: Volume) -> tuple[str, ...]:
        notes = list(volume.notes)
        if volume.unreadable:
            notes.append(f"Unreadable slices ({len(volume.unreadable)}): {min(volume.unreadable.values())}")
        quarter_turns = (volume.quarter_turns + self.quarter_turns) % 4
        return *notes, *describe_prediction(self.prediction.estimate, quarter_turns).values()


def run_inference(
    atlas: Atlas,
    model: StoredModel,
    volume: Volume,
    slice_indices: NDArray[np.intp],
    each_slice: bool = False,
    *,
    measures_hu: bool = False,
) -> InferenceResult:
    """Predicts from `slice_indices`, and tries the other rotations if the header's is refused."""
    volume = volume.cache_grid()
    organ_atlas = None if each_slice else atlas.get_organ_atlas(model)
    with_spine = len(volume) > 1 and not each_slice

    def infer_rotation(quarter_turns: int) -> InferenceResult:
        rotated, search = volume.rotate_grid(quarter_turns), partial(atlas.search, model)
        features = extract_features(rotated, model.descriptor, slice_indices, with_spine)
        prediction = model.predict_positions(volume.z_mm, features, search, each_slice, organ_atlas)
        is_sampled = len(slice_indices) < len(volume)
        if is_sampled and model.settings.robust and not (each_slice or prediction.estimate.refusal):
            features = _resample_around_padding(model, rotated, features)
            if len(features.slice_indices) > len(slice_indices):
                prediction = model.predict_positions(volume.z_mm, features, search, organ_atlas=organ_atlas)
        if volume.unreadable:
            estimate = prediction.estimate.exclude_slices(list(volume.unreadable), Reason.UNREADABLE)
            prediction = replace(prediction, estimate=estimate)
        estimate, hu = prediction.estimate, None
        if measures_hu and not estimate.refusal:
            hu = measure_estimate(
                rotated.read_grid, volume.z_mm, estimate, features.slice_indices, model.settings.robust
            )
        return InferenceResult(prediction, features, quarter_turns, hu)

    header_result = infer_rotation(0)
    may_be_rotated = header_result.prediction.estimate.refusal in (Reason.UNFAMILIAR, Reason.INCONSISTENT)
    if may_be_rotated and not each_slice and _is_rotation_detectable(volume.z_mm):
        for result in map(infer_rotation, (2, 1, 3)):
            estimate = result.prediction.estimate
            located_z_mm = volume.z_mm[np.isfinite(estimate.height_mm)]  # padding is no evidence
            # With four rotations of a small view, an arm would often be accepted as a leg.
            if _is_rotation_detectable(located_z_mm) and not estimate.attributes.small_view:
                return result
    return header_result


def _is_rotation_detectable(z_mm: NDArray[np.float64]) -> bool:
    return len(z_mm) >= 5 and bool(np.ptp(z_mm) >= _MIN_ROTATION_LENGTH_MM)


def _resample_around_padding(model: StoredModel, volume: Volume, features: Features) -> Features:
    """Bisects to the borders of any padding, then adds the samples that the unpadded volume would have."""
    is_fully_sampled = np.isin(sample_slices(volume.z_mm), features.slice_indices).all()
    while True:
        indices, padding = features.slice_indices, model.find_padding(volume.z_mm, features)
        is_padding = padding.is_blank | padding.is_noise
        borders = np.flatnonzero(np.diff(is_padding | padding.is_original))
        missing_indices = np.setdiff1d((indices[borders] + indices[borders + 1]) // 2, indices)
        if not len(missing_indices) and is_fully_sampled and not is_padding.all():
            kept_indices = np.flatnonzero(~expand_mask(is_padding, indices, len(volume)))
            missing_indices = np.setdiff1d(kept_indices[sample_slices(volume.z_mm[kept_indices])], indices)
        if not len(missing_indices):
            return features
        values = np.concatenate(
            [features.values, extract_features(volume, model.descriptor, missing_indices).values]
        )
        indices, order = np.unique(np.r_[indices, missing_indices], return_index=True)
        features = Features(indices, values[order])


def run_sparse_inference(atlas: Atlas, volume: Volume, level_mm: float | None = None) -> InferenceResult:
    """Reads a sparse sample of slices from a server, and a denser sample only after a refusal.

    Both ends are probed for padding, and so is the slice nearest to the height `level_mm`.
    """
    model, volume = atlas.get_model(), volume.cache_grid()
    if volume.is_remote and model.settings.robust:
        sample_count = int(np.clip(len(volume) // _SPARSE_STRIDE, *_SPARSE_COUNT_BOUNDS))
        end_probes = np.union1d(*(get_probe_indices(volume.z_mm, end) for end in (0, len(volume) - 1)))
        for slice_indices in (
            select_evenly_spaced_slices(len(volume), sample_count),
            select_evenly_spaced_slices(len(volume), 3 * sample_count),
        ):
            inference = run_inference(atlas, model, volume, np.union1d(slice_indices, end_probes))
            if not inference.prediction.estimate.refusal:
                break
        if (
            level_mm is None
            or inference.prediction.estimate.refusal
            or _has_level(model, volume, inference, level_mm)
        ):
            return inference
    return run_inference(atlas, model, volume, model.select_required_slices(volume.z_mm, False))


def _has_level(model: StoredModel, volume: Volume, inference: InferenceResult, level_mm: float) -> bool:
    """False if the height `level_mm` may lie past an end of `volume`, or in padding."""
    estimate = inference.prediction.estimate
    distances_mm = np.abs(estimate.height_mm - level_mm)
    is_located = np.pad(np.isfinite(estimate.height_mm), 1)
    is_edge = ~(is_located[:-2] & is_located[2:])  # at an end of the volume, or beside padding
    if (distances_mm < estimate.half_interval_mm)[is_edge].any():
        return False
    probes = get_probe_indices(volume.z_mm, int(np.nanargmin(distances_mm)))
    features = extract_features(volume.rotate_grid(inference.quarter_turns), model.descriptor, probes)
    padding = model.find_padding(volume.z_mm, features)
    return not (padding.is_blank | padding.is_noise).any()


def extract_features(
    volume: Volume, descriptor: Descriptor, slice_indices: NDArray[np.intp], with_spine: bool = True
) -> Features:
    """Only the fit of a volume uses the features of the spine."""
    extract_chunk = descriptor.extract_features
    if not with_spine and isinstance(descriptor, LearnedDescriptor):
        extract_chunk = partial(descriptor.extract_features, with_spine=False)
    if not (volume.contents and is_in_files(volume)):  # each read may be a request, or a pass over a file
        chunks = volume.iter_chunks(slice_indices.tolist())
        return Features(slice_indices, np.concatenate(list(map(extract_chunk, chunks))))
    # Other threads describe small chunks while this one reads. Each chunk is spread over the whole volume,
    # because the first one must show that the values are HU.
    chunk_count = math.ceil(len(slice_indices) / PIPELINED_CHUNK_SLICES)
    chunk_rows = [np.arange(start, len(slice_indices), chunk_count) for start in range(chunk_count)]
    chunks = (volume.read_grid(slice_indices[rows].tolist()) for rows in chunk_rows)
    values = np.concatenate(list(map_in_threads(extract_chunk, chunks, count_free_cores())))
    return Features(slice_indices, values[np.concatenate(chunk_rows).argsort()])
