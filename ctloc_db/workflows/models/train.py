"""Trains a network on the local atlas, and compares it with the old model on held-out patients."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctloc_db.anatomy.regions import format_range
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.context import Context
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.features.descriptors import get_descriptor_weights
from ctloc_db.features.learned import LearnedDescriptor
from ctloc_db.inference.model import (
    LEARNED,
    LEARNED_SETTINGS,
    Model,
    StoredModel,
    check_name,
    make_descriptor_row,
)
from ctloc_db.prediction.calibration import HeldOutVolume, fit_calibration
from ctloc_db.prediction.position_estimate import REGION_SCALE_FIELDS, Calibration, estimate_slice_positions
from ctloc_db.results import Score, Training
from ctloc_db.store import grids, models, raw_features
from ctloc_db.workflows.models.atlas_sample import (
    MAX_SLICES,
    get_training_patients,
    list_atlas_volumes,
    load_feature_scans,
    load_pixel_scans,
)
from ctloc_db.workflows.models.folds import (
    FeatureScan,
    assign_folds,
    fit_projection,
    group_patients_by_fold,
    predict_held_out_patients,
)
from ctloc_db.workflows.models.network_cache import FINE_TUNING_STEPS, TRAINING_STEPS, train_descriptor
from ctloc_db.workflows.models.small_views import simulate_small_views
from ctloc_db.workflows.models.versions import publish_model

_MIN_PATIENTS = 5


def train_model(
    context: Context,
    name: str = LEARNED,
    *,
    like: str | None = None,
    steps: int | None = None,
    from_scratch: bool = False,
) -> Training:
    check_name(name, LearnedDescriptor(b""), LEARNED_SETTINGS)
    if steps is not None and not 1 <= steps <= 1_000_000:
        raise UsageError(f"`steps` must be from 1 to 1,000,000, not {steps}.")
    old_model = context.get_model(like) if like or context.database_atlas.has_model() else None
    start_from = get_descriptor_weights(old_model.descriptor) if old_model and not from_scratch else None
    settings = (
        old_model.settings if old_model and get_descriptor_weights(old_model.descriptor) else LEARNED_SETTINGS
    )
    old_training_patients = get_training_patients(context, old_model) if old_model else set()

    scans = load_pixel_scans(context, MAX_SLICES)
    folds = group_patients_by_fold(
        assign_folds([scan for scan in scans if scan.patient not in old_training_patients])
    )
    if len(folds) < _MIN_PATIENTS:
        raise CtlocError(
            f"Training needs annotated scans of at least {_MIN_PATIENTS} patients that the old "
            "network has not seen; add them with `ctloc add`."
        )
    held_out_patients = folds[len(folds) // 2]
    training_scans = [scan for scan in scans if scan.patient not in held_out_patients]
    steps = steps or (FINE_TUNING_STEPS if start_from else TRAINING_STEPS)
    descriptor = train_descriptor(
        training_scans, steps, context.progress, start_from=start_from, fine_tune=bool(start_from)
    )
    parent = old_model if start_from else None
    migrated_scans = _migrate_features(context, parent, descriptor) if parent else []

    feature_scans = [scan.to_feature_scan(descriptor) for scan in scans]
    atlas_scans = feature_scans + [scan for scan in migrated_scans if scan.patient not in held_out_patients]
    views = simulate_small_views([scan for scan in scans if scan.patient in held_out_patients], descriptor)
    held_out_volumes = predict_held_out_patients(atlas_scans + views, held_out_patients, settings)
    calibration = fit_calibration(held_out_volumes, settings.robust, parent.calibration if parent else None)
    if parent:
        calibration = _widen_calibration(calibration, parent.calibration)
    model = Model(name, descriptor, settings, fit_projection(atlas_scans, settings.components), calibration)
    patients = (
        {scan.patient: False for scan in migrated_scans}
        | {scan.patient: scan.patient not in held_out_patients for scan in scans}
        | dict.fromkeys(old_training_patients if start_from else (), True)
    )
    info = publish_model(context, model, "site", patients, switch=False)

    true_positions = [scan.position for scan in feature_scans if scan.patient in held_out_patients]
    heights_mm = np.concatenate([scan.position for scan in atlas_scans]) * BODY_HEIGHT_MM
    return Training(
        info,
        format_range(np.nanmin(heights_mm), np.nanmax(heights_mm)),
        len(held_out_patients),
        _score_model(
            f"{name}@{info.version}", model, held_out_volumes[: len(true_positions)], true_positions
        ),
        _score_old_model(context, old_model, held_out_patients) if old_model else None,
    )


def _migrate_features(
    context: Context, old_model: StoredModel, descriptor: LearnedDescriptor
) -> list[FeatureScan]:
    """Copies the features of volumes without pixels, since fine-tuning preserves the feature space."""
    volumes = list_atlas_volumes(context, old_model.settings.starter)
    with context.database.snapshot() as connection:
        volumes = [volume for volume in volumes if not grids.has_grid(connection, volume.id)]
    with context.database.transaction() as connection:
        descriptor_id = models.insert_descriptor(connection, make_descriptor_row(descriptor))
    for volume in volumes:
        with context.database.transaction() as connection:
            if features := raw_features.read_features(connection, volume.id, old_model.descriptor_id):
                # Training may add a spine network, whose columns are last. An empty slice stays NaN.
                added = np.repeat(0 * features.values[:, :1], descriptor.size - features.values.shape[1], 1)
                features = replace(features, values=np.hstack([features.values, added]))
                raw_features.write_features(connection, volume.id, descriptor_id, features)
    return load_feature_scans(context, descriptor, volumes)


def _widen_calibration(new: Calibration, old: Calibration) -> Calibration:
    """Keeps intervals at least as wide as in `old`: local patients may be easy and cover few regions."""
    width_fields = ("base_mm", "per_spread", "per_distance_mm", "series_scale")
    changes = {name: max(getattr(new, name), getattr(old, name)) for name in width_fields}
    for name in REGION_SCALE_FIELDS:
        if (new_scales := getattr(new, name)) and (old_scales := getattr(old, name)):
            resampled = np.interp(new.get_scale_heights_mm(), old.get_scale_heights_mm(), old_scales)
            changes[name] = tuple(np.maximum(new_scales, resampled).tolist())
    return replace(
        new,
        **changes,
        furthest=old.furthest,
        others={
            kind: _widen_calibration(other, old.others.get(kind, other)) for kind, other in new.others.items()
        },
    )


def _score_old_model(context: Context, old_model: StoredModel, held_out_patients: set[str]) -> Score:
    atlas_volumes = list_atlas_volumes(context, old_model.settings.starter)
    held_out_scans = load_feature_scans(
        context,
        old_model.descriptor,
        [volume for volume in atlas_volumes if volume.patient in held_out_patients],
    )
    atlas_scans = load_feature_scans(
        context,
        old_model.descriptor,
        [volume for volume in atlas_volumes if volume.patient not in held_out_patients],
        MAX_SLICES,
    )
    return _score_model(
        f"{old_model.name}@{old_model.version}",
        old_model,
        predict_held_out_patients(atlas_scans + held_out_scans, held_out_patients, old_model.settings),
        [scan.position for scan in held_out_scans],
    )


def _score_model(
    label: str, model: Model, held_out_volumes: Sequence[HeldOutVolume], true_positions: Sequence[np.ndarray]
) -> Score:
    true_mm = np.concatenate(true_positions) * BODY_HEIGHT_MM
    predicted_mm = np.concatenate(
        [
            estimate_slice_positions(volume.votes, model.calibration, model.settings.robust).height_mm
            for volume in held_out_volumes
        ]
    )
    errors = np.abs(predicted_mm - true_mm)[np.isfinite(true_mm)]
    finite_errors = errors[np.isfinite(errors)]
    if not len(finite_errors):
        return Score(label, np.nan, np.nan, 1.0)
    return Score(
        label,
        float(finite_errors.mean()),
        float((finite_errors > 50).mean()),
        1 - len(finite_errors) / len(errors),
    )
