"""Resolves each mark to a volume and a slice."""

from collections.abc import Sequence

from ctloc_db.anatomy.annotation_files.marks import InvalidMark, Mark
from ctloc_db.anatomy.annotation_files.organ_table import OrganMark
from ctloc_db.anatomy.labels import (
    DUPLICATE_TOLERANCE_MM,
    Annotation,
    check_annotations,
    make_annotation_error,
)
from ctloc_db.anatomy.organ_parts import OrganPart, merge_part_labels
from ctloc_db.anatomy.organs import OrganLabel, OrganLabels
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.imaging.volume import Volume

MAX_OUTSIDE_MM = 30.0  # a landmark just beyond the scan's end can still be estimated


def group_marks_by_volume(volumes: list[Volume], marks: list[Mark]) -> list[tuple[list[Volume], list[Mark]]]:
    """The volumes that the marks describe, in groups that share their marks."""
    marked_uids = {mark.instance_uid for mark in marks if mark.instance_uid}
    uids_by_volume = {
        volume: marked_uids & {image.instance_uid for image in volume.images} for volume in volumes
    }
    marked_volumes = [volume for volume in volumes if uids_by_volume[volume]]
    if not marked_volumes:
        check_one_frame(volumes)
        return [(volumes, marks)]
    if not all(mark.instance_uid for mark in marks):
        check_one_frame(marked_volumes)
    matched_uids = set().union(*uids_by_volume.values())
    groups = []
    for volume in marked_volumes:
        # Unmatched UIDs are assigned to the first volume, whose group reports them.
        group_uids = (
            uids_by_volume[volume]
            | (marked_uids - matched_uids if volume is marked_volumes[0] else set())
            | {None}
        )
        groups.append(([volume], [mark for mark in marks if mark.instance_uid in group_uids]))
    return groups


def check_one_frame(volumes: Sequence[Volume]) -> None:
    """Refuses volumes that do not share one `z_mm` axis, as contrast phases do."""
    frames = {
        (header.patient_id, header.study_uid, header.frame_of_reference_uid or header.series_uid or index)
        for index, header in enumerate(volume.header for volume in volumes)
    }
    if len(frames) > 1:
        raise RefusalError(
            Reason.SEVERAL_VOLUMES,
            f"The scan holds {len(volumes)} volumes that share no frame of reference. "
            "Name one series' directory, or name slices by instance UID",
        )


def resolve_landmark_marks(
    marks: Sequence[Mark], phases: Sequence[Volume]
) -> tuple[list[Annotation], list[InvalidMark]]:
    """Returns the annotations, and the marks that match no slice of `phases`."""
    z_by_key: dict[str | int | None, list[float]] = {}
    for volume in phases:
        for image, z_mm in zip(volume.images, volume.z_mm.tolist(), strict=True):
            z_by_key.setdefault(image.instance_uid, []).append(z_mm)
            z_by_key.setdefault(image.instance_number, []).append(z_mm)
    resolved, invalid_marks = [], []
    for mark in marks:
        try:
            resolved.append(
                (mark.source_label, Annotation.from_level(mark.level, _resolve_z_mm(mark, z_by_key)))
            )
        except UsageError as error:
            invalid_marks.append(InvalidMark(mark.source_label, str(error)))
    annotations = [annotation for _, annotation in resolved]
    inside = [annotation for annotation in annotations if _is_within(annotation, phases)]
    # An out-of-range mark that contradicts the others is a typo, and only that mark is dropped. Consistent
    # marks that exceed the scan use another frame of reference: `check_within` refuses them all.
    if len(annotations) / 2 <= len(inside) < len(annotations) and _is_consistent(inside):
        outside = [
            (label, annotation) for label, annotation in resolved if not _is_within(annotation, phases)
        ]
        if not any(_is_consistent([inside[0], inside[-1], annotation]) for _, annotation in outside):
            return inside, invalid_marks + [
                InvalidMark(label, _describe_out_of_range(annotation, phases))
                for label, annotation in outside
            ]
    return annotations, invalid_marks


