"""The options of an evaluation, validated before the evaluation starts."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from ctloc_db.errors import UsageError
from ctloc_db.features.descriptors import Descriptor, get_descriptor_settings
from ctloc_db.features.weighting import WEIGHTINGS
from ctloc_db.inference.model import Settings, apply_setting_changes
from ctloc_db.workflows.evaluation.scoring import CONTEXTS
from ctloc_db.workflows.models.folds import FOLD_COUNT

LEAVE_ONE_OUT = "all"
MAX_VARIANTS = 500
MAX_DESCRIPTORS = 36  # every descriptor's features stay in memory
Sweep = Mapping[str, str | Iterable[Any]]
"""The values per setting: a list, or a string such as "1,3,5", "0..10" or, for `weighting`, "all"."""


@dataclass(frozen=True, kw_only=True)
class EvaluationPlan:
    """`Client.evaluate` documents the fields."""

    model: str | None = None
    landmarks: Path | None = None
    organs: Path | None = None
    phases: Path | None = None
    folds: int | str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    sweep: Sweep = field(default_factory=dict)
    contexts: Sequence[str] = ()
    apart: Sequence[str] = ()
    retrain: bool = False
    steps: int | None = None
    networks: Path | None = None

    def __post_init__(self) -> None:
        folds = str(self.folds)
        if self.folds not in (None, LEAVE_ONE_OUT) and not (
            folds.isdecimal() and len(folds) < 7 and int(folds) >= 2
        ):
            raise UsageError(
                f"`folds` must be from 2 to 999,999, or {LEAVE_ONE_OUT!r} for leave-one-patient-out."
            )
        if unknown_contexts := set(self.contexts) - set(CONTEXTS):
            raise UsageError(
                f"There is no context {min(unknown_contexts)!r}; choose from {', '.join(CONTEXTS)}."
            )
        if self.phases and not self.landmarks:
            raise UsageError(
                "--phases requires --landmarks. Store the atlas's phase labels with `ctloc add --phases`."
            )
        if self.organs and not self.landmarks:
            raise UsageError(
                "--organs requires --landmarks. Store the atlas's organ labels with `ctloc add --organs`."
            )
        if not self.retrain and (self.steps is not None or self.networks):
            raise UsageError("--steps and --networks require --retrain.")
        if self.steps is not None and not 1 <= self.steps <= 1_000_000:
            raise UsageError(f"`steps` must be from 1 to 1,000,000, not {self.steps}.")

    @property
    def tests_stored_model(self) -> bool:
        """False if any option requires a new fit, and therefore cross-validation."""
        return bool(self.landmarks) and not (self.folds or self.changes or self.sweep or self.retrain)

    def get_fold_count(self, patient_count: int) -> int:
        return patient_count if self.folds == LEAVE_ONE_OUT else int(self.folds or FOLD_COUNT)

    @property
    def scored_contexts(self) -> list[str]:
        if self.contexts:
            return [context for context in CONTEXTS if context in self.contexts]
        if {"m", "weighting"} & set(get_swept_names(self.sweep)):
            return ["volume"]  # a single slice has no adjacent slices to weight
        return ["slice", "volume"] if self.sweep else list(CONTEXTS)


@dataclass(frozen=True)
class Variant:
    descriptor: Descriptor
    settings: Settings

    def as_dict(self) -> dict[str, Any]:
        return (
            {"descriptor": self.descriptor.kind}
            | get_descriptor_settings(self.descriptor)
            | asdict(self.settings)
        )


def get_swept_names(sweep: Sweep) -> list[str]:
    return [name.strip().lower().replace("-", "_") for name in sweep]


def expand_variants(base: Variant, changes: Mapping[str, Any], sweep: Sweep) -> list[Variant]:
    names = get_swept_names(sweep)
    if "starter" in names:
        raise UsageError("`sweep` cannot vary `starter`, because all variants must score the same scans.")
    axes = [_parse_sweep_values(name, values) for name, values in zip(names, sweep.values(), strict=True)]
    if math.prod(map(len, axes)) > MAX_VARIANTS:
        raise UsageError(f"`sweep` can have at most {MAX_VARIANTS} combinations.")
    variants: dict[Variant, None] = {}
    for values in product(*axes):
        descriptor, settings = apply_setting_changes(
            base.descriptor, base.settings, {**changes, **dict(zip(names, values, strict=True))}
        )
        if "weighting" in names and not settings.m:  # with m = 0, all weightings are equivalent
            settings = replace(settings, weighting=base.settings.weighting)
        variants[Variant(descriptor, settings)] = None
    if len({variant.descriptor for variant in variants}) > MAX_DESCRIPTORS:
        raise UsageError(f"`sweep` can have at most {MAX_DESCRIPTORS} descriptor variants.")
    return list(variants)


def _parse_sweep_values(name: str, specification: str | Iterable[Any]) -> list[Any]:
    if not isinstance(specification, Iterable):
        return [specification]
    if isinstance(specification, str):
        specification = (
            value for part in specification.split(",") for value in _expand_value(name, part.strip())
        )
    if not (values := list(islice(specification, MAX_VARIANTS + 1))):
        raise UsageError(f"`sweep` has no value for {name}. Write values as 1,3,5 or as 0..10.")
    return values


def _expand_value(name: str, text: str) -> Iterable[Any]:
    if span := re.fullmatch(r"(\d{1,9}) *\.\. *(\d{1,9})", text):
        return range(int(span[1]), int(span[2]) + 1)
    if (name, text) == ("weighting", "all"):
        return WEIGHTINGS
    return [text] if text else []
