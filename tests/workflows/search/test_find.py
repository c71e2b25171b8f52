import csv
import io
import json

import numpy as np
import psycopg
import pytest

import ctloc_db
from ctloc_db.anatomy.organs import ORGANS
from ctloc_db.anatomy.ranges import COMPOUND_REGIONS, NAMED_SPANS_MM, BodyRange, parse_range
from ctloc_db.anatomy.regions import REGIONS_MM
from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.prediction.gaps import select_slice_range, split_at_gaps
from ctloc_db.store import archive_search
from tests.support.ingestion import write_phantom_series
from tests.support.phantom import write_series
from tests.support.torso import get_landmarks


def get_volume_ids(matches):
    return [match.volume for match in matches]


def query_as_reader(client, query, *values):
    """Runs `query` with the read-only role and without ctloc's search path."""
    with psycopg.connect(client.url) as connection:
        connection.execute("SET ROLE ctloc_reader")
        return connection.execute(query, values or None).fetchall()


@pytest.mark.parametrize("argument", ["t12:l3", "L3:T12", " Th12 : l3 ", ("l3", "t12"), ["t12", 1085 / 1700]])
def test_parse_range_accepts_any_order_and_spelling(argument):
    assert list(vars(parse_range(argument)).values())[:4] == pytest.approx([1085, 1182, 1085, 1182])


def test_only_region_bounds_have_default_tolerance():
    assert parse_range("CHEST") == parse_range("thorax") == BodyRange(1225, 1433, 1250, 1408, (), ("lungs",))
    assert parse_range("l3:chest") == BodyRange(1085, 1433, 1085, 1408, (), ("lungs",))
    assert parse_range("t12:l3").with_tolerance(500) == BodyRange(1085, 1182, 1133.5, 1133.5)


def test_integer_beyond_float_range_is_usage_error():
    with pytest.raises(ctloc_db.UsageError):
        parse_range(10**400)


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            ["--covers", invalid_range]
            for invalid_range in ("", "t12:", "t13:l3", "t1:t2:t3", "1.5", "nan", "t12-l3", "x" * 10_000)
        ),
        [],
        ["--covers", "chest", "--at", "l3"],
        ["--at", "t12:l3"],
        ["--covers", "chest", "--limit", "0"],
        ["--covers", "chest", "--tolerance", "nan"],
        ["--covers", "chest", "--slice", "1"],
        ["--covers", "chest", "--after", "9" * 30],
        ["--covers", "chest", "--patient", ""],
    ],
)
def test_invalid_arguments_exit_with_usage_error(empty_template, monkeypatch, ctloc, arguments):
    monkeypatch.setenv("CTLOC_DATABASE_URL", empty_template)
    status, stdout, stderr = ctloc("find", *arguments)
    assert (status, stdout) == (2, "") and 0 < len(stderr) < 300


def test_covers_touches_and_at_select_expected_slices(empty_client, store_volume):
    whole = store_volume(np.arange(1050, 1300, 5))
    upper = store_volume(np.arange(1120, 1430, 5))
    store_volume(np.arange(1450, 1700, 5))
    exact = store_volume(np.linspace(1085, 1182, 21))
    single_slice = store_volume([1086])
    store_volume(np.arange(1050, 1300, 5), has_source=False)
    store_volume(np.full(50, np.nan), z_mm=np.arange(50))

    first, second = empty_client.find(covers="t12:l3")
    assert (first.volume, first.first_slice, first.last_slice, first.slice_count) == (whole, 7, 26, 20)
    assert (first.first_z_mm, first.last_height_mm, first.last_instance_uid) == (85, 1180, "1.1.26")
    assert (second.volume, second.slice_count) == (exact, 21)
    assert get_volume_ids(empty_client.find(touches="t12:l3")) == [whole, upper, exact, single_slice]
    assert get_volume_ids(empty_client.find(covers="t12:l3", tolerance_mm=35)) == [whole, upper, exact]
    assert get_volume_ids(empty_client.find(covers="chest")) == [upper]  # although it stops 8 mm short of T1
    at_l3 = empty_client.find(at="L3")
    assert [(match.volume, match.first_slice, match.last_slice) for match in at_l3] == [
        (whole, 7, 7),
        (exact, 0, 0),
        (single_slice, 0, 0),
    ]
    assert [match.first_height_mm for match in empty_client.find(at="t12")] == [1180, 1180, 1182]


