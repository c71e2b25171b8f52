"""Routes that rank the archive by doubt, and read and store corrections."""

from typing import Annotated, Literal

from fastapi import APIRouter, Path, Response
from pydantic import BaseModel, ConfigDict

from ctloc_db.errors import RefusalError
from ctloc_db.options import ReviewOptions
from ctloc_db.results import Correction, Doubtful, Ingested
from ctloc_db.web.openapi import describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.routes.archive import expand_query_options, resolve_like
from ctloc_db.web.state import Server

router = APIRouter(tags=["Review"])
VolumeId = Annotated[int, Path(description="A stored volume's id.")]


class CorrectionBody(BaseModel):
    """A level is a z in mm, or "image:N". An organ has its two ends, or null if it is absent."""

    model_config = ConfigDict(extra="forbid")

    landmarks: dict[str, float | str] = {}
    shift: Literal["up", "down"] | None = None
    organs: dict[str, tuple[float | str | None, float | str | None] | None] = {}
    phase: str | None = None
    accept: bool = False
    undo: bool = False


@router.get("/review", responses=describe_json_response(Doubtful, is_list=True))
@expand_query_options
def review(server: Server, options: ReviewOptions) -> Response:
    """The volumes that await review, the most doubtful first, as `ctloc review --json`."""
    results = server.client.iter_review(**vars(resolve_like(server, options)))
    return make_json_response([result.as_dict() for result in results])


@router.get("/volumes/{volume}/correction", responses=describe_json_response(Correction))
def get_correction(server: Server, volume: VolumeId) -> Response:
    """The volume's current correction."""
    return make_json_response(vars(server.client.get_correction(volume)))


@router.post("/volumes/{volume}/correction", responses=describe_json_response(Correction))
def correct(server: Server, volume: VolumeId, body: CorrectionBody) -> Response:
    """Corrects, accepts or restores the volume's answer, as `ctloc correct --json`."""
    return make_json_response(vars(server.client.correct(volume, **body.model_dump())))


@router.post("/volumes/{volume}/promotion", responses=describe_json_response(Ingested))
def promote(server: Server, volume: VolumeId) -> Response:
    """Adds a corrected or accepted volume to the atlas, as `ctloc add VOLUME`."""
    (result,) = server.client.add(volume)
    if result.reason:
        raise RefusalError(result.reason, result.message or "")
    return make_json_response(result.as_dict())
