"""Assembles the routes, the static files and the security middleware."""

import asyncio
import mimetypes
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from ctloc_db.api.base_client import BaseClient
from ctloc_db.errors import UnavailableError
from ctloc_db.web.limits import Limits
from ctloc_db.web.openapi import Error
from ctloc_db.web.responses import make_error_response
from ctloc_db.web.routes import archive, browsing, labels, landmarks, review, scans, system, uploads
from ctloc_db.web.scan_cache import ScanCache
from ctloc_db.web.security import SecurityMiddleware
from ctloc_db.web.state import ServerState
from ctloc_db.web.temp_storage import TempStorage

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_EVICTION_INTERVAL_S = 30
_API_DESCRIPTION = (
    "Says where in the body CT slices lie. Every request needs the header `Authorization: Bearer TOKEN`. "
    "A `scan` is a stored volume's id, a name that an upload returned, or `example`."
)


def create_app(
    client: BaseClient,
    directory: Path,
    token: str,
    allowed_hosts: Sequence[str] = (),
    limits: Limits | None = None,
) -> FastAPI:
    """`directory` stores uploads. `allowed_hosts` are the accepted host names besides `LOOPBACK_NAMES`."""
    limits = limits or Limits()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        temp_storage, scan_cache = TempStorage(directory, limits.transfers), ScanCache(client, limits)
        app.state.server = ServerState(client, limits, temp_storage, scan_cache)
        eviction_task = asyncio.create_task(
            _evict_periodically(scan_cache, min(_EVICTION_INTERVAL_S, limits.idle_s))
        )
        try:
            yield
        finally:
            eviction_task.cancel()
            temp_storage.close()

    # FastAPI's own docs pages load scripts from the internet; the viewer renders the same document.
    app = FastAPI(
        title="ctloc",
        version=version("ctloc-db"),
        description=_API_DESCRIPTION,
        openapi_url="/api/openapi.json",
        docs=None,
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _handle_error, RequestValidationError: _handle_error},
    )
    for routes in (uploads, scans, landmarks, labels, archive, browsing, review, system):
        app.include_router(
            routes.router,
            prefix="/api",
            # Only documents the scheme in OpenAPI; `SecurityMiddleware` checks the token.
            dependencies=[Depends(HTTPBearer(auto_error=False))],
            responses={"4XX": {"model": Error}},
        )
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may define another type
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.add_route(
        "/", lambda request: FileResponse(_STATIC_DIRECTORY / "index.html"), include_in_schema=False
    )
    app.add_route("/docs", lambda request: RedirectResponse("/#/api"), include_in_schema=False)
    app.add_middleware(SecurityMiddleware, token=token, allowed_hosts=allowed_hosts, limits=limits)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    return make_error_response(error)


async def _evict_periodically(scan_cache: ScanCache, interval_s: float) -> None:
    while True:
        await asyncio.sleep(interval_s)
        await run_in_threadpool(scan_cache.evict_idle)
        with suppress(UnavailableError):  # retried on the next iteration
            await run_in_threadpool(scan_cache.drop_forgotten)
