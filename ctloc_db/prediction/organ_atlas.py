"""The atlas volumes that have organ labels, and the height of each organ's ends on the scale."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.organs import OrganLabels
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.prediction.series_fit import Floats

if TYPE_CHECKING:
    from ctloc_db.prediction.organ_vote import OrganVote

INWARD_SIGNS = np.array([1, -1])  # for the lower and the upper end
MAX_VOTING_SLICES = 160  # of one volume; a longer volume votes with every nth slice

# These two limits bound the vote's cost.
_MAX_RECENT_VOLUMES = 64  # for each organ and each combination of labelled ends
_MAX_SIMILAR_VOLUMES = 24
# The SD of an end's height between people, before any is measured: breathing moves the trunk's organs,
# whereas the skull fixes the head's.
_DEFAULT_SD_CURVE = (1380.0, 1560.0), (20.0, 7.0)
_DEFAULT_LENGTH_VARIATION = 0.2
_DEFAULT_SD_WEIGHT = 3.0  # in people
_UNLABELLED_SD_MM = 300.0


@dataclass(frozen=True)
class EndEstimates:
    """Estimates of the lower and upper end, of one organ or in a row for each of several."""

    mean_mm: Floats
    sd_mm: Floats  # infinite for an end without an estimate


NO_ESTIMATE = EndEstimates(np.zeros(2), np.full(2, np.inf))


def stack_estimates(estimates: Sequence[EndEstimates]) -> EndEstimates:
    return EndEstimates(
        np.array([estimate.mean_mm for estimate in estimates]),
        np.array([estimate.sd_mm for estimate in estimates]),
    )


@dataclass(frozen=True)
class OrganPrior(EndEstimates):
    """The heights of an organ's ends in a new person."""

    length_sd_mm: float


