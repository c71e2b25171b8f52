"""Computes a volume's landmark positions from predictions or annotations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctloc_db.anatomy.labels import Annotation, label_slices
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, LANDMARK_HEIGHTS_MM
from ctloc_db.prediction.landmarks import interpolate_landmarks
from ctloc_db.prediction.series_fit import Floats


@dataclass(frozen=True)
class Landmark:
    landmark: str
    z_mm: float
    confirmed: bool  # annotated, rather than interpolated or predicted
    suggested_z_mm: float | None = None  # the prediction, shifted by the neighbouring corrections


def compute_landmarks(
    z_mm: Floats, predicted_mm: Floats, annotations: Sequence[Annotation]
) -> list[Landmark]:
    """Returns landmarks from superior to inferior. With `annotations`, all follow `label_slices`."""
    predicted = interpolate_landmarks(z_mm, predicted_mm)
    if not annotations:
        return [Landmark(name, z, False) for name, z in predicted.items()]
    confirmed = {annotation.landmark: annotation.z_mm for annotation in annotations if annotation.landmark}
    shifts = sorted(
        (predicted[name], z - predicted[name]) for name, z in confirmed.items() if name in predicted
    )
    knots_mm, shifts_mm = np.transpose(shifts or [(0, 0)])
    suggested = {
        name: round(z + float(np.interp(z, knots_mm, shifts_mm)), 1)
        for name, z in predicted.items()
        if name not in confirmed
    }
    z_by_landmark = interpolate_landmarks(z_mm, label_slices(z_mm, annotations) * BODY_HEIGHT_MM) | confirmed
    return [
        Landmark(name, z_by_landmark[name], name in confirmed, suggested.get(name))
        for name in LANDMARK_HEIGHTS_MM
        if name in z_by_landmark
    ]
