"""Tests a stored model, with its stored atlas and calibration, on external scans."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ctloc_db.catalog.context import Context
from ctloc_db.inference.model import StoredModel
from ctloc_db.prediction.neighbours import Neighbours
from ctloc_db.store import models, runs
from ctloc_db.store.runs import Predictions, RunVolume
from ctloc_db.workflows.evaluation.cohort import Subject, make_run_volume
from ctloc_db.workflows.evaluation.scoring import score_subject
from ctloc_db.workflows.models.atlas_sample import list_atlas_volumes


def get_known_patients(context: Context, model: StoredModel) -> set[str]:
    """Returns the patients that `model` was trained or fitted on, and the patients in its atlas."""
    with context.database.snapshot() as connection:
        return set(models.get_model_patients(connection, model.id)) | runs.get_voting_patients(
            connection, model.id
        )


def predict_subjects(
    context: Context, model: StoredModel, subjects: Sequence[Subject], contexts: Sequence[str]
) -> tuple[list[RunVolume], list[Predictions]]:
    """The returned volumes are `subjects`, followed by the atlas volumes that voted for them."""
    scan_numbers = count(max(subject.record.scan for subject in subjects) + 1)
    scan_by_volume: dict[int, int] = {}
    organ_atlas = context.atlas.get_organ_atlas(model)

    def search_atlas(vectors: NDArray[np.float32]) -> Neighbours:
        neighbours = context.atlas.search(model, vectors)
        voters, voter_indices = np.unique(neighbours.volume_id, return_inverse=True)
        scan_by_volume.update(
            {voter: next(scan_numbers) for voter in voters.tolist() if voter not in scan_by_volume}
        )
        return replace(
            neighbours,
            volume_id=np.array([scan_by_volume[voter] for voter in voters.tolist()])[voter_indices],
        )

    predictions = [
        context_predictions
        for subject in context.track_progress("Scoring", subjects)
        for context_predictions in score_subject(model, search_atlas, organ_atlas, subject, contexts)
    ]
    voters = [
        make_run_volume(scan_by_volume[volume.id], volume)
        for volume in list_atlas_volumes(context, with_starter=True)
        if volume.id in scan_by_volume
    ]
    return [subject.record for subject in subjects] + voters, predictions
