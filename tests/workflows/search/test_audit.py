import csv
import io
import json
import shutil

import numpy as np
import psycopg
import pytest

from tests.support.ingestion import query_rows, write_phantom_series
from tests.support.serving import run_http_server

CHEST, LIVER, ABDOMEN, TRUNK = (1125, 1450), (1080, 1300), (820, 1290), (820, 1450)
CASES = [  # (height range, tag, suggested tag, mismatch)
    (CHEST, "CHEST", "CHEST", False),
    (CHEST, "Lung", "CHEST", False),
    (CHEST, "ABDOMEN", "CHEST", True),
    (CHEST, "HEAD", "CHEST", True),
    (CHEST, "CHEST_ABD_PELVIS", "CHEST", True),
    (LIVER, "CHEST", "ABDOMEN", True),
    (LIVER, "LIVER", "ABDOMEN", False),
    ((1130, 1330), "ABDOMEN", "CHEST", False),
    ((1230, 1350), "HEART", "CHEST", False),
    (ABDOMEN, "ABDOMEN", "ABDOMENPELVIS", False),
    (ABDOMEN, "CHEST", "ABDOMENPELVIS", True),
    (TRUNK, "CHESTABDPELVIS", "CHESTABDPELVIS", False),
    (TRUNK, "CHEST", "CHESTABDPELVIS", True),
    ((1530, 1700), "BRAIN", "HEAD", False),
    ((1380, 1580), "CSPINE", "NECK", False),
    ((700, 1700), "WHOLEBODY", "WHOLEBODY", False),
    ((0, 800), None, "EXTREMITY", False),
    ((0, 1250), "ABDOMENPELVIS", "ABDOMENPELVIS", False),
    ((0, 1250), "EXTREMITY", "ABDOMENPELVIS", False),
    ((300, 600), "EXTREMITY", "EXTREMITY", False),
    (CHEST, "EXTREMITY", "CHEST", True),
    (CHEST, "HAND", "CHEST", True),
    ((1020, 1450), "CHEST", "CHESTABDOMEN", True),  # C7 to L5
    ((1020, 1450), "ABDOMEN", "CHESTABDOMEN", True),
    ((1085, 1450), "CHEST", "CHESTABDOMEN", False),
    ((1400, 1700), "HEAD", "HEADNECK", False),
    (CHEST, "WHOLEBODY", "CHEST", True),
    ((700, 1560), "WHOLEBODY", "NECKCHESTABDPELV", False),
    (ABDOMEN, "CERVIX", "ABDOMENPELVIS", False),
    (CHEST, "CERVIX", "CHEST", True),
    (ABDOMEN, "COLON", "ABDOMENPELVIS", False),
    (CHEST, "COLON", "CHEST", True),
    ((1350, 1560), "THYROID", "NECK", False),
    (ABDOMEN, "THYROID", "ABDOMENPELVIS", True),
    ((900, 1190), "LSSPINE", "ABDOMEN", False),
    (CHEST, "LSSPINE", "CHEST", True),
    (CHEST, "SPINE", "CHEST", False),
    ((1530, 1700), "3RDVENTRICLE", "HEAD", False),
    (CHEST, "ARTERY", "CHEST", False),
]


def make_heights(low, high):
    return np.arange(low, high + 1, 5)


def test_audit_flags_tags_that_omit_main_region(empty_client, store_volume, monkeypatch):
    monkeypatch.setattr("ctloc_db.workflows.search.audit._PAGE_SIZE", 5)
    volume_ids = [store_volume(make_heights(*scan), body_part_examined=tag) for scan, tag, *_ in CASES]
    unpositioned_id = store_volume(np.full(9, np.nan), np.arange(9), body_part_examined="HEAD")
    store_volume(make_heights(*CHEST), body_part_examined="HEAD", has_source=False)
    *results, last = empty_client.audit()
    assert [
        (case[0], result.body_part_examined, result.suggested, result.mismatch)
        for case, result in zip(CASES, results, strict=True)
    ] == CASES
    assert (last.volume, last.suggested, last.mismatch, last.judged) == (unpositioned_id, None, False, False)
    assert [result.body_part_examined for result in results if not result.judged] == [None, "ARTERY"]
    assert results[4].missing == ["abdomen", "pelvis"]
    with psycopg.connect(empty_client.url) as connection:
        connection.execute("SET ROLE ctloc_reader")
        expected = [(volume,) for volume, case in zip(volume_ids, CASES, strict=True) if case[-1]]
        for view in (
            "ctloc.body_part_mismatches",
            "ctloc.audit WHERE mismatch AND above_mm IS DISTINCT FROM -1",
        ):
            assert connection.execute(f"SELECT volume_id FROM {view} ORDER BY 1").fetchall() == expected


