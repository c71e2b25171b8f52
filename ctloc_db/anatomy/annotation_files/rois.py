"""Derives organ labels from a segmentation's regions of interest (ROIs), and reports the use of each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ctloc_db.anatomy.names import find_landmark
from ctloc_db.anatomy.organ_names import is_planning_structure, is_target
from ctloc_db.anatomy.organ_parts import (
    OrganPart,
    find_organ_part,
    merge_part_labels,
    parse_organ_part,
    split_structure_name,
)
from ctloc_db.anatomy.organs import KNOWN_ORGANS, OrganLabel, suggest_organ
from ctloc_db.anatomy.scale import VERTEBRAE
from ctloc_db.errors import UsageError

MAX_ROI_COUNT, MAX_ROI_NAME_LENGTH = 1000, 200
MIN_STRUCTURE_ML = 1.0  # a smaller structure is segmentation noise
MIN_END_DISTANCE_MM = 2.0  # a truncated structure often ends just before the last slice
_STEP_TOLERANCE_MM = 0.5
_MIN_GAP_MM, _MIN_COMPONENT_FRACTION = 10.0, 0.1  # a small component beyond such a gap is mislabelled

RoiMap = Mapping[str, str] | Iterable[str]


@dataclass(frozen=True)
class Roi:
    """The slices that contain an ROI, in ascending z. They are omitted if the ROI names no organ."""

    name: str
    z_mm: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    volume_ml: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    touches_border: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, bool))
    is_planning_type: bool = False  # according to the file, whatever its name


def parse_roi_map(roi_map: RoiMap | None) -> dict[str, str]:
    """Validates a mapping, or strings such as "Herz=heart". An empty organ excludes the ROI."""
    usage = "`map` takes an ROI's name and an organ, as in 'Herz=heart'"
    try:
        entries = [roi_map] if isinstance(roi_map, str) else roi_map or ()
        pairs = entries.items() if isinstance(entries, Mapping) else (text.rsplit("=", 1) for text in entries)
        stripped_pairs = [(name.strip(), organ.strip()) for name, organ in pairs]
    except AttributeError, TypeError, ValueError:
        raise UsageError(usage) from None
    if len(stripped_pairs) > MAX_ROI_COUNT:
        raise UsageError(f"`map` takes at most {MAX_ROI_COUNT:,} names")
    parts: dict[str, OrganPart | None] = {}
    for name, organ in stripped_pairs:
        if not 0 < len(name) <= MAX_ROI_NAME_LENGTH:
            raise UsageError(usage)
        if organ and is_target(name):
            raise UsageError("`map` names a target or a margin (GTV, CTV, PTV, ITV, PRV), which is no organ")
        part = parse_organ_part(organ) if organ else None
        if parts.setdefault(_get_map_key(name), part) != part:
            raise UsageError("`map` gives one ROI two organs")
    return dict(stripped_pairs)


def _get_map_key(name: str) -> str:
    """Ignores letter case and word separators. Signs stay, since "Lung+5" is not "Lung 5"."""
    return "".join(name.casefold().replace("_", " ").split())


class RoiLabeller:
    """`roi_map` is a result of `parse_roi_map`, and `site_organs` are the atlas's organs."""

    def __init__(self, roi_map: Mapping[str, str] | None = None, site_organs: Collection[str] = ()) -> None:
        self._map_names, self._site_organs = list(roi_map or ()), site_organs
        self._mapped_parts = {
            _get_map_key(name): parse_organ_part(organ) if organ else None
            for name, organ in (roi_map or {}).items()
        }

    def is_mapped(self, name: str) -> bool:
        return _get_map_key(name) in self._mapped_parts

    def list_mapped_numbers(self) -> list[int]:
        """The label values that the map names, for a label map without names."""
        return [int(key) for key in self._mapped_parts if key.isdecimal()]

    def find_part(self, name: str) -> OrganPart | None:
        if self.is_mapped(name):
            return self._mapped_parts[_get_map_key(name)]
        # TG-263 marks a partial structure with "~".
        return (
            None if "~" in name or is_planning_structure(name) else find_organ_part(name, self._site_organs)
        )

    def label_organs(
        self, rois: Sequence[Roi], z_range_mm: tuple[float, float]
    ) -> tuple[dict[str, OrganLabel], list[str]]:
        """The labels in a scan whose slices span `z_range_mm`, and notes on the ROIs used and left."""
        rois_by_organ: dict[str, list[tuple[Roi, OrganPart]]] = defaultdict(list)
        names_by_cause: dict[str, list[str]] = defaultdict(list)
        for roi in rois:
            part = self.find_part(roi.name)
            if cause := self._describe_unusable_roi(roi, part, z_range_mm):
                names_by_cause[cause].append(roi.name)
            elif part:
                rois_by_organ[part.organ].append((roi, part))
        labels, used_descriptions = {}, []
        for organ, organ_rois in rois_by_organ.items():
            names = [roi.name for roi, _ in organ_rois]
            try:
                labels[organ] = self._merge_rois(organ_rois, z_range_mm)
                description = organ if names == [organ] else f"{' + '.join(names)} as {organ}"
                used_descriptions.append(description + _describe_cut(labels[organ]))
            except UsageError as error:
                names_by_cause[str(error)] += names
        notes = [f"Used {', '.join(used_descriptions)}"] if labels else []
        notes += [f"Left {', '.join(names)} ({cause})" for cause, names in names_by_cause.items()]
        roi_keys = {_get_map_key(roi.name) for roi in rois}
        if unmatched_names := [name for name in self._map_names if _get_map_key(name) not in roi_keys]:
            notes.append(f"No ROI is named {', '.join(unmatched_names)}")
        return labels, notes

    def _describe_unusable_roi(
        self, roi: Roi, part: OrganPart | None, z_range_mm: tuple[float, float]
    ) -> str | None:
        if not self.is_mapped(roi.name) and (roi.is_planning_type or is_planning_structure(roi.name)):
            return "no organ: a target, lesion or planning structure"
        if part is None:
            return self._describe_unknown_name(roi.name)
        if not len(roi.z_mm):
            return "empty"
        z_mm, volume_ml, _ = _drop_small_components(roi)
        is_small_organ = part.organ not in KNOWN_ORGANS or KNOWN_ORGANS[part.organ].is_small
        if volume_ml.sum() < MIN_STRUCTURE_ML and not is_small_organ:
            return f"under {MIN_STRUCTURE_ML:g} ml"
        if z_mm[-1] < z_range_mm[0] - MIN_END_DISTANCE_MM or z_mm[0] > z_range_mm[1] + MIN_END_DISTANCE_MM:
            return "outside the scan"
        return None

    def _describe_unknown_name(self, name: str) -> str:
        if self.is_mapped(name):
            return "excluded by --map"
        if "~" in name:
            return "marked as partial"
        if find_landmark(name) in VERTEBRAE:
            return "no organ: a vertebra"
        if suggestion := suggest_organ(split_structure_name(name)[0], self._site_organs):
            return f"unknown name, perhaps {suggestion}: see --map"
        return "unknown name: see --map"

    def _merge_rois(
        self, organ_rois: Sequence[tuple[Roi, OrganPart]], z_range_mm: tuple[float, float]
    ) -> OrganLabel:
        labelled_parts = []
        for roi, part in organ_rois:
            z_mm, _, touches_border = _drop_small_components(roi)
            if touches_border.any():  # its ends may lie outside the field of view
                raise UsageError("cut by the side of the image")
            # An end is seen only if the scan has room for one more of the ROI's planes.
            min_distance_mm = max(MIN_END_DISTANCE_MM, _get_step_mm(z_mm) - _STEP_TOLERANCE_MM)
            low_z_mm = round(float(z_mm[0]), 1) if z_mm[0] - z_range_mm[0] > min_distance_mm else None
            high_z_mm = round(float(z_mm[-1]), 1) if z_range_mm[1] - z_mm[-1] > min_distance_mm else None
            labelled_parts.append((part, OrganLabel(low_z_mm, high_z_mm)))
        label = merge_part_labels(labelled_parts)
        if label.low_z_mm is not None and label.high_z_mm is not None:
            length_mm, spec = label.high_z_mm - label.low_z_mm, KNOWN_ORGANS.get(part.organ)
            if not length_mm:
                raise UsageError("on one slice only")
            is_mapped = any(self.is_mapped(roi.name) for roi, _ in organ_rois)
            if spec and length_mm < spec.min_length_mm and not is_mapped:
                raise UsageError(f"{length_mm:.0f} mm is too short for the whole {part.organ}")
        return label


def _get_step_mm(z_mm: NDArray[np.float64]) -> float:
    return float(np.median(np.diff(z_mm))) if len(z_mm) > 1 else 0.0


def _drop_small_components(roi: Roi) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
    max_step_mm = max(_MIN_GAP_MM, 2.5 * _get_step_mm(roi.z_mm))
    components = np.concatenate([[0], np.cumsum(np.diff(roi.z_mm) > max_step_mm)])
    # A contour on one detached slice is a stray, whatever its size.
    component_ml = np.bincount(components, roi.volume_ml) * (np.bincount(components) > 1)
    is_kept = component_ml[components] >= _MIN_COMPONENT_FRACTION * component_ml.max()
    return roi.z_mm[is_kept], roi.volume_ml[is_kept], roi.touches_border[is_kept]


def _describe_cut(label: OrganLabel) -> str:
    ends = [end for end, z_mm in (("lower", label.low_z_mm), ("upper", label.high_z_mm)) if z_mm is None]
    return f" (no {' or '.join(ends)} end)" if ends else ""
