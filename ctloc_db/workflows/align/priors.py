"""Finds the same patient's earlier volumes that overlap a scan."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import date, time
from functools import partial
from itertools import groupby
from urllib.parse import quote

import numpy as np

from ctloc_db.anatomy.phases import Phase, expand_phases, get_undecided_phases
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import PatientHasher
from ctloc_db.catalog.patients.resolver import list_namesakes, resolve_person, resolve_scan_person
from ctloc_db.catalog.references import VolumeRef, open_indexed_volume, resolve_single_volume
from ctloc_db.catalog.stored_volume import OpenedVolume, open_volume
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.volume import Volume
from ctloc_db.options import Follow
from ctloc_db.prediction.gaps import split_at_gaps
from ctloc_db.results import Alignment, Prior
from ctloc_db.series_metadata import SeriesMetadata
from ctloc_db.store import copies, details
from ctloc_db.templates import Template
from ctloc_db.workflows.align.align import StackCache, align_volumes, check_follow, find_stored_series
from ctloc_db.workflows.locate.locate import locate_scan
from ctloc_db.workflows.search.list_volumes import get_overviews


def find_priors(
    context: Context,
    reference: VolumeRef,
    image: int | None,
    follow: Follow | None,
    undated: bool,
    later: bool,
    link: str | None,
) -> list[Prior]:
    """Returns the newest first. `undated` appends the volumes whose order in time is unknown."""
    link_template = _parse_link(link)
    check_follow(follow)
    source_volume = resolve_single_volume(context, reference, "The scan")
    index = None if image is None else _find_image_index(source_volume, image)
    scan = open_indexed_volume(context, source_volume) or source_volume
    with context.database.snapshot() as connection:
        patient_volumes = resolve_scan_person(context, connection, scan)[0].volumes
    if len(source_volume) == 1:
        scan, (index,) = find_stored_series(context, scan)
    scan_id = scan.stored.id if isinstance(scan, OpenedVolume) else None
    candidate_ids = [
        volume.id
        for volume in patient_volumes
        if volume.id != scan_id
        and volume.extent
        and not (volume.study_uid and volume.study_uid == scan.header.study_uid)
    ]
    with context.database.snapshot() as connection:
        candidate_ids = copies.filter_located_volumes(connection, candidate_ids)
        metadata = dict.fromkeys(candidate_ids, SeriesMetadata()) | details.read_metadata_by_volume(
            connection, candidate_ids
        )
        overviews = get_overviews(connection, candidate_ids)
    is_earlier = {
        volume_id: _is_earlier(metadata[volume_id], source_volume.header.details)
        for volume_id in candidate_ids
    }
    candidate_ids = [
        volume_id
        for volume_id in candidate_ids
        if {True: True, False: later, None: undated}[is_earlier[volume_id]]
    ]
    candidate_ids.sort(
        key=lambda volume_id: (is_earlier[volume_id] is not None, *_get_study_datetime(metadata[volume_id])),
        reverse=True,
    )
    priors: list[Prior] = []
    stack_cache: StackCache = {}
    for volume_id in context.track_progress("Aligning priors", candidate_ids):
        prior = open_volume(context, volume_id)
        # A stored header has no patient id, which `align_volumes` needs to recognise the same patient.
        prior.header = replace(prior.header, patient_id=scan.header.patient_id, issuer=scan.header.issuer)
        alignment = align_volumes(context, scan, prior, follow, stack_cache)
        if alignment.ok:
            priors.append(
                _make_prior(
                    scan, index, prior, alignment, overviews[volume_id]["summary"], is_earlier[volume_id]
                )
            )
        elif alignment.reason and alignment.reason != Reason.NOT_COVERED:
            raise RefusalError(alignment.reason, (alignment.message or "").removeprefix("A: "))
    if len({prior.phase for prior in priors}) > 1:
        priors = _sort_by_phase(priors, _get_phase(context, scan), metadata)
    return [_add_link(prior, link_template) for prior in priors] if link_template else priors


def _get_phase(context: Context, scan: Volume) -> Phase:
    if isinstance(scan, OpenedVolume):
        return scan.estimate.attributes.phase
    return locate_scan(context, scan, context.get_model()).phase


def _sort_by_phase(priors: list[Prior], phase: Phase, metadata: Mapping[int, SeriesMetadata]) -> list[Prior]:
    """Among priors of the same date and time, those in `phase` come first, then those that may be."""
    matching, undecided = expand_phases([phase]), get_undecided_phases([phase])

    def get_rank(prior: Prior) -> tuple[bool, ...]:
        return prior.phase not in matching, prior.phase not in undecided, prior.phase == "unknown"

    groups = groupby(priors, lambda prior: _get_study_datetime(metadata[prior.volume]))
    return (
        priors
        if phase == "unknown"
        else [prior for _, group in groups for prior in sorted(group, key=get_rank)]
    )


def _parse_link(link: str | None) -> Template | None:
    if not (text := link or os.environ.get("CTLOC_VIEWER_LINK")):
        return None
    template = Template(text, "link" if link else "CTLOC_VIEWER_LINK")
    template.validate_fields(
        [field.name for field in fields(Prior)], "Use a key of `priors`, such as study_uid or series_uid."
    )
    return template


def _add_link(prior: Prior, template: Template) -> Prior:
    """A volume that has none of the template's values, such as a NIfTI file, gets no link."""
    if template.fields and all(getattr(prior, name) is None for name in template.fields):
        return prior
    return replace(prior, link=template.fill(vars(prior), partial(quote, safe="", errors="replace")))


