"""Routes for one scan's location and images."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from ctloc_db.anatomy.regions import format_level
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.prediction.gaps import compute_max_step_mm
from ctloc_db.web.openapi import PIXEL_RESPONSE, NeighbourSchema, ScanSchema, describe_json_response
from ctloc_db.web.responses import make_json_response, make_pixel_response
from ctloc_db.web.scan_cache import get_upload_path
from ctloc_db.web.state import Server
from ctloc_db.workflows.locate.locate import REFUSAL_MESSAGES
from ctloc_db.workflows.viewer.view import SectionName, View

router = APIRouter(prefix="/scans/{scan}", tags=["Scans"])
_UNREADABLE_MESSAGE = "Cannot place: the slice's file is damaged or truncated. Copy it again from its source"


def build_label_json(scan: str, view: View) -> dict[str, Any]:
    """An upload's `location` is its client-side path."""
    upload_fields = {} if view.stored or view.volume.location else {"location": get_upload_path(view.volume)}
    return {"scan": scan, "role": view.stored and view.stored.role} | vars(view.label) | upload_fields


def build_scan_json(scan: str, view: View) -> dict[str, Any]:
    slices = [replace(located_slice, neighbours=None) for located_slice in view.location.slices]
    return replace(view.location, slices=slices).as_dict() | {
        **build_label_json(scan, view),
        "frame_of_reference_uid": view.volume.header.frame_of_reference_uid,
        "reasons": {
            located_slice.reason: REFUSAL_MESSAGES.get(located_slice.reason, _UNREADABLE_MESSAGE)
            for located_slice in slices
            if located_slice.reason
        },
        "levels": [
            None if located_slice.height_mm is None else format_level(located_slice.height_mm)
            for located_slice in slices
        ],
        "longest_step_mm": compute_max_step_mm(view.volume.z_mm),
        "version": view.version,
        "fingerprint": view.fingerprint,
    }


@router.get("", responses=describe_json_response(ScanSchema))
def get_scan(server: Server, scan: str) -> Response:
    """A scan's positions as `locate` returns them, and in `levels` each slice's level in words."""
    return make_json_response(build_scan_json(scan, server.scan_cache.get_view(scan, refresh=True)))


@router.get("/version", responses=describe_json_response(str | None))
def get_version(server: Server, scan: str) -> Response:
    """A string that changes when a stored volume changes. Check it before showing a cached image."""
    return make_json_response(server.scan_cache.get_view(scan, transient=True).version)


@router.get("/slices/{index}", response_class=Response, responses=PIXEL_RESPONSE)
def get_slice(
    server: Server,
    scan: str,
    index: int,
    coarse: Annotated[bool, Query(description="In pixels of 2.5 mm, as the atlas stores them.")] = False,
) -> Response:
    """One slice in patient orientation. `index` starts at 0 and increases with z."""
    # Thumbnails come from many volumes, and must not evict the displayed scans from the cache.
    view = server.scan_cache.get_view(scan, transient=coarse)
    return make_pixel_response(view.slice(index, coarse))


@router.get("/slices/{index}/neighbours", responses=describe_json_response(NeighbourSchema, is_list=True))
def get_neighbours(server: Server, scan: str, index: int) -> Response:
    """The atlas slices that voted for a slice. `picture` is true if the atlas stores their pixels."""
    view = server.scan_cache.get_view(scan)
    return make_json_response(
        [
            asdict(neighbour)
            | {
                "level": format_level(neighbour.position * BODY_HEIGHT_MM),
                "picture": view.has_pixels(neighbour.volume),
            }
            for neighbour in view.neighbours(index)
        ]
    )


@router.get("/sections/{cut}", response_class=Response, responses=PIXEL_RESPONSE)
def get_section(
    server: Server,
    scan: str,
    cut: SectionName,
    at: Annotated[
        float | None,
        Query(ge=0, le=1, description="From front to back, or right to left; by default through the spine."),
    ] = None,
    slab_mm: Annotated[
        float, Query(ge=0, le=100, description="The slab thickness for a maximum projection.")
    ] = 0,
) -> Response:
    """A coronal or sagittal section, from the highest slice down to the lowest. X-At is its position.

    `spine` is a sagittal section that follows the spine, and `ribs` a projection of the back.
    """
    return make_pixel_response(server.scan_cache.get_view(scan).section(cut, at, slab_mm))
