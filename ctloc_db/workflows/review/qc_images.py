"""Draws the QC images of `review` and `fetch`: the spine and the ribs with named vertebrae, and one slice."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched, count
from math import ceil, sqrt
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.scale import VERTEBRAE
from ctloc_db.errors import RefusalError
from ctloc_db.imaging.grid import PIXEL_MM
from ctloc_db.imaging.output_directory import stage_files
from ctloc_db.imaging.rendering import render_full_slice, render_grid_slice
from ctloc_db.imaging.spine_views import is_body_cut, render_spine_views
from ctloc_db.imaging.volume import Volume
from ctloc_db.prediction.landmarks import interpolate_landmarks
from ctloc_db.prediction.position_estimate import PositionEstimate

type Image = NDArray[np.uint8]  # BGR

CUT_BODY_NOTE = "The field of view cuts the body in this slice"
_HEIGHT, _CAPTION_HEIGHT = 800, 70  # in pixels, as are the widths
_SAGITTAL_WIDTH, _RIBS_WIDTH, _AXIAL_WIDTH = 440, 580, 680
_CONTEXT_MM = 250.0  # shown above and below the middle of the marked slices
_MAX_EXTENT_MM = 4000.0
_MAX_PIXELS_PER_MM = 2.4
_SAGITTAL_WINDOW_HU, _RIBS_WINDOW_HU, _AXIAL_WINDOW_HU = (-150, 700), (50, 1000), (-160, 240)
_IMAGES_PER_SHEET, _SHEET_SCALE = 24, 0.5
_MARKER_COLOUR, _NAME_COLOUR, _ALERT_COLOUR = (0, 200, 255), (255, 230, 120), (90, 90, 255)


def draw_qc_image(
    volume: Volume, estimate: PositionEstimate | None, indices: range, caption: Sequence[str]
) -> tuple[Image, bool]:
    """Marks both ends of `indices`, and shows its middle slice. Also returns whether that cuts the body.

    A single slice gets bars for its interval. Without `estimate`, no vertebra is named.
    """
    z_mm, middle_index = volume.z_mm, indices[len(indices) // 2]
    low_mm, high_mm = z_mm[indices[0]], z_mm[indices[-1]]
    radius_mm = np.clip((high_mm - low_mm) / 2 + 30, _CONTEXT_MM, _MAX_EXTENT_MM / 2)
    is_shown = np.abs(z_mm - z_mm[middle_index]) <= radius_mm
    is_shown[list(indices)] |= high_mm - low_mm <= _MAX_EXTENT_MM
    views = render_spine_views(volume, np.flatnonzero(is_shown))
    extent_mm = len(views.ribs_hu) * PIXEL_MM
    scale = min((_HEIGHT - 10) / extent_mm, _MAX_PIXELS_PER_MM)

    def get_y(level_z_mm: float) -> int:
        return round(_HEIGHT / 2 + (views.top_z_mm - extent_mm / 2 + PIXEL_MM / 2 - level_z_mm) * scale)

    landmarks = interpolate_landmarks(z_mm, estimate.height_mm) if estimate else {}
    panels = [
        _draw_panel(
            views.sagittal_hu, _SAGITTAL_WINDOW_HU, _SAGITTAL_WIDTH, scale * PIXEL_MM, views.spine_row - 5
        ),
        _draw_panel(views.ribs_hu, _RIBS_WINDOW_HU, _RIBS_WIDTH, scale * PIXEL_MM, views.spine_column),
    ]
    for panel in panels:
        width = panel.shape[1]
        for name in VERTEBRAE:
            if name in landmarks and is_shown[np.abs(z_mm - landmarks[name]).argmin()]:
                y = get_y(landmarks[name])
                _draw_text(panel, name.upper(), (14, y + 7), _NAME_COLOUR, min(0.4 * scale, 0.65))
                cv2.line(panel, (58, y), (width // 2 - round(45 * scale), y), _NAME_COLOUR)
                cv2.circle(panel, (width // 2, y), 2 * (panel is panels[1]), _NAME_COLOUR, cv2.FILLED)
        for y in {get_y(low_mm), get_y(high_mm)}:
            cv2.line(panel, (0, y), (width, y), _MARKER_COLOUR)
        if estimate and len(indices) == 1 and np.isfinite(half_mm := estimate.half_interval_mm[middle_index]):
            ends = (width - 6, get_y(low_mm - half_mm)), (width - 6, get_y(low_mm + half_mm))
            cv2.line(panel, *ends, _MARKER_COLOUR, 5)
    axial_panel, is_cut = _draw_axial_panel(volume, middle_index)
    image = np.pad(np.hstack([*panels, axial_panel]), ((_CAPTION_HEIGHT, 0), (0, 0), (0, 0)))
    _draw_text(image, "   ".join([*caption[:1], *_describe_series(volume)]), (10, 28), _MARKER_COLOUR, 0.85)
    _draw_text(image, "   ".join(caption[1:]), (10, 58), _MARKER_COLOUR, 0.75)
    return image, is_cut


def write_png(image: Image, directory: Path, stem: str) -> Path:
    """Appends a number to `stem` if a different image already has that file name."""
    data = cv2.imencode(".png", image)[1].tobytes()
    for number in count(1):
        name = f"{stem}.png" if number == 1 else f"{stem}-{number}.png"
        with suppress(RefusalError):
            with stage_files(directory) as staging_directory:
                (staging_directory / name).write_bytes(data)
            break
    return directory / name


def draw_contact_sheets(image_paths: Sequence[str]) -> None:
    """Writes the sheets beside the images. At half size, the vertebrae can still be counted."""
    for sheet_paths in batched(image_paths, _IMAGES_PER_SHEET, strict=False):
        tiles = []
        for path in sheet_paths:
            image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
            assert image is not None
            tiles.append(cv2.resize(image, None, None, _SHEET_SCALE, _SHEET_SCALE, cv2.INTER_AREA))
        column_count = ceil(sqrt(len(tiles) / 3))
        tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
        sheet = np.vstack([np.hstack(row) for row in batched(tiles, column_count, strict=True)])
        write_png(sheet, Path(sheet_paths[0]).parent, "contact-sheet")


def _describe_series(volume: Volume) -> list[str]:
    """Omits the description, which can contain a name."""
    metadata = volume.header.details
    numbers = {"series": metadata.series_number, "acquisition": metadata.acquisition_number}
    labels = [f"{name} {number}" for name, number in numbers.items() if number is not None]
    return [metadata.study_date_text or "no date", *labels]


def _draw_axial_panel(volume: Volume, index: int) -> tuple[Image, bool]:
    (grid_hu,) = volume.read_grid([index])
    rendered = render_grid_slice(grid_hu)
    with suppress(RefusalError):  # an atlas volume may have only its grid
        if volume.read_full:
            rendered = render_full_slice(next(volume.read_full([index])), volume.quarter_turns)
    hu = rendered.hu
    panel = _draw_panel(
        hu, _AXIAL_WINDOW_HU, _AXIAL_WIDTH, _AXIAL_WIDTH / max(hu.shape), (hu.shape[1] - 1) / 2
    )
    instance_number = volume.images[index].instance_number
    image_label = f"slice {index}" if instance_number is None else f"image {instance_number}"
    _draw_text(panel, f"{image_label}   z = {volume.z_mm[index]:.1f} mm", (10, 30), _MARKER_COLOUR, 0.75)
    if is_cut := is_body_cut(grid_hu):
        _draw_text(panel, CUT_BODY_NOTE, (10, _HEIGHT - 20), _ALERT_COLOUR, 0.75)
    return panel, is_cut


def _draw_panel(
    hu: NDArray[np.int16 | np.float32],
    window_hu: tuple[int, int],
    width: int,
    scale: float,
    centre_column: float,
) -> Image:
    """Magnifies `hu` by `scale`, with its middle row and `centre_column` at the centre."""
    grey = np.interp(hu, window_hu, (0, 255)).astype(np.uint8)
    left, top = width / 2 - centre_column * scale, _HEIGHT / 2 - (len(hu) - 1) / 2 * scale
    matrix = np.array([[scale, 0, left], [0, scale, top]])
    canvas = cv2.warpAffine(grey, matrix, (width, _HEIGHT), flags=cv2.INTER_CUBIC)
    return np.repeat(canvas[..., None], 3, axis=2).astype(np.uint8)


def _draw_text(
    image: Image, text: str, origin: tuple[int, int], colour: tuple[int, ...], size: float
) -> None:
    for offset, text_colour in ((1, (0, 0, 0)), (0, colour)):  # a shadow keeps it legible on bone
        shifted = origin[0] + offset, origin[1] + offset
        cv2.putText(image, text, shifted, cv2.FONT_HERSHEY_SIMPLEX, size, text_colour, 2, cv2.LINE_AA)
