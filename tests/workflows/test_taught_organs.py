"""An organ that a site teaches with labels alone, from `add` to `forget`."""

import json

import pytest

from ctloc_db import Locator, UsageError, connect
from ctloc_db.workflows.models.apply import is_apply_pending
from tests.support.phantom import make_nifti
from tests.support.torso import ATLAS_HEIGHTS_MM, GEOMETRY, render_torso

HEIGHTS_MM = ATLAS_HEIGHTS_MM[40:110]  # 1020 to 1365
ORGAN_HEIGHTS_MM = {"heart": (1230, 1330), "left_lobe": (1100, 1200)}


def write_organ_table(directory, seeds):
    """Labels both organs in a new torso for each of `seeds`."""
    lines = ["scan,patient,organ,low_z_mm,high_z_mm"]
    for seed in seeds:
        make_nifti(render_torso(HEIGHTS_MM, seed)).to_filename(directory / f"{seed}.nii")
        lines += [
            f"{seed}.nii,person-{seed},{organ},{low_mm - HEIGHTS_MM[0]},{high_mm - HEIGHTS_MM[0]}"
            for organ, (low_mm, high_mm) in ORGAN_HEIGHTS_MM.items()
        ]
    (table := directory / "organs.csv").write_text("\n".join(lines))
    return table


def has_pending_update(client):
    """Whether a worker would queue an update of the archive."""
    with client._context.database.transaction() as connection:
        return is_apply_pending(client._context, connection)


def test_labels_alone_teach_an_organ(torsos, torso_scans, tmp_path, ctloc, sql, postgres, empty_template):
    chest_id, abdomen_id = (torsos.index(torso_scans / name)[0].volume for name in ("chest", "abdomen"))
    with pytest.raises(UsageError, match=r"no labels for the organ heart.* organs are kidneys, liver, lungs"):
        torsos.find(covers="heart")

    first_id = torsos.add(organs=write_organ_table(tmp_path, [20]))[0].volume
    (first_location,) = torsos.locate(torso_scans / "chest")
    assert json.loads(ctloc("organs", "--json").stdout.splitlines()[0]) == (
        {"organ": "heart", "people": 1, "mean_error_mm": None, "optional": False}
    )
    assert torsos.count_unjudged("heart")["unexamined"] == 2
    assert torsos.model.apply().placed == 2

    atlas_ids = [result.volume for result in torsos.add(organs=write_organ_table(tmp_path, range(21, 25)))]
    (location,) = torsos.locate(torso_scans / "chest")
    heart, offset_mm = location.organs["heart"], GEOMETRY["chest"][1]
    assert [heart.low_z_mm + offset_mm, heart.high_z_mm + offset_mm] == pytest.approx((1230, 1330), abs=4)
    assert (heart.coverage, location.organs["left_lobe"].coverage) == ("whole", "partial")
    first_low, low = (result.organs["heart"].low_interval_mm for result in (first_location, location))
    assert first_low[1] - first_low[0] > 1.5 * (low[1] - low[0])

    assert has_pending_update(torsos)
    assert torsos.model.apply().placed >= 2 and torsos.model.apply().placed == 0
    assert not has_pending_update(torsos)
    assert {match.volume for match in torsos.find(covers="Hearts")} == {chest_id, first_id, *atlas_ids}
    expected_ids = {abdomen_id, first_id, *atlas_ids}
    assert {match.volume for match in torsos.find(covers="Left lobe")} == expected_ids
    assert {row["volume_id"] for row in sql(torsos, "SELECT * FROM covering('Left lobe')")} == expected_ids
    (fetched,) = torsos.fetch(abdomen_id, range="left-lobe", out=tmp_path / "fetched")
    assert fetched.complete

    torsos.model.export(tmp_path / "atlas.npz")
    locator = Locator(tmp_path / "atlas.npz")
    assert locator.organs() == torsos.organs()
    assert [(info.people, info.mean_error_mm < 4) for info in locator.organs()] == [(5, True)] * 2
    (file_location,) = locator.locate(torso_scans / "chest")
    assert file_location.organs["heart"].low_interval_mm == pytest.approx(low, abs=0.3)
    assert locator.crop(make_nifti(render_torso(HEIGHTS_MM, 30)), range="left_lobe").shape[2] in range(21, 30)

    with (
        postgres.create_database(source_url=empty_template) as url,
        connect(url, starter=False) as other_site,
    ):
        other_site.model.import_(tmp_path / "atlas.npz")
        assert other_site.organs() == torsos.organs()
        assert other_site.locate(torso_scans / "chest")[0].slices == file_location.slices

    torsos.forget(first_id, *atlas_ids)
    assert torsos.locate(torso_scans / "chest")[0].organs == {}
    assert torsos.organs() == []
