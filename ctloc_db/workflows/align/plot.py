"""Plots sample slices of scan A beside their matches in scan B."""

import os

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctloc_db.imaging.volume import Volume
from ctloc_db.results import Alignment

_MAX_PAIRS = 5


def plot_pairs(alignment: Alignment, a: Volume, b: Volume, path: str | os.PathLike[str]) -> None:
    pairs = [
        (index, aligned_slice.matched_slice)
        for index, aligned_slice in enumerate(alignment.slices)
        if aligned_slice.matched_slice is not None
    ]
    pair_indices = np.unique(np.linspace(0, len(pairs) - 1, _MAX_PAIRS).round().astype(int))[::-1]
    figure = Figure(figsize=(7, 0.5 + 2.8 * len(pair_indices)), layout="constrained")
    figure.suptitle(f"Method: {alignment.method}; within {alignment.uncertainty_mm} mm (90%)")
    for (left, right), pair_index in zip(
        figure.subplots(len(pair_indices), 2, squeeze=False), pair_indices, strict=True
    ):
        _draw_slice(left, "A", a, pairs[pair_index][0])
        _draw_slice(right, "B", b, pairs[pair_index][1])
    figure.savefig(path, dpi=110)


def _draw_slice(axes: Axes, name: str, volume: Volume, index: int) -> None:
    axes.imshow(volume.read_grid([index])[0], cmap="gray", vmin=-400, vmax=600)
    axes.set_title(f"{name}: slice {index}, z = {volume.z_mm[index]:.1f} mm", fontsize=10)
    axes.set_axis_off()
