import csv
import io
import json

import cv2
import numpy as np
import pytest

from ctloc_db.imaging.spine_views import is_body_cut
from tests.support.serving import run_http_server
from tests.support.torso import render_torso


def test_review_ranks_by_doubt_and_takes_the_filters_of_find(torsos, index_series, ctloc, sql, tmp_path):
    clean = index_series("clean", StudyInstanceUID="2.1", StudyDate="20100101").volume
    first, second = (index_series(name, SliceThickness=5).volume for name in ("first", "second"))
    shifted = index_series("shifted", offset_mm=30, SliceThickness=1).volume
    stretched = index_series(
        "stretched", StudyInstanceUID="2.2", ImagePositionPatient=lambda index: [0, 0, 10 * index]
    ).volume

    rows = [json.loads(line) for line in ctloc("review", "--json").stdout.splitlines()]
    assert (rows[0]["volume"], rows[-1]["volume"]) == (shifted, clean) and len(rows) == 5
    assert rows[0]["reasons"][0] == "disagreement" and rows[0]["disagreement_mm"] == pytest.approx(30, abs=6)
    assert "spacing-corrected" in next(row["reasons"] for row in rows if row["volume"] == stretched)
    assert rows[0].keys() > torsos.find(at="l3")[0].as_dict().keys()
    assert "disagreement of" in ctloc("review").stdout
    assert next(csv.DictReader(io.StringIO(ctloc("review", "--csv").stdout)))["volume"] == str(shifted)

    def list_ids(**options):
        return [result.volume for result in torsos.review(**options)]

    ranked_ids = [row["volume"] for row in rows]
    assert list_ids(limit=2, after=shifted) == ranked_ids[1:3]
    assert list_ids(until="2015-01-01") == [clean] and list_ids(covers="t1") == []
    assert list_ids(at="l2", best_per_study=True) == [shifted, stretched, clean]
    assert torsos.review(limit=1, tags="SliceThickness")[0].tags == {"SliceThickness": "1.0"}
    assert list_ids(like=clean) == ranked_ids[:-1]

    sql(
        torsos,
        "INSERT INTO organ_ends VALUES (%s, 'liver', 'unsure', 50, 8, 9, false, 90, 8, 9, false)",
        clean,
    )
    assert "organ-at-edge" in torsos.review()[-1].reasons
    assert "organ-at-edge" not in torsos.review(at="l2")[-1].reasons
    torsos.correct(first, accept=True)
    assert set(list_ids()) == {clean, second, shifted, stretched}

    top, other = torsos.review(at="l2", limit=2, qc=tmp_path / "qc")
    assert cv2.imread(top.picture).shape == cv2.imread(other.picture).shape == (870, 1700, 3)
    assert len(list((tmp_path / "qc").iterdir())) == 3
    (tmp_path / "shifted").rename(tmp_path / "moved")
    status, _, stderr = ctloc("review", "--limit", 1, "--qc", tmp_path / "qc")
    assert status == 1 and f"No picture of volume {shifted}" in stderr


def test_routes_review_and_correct(torsos, index_series, tmp_path):
    volume = index_series("scan").volume
    with run_http_server(torsos, tmp_path / "uploads") as server:
        http, path = server.http, f"volumes/{volume}/correction"

        def get_l3():
            return next(
                row for row in http.get(f"scans/{volume}/landmarks").json() if row["landmark"] == "l3"
            )

        assert [row["volume"] for row in http.get("review", params={"at": "l3"}).json()] == [volume]
        assert http.get(path).json()["status"] == "unreviewed"
        l3 = get_l3()
        assert http.post(path, json={"shift": "up"}).json()["status"] == "corrected"
        assert get_l3()["z_mm"] - l3["z_mm"] == pytest.approx(34, abs=4)
        assert http.get("review").json() == [] and http.get(f"scans/{volume}").json()["corrected"]
        for body in ({}, {"landmark": {"l3": 100}}, {"landmarks": {"l3": 1e9}}, {"organs": {"liver": [1]}}):
            assert http.post(path, json=body).is_client_error
        assert http.post(path, json={"undo": True}).json()["status"] == "undone" and get_l3() == l3
        assert http.get("volumes/999/correction").status_code == 404
        http.post(path, json={"accept": True})
        assert http.post(f"volumes/{volume}/promotion").json()["status"] == "added"


def test_body_cut_by_square_or_circular_field_of_view():
    (hu,) = render_torso([1085], size=160)
    rows, columns = np.indices(hu.shape) - 79.5
    assert not is_body_cut(hu) and not is_body_cut(np.full_like(hu, -1000))
    assert is_body_cut(hu[:, 20:]) and is_body_cut(hu[50:110, 50:110])
    shifted = np.roll(hu, (25, 5), (0, 1))
    assert is_body_cut(np.where(np.hypot(rows, columns) < 80, shifted, -1024)) and not is_body_cut(shifted)