def test_high_liver_is_not_classified_as_chest(empty_client, store_volume):
    insert_statement = "INSERT INTO organ_ends VALUES (%s, %s, %s, 0, 5, 5, false, 100, 5, 5, false)"
    for tag in ("CHEST", "LIVER"):
        volume = store_volume(make_heights(1140, 1330), body_part_examined=tag)
        query_rows(empty_client, insert_statement, volume, "liver", "whole")
        query_rows(empty_client, insert_statement, volume, "lungs", "partial")
    assert [(result.suggested, result.mismatch) for result in empty_client.audit()] == [
        ("ABDOMEN", True),
        ("ABDOMEN", False),
    ]


def test_suggested_tag_never_mismatches(empty_client, store_volume):
    for low, high in np.sort(np.random.default_rng(0).integers(0, 1700, (40, 2))):
        store_volume(np.arange(low, high + 1, 10))
    query_rows(
        empty_client, "UPDATE volumes SET body_part_examined = suggested FROM audit WHERE id = volume_id"
    )
    assert [result for result in empty_client.audit() if result.mismatch or not result.judged] == []
    terms = query_rows(empty_client, "SELECT term FROM body_part_terms")
    assert len(terms) == len(set(terms)) > 250


def test_small_view_may_be_an_arm(empty_client, store_volume):
    for height_range, tag in ((CHEST, "EXTREMITY"), (CHEST, "HUMERUS"), ((0, 200), "HAND"), (CHEST, "KNEE")):
        store_volume(make_heights(*height_range), body_part_examined=tag)
    query_rows(empty_client, "UPDATE volumes SET small_view = true")
    actual = [(result.judged, result.mismatch) for result in empty_client.audit()]
    assert actual == [(False, False)] * 3 + [(True, True)]


def test_pelvis_of_an_abdomen_scan_is_not_over_scanning(empty_client, store_volume):
    for low, high, tag in (
        (819, 1225, "ABDOMEN"),
        (819, 1225, "PELVIS"),
        (949, 1225, "ABDOMEN"),
        (819, 1225, "HIP"),
    ):
        store_volume(np.arange(low, high + 1), body_part_examined=tag)
    assert [(result.expected, result.above_mm, result.below_mm) for result in empty_client.audit()] == [
        ("abdomen:pelvis", 0, 10),
        ("abdomen:pelvis", 0, 10),
        ("abdomen", 0, 84),
        ("hip", 260, 10),
    ]


@pytest.mark.parametrize("direction", [1, -1])
def test_expect_measures_over_and_under_scanning_without_a_tag(empty_client, store_volume, direction):
    def store_chest(low, high, coverage, lungs):
        height_mm = make_heights(low, high)[::direction]
        volume = store_volume(height_mm, direction * height_mm)
        query_rows(empty_client, "UPDATE volumes SET organs_sought = '{lungs}' WHERE id = %s", volume)
        if coverage:
            low_end, high_end = [(direction * end, end in (low, high)) for end in lungs][::direction]
            statement = "INSERT INTO organ_ends VALUES (%s, 'lungs', %s, %s, 5, 5, %s, %s, 5, 5, %s)"
            query_rows(empty_client, statement, volume, coverage, *low_end, *high_end)

    atlas_volume = store_volume(make_heights(*CHEST), has_source=False)
    statement = (
        "INSERT INTO organ_labels (volume_id, organ, low_z_mm, high_z_mm) VALUES (%s, 'lungs', 170, 425)"
    )
    query_rows(empty_client, statement, atlas_volume)
    store_chest(1100, 1460, "whole", (1160, 1430))
    store_chest(1220, 1460, "partial", (1220, 1420))
    store_chest(1160, 1460, "partial", (1160, 1420))
    store_chest(1160, 1460, "unsure", (1165, 1420))
    store_chest(830, 1000, None, None)
    store_volume(make_heights(*CHEST))  # not examined for organs

    def measure_lengths(expect):
        return [
            (each.complete, each.above_mm, each.below_mm, each.missing_above_mm, each.missing_below_mm)
            for each in empty_client.audit(expect=expect)
        ]

    assert measure_lengths("lungs") == [
        (True, 30, 60, 0, 0),
        (False, 40, 0, 0, 50),
        (False, 40, 0, 0, None),
        (None, 40, 5, 0, 0),
        (False, None, None, None, None),
        (None, None, None, None, None),
    ]
    assert measure_lengths(["l1", "t2"])[:2] == [(True, 45, 55, 0, 0), (False, 45, 0, 0, 69)]
    with psycopg.connect(empty_client.url) as connection:
        connection.execute("SET ROLE ctloc_reader")
        for name in ("lungs", "chest", "l1:t2", "lungs:l2"):
            query = "SELECT volume_id FROM ctloc.audit_against(%s) WHERE complete ORDER BY 1"
            actual = [volume for (volume,) in connection.execute(query, [name])]
            assert actual == [match.volume for match in empty_client.find(name)]


