import json

import pytest

from ctloc_db.anatomy.annotation_files.markups import read_markups


@pytest.mark.parametrize(
    ("label", "level"),
    {
        **{"T12": "t12", "T12-1": "t12", "T12-2": "t12", "L3_1-1": "l3", "iliac crest-1": "iliac_crest"},
        **dict.fromkeys(["T-1", "T-2", "L-3", "C-1", "T_1-2", "F-1", "L4-5", "T12-L1"]),
    }.items(),
)
def test_read_markups_parses_automatic_labels(tmp_path, label, level):
    path = tmp_path / "points.mrk.json"
    path.write_text(json.dumps({"markups": [{"controlPoints": [{"label": label, "position": [0, 0, 1]}]}]}))
    assert [getattr(mark, "level", None) for mark in read_markups(path)] == [level]
