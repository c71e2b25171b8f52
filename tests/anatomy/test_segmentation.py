import itertools
import json

import nibabel
import nrrd
import numpy as np
import pytest

from ctloc_db.anatomy.annotation_files import masks
from ctloc_db.anatomy.annotation_files.masks import read_masks
from ctloc_db.anatomy.annotation_files.rois import RoiLabeller
from ctloc_db.anatomy.annotation_files.segmentation import extract_landmarks, list_mask_rois
from ctloc_db.anatomy.annotation_files.totalsegmentator import VERSION_2_NAMES
from ctloc_db.anatomy.organ_parts import find_organ_part
from ctloc_db.errors import RefusalError

AFFINE = nibabel.affines.from_matvec(np.eye(3) * 5, [0, 0, -100])
EXPECTED_LANDMARKS = {
    "vertex": 776,
    "lung_apex": 545,
    "l3": 210,
    "iliac_crest": 150,
    "femoral_head": 20,
    "ischium": -50,
}


@pytest.fixture
def labels():
    """Blocks for bones and lungs, in RAS with 5 mm voxels."""
    labels = np.zeros((24, 20, 180), np.uint8)
    labels[8:16, 4:16, 150:175] = 91
    labels[2:8, 4:16, 100:130], labels[16:22, 4:16, 100:128] = 10, 12
    labels[10:14, 10:14, 60:65], labels[11:13, 4:10, 57:61] = 29, 29  # a vertebral body, and a lower arch
    labels[11, 11, 90], labels[11, 11, 70] = 29, 30  # an isolated voxel of L3, and a one-voxel L2
    labels[2:6, 4:8, 10:50], labels[18:22, 4:8, 10:52] = 77, 78
    labels[2:6, 10:14, 0:25], labels[18:22, 10:14, 0:25] = 75, 76
    labels[10:14, 16:18, 100:110] = 116
    return labels


def save_nifti(labels, path):
    nibabel.Nifti1Image(labels, AFFINE).to_filename(path)
    return path


def read_landmarks(path):
    return {
        annotation.landmark: round(annotation.z_mm, 3) for annotation in extract_landmarks(read_masks(path))
    }


def label_organs(path, roi_map=None):
    labeller = RoiLabeller(roi_map)
    actual = read_masks(path, labeller)
    organ_labels, _ = labeller.label_organs(list_mask_rois(actual), actual.z_mm[[0, -1]])
    return {organ: (label.low_z_mm, label.high_z_mm) for organ, label in organ_labels.items()}


def test_landmarks_are_independent_of_axis_order(labels, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "SLAB_VOXELS", 10_000)
    for axes, sign in itertools.product(itertools.permutations(range(3)), (1, -1)):
        image = nibabel.Nifti1Image(labels, AFFINE).as_reoriented(np.array([[axis, sign] for axis in axes]))
        image.to_filename(tmp_path / "mask.nii.gz")
        assert read_landmarks(tmp_path / "mask.nii.gz") == EXPECTED_LANDMARKS


def test_read_masks_accepts_float_labels_with_fourth_axis(labels, tmp_path):
    assert (
        read_landmarks(save_nifti(labels[..., None].astype(np.float32), tmp_path / "mask.nii"))
        == EXPECTED_LANDMARKS
    )


def test_read_masks_accepts_directory(labels, tmp_path):
    for label in [*np.unique(labels)[1:], 5]:
        save_nifti((labels == label).astype(np.uint8), tmp_path / f"{VERSION_2_NAMES[label]}.nii.gz")
    assert read_landmarks(tmp_path) == EXPECTED_LANDMARKS


@pytest.mark.parametrize("names", [{"29": "vertebrae_T4"}, {"vertebrae_T4": 29}])
def test_sidecar_names_override_built_in_names(labels, tmp_path, names):
    (tmp_path / "mask.json").write_text(json.dumps(names))
    assert read_landmarks(save_nifti(labels, tmp_path / "mask.nii.gz")) == {"t4": 210}


def test_truncated_structures_are_ignored(labels, tmp_path):
    labels[10:14, 16:18, 30:40] = 116
    assert set(read_landmarks(save_nifti(labels[:, :, 12:63], tmp_path / "short.nii"))) == {
        "iliac_crest",
        "femoral_head",
    }
    assert set(read_landmarks(save_nifti(labels[4:20], tmp_path / "narrow.nii"))) == {"vertex", "l3"}


def test_organ_labels_span_all_parts_and_omit_truncated_ends(labels, tmp_path):
    def read_organ_ends(labels):
        organ_ends = label_organs(save_nifti(labels, tmp_path / "mask.nii"))
        return {organ: organ_ends[organ] for organ in organ_ends.keys() & {"lungs", "liver", "kidneys"}}

    assert read_organ_ends(labels) == {}  # the upper lobes alone are not the lungs
    labels[2:8, 4:16, 85:100], labels[16:22, 4:16, 88:100] = 11, 14
    labels[15:23, 4:16, 66:87], labels[15:17, 4:6, 30:33] = 5, 5  # with an isolated component
    labels[2:6, 4:8, 55:75], labels[18:22, 1:3, 52:70] = 3, 2
    assert read_organ_ends(labels) == {"lungs": (325, 545), "liver": (230, 330), "kidneys": (160, 270)}
    assert read_organ_ends(labels[:, :, 54:105]) == {
        "lungs": (55, None),
        "liver": (-40, 60),
        "kidneys": (None, 0),
    }
    assert set(read_organ_ends(labels[:23])) == {"lungs", "kidneys"}  # the image border truncates the liver


