"""Helpers that inspect the results of `read_scans`."""

from ctloc_db.errors import RefusalError
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.volume import Skipped, Volume


def read_volumes(path):
    return [result for result in read_scans(path) if isinstance(result, Volume)]


def read_whole_grid(volume):
    return volume.read_grid(range(len(volume)))


def get_outcomes(results):
    """For each result, its number of slices if it can be read, and else its reason code."""
    outcomes = []
    for result in results:
        try:
            outcomes.append(result.reason if isinstance(result, Skipped) else len(read_whole_grid(result)))
        except RefusalError as refusal:
            outcomes.append(refusal.reason)
    return outcomes
