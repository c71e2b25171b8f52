"""The working grids of atlas volumes, stored as one PNG per slice."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from sqlalchemy import exists, select

from ctloc_db.concurrency import count_free_cores, map_in_threads
from ctloc_db.store.bulk import copy_rows
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import grids
from ctloc_db.store.statements import equals_any, execute_statement, fetch_column, fetch_scalar

_PNG_OFFSET_HU = 1024  # PNG has no negative values


def write_grid(connection: Connection, volume_id: int, slices: Iterable[NDArray[np.int16]]) -> None:
    png_images = map_in_threads(_encode_png, slices, count_free_cores())
    types = {"volume_id": "int8", "slice_index": "int4", "png": "bytea"}
    copy_rows(connection, "grids", types, ((volume_id, index, png) for index, png in enumerate(png_images)))


def _encode_png(pixels: NDArray[np.int16]) -> bytes:
    return cv2.imencode(".png", (pixels + _PNG_OFFSET_HU).astype(np.uint16))[1].tobytes()


def has_grid(connection: Connection, volume_id: int) -> bool:
    return fetch_scalar(connection, select(exists().where(grids.c.volume_id == volume_id)))


def read_grid(connection: Connection, volume_id: int, slice_indices: Sequence[int]) -> NDArray[np.int16]:
    """The slices at `slice_indices`, in ascending order; empty if the volume has no grid."""
    is_requested = equals_any(grids.c.slice_index, map(int, slice_indices))
    query = (
        select(grids.c.png).filter_by(volume_id=volume_id).where(is_requested).order_by(grids.c.slice_index)
    )
    images = [
        cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
        for png in fetch_column(connection, query)
    ]
    return np.array(images, np.int16) - _PNG_OFFSET_HU


def delete_grid(connection: Connection, volume_id: int) -> None:
    execute_statement(connection, grids.delete().filter_by(volume_id=volume_id))
