import io
import json

import psycopg
import pydicom
import pytest

import ctloc_db
from tests.support.ingestion import query_rows
from tests.support.phantom import write_series


def test_priors_lists_earlier_overlapping_volumes_with_matching_image(
    torsos, ctloc, chest, tmp_path, monkeypatch
):
    hu, z_mm = chest

    def write_scan(name, indices, study_date, patient="a", **tags):
        tags |= {"PatientID": patient, "StudyDate": study_date, "SeriesDescription": name}
        return write_series(tmp_path / name, hu[indices], z_mm[indices] + len(name) * 40, **tags)

    today = write_scan("today", slice(20, 60), "20200601", StudyTime="1400", StudyInstanceUID="1.1")
    other_scans = [
        write_scan("oldest", slice(30, 70), "20180101", InstanceNumber=lambda index: 100 - index),
        write_scan("this morning", slice(45, 65), "20200601", StudyTime="0800"),
        write_scan("undated", slice(20, 40), None),
        write_scan("later", slice(20, 30), "20210101"),
        write_scan("same study", slice(20, 30), "20200601", StudyTime="1300", StudyInstanceUID="1.1"),
        write_scan("someone else", slice(20, 30), "20180101", patient="b"),
        write_scan("elsewhere", slice(80, 99), "20190101"),
    ]
    oldest, morning, undated, later, *_ = (result.volume for result in torsos.index(other_scans))

    def summarise_priors(priors):
        return [(prior.volume, prior.study_date, prior.matched_instance_number) for prior in priors]

    expected = [(morning, "2020-06-01", None), (oldest, "2018-01-01", 95)]  # image 16 is `chest` slice 35
    assert summarise_priors(torsos.priors(today, image=16)) == expected
    (stored,) = torsos.index(today)
    assert summarise_priors(torsos.priors(today / "0015.dcm")) == expected
    actual = torsos.priors(stored, image=16, undated=True)
    assert summarise_priors(actual) == [*expected, (undated, None, 16)]
    assert [prior.overlap_mm for prior in actual] == pytest.approx([42, 87, 57], abs=3)

    status, stdout, stderr = ctloc("priors", stored.volume, "--image", 16, "--json")
    assert [json.loads(line)["series_description"] for line in stdout.splitlines()] == [
        "this morning",
        "oldest",
    ]
    assert status == 0 and "came first: 1" in stderr
    assert "not reached" in ctloc("priors", stored.volume, "--image", 16).stdout
    assert ctloc("priors", stored.volume, "--image", 41).status == 2
    with psycopg.connect(torsos.url) as connection:
        connection.execute("SET ROLE ctloc_reader")
        sql_rows = connection.execute("SELECT volume_id FROM ctloc.priors(%s)", [stored.volume]).fetchall()
        query = "SELECT volume_id FROM ctloc.priors(%s, later => true)"
        assert connection.execute(query, [stored.volume]).fetchall() == [(later,), *sql_rows]
    assert sql_rows == [(morning,), (oldest,)]

    monkeypatch.setenv(
        "CTLOC_VIEWER_LINK", "https://viewer.example.org/?study={study_uid}&d={series_description}"
    )
    actual = torsos.priors(stored, later=True, undated=True)
    assert [(prior.volume, prior.earlier) for prior in actual] == [
        (later, False),
        (morning, True),
        (oldest, True),
        (undated, None),
    ]
    assert actual[1].link == f"https://viewer.example.org/?study={actual[1].study_uid}&d=this%20morning"
    image = pydicom.dcmread(tmp_path / "oldest" / "0005.dcm")
    link = "viewer:{scan_study_uid},{study_uid}/{matched_instance_uid}"
    stdout = ctloc("priors", today, "--image", 16, "--later", "--link", link).stdout
    assert f"viewer:1.1,{image.StudyInstanceUID}/{image.SOPInstanceUID}" in stdout and "2021" in stdout
    assert ctloc("priors", today, "--link", "{study}").status == 2

    lines = ctloc("priors", today, "--image", 16, "--json").stdout
    for number, options in enumerate(((), ("--follow", "bone"))):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
        stdout = ctloc(
            "fetch", "-", "--like", today, *options, "--out", tmp_path / f"{number}", "--json"
        ).stdout
        refused, fetched = map(json.loads, stdout.splitlines())
        assert (refused["reason"], fetched["first_slice"], fetched["last_slice"]) == ("not-covered", 2, 8)
    prior = torsos.priors(today, image=16)[1]
    (single,) = torsos.fetch(prior, like=today, margin_mm=0, out=tmp_path / "single")
    assert [pydicom.dcmread(file).SOPInstanceUID for file in single.files] == [image.SOPInstanceUID]
    assert torsos.fetch(prior, like=morning, out=tmp_path / "other")[0].slice_count >= 20

    query_rows(torsos, "DELETE FROM details WHERE volume_id = %s", stored.volume)
    assert torsos.priors(stored) == [] and summarise_priors(torsos.priors(today, image=16)) == expected
    with pytest.raises(ctloc_db.RefusalError, match="no real PatientID"):
        torsos.priors(write_scan("nameless", slice(20, 30), "20200101", patient="ANONYMOUS"))
