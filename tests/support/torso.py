"""A generated torso whose slices encode their height in the standard body, and an atlas of such torsos.

It serves tests that need named levels, regions or organs. It says nothing about accuracy on real anatomy.
"""

import cv2
import numpy as np

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from tests.support.phantom import make_nifti, write_series

FIELD_OF_VIEW_MM = 320
ATLAS_HEIGHTS_MM = np.arange(820.0, 1540, 5)

# The z of each slice, and the offset from z to the height in the standard body.
GEOMETRY = {
    "chest": (np.arange(-1132.0, -837, 3), 2263.0),  # L2 to T1
    "abdomen": (np.arange(51) * 5.0 - 376.4, 1417.4),  # L4 to T8
    "pelvis": (np.arange(-120.0, 1, 5), 1010.0),
}
PATIENT_SEEDS = {"chest": 11, "abdomen": 12, "pelvis": 13}


def render_torso(heights_mm, seed=0, size=128):
    """HU at these heights. `seed` selects the patient: the body's proportions and the noise."""
    rng = np.random.default_rng(seed)
    scale = rng.uniform(0.92, 1.04, 2) * size / FIELD_OF_VIEW_MM
    phase = rng.uniform(0, 2 * np.pi)
    hu = np.full((len(heights_mm), size, size), -1000, np.int16)
    for pixels, height_mm in zip(hu, heights_mm, strict=True):
        for center_mm, radii_mm, value in _list_ellipses(height_mm, phase):
            center = np.rint(16 * (np.multiply(center_mm, scale) + (size - 1) / 2)).astype(int).tolist()
            radii = np.rint(16 * scale * radii_mm).astype(int).tolist()
            cv2.ellipse(pixels, center, radii, 0, 0, 360, value, cv2.FILLED, shift=4)  # 1/16 pixel
    return hu + rng.integers(-12, 13, hu.shape, np.int16)


def _list_ellipses(height_mm, phase):
    """(center, radii, HU) in drawing order. Orbits of different periods make each level unique."""

    def compute_orbit(period_mm, radius_mm, start=0.0):
        angle = 2 * np.pi * height_mm / period_mm + start
        return radius_mm * np.cos(angle), 0.7 * radius_mm * np.sin(angle)

    lung_mm = np.interp(height_mm, [800, 1170, 1300, 1430, 1560], [6, 16, 36, 22, 8])
    return [
        ((0, 0), (140, 104), -90),
        ((0, 0), (130, 94), 40),
        *((compute_orbit(130, 60, phase + start), 20, 130) for start in (0, 2.4)),
        ((-62, -8), (lung_mm, 1.3 * lung_mm), -800),
        ((62, -8), (0.7 * lung_mm, lung_mm), -800),
        (compute_orbit(310, 34), 9, -900),
        (compute_orbit(1100, 76), 15, 500),
        (compute_orbit(-430, 100), 11, 600),
        *((compute_orbit(period_mm, 118, 1), 8, 700) for period_mm in (170, -230)),
        ((0, 56), 19 + 3 * np.sin(height_mm / 4.5), 450),
    ]


def generate_scan(name, size=128):
    """The HU and `z_mm` of the scan `name` in `GEOMETRY`, of a patient who is not in the atlas."""
    z_mm, offset_mm = GEOMETRY[name]
    return render_torso(z_mm + offset_mm, PATIENT_SEEDS[name], size), z_mm


def get_landmarks(name):
    """The true z of each landmark inside the scan `name`."""
    z_mm, offset_mm = GEOMETRY[name]
    landmarks = {key: round(height_mm - offset_mm, 1) for key, height_mm in LANDMARK_HEIGHTS_MM.items()}
    return {key: z for key, z in landmarks.items() if z_mm[0] <= z <= z_mm[-1]}


def write_scans(directory):
    """Writes each scan in `GEOMETRY` as a DICOM series of 256 x 256 pixels. The pelvis is prone."""
    tags = {
        "chest": {"StudyDate": "19991126", "BodyPartExamined": "LUNG"},
        "abdomen": {"StudyDate": "19940417"},
        "pelvis": {
            "StudyDate": "19591231",
            "ImageOrientationPatient": [-1, 0, 0, 0, -1, 0],
            "ImagePositionPatient": lambda index: [159.375, 159.375, GEOMETRY["pelvis"][0][index]],
        },
    }
    for name in GEOMETRY:
        hu, z_mm = generate_scan(name, 256)
        hu = hu[:, ::-1, ::-1] if name == "pelvis" else hu
        write_series(directory / name, hu, z_mm, 1.25, SliceThickness=round(z_mm[1] - z_mm[0]), **tags[name])
    return directory


def fill_with_torsos(client, directory):
    """Adds five annotated torsos, and fits `paper` and the default model `robust`, on two descriptors."""
    z_by_landmark = {key: height_mm - ATLAS_HEIGHTS_MM[0] for key, height_mm in LANDMARK_HEIGHTS_MM.items()}
    for seed in range(5):
        path = directory / f"torso-{seed}.nii"
        make_nifti(render_torso(ATLAS_HEIGHTS_MM + seed, seed)).to_filename(path)
        landmarks = {key: z_by_landmark[key] - seed for key in ("ischium", "l5", "t12", "t6", "t1", "c3")}
        (result,) = client.add(path, landmarks=landmarks)
        assert result.status == "added", result
    client.model.fit(components=32)
    client.model.fit("robust", robust=True, bone_sectors=30, components=32)
    client.model.use("robust")
