"""Locates scans, and converts their predictions to `Location` results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ctloc_db.anatomy.organs import KNOWN_ORGANS
from ctloc_db.anatomy.ranges import RangeLike, parse_range, validate_length_mm
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.references import (
    Spacing,
    VolumeRefs,
    flatten_references,
    get_source_name,
    prefer_path,
    resolve_volumes,
)
from ctloc_db.errors import Reason, RefusalError, UnavailableError
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.inference.contrast import attach_phase
from ctloc_db.inference.model import Prediction, StoredModel
from ctloc_db.inference.pipeline import run_inference
from ctloc_db.inference.warnings import list_header_warnings, list_warnings
from ctloc_db.prediction.gaps import compute_height_spans
from ctloc_db.prediction.organ_ends import DetectedOrgan
from ctloc_db.prediction.position_estimate import PositionEstimate
from ctloc_db.prediction.selection import select_range
from ctloc_db.prediction.series_fit import Floats
from ctloc_db.results import LocatedSlice, Location, Neighbour, Organ
from ctloc_db.store.bulk import convert_nan_to_none

REFUSAL_MESSAGES = {
    Reason.EMPTY: "Cannot place: there is no body in the image. Check that its values are in HU",
    Reason.UNFAMILIAR: (
        "Cannot place: nothing in the atlas looks like this. It may be an arm, a hand, a phantom or a very "
        "small view, or have a wrong pixel spacing. If it is ordinary for you, add annotated scans like it"
    ),
    Reason.AMBIGUOUS: "Cannot place: it resembles levels that lie far apart. A longer scan would tell",
    Reason.INCONSISTENT: (
        "Cannot place: the slices' anatomy does not fit their distances. "
        "Check whether two scans were joined, whether the slices are in order, and whether z is in mm"
    ),
}


def list_scans_to_locate(
    context: Context, references: Iterable[VolumeRefs], spacing_mm: Spacing
) -> Iterator[Volume | Skipped]:
    """An unavailable server yields a `Skipped` and does not abort the other references."""
    for reference in map(prefer_path, flatten_references(references)):
        try:
            yield from resolve_volumes(context, reference, spacing_mm=spacing_mm)
        except UnavailableError as error:
            yield Skipped(get_source_name(reference), Reason.UNAVAILABLE, str(error))


def locate_scan(
    context: Context,
    scan: Volume | Skipped,
    model: StoredModel,
    each_slice: bool = False,
    neighbours: bool = False,
) -> Location:
    if isinstance(scan, Skipped):
        return Location(status="skipped", **vars(scan))
    try:
        inference = run_inference(
            context.atlas,
            model,
            scan,
            model.select_required_slices(scan.z_mm, each_slice),
            each_slice,
            measures_hu=not each_slice,
        )
    except RefusalError as refusal:
        return Location(
            status="skipped",
            **vars(Skipped(scan.source, refusal.reason, refusal.message, scan.suspect_files)),
        )
    prediction, estimate = inference.prediction, inference.prediction.estimate
    if inference.hu:
        classifier = context.atlas.get_phase_classifier(model)
        estimate = replace(estimate, attributes=attach_phase(estimate.attributes, inference.hu, classifier))
    neighbours_by_slice = _list_neighbours(context, prediction) if neighbours else None
    location = build_location(scan, model, estimate, estimate.low_mm, estimate.high_mm, neighbours_by_slice)
    quarter_turns = (scan.quarter_turns + inference.quarter_turns) % 4
    return replace(
        location,
        location=scan.location,
        message=location.message and ". ".join(filter(None, (location.message, scan.refusal_hint))),
        notes=inference.get_notes(scan),
        warnings=list_warnings(list_header_warnings(scan), scan.z_mm, estimate, quarter_turns),
        quarter_turns=quarter_turns,
        files=scan.damaged_files,
    )


def get_refusal_message(refusal: Reason) -> str:
    return REFUSAL_MESSAGES.get(refusal, "Cannot place this scan")


def build_location(
    volume: Volume,
    model: StoredModel | None,
    estimate: PositionEstimate,
    low_mm: Floats,
    high_mm: Floats,
    neighbours_by_slice: Mapping[int, list[Neighbour]] | None = None,
) -> Location:
    """Builds the `Location` of `volume` from a new or a stored `estimate`."""
    refusal = estimate.refusal
    rows = zip(
        volume.z_mm.round(3).tolist(),
        convert_nan_to_none((estimate.height_mm / BODY_HEIGHT_MM).round(5)),
        *(convert_nan_to_none(mm.round(1)) for mm in (estimate.height_mm, low_mm, high_mm)),
        strict=True,
    )
    slices = [
        LocatedSlice(
            *row,  # type: ignore[misc]
            reason=reason,
            instance_uid=image.instance_uid,
            neighbours=neighbours_by_slice.get(index) if neighbours_by_slice else None,
        )
        for index, (row, reason, image) in enumerate(zip(rows, estimate.reasons, volume.images, strict=True))
    ]
    return Location(
        source=volume.source,
        status="refused" if refusal else "located",
        reason=refusal,
        message=get_refusal_message(refusal) if refusal else None,
        model=model.name if model else None,
        model_version=model.version if model else None,
        series_uid=volume.header.series_uid,
        runs_mm=compute_height_spans(volume.z_mm, estimate.height_mm.round(1)),
        organs={name: _convert_organ(organ) for name, organ in (estimate.organs or {}).items()},
        **vars(estimate.attributes),
        slice_axis=volume.slice_axis,
        slices=slices,
        _select_slices=partial(_select_source_indices, volume.z_mm, estimate, volume.source_indices),
    )


def _select_source_indices(
    z_mm: Floats,
    estimate: PositionEstimate,
    source_indices: Sequence[int],
    body_range: RangeLike,
    margin_mm: float | None,
) -> list[int]:
    selection = select_range(
        z_mm,
        estimate,
        parse_range(body_range, lambda: estimate.organs_sought or KNOWN_ORGANS),
        margin_mm and validate_length_mm(margin_mm, "`margin_mm`"),
    )
    return sorted(source_indices[row] for row in selection.indices)


def _convert_organ(organ: DetectedOrgan) -> Organ:
    low, high = (
        None
        if end.cut
        else (round(end.z_mm - end.half_interval_mm, 1), round(end.z_mm + end.half_interval_mm, 1))
        for end in (organ.low, organ.high)
    )
    return Organ(round(organ.low.z_mm, 1), round(organ.high.z_mm, 1), organ.coverage, low, high)


def _list_neighbours(context: Context, prediction: Prediction) -> dict[int, list[Neighbour]]:
    """Maps the index of each queried slice to its atlas neighbours."""
    neighbours = prediction.neighbours
    names = context.atlas.get_volume_names(np.unique(neighbours.volume_id).tolist())
    columns = (
        neighbours.volume_id,
        neighbours.slice_index,
        neighbours.position.round(5),
        neighbours.distance.astype(float).round(5),
    )
    neighbour_lists = [
        [
            Neighbour(*row, name=names.get(row[0]))  # type: ignore[misc]
            for row in zip(*slice_columns, strict=True)
            if row[-1] < np.inf
        ]
        for slice_columns in zip(*(column.tolist() for column in columns), strict=True)
    ]
    return dict(zip(prediction.queried_indices.tolist(), neighbour_lists, strict=True))
