"""Routes that receive uploaded scans."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from ctloc_db.web.openapi import FILES_REQUEST_BODY, LocationSchema, Upload, describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.routes.scans import build_label_json, build_scan_json
from ctloc_db.web.state import Server
from ctloc_db.web.temp_storage import erase_directory
from ctloc_db.web.upload_stream import receive_upload

router = APIRouter(tags=["Locate"])
Model = Annotated[str | None, Query(description="NAME or NAME@VERSION; the default model if omitted.")]


@router.post(
    "/locate",
    openapi_extra=FILES_REQUEST_BODY,
    responses=describe_json_response(LocationSchema, is_list=True),
)
async def locate(
    server: Server,
    request: Request,
    model: Model = None,
    each_slice: Annotated[bool, Query(description="Locate each slice independently.")] = False,
    neighbours: Annotated[bool, Query(description="List the atlas slices that voted.")] = False,
) -> Response:
    """Locates scans, with an entry for each line that `ctloc locate --json` prints. Nothing is stored."""
    options = {"model": model, "each_slice": each_slice, "neighbours": neighbours}
    with server.temp_storage.open_transfer() as directory:
        file, source = await receive_upload(request, directory, server.limits)
        # A generator, so the work runs in the thread pool.
        results = server.scan_cache.locate_upload(file, source, **options)
        response = await run_in_threadpool(
            lambda: make_json_response([location.as_dict() for _, location in results])
        )
        await run_in_threadpool(erase_directory, directory)
    return response


@router.post(
    "/uploads",
    status_code=201,
    openapi_extra=FILES_REQUEST_BODY,
    responses=describe_json_response(Upload, status=201),
)
async def upload(server: Server, request: Request, model: Model = None) -> Response:
    """Locates scans and caches them, to be viewed, aligned and annotated by their `scan` id.

    If no file contains a volume, nothing is cached and `upload` is null.
    """
    with server.temp_storage.open_transfer() as directory:
        cached_upload = await run_in_threadpool(
            server.scan_cache.add_upload, *await receive_upload(request, directory, server.limits), model
        )
    if cached_upload.views and await request.is_disconnected():  # cancelled while the scans were located
        await run_in_threadpool(server.scan_cache.remove_upload, cached_upload.name)
    content = {
        "upload": cached_upload.name if cached_upload.views else None,
        "scans": [build_scan_json(scan, view) for scan, view in cached_upload.views.items()],
        "skipped": [location.as_dict() for location in cached_upload.skipped],
    }
    return make_json_response(content, 201 if cached_upload.views else 200)


@router.get("/uploads")
def list_uploads(server: Server) -> Response:
    """The cached uploads, with each scan's id, label and summary, and the skipped files."""
    server.scan_cache.drop_forgotten()
    entries: list[dict[str, Any]] = [
        {
            "upload": cached_upload.name,
            "bytes": cached_upload.size,
            "scans": [
                build_label_json(scan, view)
                | {key: getattr(view.location, key) for key in ("source", "status", "summary")}
                | {"slice_count": len(view.volume)}
                for scan, view in cached_upload.views.items()
            ],
            "skipped": [location.as_dict() for location in cached_upload.skipped],
        }
        for cached_upload in server.scan_cache.list_uploads()
    ]
    return make_json_response(entries)


@router.delete("/uploads/{upload}", status_code=204)
def remove_upload(server: Server, upload: str) -> None:
    """Deletes an upload's files now."""
    server.scan_cache.remove_upload(upload)
