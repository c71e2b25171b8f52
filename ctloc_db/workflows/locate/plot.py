"""Draws located volumes: a coronal view of each beside the body scale."""

import os
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import ConnectionPatch

from ctloc_db.anatomy.regions import REGIONS_MM
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, LANDMARK_HEIGHTS_MM
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.features.body import find_body_centre
from ctloc_db.imaging.grid import PIXEL_MM
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.prediction.gaps import split_at_gaps
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.results import Location

MAX_PLOTTED_VOLUMES = 6
_TICK_LANDMARKS = (
    "vertex",
    "c1",
    "t1",
    "carina",
    "t9",
    "t12",
    "l3",
    "iliac_crest",
    "femoral_head",
    "ischium",
    "knee",
    "ankle",
    "sole",
)
_ACCENT_COLOUR, _ORGAN_COLOUR = "#d9480f", "#66d9e8"


def check_image_filename(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError("The plot's filename must end in an image format, such as .png, .svg or .pdf.")


def plot_locations(
    located: Iterable[tuple[Volume | Skipped, Location]], path: str | os.PathLike[str]
) -> Iterator[Location]:
    """Yields each location, then plots the first `MAX_PLOTTED_VOLUMES` located volumes."""
    check_image_filename(path)
    plotted: list[tuple[Volume, Location]] = []
    for scan, location in located:
        if isinstance(scan, Volume) and location.ok and len(plotted) < MAX_PLOTTED_VOLUMES:
            plotted.append((scan.rotate_grid(location.quarter_turns - scan.quarter_turns), location))
        yield location
    if not plotted:
        raise CtlocError("No scan was located, so there is no plot.")
    figure = Figure(figsize=(9, 6 * len(plotted)), layout="constrained")
    for (view_axes, scale_axes), (volume, location) in zip(
        figure.subplots(len(plotted), 2, squeeze=False, width_ratios=(3, 1)), plotted, strict=True
    ):
        _draw_scale(scale_axes, location)
        _draw_view(view_axes, scale_axes, volume, location)
    figure.savefig(path, dpi=120)


def _draw_scale(axes: Axes, location: Location) -> None:
    for index, (name, (low, high)) in enumerate(REGIONS_MM.items()):
        axes.axhspan(low, high, color=("#e9ecef", "#f8f9fa")[index % 2])
        axes.text(0.95, (low + high) / 2, name, ha="right", va="center", color="#495057")
    for low, high in location.runs_mm:
        axes.axhspan(low, high, 0, 0.3, color=_ACCENT_COLOUR, linewidth=2)
    labels = [
        f"{name.upper() if name[1].isdigit() else name.replace('_', ' ')}  {LANDMARK_HEIGHTS_MM[name]}"
        for name in _TICK_LANDMARKS
    ]
    axes.set_yticks([LANDMARK_HEIGHTS_MM[name] for name in _TICK_LANDMARKS], labels, fontsize=8)
    axes.set(xticks=[], xlim=(0, 1), ylim=(0, BODY_HEIGHT_MM), title="height (mm)")
    axes.yaxis.tick_right()


def _draw_view(axes: Axes, scale_axes: Axes, volume: Volume, location: Location) -> None:
    axes.set_title(location.summary)
    middle_slice = volume.read_grid([len(volume) // 2])[0]
    if len(volume) < 5:  # too few for a coronal view
        axes.imshow(middle_slice, cmap="gray", vmin=-400, vmax=600)
        axes.set_axis_off()
        return
    slice_indices = sample_slices(volume.z_mm, PIXEL_MM, 800)
    row = round((find_body_centre(middle_slice) or (len(middle_slice) / 2,))[0])
    coronal = np.concatenate([grid[:, row] for grid in volume.iter_chunks(slice_indices.tolist())])
    x_mm = (np.arange(coronal.shape[1]) - coronal.shape[1] / 2) * PIXEL_MM
    axes.pcolormesh(
        x_mm,
        volume.z_mm[slice_indices],
        coronal,
        cmap="gray",
        vmin=-400,
        vmax=600,
        shading="gouraud",
        rasterized=True,
    )
    for below, above in pairwise(split_at_gaps(volume.z_mm)):  # the shading would interpolate across a gap
        axes.axhspan(volume.z_mm[below[-1]], volume.z_mm[above[0]], color="white")
    for number, (name, organ) in enumerate(location.organs.items(), 1):
        line_x_mm, ends_mm = x_mm[0] + 0.05 * number * np.ptp(x_mm), (organ.low_z_mm, organ.high_z_mm)
        axes.plot(
            (line_x_mm, line_x_mm), ends_mm, "-_" if organ.coverage == "whole" else ":_", color=_ORGAN_COLOUR
        )
        label = f"{name} ({organ.coverage})"
        axes.text(
            line_x_mm,
            sum(ends_mm) / 2,
            label,
            color=_ORGAN_COLOUR,
            fontsize=8,
            rotation=90,
            ha="right",
            va="center",
        )
    axes.set(aspect="equal", xticks=[], ylabel="z (mm)")
    located_slices = [located for located in location.slices if located.height_mm is not None]
    for end in (located_slices[0], located_slices[-1]):
        line = ConnectionPatch(
            (x_mm[-1], end.z_mm),
            (0, end.height_mm or 0),
            axes.transData,
            scale_axes.transData,
            color=_ACCENT_COLOUR,
        )
        line.set_in_layout(False)
        scale_axes.add_artist(line)
