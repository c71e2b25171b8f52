import json
import shutil

import cv2
import numpy as np
import pydicom
import pytest

from ctloc_db import Reason, RefusalError, UsageError
from ctloc_db.features.body import find_body_centre
from ctloc_db.features.spine import find_spine_centre
from tests.support.phantom import load_grid, make_nifti, write_series
from tests.support.truth import read_landmarks


def get_matched_z_mm(alignment):
    return np.array(
        [(aligned_slice.z_mm, aligned_slice.matched_z_mm) for aligned_slice in alignment.slices], float
    ).T


def simulate_rescan(hu, step_mm, new_mm):
    """Interpolates `hu` at offsets `new_mm`, shifts it by (x, y) = (10, -7.5) mm and adds noise."""
    lower_indices, fraction = np.divmod(new_mm / step_mm, 1)
    lower_indices, fraction = lower_indices.astype(int), fraction[:, None, None]
    resampled = np.roll(
        hu[lower_indices] * (1 - fraction) + hu[lower_indices + 1] * fraction, (-3, 4), (1, 2)
    )
    return resampled + np.random.default_rng(0).normal(0, 25, resampled.shape)


def test_same_patient_on_two_dates_aligns_by_content(client, shared):
    names = ["volumes/hcc-007.nii.gz", "volumes/hcc-007-b.nii.gz"]
    z_a, z_b = get_matched_z_mm(alignment := client.align(*(shared / "corpus" / name for name in names)))
    a, b = (read_landmarks(shared / "corpus", name) for name in names)
    assert np.mean([abs(np.interp(a[name], z_a, z_b) - b[name]) for name in a.keys() & b.keys()]) < 3
    assert alignment.method == "content" and np.isnan(z_b[z_a < 75]).all()


def simulate_inspiration(hu, shift_slices):
    """Moves the tissue inside the ribs and anterior to the spine down by `shift_slices` slices."""
    moved = hu[:-shift_slices].copy()
    for pixels, above in zip(moved, hu[shift_slices:], strict=True):
        body = cv2.morphologyEx((pixels > -500).astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5)))
        outline = max(
            cv2.findContours(body, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], key=cv2.contourArea
        )
        filled = cv2.fillConvexPoly(np.zeros_like(body), cv2.convexHull(outline), 1)
        y, x = (
            np.indices(pixels.shape)
            - np.array(find_spine_centre(pixels, find_body_centre(pixels)))[:, None, None]
        )
        inside = (cv2.distanceTransform(filled, cv2.DIST_L2, 3) > 13) & (y < np.where(abs(x) < 12, -12, 10))
        inside &= np.maximum(pixels, above) < 250
        pixels[inside] = above[inside]
    return moved


@pytest.mark.parametrize("is_stored", [False, True])
def test_uncertainty_covers_breathing_and_follow_selects_bone_or_organs(client, shared, tmp_path, is_stored):
    hu, _ = load_grid(shared / "dicom" / "abdomen-5mm")
    pair = (
        write_series(tmp_path / "a", hu, 5.0),
        write_series(tmp_path / "b", simulate_inspiration(hu, 5), 5.0),
    )
    pair = client.index(*pair) if is_stored else pair
    alignment, expected_offsets_mm = client.align(*pair), {"bone": 0, "organs": -25}
    assert alignment.confidence < 0.3 and "Bone or organs lie" in alignment.notes[-1]
    for follow, offset_mm in expected_offsets_mm.items():
        assert abs(alignment.offset_mm - offset_mm) < alignment.uncertainty_mm
        actual = client.align(*pair, follow=follow)
        assert actual.follows == follow and actual.offset_mm == pytest.approx(offset_mm, abs=5)