def test_mask_is_named_by_its_file_or_by_the_map(labels, tmp_path):
    mask = (labels == 91).astype(np.uint8)
    assert label_organs(save_nifti(mask, tmp_path / "Heart.nii.gz")) == {"heart": (650, 770)}
    assert label_organs(save_nifti(mask, tmp_path / "a.nii"), {"1": "my gland"}) == {"my_gland": (650, 770)}
    with pytest.raises(RefusalError, match="does not name its labels"):
        label_organs(save_nifti(labels, tmp_path / "liver.nii"))


def test_unknown_label_scheme_is_refused(labels, tmp_path):
    with pytest.raises(RefusalError, match="does not name its labels"):
        read_masks(save_nifti(np.where(labels > 104, 0, labels), tmp_path / "mask.nii"))


def test_invalid_files_are_refused(labels, tmp_path):
    file_bytes = save_nifti(labels, tmp_path / "whole.nii").read_bytes()
    (tmp_path / "truncated.nii").write_bytes(file_bytes[:5000])
    (tmp_path / "text.nii.gz").write_text("no image")
    header = nibabel.load(tmp_path / "whole.nii").header.copy()
    header.set_data_shape((30_000, 30_000, 30_000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    reasons = {
        "truncated.nii": "unreadable",
        "text.nii.gz": "unreadable",
        "huge.nii": "too-large",
        "no": "not-found",
    }
    for name, reason in {**reasons, ".": "bad-annotation"}.items():
        with pytest.raises(RefusalError) as refusal:
            read_masks(tmp_path / name)
        assert refusal.value.reason == reason


def test_built_in_labels_match_totalsegmentator(shared):
    names = json.loads((shared / "corpus" / "totalsegmentator-example-labels.json").read_text())
    assert {label: names[str(label)] for label in range(1, len(names) + 1)} == VERSION_2_NAMES


@pytest.mark.parametrize("layer_count", [1, 2])
@pytest.mark.parametrize("encoding", ["raw", "gzip"])
def test_slicer_segmentation_matches_nifti(labels, tmp_path, layer_count, encoding):
    segment_names = {29: "L3 vertebra", 75: "left femur", 10: "superior lobe of left lung", 116: "sternum"}
    voxels, steps = np.zeros((layer_count, *labels.shape), np.uint8), np.diag([-5.0, -5, 5])
    header = {"space": "left-posterior-superior", "space origin": [0, 0, -100], "encoding": encoding}
    header["space directions"] = steps if layer_count == 1 else np.vstack([[np.nan] * 3, steps])
    for segment_index, label in enumerate(np.unique(labels)[1:].tolist()):
        layer, value = segment_index % layer_count, segment_index // layer_count + 1
        voxels[layer][labels == label] = value
        segment = {
            "Name": segment_names.get(label) or VERSION_2_NAMES[label],
            "Layer": layer,
            "LabelValue": value,
        }
        header |= {f"Segment{segment_index}_{key}": str(text) for key, text in segment.items()}
    nrrd.write(str(path := tmp_path / "a.seg.nrrd"), voxels.squeeze(), header)
    assert read_landmarks(path) == read_landmarks(
        save_nifti(labels, tmp_path / "a.nii")
    ) and "l3" in read_landmarks(path)
    for stop_offset in (0, 20, -100):
        (tmp_path / "truncated.seg.nrrd").write_bytes(path.read_bytes()[:stop_offset])
        with pytest.raises(RefusalError):
            read_masks(tmp_path / "truncated.seg.nrrd")


@pytest.mark.parametrize(
    ("segment_name", "expected"),
    [
        ("left kidney", "kidney_left"),
        ("Kidney, Right", "kidney_right"),
        ("inferior lobe of left lung", "lung_lower_lobe_left"),
        ("Lower lobe of lung, Right", "lung_lower_lobe_right"),
        ("right lower lobe", "lung_lower_lobe_right"),
        ("middle lobe of right lung", "lung_middle_lobe_right"),
        ("superior lobe of right lung", "lung_upper_lobe_right"),
        ("lung_lower_lobe_left", "lung_lower_lobe_left"),
        ("left lung", "lung_left"),
        ("Liver", "liver"),
        ("left kidney cyst", None),
        ("left lobe of liver", None),
        ("left hip implant", None),
    ],
)
def test_slicer_segment_names_map_to_structures(segment_name, expected, tmp_path):
    header = {"space": "RAS", "space directions": np.eye(3) / 2, "space units": ["cm"] * 3}
    header |= {"space origin": [0, 0, -10], "Segment0_Name": segment_name}
    nrrd.write(str(path := tmp_path / "a.seg.nrrd"), np.ones((4, 4, 3), np.int16), header)
    actual = read_masks(path)
    assert list(actual.structures) == [segment_name] and bool(actual.structures[segment_name]) == bool(
        expected
    )
    assert find_organ_part(segment_name) == (expected and find_organ_part(expected))
    assert actual.z_mm.tolist() == [-100, -95, -90]


def test_nifti_mask_in_metres_is_converted_to_mm(labels, tmp_path):
    image = nibabel.Nifti1Image(labels, np.diag([0.001, 0.001, 0.001, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "metres.nii")
    assert read_landmarks(tmp_path / "metres.nii") == pytest.approx(EXPECTED_LANDMARKS, abs=0.01)
