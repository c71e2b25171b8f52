import json

import numpy as np
import pytest

from ctloc_db import UsageError
from ctloc_db.anatomy.ranges import parse_range
from ctloc_db.store import organs
from tests.support.ingestion import query_rows

ENDS_MM = {"lungs": (150, 420), "liver": (100, 250), "kidneys": (60, 180)}
TRUNK_HEIGHTS_MM = np.arange(1000, 1460, 5)  # z_mm = height_mm - 1000


@pytest.fixture
def volume_ids(empty_client, store_volume):
    """Volume ids, keyed by a label for the organs detected in the volume."""

    def store_with_organs(small_view=False, **coverages):
        volume = store_volume(TRUNK_HEIGHTS_MM)
        organ_rows = [
            {"organ": name, "coverage": coverage}
            | {
                f"{end}_{key}": value
                for end, z_mm in zip(("low", "high"), ENDS_MM[name], strict=True)
                for key, value in {"z_mm": z_mm, "half_interval_mm": 9, "margin_mm": 12, "cut": False}.items()
            }
            for name, coverage in coverages.items()
        ]
        with empty_client._context.database.transaction() as connection:
            organs.write_organ_rows(connection, volume, list(ENDS_MM), organ_rows, small_view=small_view)
        return volume

    return {
        "all": store_with_organs(lungs="whole", liver="whole", kidneys="whole"),
        "cut lungs": store_with_organs(lungs="partial", liver="whole", kidneys="whole"),
        "small": store_with_organs(True, lungs="unsure", liver="unsure"),
        "none": store_with_organs(),
        "not examined": store_volume(TRUNK_HEIGHTS_MM),
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"covers": "Liver"}, ["all", "cut lungs"]),
        ({"covers": "kidney"}, ["all", "cut lungs"]),
        ({"covers": ["liver", "lungs"]}, ["all"]),
        ({"covers": "lungs:l3"}, ["all"]),
        ({"covers": "lungs:hip"}, []),
        ({"covers": "liver", "coverage": "unsure"}, ["small"]),
        ({"covers": "lungs:liver", "coverage": "partial"}, ["cut lungs"]),
        ({"covers": "liver", "coverage": "unexamined"}, ["not examined"]),
        ({"touches": "lungs"}, ["all", "cut lungs", "small"]),
        ({"touches": "kidneys:hip"}, ["all", "cut lungs"]),
        ({"covers": "chest"}, ["all", "small", "none", "not examined"]),
        ({"covers": "chest", "tolerance_mm": 25}, ["all", "cut lungs", "small", "none", "not examined"]),
        ({"covers": "lumbar-spine", "small_view": True}, ["small"]),
        ({"at": "l3", "small_view": False}, ["all", "cut lungs", "none"]),
    ],
)
def test_organ_names_work_as_ranges(empty_client, volume_ids, options, expected):
    matches = empty_client.find(**options)
    assert [match.volume for match in matches] == [volume_ids[name] for name in expected]
    ((option, text), *other_options) = options.items()
    if not other_options and isinstance(text, str):
        function = {"covers": "covering", "touches": "touching"}[option]
        sql_rows = query_rows(empty_client, f"SELECT * FROM {function}(%s) ORDER BY 1", text)
        assert sql_rows == [
            (match.volume, match.first_slice, match.last_slice, match.first_z_mm, match.last_z_mm)
            for match in matches
        ]


def test_match_uses_detected_organ_ends(empty_client, volume_ids):
    ends = [
        (match.first_z_mm, match.last_z_mm)
        for text in ("liver", "chest", "abdomen")
        for match in empty_client.find(text)[:1]
    ]
    assert ends == [(100, 250), (150, 430), (35, 250)]
    liver = empty_client.stored_location(volume_ids["all"]).as_dict()["organs"]["liver"]
    assert (
        liver.items()
        >= {"low_z_mm": 100, "high_z_mm": 250, "coverage": "whole", "low_interval_mm": (91, 109)}.items()
    )


def test_find_reports_unsure_and_unexamined_counts(empty_client, volume_ids, ctloc):
    status, stdout, stderr = ctloc("find", "--covers", "liver", "--covers", "lungs", "--json")
    assert (status, json.loads(stdout)["volume"]) == (0, volume_ids["all"])
    assert "may cut the organ: 1" in stderr and "Not yet examined for this: 1" in stderr
    assert empty_client.count_unjudged("t12", small_view=True)["unexamined"] == 1
    assert ctloc("find", "--covers", "t12").stderr == ""


@pytest.mark.parametrize(
    "options",
    [
        {"at": "liver"},
        {"covers": "t12", "coverage": "unsure"},
        {"covers": "liver", "tolerance_mm": 5},
        {"covers": "spleen"},
        {"covers": "liver", "coverage": "most"},
    ],
)
def test_invalid_organ_options_raise_usage_error(empty_client, options):
    with pytest.raises(UsageError):
        empty_client.find(**options)


def test_brain_is_an_organ_where_examined_and_a_span_elsewhere(empty_client, store_volume):
    whole_id, unsure_id, unexamined_id = (store_volume(np.arange(1500, 1701, 5)) for _ in range(3))
    row = {"organ": "brain", "low_z_mm": 40, "high_z_mm": 190} | {
        f"{end}_{key}": value
        for end in ("low", "high")
        for key, value in {"half_interval_mm": 9, "margin_mm": 12, "cut": False}.items()
    }
    with empty_client._context.database.transaction() as connection:
        for volume_id, coverage in ((whole_id, "whole"), (unsure_id, "unsure")):
            organs.write_organ_rows(connection, volume_id, ["brain"], [row | {"coverage": coverage}])
    assert [match.volume for match in empty_client.find("brain")] == [whole_id, unexamined_id]
    sql_rows = query_rows(empty_client, "SELECT volume_id FROM covering('Whole brain') ORDER BY 1")
    assert sql_rows == [(whole_id,), (unexamined_id,)]
    assert [match.volume for match in empty_client.find("brain", coverage="unsure")] == [unsure_id]
    assert empty_client.count_unjudged("brain")["unsure"] == 1
    assert len(empty_client.find("brain", tolerance_mm=25)) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stomach", "The atlas has no labels for the organ stomach"),
        ("haert", "Unknown organ. The nearest name is heart"),
        ("gizzard", "Unknown landmark, region or organ"),
        ("carnia", "Unknown landmark 'carnia'. The nearest names are carina"),
    ],
)
def test_unknown_name_lists_organs(text, expected):
    with pytest.raises(UsageError, match=f"^{expected}.*the organs are heart, kidneys, liver, lungs"):
        parse_range(text, lambda: ["heart"])
