"""A model: a descriptor, a fitted projection, the search settings and a calibration."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctloc_db.errors import Reason, UsageError
from ctloc_db.features.descriptors import (
    Descriptor,
    get_descriptor_settings,
    get_descriptor_weights,
    make_descriptor,
)
from ctloc_db.features.learned import LOG_SIZE, SMALL_VIEW, SPINE, LearnedDescriptor
from ctloc_db.features.projection import Projection
from ctloc_db.features.spine import BINS_MM, ROW_MM
from ctloc_db.features.weighting import add_neighbour_features, check_weighting
from ctloc_db.inference.blas_threads import limit_blas_threads
from ctloc_db.prediction.neighbours import Neighbours, normalise_vectors
from ctloc_db.prediction.organ_atlas import OrganAtlas
from ctloc_db.prediction.organ_estimate import OrganQuery
from ctloc_db.prediction.padding import (
    Mask,
    Padding,
    expand_estimate,
    expand_mask,
    find_displaced_groups,
    find_repeats,
    remove_insertions,
)
from ctloc_db.prediction.position_estimate import (
    AuxiliaryOutputs,
    Calibration,
    PositionEstimate,
    estimate_slice_positions,
    estimate_volume_positions,
    make_refused_estimate,
)
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.prediction.spine_fit import SpineReader
from ctloc_db.prediction.vote import OPPOSITE_DISTANCE, Votes, compute_votes
from ctloc_db.store.rows import MAX_DIMENSIONS, DescriptorRow, Features, ModelRow

PAPER = "paper"
LEARNED = "learned"

Search = Callable[[NDArray[np.float32]], Neighbours]
"""Both stages of the search, for unit vectors."""

_NOISE_DISTANCE = 0.2
_MAX_DISPLACED_GROUPS = 2
_SETTING_RANGES = {"components": (2, MAX_DIMENSIONS), "k1": (1, 100), "k2": (1, 100), "m": (0, 100_000)}


@dataclass(frozen=True)
class Settings:
    """The defaults are the published method's."""

    components: int = 50
    k1: int = 1
    k2: int = 3
    m: int = 0
    weighting: str = "linear"
    robust: bool = False  # ctloc's additions: a weighted vote, refusal and the series fit
    starter: bool = True  # whether the starter atlas's volumes vote

    def __post_init__(self) -> None:
        for name, (low, high) in _SETTING_RANGES.items():
            if not low <= getattr(self, name) <= high:
                raise UsageError(f"{name} must be from {low} to {high}, not {getattr(self, name)}.")
        check_weighting(self.weighting)


LEARNED_SETTINGS = Settings(components=32, k2=12, robust=True)


@dataclass(frozen=True)
class Prediction:
    estimate: PositionEstimate  # of every slice
    queried_indices: NDArray[np.intp]  # the slices that were searched in the atlas
    neighbours: Neighbours  # of `queried_indices`


