"""Fits a new version of a model on the stored atlas."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctloc_db.catalog.context import Context
from ctloc_db.errors import CtlocError
from ctloc_db.features.descriptors import get_descriptor_weights
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.inference.model import (
    PAPER,
    Model,
    Settings,
    StoredModel,
    apply_setting_changes,
    check_name,
)
from ctloc_db.prediction.calibration import fit_calibration
from ctloc_db.prediction.position_estimate import Calibration
from ctloc_db.results import ModelInfo
from ctloc_db.store import models
from ctloc_db.workflows.models.atlas_sample import (
    MAX_SLICES,
    get_training_patients,
    list_atlas_volumes,
    load_feature_scans,
)
from ctloc_db.workflows.models.folds import (
    FeatureScan,
    assign_folds,
    fit_projection,
    group_patients_by_fold,
    predict_held_out_patients,
)
from ctloc_db.workflows.models.versions import publish_model

MIN_CALIBRATION_PATIENTS = 10
_MIN_PATIENTS = 3


def fit_model(context: Context, name: str | None, like: str | None, changes: Mapping[str, Any]) -> ModelInfo:
    """The parent is `like`, else the current version of `name`, else the published method."""
    parent = _find_parent_model(context, name, like)
    descriptor, settings = apply_setting_changes(
        parent.descriptor if parent else PolarDescriptor(), parent.settings if parent else Settings(), changes
    )
    name = name or (parent.name if parent else PAPER)
    check_name(name, descriptor, settings)
    training_patients = (
        get_training_patients(context, parent) if parent and get_descriptor_weights(descriptor) else set()
    )
    scans = load_feature_scans(context, descriptor, list_atlas_volumes(context, settings.starter), MAX_SLICES)
    if len({scan.patient for scan in scans}) < _MIN_PATIENTS:
        raise CtlocError(
            f"Fitting needs annotated scans of at least {_MIN_PATIENTS} patients (`ctloc add`). "
            "The starter atlas has no pixels, so it counts only for descriptors whose features it includes."
        )
    inherited = parent.calibration if parent and training_patients else None
    calibration = _calibrate_model(scans, settings, training_patients, inherited)
    model = Model(name, descriptor, settings, fit_projection(scans, settings.components), calibration)
    patients = {scan.patient: False for scan in scans} | dict.fromkeys(training_patients, True)
    return publish_model(context, model, "site", patients, switch=True)


def _find_parent_model(context: Context, name: str | None, like: str | None) -> StoredModel | None:
    if like:
        return context.get_model(like)
    with context.database.snapshot() as connection:
        model_id = models.find_model_id(connection, name or models.DEFAULT_MODEL_KEY)
        return context.database_atlas.get_model_by_id(connection, model_id) if model_id else None


def _calibrate_model(
    scans: Sequence[FeatureScan],
    settings: Settings,
    training_patients: set[str],
    inherited: Calibration | None,
) -> Calibration:
    """Cross-validates all but `training_patients`. Returns `inherited` if too few patients remain."""
    folds = assign_folds([scan for scan in scans if scan.patient not in training_patients])
    if inherited and len(folds) < MIN_CALIBRATION_PATIENTS:
        return inherited
    return fit_calibration(
        [
            volume
            for fold in group_patients_by_fold(folds)
            for volume in predict_held_out_patients(scans, fold, settings)
        ],
        settings.robust,
        inherited,
    )
