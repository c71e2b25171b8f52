"""`connect()` and `Client`, which adds the worker and the HTTP server to the methods of `api`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ctloc_db.api.base_client import BaseClient
from ctloc_db.arguments import PathLike, coerce_list, coerce_path
from ctloc_db.catalog.context import Progress
from ctloc_db.errors import UnavailableError, UsageError
from ctloc_db.workflows.startup import create_context, prepare_database


class Client(BaseClient):
    """Has a method for each `ctloc` command. One client can be shared between threads.

    Every method accepts a volume in the same forms: an id (67, "67" or "id:67"), a result that has an id,
    such as a `Match`, a path or URL, an image, the pydicom datasets of a series, or a `Volume`.
    """

    def worker(
        self,
        *,
        watch: PathLike | Sequence[PathLike] = (),
        orthanc: str | Sequence[str] = (),
        receive: str | int | None = None,
        allow: str | Sequence[str] = (),
        inbox: PathLike | None = None,
        rtstruct: bool = False,
        map: Mapping[str, str] | Sequence[str] | None = None,
        routes: PathLike | None = None,
        settle_s: float = 30.0,
        lease_s: float = 30.0,
        until_idle: bool = False,
        stop: threading.Event | None = None,
    ) -> None:
        """Runs queued jobs until `stop` is set or a signal arrives.

        With `until_idle`, it also stops when no job is running, due or settling. It indexes new scans from
        the directories in `watch` and the Orthanc servers in `orthanc`. With `receive`, a port or
        "HOST:PORT", it accepts images by C-STORE from the senders in `allow`, and stores them in `inbox`.
        With `routes`, a TOML file, it delivers each new volume that matches a route.

        With `rtstruct`, an RTSTRUCT file in `watch` labels the organs of its series. `map` is as for `add`.
        """
        from ctloc_db.anatomy.annotation_files.rois import parse_roi_map
        from ctloc_db.worker.service import run_worker

        if (map and not rtstruct) or (rtstruct and not watch):
            raise UsageError("--map needs --rtstruct, and --rtstruct needs --watch DIR.")
        run_worker(
            self._context,
            watch=coerce_list(watch),
            orthanc=coerce_list(orthanc),
            receive=receive,
            allow=coerce_list(allow),
            inbox=Path(inbox) if inbox else self._context.home / "inbox",
            rtstruct_map=parse_roi_map(map) if rtstruct else None,
            routes_file=None if routes is None else coerce_path(routes, "The routes file"),
            settle_s=settle_s,
            lease_s=lease_s,
            until_idle=until_idle,
            stop=stop or threading.Event(),
        )

    def serve(
        self,
        port: int = 8765,
        *,
        host: str = "127.0.0.1",
        allow_host: str | Sequence[str] = (),
        token: str | None = None,
        ready: Callable[[str], object] = print,
        stop: threading.Event | None = None,
    ) -> None:
        """Serves the viewer and the HTTP API until `stop` is set or a signal arrives.

        `ready` is called with the link. `token` defaults to CTLOC_TOKEN, or else to a generated token that
        the link contains. Port 0 selects a free port. `allow_host` lists the host names by which other
        machines reach the server.
        """
        from ctloc_db.web.service import run_server

        run_server(
            self,
            self._context.home / "uploads",
            address=(host, port),
            allowed_hosts=coerce_list(allow_host),
            token=token,
            ready=ready,
            stop=stop or threading.Event(),
        )


def connect(
    url: str | None = None,
    *,
    home: PathLike | None = None,
    starter: bool | None = None,
    progress: Progress | None = None,
) -> Client:
    """Opens ctloc's database, and sets it up on first use.

    `url` defaults to CTLOC_DATABASE_URL, or else to the embedded server in `home` (CTLOC_HOME).
    `starter=False` leaves the starter atlas out of a new database. `progress(task, done, total)` is
    called during long operations.
    """
    try:
        context = create_context(url, home, progress)
        prepare_database(context, starter)
    except UnavailableError as error:
        hint = "To locate or crop without a database, use `--atlas starter` or `ctloc_db.Locator()`."
        raise UnavailableError(f"{error}\n{hint}") from error.__cause__
    return Client(context)