def test_find_handles_gaps_and_inverted_scans(empty_client, store_volume):
    gapped = store_volume([*range(1000, 1101, 5), *range(1170, 1301, 5)])
    inverted = store_volume(np.arange(1300, 999, -5), z_mm=np.arange(61) * 5)
    assert get_volume_ids(empty_client.find(covers="t12:l3")) == [inverted]
    assert (
        get_volume_ids(empty_client.find(touches="l1:l2"))
        == get_volume_ids(empty_client.find(at="l1"))
        == [inverted]
    )
    assert (
        get_volume_ids(empty_client.find(touches="t12:l3"))
        == get_volume_ids(empty_client.find(covers="l3:l4"))
        == [gapped, inverted]
    )
    (match,) = empty_client.find(covers="t12:l3")
    assert (match.first_slice, match.last_slice, match.first_height_mm, match.last_height_mm) == (
        24,
        43,
        1180,
        1085,
    )


@pytest.mark.parametrize("span_threshold", [1, 2000])
def test_both_query_plans_match_brute_force(empty_client, store_volume, monkeypatch, span_threshold):
    monkeypatch.setattr(archive_search, "_MAX_PROBED_SPANS", span_threshold)
    monkeypatch.setattr("ctloc_db.workflows.search.find._PAGE_SIZE", 4)
    rng, scans = np.random.default_rng(0), {}
    for _ in range(30):
        z_mm = np.cumsum(
            rng.choice([2.5, 4, 5, 10, 15]) * rng.choice([1, 2, 3, 9], 40, p=[0.9, 0.04, 0.03, 0.03])
        )
        height_mm = rng.uniform(1000, 1200) + rng.choice([1, -1]) * (z_mm - z_mm.mean())
        scans[store_volume(height_mm, z_mm)] = height_mm, [height_mm[span] for span in split_at_gaps(z_mm)]
    for _ in range(25):
        low, high = (middle := rng.uniform(850, 1350)), middle + rng.choice([0, 1, 30, 100])
        for option, predicate in (
            ("covers", lambda span, low=low, high=high: span.min() <= low and span.max() >= high),
            ("touches", lambda span, low=low, high=high: span.min() <= high and span.max() >= low),
        ):
            expected = [
                (volume, select_slice_range(height_mm, low, high, 0))
                for volume, (height_mm, spans) in scans.items()
                if any(map(predicate, spans))
            ]
            options = {option: (high / 1700, low / 1700)}
            matches = empty_client.find(**options)
            assert [
                (match.volume, range(match.first_slice, match.last_slice + 1)) for match in matches
            ] == expected
            assert (
                empty_client.find(**options, after=7, limit=6)
                == [match for match in matches if match.volume > 7][:6]
            )


def test_spans_track_slice_changes(empty_client, store_volume):
    volume = store_volume(np.arange(1050, 1300, 5))
    for change, expected in [
        ("UPDATE slices SET position = position + 0.1", []),
        ("UPDATE slices SET position = position - 0.1", [volume]),
        ("DELETE FROM slices WHERE slice_index BETWEEN 15 AND 18", []),
        ("DELETE FROM volumes", []),
    ]:
        with empty_client._context.database.transaction() as connection:
            connection.execute(change)
        assert get_volume_ids(empty_client.find(covers="t12:l3")) == expected
    assert query_as_reader(empty_client, "SELECT * FROM ctloc.coverage") == []


def test_sql_functions_match_python_names_and_results(empty_client, store_volume):
    names = [name for (name,) in query_as_reader(empty_client, "SELECT name FROM ctloc.levels")]
    assert sorted(names) == sorted({*LANDMARK_HEIGHTS_MM, *REGIONS_MM, *COMPOUND_REGIONS, *NAMED_SPANS_MM})
    texts = [*names, "L3 : chest", "0.5:iliac crest", "Lumbar-Spine", "liver:l3"]
    query = "SELECT ctloc.body_range(text), ctloc.body_range(text, true) FROM unnest(%s::text[]) AS text"
    for text, (whole, core) in zip(texts, query_as_reader(empty_client, query, texts), strict=True):
        bounds = [1700 * float(bound) for bound in (whole.lower, whole.upper, core.lower, core.upper)]
        assert bounds == pytest.approx(list(vars(parse_range(text)).values())[:4], abs=1e-5)
    query = "SELECT ctloc.named_organs(%(text)s), ctloc.regions_organs(%(text)s)"
    with psycopg.connect(empty_client.url) as connection:
        for text in [*texts, *ORGANS]:
            expected, actual = parse_range(text), connection.execute(query, {"text": text}).fetchone()
            assert list(map(set, actual)) == [set(expected.organs), set(expected.implied_organs)], text
    for low in (1000, 1100, 1200):
        store_volume(np.arange(low, low + 220, 5))
    for function, option, text in [("covering", "covers", "t12:l3"), ("touching", "touches", "chest")]:
        matches = empty_client.find(**{option: text})
        rows = query_as_reader(empty_client, f"SELECT * FROM ctloc.{function}(%s) ORDER BY 1", text)
        assert (
            rows
            == [
                (match.volume, match.first_slice, match.last_slice, match.first_z_mm, match.last_z_mm)
                for match in matches
            ]
            != []
        )
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="Unknown level 't13'"):
        query_as_reader(empty_client, "SELECT * FROM ctloc.covering('t13')")


