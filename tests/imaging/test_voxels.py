"""NIfTI, NRRD, MetaImage and arrays."""

import gzip
import itertools
import zlib

import nibabel
import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctloc_db.errors import RefusalError, UsageError
from ctloc_db.imaging.files import File
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.voxels.block import NO_ORIENTATION
from ctloc_db.imaging.voxels.cropping import crop_nibabel_image, make_axis_index
from ctloc_db.imaging.voxels.in_memory import read_array, read_image
from ctloc_db.imaging.voxels.voxel_file import VoxelFile
from tests.support.phantom import load_grid, make_nifti, make_phantom
from tests.support.reading import get_outcomes, read_whole_grid

HU = make_phantom(9, 40)[:, 4:-4].clip(-1024)
Z_MM = list(range(0, 45, 5))


def save_image(image, path):
    image.to_filename(path)
    return path


def assert_matches_phantom(path, z_mm=Z_MM):
    grid, actual_z_mm = load_grid(path)
    assert np.array_equal(grid, HU)
    assert actual_z_mm == pytest.approx(z_mm, abs=1e-3)


def test_nifti_is_read_in_every_axis_order(tmp_path):
    for order, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product([1, -1], repeat=3)
    ):
        assert_matches_phantom(
            save_image(make_nifti(HU).as_reoriented(np.column_stack([order, signs])), tmp_path / "a.nii.gz")
        )


def test_nifti_format_variants_are_read(tmp_path):
    affine = make_nifti(HU).affine
    assert_matches_phantom(save_image(nibabel.Nifti2Image(HU.T, affine), tmp_path / "two.nii"))
    assert_matches_phantom(save_image(nibabel.Nifti1Pair(HU.T, affine), tmp_path / "pair.hdr"))
    assert_matches_phantom(save_image(make_nifti(HU.astype("f8")), tmp_path / "float.nii"))
    assert_matches_phantom(save_image(make_nifti(np.where(HU == -1024, np.nan, HU)), tmp_path / "nan.nii"))
    assert_matches_phantom(save_image(nibabel.Nifti1Image(HU.T[..., None], affine), tmp_path / "four.nii"))
    big_endian = nibabel.Nifti1Header(endianness=">")
    assert_matches_phantom(save_image(nibabel.Nifti1Image(HU.T, affine, big_endian), tmp_path / "big.nii"))
    scaled = make_nifti((2 * (HU + 1024)).astype("u2"))
    scaled.header.set_slope_inter(0.5, -1024)
    assert_matches_phantom(save_image(scaled, tmp_path / "scaled.nii"))
    metres = make_nifti(HU, 0.005, 0.0025)
    metres.header.set_xyzt_units("meter")
    assert_matches_phantom(save_image(metres, tmp_path / "metres.nii"))
    data = make_nifti(HU).to_bytes()
    (tmp_path / "multi-member").write_bytes(gzip.compress(data[:5000]) + gzip.compress(data[5000:]))
    assert_matches_phantom(tmp_path / "multi-member")


def test_sform_overrides_qform_with_note(tmp_path):
    image = make_nifti(HU)
    image.set_qform(np.diag([-2.5, -2.5, 1, 1]), 1, update_affine=False)
    assert_matches_phantom(save_image(image, tmp_path / "a.nii"))
    assert "disagree" in next(read_scans(tmp_path)).notes[0]


def test_missing_orientation_adds_note(tmp_path):
    image = nibabel.Nifti1Image(HU.T, None)
    image.header.set_zooms((2.5, 2.5, 5))
    (volume,) = read_scans(save_image(image, tmp_path / "a.nii"))
    assert volume.notes == [NO_ORIENTATION]
    assert np.diff(volume.z_mm) == pytest.approx(5)