@pytest.mark.parametrize(
    ("name", "bone_mm", "organs_mm"), [("hcc-007", [-83, -81], [-94, -71]), ("hcc-013", [-10, -9], [-7, -1])]
)
def test_uncertainty_covers_labelled_offsets_between_dates(client, shared, name, bone_mm, organs_mm):
    """`bone_mm` and `organs_mm` are the minimum and maximum offsets of labelled vertebrae and organ ends."""
    pair = [shared / f"corpus/volumes/{name}{date}.nii.gz" for date in ("", "-b")]
    alignment, bone = client.align(*pair), client.align(*pair, follow="bone")
    errors_mm = np.abs(np.subtract(bone_mm + organs_mm, alignment.offset_mm))
    assert errors_mm.max() - 1.25 < alignment.uncertainty_mm < 25  # organs are labelled to the nearest slice
    assert bone.follows == "bone" and np.abs(np.subtract(bone_mm, bone.offset_mm)).max() < 3


@pytest.mark.parametrize("scan", ["dicom/chest-implicit", "corpus/volumes/pelvic-ref-002.nii.gz"])
def test_overlapping_crops_align_despite_shifted_origin(client, shared, tmp_path, ctloc, scan):
    hu, z_mm = load_grid(shared / scan)
    step_mm, new_mm = z_mm[1] - z_mm[0], np.arange(71.3, 220, 4.4)
    make_nifti(hu[: round(160 / step_mm)], step_mm).to_filename(tmp_path / "a.nii")
    write_series(tmp_path / "b", simulate_rescan(hu, step_mm, new_mm), new_mm - 777)

    status, stdout, _ = ctloc("align", "--json", tmp_path / "a.nii", tmp_path / "b")
    result = json.loads(stdout)
    z_a, z_b = np.array(
        [(aligned_slice["z_mm"], aligned_slice["matched_z_mm"]) for aligned_slice in result["slices"]], float
    ).T
    assert (status, result["status"], len(z_a)) == (0, "aligned", round(160 / step_mm))
    assert np.isnan(z_b[z_a < 67]).all() and np.abs(z_b - z_a + 777)[z_a > 71].max() < 1.5
    assert result["offset_mm"] == pytest.approx(-777, abs=1.5) and result["confidence"] > 0.9
    last_slice = result["slices"][-1]
    matched_dataset = pydicom.dcmread(tmp_path / "b" / f"{last_slice['matched_slice']:04}.dcm")
    assert matched_dataset.SOPInstanceUID == last_slice["matched_instance_uid"]
    assert abs(matched_dataset.ImagePositionPatient[2] - last_slice["matched_z_mm"]) <= 2.21
    centre_a = [*((np.array(hu.shape[:0:-1]) - 1) * 1.25), 100, 1]
    assert np.array(result["matrix"]) @ centre_a == pytest.approx([10, -7.5, -677, 1], abs=2)


def test_align_accepts_stored_volumes_without_files_and_single_slices(torsos, chest, tmp_path):
    hu, z_mm = chest
    directories = [
        write_series(tmp_path / "a", hu[:60], z_mm[:60]),
        write_series(tmp_path / "b", hu[:29:-1], np.arange(69) * 3.0),  # upside down
    ]
    dataset = pydicom.dcmread(directories[0] / "0040.dcm")
    a, b = (torsos.index(directory)[0].volume for directory in directories)
    for directory in directories:
        shutil.rmtree(directory)
    z_a, z_b = get_matched_z_mm(alignment := torsos.align(a, str(b)))
    assert z_b[30:] == pytest.approx(z_mm[-1] - z_a[30:], abs=1) and np.isnan(z_b[:30]).all()
    assert alignment.matrix[2][2] == -1
    assert [aligned_slice.matched_slice for aligned_slice in torsos.align(dataset, b).slices] == [58]
    assert [aligned_slice.matched_slice for aligned_slice in torsos.align(a, dataset).slices] == [
        None
    ] * 40 + [0] + [None] * 19


