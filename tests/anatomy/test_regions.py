import pytest

from ctloc_db.anatomy.regions import format_level, format_range, format_spans, list_regions


@pytest.mark.parametrize(
    ("low_mm", "high_mm", "expected"),
    [
        (1151, 1415, "T2 to L1: chest, upper abdomen"),
        (1128, 1334, "T6 to L1: lower chest, upper abdomen"),
        (1128, 1128, "10 mm above L2: abdomen"),
        (1085, 1085, "L3: abdomen"),
        (829, 1700, "the vertex to the ischium: head, neck, chest, abdomen, pelvis"),
        (1020, 1290, "T8 to L5: lower chest, abdomen"),
        (0, 0, "the sole: foot"),
    ],
)
def test_format_range_names_levels_and_regions(low_mm, high_mm, expected):
    assert format_range(low_mm, high_mm) == expected


def test_format_level_includes_offset_from_landmark():
    assert format_level(1650) == "50 mm below the vertex"
    assert format_level(565) == "100 mm above the knee"


def test_list_regions_omits_small_overlaps():
    assert list_regions(1215, 1440) == ["chest"]


def test_format_spans_omits_gaps():
    assert format_spans([(1464, 1508), (1051, 1151)]) == "C3 to C6: neck; L1 to L4: abdomen"
