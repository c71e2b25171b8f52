"""Errors and intervals: at vertebrae, by region, and for small views and limbs."""

from collections.abc import Sequence

import numpy as np

from benchmarks.bench import print_header, print_row
from benchmarks.held_out.cases import Case
from benchmarks.held_out.views import VIEWS, iter_views
from ctloc_db.anatomy.regions import REGIONS_MM
from ctloc_db.anatomy.scale import BODY_HEIGHT_MM, VERTEBRAE
from ctloc_db.prediction.position_estimate import PositionEstimate

_COLUMNS = ("placed", "mean", "over 50 mm", "in the 90% interval", "its width")


def print_report(cases: Sequence[Case]) -> None:
    # Only one patient has whole legs, so no other fold has reference slices for them.
    trunks = [case for case in cases if not case.is_limb and np.nanmax(case.true_mm) > 800]
    _report_vertebrae(trunks)
    _report_regions(trunks)
    print_header(
        "Small views and limbs",
        "scans",
        "volumes",
        "called small",
        *_COLUMNS,
        "worst volume",
        *(f"alone: {c}" for c in _COLUMNS),
    )
    groups = {name: [view for case in trunks for view in iter_views(case, name)] for name in VIEWS}
    groups["all these views"] = [view for group in groups.values() for view in group]
    for name, has_landmark in (
        ("limbs with a named landmark", True),
        ("limbs with estimated positions", False),
    ):
        groups[name] = [
            c for c in cases if c.is_limb and any(a.landmark for a in c.annotations) == has_landmark
        ]
    for name, group in (groups | {"whole trunks and heads": trunks}).items():
        if group:
            whole, alone = (
                [case.estimate_positions(each_slice) for case in group] for each_slice in (False, True)
            )
            errors = [_compute_errors(case, estimate) for case, estimate in zip(group, whole, strict=True)]
            print_row(
                name,
                len(group),
                f"{np.mean([estimate.attributes.small_view for estimate in whole]):.0%}",
                f"{np.mean([not estimate.refusal for estimate in whole]):.0%}",
                *_format_statistics(np.hstack(errors))[1:],
                f"{np.nanmax([error[0].mean() for error in errors]):.0f} mm",
                *_format_statistics(
                    np.hstack([_compute_errors(*pair) for pair in zip(group, alone, strict=True)])
                ),
            )


def _report_vertebrae(cases: Sequence[Case]) -> None:
    print_header(
        "Vertebrae", "at annotated vertebrae", "vertebrae", "mean", "over 14 mm", "in the 90% interval"
    )
    whole = [(case, case.estimate_positions()) for case in cases]
    lumbar = [view for case in cases for view in iter_views(case, "lumbar spine")]
    thick = [case.select_slices(np.unique(case.z_mm // 7.5, return_index=True)[1]) for case in cases]
    short = [
        case.select_slices(np.abs(case.z_mm - annotation.z_mm) <= 50)
        for case in cases
        for annotation in case.annotations
        if annotation.landmark == "t12"
    ]
    groups = {"whole volumes": whole}
    groups["the same, before the spine is read"] = [(case, p.organ_based_estimate or p) for case, p in whole]
    for name, group in (
        ("slices 7.5 mm apart", thick),
        ("100 mm around T12", short),
        ("lumbar views", lumbar),
    ):
        groups[name] = [(case, case.estimate_positions()) for case in group]
    groups["lone slices"] = [(case, case.estimate_positions(each_slice=True)) for case in cases]
    for name, pairs in groups.items():
        error, half_interval = np.hstack([_compute_vertebra_errors(*pair) for pair in pairs])
        error, half_interval = np.abs(error[estimate := np.isfinite(error)]), half_interval[estimate]
        print_row(
            name,
            len(error),
            f"{error.mean():.1f} mm",
            f"{np.mean(error > 14):.1%}",
            f"{np.mean(error <= half_interval):.0%}",
        )
    print("\nOver 14 mm off, in mm at each vertebra:")
    for case, estimate in whole:
        if (np.abs(error := _compute_vertebra_errors(case, estimate)[0]) > 14).any():
            print(
                f"- {case.name}: {error.round()}",
                "(vertebra count flagged as ambiguous)" * estimate.is_count_ambiguous,
            )


def _compute_vertebra_errors(case: Case, estimate: PositionEstimate) -> np.ndarray:
    annotations = [
        a for a in case.annotations if a.landmark in VERTEBRAE and case.z_mm[0] <= a.z_mm <= case.z_mm[-1]
    ]
    landmark_z_mm = [annotation.z_mm for annotation in annotations]
    error = np.interp(landmark_z_mm, case.z_mm, estimate.height_mm) - [
        annotation.position * BODY_HEIGHT_MM for annotation in annotations
    ]
    return np.array([error, np.interp(landmark_z_mm, case.z_mm, estimate.half_interval_mm)])


def _report_regions(cases: Sequence[Case]) -> None:
    print_header(
        "Regions",
        "region",
        "slices",
        *(f"{context}: {c}" for context in ("volume", "alone") for c in _COLUMNS),
    )
    errors_by_context = [
        np.hstack([_compute_errors(case, case.estimate_positions(alone)) for case in cases])
        for alone in (False, True)
    ]
    for name, (low_mm, high_mm) in (REGIONS_MM | {"all": (0, np.inf)}).items():
        if (in_region := (errors_by_context[0][2] >= low_mm) & (errors_by_context[0][2] < high_mm)).any():
            print_row(
                name,
                in_region.sum(),
                *(
                    statistic
                    for errors in errors_by_context
                    for statistic in _format_statistics(errors[:, in_region])
                ),
            )


def _compute_errors(case: Case, estimate: PositionEstimate) -> np.ndarray:
    labelled = np.isfinite(case.true_mm)
    return np.array([np.abs(estimate.height_mm - case.true_mm), estimate.half_interval_mm, case.true_mm])[
        :, labelled
    ]


def _format_statistics(errors: np.ndarray) -> list[str]:
    error, half_interval, _ = errors[:, estimate := np.isfinite(errors[0])]
    return [
        f"{estimate.mean():.1%}",
        f"{error.mean():.1f} mm",
        f"{np.mean(error > 50):.1%}",
        f"{np.mean(error <= half_interval):.0%}",
        f"{2 * half_interval.mean():.0f} mm",
    ]
