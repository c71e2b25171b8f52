"""Routes that read, replace and delete a scan's landmarks, organ ends and phase together."""

from typing import Annotated, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, FiniteFloat

from ctloc_db.anatomy.phases import Phase
from ctloc_db.errors import UsageError
from ctloc_db.store import copies
from ctloc_db.web.openapi import describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.state import Server
from ctloc_db.workflows.viewer import editing
from ctloc_db.workflows.viewer.editing import Labels, StoredLabels

router = APIRouter(prefix="/scans/{scan}/labels", tags=["Scans"])


class LabelsBody(BaseModel):
    """An organ has its low and its high `z_mm`, with null for an end outside the scan."""

    model_config = ConfigDict(extra="forbid")

    landmarks: dict[str, FiniteFloat] = {}
    organs: dict[str, tuple[FiniteFloat | None, FiniteFloat | None]] = {}
    phase: Phase | None = None


@router.get("", responses=describe_json_response(StoredLabels))
def get_labels(server: Server, scan: str) -> Response:
    """The scan's labels if its `role` is atlas, and its correction if it is archive."""
    view = server.scan_cache.get_view(scan)
    return _make_response(editing.read_labels(server.context, view.find_duplicate()))


@router.put("", responses=describe_json_response(StoredLabels))
def put_labels(
    server: Server,
    scan: str,
    body: LabelsBody,
    target: Annotated[Literal["atlas", "correction"], Query(description="A correction does not vote.")],
    if_match: Annotated[str | None, Header(description="The ETag from GET, to prevent lost updates.")] = None,
) -> Response:
    """Replaces the labels, as `ctloc add` or `ctloc correct` would. Also returns `status` and `notes`."""
    view, new = server.scan_cache.get_view(scan, refresh=True), Labels(**dict(body))
    with view.lock_annotations():
        previous = editing.read_labels(server.context, view.find_duplicate())
        if if_match not in (None, "*", previous.etag):
            raise HTTPException(412, "The labels have changed since they were read")
        result = (
            editing.replace_atlas_labels(server.context, view.volume, view.read_annotations(), new)
            if target == "atlas"
            else editing.replace_corrected_values(server.context, previous, new)
        )
        view.is_outdated()  # records the stored duplicate, so that forgetting it also removes the upload
        stored = editing.read_labels(server.context, view.find_duplicate())
    return _make_response(stored, status=result.status, notes=result.notes)


@router.delete("")
def delete_labels(server: Server, scan: str) -> Response:
    """Takes the scan out of the atlas, and returns its archive `volume`: null if it had no copy to keep."""
    view = server.scan_cache.get_view(scan, refresh=True)
    with view.lock_annotations():
        if (stored := view.find_duplicate()) is None or stored.role != "atlas":
            raise UsageError("The scan is not in the atlas.")
        with server.context.database.snapshot() as connection:
            has_copy = bool(copies.filter_located_volumes(connection, [stored.id]))
        if has_copy:
            editing.return_to_archive(server.context, stored)
        else:
            server.client.forget(stored.id)
    return make_json_response({"volume": stored.id if has_copy else None})


def _make_response(labels: StoredLabels, **fields: object) -> Response:
    response = make_json_response(vars(labels) | fields)
    response.headers["ETag"] = labels.etag
    return response
