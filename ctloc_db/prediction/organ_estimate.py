"""Combines the scale, the vote and the network into one estimate of each organ's ends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ctloc_db.prediction.organ_atlas import (
    INWARD_SIGNS,
    NO_ESTIMATE,
    EndEstimates,
    OrganAtlas,
    OrganPrior,
    Voter,
    estimate_prior,
    interpolate_with_unit_slope,
    stack_estimates,
)
from ctloc_db.prediction.organ_vote import OrganVote
from ctloc_db.prediction.series_fit import SDS_FOR_90_PERCENT, Floats

_MAX_DISPLACEMENT_MM = 70.0  # an organ whose usual heights lie further outside the scan is not in it
_MAX_OBSERVED_DISTANCE_MM = 10.0  # of an end outside the scan
_SOURCE_CORRELATION = 0.5
_DISAGREEMENT_WEIGHT = 0.5
_MAX_HELD_OUT_PEOPLE = 16
_LABELLED_HEIGHT_SD_MM = 4.0
_DEFAULT_SCALE_WEIGHT = 4.0  # in people
_NO_PRIOR = OrganPrior(**vars(NO_ESTIMATE), length_sd_mm=np.inf)


@dataclass(frozen=True)
class OrganQuery:
    """What the vote needs to know about a volume's sampled slices."""

    atlas: OrganAtlas
    vectors: NDArray[np.float32]
    neighbour_ids: NDArray[np.int64]  # (slice, neighbour): the volumes that voted for its position

    def __getitem__(self, rows: NDArray[np.intp]) -> OrganQuery:
        return replace(self, vectors=self.vectors[rows], neighbour_ids=self.neighbour_ids[rows])


@dataclass(frozen=True)
class LocatedSlices:
    """A volume's recognised slices. z rises cranially."""

    z_mm: Floats
    height_mm: Floats
    sd_mm: Floats

    def locate_ends(self, heights: EndEstimates) -> EndEstimates:
        return EndEstimates(
            interpolate_with_unit_slope(heights.mean_mm, self.height_mm, self.z_mm),
            np.hypot(heights.sd_mm, np.interp(heights.mean_mm, self.height_mm, self.sd_mm)),
        )

    def may_contain(self, prior: OrganPrior) -> bool:
        low_mm, high_mm = prior.mean_mm.tolist()
        return bool(max(low_mm - self.height_mm[-1], self.height_mm[0] - high_mm) < _MAX_DISPLACEMENT_MM)


def estimate_organ_ends(
    slices: LocatedSlices, query: OrganQuery | None, organs: Sequence[str], network: EndEstimates
) -> EndEstimates:
    """A row for each of `organs`, like the `network`'s estimates."""
    if not query:
        return network
    sources = [network]
    if len(slices.z_mm) > 1:  # the vote would double the cost of a lone slice, which contains no whole organ
        vote = OrganVote(slices.z_mm, query.vectors)
        all_voters = [*query.atlas.voters, *query.atlas.load_similar_voters(query.neighbour_ids)]
        votes = [
            vote.estimate_ends(
                [voter for voter in all_voters if organ in voter.ends_mm],
                organ,
                slices.locate_ends(query.atlas.priors[organ]).mean_mm,
            )
            if organ in query.atlas.priors
            else NO_ESTIMATE
            for organ in organs
        ]
        sources.append(stack_estimates(votes))
    return _combine_with_priors(
        slices, [query.atlas.priors.get(organ, _NO_PRIOR) for organ in organs], sources
    )


