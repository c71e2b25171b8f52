"""Converts between an estimate and the rows that store it."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.errors import Reason
from ctloc_db.prediction.attributes import PredictedAttributes
from ctloc_db.prediction.corrected_estimate import LABEL_HALF_INTERVAL_MM
from ctloc_db.prediction.organ_ends import DetectedOrgan, OrganEnd
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.store import organs
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import Slices, StoredVolume

ATTRIBUTE_NAMES = [field.name for field in fields(PredictedAttributes)]
_ENDS = ("low", "high")


def replace_positions(slices: Slices, estimate: PositionEstimate) -> Slices:
    return replace(
        slices,
        position=estimate.height_mm / BODY_HEIGHT_MM,
        low_mm=estimate.low_mm,
        high_mm=estimate.high_mm,
        exclusion_reasons=None if estimate.refusal else estimate.reasons.tolist(),
    )


def make_organ_rows(organs_by_name: Mapping[str, DetectedOrgan]) -> list[dict[str, Any]]:
    return [
        {"organ": name, "coverage": organ.coverage}
        | {f"{end}_{key}": value for end in _ENDS for key, value in vars(getattr(organ, end)).items()}
        for name, organ in organs_by_name.items()
    ]


def read_estimate(connection: Connection, volume: StoredVolume, slices: Slices) -> PositionEstimate:
    """The stored answer, with any correction. An atlas volume's positions are its labels."""
    height_mm = slices.position * BODY_HEIGHT_MM
    half_interval_mm = np.maximum(height_mm - slices.low_mm, slices.high_mm - height_mm)
    reasons = np.full(len(height_mm), None, object)
    for index in np.flatnonzero(np.isnan(height_mm)).tolist():
        slice_reason = slices.exclusion_reasons[index] if slices.exclusion_reasons else None
        reasons[index] = Reason(slice_reason or volume.reason or Reason.EMPTY)
    attributes = organs.read_attributes(connection, volume.id, ATTRIBUTE_NAMES)
    return PositionEstimate(
        height_mm,
        np.nan_to_num(half_interval_mm, nan=LABEL_HALF_INTERVAL_MM),
        reasons,
        attributes=PredictedAttributes(**attributes),
        organs=None if volume.organs_sought is None else _read_organs(connection, volume.id),
        organs_sought=volume.organs_sought or (),
        label_digest=volume.label_digest,
    )


def _read_organs(connection: Connection, volume_id: int) -> dict[str, DetectedOrgan]:
    organs_by_name = {}
    for row in sorted(
        organs.read_organ_rows(connection, volume_id), key=lambda row: (-row["high_z_mm"], row["organ"])
    ):
        low, high = (OrganEnd(*(row[f"{end}_{key.name}"] for key in fields(OrganEnd))) for end in _ENDS)
        organs_by_name[row["organ"]] = DetectedOrgan(low, high, row["coverage"])
    return organs_by_name