def test_each_time_point_yields_one_volume(tmp_path):
    image = nibabel.Nifti1Image(np.stack([HU.T, HU.T + 9], axis=-1), make_nifti(HU).affine)
    first, second = read_scans(save_image(image, tmp_path / "a.nii.gz"))
    assert np.array_equal(read_whole_grid(second), HU + 9)
    assert first.fingerprint() != second.fingerprint()


def test_fingerprint_depends_on_voxels_and_geometry(tmp_path):
    def compute_fingerprint(image, name):
        return next(read_scans(save_image(image, tmp_path / name))).fingerprint()

    expected = compute_fingerprint(make_nifti(HU), "a.nii")
    assert expected == compute_fingerprint(make_nifti(HU), "b.nii.gz")
    assert expected not in (
        compute_fingerprint(make_nifti(HU + 1), "c.nii"),
        compute_fingerprint(make_nifti(HU, 4), "d.nii"),
    )


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ((HU > 0).astype("u1"), "not-hounsfield"),
        ((HU - HU.mean()) / HU.std(), "not-hounsfield"),
        (HU + 1024, "not-hounsfield"),
        (HU.astype("c8"), "not-hounsfield"),
        (HU[:, 16:17], "not-transverse"),
    ],
    ids=["mask", "normalised", "shifted", "complex", "coronal-slice"],
)
def test_non_ct_nifti_is_refused(values, reason, tmp_path):
    assert get_outcomes(read_scans(save_image(make_nifti(values), tmp_path / "a.nii"))) == [reason]


@pytest.mark.parametrize(
    "shape", [(30000, 30000, 10), (512, 512, 30000), (4000, 4000, 4000), (64, 64, 9, 500)]
)
def test_oversized_shape_is_refused_from_header(shape, tmp_path):
    header = make_nifti(HU, 1, 0.35).header
    header.set_data_shape(shape)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    assert [result.reason for result in read_scans(tmp_path)] == ["too-large"]


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_truncated_file_is_refused_even_for_intact_slices(name, tmp_path):
    path = save_image(make_nifti(HU), tmp_path / name)
    path.write_bytes(path.read_bytes()[:-500])
    (volume,) = read_scans(path)
    with pytest.raises(RefusalError, match="truncated"):
        volume.read_grid([0])


