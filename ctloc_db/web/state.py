"""The server state that the routes share."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from ctloc_db.api.base_client import BaseClient
from ctloc_db.catalog.context import Context
from ctloc_db.web.limits import Limits
from ctloc_db.web.scan_cache import ScanCache
from ctloc_db.web.temp_storage import TempStorage


@dataclass(frozen=True)
class ServerState:
    client: BaseClient
    limits: Limits
    temp_storage: TempStorage
    scan_cache: ScanCache

    @property
    def context(self) -> Context:
        """For viewer-only operations, which have no client method."""
        return self.client._context


async def _get_server_state(request: Request) -> ServerState:
    state: ServerState = request.app.state.server
    return state


Server = Annotated[ServerState, Depends(_get_server_state)]
