"""Routes for the body scale, models, evaluation runs and the job queue."""

import threading
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from ctloc_db.anatomy.organs import KNOWN_ORGANS, ORGANS
from ctloc_db.anatomy.phases import PHASES
from ctloc_db.anatomy.regions import REGIONS_MM
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, LANDMARK_HEIGHTS_MM
from ctloc_db.results import Delivery, DeliveryState, Job, OrganInfo, QueueSummary, State
from ctloc_db.store import corrections
from ctloc_db.web.openapi import describe_binary_response, describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.state import Server
from ctloc_db.workflows.viewer.run_scans import attach_scan_ids

router = APIRouter()
RunId = Annotated[int, Path(ge=1, lt=2**31)]
_plot_lock = threading.Lock()  # matplotlib's settings are global


@router.get("/about", tags=["Site"])
def about(server: Server) -> Response:
    """The standard body's landmarks, regions, organs and phases, and this server's limits."""
    scale = {"body_height_mm": BODY_HEIGHT_MM, "landmarks": LANDMARK_HEIGHTS_MM, "regions": REGIONS_MM}
    organs = list(dict.fromkeys([*ORGANS, *server.context.atlas.list_organs()]))
    optional_organs = [name for name, spec in KNOWN_ORGANS.items() if spec.is_optional]
    names = {"organs": organs, "optional_organs": optional_organs, "phases": PHASES}
    return make_json_response(scale | names | {"limits": asdict(server.limits)})


@router.get("/organs", tags=["Site"], responses=describe_json_response(OrganInfo, is_list=True))
def list_organs(server: Server, model: str | None = None) -> Response:
    """The organs that can be searched, as `ctloc organs --json`."""
    return make_json_response([vars(organ) for organ in server.client.organs(model=model)])


@router.get("/models", tags=["Site"])
def list_models(server: Server) -> Response:
    """The stored models."""
    return make_json_response([vars(model) for model in server.client.model.list()])


@router.get("/runs", tags=["Errors"])
def list_runs(server: Server) -> Response:
    """The stored evaluation runs, the oldest first."""
    return make_json_response(server.client.runs.list())


@router.get("/runs/{run}", tags=["Errors"])
def get_run(server: Server, run: RunId, by: str | None = None) -> Response:
    """A run's settings, `plots`, `organs`, `phases` and `summary`, broken down `by` region if asked."""
    runs = server.client.runs
    metrics = {"summary": runs.summary(run, by), "organs": runs.organs(run), "plots": runs.plots(run)}
    return make_json_response(runs.get(run) | metrics | {"phases": runs.phases(run)})


@router.get("/runs/{run}/worst", tags=["Errors"])
def get_worst(server: Server, run: RunId, context: str | None = None, limit: int = 20) -> Response:
    """The slices with the largest errors, each with its neighbours. `scan_id` opens the scan."""
    rows = server.client.runs.worst(run, context, limit)
    return make_json_response(attach_scan_ids(server.context, run, rows))


@router.get(
    "/runs/{run}/plots/{name}",
    tags=["Errors"],
    response_class=Response,
    responses=describe_binary_response("image/svg+xml", "The plot."),
)
def get_plot(server: Server, run: RunId, name: str) -> Response:
    """One of a run's plots."""
    with _plot_lock:
        return Response(server.client.runs.plot(run, name), media_type="image/svg+xml")


@router.get("/corrections/summary", tags=["Errors"])
def summarise_corrections(server: Server) -> Response:
    """How many volumes were `reviewed` and `accepted`, and the errors that their `corrections` show."""
    with server.context.database.snapshot() as connection:
        return make_json_response(corrections.summarise_corrections(connection))


@router.get("/jobs", tags=["Jobs"], responses=describe_json_response(Job, is_list=True))
def list_jobs(
    server: Server, state: State | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> Response:
    """Jobs, the newest first, as `ctloc jobs --json`."""
    return make_json_response([vars(job) for job in server.client.jobs.list(state, limit)])


@router.get("/jobs/summary", tags=["Jobs"], responses=describe_json_response(QueueSummary, is_list=True))
def get_queue(server: Server) -> Response:
    """Depth, throughput and failures for each kind of job."""
    return make_json_response([vars(kind) for kind in server.client.jobs.summary()])


@router.post("/jobs/{job}/retry", tags=["Jobs"], responses=describe_json_response(Job))
def retry_job(server: Server, job: Annotated[int, Path(ge=1)]) -> Response:
    """Retries a job that has failed or is backing off."""
    server.client.jobs.retry(job)
    return make_json_response(vars(server.client.jobs.show(job)))


@router.get("/deliveries", tags=["Jobs"], responses=describe_json_response(Delivery, is_list=True))
def list_deliveries(
    server: Server,
    route: str | None = None,
    state: DeliveryState | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    """The deliveries of the workers' routes, the newest first, as `ctloc routes log --json`."""
    return make_json_response([vars(delivery) for delivery in server.client.routes.log(route, state, limit)])