def test_subvolume_matches_exactly_for_every_follow_value(torsos, chest, tmp_path, ctloc):
    hu, z_mm = chest
    whole, part = write_series(tmp_path / "a", hu, z_mm), write_series(tmp_path / "b", hu[10:50], z_mm[10:50])
    for follow in (None, "bone", "organs"):
        z_a, z_b = get_matched_z_mm(alignment := torsos.align(part, whole, follow=follow))
        assert z_b == pytest.approx(z_a, abs=0.2) and (alignment.follows, alignment.confidence) == (
            follow,
            0.99,
        )
    assert "following bone" in ctloc("align", part, whole, "--follow", "bone").stdout
    assert ctloc("fetch", whole, "--like", part, "--follow", "bone", "--out", tmp_path / "out").status == 0
    assert ctloc("fetch", whole, "--range", "t8:t9", "--follow", "bone", "--out", tmp_path / "no").status == 2
    with pytest.raises(UsageError, match="bone or organs"):
        torsos.align(part, whole, follow="skin")


def test_gap_in_b_is_not_covered(torsos, chest, tmp_path):
    hu, z_mm = chest
    indices = np.r_[10:40, 60:90]
    alignment = torsos.align(
        write_series(tmp_path / "a", hu, z_mm), write_series(tmp_path / "b", hu[indices], z_mm[indices])
    )
    assert np.flatnonzero(np.isfinite(get_matched_z_mm(alignment)[1])).tolist() == indices.tolist()


def test_different_patients_align_by_standard_body(client, shared, tmp_path, ctloc):
    names = "chest-implicit", "abdomen-5mm"
    a, b = (write_series(tmp_path / name, *load_grid(shared / "dicom" / name)) for name in names)
    z_a, z_b = get_matched_z_mm(alignment := client.align(a, b, plot=tmp_path / "pairs.png"))
    t12_a, t12_b = (read_landmarks(shared / "dicom", name)["t12"] for name in names)
    assert np.interp(t12_a, z_a, z_b) == pytest.approx(t12_b, abs=25)
    assert alignment.method == "standard-body" and alignment.confidence < 0.7
    assert (np.diff(z_b[np.isfinite(z_b)]) > 0).all()
    assert (tmp_path / "pairs.png").stat().st_size > 50_000
    assert "matched by the standard body" in ctloc("align", a, b).stdout


def test_disjoint_or_empty_scans_are_refused(torsos, chest, tmp_path, ctloc):
    hu, _ = chest
    a, b = write_series(tmp_path / "a", hu[:40], 3.0), write_series(tmp_path / "b", hu[50:], 3.0)
    status, stdout, stderr = ctloc("align", "--json", a, b)
    result = json.loads(stdout)
    assert (status, result["status"], result["reason"], result["matrix"]) == (
        1,
        "refused",
        "not-covered",
        None,
    )
    assert [aligned_slice["matched_z_mm"] for aligned_slice in result["slices"]] == [None] * 40
    assert "no level in common" in stderr
    air = write_series(tmp_path / "air", np.full((9, 64, 64), -1000))
    assert torsos.align(a, air).reason == torsos.align(air, air).reason == Reason.EMPTY


@pytest.mark.parametrize("name", ["lidc-idri-0006", "lidc-idri-0007", "openkbp-311", "qin-lsc-0049"])
def test_adjacent_ends_of_disjoint_parts_do_not_match(client, shared, name):
    hu, z_mm = load_grid(shared / f"corpus/volumes/{name}.nii.gz")
    step_mm, slice_count = z_mm[1] - z_mm[0], int(0.45 * (len(hu) - 1)) + 1
    new_mm = np.arange((slice_count - 1) * step_mm + 18, np.ptp(z_mm), 4)
    lower, upper = make_nifti(hu[:slice_count], step_mm), make_nifti(simulate_rescan(hu, step_mm, new_mm), 4)
    assert client.align(lower, upper).reason == Reason.NOT_COVERED


