import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db.anatomy.labels import Annotation, check_annotations, label_slices, merge_repeats
from ctloc_db.anatomy.names import parse_landmark
from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM, VERTEBRAE
from ctloc_db.errors import Reason, RefusalError, UsageError


def make_annotations(**z_mm):
    return [Annotation.from_landmark(name, z) for name, z in z_mm.items()]


def test_height_is_linear_between_landmarks_and_rigid_beyond():
    z_mm = np.array([-1100.0, -10, 0, 60, 120, 130, 700])
    heights = label_slices(z_mm, make_annotations(t12=120, l3=0)) * 1700
    np.testing.assert_allclose(heights, [np.nan, 1075, 1085, 1133.5, 1182, 1192, np.nan])


@pytest.mark.parametrize(
    ("annotations", "message_pattern"),
    [
        (make_annotations(t12=0, l1=5), "Out of order: t12 .* l1"),
        (make_annotations(t12=0, l1=0), "Out of order: t12 .* l1"),
        (make_annotations(l3=0, iliac_crest=-40, l1=-45), "Out of order: l1 .* l3"),
        (make_annotations(carina=0, t6=45), "Out of order: carina .* t6"),
        (make_annotations(lung_apex=0, t12=20), "Out of order"),
        (make_annotations(carina=15.6, t12=0), "millimetres"),
        (make_annotations(t12=3.1, l1=0), "millimetres"),
        (make_annotations(t12=310, l1=0), "310.0 mm apart, against 31"),
        (make_annotations(t12=0) + make_annotations(t12=20), "given twice"),
        ([Annotation(0, 0.71), Annotation(20, 0.7)], "Out of order: position 0.71"),
        ([Annotation(0, 1.2)], "from 0 to 1"),
        (make_annotations(t12=np.nan), "finite"),
        ([], "No usable"),
    ],
)
def test_impossible_annotations_are_named_in_refusal(annotations, message_pattern):
    with pytest.raises(RefusalError, match=message_pattern) as refusal:
        check_annotations(annotations)
    assert refusal.value.reason == Reason.BAD_ANNOTATION


@pytest.mark.parametrize(
    "annotations",
    [
        make_annotations(t4=50, t6=0, carina=-38, t12=-150),
        make_annotations(l3=60, l5=0, iliac_crest=-25, femoral_head=-110),
        make_annotations(t6=0, carina=0),
        [Annotation(z, round(0.6 + z / 1700, 3)) for z in range(300)],
    ],
)
def test_inverted_neighbours_give_monotonic_labels(annotations):
    check_annotations(annotations)
    assert (np.diff(label_slices(np.arange(-200.0, 300), annotations)) >= 0).all()


@given(
    st.sets(st.sampled_from(sorted(LANDMARK_HEIGHTS_MM)), min_size=1),
    st.floats(0.3, 1.25),
    st.floats(-2000, 2000),
)
def test_scaled_bodies_are_accepted_and_labelled_exactly(names, scale, origin):
    annotations = make_annotations(**{name: origin + scale * LANDMARK_HEIGHTS_MM[name] for name in names})
    check_annotations(annotations)
    labels = label_slices(np.array([annotation.z_mm for annotation in annotations]), annotations)
    np.testing.assert_allclose(labels, [annotation.position for annotation in annotations], atol=1e-9)


@given(st.permutations(VERTEBRAE).filter(lambda order: tuple(order) != VERTEBRAE))
def test_permuted_vertebrae_are_refused(order):
    with pytest.raises(RefusalError, match="Out of order"):
        check_annotations(make_annotations(**{name: -22.0 * index for index, name in enumerate(order)}))


def test_merge_repeats_averages_duplicates():
    assert merge_repeats(make_annotations(t12=30, l1=0) + make_annotations(t12=32)) == make_annotations(
        l1=0, t12=31
    )


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("t12", ["T12", " t 12 ", "Th12", "T-12", "vertebrae_T12", "D12"]),
        ("l3", ["L03", "L3 vertebra"]),
        ("lung_apex", ["Lung apex", "LUNG-APEX", "lungApex", "Lung\u00a0apex"]),
        ("iliac_crest", ["Iliac crests"]),
    ],
)
def test_parse_landmark_accepts_alternative_spellings(name, spellings):
    assert {parse_landmark(spelling) for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [("karina", "'karina'.* are carina"), ("T13", "are t12, t11"), ("L6", "are l5"), ("T1-2", "Unknown")],
)
def test_unknown_landmark_error_suggests_nearest_names(text, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        parse_landmark(text)


@pytest.mark.parametrize("text", ["scans/doe", "MRN-0012345", "Doe^Jane"])
def test_unknown_landmark_error_omits_paths_and_ids(text):
    with pytest.raises(UsageError, match=r"^Unknown landmark\. "):
        parse_landmark(text)


def test_manual_lists_landmark_heights():
    page = (Path(__file__).parents[2] / "docs" / "scale.md").read_text()
    documented_heights = {name: int(height) for name, height in re.findall(r"`(\w+)` \((\d+)\)", page)}
    assert documented_heights == LANDMARK_HEIGHTS_MM


@pytest.mark.parametrize(
    ("other_landmarks", "is_carina_used"),
    [
        ({"lung_apex": 300, "t12": 50}, False),
        ({"lung_apex": 300}, False),
        ({"t2": 290, "t12": 50}, False),
        ({"t12": 50}, True),
    ],
)
def test_carina_affects_labels_only_without_better_landmarks(other_landmarks, is_carina_used):
    z_mm = np.arange(0.0, 320, 10)
    is_unchanged = np.array_equal(
        label_slices(z_mm, make_annotations(carina=230, **other_landmarks)),
        label_slices(z_mm, make_annotations(**other_landmarks)),
    )
    assert is_unchanged != is_carina_used
