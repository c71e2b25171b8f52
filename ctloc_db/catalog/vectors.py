"""Computes and stores an atlas volume's vectors, so that it votes."""

from itertools import batched

import numpy as np

from ctloc_db.catalog.context import Context
from ctloc_db.concurrency import count_free_cores, map_in_threads
from ctloc_db.features.descriptors import Descriptor
from ctloc_db.imaging.volume import PIPELINED_CHUNK_SLICES, Grid
from ctloc_db.inference.model import StoredModel
from ctloc_db.store import grids, models, raw_features, vectors, volumes
from ctloc_db.store.database import Connection
from ctloc_db.store.rows import Features
from ctloc_db.store.volumes import StoredVolume


def write_all_atlas_vectors(
    context: Context, connection: Connection, volume_id: int, grid: Grid | None = None
) -> None:
    """Includes old versions, so that a rollback loses no volume. A model being built backfills itself."""
    for info in models.list_models(connection):
        if info.ready:
            write_atlas_vectors(
                connection, context.database_atlas.get_model_by_id(connection, info.id), volume_id, grid
            )


def write_atlas_vectors(
    connection: Connection, model: StoredModel, volume_id: int, grid: Grid | None = None
) -> None:
    """Does nothing if the volume already has vectors for `model`, or was deleted."""
    volume = volumes.select_for_update(connection, volume_id)
    if volume is None or model.id in vectors.get_applied_model_ids(connection, volume_id):
        return
    features = None
    if model.settings.starter or volume.origin != "starter":
        features = raw_features.read_features(connection, volume_id, model.descriptor_id)
        if features is None and (
            features := extract_stored_features(connection, volume, model.descriptor, grid)
        ):
            raw_features.write_features(connection, volume_id, model.descriptor_id, features)
    if features is None:  # record an empty result, so that the volume is not processed again
        vectors.write_vectors(
            connection, "atlas_vectors", model.id, volume_id, np.empty(0, int), np.empty((0, 1), np.float32)
        )
        return
    has_landmarks = bool(volumes.read_annotations(connection, volume_id))
    position = volumes.read_slices(connection, volume_id).position
    labelled_indices = np.flatnonzero(np.isfinite(position)) if has_landmarks else np.arange(len(position))
    vectors.write_vectors(
        connection,
        "atlas_vectors",
        model.id,
        volume_id,
        labelled_indices,
        model.compute_vectors(features.values)[labelled_indices],
        votes_for_positions=has_landmarks,
    )


def extract_stored_features(
    connection: Connection, volume: StoredVolume, descriptor: Descriptor, grid: Grid | None = None
) -> Features | None:
    """Features from the stored working grid, at the precision that is stored; None without pixels.

    A caller that has just stored the grid passes it as `grid`, which saves decoding it.
    """
    if not grids.has_grid(connection, volume.id):
        return None
    chunks = (
        grids.read_grid(connection, volume.id, rows) if grid is None else grid[list(rows)]
        for rows in batched(range(volume.slice_count), PIPELINED_CHUNK_SLICES, strict=False)
    )
    values = np.concatenate(list(map_in_threads(descriptor.extract_features, chunks, count_free_cores())))
    return Features(np.arange(volume.slice_count), raw_features.round_to_stored_precision(values))
