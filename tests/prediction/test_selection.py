import numpy as np
import pytest

from ctloc_db import RefusalError
from ctloc_db.anatomy.ranges import parse_range
from ctloc_db.prediction.organ_ends import DetectedOrgan, OrganEnd
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.selection import select_range

Z_MM = np.arange(100, 460, 5.0)


def summarise_selection(range_text, organs, margin_mm=None):
    detected_organs = organs and {
        name: DetectedOrgan(OrganEnd(low, 8, 20, False), OrganEnd(high, 3, 5, False), coverage)
        for name, (low, high, coverage) in organs.items()
    }
    estimate = PositionEstimate(
        Z_MM + 1000, np.full(len(Z_MM), 5.0), np.full(len(Z_MM), None), organs=detected_organs
    )
    selection = select_range(Z_MM, estimate, parse_range(range_text), margin_mm)
    return (
        Z_MM[selection.indices[0]],
        Z_MM[selection.indices[-1]],
        selection.is_complete,
        " ".join(selection.notes),
    )


def test_organ_range_has_margin_at_each_end():
    assert summarise_selection("lungs", {"lungs": (160, 420, "whole")}) == (140, 425, True, "")
    assert summarise_selection("lungs", {"lungs": (160, 420, "unsure")}, 0) == (
        160,
        420,
        False,
        "The scan may cut the lungs",
    )


def test_chest_is_complete_only_with_lung_bases():
    assert summarise_selection("chest", {"lungs": (160, 420, "whole")}) == (140, 445, True, "")
    assert summarise_selection("chest", {"lungs": (100, 420, "partial")}) == (
        100,
        445,
        False,
        "The scan cuts the lungs",
    )
    assert summarise_selection("chest", None)[:3] == (215, 445, False)
    assert summarise_selection("t4:t10", None)[2:] == (True, "")


@pytest.mark.parametrize(("organs", "message"), [({}, "no slice in that range"), (None, "finds no organs")])
def test_undetected_organ_is_refused(organs, message):
    with pytest.raises(RefusalError, match=message):
        summarise_selection("kidneys", organs)
