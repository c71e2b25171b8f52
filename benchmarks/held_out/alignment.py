"""How often the uncertainty of `align` holds, on all pairs of one patient's phases and dates."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from benchmarks.held_out.cases import Case
from ctloc_db.anatomy.organs import ORGANS
from ctloc_db.anatomy.scale import VERTEBRAE
from ctloc_db.prediction.alignment import CLOSE_MM, Stack, find_correspondence
from ctloc_db.store.rows import Features
from ctloc_db.workflows.align.align import build_stack

_REPEATED_PATIENT_PATTERN = re.compile("hcc|kits-00000")  # other patients' volumes show different body parts
_STRUCTURES_BY_FOLLOW = {None: ("bone", "organs"), "bone": ("bone",), "organs": ("organs", "other organs")}

type Points = dict[tuple[str, str], float]  # the z of each structure's named points


def load_stack(case: Case) -> tuple[Stack, Points]:
    features = Features(np.arange(len(case.features)), case.features)
    points = {
        ("bone", label.landmark): label.z_mm for label in case.annotations if label.landmark in VERTEBRAE
    }
    for organ, label in case.scan.organs.items():
        structure = "organs" if organ in ORGANS else "other organs"
        points |= {(structure, f"{organ} {end}"): z for end, z in vars(label).items() if z is not None}
    return build_stack(case.model, case.z_mm, case.estimate_positions(), features), points


def measure_pair(a: tuple[Stack, Points], b: tuple[Stack, Points]) -> Iterator[tuple]:
    """Yields the `follow` mode, structure, error, uncertainty and confidence at each shared point."""
    (stack_a, points_a), (stack_b, points_b) = a, b
    for follow, structures in _STRUCTURES_BY_FOLLOW.items():
        if match := find_correspondence(stack_a, stack_b, same_patient=True, follow=follow):
            for key in sorted(points_a.keys() & points_b.keys()):
                offset_mm = np.interp(points_a[key], stack_a.z_mm, match.z_mm - stack_a.z_mm)
                if key[0] in structures:
                    error_mm = abs(points_a[key] + offset_mm - points_b[key])
                    yield follow, key[0], error_mm, match.uncertainty_mm, match.confidence


def print_report(cases: Sequence[Case]) -> None:
    stacks_by_patient, rows = defaultdict(list), defaultdict(list)
    for case in cases:
        if _REPEATED_PATIENT_PATTERN.match(case.name):
            stacks_by_patient[case.scan.patient].append(load_stack(case))
    for patient, stacks in stacks_by_patient.items():
        for pair in combinations(stacks, 2):
            for follow, structure, *values in measure_pair(*pair):
                rows[follow, structure].append((patient, *values))
    print(
        "\n| follow | at | points | mean error (mm) | median uncertainty (mm) | within it | worst patient "
        "| confidence | within 5 mm |"
    )
    print("|---" * 9 + "|")
    for (follow, structure), points in rows.items():
        patients, errors_mm, uncertainties_mm, confidences = map(np.array, zip(*points, strict=True))
        is_within = errors_mm <= uncertainties_mm
        worst_share = min(is_within[patients == patient].mean() for patient in set(patients))
        print(
            f"| {follow} | {structure} | {len(points)} | {errors_mm.mean():.1f} "
            f"| {np.median(uncertainties_mm):.1f} | {is_within.mean():.0%} | {worst_share:.0%} "
            f"| {confidences.mean():.2f} | {(errors_mm <= CLOSE_MM).mean():.2f} |"
        )
