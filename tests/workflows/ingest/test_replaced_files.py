"""A file that is added again: corrected, or overwritten with another scan."""

import numpy as np
import pytest

from tests.support.ingestion import get_statuses
from tests.support.phantom import make_nifti
from tests.support.torso import render_torso

CORRECTIONS = {
    "slice spacing": lambda hu: make_nifti(hu, 7.5),
    "pixel spacing": lambda hu: make_nifti(hu, 5.0, 2.0),
    "slice order": lambda hu: make_nifti(hu[::-1]),
    "mirrored": lambda hu: make_nifti(hu[:, :, ::-1]),
    "cropped": lambda hu: make_nifti(hu[2:]),
    "values": lambda hu: make_nifti(hu + np.int16(24)),
}


def generate_upper_abdomen(seed=0, offset_mm=0):
    return render_torso(np.arange(1100, 1310, 15) + offset_mm, seed)


def add_image(client, image, path, z_mm):
    image.to_filename(path)
    return client.add(path, landmarks={"t10": z_mm})[0]


@pytest.mark.parametrize("correction", CORRECTIONS)
def test_corrected_file_replaces_atlas_volume(empty_client, tmp_path, correction):
    hu, path = generate_upper_abdomen(), tmp_path / "scan.nii"
    old = add_image(empty_client, make_nifti(hu), path, 20)
    new = add_image(empty_client, CORRECTIONS[correction](hu), path, 30)
    assert (new.status, new.notes[-1]) == ("updated", f"Replaces volume {old.volume}")
    assert [volume.volume for volume in empty_client.volumes()] == [new.volume]


def test_corrected_file_replaces_atlas_volume_after_index(phantoms, tmp_path):
    hu, path = generate_upper_abdomen(), tmp_path / "scan.nii"
    old = add_image(phantoms, make_nifti(hu), path, 20)
    make_nifti(hu, 7.5).to_filename(path)
    assert get_statuses(phantoms.index(path)) == ["indexed"]
    assert phantoms.add(path, landmarks={"t10": 30})[0].notes[-1] == f"Replaces volume {old.volume}"


@pytest.mark.parametrize(
    "scan_options", [{"seed": 1}, {"offset_mm": 7}], ids=["other patient", "same patient"]
)
def test_different_scan_in_same_file_keeps_atlas_volume(empty_client, tmp_path, scan_options):
    old = add_image(empty_client, make_nifti(generate_upper_abdomen()), tmp_path / "scan.nii", 20)
    new = add_image(
        empty_client, make_nifti(generate_upper_abdomen(**scan_options)), tmp_path / "scan.nii", 20
    )
    assert new.status == "added" and f"Volume {old.volume}" in new.notes[-1]
    assert len(empty_client.volumes()) == 2
