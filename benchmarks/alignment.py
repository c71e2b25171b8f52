"""The accuracy of `align` on real scans: `python benchmarks/alignment.py ../shared`.

The starter atlas contains the corpus, so only the series in `dicom/` are held out. The calibration of the
uncertainty is in `benchmarks/held_out/alignment.py`.
"""

import csv
import sys
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np

import ctloc_db
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.voxels.in_memory import read_array

ORIGIN_OFFSET_MM = 437.0


def make_volume(hu, z_mm):
    volume = read_array(hu, (1, 2.5, 2.5))
    volume.z_mm = z_mm
    return volume


def simulate_rescan(hu, z_mm, low_mm, high_mm, rng):
    """The crop from `low_mm` to `high_mm`, with another spacing, noise, in-plane shift and z origin."""
    step_mm = np.median(np.diff(z_mm)) * rng.uniform(1.1, 2)
    new_mm = np.arange(low_mm + rng.uniform(0, step_mm), high_mm, min(step_mm, 10))
    below, fraction = np.divmod(np.interp(new_mm, z_mm, np.arange(len(z_mm))), 1)
    below, fraction = below.astype(int), fraction[:, None, None].astype(np.float32)
    resampled = hu[below] * (1 - fraction) + hu[below + 1] * fraction
    resampled = np.roll(resampled, rng.integers(-6, 7, 2), (1, 2)) + 30 * rng.standard_normal(
        resampled.shape, np.float32
    )
    return make_volume(resampled, new_mm + ORIGIN_OFFSET_MM)


def get_matched_z_mm(alignment):
    pairs = [(match.z_mm, match.matched_z_mm) for match in alignment.slices if match.matched_z_mm is not None]
    return np.array(pairs).reshape(-1, 2).T


def measure_crops(client, paths, rows, label):
    rng = np.random.default_rng(0)
    for path in paths:
        (volume,) = read_scans(path)
        hu, z_mm = volume.read_grid(range(len(volume))), volume.z_mm
        at_35, at_45, at_55, at_70 = z_mm[0] + np.ptp(z_mm) * np.array([0.35, 0.45, 0.55, 0.7])
        upper = simulate_rescan(hu, z_mm, at_35, z_mm[-1], rng)
        single_index = np.searchsorted(z_mm, [at_55])
        for name, selection in (
            ("overlapping cuts", z_mm <= at_70),
            ("one slice against a cut", single_index),
        ):
            alignment = client.align(make_volume(hu[selection], z_mm[selection]), upper)
            z_a, z_b = get_matched_z_mm(alignment)
            rows[f"{name}, {label}"].append((alignment, np.abs(z_b - z_a - ORIGIN_OFFSET_MM)))
        lower = make_volume(hu[z_mm <= at_45], z_mm[z_mm <= at_45])
        disjoint = client.align(lower, simulate_rescan(hu, z_mm, at_45 + 15, z_mm[-1], rng))
        rows[f"cuts 15 mm apart, {label}"].append((disjoint, np.array([])))


def measure_landmarks(client, table, rows, label):
    landmarks = defaultdict(dict)
    with table.open() as file:
        for row in csv.DictReader(file):
            landmarks[row["scan"]][row["landmark"]] = float(row["z_mm"])
    for a, b in combinations(landmarks, 2):
        if common := landmarks[a].keys() & landmarks[b].keys():
            alignment = client.align(table.parent / a, table.parent / b)
            z_a, z_b = get_matched_z_mm(alignment)
            errors = [np.interp(landmarks[a][name], z_a, z_b) - landmarks[b][name] for name in common]
            rows[label].append((alignment, np.abs(errors)))


def main(shared):
    rows = defaultdict(list)
    with ctloc_db.connect() as client:
        measure_landmarks(client, shared / "dicom/landmarks.csv", rows, "two people, new")
        measure_crops(
            client, sorted(path for path in (shared / "dicom").iterdir() if path.is_dir()), rows, "new"
        )
        measure_crops(client, sorted((shared / "corpus/volumes").iterdir()), rows, "corpus")
    print("| case | pairs | aligned | by content | mean error (mm) | worst pair (mm) | confidence |")
    print("|---|---|---|---|---|---|---|")
    for label, results in rows.items():
        aligned = [alignment for alignment, _ in results if alignment.ok]
        by_content = sum(alignment.method == "content" for alignment in aligned)
        means = [errors.mean() for _, errors in results if len(errors)]
        statistics = " | | "
        if means:
            confidence = np.mean([alignment.confidence for alignment in aligned])
            statistics = f"{np.mean(means):.1f} | {max(means):.1f} | {confidence:.2f}"
        print(f"| {label} | {len(results)} | {len(aligned)} | {by_content} | {statistics} |")
    return rows


if __name__ == "__main__":
    main(Path(sys.argv[1]))
