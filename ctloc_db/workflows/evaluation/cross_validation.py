"""Cross-validation by patient. No component that predicts a fold's positions is fitted on that fold."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ctloc_db.features.descriptors import Descriptor, get_descriptor_weights
from ctloc_db.features.projection import Projection
from ctloc_db.inference.model import Model
from ctloc_db.prediction.calibration import fit_calibration
from ctloc_db.prediction.position_estimate import Calibration
from ctloc_db.store.runs import Predictions, RunVolume
from ctloc_db.workflows.evaluation.cohort import Subject
from ctloc_db.workflows.evaluation.plan import Variant
from ctloc_db.workflows.evaluation.scoring import score_subject
from ctloc_db.workflows.models.atlas_sample import PixelScan
from ctloc_db.workflows.models.folds import FOLD_COUNT, FeatureScan, FittedAtlas, assign_folds, fit_projection
from ctloc_db.workflows.models.small_views import simulate_small_views

Trainer = Callable[[Sequence[PixelScan]], Descriptor]


class CrossValidation:
    """Caches folds, networks, features and projections across variants."""

    def __init__(
        self,
        subjects: Sequence[Subject],
        atlas_only_patients: set[str],
        fold_count: int,
        max_components: int,
        trainer: Trainer | None = None,
        inherited_calibration: Calibration | None = None,
    ) -> None:
        """Patients in `atlas_only_patients` are in every fold's atlas and are never scored.

        For a stored network, values that the folds cannot calibrate, such as those for small views,
        come from `inherited_calibration`.
        """
        self._inherited_calibration = inherited_calibration
        self._subjects, self._max_components, self._trainer = subjects, max_components, trainer
        self._fold_by_patient = assign_folds(
            [subject for subject in subjects if subject.patient not in atlas_only_patients], fold_count
        )
        self.folds = range(max(self._fold_by_patient.values()) + 1)
        self._networks: dict[int, Descriptor] = {}
        self._projections: dict[tuple[int, Descriptor], Projection] = {}
        self._views: dict[tuple[int, Descriptor], list[FeatureScan]] = {}

    @property
    def volumes(self) -> list[RunVolume]:
        return [
            replace(subject.record, fold=self._fold_by_patient.get(subject.patient))
            for subject in self._subjects
        ]

    def predict_folds(self, variant: Variant, contexts: Sequence[str]) -> list[Predictions]:
        calibrations = self._fit_calibrations(variant, each_slice=list(contexts) == ["slice"])
        predictions: list[Predictions] = []
        for fold in self.folds:
            descriptor, atlas = self._fit_atlas(fold, variant)
            model = Model(
                "fold", descriptor, variant.settings, atlas.projection, calibrations[fold % FOLD_COUNT]
            )
            for subject in self._list_fold_subjects(fold):
                predictions += score_subject(model, atlas.search, atlas.organ_atlas, subject, contexts)
        return predictions

    def _fit_calibrations(self, variant: Variant, each_slice: bool) -> list[Calibration]:
        """Fits each fold's calibration on the other folds' errors, grouping folds modulo `FOLD_COUNT`."""
        held_out = []
        for fold in self.folds:
            descriptor, atlas = self._fit_atlas(fold, variant)
            subjects = self._list_fold_subjects(fold)
            if (fold, descriptor) not in self._views:
                pixel_scans = [subject.to_pixel_scan() for subject in subjects if subject.grid is not None]
                self._views[fold, descriptor] = simulate_small_views(pixel_scans, descriptor)
            scans = [subject.to_feature_scan(descriptor) for subject in subjects] + self._views[
                fold, descriptor
            ]
            held_out += [(fold % FOLD_COUNT, atlas.predict_held_out(scan)) for scan in scans]
        base_calibration = (
            self._inherited_calibration
            if get_descriptor_weights(variant.descriptor) and variant.settings.robust
            else None
        )
        return [
            fit_calibration(
                [volume for group, volume in held_out if group != excluded_group],
                variant.settings.robust,
                base_calibration,
                each_slice=each_slice,
            )
            for excluded_group in self.folds[:FOLD_COUNT]
        ]

    def _fit_atlas(self, fold: int, variant: Variant) -> tuple[Descriptor, FittedAtlas]:
        """Not cached, because the atlases of all folds would need O(patients x slices) memory."""
        atlas_subjects = [
            subject for subject in self._subjects if self._fold_by_patient.get(subject.patient) != fold
        ]
        descriptor = variant.descriptor
        if self._trainer and get_descriptor_weights(descriptor) is not None:
            if fold not in self._networks:
                self._networks[fold] = self._trainer([subject.to_pixel_scan() for subject in atlas_subjects])
            descriptor = self._networks[fold]
        scans = [subject.to_feature_scan(descriptor) for subject in atlas_subjects]
        if (fold, descriptor) not in self._projections:
            self._projections[fold, descriptor] = fit_projection(scans, self._max_components)
        full_projection = self._projections[fold, descriptor]
        projection = replace(
            full_projection, components=full_projection.components[: variant.settings.components]
        )
        return descriptor, FittedAtlas(scans, variant.settings, projection)

    def _list_fold_subjects(self, fold: int) -> list[Subject]:
        return [subject for subject in self._subjects if self._fold_by_patient.get(subject.patient) == fold]