def _combine_with_priors(
    slices: LocatedSlices, priors: Sequence[OrganPrior], sources: Sequence[EndEstimates]
) -> EndEstimates:
    """Each of `sources` has a row for each of `priors`."""
    expected = slices.locate_ends(stack_estimates(priors))
    ends = combine_estimates([expected, *sources])
    # With both ends in view, the organ's usual length corrects the less certain one.
    is_in_view = (INWARD_SIGNS * (slices.z_mm[[0, -1]] - ends.mean_mm)).max(1) <= _MAX_OBSERVED_DISTANCE_MM
    variance, length_variance = ends.sd_mm**2, [prior.length_sd_mm**2 for prior in priors]
    excess_mm = (expected.mean_mm - ends.mean_mm) @ INWARD_SIGNS
    gain = is_in_view * excess_mm / (variance.sum(1) + length_variance)
    return EndEstimates(ends.mean_mm + INWARD_SIGNS * gain[:, None] * variance, ends.sd_mm)


def combine_estimates(estimates: Sequence[EndEstimates]) -> EndEstimates:
    """The inverse-variance mean. Its SD allows for correlated errors, and grows with any disagreement."""
    stacked = stack_estimates(estimates)
    means_mm, inverse_sds = stacked.mean_mm, 1 / stacked.sd_mm
    precision = (inverse_sds**2).sum(0)
    weights = inverse_sds**2 / precision
    mean_mm = (weights * means_mm).sum(0)
    variance = (1 - _SOURCE_CORRELATION) / precision + _SOURCE_CORRELATION * (
        inverse_sds.sum(0) / precision
    ) ** 2
    disagreement = (weights * (means_mm - mean_mm) ** 2).sum(0)
    return EndEstimates(mean_mm, np.sqrt(variance + _DISAGREEMENT_WEIGHT * disagreement))


def measure_held_out_errors(atlas: OrganAtlas, organ: str) -> tuple[Floats, Floats]:
    """The absolute errors and the SDs of labelled people's ends, each estimated from the other people.

    Both arrays are (person, end), with NaN where an end cannot be tested.
    """
    if organ not in atlas.held_out_errors:
        voters = atlas.voters_by_organ[organ]
        # One volume for each person, preferring those with both ends.
        sorted_voters = sorted(voters, key=lambda voter: int(np.isfinite(voter.ends_mm[organ]).sum()))
        held_out = list({voter.patient: voter for voter in sorted_voters}.values())[-_MAX_HELD_OUT_PEOPLE:]
        results = [_test_voter(atlas, voter, organ) for voter in held_out if len(held_out) > 1]
        errors_mm, sds_mm = np.reshape(results, (-1, 2, 2)).swapaxes(0, 1)
        atlas.held_out_errors[organ] = errors_mm, sds_mm
    return atlas.held_out_errors[organ]


def _test_voter(atlas: OrganAtlas, held_out: Voter, organ: str) -> tuple[Floats, Floats]:
    others = [voter for voter in atlas.voters_by_organ[organ] if voter.patient != held_out.patient]
    slices = LocatedSlices(
        held_out.z_mm, held_out.height_mm, np.full(len(held_out.z_mm), _LABELLED_HEIGHT_SD_MM)
    )
    vote = atlas.held_out_votes.setdefault(id(held_out), OrganVote(held_out.z_mm, held_out.vectors))
    prior = estimate_prior(others, organ)
    votes = stack_estimates([vote.estimate_ends(others, organ, slices.locate_ends(prior).mean_mm)])
    ends = _combine_with_priors(slices, [prior], [votes])
    is_labelled = np.isfinite(np.array([voter.ends_mm[organ] for voter in others])).any(0)
    return np.where(is_labelled, np.abs(ends.mean_mm[0] - held_out.ends_mm[organ]), np.nan), ends.sd_mm[0]


def compute_interval_scales(atlas: OrganAtlas, organ: str) -> Floats:
    """The half interval per SD of both ends, for an organ that the model has no calibration for."""
    errors_mm, sds_mm = measure_held_out_errors(atlas, organ)
    squares = (errors_mm / sds_mm) ** 2
    variance = (_DEFAULT_SCALE_WEIGHT + np.nansum(squares, 0)) / (
        _DEFAULT_SCALE_WEIGHT + np.isfinite(squares).sum(0)
    )
    return np.asarray(SDS_FOR_90_PERCENT * np.sqrt(variance))
