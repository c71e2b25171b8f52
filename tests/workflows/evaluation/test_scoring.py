from dataclasses import replace

import numpy as np
import pytest

from ctloc_db.anatomy.labels import Annotation
from ctloc_db.anatomy.organs import OrganLabel
from ctloc_db.prediction.organ_ends import DetectedOrgan, OrganEnd
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.workflows.evaluation.cohort import Subject
from ctloc_db.workflows.evaluation.scoring import _make_organ_case

Z_MM = np.r_[0:300:5.0, 400:500:5.0]


def make_subject(annotations, **organs):
    return Subject(
        None,
        "",
        "",
        set(),
        Z_MM,
        [Annotation.from_level(*annotation) for annotation in annotations],
        organs,
        {},
    )


def test_only_vertebrae_inside_scan_are_scored():
    annotations = [("l5", -20), ("iliac_crest", 10), ("l3", 51), ("t4", 350), (0.85, 420)]
    vertebra = make_subject(annotations).vertebra
    assert [(Z_MM[index], name) for index, name in enumerate(vertebra) if name] == [(50, "l3")]


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ((110, 180), ("whole", 110, 180)),
        ((60, 180), ("partial", None, 180)),
        ((110, None), ("partial", 110, None)),
        ((None, None), ("partial", None, None)),
        ((None, 90), ("absent", None, None)),
        ((210, 280), ("absent", None, None)),
    ],
)
def test_organ_truth_is_clipped_to_stack(ends, expected):
    scan, estimate = make_subject([("l3", 50)], liver=OrganLabel(*ends)), PositionEstimate(Z_MM, Z_MM, Z_MM)
    detected_organ = DetectedOrgan(OrganEnd(105, 8, 10, False), OrganEnd(170, 6, 10, False), "unsure")
    case = _make_organ_case(scan, "liver", slice(20, 40), replace(estimate, organs={"liver": detected_organ}))
    assert tuple(vars(case).values()) == (20, "liver", *expected, "unsure", 105, 170, 8, 6)
    assert _make_organ_case(scan, "liver", slice(20, 40), estimate).verdict is None
