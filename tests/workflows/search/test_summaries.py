import re

import numpy as np

from ctloc_db.anatomy.ranges import parse_level_range
from ctloc_db.anatomy.regions import format_spans
from ctloc_db.prediction.gaps import compute_height_spans
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.selection import select_level
from ctloc_db.store import volumes


def parse_named_levels(summary):
    """Returns the levels in `summary`, except those that are the origin of an offset in mm."""
    ends = [end for span in summary.split("; ") for end in span.split(":")[0].split(" to ")]
    return [end.removeprefix("the ") for end in ends if not re.match(r"\d+ mm", end)]


def test_find_and_fetch_accept_every_level_of_summary(empty_client, store_volume):
    rng, level_count = np.random.default_rng(0), 0
    for _ in range(80):
        z_mm = np.arange(rng.choice([1, 2, 5, 40])) * rng.choice([1.0, 5.0])
        height_mm = rng.uniform(800, 1550) + z_mm + rng.normal(0, rng.choice([0, 80]), len(z_mm))
        height_mm = height_mm.clip(0, 1700)
        volume_id = store_volume(height_mm, z_mm)
        with empty_client._context.database.snapshot() as connection:
            stored_spans = volumes.get_height_spans_mm(connection, [volume_id])[volume_id]
        np.testing.assert_allclose(stored_spans, compute_height_spans(z_mm, height_mm), atol=0.051)
        estimate = PositionEstimate(height_mm, np.full(len(z_mm), 8.0), np.full(len(z_mm), None))
        for level in parse_named_levels(format_spans(stored_spans)):
            assert volume_id in [match.volume for match in empty_client.find(at=level)]
            assert len(select_level(z_mm, estimate, parse_level_range(level)).indices) == 1
            level_count += 1
    assert level_count > 50


def test_summary_splits_at_inconsistent_slices():
    spans = compute_height_spans(np.arange(5.0), np.array([1415, 1700, 1433, 1020, 1425]))
    assert format_spans(spans) == "the vertex: head; T1 to T2: chest; L5: pelvis"