def test_find_command_prints_json_csv_and_empty_results(empty_client, store_volume, ctloc):
    volume = store_volume(np.arange(1050, 1300, 5), body_part_examined="=1+1")
    status, stdout, _ = ctloc("find", "--covers", "t12:l3", "--json")
    assert status == 0 and [json.loads(stdout)[key] for key in ("volume", "source")] == [volume, "scan1"]
    (row,) = csv.DictReader(io.StringIO(ctloc("find", "--covers", "t12:l3", "--csv").stdout))
    assert (row["first_slice"], row["body_part_examined"]) == ("7", "'=1+1")
    assert "7 to 26" in ctloc("find", "--covers", "t12:l3").stdout
    assert ctloc("find", "--covers", "head", "--json") == (0, "", "")
    assert ctloc("find", "--covers", "head", "--csv").stdout.startswith("volume,source,")


def test_find_filters_by_range_patient_and_similarity(torsos, chest, abdomen, tmp_path):
    assert torsos.find(touches="sole:vertex") == []  # the starter atlas has no images
    hu, z_mm = chest
    chest_id, abdomen_id, rescan_id = (
        torsos.index(directory)[0].volume
        for directory in (
            write_series(tmp_path / "chest", hu, z_mm, PatientID="a'1"),
            write_series(tmp_path / "abdomen", *abdomen, PatientID="b"),
            write_series(tmp_path / "rescan", hu[40:80], z_mm[40:80] + 90, PatientID="a'1"),
        )
    )
    assert get_volume_ids(torsos.find(covers="t12:l3")) == [abdomen_id]
    assert get_volume_ids(torsos.find(covers="chest")) == [chest_id]
    (at_l3,) = torsos.find(at="l3", patient="b")
    assert at_l3.first_z_mm == pytest.approx(get_landmarks("abdomen")["l3"], abs=20)
    assert get_volume_ids(torsos.find(touches="chest", patient="a'1")) == [chest_id, rescan_id]
    assert get_volume_ids(torsos.find(touches="chest", patient=at_l3.patient)) == [abdomen_id]
    assert torsos.find(touches="chest", patient="a'1", issuer="elsewhere") == []

    similar = torsos.find(like=tmp_path / "chest" / "0055.dcm")
    assert {(match.volume, match.first_slice) for match in similar[:2]} == {(chest_id, 55), (rescan_id, 15)}
    assert similar[0].distance < 1e-3 < similar[2].distance and similar[2].volume == abdomen_id
    assert [
        (match.volume, match.first_slice) for match in torsos.find(like=rescan_id, slice_index=1, limit=1)
    ] == [(chest_id, 41)]
    assert get_volume_ids(torsos.find(like=rescan_id, patient="b")) == [abdomen_id]


def test_search_writes_nothing_and_creates_no_key(torsos, chest, tmp_path, monkeypatch):
    read_only_url = f"{torsos.url}&options=-c%20default_transaction_read_only%3Don"
    with monkeypatch.context() as patch, ctloc_db.connect(read_only_url, home=tmp_path / "home") as reader:
        patch.delenv("CTLOC_PATIENT_KEY")
        assert reader.find(covers="chest", patient="a") == []
    (stored,) = torsos.index(write_series(tmp_path / "chest", *chest, PatientID="a"))
    with ctloc_db.connect(read_only_url, home=tmp_path / "home") as reader:
        assert get_volume_ids(reader.find(covers="chest", patient="a")) == [stored.volume]
        assert get_volume_ids(reader.find(like=tmp_path / "chest")) == [stored.volume]
        assert reader.align(tmp_path / "chest", stored.volume).ok
        assert reader.fetch(stored.volume, range="t6", out=tmp_path / "out")[0].ok
        monkeypatch.delenv("CTLOC_PATIENT_KEY")
        with pytest.raises(ctloc_db.CtlocError, match="lacks the database's patient key"):
            reader.find(covers="chest", patient="a")
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("matching_count", [1, 5])
def test_like_applies_filters_before_limit(phantoms, tmp_path, matching_count):
    for seed in range(12):
        write_phantom_series(tmp_path / f"near-{seed}", seed, StudyDate="20000101")
    for seed in range(matching_count):
        write_phantom_series(tmp_path / f"far-{seed}", seed, size=40 + 2 * seed, StudyDate="20200101")
    phantoms.index(tmp_path)
    query = tmp_path / "near-0"
    expected = [match for match in phantoms.find(like=query, limit=20) if match.study_date == "2020-01-01"]
    assert len(expected) == matching_count
    assert phantoms.find(like=query, since="2019-01-01", limit=1) == expected[:1]