def test_wrong_gzip_checksum_is_refused(tmp_path):
    data = bytearray(gzip.compress(make_nifti(HU).to_bytes(), compresslevel=0))
    data[5000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    assert get_outcomes(read_scans(tmp_path)) == ["unreadable"]


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
@pytest.mark.parametrize("encoding", ["raw", "gzip"])
@pytest.mark.parametrize(("space", "sign"), [("left-posterior-superior", 1), ("RAS", -1)])
def test_nrrd_is_read(name, encoding, space, sign, tmp_path):
    directions = [[0, 2.5 * sign, 0], [0, 0, -5], [2.5 * sign, 0, 0]]
    header = {
        "space": space,
        "space directions": directions,
        "space origin": [0, 0, 140],
        "encoding": encoding,
    }
    nrrd.write(str(tmp_path / name), HU[::-1].transpose(1, 0, 2), header)
    assert_matches_phantom(tmp_path / name, np.add(Z_MM, 100))


def make_metaimage_header(data_file, is_compressed=False):
    return (
        f"ObjectType = Image\nNDims = 3\nBinaryData = True\nBinaryDataByteOrderMSB = False\n"
        f"CompressedData = {is_compressed}\nTransformMatrix = 0 1 0 -1 0 0 0 0 1\nOffset = 0 0 100\n"
        f"ElementSpacing = 2.5 2.5 5\nDimSize = 32 40 9\n"
        f"ElementType = MET_SHORT\nElementDataFile = {data_file}\n"
    ).encode()


@pytest.mark.parametrize("is_compressed", [False, True])
def test_metaimage_is_read(is_compressed, tmp_path):
    data = np.rot90(HU, axes=(1, 2)).tobytes()
    data = zlib.compress(data) if is_compressed else data
    (tmp_path / "a.mha").write_bytes(make_metaimage_header("LOCAL", is_compressed) + data)
    (tmp_path / "b.mhd").write_bytes(make_metaimage_header("b.raw", is_compressed).replace(b"\n", b"\r\n"))
    (tmp_path / "b.raw").write_bytes(data)
    assert_matches_phantom(tmp_path / "a.mha", np.add(Z_MM, 100))
    assert_matches_phantom(tmp_path / "b.mhd", np.add(Z_MM, 100))


def test_header_cannot_reference_other_directory(tmp_path):
    (tmp_path / "other.raw").write_bytes(HU.tobytes())
    (tmp_path / "upload").mkdir()
    for name in ("../other.raw", tmp_path / "other.raw"):
        (tmp_path / "upload" / "a.mhd").write_bytes(make_metaimage_header(name))
        assert get_outcomes(read_scans(tmp_path / "upload")) == ["unreadable"]


def test_read_array_accepts_stack_and_single_slice():
    volume = read_array(HU, (5, 2.5, 2.5))
    assert volume.z_mm.tolist() == Z_MM
    assert np.array_equal(volume.read_grid([8, 0]), HU[[8, 0]])
    assert np.array_equal(read_whole_grid(read_array(HU[3].tolist(), 2.5)), HU[3:4])
    assert np.array_equal(read_whole_grid(read_array(HU[3].repeat(2, axis=1), (2.5, 1.25))), HU[3:4])


@given(st.floats(0.7, 5), st.floats(0.7, 5), st.integers(-20, 20), st.integers(-20, 20))
def test_grid_preserves_area_and_centroid(row_mm, column_mm, y_mm, x_mm):
    def compute_coordinates(count, step_mm):
        return (np.arange(count) - (count - 1) / 2) * step_mm

    y, x = (
        compute_coordinates(round(160 / row_mm), row_mm),
        compute_coordinates(round(180 / column_mm), column_mm),
    )
    disc = np.hypot(y[:, None] - y_mm, x - x_mm) < 45
    (grid,) = read_whole_grid(read_array(np.where(disc, 0, -1000), (row_mm, column_mm)))
    water = (grid + 1000) / 1000
    assert water.sum() * 2.5**2 == pytest.approx(np.pi * 45**2, rel=0.05)
    assert np.average(compute_coordinates(len(grid), 2.5), weights=water.sum(1)) == pytest.approx(y_mm, abs=1)
    assert np.average(compute_coordinates(len(grid.T), 2.5), weights=water.sum(0)) == pytest.approx(
        x_mm, abs=1
    )


@pytest.mark.parametrize(
    ("hu", "spacing"),
    [
        (HU, 2.5),
        (HU, (1, 1)),
        (HU[0], 0),
        (HU[0], np.nan),
        (HU[0], "wide"),
        (HU[0, 0], 1),
        ("a", 1),
        (HU[:0], (1, 1, 1)),
    ],
)
def test_read_array_rejects_invalid_arguments(hu, spacing):
    with pytest.raises(UsageError):
        read_array(hu, spacing)


NRRD_FIELDS = {
    "type": "short",
    "dimension": "3",
    "space": "left-posterior-superior",
    "sizes": "40 32 9",
    "space directions": "(2.5,0,0) (0,2.5,0) (0,0,5)",
    "space origin": "(0,0,100)",
    "endian": "little",
    "encoding": "raw",
}
RAS_DIRECTIONS = "(-2.5,0,0) (0,-2.5,0) (0,0,5)"
TIME_FIELDS = {
    "dimension": "4",
    "sizes": "40 32 9 1",
    "space directions": "(-2.5,0,0,0) (0,-2.5,0,0) (0,0,5,0) (0,0,0,1)",
    "space origin": "(0,0,100,0)",
    "space units": '"mm" "mm" "mm" "s"',
}
HU_BYTES = HU.astype("<i2").tobytes()


def write_nrrd(path, overrides, data=HU_BYTES):
    """An override of None removes the field."""
    lines = [f"{name}: {value}" for name, value in (NRRD_FIELDS | overrides).items() if value is not None]
    path.write_bytes("\n".join(["NRRD0005", *lines, "", ""]).encode() + data)
    return path


def get_unit_fields(unit, unit_mm):
    pixel, step = 2.5 / unit_mm, 5 / unit_mm
    return {
        "space directions": f"({pixel},0,0) (0,{pixel},0) (0,0,{step})",
        "space origin": f"(0,0,{100 / unit_mm})",
        "space units": f'"{unit}" "{unit}" "{unit}"',
    }


@pytest.mark.parametrize(
    ("overrides", "data"),
    [
        ({"type": "SHORT", "encoding": "RAW", "kinds": "Domain DOMAIN Space"}, HU_BYTES),
        ({"type": "signed long long int"}, HU.astype("<i8").tobytes()),
        ({"endian": "BIG", "encoding": "GZ"}, gzip.compress(HU.astype(">i2").tobytes())),
        ({"sizes": None, "Sizes": "40 32 9", "space origin": None, "spaceorigin": "( 0, 0, 100 )"}, HU_BYTES),
        ({"space directions": "(2.5, 0, 0)  (0, 2.5, 0)\t(0, 0, 5)"}, HU_BYTES),
        ({"type:=CT\ncontent": "a:=b", "# type": "float"}, HU_BYTES),
        ({"line skip": "2", "byte skip": "3"}, b"a\nb\nxyz" + HU_BYTES),
        ({"space": "right anterior superior", "space directions": RAS_DIRECTIONS}, HU_BYTES),
        ({"space": "RightAnteriorSuperior", "space directions": RAS_DIRECTIONS}, HU_BYTES),
        (TIME_FIELDS | {"space": "right-anterior-superior-time"}, HU_BYTES),
        (TIME_FIELDS | {"space": "RAST"}, HU_BYTES),
        *(
            (get_unit_fields(unit, unit_mm), HU_BYTES)
            for unit, unit_mm in {"cm": 10, "Meters": 1000, "µm": 0.001, "millimetre": 1, "": 1}.items()
        ),
        (get_unit_fields("m", 1), HU_BYTES),
    ],
    ids=itertools.count(),
)
def test_nrrd_header_variants_are_read(overrides, data, tmp_path):
    assert_matches_phantom(write_nrrd(tmp_path / "a.nrrd", overrides, data), np.add(Z_MM, 100))
    assert not next(read_scans(tmp_path)).notes


@pytest.mark.parametrize("name", ["uint64", "uint64_t", "ulonglong", "unsigned long long int"])
def test_nrrd_uint64_is_scalar(name, tmp_path):
    path = write_nrrd(tmp_path / "a.nrrd", {"type": name}, (HU + 1024).astype("<u8").tobytes())
    (volume,) = read_scans(path)
    assert np.array_equal(volume.read([4])[0], HU[4] + 1024)


def test_nrrd_time_axis_may_be_first(tmp_path):
    overrides = TIME_FIELDS | {"space": "RAST", "sizes": "2 40 32 9"}
    overrides["space directions"] = "(0,0,0,1) (-2.5,0,0,0) (0,-2.5,0,0) (0,0,5,0)"
    data = np.stack([HU, HU + 9], axis=-1).astype("<i2").tobytes()
    first, second = read_scans(write_nrrd(tmp_path / "a.nrrd", overrides, data))
    assert np.array_equal(read_whole_grid(first), HU) and np.array_equal(read_whole_grid(second), HU + 9)


def test_nrrd_spacings_use_axis_units(tmp_path):
    overrides = dict.fromkeys(["space", "space directions", "space origin"])
    overrides |= {"spacings": "0.25 2.5 0.005", "units": '"cm" "mm" "m"', "data file": "Schädel.raw"}
    (tmp_path / "Schädel.raw").write_bytes(HU_BYTES)
    assert_matches_phantom(write_nrrd(tmp_path / "a.nhdr", overrides, b""))


def test_nrrd_unknown_unit_is_refused(tmp_path):
    assert get_outcomes(read_scans(write_nrrd(tmp_path / "a.nrrd", get_unit_fields("pixel", 1)))) == [
        "no-geometry"
    ]


@pytest.mark.parametrize(
    ("replacements", "dtype", "intercept"),
    [
        ({b"MSB = False": b"MSB = 1"}, ">i2", 0),
        ({b"BinaryData = True": b"BinaryData = T", b"MET_SHORT": b"MET_SHORT_ARRAY"}, "<i2", 0),
        ({b"ObjectType = Image": b"Modality = MET_MOD_CT", b"\nElementData": b"\n ElementData"}, "<i2", 0),
        ({b"2.5 2.5 5": b"0.25 0.25 0.5\nDistanceUnits = cm", b"0 0 100": b"0 0 10"}, "<i2", 0),
        ({b"MET_SHORT": b"MET_ULONG\nElementToIntensityFunctionOffset = -1024"}, "<u4", -1024),
        ({b"MET_SHORT": b"MET_ULONG_LONG\nElementToIntensityFunctionOffset = -1024"}, "<u8", -1024),
    ],
)
def test_metaimage_header_variants_are_read(replacements, dtype, intercept, tmp_path):
    header = make_metaimage_header("LOCAL")
    for old, new in replacements.items():
        header = header.replace(old, new)
    (tmp_path / "a.mha").write_bytes(header + np.rot90(HU - intercept, axes=(1, 2)).astype(dtype).tobytes())
    assert_matches_phantom(tmp_path / "a.mha", np.add(Z_MM, 100))


@pytest.mark.parametrize(
    "overrides",
    [
        {"quatern_d": 1.0000004},
        {"quatern_d": 1.0000004, "sform_code": 0},
        {"srow_x": 0, "srow_y": 0, "srow_z": 0},
        {"scl_slope": 1, "scl_inter": np.nan},
    ],
)
def test_nifti_header_defects_are_tolerated(overrides, tmp_path):
    image = make_nifti(HU)
    image.set_qform(image.affine, 1)
    data = image.to_bytes()
    header = nibabel.Nifti1Header(data[:348])
    for name, value in overrides.items():
        header[name] = value
    path = tmp_path / "a.nii"
    path.write_bytes(header.binaryblock + data[348:])
    assert_matches_phantom(path)
    assert not next(read_scans(path)).notes
    VoxelFile.from_file(File(str(path))).write_part(make_axis_index(2, [2, 4]), tmp_path / "cropped.nii")
    grid, z_mm = load_grid(tmp_path / "cropped.nii")
    assert np.array_equal(grid, HU[2:5]) and z_mm == pytest.approx(Z_MM[2:5])


def test_nibabel_image_with_rounded_quaternion_is_read_and_cropped():
    image = make_nifti(HU)
    image.set_qform(image.affine, 1)
    image.header["quatern_d"] = 1.0000004
    (volume,) = read_image(image)
    assert np.array_equal(read_whole_grid(volume), HU)
    assert crop_nibabel_image(image, make_axis_index(2, [2, 4])).get_qform()[2, 3] == 10
    assert image.header["quatern_d"] > 1


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (1 / 255, 0), (400 / 255, -160), (4, 0)])
def test_not_hounsfield_refusal_reports_range_of_all_read_slices(slope, intercept, tmp_path):
    stored = np.interp(HU, (-160, 240), (0, 200)).astype("u1")
    stored[0, 16, 20] = 255
    image = make_nifti(stored)
    image.header.set_slope_inter(slope, intercept)
    (volume,) = read_scans(save_image(image, tmp_path / "a.nii"))
    with pytest.raises(RefusalError, match=f"from {intercept} to {255 * slope + intercept:g}\\b"):
        read_whole_grid(volume)
