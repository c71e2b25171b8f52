import numpy as np
import pytest

from ctloc_db.store import atlas_search
from ctloc_db.workflows.models.atlas_sample import load_pixel_scans
from tests.support.ingestion import locate_heights
from tests.support.torso import get_landmarks


@pytest.fixture
def organ_table(tmp_path):
    z_mm = sorted(get_landmarks("abdomen").values())
    path = tmp_path / "organs.csv"
    path.write_text(f"organ,low_z_mm,high_z_mm\nMy Gland,{z_mm[0]},{z_mm[0] + 15}\n")
    return path


def list_voting_volumes(client, volume_id, sql):
    """The volumes that each kind of position search returns for a vector of `volume_id`."""
    model = client._context.get_model()
    query = "SELECT embedding::real[] FROM atlas_vectors WHERE volume_id = %s AND model_id = %s LIMIT 1"
    queries = np.float32([sql(client, query, volume_id, model.id)[0]["embedding"]])
    with client._context.database.snapshot() as connection:
        results = [
            atlas_search.search_stage_one_exact(connection, model.id, queries, 1),
            atlas_search.search_stage_one_indexed(connection, model.id, queries, 1, 1),
            atlas_search.read_atlas_vectors(connection, model.id, queries.shape[1]),
        ]
    return [set(result["volume_id"].tolist()) for result in results]


def test_scan_without_landmarks_is_searchable_but_does_not_vote_for_positions(
    torsos, torso_scans, organ_table, sql
):
    scan, coverage_query = torso_scans / "abdomen", "SELECT * FROM atlas_coverage ORDER BY from_mm"
    heights_mm, atlas_coverage = locate_heights(torsos, scan), sql(torsos, coverage_query)
    (result,) = torsos.add(scan, organs=organ_table)
    assert result.status == "added" and result.volume in [row.volume for row in torsos.volumes("atlas")]
    assert [match.volume for match in torsos.find(at="l2")] == [result.volume]
    assert np.array_equal(locate_heights(torsos, scan), heights_mm)
    assert not any(result.volume in ids for ids in list_voting_volumes(torsos, result.volume, sql))
    assert sql(torsos, coverage_query) == atlas_coverage and not load_pixel_scans(torsos._context)

    organ_table.write_text(organ_table.read_text().replace("My Gland", "MYGLAND"))
    assert [result.status for result in torsos.add(scan, organs=organ_table) + torsos.index(scan)] == [
        "unchanged"
    ] * 2

    old_model = torsos._context.get_model()
    torsos.model.fit(k2=4)
    torsos.model.apply()
    (row,) = sql(torsos, "SELECT model_id FROM volumes WHERE id = %s", result.volume)
    assert row["model_id"] == torsos._context.get_model().id != old_model.id

    assert [result.status for result in torsos.add(scan, landmarks=get_landmarks("abdomen"))] == ["updated"]
    assert all(result.volume in ids for ids in list_voting_volumes(torsos, result.volume, sql))
    assert sql(torsos, "SELECT organ FROM organ_labels") == [{"organ": "my_gland"}]


@pytest.mark.parametrize("has_landmarks", [False, True])
def test_stored_organ_has_the_ends_of_its_latest_label(torsos, torso_scans, tmp_path, sql, has_landmarks):
    scan, table = torso_scans / "abdomen", tmp_path / "organs.csv"
    if has_landmarks:
        torsos.add(scan, landmarks=get_landmarks("abdomen"))
    query = "SELECT low_z_mm, high_z_mm, coverage FROM organs WHERE organ = 'spleen'"
    for cells, expected in (("-300,-211", [-300, -211, "whole"]), ("-290,", [-290, -126.4, "partial"])):
        table.write_text(f"organ,low_z_mm,high_z_mm\nspleen,{cells}\n")
        torsos.add(scan, organs=table)
        assert list(sql(torsos, query)[0].values()) == pytest.approx(expected)
    torsos.model.apply(everything=True)
    assert list(sql(torsos, query)[0].values()) == pytest.approx(expected)


def test_longer_series_without_landmarks_does_not_replace_annotated_volume(
    torsos, torso_scans, organ_table, tmp_path
):
    scan, files = tmp_path / "scan", sorted((torso_scans / "abdomen").iterdir())
    scan.mkdir()
    for path in files[:-1]:
        path.copy_into(scan)
    (annotated,) = torsos.add(scan, landmarks=get_landmarks("abdomen"))
    files[-1].copy_into(scan)
    assert [result.status for result in torsos.add(scan, organs=organ_table)] == ["added"]
    assert annotated.volume in [row.volume for row in torsos.volumes("atlas")]
