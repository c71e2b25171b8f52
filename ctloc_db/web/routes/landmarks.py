"""Routes that read, preview and store a scan's landmarks."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated

from fastapi import APIRouter, Body, Header, HTTPException, Response
from pydantic import FiniteFloat

from ctloc_db.anatomy.labels import Annotation, check_annotations, merge_repeats
from ctloc_db.anatomy.names import parse_level
from ctloc_db.errors import RefusalError
from ctloc_db.results import Ingested
from ctloc_db.web.openapi import describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.state import Server
from ctloc_db.workflows.viewer.landmarks import Landmark

router = APIRouter(prefix="/scans/{scan}/landmarks", tags=["Scans"])
_EXAMPLES = [{"t12": -235.4, "l3": -328.4}]


@router.get("", responses=describe_json_response(Landmark, is_list=True))
def get_landmarks(server: Server, scan: str) -> Response:
    """The landmarks from the top down: predicted, or from the atlas's labels once any is `confirmed`."""
    view = server.scan_cache.get_view(scan)
    stored_annotations = view.read_annotations()
    response = make_json_response([asdict(landmark) for landmark in view.landmarks(stored_annotations)])
    response.headers["ETag"] = _compute_etag(stored_annotations)
    return response


@router.post("/preview", responses=describe_json_response(Landmark, is_list=True))
def preview_landmarks(
    server: Server, scan: str, landmarks: Annotated[dict[str, FiniteFloat], Body(examples=_EXAMPLES)]
) -> Response:
    """The landmarks as they would be after a PUT of this body. Nothing is stored."""
    view = server.scan_cache.get_view(scan)
    submitted_annotations = [
        Annotation.from_level(parse_level(name), z_mm) for name, z_mm in landmarks.items()
    ]
    if annotations := [
        *(annotation for annotation in view.read_annotations() if not annotation.landmark),
        *submitted_annotations,
    ]:
        check_annotations(annotations)
    return make_json_response([asdict(landmark) for landmark in view.landmarks(merge_repeats(annotations))])


@router.put("", responses=describe_json_response(Ingested))
def put_landmarks(
    server: Server,
    scan: str,
    landmarks: Annotated[dict[str, FiniteFloat], Body(min_length=1, examples=_EXAMPLES)],
    if_match: Annotated[str | None, Header(description="The ETag from GET, to prevent lost updates.")] = None,
) -> Response:
    """Adds the scan to the atlas with these landmarks, each with its `z_mm`, as `ctloc add` does.

    They replace the scan's stored landmarks. Annotations that are numeric positions are kept.
    """
    view = server.scan_cache.get_view(scan, refresh=True)
    with view.lock_annotations():
        stored_annotations = view.read_annotations()
        if if_match not in (None, "*", _compute_etag(stored_annotations)):
            raise HTTPException(412, "The landmarks have changed since they were read")
        positions = {
            annotation.position: annotation.z_mm
            for annotation in stored_annotations
            if not annotation.landmark
        }
        *omitted_results, result = server.client.add(view.volume, landmarks=positions | landmarks)
    if result.reason:
        raise RefusalError(result.reason, result.message or "")
    view.is_outdated()  # records the stored duplicate, so that forgetting it also removes the upload
    notes = (*result.notes, *(omitted.message or "" for omitted in omitted_results))
    return make_json_response(replace(result, notes=notes).as_dict())


def _compute_etag(annotations: Sequence[Annotation]) -> str:
    return f'"{hashlib.sha256(repr(annotations).encode()).hexdigest()[:16]}"'
