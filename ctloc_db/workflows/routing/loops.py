"""Detects a new volume that has come back from a destination.

Unaltered images need no detection: they are stored as a copy of their volume, not as a new volume.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from ctloc_db.imaging.sources.dimse.address import Peer
from ctloc_db.store import deliveries, volumes
from ctloc_db.store.contents import read_contents
from ctloc_db.store.database import Connection
from ctloc_db.store.deliveries import RoutedVolume
from ctloc_db.urls import is_url
from ctloc_db.workflows.routing.routes_file import Route

MAX_RELATED_SERIES = 50  # ends a loop that leaves no other evidence


@dataclass(frozen=True)
class Arrival:
    time: datetime  # when the index job was queued
    sender: str | None = None  # the calling AE title, if known


class LoopDetector:
    def __init__(
        self, connection: Connection, routes: Collection[Route], volume: RoutedVolume, arrival: Arrival
    ) -> None:
        self._connection, self._volume, self._arrival = connection, volume, arrival
        self._output_directories = [path for route in routes if isinstance(path := route.destination, Path)]

    @cached_property
    def pixel_digest(self) -> str | None:
        """None for a voxel file, which is a copy of any stored volume that has its pixels."""
        return hashlib.sha256(repr(sorted(self._checksums)).encode()).hexdigest() if self._checksums else None

    def describe_return(self, route: Route, location: str) -> str | None:
        """The evidence that the volume at `location` is output of `route`, or None."""
        if not is_url(location) and any(
            map(Path(location).resolve().is_relative_to, self._output_directories)
        ):
            return "Its files are in the output directory of a route"
        if isinstance(route.destination, Peer) and route.destination.title == self._arrival.sender:
            return "Its sender has the AE title of this route's destination"
        sent_volumes = deliveries.list_related_volumes(
            self._connection, route.name, self._volume, self.pixel_digest, self._arrival.time
        )
        for sent in sent_volumes:
            if self._has_images_of(sent):
                return f"It has the images of volume {sent.id}, which this route has sent"
            if self._is_derived_from(sent):
                return f"It is derived, and arrived after this route had sent volume {sent.id} of its study"
        if len({sent.series_uid for sent in sent_volumes}) >= MAX_RELATED_SERIES:
            return f"This route has sent {MAX_RELATED_SERIES} series with its study or its pixels"
        return None

    @cached_property
    def _checksums(self) -> set[int]:
        return self._read_checksums(self._volume.id)

    def _has_images_of(self, sent: RoutedVolume) -> bool:
        """Whether the volume keeps the image UIDs of `sent`, or its study and most of its pixels."""
        if sent.series_uid == self._volume.series_uid and (
            self._read_image_keys(self._volume.id) <= self._read_image_keys(sent.id)
        ):
            return True
        return sent.study_uid == self._volume.study_uid and (
            len(self._checksums & self._read_checksums(sent.id)) > len(self._checksums) / 2
        )

    def _is_derived_from(self, sent: RoutedVolume) -> bool:
        """A scanner may mark every phase of a study as derived, but numbers their acquisitions."""
        acquisition_numbers = {self._volume.acquisition_number, sent.acquisition_number} - {None}
        return bool(self._volume.derived) and len(acquisition_numbers) < 2

    def _read_checksums(self, volume_id: int) -> set[int]:
        contents = read_contents(self._connection, volume_id)
        return set(contents.checksums.values()) if contents else set()

    def _read_image_keys(self, volume_id: int) -> set[tuple[object, float]]:
        slices = volumes.read_slices(self._connection, volume_id)
        return {
            (uid or object(), round(z_mm, 1))
            for uid, z_mm in zip(slices.instance_uids, slices.z_mm.tolist(), strict=True)
        }