@dataclass(frozen=True)
class Model:
    name: str
    descriptor: Descriptor
    settings: Settings
    projection: Projection
    calibration: Calibration

    @property
    def organs(self) -> tuple[str, ...]:
        """The organs that the network was trained on. The atlas's labels add to them."""
        return tuple(self.calibration.organs_mm) if self.settings.robust else ()

    def list_organs(self, organ_atlas: OrganAtlas | None) -> list[str]:
        """The organs that the model finds with `organ_atlas`."""
        return sorted({*self.organs, *(organ_atlas.organs if organ_atlas and self.settings.robust else ())})

    def select_required_slices(self, z_mm: NDArray[np.float64], each_slice: bool) -> NDArray[np.intp]:
        is_sampled = self.settings.robust and not self.settings.m and not each_slice
        return sample_slices(z_mm) if is_sampled else np.arange(len(z_mm))

    def compute_vectors(self, features: NDArray[np.float32], each_slice: bool = False) -> NDArray[np.float32]:
        return compute_vectors(features, self.projection, self.settings, each_slice)

    @limit_blas_threads()
    def predict_positions(
        self,
        z_mm: NDArray[np.float64],
        features: Features,
        search: Search,
        each_slice: bool = False,
        organ_atlas: OrganAtlas | None = None,
    ) -> Prediction:
        """Predicts the position of every slice, from the `features` of some or all slices."""
        if self.settings.robust and not each_slice:
            return self._predict_volume(z_mm, features, search, organ_atlas)
        queried_indices, values = features.slice_indices, features.values
        vectors = self.compute_vectors(values, each_slice)
        neighbours = search(vectors)
        votes = compute_model_votes(
            values, vectors, neighbours, self.descriptor, self.projection, self.settings
        )
        if len(queried_indices) < len(z_mm):  # the archive keeps only some slices' features
            votes = Votes(
                *(
                    np.interp(z_mm, z_mm[queried_indices], getattr(votes, field.name))
                    for field in fields(votes)
                )
            )
        return Prediction(
            estimate_slice_positions(votes, self.calibration, self.settings.robust),
            queried_indices,
            neighbours,
        )

    def find_padding(self, z_mm: NDArray[np.float64], features: Features) -> Padding:
        is_blank, is_original = np.isnan(features.values[:, 0]), np.zeros(len(features.values), bool)
        for rows in find_repeats(z_mm[features.slice_indices], features.values):
            is_blank[rows[1:]] = is_original[rows[0]] = True
        is_noise = np.zeros(len(features.values), bool)
        if isinstance(self.descriptor, LearnedDescriptor):
            vectors = self.compute_vectors(features.values, each_slice=True)
            distances = get_noise_distances(vectors, self.descriptor, self.projection, self.settings)
            if (distances < 2 * _NOISE_DISTANCE).any():  # ordinary scans skip computing the reference fields
                is_noise = self.descriptor.match_uniform_fields(features.values)
        return Padding(is_blank, is_noise, is_original)

    def _predict_volume(
        self, z_mm: NDArray[np.float64], features: Features, search: Search, organ_atlas: OrganAtlas | None
    ) -> Prediction:
        """Fits the volume without its padding and its slices that are out of order."""
        if len(z_mm) == 1:
            return self._fit_samples(
                z_mm, features, self.compute_vectors(features.values), search, organ_atlas
            )[0]
        padding = self.find_padding(z_mm, features)
        # Noise is excluded only after a first fit. Otherwise a few chance votes could be accepted as a fit.
        prediction, displaced_groups = self._fit_rows(z_mm, features, search, organ_atlas, padding.is_blank)
        if prediction.estimate.refusal or not (displaced_groups or padding.is_noise.any()):
            return prediction
        if len(displaced_groups) > _MAX_DISPLACED_GROUPS:  # slices that were not sampled may be displaced too
            return replace(prediction, estimate=make_refused_estimate(len(z_mm), Reason.INCONSISTENT))
        is_displaced = np.zeros(len(features.values), bool)
        for rows in displaced_groups:
            is_displaced[rows[0] : rows[-1] + 1] = True
        prediction, _ = self._fit_rows(
            z_mm, features, search, organ_atlas, padding.is_blank | padding.is_noise | is_displaced
        )
        estimate = prediction.estimate
        displaced_indices = np.flatnonzero(expand_mask(is_displaced, features.slice_indices, len(z_mm)))
        return replace(prediction, estimate=estimate.exclude_slices(displaced_indices, Reason.INCONSISTENT))

    def _fit_rows(
        self,
        z_mm: NDArray[np.float64],
        features: Features,
        search: Search,
        organ_atlas: OrganAtlas | None,
        is_excluded: Mask,
    ) -> tuple[Prediction, list[NDArray[np.intp]]]:
        """The fit without the excluded rows of `features`, and the groups of rows that are out of order."""
        if is_excluded.all():  # the votes give the reason for the refusal
            is_excluded = ~is_excluded
        kept_indices = np.flatnonzero(~expand_mask(is_excluded, features.slice_indices, len(z_mm)))
        rows = np.flatnonzero(~is_excluded)
        indices, vectors = features.slice_indices[rows], self.compute_vectors(features.values[rows])
        fit_z_mm = remove_insertions(z_mm, kept_indices, indices, vectors)
        samples = np.unique(
            np.searchsorted(indices, kept_indices[sample_slices(fit_z_mm)]).clip(max=len(rows) - 1)
        )
        rows, queried_indices, vectors = rows[samples], indices[samples], vectors[samples]
        sampled_features = Features(np.searchsorted(kept_indices, queried_indices), features.values[rows])
        prediction, votes = self._fit_samples(fit_z_mm, sampled_features, vectors, search, organ_atlas)
        estimate = expand_estimate(prediction.estimate, z_mm, kept_indices, fit_z_mm)
        slice_estimate = estimate_slice_positions(votes, self.calibration, refuse=True)
        residual_mm = (
            slice_estimate.height_mm - (estimate.organ_based_estimate or estimate).height_mm[queried_indices]
        )
        groups = find_displaced_groups(vectors, residual_mm, slice_estimate.half_interval_mm)
        return Prediction(estimate, queried_indices, prediction.neighbours), [rows[group] for group in groups]

    def _fit_samples(
        self,
        z_mm: NDArray[np.float64],
        features: Features,
        vectors: NDArray[np.float32],
        search: Search,
        organ_atlas: OrganAtlas | None,
    ) -> tuple[Prediction, Votes]:
        """Searches for every row of `features`, whose unit vectors are `vectors`."""
        neighbours = search(vectors)
        votes = compute_model_votes(
            features.values, vectors, neighbours, self.descriptor, self.projection, self.settings
        )
        estimate = estimate_volume_positions(
            z_mm,
            features.slice_indices,
            votes,
            self.calibration,
            get_auxiliary_outputs(features.values, self.descriptor),
            OrganQuery(organ_atlas, vectors, neighbours.volume_id) if organ_atlas else None,
        )
        return Prediction(estimate, features.slice_indices, neighbours), votes

    def to_row(self) -> ModelRow:
        return ModelRow(
            self.name,
            make_descriptor_row(self.descriptor),
            asdict(self.settings),
            self.calibration.to_stored(),
            self.projection.mean,
            self.projection.components,
        )

    @staticmethod
    def from_row(row: ModelRow) -> Model:
        return Model(
            row.name,
            make_descriptor(row.descriptor.kind, row.descriptor.settings, row.descriptor.weights),
            Settings(**row.settings),
            Projection(row.mean, row.components),
            Calibration.from_stored(row.calibration),
        )


