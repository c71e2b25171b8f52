"""`crop`, `slices_in` and `fetch` choose the same slices of an image, in any orientation."""

import dataclasses
import json

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st

import ctloc_db
from tests.support.phantom import load_grid, make_nifti, write_series
from tests.support.torso import generate_scan
from tests.support.truth import get_slice_column

RANGE = "l2:l3"
HEAD_FIRST = [[0, 1], [1, 1], [2, -1]]
SIDEWAYS = [[2, -1], [1, 1], [0, -1]]
ORIENTATIONS = st.tuples(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3)).map(
    np.transpose
)


@pytest.fixture(scope="module")
def locator(torso_atlas):
    return ctloc_db.Locator(torso_atlas)


@pytest.fixture(scope="module")
def scan():
    return make_nifti(generate_scan("abdomen")[0])


@pytest.fixture(scope="module")
def mask(scan):
    """Each voxel holds its slice index, counted from the feet."""
    return nibabel.Nifti1Image(np.indices(scan.shape, np.uint8)[2], scan.affine)


@pytest.fixture(scope="module")
def expected(locator, scan):
    rows = locator.locate(scan)[0].slices_in(RANGE)
    assert rows[0] > 0 and 6 < len(rows) < 20 and rows[0] != scan.shape[2] - 1 - rows[-1]
    return rows


def get_voxels(image):
    return np.asanyarray(image.dataobj)


def save_image(image, path):
    path.parent.mkdir(exist_ok=True)
    image.to_filename(path)
    return path


def assert_is_subvolume(part, whole, rows=None):
    """Asserts that `part` has the voxels, patient coordinates and axis order of a block of `whole`."""
    shift = np.linalg.solve(whole.affine, part.affine)
    start = np.rint(shift[:3, 3]).astype(int)
    assert shift == pytest.approx(nibabel.affines.from_matvec(np.eye(3), start), abs=1e-3)
    assert part.get_data_dtype() == whole.get_data_dtype() and part.shape != whole.shape
    assert np.array_equal(
        get_voxels(part), get_voxels(whole)[tuple(map(slice, start, start + part.shape[:3], strict=False))]
    )
    if rows is not None:
        assert np.unique(get_voxels(part)).tolist() == rows


@settings(max_examples=5)
@given(ORIENTATIONS, ORIENTATIONS)
def test_crop_preserves_orientation(locator, scan, mask, expected, scan_orientation, mask_orientation):
    images = (
        scan.as_reoriented(scan_orientation),
        mask.as_reoriented(scan_orientation),
        mask.as_reoriented(mask_orientation),
    )
    (location,) = locator.locate(images[0])
    assert (
        np.unique(get_voxels(images[1]).take(location.slices_in(RANGE), location.slice_axis)).tolist()
        == expected
    )
    *parts, cropped_array = locator.crop(*images, get_voxels(images[1]), range=RANGE)
    for part, whole, rows in zip(parts, images, (None, expected, expected), strict=True):
        assert_is_subvolume(part, whole, rows)
    assert np.array_equal(cropped_array, get_voxels(parts[1]))


def test_in_memory_types_match_file_and_keep_their_type(locator, scan, expected, tmp_path):
    path = save_image(scan.as_reoriented(SIDEWAYS), tmp_path / "scan.nii.gz")
    image, itk = nibabel.load(path), SimpleITK.ReadImage(path)
    pair = image.get_fdata(), image.affine
    from_file, *others = locator.locate(path, [image, itk], pair, (pair[0], pair[1].tolist()))
    assert [(location.slices, location.slice_axis) for location in others] == [(from_file.slices, 0)] * 4
    part, itk_part, (array, affine) = locator.crop(itk, itk, pair, range=RANGE)
    SimpleITK.WriteImage(part, tmp_path / "part.nii")
    assert_is_subvolume(written := nibabel.load(tmp_path / "part.nii"), image)
    assert np.array_equal(array, get_voxels(written)) and affine == pytest.approx(written.affine)
    assert itk_part.GetSize()[0] == len(expected)
    assert len(locator.crop(get_voxels(scan).T, spacing_mm=(5, 2.5, 2.5), range=RANGE)) == len(expected)
    json.dumps([from_file.as_dict(), dataclasses.asdict(from_file)])


