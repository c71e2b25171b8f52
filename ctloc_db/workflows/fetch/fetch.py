"""Fetches the slices in a range, the slice at a level, or the slices that match another scan."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from ctloc_db.arguments import coerce_paths
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.copies import NO_IMAGES_MESSAGE
from ctloc_db.catalog.references import (
    VolumeRef,
    flatten_references,
    get_source_name,
    is_collection,
    open_indexed_volume,
    resolve_volumes,
)
from ctloc_db.catalog.stored_volume import OpenedVolume
from ctloc_db.errors import Reason, RefusalError, UnavailableError, UsageError, describe_error
from ctloc_db.imaging.output_directory import open_staging_directory, validate_output_directory
from ctloc_db.imaging.sources.dimse.address import Peer, is_dimse_url, parse_peer
from ctloc_db.imaging.sources.server import split_url
from ctloc_db.imaging.sources.urls import open_source
from ctloc_db.imaging.volume import Skipped, Volume
from ctloc_db.imaging.voxels.voxel_file import VoxelFile
from ctloc_db.options import FetchOptions, FetchRequest, Format
from ctloc_db.prediction.selection import LevelSelection, SliceSelection
from ctloc_db.results import Fetched
from ctloc_db.templates import Template
from ctloc_db.workflows.fetch.columns import (
    Columns,
    describe_slices,
    get_path_fields,
    get_piped_columns,
    list_template_keywords,
    read_missing_tags,
)
from ctloc_db.workflows.fetch.files import CopyResult, copy_slices, parse_mask, resolve_mask
from ctloc_db.workflows.fetch.manifest import Manifest
from ctloc_db.workflows.fetch.naming import (
    QC_DIRECTORY,
    format_name,
    list_plain_targets,
    move_to_unique_name,
    parse_name,
)
from ctloc_db.workflows.fetch.nnunet import NnunetDataset
from ctloc_db.workflows.fetch.selection import SliceSelector, make_selector
from ctloc_db.workflows.fetch.send import send_slices
from ctloc_db.workflows.review.qc_images import CUT_BODY_NOTE, draw_contact_sheets, draw_qc_image, write_png


@dataclass(frozen=True)
class FetchPlan:
    """The options and the resources that `fetch` resolves once for all volumes."""

    options: FetchOptions
    select_slices: SliceSelector
    out: Path | Peer
    masks: Sequence[VoxelFile | Template]
    name: Template | None
    keywords: Sequence[str]  # the tags that the templates need
    dataset: NnunetDataset | None
    is_delivery: bool = False  # one of a route's many runs, each of which adds one volume to `out`
    resources: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def manifest(self) -> Manifest:
        assert isinstance(self.out, Path)
        level = None if self.options.at is None else _format_level(self.options.at)
        return self.resources.enter_context(Manifest(self.out, level, defers_rewrite=self.is_delivery))

    @property
    def is_named(self) -> bool:
        return bool(self.name or self.dataset)

    def open_manifest(self, has_several_volumes: bool) -> Manifest | None:
        is_needed = has_several_volumes or self.is_named or self.options.at is not None
        return self.manifest if is_needed and isinstance(self.out, Path) else None


def fetch_volumes(context: Context, request: FetchRequest, is_delivery: bool = False) -> Iterator[Fetched]:
    """Validates `request` eagerly and fetches the volumes lazily."""
    volume = request.volume
    # A list gives the progress display its total.
    references = list(flatten_references(volume)) if isinstance(volume, list) else flatten_references(volume)
    plan = make_plan(context, request, references if isinstance(references, list) else [volume])
    plan = replace(plan, is_delivery=is_delivery)
    plan.open_manifest(is_collection(volume))  # refuses an unreadable manifest before any file is written
    return _finish_output(_fetch_references(context, references, plan, is_collection(volume)), plan)


def make_plan(context: Context, request: FetchRequest, references: Sequence[VolumeRef] = ()) -> FetchPlan:
    """Validates `request`, and writes nothing. Templates may use the columns of `references`."""
    out = os.fspath(request.out)
    target = _parse_destination(out, request.format) if is_dimse_url(out) else validate_output_directory(out)
    if isinstance(target, Peer) and (request.masks or request.qc or request.name or request.layout):
        raise UsageError("`masks`, `qc`, `name` and `layout` require `out` to be a directory, not a server.")
    mask_paths, name = coerce_paths(request.masks, "A mask"), parse_name(request)
    masks = list(map(parse_mask, mask_paths))
    keywords = list_template_keywords(
        [template for template in (name, *masks) if isinstance(template, Template)], references
    )
    dataset = NnunetDataset(target, mask_paths) if request.layout and isinstance(target, Path) else None
    return FetchPlan(request, make_selector(context, request), target, masks, name, keywords, dataset)


def _format_level(level: object) -> str:
    return re.sub(r"[^a-z0-9.]+", "_", str(level).strip().lower().replace(",", "."))


def _finish_output(results: Iterator[Fetched], plan: FetchPlan) -> Iterator[Fetched]:
    image_paths = []
    with plan.resources, plan.dataset or nullcontext():
        for result in results:
            if result.picture:
                image_paths.append(result.picture)
            yield result
    if not plan.is_delivery:
        draw_contact_sheets(image_paths)


def _parse_destination(url: str, file_format: Format | None) -> Peer:
    peer = parse_peer(url)
    if file_format == "nifti" or split_url(url)[1]:
        raise UsageError(
            "If `out` is a server, `format` must be dicom and the URL must name no study or series."
        )
    return peer


def _fetch_references(
    context: Context, references: Iterable[VolumeRef], plan: FetchPlan, is_cohort: bool
) -> Iterator[Fetched]:
    """A single volume is written to `out`. Multiple volumes, or a cohort, get a subdirectory each."""
    for reference in context.track_progress("Fetching", references):
        try:
            with open_source(get_source_name(reference)) as image_source:
                scans = resolve_volumes(context, reference, image_source)
                yield from _fetch_scans(context, scans, get_piped_columns(reference), plan, is_cohort)
        except UnavailableError as error:
            source = get_source_name(reference)
            yield Fetched(source=source, status="refused", reason=Reason.UNAVAILABLE, message=str(error))


def _fetch_scans(
    context: Context,
    scans: Iterator[Volume | Skipped],
    piped_columns: Columns,
    plan: FetchPlan,
    is_cohort: bool,
) -> Iterator[Fetched]:
    lookahead: list[Volume | Skipped] = []
    volume_count = reported_bytes = 0
    while volume_count < 2 and (next_scan := next(scans, None)) is not None:
        lookahead.append(next_scan)
        volume_count += isinstance(next_scan, Volume)
    for scan in chain(lookahead, scans):
        if isinstance(scan, Skipped):
            yield Fetched(status="skipped", **vars(scan))
            continue
        stored = None
        try:
            stored = open_indexed_volume(context, scan)
            has_several_volumes = is_cohort or volume_count > 1
            result = _fetch_volume(
                context, scan, stored, piped_columns, plan, has_several_volumes, reported_bytes
            )
        except (RefusalError, UnavailableError) as error:
            reason, message = describe_error(error)
            result = Fetched(
                source=scan.source,
                status="refused",
                reason=reason,
                message=message,
                location=scan.location,
                volume=stored.stored.id if stored else None,
                series_uid=scan.header.series_uid,
            )
        reported_bytes = scan.bytes_moved
        yield result


def _fetch_volume(
    context: Context,
    volume: Volume,
    stored: OpenedVolume | None,
    piped_columns: Columns,
    plan: FetchPlan,
    has_several_volumes: bool,
    reported_bytes: int,
) -> Fetched:
    # Default to NIfTI for one frame, because its DICOM file contains every frame.
    is_single_frame = plan.options.at is not None and volume.images[0].frame is not None
    requested_format = plan.options.format or ("nifti" if is_single_frame or plan.dataset else None)
    file_format = select_format(volume, "dicom" if isinstance(plan.out, Peer) else requested_format)
    manifest = plan.open_manifest(has_several_volumes)
    selection = plan.select_slices(volume, stored, piped_columns)
    indices, out, notes = selection.indices, plan.out, list(selection.notes)
    if isinstance(volume, OpenedVolume):
        reported_bytes = volume.bytes_moved
    columns = (
        describe_slices(context, volume, stored, indices, piped_columns) if manifest or plan.masks else {}
    )
    columns |= read_missing_tags(volume, indices[0], plan.keywords, columns)
    values = columns | get_path_fields(volume)
    masks, name = [resolve_mask(mask, values) for mask in plan.masks], None
    if isinstance(out, Peer):
        copy_result = send_slices(context, volume, indices, out)
    elif plan.is_named:
        scan_key = _make_scan_key(volume, stored)
        with open_staging_directory(out) as staging_directory:
            staged = copy_slices(context, volume, indices, file_format, staging_directory, masks)
            name, files = _move_named_files(staged, values, scan_key, plan)
        copy_result = replace(staged, files=files)
        columns |= {"name": name, "scan_key": scan_key}
        if missing_fields := [
            key for key in (plan.name.fields if plan.name else ()) if values.get(key) is None
        ]:
            notes.append(f"The scan has no {', '.join(missing_fields)} for its name")
    else:
        directory = out / _make_scan_key(volume, stored) if has_several_volumes else out
        try:
            copy_result = copy_slices(context, volume, indices, file_format, directory, masks)
        except RefusalError as refusal:
            if not (refusal.reason == Reason.EXISTS and stored and stored.stored.corrected):
                raise
            # A voxel file keeps its name, so the slices from before the correction are in its way.
            directory = out / f"{_make_scan_key(volume, stored)}-slices-{indices[0]}-{indices[-1]}"
            copy_result = copy_slices(context, volume, indices, file_format, directory, masks)
    bytes_moved = volume.bytes_moved - reported_bytes if copy_result.copy.is_remote else copy_result.size
    result = _build_result(
        volume, replace(selection, notes=tuple(notes)), file_format, copy_result, bytes_moved
    )
    sent_to = out.url if isinstance(out, Peer) else None
    result = replace(result, volume=stored.stored.id if stored else None, sent_to=sent_to, name=name)
    result = replace(result, corrected=bool(stored and stored.stored.corrected))
    if isinstance(selection, LevelSelection):
        result = _add_level_details(result, volume, selection)
    if plan.options.qc:
        result = _add_picture(result, volume, stored, selection, plan)
    if manifest:
        manifest.add_row(result, columns)
    return result


def _move_named_files(
    staged: CopyResult, values: Columns, scan_key: str, plan: FetchPlan
) -> tuple[str, list[Path]]:
    if plan.dataset:
        list_targets = partial(plan.dataset.list_targets, plan.dataset.convert_case(staged))
    else:
        list_targets = partial(list_plain_targets, staged, plan.manifest.directory)
    name = format_name(plan.name, values) if plan.name else scan_key
    return move_to_unique_name(name, scan_key, list_targets, plan.manifest)


def _build_result(
    volume: Volume, selection: SliceSelection, file_format: Format, copy_result: CopyResult, bytes_moved: int
) -> Fetched:
    indices, notes = selection.indices, list(selection.notes)
    bytes_total = round(copy_result.size / copy_result.fraction)
    if not selection.is_complete:
        notes.append("The scan holds only a part of what was asked for")
    if file_format == "dicom" and volume.images[indices[0]].frame is not None and len(indices) < len(volume):
        notes.append("A multi-frame file comes whole; NIfTI would hold only these slices")
    axis, first_index, last_index = copy_result.source_slices or (None, None, None)
    if copy_result.source_slices and (first_index, last_index) != (indices[0], indices[-1]):
        notes.append(
            f"The file lies head first and stays so; these are its slices {first_index} to {last_index}"
        )
    return Fetched(
        source=copy_result.copy.source,
        location=copy_result.copy.location,
        status="fetched",
        files=tuple(map(str, copy_result.files)),
        notes=tuple(notes),
        series_uid=volume.header.series_uid,
        format=file_format,
        complete=selection.is_complete,
        first_slice=indices[0],
        last_slice=indices[-1],
        slice_axis=axis,
        first_index=first_index,
        last_index=last_index,
        slice_count=len(indices),
        volume_slice_count=len(volume),
        first_z_mm=round(float(volume.z_mm[indices[0]]), 3),
        last_z_mm=round(float(volume.z_mm[indices[-1]]), 3),
        margin_mm=round(selection.margin_mm, 1),
        bytes_moved=bytes_moved,
        bytes_total=bytes_total,
        bytes_saved=max(bytes_total - bytes_moved, 0),
    )


def _add_level_details(result: Fetched, volume: Volume, level: LevelSelection) -> Fetched:
    return replace(
        result,
        study_date=volume.header.details.study_date_text,
        instance_number=volume.images[level.indices[0]].instance_number,
        height_mm=round(level.height_mm, 1),
        low_mm=round(level.height_mm - level.half_interval_mm, 1),
        high_mm=round(level.height_mm + level.half_interval_mm, 1),
        from_end_mm=round(level.from_end_mm, 1),
    )


def _add_picture(
    result: Fetched, volume: Volume, stored: OpenedVolume | None, selection: SliceSelection, plan: FetchPlan
) -> Fetched:
    assert isinstance(plan.out, Path)
    scan_key, indices = _make_scan_key(volume, stored), selection.indices
    if isinstance(selection, LevelSelection):
        label = f"{_format_level(plan.options.at).upper()} +/-{selection.half_interval_mm:.0f} mm"
        stem = f"{scan_key}-slice-{indices[0]}"
    else:
        label = f"{len(indices)} of {len(volume)} slices{'' if selection.is_complete else ', partial'}"
        stem = f"{scan_key}-slices-{indices[0]}-{indices[-1]}"
    caption = [
        scan_key,
        label,
        *["corrected"] * result.corrected,
        *(stored.stored.warnings if stored else ()),
    ]
    estimate = selection.estimate or (stored.estimate if stored else None)
    try:
        image, is_cut = draw_qc_image(stored or volume, estimate, indices, caption)
    except (RefusalError, UnavailableError) as error:  # the slices are already fetched
        return replace(result, notes=(*result.notes, f"No picture was drawn: {error}"))
    notes = (*result.notes, *[CUT_BODY_NOTE] * (is_cut and len(indices) == 1))
    return replace(result, picture=str(write_png(image, plan.out / QC_DIRECTORY, stem)), notes=notes)


def _make_scan_key(volume: Volume, stored: OpenedVolume | None) -> str:
    return f"volume-{stored.stored.id}" if stored else f"scan-{volume.fingerprint()[:12]}"


def select_format(volume: Volume, requested_format: Format | None) -> Format:
    if isinstance(volume, OpenedVolume) and volume.location is None:
        raise RefusalError(Reason.NOT_FOUND, NO_IMAGES_MESSAGE)
    is_imported = (
        isinstance(volume, OpenedVolume) and volume.stored.origin != "site"
    )  # their sources are NIfTI
    has_dicom = volume.location is not None and not (is_imported or volume.images[0].is_voxel_layer)
    if requested_format == "dicom" and not has_dicom:
        raise RefusalError(Reason.NOT_FOUND, "The scan has no DICOM files; fetch it as NIfTI")
    return requested_format or ("dicom" if has_dicom else "nifti")