def test_features_of_different_descriptors_are_not_compared(torsos, chest, tmp_path):
    hu, z_mm = chest
    a = torsos.index(write_series(tmp_path / "a", hu[:70], z_mm[:70]))[0].volume
    b = torsos.index(write_series(tmp_path / "b", hu[30:], z_mm[30:]))[0].volume
    with torsos._context.database.transaction() as connection:
        connection.execute(
            """UPDATE features SET descriptor_id = (SELECT descriptor_id FROM models WHERE name = 'paper')
               WHERE volume_id = %s""",
            [b],
        )
    alignment = torsos.align(a, b)
    assert alignment.method == "standard-body" and "no features of one kind" in alignment.notes[0]
    assert abs(alignment.offset_mm) < 15


def test_invalid_references_report_reason(torsos, chest, tmp_path, monkeypatch, ctloc):
    hu, z_mm = chest
    source = write_series(tmp_path / "two" / "a", hu[:5], z_mm[:5])
    write_series(tmp_path / "two" / "b", hu[:5], z_mm[:5])
    for reference, reason in [
        (tmp_path / "two", "several-volumes"),
        (tmp_path / "no", "not-found"),
        (10**30, "not-found"),
    ]:
        with pytest.raises(RefusalError) as refusal:
            torsos.align(source, reference)
        assert refusal.value.reason == reason and str(tmp_path) not in refusal.value.message
    assert json.loads(ctloc("align", "--json", source, "99999").stdout)["reason"] == "not-found"
    assert ctloc("align", source, source, "--plot", "plot.txt").status == 2
    monkeypatch.chdir(tmp_path)
    source.rename("1")
    with pytest.raises(UsageError, match=r"id:1 or \./1"):
        torsos.align("1", "./1")
    assert torsos.align("id:1", "id:1").offset_mm == pytest.approx(0, abs=0.2)


def test_stored_volume_opens_lazily_with_positions(torsos, chest, tmp_path):
    hu, z_mm = chest
    directory = write_series(tmp_path / "a", hu, z_mm)
    volume = torsos.open_volume(torsos.index(directory)[0].volume)
    assert np.array_equal(volume.read_grid([7, 2]), hu[[7, 2]]) and volume.z_mm == pytest.approx(z_mm)
    stored, (located,) = torsos.stored_location(volume), torsos.locate(directory)
    assert (stored.status, stored.model, stored.regions) == ("located", located.model, located.regions)
    assert [aligned_slice.instance_uid for aligned_slice in stored.slices] == [
        aligned_slice.instance_uid for aligned_slice in located.slices
    ]
    assert stored.range_mm == pytest.approx(located.range_mm, abs=0.5)

    (added,) = torsos.add(directory, landmarks={"t12": -1080, "carina": -919})
    shutil.rmtree(directory)
    assert np.array_equal(torsos.open_volume(added.volume).read_grid([7, 2, 7]), hu[[7, 2, 7]])
    assert [match.volume for match in torsos.find(covers="t12:carina")] == [added.volume]
    with pytest.raises(RefusalError, match="not at this site"):
        torsos.open_volume(1).read_grid([0])


def test_slices_of_indexed_series_align_as_that_series(torsos, chest, tmp_path):
    hu, z_mm = chest
    today = write_series(tmp_path / "today", hu[20:60], z_mm[20:60], PatientID="a")
    prior = write_series(tmp_path / "prior", hu[10:80:2], z_mm[10:80:2] + 50, PatientID="a")
    today_id, prior_id = (result.volume for result in torsos.index(today, prior))
    expected = torsos.align(today_id, prior_id)
    assert expected.slices[7].matched_slice is not None
    datasets = [pydicom.dcmread(today / f"{index:04}.dcm") for index in (7, 8, 9)]
    for scan, rows in ((today / "0007.dcm", slice(7, 8)), (datasets, slice(7, 10)), (today, slice(None))):
        actual = torsos.align(scan, prior_id)
        assert (actual.slices, actual.uncertainty_mm) == (expected.slices[rows], expected.uncertainty_mm)
