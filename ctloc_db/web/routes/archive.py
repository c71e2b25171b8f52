"""Routes that search the archive, align scans and download slices."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from ctloc_db.errors import RefusalError
from ctloc_db.imaging.limits import MIB
from ctloc_db.options import AuditOptions, FetchOptions, FindOptions, Follow
from ctloc_db.parameters import OptionField, expand_text_options
from ctloc_db.results import Alignment, Audited, Fetched, Match, Prior, VolumeInfo
from ctloc_db.web.openapi import describe_binary_response, describe_json_response
from ctloc_db.web.responses import make_json_response
from ctloc_db.web.state import Server
from ctloc_db.web.temp_storage import create_temporary_file, erase_directory
from ctloc_db.workflows.search.find import VolumeFinder

router = APIRouter(tags=["Archive"])
Scan = Annotated[str, Query(description="A scan.")]
# A response is built in memory, so HTTP always paginates.
_PAGE_SIZE = Annotated[int, Query(ge=1, le=1000, description="The maximum number of matches.")]


def expand_query_options(route: Callable[..., Response]) -> Callable[..., Response]:
    """Adds a query parameter to `route` for each non-local field of its `options` parameter."""
    return expand_text_options(route, _create_parameter)


def _create_parameter(field: OptionField) -> Parameter | None:
    if field.option.is_local:
        return None
    parameter = field.create_text_parameter(Query(description=field.option.help))
    return parameter.replace(annotation=_PAGE_SIZE, default=100) if field.name == "limit" else parameter


def resolve_like[O: FindOptions | FetchOptions](server: Server, options: O) -> O:
    """Over HTTP, `like` names a cached or stored scan, and never a path or a URL."""
    return (
        options if options.like is None else replace(options, like=server.scan_cache.get_volume(options.like))
    )


@router.get("/find", responses=describe_json_response(Match, is_list=True))
@expand_query_options
def find(server: Server, options: FindOptions) -> Response:
    """The stored volumes that match one of `covers`, `touches`, `at` and `like`, as `ctloc find --json`.

    `patient` alone returns all of that patient's volumes. The first page's headers `Ctloc-Unsure`,
    `Ctloc-Unexamined`, `Ctloc-Untagged`, `Ctloc-Unranked` and `Ctloc-Unknown` (the phase) count the
    volumes that could not be evaluated.
    """
    finder = VolumeFinder(server.context, resolve_like(server, options))
    response = make_json_response([match.as_dict() for match in finder.iter_matches()])
    for name, count in ({} if finder.after else finder.count_unjudged()).items():
        response.headers[f"Ctloc-{name.title()}"] = str(count)
    return response


@router.get("/align", responses=describe_json_response(Alignment))
def align(server: Server, a: Scan, b: Scan, follow: Follow | None = None) -> Response:
    """For each slice of `a`, the matching position in `b`, as `ctloc align --json`."""
    return make_json_response(
        server.client.align(
            server.scan_cache.get_volume(a), server.scan_cache.get_volume(b), follow=follow
        ).as_dict()
    )


@router.get("/priors", responses=describe_json_response(Prior, is_list=True))
def priors(
    server: Server,
    scan: Scan,
    image: Annotated[int | None, Query(description="An InstanceNumber to match in each prior.")] = None,
    follow: Follow | None = None,
    undated: Annotated[bool, Query(description="Include volumes whose order in time is unknown.")] = False,
    later: Annotated[bool, Query(description="Include volumes that are later than the scan.")] = False,
    link: Annotated[str | None, Query(description="The template of a viewer's URL.")] = None,
) -> Response:
    """The same patient's earlier volumes that overlap a scan, as `ctloc priors --json`."""
    results = server.client.priors(
        server.scan_cache.get_volume(scan),
        image=image,
        follow=follow,
        undated=undated,
        later=later,
        link=link,
    )
    return make_json_response([vars(prior) for prior in results])


@router.get("/audit", responses=describe_json_response(Audited, is_list=True))
@expand_query_options
def audit(server: Server, options: AuditOptions) -> Response:
    """The body part tags and scan lengths of the volumes that `find` selects, as `ctloc audit --json`."""
    results = server.client.iter_audit(**vars(resolve_like(server, options)))
    return make_json_response([result.as_dict() for result in results])


@router.get("/volumes", responses=describe_json_response(VolumeInfo, is_list=True))
def list_volumes(server: Server, role: Literal["atlas", "archive"] | None = None) -> Response:
    """The stored volumes, as `ctloc volumes --json`."""
    return make_json_response([vars(volume) for volume in server.client.iter_volumes(role)])


@router.get(
    "/fetch",
    response_class=Response,
    responses=describe_binary_response(
        "application/zip", "The files, and in fetched.json what `ctloc fetch --json` prints."
    ),
)
@expand_query_options
def fetch(server: Server, volume: Scan, options: FetchOptions) -> Response:
    """The slices of a scan that lie in a `range`, `at` a level, or that match the scan `like`, or `all`."""
    scan, options = server.scan_cache.get_volume(volume), resolve_like(server, options)
    with server.temp_storage.open_transfer() as directory:
        (fetched,) = server.client.fetch(scan, out=directory, **vars(options))
        if fetched.reason:
            raise RefusalError(fetched.reason, fetched.message or "")
        zip_stream = _write_zip(fetched, create_temporary_file(directory))
        erase_directory(directory)
    filename = f"volume-{fetched.volume or 'upload'}-slices-{fetched.first_slice}-{fetched.last_slice}.zip"
    headers = {
        "Content-Disposition": f'attachment; filename="{filename}"',
        "Content-Length": str(zip_stream.seek(0, os.SEEK_END)),
        "Ctloc-Slices": str(fetched.slice_count),
        "Ctloc-Complete": json.dumps(fetched.complete),
    }
    return StreamingResponse(_iter_blocks(zip_stream), headers=headers, media_type="application/zip")


def _write_zip(fetched: Fetched, stream: IO[bytes]) -> IO[bytes]:
    files = list(map(Path, fetched.files))
    with zipfile.ZipFile(stream, "w") as archive:
        for file in files:
            archive.write(file, file.name)
        # Remove the paths: the zip may be shared, and a path can contain a patient's name.
        anonymised_result = replace(
            fetched,
            source=str(fetched.volume or "upload"),
            location=None,
            files=tuple(file.name for file in files),
        )
        archive.writestr("fetched.json", json.dumps(anonymised_result.as_dict()) + "\n")
    return stream


def _iter_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    with stream:
        stream.seek(0)
        while block := stream.read(MIB):
            yield block