def test_audit_filters_volumes_reads_tags_and_groups_them(phantoms, ctloc, tmp_path):
    for seed, (protocol, year) in enumerate((("=A", 2020), ("=A", 2020), (None, 2020), ("B", 2010))):
        write_phantom_series(
            tmp_path / "scans" / str(seed), seed, ProtocolName=protocol, StudyDate=f"{year}0101"
        )
    phantoms.index(tmp_path / "scans")
    options = ("--expect", "0.61:0.62", "--since", "2015-01-01")
    stdout = ctloc("audit", *options, "--tag", "ProtocolName", "--json").stdout
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert [(row["ProtocolName"], row["complete"]) for row in rows] == [
        ("=A", True),
        ("=A", True),
        (None, True),
    ]
    groups = list(
        csv.DictReader(io.StringIO(ctloc("audit", *options, "--by", "ProtocolName", "--csv").stdout))
    )
    assert [(group["ProtocolName"], group["volume_count"]) for group in groups] == [("'=A", "2"), ("", "1")]
    expected_mm = np.median([row["above_mm"] for row in rows[:2]])
    assert float(groups[0]["median_above_mm"]) == pytest.approx(expected_mm, abs=0.1) and expected_mm > 0
    assert "Incomplete: 0 of 3" in ctloc("audit", *options).stderr
    with run_http_server(phantoms, tmp_path / "uploads") as server:
        parameters = {"expect": "0.61:0.62", "since": "2015-01-01", "limit": 2, "tags": "ProtocolName"}
        actual = server.http.get("audit", params=parameters).json()
    assert [(row["above_mm"], row["tags"]) for row in actual] == [(row["above_mm"], {}) for row in rows[:2]]
    for arguments in (("--by", "protocol"), ("--by", "PixelData"), ("--expect", "lugns"), ("--tolerance", 5)):
        assert ctloc("audit", *arguments).status == 2
    shutil.rmtree(tmp_path / "scans" / "3")
    status, stdout, stderr = ctloc("audit", "--by", "ProtocolName")
    assert status == 1 and "(none)" in stdout and "could not be read: 1" in stderr


@pytest.mark.parametrize("direction", [1, -1])
def test_over_scanning_is_measured_in_patient_mm_from_detected_organ(empty_client, store_volume, direction):
    height_mm = make_heights(1125, 1470)[::direction]
    z_mm = np.arange(len(height_mm)) * 4.0  # a short patient
    _, chest, lung, _ = (
        store_volume(height_mm, z_mm, body_part_examined=tag) for tag in ("CHEST", "CHEST", "LUNG", "HIP")
    )
    ends = sorted(z_mm[np.isin(height_mm, [1175, 1420])].tolist())
    for volume in (chest, lung):
        insert_statement = (
            "INSERT INTO organ_ends VALUES (%s, 'lungs', 'whole', %s, 5, 5, false, %s, 5, 5, false)"
        )
        query_rows(empty_client, insert_statement, volume, *ends)
    assert [(result.above_mm, result.below_mm) for result in empty_client.audit()] == [
        (32, 80),
        (32, 40),
        (40, 40),
        (None, None),
    ]


def test_audit_command_lists_mismatches_first_and_counts_them(empty_client, store_volume, ctloc):
    assert ctloc("audit", "--csv").stdout.startswith("volume,body_part_examined,suggested,mismatch,")
    for tag in ("CHEST", "ABDOMEN", None):
        store_volume(make_heights(*CHEST), body_part_examined=tag)
    status, stdout, stderr = ctloc("audit")
    assert status == 0 and "wrong" in stdout.splitlines()[1] and "1 of 2" in stderr and "placed: 1" in stderr
    assert [json.loads(line)["mismatch"] for line in ctloc("audit", "--json").stdout.splitlines()] == [
        False,
        True,
        False,
    ]
    assert [row["missing"] for row in csv.DictReader(io.StringIO(ctloc("audit", "--csv").stdout))] == [
        "",
        "abdomen",
        "",
    ]


def test_starter_volume_with_a_voxel_file_has_empty_tags(client, shared):
    (indexed,) = client.index(shared / "corpus/limbs/sts-004.nii.gz")
    assert indexed.volume in [volume.volume for volume in client.volumes("atlas")]
    assert [(each.tags, each.tags_error) for each in client.audit(tags="KVP")] == [({"KVP": None}, None)]