def test_tensors_are_located_and_cropped_like_images(locator, scan):
    torch = pytest.importorskip("torch", reason="needs the train extra")
    image = scan.as_reoriented(SIDEWAYS)
    tensors = torch.tensor(get_voxels(image).copy()), torch.tensor(image.affine)
    expected, actual = locator.locate(image, tensors)
    assert (actual.slices, actual.slice_axis) == (expected.slices, 0)
    cropped_image, (cropped_tensor, _) = locator.crop(image, tensors, range=RANGE)
    assert torch.equal(cropped_tensor, torch.tensor(get_voxels(cropped_image).copy()))


def test_crop_preserves_scaling_qform_and_sform(locator, scan, tmp_path):
    image = nibabel.Nifti1Image((get_voxels(scan) + 1024).astype(np.uint16) * 2, None)
    image.header.set_slope_inter(0.5, -1024)
    image.set_qform(scan.affine, "scanner")
    image.set_sform(scan.affine, "talairach")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"labels"))
    whole = nibabel.load(path := save_image(image, tmp_path / "scan.nii"))
    (fetched,) = locator.fetch(path, range=RANGE, out=tmp_path / "out")
    cropped = locator.crop(whole, range=RANGE)
    for part in (cropped, nibabel.load(fetched.files[0])):
        assert_is_subvolume(part, whole)
        assert (part.header["qform_code"], part.header["sform_code"], part.dataobj.slope) == (1, 3, 0.5)
        assert (
            part.get_qform() == pytest.approx(part.affine)
            and part.header.extensions == whole.header.extensions
        )


@pytest.mark.parametrize("orientation", [HEAD_FIRST, SIDEWAYS])
@pytest.mark.parametrize("is_stored", [False, True])
def test_fetch_preserves_nifti_orientation(torsos, scan, mask, expected, tmp_path, orientation, is_stored):
    scan, mask = scan.as_reoriented(orientation), mask.as_reoriented(orientation)
    path, masks = (
        save_image(scan, tmp_path / "images/7.nii.gz"),
        save_image(mask, tmp_path / "labels/7.nii.gz"),
    )
    (fetched,) = torsos.fetch(
        torsos.index(path)[0] if is_stored else path, range=RANGE, masks=masks, out=tmp_path / "out"
    )
    assert fetched.files == (str(tmp_path / "out/7.nii.gz"), str(tmp_path / "out/labels-7.nii.gz"))
    assert_is_subvolume(nibabel.load(fetched.files[0]), scan)
    assert_is_subvolume(nibabel.load(fetched.files[1]), mask, expected)
    slice_indices = range(fetched.first_index, fetched.last_index + 1)
    assert np.unique(get_voxels(mask).take(slice_indices, fetched.slice_axis)).tolist() == expected
    assert any("head first" in note for note in fetched.notes)
    if is_stored:
        assert torsos.stored_location(path).slices_in(RANGE) == list(slice_indices)


def test_fetch_accepts_4d_images_and_nrrd_masks(locator, scan, mask, expected, tmp_path):
    phases = nibabel.Nifti1Image(np.stack([get_voxels(scan), get_voxels(scan) + 3], 3), scan.affine)
    SimpleITK.WriteImage(
        SimpleITK.ReadImage(save_image(mask, tmp_path / "m.nii")), tmp_path / "mask.nrrd", True
    )
    path = save_image(phases, tmp_path / "phases.nii")
    results = locator.fetch(path, range=RANGE, masks=[tmp_path / "mask.nrrd", path], out=tmp_path / "out")
    for phase, fetched in zip(nibabel.four_to_three(phases), results, strict=True):
        for file, whole in zip(fetched.files, (phase, mask, phases), strict=True):
            assert_is_subvolume(nibabel.load(file), whole)
        assert fetched.files[1].endswith("mask.nii.gz")


