"""Padding and slices that are out of order, in real scans that the starter atlas has not seen."""

import numpy as np
import pytest

import ctloc_db
from ctloc_db import Reason
from ctloc_db.store.migrate import MIGRATIONS
from tests.support.orthanc import run_orthanc
from tests.support.phantom import load_grid, make_datasets, make_nifti
from tests.support.truth import get_slice_column

STEP_MM = 3.0
FILLS = ("air", "zero", "noise", "edge")


@pytest.fixture(scope="module")
def chest(shared):
    return load_grid(shared / "dicom" / "chest-implicit")[0][20:80]


@pytest.fixture(scope="module")
def locate():
    locator = ctloc_db.Locator()
    return lambda hu, step_mm=STEP_MM: locator.locate(hu, spacing_mm=(step_mm, 2.5, 2.5))[0]


def make_padding(fill, adjacent_slice, slice_count):
    shape = (slice_count, *adjacent_slice.shape)
    noise = np.random.default_rng(0).normal(20, 60, shape)
    values = {"air": -1000, "zero": 0, "noise": noise, "edge": adjacent_slice}[fill]
    return np.broadcast_to(values, shape).astype(np.int16)


def pad_ends(hu, fill, low_count=31, high_count=8):
    return np.concatenate([make_padding(fill, hu[0], low_count), hu, make_padding(fill, hu[-1], high_count)])


@pytest.mark.parametrize("fill", FILLS)
def test_padded_scan_matches_clean_scan(locate, chest, fill):
    expected, actual = locate(chest), locate(pad_ends(chest, fill))
    assert [located.reason for located in actual.slices] == [Reason.EMPTY] * 31 + [None] * 60 + [
        Reason.EMPTY
    ] * 8
    assert get_slice_column(actual)[31:91] == pytest.approx(get_slice_column(expected), abs=0.11)
    assert actual.summary == expected.summary
    assert actual.slices_in("lungs") == [index + 31 for index in expected.slices_in("lungs")]


@pytest.mark.parametrize("fill", FILLS)
def test_inserted_padding_does_not_distort_fit(locate, chest, fill):
    actual = locate(np.concatenate([chest[:25], make_padding(fill, chest[24], 15), chest[25:]]))
    actual_mm = get_slice_column(actual)
    assert len(actual.runs_mm) == 2
    assert actual_mm[np.isfinite(actual_mm)] == pytest.approx(get_slice_column(locate(chest)), abs=3)


@pytest.mark.parametrize("fill", FILLS)
def test_slices_replaced_by_padding_count_as_missing(locate, chest, fill):
    actual_mm = get_slice_column(
        locate(np.concatenate([chest[:25], make_padding(fill, chest[24], 15), chest[40:]]))
    )
    real_indices = np.r_[:25, 40:60]
    (expected,) = ctloc_db.Locator().locate(make_datasets(chest[real_indices], STEP_MM * real_indices))
    assert np.flatnonzero(np.isfinite(actual_mm)).tolist() == real_indices.tolist()
    assert actual_mm[real_indices] == pytest.approx(get_slice_column(expected), abs=0.11)


@pytest.mark.parametrize(("stride", "factor"), [(1, 6), (3, 9), (5, 5)])
def test_nearest_neighbour_upsampling_is_not_padding(locate, chest, stride, factor):
    location = locate(np.repeat(chest[::stride], factor, 0), STEP_MM * stride / factor)
    assert np.isfinite(get_slice_column(location)).all()


def test_slices_out_of_order_have_no_position(locate, chest):
    thick = chest[::2]
    order = np.arange(30)
    order[[3, 25]] = 25, 3
    swapped = locate(thick[order], 6)
    reasons = {index: located.reason for index, located in enumerate(swapped.slices) if located.reason}
    assert reasons == {3: Reason.INCONSISTENT, 25: Reason.INCONSISTENT}
    assert np.nanmax(np.abs(get_slice_column(swapped) - get_slice_column(locate(thick, 6)))) < 5
    lexicographic = locate(chest[sorted(range(60), key=lambda index: str(index + 1))])
    assert lexicographic.reason == Reason.INCONSISTENT


def test_fetch_from_server_never_selects_padding(client, locate, chest, tmp_path):
    expected_mm = get_slice_column(locate(chest))
    with_gap = chest.copy()
    with_gap[27:33] = -1000
    gap_mm = get_slice_column(locate(with_gap))[[26, 33]].mean()
    with run_orthanc(tmp_path / "pacs") as pacs:
        url = pacs.upload(make_datasets(pad_ends(chest, "edge", 8, 8), STEP_MM))
        (beyond,) = client.fetch(url, at=(expected_mm[0] - 20) / 1700, out=tmp_path / "beyond")
        url = pacs.upload(make_datasets(with_gap, STEP_MM))
        (inside,) = client.fetch(url, at=gap_mm / 1700, out=tmp_path / "inside")
    assert (beyond.reason, inside.reason) == (Reason.NOT_COVERED, Reason.NOT_COVERED)


def test_upgrade_corrects_stored_volumes_from_their_features(client, chest, tmp_path, sql):
    paths = [tmp_path / f"{name}.nii" for name in ("clean", *FILLS)]
    for path in paths:
        make_nifti(chest if path.stem == "clean" else pad_ends(chest, path.stem), STEP_MM).to_filename(path)
    clean_id, *padded_ids = (result.volume for result in client.index(*paths))
    expected = {volume_id: client.stored_location(volume_id) for volume_id in padded_ids}
    # In data of schema 0009 the fit extends over padding, and organs at a scan's end are `whole`.
    sql(client, "UPDATE slices SET position = 0.66 + z_mm / 1700 WHERE volume_id = ANY(%s)", padded_ids)
    sql(client, "UPDATE slices SET position = position + 0.001 WHERE volume_id = %s", clean_id)
    sql(client, "UPDATE organ_ends SET coverage = 'whole' WHERE volume_id = %s", clean_id)
    clean_slices = client.stored_location(clean_id).slices
    assert [match.volume for match in client.find(at="l1")] == padded_ids
    for path in paths:
        path.unlink()

    sql(client, next(MIGRATIONS.glob("sql/*_padding.sql")).read_text())
    with ctloc_db.connect(client.url) as upgraded:
        assert upgraded.find(at="l1") == upgraded.find(covers="lungs") == []
        assert upgraded.stored_location(clean_id).slices == clean_slices
        for volume_id, location in expected.items():
            actual_mm = get_slice_column(upgraded.stored_location(volume_id))
            assert actual_mm == pytest.approx(get_slice_column(location), abs=0.5, nan_ok=True)
    assert sql(client, "SELECT * FROM settings WHERE name LIKE 'recheck%'") == []