def resolve_organ_marks(
    marks: Sequence[OrganMark], phases: Sequence[Volume]
) -> tuple[list[OrganLabels], list[InvalidMark]]:
    """Returns the organ labels of each phase, and the invalid marks."""
    marks_by_organ: dict[str, dict[OrganPart, OrganMark]] = {}
    conflicting_organs, invalid_marks = set(), []
    low_mm, high_mm = min(volume.z_mm[0] for volume in phases), max(volume.z_mm[-1] for volume in phases)
    for mark in marks:
        organ = mark.part.organ
        if mark.label != _clip_label(mark.label, low_mm, high_mm):
            message = f"An end lies outside the scan, which runs from z = {low_mm:g} to {high_mm:g} mm"
            invalid_marks.append(InvalidMark(mark.source_label, message))
        elif marks_by_organ.setdefault(organ, {}).setdefault(mark.part, mark).label != mark.label:
            conflicting_organs.add(organ)
            message = "An earlier row gives other ends for this organ, so neither is used"
            invalid_marks.append(InvalidMark(mark.source_label, message))
    valid_labels = []
    for organ, part_marks in marks_by_organ.items():
        try:
            if organ not in conflicting_organs:
                labelled_parts = [(part, mark.label) for part, mark in part_marks.items()]
                valid_labels.append((organ, merge_part_labels(labelled_parts)))
        except UsageError as error:
            message = f"The table gives {error}. Add the other parts, or one row for all of them"
            invalid_marks.append(InvalidMark(next(iter(part_marks.values())).source_label, message))
    return [
        {
            organ: clipped
            for organ, label in valid_labels
            if (clipped := _clip_label(label, volume.z_mm[0], volume.z_mm[-1]))
        }
        for volume in phases
    ], invalid_marks


def _clip_label(label: OrganLabel, low_mm: float, high_mm: float) -> OrganLabel | None:
    """Drops the ends far outside `low_mm` to `high_mm`. Returns None if the whole organ is outside."""
    is_above = label.low_z_mm is not None and label.low_z_mm > high_mm + DUPLICATE_TOLERANCE_MM
    is_below = label.high_z_mm is not None and label.high_z_mm < low_mm - DUPLICATE_TOLERANCE_MM
    return (
        None if is_above or is_below else label.clip_ends(low_mm - MAX_OUTSIDE_MM, high_mm + MAX_OUTSIDE_MM)
    )


def check_within(annotations: Sequence[Annotation], volume: Volume, phases: Sequence[Volume]) -> None:
    """Refuses annotations far outside all `phases`, and a `volume` that contains none of them."""
    for annotation in annotations:
        if not _is_within(annotation, phases):
            raise make_annotation_error(_describe_out_of_range(annotation, phases))
    if not any(_is_within(annotation, [volume]) for annotation in annotations):
        raise make_annotation_error(_describe_out_of_range(annotations[0], [volume]))


def _resolve_z_mm(mark: Mark, z_by_key: dict[str | int | None, list[float]]) -> float:
    """If `mark` has several of `z_mm`, `instance_uid` and `instance_number`, they must agree."""
    candidates = None
    for key, key_name in ((mark.instance_uid, "instance UID"), (mark.instance_number, "instance number")):
        if key is None:
            continue
        if key not in z_by_key:
            raise UsageError(f"The scan has no slice with this {key_name}")
        candidates = z_by_key[key] if candidates is None else [z for z in candidates if z in z_by_key[key]]
    if mark.z_mm is not None and (
        candidates is None or any(abs(z - mark.z_mm) <= DUPLICATE_TOLERANCE_MM for z in candidates)
    ):
        return mark.z_mm
    if mark.z_mm is not None or not candidates:
        raise UsageError("The row's z_mm, instance UID and instance number name different slices")
    if max(candidates) - min(candidates) > DUPLICATE_TOLERANCE_MM:
        raise UsageError("Several slices have this instance UID or number. Give z_mm instead")
    return candidates[0]


def _is_within(annotation: Annotation, volumes: Sequence[Volume]) -> bool:
    return any(v.z_mm[0] - MAX_OUTSIDE_MM <= annotation.z_mm <= v.z_mm[-1] + MAX_OUTSIDE_MM for v in volumes)


def _describe_out_of_range(annotation: Annotation, volumes: Sequence[Volume]) -> str:
    low_mm, high_mm = min(volume.z_mm[0] for volume in volumes), max(volume.z_mm[-1] for volume in volumes)
    return f"{annotation} lies outside the scan, which runs from z = {low_mm:g} to {high_mm:g} mm"


def _is_consistent(annotations: Sequence[Annotation]) -> bool:
    try:
        check_annotations(annotations)
    except RefusalError:
        return False
    return True