@dataclass(frozen=True)
class VolumeSlices:
    """The voting slices of an atlas volume, in ascending z."""

    z_mm: Floats
    height_mm: Floats  # NaN for a slice without a position
    vectors: NDArray[np.float32]

    @staticmethod
    def sample(z_mm: Floats, position: Floats, vectors: NDArray[np.float32]) -> VolumeSlices:
        """Takes all of a volume's slices, and keeps the same ones as the store's query."""
        rows = np.arange(0, len(z_mm), 1 + len(z_mm) // MAX_VOTING_SLICES)
        return VolumeSlices(z_mm[rows], position[rows] * BODY_HEIGHT_MM, vectors[rows])


@dataclass(frozen=True)
class VolumeLabels:
    patient: Hashable
    organs: OrganLabels


@dataclass(frozen=True)
class Voter(VolumeSlices):
    """A labelled volume whose z rises cranially."""

    patient: Hashable
    ends_mm: Mapping[str, Floats]  # NaN for an end outside the volume
    end_heights_mm: Mapping[str, Floats]


SliceLoader = Callable[[Sequence[int]], Mapping[int, VolumeSlices]]


class OrganAtlas:
    """The newest volumes vote for every scan, and older ones for the scans that they resemble."""

    def __init__(
        self, labels: Mapping[int, VolumeLabels], load_slices: SliceLoader, digest: int | None = None
    ) -> None:
        """`labels` is keyed by volume id. `digest` changes whenever a database's labels do."""
        self.digest, self.labels, self.load_slices = digest, labels, load_slices
        counts = Counter[tuple[str, bool, bool]]()
        self._recent_ids = set()
        for volume_id in sorted(labels, reverse=True):
            for organ, label in labels[volume_id].organs.items():
                key = organ, label.low_z_mm is None, label.high_z_mm is None
                counts[key] += 1
                if counts[key] <= _MAX_RECENT_VOLUMES:
                    self._recent_ids.add(volume_id)
        self.voters = self._load_voters(self._recent_ids)
        self.voters_by_organ: dict[str, list[Voter]] = defaultdict(list)
        for voter in self.voters:
            for organ in voter.ends_mm:
                self.voters_by_organ[organ].append(voter)
        self.organs = tuple(sorted(self.voters_by_organ))
        # The caches of `measure_held_out_errors`: its results by organ, and its searches by `id` of a voter.
        self.held_out_errors: dict[str, tuple[Floats, Floats]] = {}
        self.held_out_votes: dict[int, OrganVote] = {}

    @cached_property
    def priors(self) -> dict[str, OrganPrior]:
        return {organ: estimate_prior(self.voters_by_organ[organ], organ) for organ in self.organs}

    def count_people(self, organ: str) -> int:
        return len({volume.patient for volume in self.labels.values() if organ in volume.organs})

    def load_similar_voters(self, neighbour_ids: NDArray[np.int64]) -> list[Voter]:
        """The labelled volumes outside `voters` that are most frequent in `neighbour_ids`."""
        if len(self.labels) == len(self._recent_ids):
            return []
        counts = Counter(
            volume_id
            for volume_id in neighbour_ids.ravel().tolist()
            if volume_id in self.labels and volume_id not in self._recent_ids
        )
        return self._load_voters(dict(counts.most_common(_MAX_SIMILAR_VOLUMES)))

    def _load_voters(self, volume_ids: Iterable[int]) -> list[Voter]:
        sorted_ids = sorted(volume_ids)
        slices_by_volume = self.load_slices(sorted_ids) if sorted_ids else {}
        voters = (
            _make_voter(slices, self.labels[volume_id]) for volume_id, slices in slices_by_volume.items()
        )
        return [voter for voter in voters if voter]


def _make_voter(slices: VolumeSlices, labels: VolumeLabels) -> Voter | None:
    """None if no slice has both a vector and a position."""
    rows = np.flatnonzero(np.isfinite(slices.height_mm) & np.isfinite(slices.vectors[:, 0]))
    if not len(rows):
        return None
    direction = -1 if slices.height_mm[rows[0]] > slices.height_mm[rows[-1]] else 1
    rows = rows[::direction]
    z_mm, height_mm = direction * slices.z_mm[rows], slices.height_mm[rows]
    labels_mm = np.array([(label.low_z_mm, label.high_z_mm) for label in labels.organs.values()], float)
    labels_mm = direction * labels_mm[:, ::direction]
    ends_mm, end_heights_mm = (
        dict(zip(labels.organs, values, strict=True))
        for values in (labels_mm, interpolate_with_unit_slope(labels_mm, z_mm, height_mm))
    )
    return Voter(z_mm, height_mm, slices.vectors[rows], labels.patient, ends_mm, end_heights_mm)


def interpolate_with_unit_slope(query: Floats, known_x: Floats, known_y: Floats) -> Floats:
    """Interpolates between z and height, and extrapolates at 1 mm per mm."""
    return np.asarray(query + np.interp(query, known_x, known_y - known_x))


def compute_person_weights(patients: Sequence[Hashable]) -> Floats:
    """Weights that sum to 1 for each patient."""
    counts = Counter(patients)
    return np.array([1 / counts[patient] for patient in patients])


def estimate_prior(voters: Sequence[Voter], organ: str) -> OrganPrior:
    heights_mm = np.array([voter.end_heights_mm[organ] for voter in voters])
    patients = [voter.patient for voter in voters]
    mean_mm, sd_mm = np.empty(2), np.empty(2)
    for end in (0, 1):
        mean_mm[end], sd_mm[end] = _predict_value(
            heights_mm[:, end], patients, lambda height_mm: float(np.interp(height_mm, *_DEFAULT_SD_CURVE))
        )
        if np.isnan(mean_mm[end]):  # the end lies beyond every labelled volume
            mean_mm[end] = (min, max)[end](voter.height_mm[-end] for voter in voters)
    _, length_sd_mm = _predict_value(
        heights_mm[:, 1] - heights_mm[:, 0], patients, lambda length_mm: _DEFAULT_LENGTH_VARIATION * length_mm
    )
    return OrganPrior(mean_mm, sd_mm, length_sd_mm)


def _predict_value(
    values_mm: Floats, patients: Sequence[Hashable], get_default_sd_mm: Callable[[float], float]
) -> tuple[float, float]:
    """The mean and SD for a new person, including the uncertainty of a mean of few. Ignores NaN."""
    if not len(rows := np.flatnonzero(np.isfinite(values_mm))):
        return np.nan, _UNLABELLED_SD_MM
    weights = compute_person_weights([patients[row] for row in rows.tolist()])
    person_count = weights.sum()
    mean_mm = float(weights @ values_mm[rows] / person_count)
    squares = (
        weights @ (values_mm[rows] - mean_mm) ** 2 + _DEFAULT_SD_WEIGHT * get_default_sd_mm(mean_mm) ** 2
    )
    return mean_mm, float(np.sqrt(squares / (_DEFAULT_SD_WEIGHT + person_count - 1) * (1 + 1 / person_count)))
