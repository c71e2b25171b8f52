"""`View`: one volume's location, images, neighbours and landmarks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from ctloc_db.anatomy.labels import Annotation
from ctloc_db.anatomy.ranges import BodyRange
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import OpenedVolume, find_stored_volume
from ctloc_db.errors import Reason, RefusalError, UnavailableError, UsageError
from ctloc_db.imaging.grid import PIXEL_MM
from ctloc_db.imaging.rendering import (
    RenderedImage,
    SectionPlane,
    SectionRenderer,
    render_full_slice,
    render_grid_slice,
)
from ctloc_db.imaging.spine_views import SpineViews, render_spine_views
from ctloc_db.imaging.volume import Volume
from ctloc_db.prediction.selection import SliceSelection
from ctloc_db.results import Location, Neighbour
from ctloc_db.store import grids, volumes
from ctloc_db.store.volume_version import get_volume_version
from ctloc_db.workflows.fetch.selection import needs_pixels, select_in_range
from ctloc_db.workflows.locate.locate import locate_scan
from ctloc_db.workflows.locate.stored_location import get_stored_location
from ctloc_db.workflows.viewer.label import Label, build_label
from ctloc_db.workflows.viewer.landmarks import Landmark, compute_landmarks

SectionName = Literal[SectionPlane, "spine", "ribs"]


class View:
    """Loads pixels only when an image is requested. Thread-safe."""

    def __init__(self, context: Context, volume: Volume, location: Location | None = None) -> None:
        self._context, self._precomputed_location = context, location
        self.volume = volume
        self.stored = volume.stored if isinstance(volume, OpenedVolume) else None
        self._lock = threading.Lock()
        self._section_renderer: SectionRenderer | None = None
        self._spine_views: SpineViews | None = None
        self._is_grid_only = self.stored is not None and volume.location is None
        self._has_had_duplicate = False
        self.version = self._read_version(self.stored.id) if self.stored else None

    def is_outdated(self) -> bool:
        """Whether any process has forgotten or replaced the volume.

        An unstored volume is outdated if an earlier call found a stored duplicate that no longer exists.
        """
        if self.stored:
            return self.version is None or self.version != self._read_version(self.stored.id)
        if self.find_duplicate():
            self._has_had_duplicate = True
            return False
        return self._has_had_duplicate

    @cached_property
    def location(self) -> Location:
        """The stored positions of a stored volume, or else the default model's prediction."""
        if self._precomputed_location:
            return self._precomputed_location
        if isinstance(self.volume, OpenedVolume):
            return get_stored_location(self._context, self.volume)
        return locate_scan(self._context, self.volume, self._context.get_model(), neighbours=True)

    @cached_property
    def label(self) -> Label:
        return build_label(self._context, self.volume, self.stored, self.find_duplicate())

    def select_slices(self, body_range: BodyRange) -> SliceSelection | None:
        """Returns the slices that `fetch` would select; None if the volume is unstored or `needs_pixels`."""
        volume, organs = self.volume, body_range.organs + body_range.implied_organs
        if not isinstance(volume, OpenedVolume) or needs_pixels(self._context, volume, organs):
            return None
        return select_in_range(self._context, body_range, None, volume, volume)

    def slice(self, index: int, coarse: bool = False) -> RenderedImage:
        """Renders at source resolution, or from the working grid if `coarse` or if no source is readable."""
        self._validate_index(index)
        if self.volume.read_full and not (coarse or self._is_grid_only):
            try:
                return render_full_slice(next(self.volume.read_full([index])), self._quarter_turns)
            except RefusalError, UnavailableError:
                if not (self.stored and self.stored.role == "atlas"):
                    raise
                self._is_grid_only = True
        return render_grid_slice(self._upright_volume.read_grid([index])[0])

    def section(self, cut: SectionName, at: float | None = None, slab_mm: float = 0) -> RenderedImage:
        """The cuts "spine" and "ribs" follow the spine's curve, and ignore `at` and `slab_mm`."""
        if len(self.volume) < 2:
            raise UsageError("A coronal or sagittal section requires at least 2 slices.")
        if cut == "spine" or cut == "ribs":
            return self._render_spine_view(cut)
        with self._lock:
            self._section_renderer = self._section_renderer or SectionRenderer(self._upright_volume)
        return self._section_renderer.render_section(cut, at, slab_mm)

    def neighbours(self, index: int) -> list[Neighbour]:
        """Returns the neighbours of the queried slice nearest to `index`; queries `index` if none was."""
        self._validate_index(index)
        queried_slices = [result for result in self.location.slices if result.neighbours is not None]
        if not queried_slices:
            single_slice, model = self._extract_slice(index), self._context.get_model()
            queried_slices = locate_scan(self._context, single_slice, model, neighbours=True).slices
        nearest = min(
            queried_slices, key=lambda result: abs(result.z_mm - self.volume.z_mm[index]), default=None
        )
        atlas_slices = (nearest and nearest.neighbours) or []
        # A neighbour's volume may have been forgotten since the query.
        return [neighbour for neighbour in atlas_slices if self._read_version(neighbour.volume)]

    def has_pixels(self, volume_id: int) -> bool:
        """Whether the atlas stores a working grid for `volume_id`."""
        with self._context.database.snapshot() as connection:
            return grids.has_grid(connection, volume_id)

    def landmarks(self, annotations: Sequence[Annotation] | None = None) -> list[Landmark]:
        """Returns the volume's landmarks. `annotations` defaults to the stored annotations."""
        effective_annotations = self.read_annotations() if annotations is None else annotations
        height_mm = np.array([located_slice.height_mm for located_slice in self.location.slices], float)
        is_labelled = self.stored and not self.stored.has_predicted_positions
        if not len(height_mm) or (
            is_labelled and effective_annotations
        ):  # the stored heights are labels, not predictions
            height_mm = np.full(len(self.volume), np.nan)
        return compute_landmarks(self.volume.z_mm, height_mm, effective_annotations)

    @contextmanager
    def lock_annotations(self) -> Iterator[None]:
        """Holds an advisory lock, so that no other viewer changes these images' annotations."""
        with self._context.database.advisory_lock(f"annotating {self.volume.fingerprint()}"):
            yield

    @property
    def fingerprint(self) -> str | None:
        """A digest of the images, whether stored or not; None if they are damaged."""
        try:
            return self.volume.fingerprint()
        except RefusalError:
            return None

    def read_annotations(self) -> list[Annotation]:
        """Returns the annotations of the stored volume that has these images, if any."""
        stored = self.find_duplicate()
        with self._context.database.snapshot() as connection:
            return volumes.read_annotations(connection, stored.id) if stored else []

    def release_sections(self) -> None:
        """Frees the section renderer's memory."""
        self._section_renderer = None

    def find_duplicate(self) -> volumes.StoredVolume | None:
        """Returns the current row of the stored volume that has these images, if any."""
        if self.stored:
            with self._context.database.snapshot() as connection:
                return volumes.get_volume(connection, self.stored.id)
        try:
            return find_stored_volume(self._context, self.volume)
        except RefusalError:  # a damaged scan is never stored
            return None

    def _render_spine_view(self, name: str) -> RenderedImage:
        with self._lock:
            all_indices = np.arange(len(self.volume))
            self._spine_views = self._spine_views or render_spine_views(self._upright_volume, all_indices)
        hu = self._spine_views.ribs_hu if name == "ribs" else self._spine_views.sagittal_hu
        return RenderedImage(
            np.rint(hu).astype(np.int16), hu.shape[1] * PIXEL_MM, float(np.ptp(self.volume.z_mm))
        )

    def _read_version(self, volume_id: int) -> str | None:
        with self._context.database.snapshot() as connection:
            return get_volume_version(connection, volume_id)

    @cached_property
    def _upright_volume(self) -> Volume:
        """The volume rotated upright. A stored volume's grid needs no rotation."""
        return self.volume if self.stored else self.volume.rotate_grid(self._quarter_turns)

    @cached_property
    def _quarter_turns(self) -> int:
        if not self.stored:
            return self.location.quarter_turns
        with self._context.database.snapshot() as connection:
            return volumes.read_quarter_turns(connection, self.stored.id)

    def _extract_slice(self, index: int) -> Volume:
        volume, index_range = self.volume, slice(index, index + 1)
        return replace(
            volume,
            z_mm=volume.z_mm[index_range],
            images=volume.images[index_range],
            unreadable={},
            read_grid=lambda indices: volume.read_grid([index] * len(indices)),
        )

    def _validate_index(self, index: int) -> None:
        if not 0 <= index < len(self.volume):
            raise RefusalError(
                Reason.NOT_FOUND, f"`index` must be from 0 to {len(self.volume) - 1}, not {index}"
            )
