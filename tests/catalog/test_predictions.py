from dataclasses import fields

import numpy as np
import pytest

from ctloc_db import Location, Match, Reason
from ctloc_db.catalog.predictions import clear_organs_and_attributes, write_prediction
from ctloc_db.catalog.stored_volume import open_volume
from ctloc_db.options import PREDICTED_ATTRIBUTES
from ctloc_db.prediction.attributes import PredictedAttributes
from ctloc_db.prediction.organ_ends import DetectedOrgan, OrganEnd
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.store import raw_features
from ctloc_db.store.schema.volumes import volumes
from tests.support.ingestion import write_phantom_series


def test_every_attribute_has_column_filter_and_result_fields():
    attribute_names = {field.name for field in fields(PredictedAttributes)}
    assert attribute_names <= set(volumes.c.keys())
    assert attribute_names == {*PREDICTED_ATTRIBUTES, "phase", "aorta_hu", "liver_hu"}
    for result_type in (Location, Match):
        assert attribute_names <= {field.name for field in fields(result_type)}


def test_stored_prediction_equals_written_prediction(phantoms, tmp_path):
    context = phantoms._context
    volume_id = phantoms.index(write_phantom_series(tmp_path, slices=12))[0].volume
    model, slices = context.get_model(), open_volume(context, volume_id).slices
    liver = DetectedOrgan(OrganEnd(0.0, 4.0, 5.0, True), OrganEnd(20.0, 6.0, 7.0, False), "partial")
    expected = PositionEstimate(
        1200 + 5.0 * np.arange(12),
        np.full(12, 8.0),
        np.full(12, None, object),
        attributes=PredictedAttributes(small_view=True),
        organs={"liver": liver},
    )
    expected = expected.exclude_slices([0], Reason.EMPTY).exclude_slices([5], Reason.INCONSISTENT)
    with context.database.transaction() as connection:
        features = raw_features.read_features(connection, volume_id, model.descriptor_id)
        write_prediction(connection, model, volume_id, slices, expected, features)

    actual = open_volume(context, volume_id).estimate
    assert actual.height_mm == pytest.approx(expected.height_mm, nan_ok=True)
    assert actual.low_mm == pytest.approx(expected.low_mm, nan_ok=True)
    assert (actual.attributes, actual.organs) == (expected.attributes, expected.organs)
    location = phantoms.stored_location(volume_id)
    assert [slice_location.reason for slice_location in location.slices] == expected.reasons.tolist()
    assert location.small_view

    with context.database.transaction() as connection:
        clear_organs_and_attributes(connection, volume_id)
    cleared = open_volume(context, volume_id).estimate
    assert (cleared.attributes, cleared.organs) == (PredictedAttributes(), None)