def _find_image_index(scan: Volume, instance_number: int) -> int:
    indices = [index for index, image in enumerate(scan.images) if image.instance_number == instance_number]
    if len(indices) == 1:
        return indices[0]
    if indices:
        raise UsageError("Several slices have `image` as InstanceNumber; `ctloc align` matches each slice.")
    if instance_numbers := [
        image.instance_number for image in scan.images if image.instance_number is not None
    ]:
        raise UsageError(
            f"`image` is not an InstanceNumber of the scan, whose numbers range "
            f"from {min(instance_numbers)} to {max(instance_numbers)}."
        )
    raise UsageError("The scan's InstanceNumbers are not known. If it is stored DICOM, index it again.")


def find_namesakes(
    context: Context, scan: VolumeRef | None, patient: str | None, issuer: str | None
) -> list[int]:
    if (scan is None) == (patient is None):
        raise UsageError("Pass exactly one of `scan` and `patient`.")
    if scan is not None:
        volume = resolve_single_volume(context, scan, "The scan")
        volume = open_indexed_volume(context, volume) or volume
    with context.database.snapshot() as connection:
        if patient is None:
            person, hashes = resolve_scan_person(context, connection, volume)
            id_hash = hashes.bare_patient
        else:
            person = resolve_person(context, connection, patient, issuer)
            id_hash = None if person.volumes else PatientHasher(context).hash_id(patient)
        return [volume.id for volume in list_namesakes(connection, person, id_hash)]


def _get_study_datetime(metadata: SeriesMetadata) -> tuple[date, time]:
    return metadata.study_date or date.min, metadata.study_time or time.min


def _is_earlier(candidate: SeriesMetadata, reference: SeriesMetadata) -> bool | None:
    if candidate.study_date is None or reference.study_date is None:
        return None
    if candidate.study_date != reference.study_date:
        return candidate.study_date < reference.study_date
    if (
        candidate.study_time is None
        or reference.study_time is None
        or candidate.study_time == reference.study_time
    ):
        return None
    return candidate.study_time < reference.study_time


def _make_prior(
    scan: Volume,
    index: int | None,
    prior: OpenedVolume,
    alignment: Alignment,
    summary: str,
    is_earlier: bool | None,
) -> Prior:
    metadata = prior.header.details
    overlap_z_mm = scan.z_mm[[aligned_slice.matched_slice is not None for aligned_slice in alignment.slices]]
    match = None if index is None else alignment.slices[index]
    matched_index = match.matched_slice if match else None
    return Prior(
        volume=prior.stored.id,
        phase=prior.estimate.attributes.phase,
        study_date=metadata.study_date_text,
        series_number=metadata.series_number,
        acquisition_number=metadata.acquisition_number,
        series_description=metadata.series_description,
        slice_thickness_mm=prior.stored.slice_thickness_mm,
        overlap_mm=round(float(sum(np.ptp(overlap_z_mm[span]) for span in split_at_gaps(overlap_z_mm))), 1),
        matched_instance_number=None
        if matched_index is None
        else prior.images[matched_index].instance_number,
        matched_slice=matched_index,
        matched_z_mm=match.matched_z_mm if match else None,
        matched_instance_uid=match.matched_instance_uid if match else None,
        uncertainty_mm=alignment.uncertainty_mm,
        method=alignment.method,
        earlier=is_earlier,
        summary=summary,
        patient=prior.stored.patient,
        series_uid=prior.stored.series_uid,
        source=prior.source,
        location=prior.location,
        corrected=prior.stored.corrected,
        study_uid=prior.stored.study_uid,
        scan_study_uid=scan.header.study_uid,
        scan_instance_uid=match.instance_uid if match else None,
        scan_z_mm=match.z_mm if match else None,
    )
