"""Estimates an organ's ends from the nearest slices of the volumes that have a label for it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ctloc_db.prediction.organ_atlas import EndEstimates, Voter, compute_person_weights
from ctloc_db.prediction.series_fit import Floats

_MAX_EXTRAPOLATION_MM = 80.0  # an end that is expected further outside the scan gets no vote
_WINDOW_SDS_MM = (30.0, 15.0)  # of the query slices around the last estimate, for each iteration
_DISTANCE_OFFSET, _DISTANCE_EXPONENT = 0.01, 2.0
_BASE_SD_MM, _SD_PER_SPREAD, _SINGLE_PERSON_SD_MM = 4.0, 0.8, 18.0


class OrganVote:
    """Runs stage one at most once for each voter, and shares it among all organs."""

    def __init__(self, z_mm: Floats, vectors: NDArray[np.float32]) -> None:
        self._z_mm, self._vectors = z_mm, vectors
        self._matches: dict[int, NDArray[np.float32]] = {}

    def estimate_ends(self, voters: Sequence[Voter], organ: str, expected_mm: Floats) -> EndEstimates:
        """`expected_mm` is the z of both ends at which the search starts."""
        mean_mm, sd_mm = expected_mm.copy(), np.full(2, np.inf)
        labels_mm = np.array([voter.ends_mm[organ] for voter in voters])
        for end in (0, 1):
            rows = np.flatnonzero(np.isfinite(labels_mm[:, end])).tolist()
            if rows and np.abs(self._z_mm - expected_mm[end]).min() < _MAX_EXTRAPOLATION_MM:
                mean_mm[end], sd_mm[end] = self._estimate_end(
                    [voters[row] for row in rows], labels_mm[rows, end], expected_mm[end]
                )
        return EndEstimates(mean_mm, sd_mm)

    def _estimate_end(self, voters: Sequence[Voter], labels_mm: Floats, end_mm: float) -> tuple[float, float]:
        """A neighbour's distance from its own volume's end estimates the query slice's."""
        shift_mm, similarity = np.array([self._match_slices(voter) for voter in voters]).swapaxes(0, 1)
        person_weights = compute_person_weights([voter.patient for voter in voters])
        for window_sd_mm in _WINDOW_SDS_MM:
            exponents = 0.5 * ((self._z_mm - end_mm) / window_sd_mm) ** 2
            slice_weights = np.exp(exponents.min() - exponents)
            columns = np.flatnonzero(slice_weights > 0.1)
            weights = similarity[:, columns] * person_weights[:, None]
            weights = (weights * (slice_weights[columns] / weights.sum(0))).ravel()
            votes_mm = (shift_mm[:, columns] + labels_mm[:, None]).ravel()
            end_mm = _compute_weighted_median(votes_mm, weights)
        spread_mm = weights @ np.abs(votes_mm - end_mm) / weights.sum()
        variance = _BASE_SD_MM**2 + (_SD_PER_SPREAD * spread_mm) ** 2
        return end_mm, float(np.sqrt(variance + _SINGLE_PERSON_SD_MM**2 / person_weights.sum()))

    def _match_slices(self, voter: Voter) -> NDArray[np.float32]:
        """Two rows: each query slice's z minus that of its nearest slice in `voter`, and the weight."""
        if (match := self._matches.get(id(voter))) is None:
            cosines = self._vectors @ voter.vectors.T
            rows = cosines.argmax(1)
            distances = 1 + _DISTANCE_OFFSET - cosines[np.arange(len(rows)), rows]
            match = self._matches[id(voter)] = np.array(
                [self._z_mm - voter.z_mm[rows], distances**-_DISTANCE_EXPONENT], np.float32
            )
        return match


def _compute_weighted_median(values: Floats, weights: Floats) -> float:
    order = values.argsort()
    cumulative_weights = weights[order].cumsum()
    return float(values[order[np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)]])