def test_dicom_works_as_dataset_list_and_with_mask(
    locator, scan, mask, expected, tmp_path, ctloc, torso_atlas
):
    directory = write_series(tmp_path / "scan", get_voxels(scan).T)
    series = [pydicom.dcmread(file) for file in sorted(directory.iterdir(), reverse=True)]
    assert (
        sorted(series[i].InstanceNumber - 1 for i in locator.locate(series)[0].slices_in(RANGE)) == expected
    )
    arguments = (
        "fetch",
        directory,
        "--range",
        RANGE,
        "--atlas",
        torso_atlas,
        "--out",
        tmp_path / "out",
        "--with",
    )
    status, stdout, _ = ctloc(*arguments, save_image(mask, tmp_path / "elsewhere.nii"))
    assert status == 1 and "not on the scan's grid" in stdout and not (tmp_path / "out").exists()
    assert (
        ctloc(*arguments, tmp_path / "absent.nii").status
        == ctloc(*arguments, directory / "0001.dcm").status
        == 2
    )
    affine = mask.affine.copy()
    affine[:2, 3] = np.negative(series[0].ImagePositionPatient[:2])
    aligned_mask = nibabel.Nifti1Image(get_voxels(mask), affine).as_reoriented(HEAD_FIRST)
    assert ctloc(*arguments, save_image(aligned_mask, tmp_path / "mask.nii")).status == 0
    assert_is_subvolume(nibabel.load(tmp_path / "out" / "mask.nii"), aligned_mask, expected)


def test_transposed_array_message_states_axis_order(locator, scan):
    for spacing_mm in ((2.5, 2.5, 5), (5, 2.5, 2.5)):
        (location,) = locator.locate(scan.get_fdata(), spacing_mm=spacing_mm)
        assert not location.ok and "(slice, row, column)" in location.message
    assert np.isfinite(
        get_slice_column(locator.locate(scan.get_fdata().T, spacing_mm=(5, 2.5, 2.5))[0])
    ).all()


def test_crop_rejects_invalid_input(locator, scan, mask):
    noise = np.random.default_rng(0).normal(0, 400, scan.shape), scan.affine
    for images, body_range, reason in (
        ([scan], "knee", "not-covered"),
        ([noise], RANGE, "unfamiliar"),
        ([scan, mask.slicer[:, :, 1:]], RANGE, "bad-annotation"),
        ([scan, (get_voxels(mask), np.eye(4))], RANGE, "bad-annotation"),
        ([scan, get_voxels(mask).T], RANGE, "bad-annotation"),
    ):
        with pytest.raises(ctloc_db.RefusalError) as raised:
            locator.crop(*images, range=body_range)
        assert raised.value.reason == reason
    for image, options in (("scan.nii", {}), (get_voxels(scan), {}), (scan, {"margin_mm": -1})):
        with pytest.raises(ctloc_db.UsageError):
            locator.crop(image, range=RANGE, **options)


@pytest.mark.parametrize("organ", ["lungs", "liver"])
def test_organ_range_is_equal_for_crop_slices_in_and_fetch(shared, tmp_path, organ):
    """Only the starter's network detects organs, and only in real anatomy."""
    locator, scan = ctloc_db.Locator(), make_nifti(load_grid(shared / "dicom" / "abdomen-5mm")[0])
    mask = nibabel.Nifti1Image(np.indices(scan.shape, np.uint8)[2], scan.affine)
    scan, mask = scan.as_reoriented(HEAD_FIRST), mask.as_reoriented(HEAD_FIRST)
    (location,) = locator.locate(scan)
    slice_indices, detected = location.slices_in(organ), location.organs[organ]
    (fetched,) = locator.fetch(save_image(scan, tmp_path / "scan.nii"), range=organ, out=tmp_path / "out")
    part, cropped_mask = locator.crop(scan, mask, range=organ)
    assert list(range(fetched.first_index, fetched.last_index + 1)) == slice_indices
    assert np.array_equal(get_voxels(part), get_voxels(scan)[..., slice_indices])
    assert np.array_equal(get_voxels(part), get_voxels(nibabel.load(fetched.files[0])))
    assert (
        5.0 * get_voxels(cropped_mask).min() <= detected.low_z_mm + 2.5
        and 5.0 * get_voxels(cropped_mask).max() >= detected.high_z_mm - 2.5
    )
