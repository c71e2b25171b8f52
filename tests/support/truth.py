"""The labels of the scans in ../shared."""

import csv

import numpy as np

from ctloc_db.anatomy.labels import Annotation, label_slices


def read_landmarks(directory, scan):
    with (directory / "landmarks.csv").open() as file:
        return {row["landmark"]: float(row["z_mm"]) for row in csv.DictReader(file) if row["scan"] == scan}


def get_slice_column(location, name="height_mm"):
    return np.array([getattr(located, name) for located in location.slices], float)


def compute_true_heights(location, landmarks):
    return 1700 * label_slices(
        get_slice_column(location, "z_mm"), [Annotation.from_landmark(*pair) for pair in landmarks.items()]
    )


def compute_errors_mm(location, landmarks):
    return np.abs(get_slice_column(location) - compute_true_heights(location, landmarks))
