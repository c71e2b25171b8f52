"""Validates and stores a user's correction of one archive volume."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real

import numpy as np

from ctloc_db.anatomy.labels import Annotation, check_annotations, make_annotation_error
from ctloc_db.anatomy.names import parse_landmark
from ctloc_db.anatomy.organ_names import parse_organ
from ctloc_db.anatomy.organ_parts import OrganPart, find_organ_part
from ctloc_db.anatomy.phases import parse_phase
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, LANDMARK_HEIGHTS_MM, VERTEBRAE
from ctloc_db.catalog.carry_over import carry_landmarks
from ctloc_db.catalog.context import Context
from ctloc_db.catalog.corrections import replace_correction
from ctloc_db.errors import Reason, RefusalError, UsageError
from ctloc_db.prediction.corrected_estimate import get_direction
from ctloc_db.prediction.landmarks import interpolate_landmarks
from ctloc_db.prediction.series_fit import Floats
from ctloc_db.results import Correction
from ctloc_db.store import corrections, details, organ_labels, volumes
from ctloc_db.store.corrections import StoredCorrection
from ctloc_db.store.database import Connection
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.search.list_volumes import get_overviews

type Level = float | str  # a z in mm, or "image:N"

_END_TOLERANCE_MM = 5.0  # how far a landmark may lie past the centre of the first or last slice
_ACCEPTED_ANCHOR_STEP_MM = 50.0


@dataclass(frozen=True)
class CorrectionRequest:
    landmarks: Mapping[str, Level]
    shift: str | None
    organs: Mapping[str, Sequence[Level | None] | None]
    phase: str | None
    accept: bool
    undo: bool

    def __post_init__(self) -> None:
        if not (isinstance(self.landmarks, Mapping) and isinstance(self.organs, Mapping)):
            raise UsageError('`landmarks` and `organs` must be mappings, such as {"l3": -328.4}.')
        has_values = bool(self.landmarks or self.organs or self.shift or self.phase is not None)
        if has_values + bool(self.accept) + bool(self.undo) != 1:
            raise UsageError(
                "Specify either a landmark, a shift, an organ or a phase, or `accept`, or `undo`."
            )
        if self.shift not in (None, "up", "down") or (self.shift and self.landmarks):
            raise UsageError("`shift` must be up or down, and cannot be combined with a landmark.")


@dataclass(frozen=True)
class _Stack:
    z_mm: Floats
    height_mm: Floats
    instance_numbers: Sequence[int | None]

    def parse_z(self, level: Level, name: str) -> float:
        if isinstance(level, str) and (match := re.fullmatch(r"(?i)\s*image\s*:\s*(-?\d{1,9})\s*", level)):
            indices = [index for index, number in enumerate(self.instance_numbers) if number == int(match[1])]
            if len(indices) != 1:
                raise make_annotation_error(
                    f"{len(indices)} of the images have the InstanceNumber {match[1]} given for {name}"
                )
            return float(self.z_mm[indices[0]])
        try:
            text = level.replace(",", ".").replace("\N{MINUS SIGN}", "-") if isinstance(level, str) else None
            z_mm = float(level) if isinstance(level, Real) and level is not True else float(text or "")
        except ValueError, OverflowError:
            z_mm = np.nan
        if not np.isfinite(z_mm):
            raise UsageError(f"The level of {name} must be a finite z in mm, or image:N.")
        return z_mm

    def check_overlap(self, name: str, low_mm: float, high_mm: float) -> None:
        if high_mm < self.z_mm[0] - _END_TOLERANCE_MM or low_mm > self.z_mm[-1] + _END_TOLERANCE_MM:
            raise make_annotation_error(
                f"The z of {name} lies outside the volume, which spans {self.z_mm[0]:.1f} to "
                f"{self.z_mm[-1]:.1f} mm. For an InstanceNumber, write image:N"
            )


def correct_volume(context: Context, volume_id: int, request: CorrectionRequest) -> Correction:
    with context.database.transaction() as connection:
        frame_ids = corrections.list_ids_in_frame(connection, _get_volume(connection, volume_id))
        others = [
            other for other_id in frame_ids if (other := volumes.select_for_update(connection, other_id))
        ]
        others = [other for other in others if other.id != volume_id and other.role == "archive"]
        if (volume := _get_volume(connection, volume_id)).role == "atlas":
            raise make_annotation_error(f"Volume {volume_id} is in the atlas; `ctloc add` changes its labels")
        previous = corrections.read_correction(connection, volume_id) or StoredCorrection()
        correction, notes = StoredCorrection(), list[str]()
        if not request.undo:
            correction, notes = _merge_request(connection, volume, previous, request)
        replace_correction(connection, volume_id, correction)
        carried_ids = []
        for other in others if request.undo or request.landmarks or request.shift else ():
            was_carried = _remove_carried_landmarks(connection, other.id, volume_id)
            obstacle = None if request.undo else carry_landmarks(connection, volume, other)
            if obstacle:
                notes.append(f"Not carried over to volume {other.id}: {obstacle}")
            elif was_carried or not request.undo:
                carried_ids.append(other.id)
        if carried_ids:
            action = "Undone also in" if request.undo else "Carried over to"
            listed_ids = f"volume{'s' * (len(carried_ids) > 1)} {', '.join(map(str, carried_ids))}"
            notes.insert(0, f"{action} {listed_ids}, in the same frame of reference")
        result = replace(
            _describe_correction(connection, volume_id), carried_to=carried_ids, notes=tuple(notes)
        )
    if request.undo:
        return replace(result, status="undone" if previous != correction else "unchanged")
    return replace(result, status="accepted" if request.accept else "corrected")


def get_correction(context: Context, volume_id: int) -> Correction:
    with context.database.snapshot() as connection:
        return _describe_correction(connection, _get_volume(connection, volume_id).id)


def _get_volume(connection: Connection, volume_id: int) -> StoredVolume:
    if volume := volumes.get_volume(connection, volume_id):
        return volume
    raise RefusalError(Reason.NOT_FOUND, f"There is no volume {volume_id}; `ctloc volumes` lists them")


def _describe_correction(connection: Connection, volume_id: int) -> Correction:
    correction = corrections.read_correction(connection, volume_id) or StoredCorrection()
    return Correction(
        volume=volume_id,
        status="corrected"
        if correction.is_corrected
        else "accepted"
        if correction.accepted
        else "unreviewed",
        summary=get_overviews(connection, [volume_id])[volume_id]["summary"],
        landmarks=correction.landmarks,
        organs=correction.organs,
        phase=correction.phase,
        carried_from=correction.carried_from,
    )


def _remove_carried_landmarks(connection: Connection, volume_id: int, source_id: int) -> bool:
    correction = corrections.read_correction(connection, volume_id)
    if not correction or correction.carried_from != source_id:
        return False
    remaining = replace(correction, landmarks={}, anchors=[], carried_from=None, accepted=False)
    replace_correction(connection, volume_id, remaining)
    return True


def _merge_request(
    connection: Connection, volume: StoredVolume, previous: StoredCorrection, request: CorrectionRequest
) -> tuple[StoredCorrection, list[str]]:
    """Returns `previous` with the values of `request`, and notes on the landmarks that this replaces."""
    slices, metadata = (
        volumes.read_slices(connection, volume.id),
        details.read_metadata(connection, volume.id),
    )
    stack = _Stack(slices.z_mm, slices.position * BODY_HEIGHT_MM, metadata[1] if metadata else ())
    correction = replace(previous, model=corrections.get_model_name(connection, volume.model_id))
    if request.accept:
        return replace(correction, accepted=True, anchors=previous.anchors or _sample_anchors(stack)), []
    site_organs = organ_labels.list_organ_names(connection) if request.organs else ()
    organs = {_parse_whole_organ(str(name), site_organs): ends for name, ends in request.organs.items()}
    if len(organs) < len(request.organs):
        raise UsageError("An organ is given twice.")
    correction = replace(
        correction,
        organs=previous.organs | {name: _parse_ends(stack, name, ends) for name, ends in organs.items()},
        phase=previous.phase if request.phase is None else parse_phase(request.phase),
    )
    if not (request.landmarks or request.shift):
        return correction, []
    landmarks, notes = (
        (_shift_count(stack, request.shift == "up"), [])
        if request.shift
        else _merge_landmarks(stack, previous.own_landmarks, request.landmarks)
    )
    anchors = [[z_mm, LANDMARK_HEIGHTS_MM[name]] for name, z_mm in landmarks.items()]
    return replace(correction, landmarks=landmarks, anchors=anchors, carried_from=None, accepted=False), notes


def _sample_anchors(stack: _Stack) -> list[list[float]]:
    """Points of the accepted map, so that a later model cannot change its vertebra count."""
    points = np.c_[stack.z_mm, stack.height_mm][np.isfinite(stack.height_mm)]
    _, rows = np.unique(points[:, 0] // _ACCEPTED_ANCHOR_STEP_MM, return_index=True)
    return list(points[rows].tolist())


def _parse_whole_organ(text: str, site_organs: Collection[str]) -> str:
    if (part := find_organ_part(text)) and part != OrganPart(part.organ):
        raise UsageError(f"Give the ends of all of {part.organ}, not those of one side or one part.")
    return parse_organ(text, site_organs)


def _parse_ends(stack: _Stack, name: str, ends: Sequence[Level | None] | None) -> list[float | None] | None:
    if ends is None:
        return None
    if isinstance(ends, str) or not isinstance(ends, Sequence) or len(ends) != 2:
        raise UsageError(f"The organ {name} needs a lower and an upper end.")
    low_mm, high_mm = (None if end is None else stack.parse_z(end, name) for end in ends)
    if low_mm is not None and high_mm is not None:
        if low_mm == high_mm:
            raise make_annotation_error(f"The two ends of {name} have the same z")
        low_mm, high_mm = sorted((low_mm, high_mm))  # InstanceNumbers can run either way
    stack.check_overlap(name, -np.inf if low_mm is None else low_mm, np.inf if high_mm is None else high_mm)
    return [low_mm, high_mm]


def _merge_landmarks(
    stack: _Stack, earlier: Mapping[str, float], requested: Mapping[str, Level]
) -> tuple[dict[str, float], list[str]]:
    """Keeps the `earlier` landmarks that are anatomically possible beside the `requested` ones."""
    levels = {parse_landmark(str(name)): level for name, level in requested.items()}
    if len(levels) < len(requested):
        raise UsageError("A landmark is given twice.")
    landmarks, notes = {name: stack.parse_z(level, name) for name, level in levels.items()}, []
    for name, z_mm in landmarks.items():
        stack.check_overlap(name, z_mm, z_mm)

    def check_landmarks(z_by_name: Mapping[str, float]) -> None:
        direction = get_direction(stack.height_mm)
        check_annotations([Annotation.from_landmark(name, direction * z) for name, z in z_by_name.items()])

    check_landmarks(landmarks)
    for name in sorted(earlier.keys() - landmarks.keys()):
        try:
            check_landmarks(landmarks | {name: earlier[name]})
            landmarks[name] = earlier[name]
        except RefusalError:
            notes.append(f"The earlier {name} at z = {earlier[name]:g} mm conflicts, and was removed")
    return landmarks, notes


def _shift_count(stack: _Stack, is_up: bool) -> dict[str, float]:
    """Moves each vertebra's name to the vertebra above or below it."""
    z_by_name = interpolate_landmarks(stack.z_mm, stack.height_mm)
    name_pairs = pairwise(VERTEBRAE if is_up else reversed(VERTEBRAE))
    if landmarks := {new_name: z_by_name[name] for name, new_name in name_pairs if name in z_by_name}:
        return landmarks
    raise make_annotation_error("The volume shows no vertebra whose count could be shifted")