@dataclass(frozen=True)
class StoredModel(Model):
    id: int
    version: int
    descriptor_id: int


@limit_blas_threads()
def compute_vectors(
    features: NDArray[np.float32], projection: Projection, settings: Settings, each_slice: bool = False
) -> NDArray[np.float32]:
    """Unit vectors for a volume's slices in order; a row of NaN for an empty slice."""
    return normalise_vectors(
        add_neighbour_features(
            projection.project(features), 0 if each_slice else settings.m, settings.weighting
        )
    )


def compute_model_votes(
    features: NDArray[np.float32],
    vectors: NDArray[np.float32],
    neighbours: Neighbours,
    descriptor: Descriptor,
    projection: Projection,
    settings: Settings,
) -> Votes:
    """The neighbours' votes, for both inference and calibration."""
    if not (settings.robust and isinstance(descriptor, LearnedDescriptor)):
        return compute_votes(neighbours, settings.robust)
    small_view = descriptor.columns.get(SMALL_VIEW)
    votes = compute_votes(
        neighbours, True, features[:, small_view.start].astype(float) if small_view else 0.0
    )
    # Otherwise one annotated scan that is classified as noise would give its position to all noise.
    is_noise = get_noise_distances(vectors, descriptor, projection, settings) < _NOISE_DISTANCE
    return replace(votes, distance=np.where(is_noise, OPPOSITE_DISTANCE, votes.distance))


def get_noise_distances(
    vectors: NDArray[np.float32], descriptor: LearnedDescriptor, projection: Projection, settings: Settings
) -> NDArray[np.float32]:
    """Each vector's cosine distance from the vector to which the network maps non-anatomical images."""
    return np.asarray(1 - vectors @ compute_vectors(descriptor.noise_features, projection, settings)[0])


def get_auxiliary_outputs(features: NDArray[np.float32], descriptor: Descriptor) -> AuxiliaryOutputs:
    if not isinstance(descriptor, LearnedDescriptor):
        return AuxiliaryOutputs()
    columns = descriptor.columns
    return AuxiliaryOutputs(
        features[:, columns[LOG_SIZE].start].astype(float) if LOG_SIZE in columns else None,
        descriptor.read_organs(features),
        SpineReader(lambda rows: descriptor.read_spine(features[rows]), BINS_MM, ROW_MM)
        if SPINE in columns
        else None,
    )


def make_descriptor_row(descriptor: Descriptor) -> DescriptorRow:
    return DescriptorRow(
        descriptor.kind, get_descriptor_settings(descriptor), get_descriptor_weights(descriptor)
    )


def check_name(name: str, descriptor: Descriptor, settings: Settings) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        raise UsageError(
            "A model's name is up to 40 lowercase letters, digits, - and _, starting with a letter."
        )
    if name == PAPER and (descriptor.kind != "polar" or settings.robust):
        raise UsageError(f"The name {PAPER!r} is reserved for the published method; choose another.")


BOOLEAN_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def apply_setting_changes(
    descriptor: Descriptor, settings: Settings, changes: Mapping[str, Any]
) -> tuple[Descriptor, Settings]:
    """Applies changes to a descriptor's and a model's settings. Values may be unparsed strings."""
    changes = {name.replace("-", "_"): value for name, value in changes.items()}
    if (kind := changes.pop("descriptor", descriptor.kind)) != descriptor.kind:
        if kind == "learned":
            raise UsageError("A learned descriptor needs a network: start from a model that has one.")
        descriptor = make_descriptor(kind, {})
    descriptor_settings, model_settings = get_descriptor_settings(descriptor), asdict(settings)
    for name, value in changes.items():
        group = descriptor_settings if name in descriptor_settings else model_settings
        if name not in group:
            choices = ", ".join(model_settings | descriptor_settings)
            raise UsageError(f"There is no setting {name!r}; choose from descriptor, {choices}.")
        group[name] = _parse_setting(group[name], name, value)
    return replace(descriptor, **descriptor_settings), Settings(**model_settings)


def _parse_setting(current: Any, name: str, value: Any) -> Any:
    try:
        text = str(value).strip().lower()
        converted = BOOLEAN_WORDS[text] if isinstance(current, bool) else type(current)(text)
        if isinstance(converted, float) and not abs(converted) < 1e6:
            raise ValueError
    except KeyError, ValueError:
        raise UsageError(f"{value!r} is not a valid value for {name}, which is now {current!r}.") from None
    return converted
