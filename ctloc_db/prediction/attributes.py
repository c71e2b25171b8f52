"""The volume-level attributes that a model predicts."""

from dataclasses import dataclass

import numpy as np

from ctloc_db.anatomy.phases import Phase
from ctloc_db.prediction.vote import Votes


@dataclass(frozen=True)
class PredictedAttributes:
    """Each field has a column in `volumes`, and a field in `Location` and `Match`, of the same name.

    A null in the column is read as the field's default.
    """

    small_view: bool = False  # the field of view cuts the body in most slices
    phase: Phase = "unknown"
    aorta_hu: int | None = None
    liver_hu: int | None = None


def predict_attributes(votes: Votes) -> PredictedAttributes:
    return PredictedAttributes(
        small_view=bool(np.sum(votes.small_view > 0) > np.isfinite(votes.height_mm).sum() / 2)
    )
