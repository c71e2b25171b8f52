"""Groups the slices of one series into stacks, using only geometry where that is sufficient."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

import numpy as np

from ctloc_db.imaging.dicom.slices import TRUNCATED, Slice
from ctloc_db.imaging.grid import Plane

Stack = list[Slice]

_POSITION_TOLERANCE_MM = 0.05
_DIRECTION_TOLERANCE = 0.02  # in direction cosines: about one degree
_MIN_STACK_SLICES = 3  # smaller stacks are strays if the series has a stack of this size
_MAX_OVERLAP_FRACTION = 0.2  # blocks that overlap by at most this fraction are adjacent
_MAX_MERGED_STEP_MM = 10.5  # single-image series that are further apart are not merged
_MIN_EVEN_FRACTION = 0.8  # of a merged stack's steps; tolerates a missing slice


def group_stacks(slices: Iterable[Slice]) -> tuple[list[Stack], list[Slice]]:
    """Returns the stacks, each in ascending z, and the stray slices that belong to no stack."""
    unique_slices: dict[Hashable, Slice] = {}
    for dicom_slice in slices:
        # Some anonymisers give all images one UID, so a duplicate must also match in the other fields.
        image = dicom_slice.image
        key = (
            image.instance_uid,
            image.frame,
            image.instance_number,
            dicom_slice.origin_mm,
            dicom_slice.acquisition,
        )
        # A truncated file may have been resent.
        if key not in unique_slices or unique_slices[key].pixels == TRUNCATED:
            unique_slices[key] = dicom_slice
    stacks = [stack for group in _group_by_plane(unique_slices.values()) for stack in _split_passes(group)]
    stacks.sort(key=lambda stack: (min(map(_get_acquisition_order, stack)), stack[0].z_mm))
    if max(map(len, stacks)) < _MIN_STACK_SLICES:
        return stacks, []
    strays = [dicom_slice for stack in stacks if len(stack) < _MIN_STACK_SLICES for dicom_slice in stack]
    return [stack for stack in stacks if len(stack) >= _MIN_STACK_SLICES], strays


def merge_single_image_series(slices: Stack) -> list[Stack]:
    """Merges single-image series that form an evenly spaced stack. Each other slice is its own stack."""
    slices_by_frame: dict[str, Stack] = defaultdict(list)
    for dicom_slice in slices:
        if dicom_slice.header.frame_of_reference_uid:
            slices_by_frame[dicom_slice.header.frame_of_reference_uid].append(dicom_slice)
    merged_stacks = [
        stack
        for group in slices_by_frame.values()
        for stack in group_stacks(group)[0]
        if _is_single_scan(stack)
    ]
    merged_ids = {id(dicom_slice) for stack in merged_stacks for dicom_slice in stack}
    return merged_stacks + [[dicom_slice] for dicom_slice in slices if id(dicom_slice) not in merged_ids]


def _is_single_scan(stack: Stack) -> bool:
    if len(stack) < _MIN_STACK_SLICES:
        return False
    steps = np.diff([dicom_slice.z_mm for dicom_slice in stack])
    median_step = np.median(steps)
    return bool(
        median_step <= _MAX_MERGED_STEP_MM
        and np.mean(np.abs(steps - median_step) < 0.05 * median_step) >= _MIN_EVEN_FRACTION
    )


def _is_evenly_spaced(slices: Stack) -> bool:
    steps = np.diff(sorted(dicom_slice.z_mm for dicom_slice in slices))
    return len(steps) == 0 or bool(steps.min() > _POSITION_TOLERANCE_MM and steps.max() < 1.1 * steps.min())


def _group_by_plane(slices: Iterable[Slice]) -> list[Stack]:
    groups: dict[Plane, Stack] = {}
    group_by_plane: dict[Plane, Stack] = {}
    for dicom_slice in slices:
        if (group := group_by_plane.get(dicom_slice.plane)) is None:
            similar_plane = next(
                (plane for plane in groups if _is_similar_plane(plane, dicom_slice.plane)), dicom_slice.plane
            )
            group = group_by_plane[dicom_slice.plane] = groups.setdefault(similar_plane, [])
        group.append(dicom_slice)
    return list(groups.values())


def _is_similar_plane(a: Plane, b: Plane) -> bool:
    has_same_matrix = (a.rows, a.columns) == (b.rows, b.columns)
    return has_same_matrix and bool(np.abs(a.directions - b.directions).max() < _DIRECTION_TOLERANCE)


def _split_passes(slices: Stack) -> list[Stack]:
    """Splits slices of one plane into passes over the body, and merges adjacent passes."""
    if len(slices) == 1:
        return [slices]
    slices_by_label: dict[Hashable, Stack] = defaultdict(list)
    for dicom_slice in slices:
        slices_by_label[dicom_slice.acquisition, dicom_slice.variant].append(dicom_slice)
    # Two phases offset by half a slice are evenly spaced together, so each phase is also checked alone.
    has_passes = len(slices_by_label) > 1 and all(
        len(group) >= _MIN_STACK_SLICES and _is_evenly_spaced(group) for group in slices_by_label.values()
    )
    if _is_evenly_spaced(slices) and not has_passes:
        return [_sort_by_z(slices)]
    blocks = [block for group in slices_by_label.values() for block in _split_repeated_positions(group)]
    stacks: list[Stack] = []
    for block in sorted(blocks, key=lambda block: (block[0].z_mm, _get_acquisition_order(block[0]))):
        adjacent_stacks = [stack for stack in stacks if _is_adjacent(stack, block)]
        if not adjacent_stacks:
            stacks.append(block)
            continue
        lower_stack = min(adjacent_stacks, key=lambda stack: _compute_merge_cost(stack, block[0]))
        top_mm = lower_stack[-1].z_mm + _POSITION_TOLERANCE_MM
        lower_stack += [dicom_slice for dicom_slice in block if dicom_slice.z_mm > top_mm]
    return stacks


def _split_repeated_positions(slices: Stack) -> list[Stack]:
    """Splits slices that no tag distinguishes into blocks with no repeated z position."""
    sorted_slices = _sort_by_z(slices)
    position_indices = np.cumsum(
        [0, *(b.z_mm - a.z_mm > _POSITION_TOLERANCE_MM for a, b in pairwise(sorted_slices))]
    ).tolist()
    max_repeats = max(Counter(position_indices).values())
    if max_repeats == 1:
        return [sorted_slices]
    ordered_slices = sorted(
        zip(sorted_slices, position_indices, strict=True), key=lambda pair: _get_acquisition_order(pair[0])
    )
    sweeps = _split_sweeps(ordered_slices)
    if len(sweeps) <= 2 * max_repeats:
        return [_sort_by_z(sweep) for sweep in sweeps]
    layers: list[Stack] = [[] for _ in range(max_repeats)]
    repeat_counts: Counter[int] = Counter()
    for dicom_slice, position_index in ordered_slices:
        layers[repeat_counts[position_index]].append(dicom_slice)
        repeat_counts[position_index] += 1
    return [_sort_by_z(layer) for layer in layers]


def _split_sweeps(ordered_slices: list[tuple[Slice, int]]) -> list[Stack]:
    """Splits slices in acquisition order wherever the table stops or reverses."""
    sweeps = [[ordered_slices[0][0]]]
    direction = 0
    for (_, previous_index), (dicom_slice, position_index) in pairwise(ordered_slices):
        step = position_index - previous_index
        if step == 0 or step * direction < 0:
            sweeps.append([])
            step = 0
        sweeps[-1].append(dicom_slice)
        direction = step
    return sweeps


def _is_adjacent(lower_stack: Stack, block: Stack) -> bool:
    top_mm = lower_stack[-1].z_mm + _POSITION_TOLERANCE_MM
    if block[0].z_mm > top_mm:
        return True
    overlap_count = sum(dicom_slice.z_mm <= top_mm for dicom_slice in block)
    min_length = min(len(lower_stack), len(block))
    return (
        block[-1].z_mm > top_mm
        and min_length > 1
        and overlap_count <= max(1, _MAX_OVERLAP_FRACTION * min_length)
    )


def _compute_merge_cost(lower_stack: Stack, first_slice: Slice) -> tuple[bool, int, int]:
    last_slice = lower_stack[-1]
    return (
        last_slice.variant != first_slice.variant,
        abs(last_slice.acquisition - first_slice.acquisition),
        -len(lower_stack),
    )


def _sort_by_z(slices: Stack) -> Stack:
    return sorted(slices, key=lambda dicom_slice: dicom_slice.z_mm)


def _get_acquisition_order(dicom_slice: Slice) -> tuple[int, int, int, int, str]:
    image = dicom_slice.image
    return (
        dicom_slice.acquisition,
        dicom_slice.time_point,
        image.instance_number or 0,
        image.frame or 0,
        image.instance_uid or "",
    )
