"""Organ ends and coverage in the corpus's scans and in random crops, and an organ taught by a few people."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.bench import print_header, print_row
from benchmarks.held_out.cases import Case
from ctloc_db.anatomy.organs import ORGANS
from ctloc_db.prediction.organ_atlas import INWARD_SIGNS, OrganAtlas, VolumeLabels
from ctloc_db.prediction.organ_ends import DetectedOrgan

_CROP_COUNT = 12
_MIN_LENGTH_MM = 60
_LOSS_THRESHOLD_MM = 5
_PERSON_COUNTS = (1, 5, 100)
_DRAW_COUNT = 3
_COVERAGES = ("whole", "unsure", "partial", "not shown")


@dataclass(frozen=True)
class Outcome:
    """One organ in one scan or crop."""

    name: str
    true_mm: np.ndarray  # infinite for an end outside the uncropped scan
    edges_mm: np.ndarray
    organ: DetectedOrgan | None

    @property
    def visible_mm(self) -> np.ndarray:
        return self.true_mm.clip(*self.edges_mm)

    @property
    def truth(self) -> str:
        is_whole = (self.visible_mm == self.true_mm).all()
        return "whole" if is_whole else "cut" if np.ptp(self.visible_mm) else "absent"

    def get_end_values(self, name: str) -> np.ndarray:
        return np.array([getattr(end, name) for end in (self.organ.low, self.organ.high)])

    def iter_errors(self) -> Iterator[tuple[int, float, float]]:
        """The index, error and half interval of each end inside the scan."""
        for end in np.flatnonzero(self.visible_mm == self.true_mm) if self.organ else ():
            error_mm = abs(self.get_end_values("z_mm")[end] - self.true_mm[end])
            yield end, error_mm, self.get_end_values("half_interval_mm")[end]

    @property
    def loss_mm(self) -> float:
        """The greatest length that a crop to the organ omits at either end."""
        inset_mm = INWARD_SIGNS * (self.get_end_values("z_mm") - self.visible_mm)
        return (inset_mm - self.get_end_values("margin_mm")).max()


def print_report(cases: Sequence[Case]) -> None:
    cases = [case for case in cases if not case.is_limb]
    scans = [outcome for case in cases for outcome in _iter_outcomes(case)]
    crops = [outcome for case in cases for crop in iter_crops(case) for outcome in _iter_outcomes(crop)]
    print_errors(scans, crops)
    print_coverage({"scans": scans, "scans and crops": scans + crops})
    print_taught_organs(cases)


def print_errors(scans: Sequence[Outcome], crops: Sequence[Outcome]) -> None:
    groups = defaultdict(list)
    for outcome in sorted(scans, key=lambda outcome: outcome.name):
        for end, *error in outcome.iter_errors():
            groups[f"{outcome.name}, {('lower', 'upper')[end]} end"].append(error)
    groups = dict(sorted(groups.items())) | {
        "lungs, liver and kidneys": _list_errors(outcome for outcome in scans if outcome.name in ORGANS),
        "the other organs": _list_errors(outcome for outcome in scans if outcome.name not in ORGANS),
        "all organs": _list_errors(scans),
        "all organs, in crops": _list_errors(crops),
    }
    print_header(
        "Organ ends", "an end inside the scan", "ends", "mean error", "in the 90% interval", "its width"
    )
    for name, errors in groups.items():
        print_row(name, *_summarise_errors(errors))


def print_coverage(outcomes_by_group: dict[str, Sequence[Outcome]]) -> None:
    print_header("Organ coverage", "the organ is", "cases", *_COVERAGES)
    for group, outcomes in outcomes_by_group.items():
        verdicts = {truth: [] for truth in ("whole", "cut", "cut by under 30 mm", "absent")}
        for outcome in outcomes:
            verdicts[outcome.truth].append(
                verdict := outcome.organ.coverage if outcome.organ else "not shown"
            )
            if outcome.truth == "cut" and np.abs(outcome.true_mm - outcome.visible_mm).max() < 30:
                verdicts["cut by under 30 mm"].append(verdict)
        for truth, values in verdicts.items():
            if values:
                shares = (f"{values.count(coverage) / len(values):.1%}" for coverage in _COVERAGES)
                print_row(f"{truth}, in {group}", len(values), *shares)
    print_header("Crops to an organ", "from", "crops", f"lose over {_LOSS_THRESHOLD_MM} mm", "mean margin")
    for group, outcomes in outcomes_by_group.items():
        print_row(group, *_summarise_crops(outcomes))


def print_taught_organs(cases: Sequence[Case]) -> None:
    """The organs other than `ORGANS`, without the network's outputs and with only a few people's labels."""
    columns = (
        "ends",
        "mean error",
        "in the 90% interval",
        "its width",
        "crops",
        "lose",
        "margin",
        "cut, called whole",
    )
    print_header("A taught organ", "people", *columns)
    for person_count in _PERSON_COUNTS:
        outcomes = []
        for seed in range(_DRAW_COUNT if person_count < max(_PERSON_COUNTS) else 1):
            atlases = {case.fold: case.organ_atlas for case in cases}
            atlases = {fold: sample_people(atlas, person_count, seed) for fold, atlas in atlases.items()}
            for case in cases:
                model = replace(case.model, calibration=_remove_organs(case.model.calibration))
                outcomes += _iter_outcomes(replace(case, model=model, organ_atlas=atlases[case.fold]))
        is_whole = [bool(o.organ and o.organ.coverage == "whole") for o in outcomes if o.truth == "cut"]
        print_row(
            person_count if person_count < max(_PERSON_COUNTS) else "all",
            *_summarise_errors(_list_errors(outcomes)),
            *_summarise_crops(outcomes),
            f"{np.mean(is_whole):.1%}",
        )


def sample_people(atlas: OrganAtlas, person_count: int, seed: int) -> OrganAtlas:
    """Keeps, for each organ not in `ORGANS`, one volume of each of `person_count` people who show it best."""
    rng, labels = np.random.default_rng(seed), defaultdict(dict)
    for name in sorted(set(atlas.organs) - set(ORGANS)):
        volume_ids = [int(i) for i in rng.permutation(sorted(atlas.labels)) if name in atlas.labels[i].organs]
        volume_ids.sort(key=lambda i: [*vars(atlas.labels[i].organs[name]).values()].count(None))
        first_ids = {}
        for volume_id in volume_ids:
            first_ids.setdefault(atlas.labels[volume_id].patient, volume_id)
        for volume_id in list(first_ids.values())[:person_count]:
            labels[volume_id][name] = atlas.labels[volume_id].organs[name]
    return OrganAtlas(
        {i: VolumeLabels(atlas.labels[i].patient, labels[i]) for i in labels}, atlas.load_slices
    )


def _remove_organs(calibration):
    others = {kind: _remove_organs(other) for kind, other in calibration.others.items()}
    return replace(calibration, organs_mm={}, organ_scales={}, others=others)


def _iter_outcomes(case: Case) -> Iterator[Outcome]:
    """An organ without a label is absent only if it is one of `ORGANS`; the others may be unlabelled."""
    organs = case.estimate_positions().organs or {}
    for name in case.model.list_organs(case.organ_atlas):
        if (label := case.scan.organs.get(name)) or name in ORGANS:
            true_mm = np.array([label.low_z_mm, label.high_z_mm] if label else [np.inf, np.inf], float)
            true_mm = np.where(np.isnan(true_mm), [-np.inf, np.inf], true_mm)
            yield Outcome(name, true_mm, case.z_mm[[0, -1]], organs.get(name))


def _list_errors(outcomes: Iterable[Outcome]) -> list[list[float]]:
    return [error for outcome in outcomes for _, *error in outcome.iter_errors()]


def _summarise_errors(errors: Sequence[Sequence[float]]) -> tuple[object, ...]:
    error_mm, half_interval_mm = np.transpose(errors)
    coverage = np.mean(error_mm <= half_interval_mm)
    return (
        len(error_mm),
        f"{error_mm.mean():.1f} mm",
        f"{coverage:.0%}",
        f"{2 * half_interval_mm.mean():.0f} mm",
    )


def _summarise_crops(outcomes: Sequence[Outcome]) -> tuple[object, ...]:
    shown = [outcome for outcome in outcomes if outcome.organ and outcome.truth != "absent"]
    loss_rate = np.mean([outcome.loss_mm > _LOSS_THRESHOLD_MM for outcome in shown])
    margin_mm = np.mean([outcome.get_end_values("margin_mm") for outcome in shown])
    return len(shown), f"{loss_rate:.1%}", f"{margin_mm:.0f} mm"


def iter_crops(case: Case) -> Iterator[Case]:
    """Random crops of the scan's bottom, its top or both."""
    rng = np.random.default_rng(case.scan.volume_id)
    for number in range(_CROP_COUNT):
        low, high = np.sort(rng.uniform(case.z_mm[0], case.z_mm[-1], 2))
        selection = ((case.z_mm >= low) | (number % 3 == 1)) & ((case.z_mm <= high) | (number % 3 == 2))
        if selection.any() and np.ptp(case.z_mm[selection]) >= _MIN_LENGTH_MM:
            yield case.select_slices(selection)
