"""Routes that list stored scans, parse a range and preview a download."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ctloc_db.errors import RefusalError
from ctloc_db.store.browsing import VolumeFilter
from ctloc_db.web.openapi import FetchPlan, RangeDefinition, describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.state import Server
from ctloc_db.workflows.viewer.label import VolumeListEntry, browse_volumes

router = APIRouter(tags=["Archive"])
Range = Annotated[str, Query(description="Such as t12:l3, chest, liver or 0.6:0.7.")]
_MAX_PAGE_SIZE = 1000


@router.get("/scans", responses=describe_json_response(VolumeListEntry, is_list=True))
def list_scans(
    server: Server,
    volume: Annotated[
        list[int] | None, Query(max_length=_MAX_PAGE_SIZE, description="Only these volume ids.")
    ] = None,
    only: VolumeFilter | None = None,
    text: Annotated[
        str,
        Query(
            max_length=200,
            pattern=r"^[^\x00]*$",
            description="Part of an id, hash, date, description or path.",
        ),
    ] = "",
    before: Annotated[int | None, Query(ge=1, lt=2**63, description="Only ids below this value.")] = None,
    limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = 100,
) -> Response:
    """The stored volumes whose pixels can be shown, the newest first."""
    entries = browse_volumes(server.context, volume or (), only, text, before, limit)
    return make_json_response([vars(entry) for entry in entries])


@router.get("/range", responses=describe_json_response(RangeDefinition))
def get_range(server: Server, range: Range) -> Response:
    """A range's definition: heights on the standard body, organs, or both."""
    body_range = server.context.parse_range(range)
    heights = (body_range.low_mm, body_range.high_mm) if body_range.has_heights else None
    return make_json_response(vars(RangeDefinition(heights, body_range.organs, body_range.implied_organs)))


@router.get("/fetch/plan", responses=describe_json_response(FetchPlan, is_list=True))
def plan_fetch(server: Server, volume: Annotated[list[int], Query(max_length=100)], range: Range) -> Response:
    """A preview of `/fetch` for each volume whose slices can be selected without reading pixels."""
    body_range, plans = server.context.parse_range(range), []
    for volume_id in volume:
        with suppress(RefusalError):
            view = server.scan_cache.get_view(str(volume_id), transient=True)
            if selection := view.select_slices(body_range):
                margin_mm = round(selection.margin_mm, 1)
                plans.append(FetchPlan(volume_id, len(selection.indices), margin_mm, selection.is_complete))
    return make_json_response([vars(plan) for plan in plans])
