"""Executes an `EvaluationPlan` and stores a run for each variant."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.hashing import make_key_file
from ctloc_db.errors import CtlocError, Reason, UsageError
from ctloc_db.features.descriptors import Descriptor, get_descriptor_weights
from ctloc_db.features.learned import LearnedDescriptor
from ctloc_db.features.polar import PolarDescriptor
from ctloc_db.inference.model import LEARNED, LEARNED_SETTINGS, PAPER, Settings, StoredModel
from ctloc_db.results import Evaluation, Result
from ctloc_db.store import analytics, runs
from ctloc_db.store.runs import NewRun
from ctloc_db.workflows.evaluation import cohort, external_test
from ctloc_db.workflows.evaluation.cohort import Identities, Subject
from ctloc_db.workflows.evaluation.cross_validation import CrossValidation
from ctloc_db.workflows.evaluation.phases import list_subject_examples, load_atlas_examples, score_phases
from ctloc_db.workflows.evaluation.plan import EvaluationPlan, Variant, expand_variants, get_swept_names
from ctloc_db.workflows.models.atlas_sample import get_training_patients, list_atlas_volumes
from ctloc_db.workflows.models.network_cache import TRAINING_STEPS, train_descriptor

_MIN_PATIENTS = 3  # one each for scoring, calibration and the calibration's atlas
_OUTLIER_ERROR_MM = 150  # a median error too large for a miscounted vertebra
_EXTERNAL_TEST_HINT = "To test it on annotated scans of other patients: ctloc evaluate --landmarks FILE.csv"
_NO_ORGANS_NOTE = (
    "No organ was scored. That needs a model that finds organs, the context volume or 100-mm, "
    "and rows that name the landmark table's scans."
)


def run_evaluation(context: Context, plan: EvaluationPlan) -> Evaluation:
    evaluation = Evaluation()
    if plan.tests_stored_model:
        _test_stored_model(context, plan, evaluation)
    else:
        _cross_validate(context, plan, evaluation)
    with context.database.transaction() as connection:
        runs.analyse_tables(connection)
        if (
            plan.organs
            and evaluation.runs
            and not analytics.get_organ_summary(connection, evaluation.runs[0])
        ):
            evaluation.notes.append(_NO_ORGANS_NOTE)
        if evaluation.runs:
            evaluation.notes += _make_outlier_notes(
                analytics.get_summary(connection, evaluation.runs[0], "volume")
            )
    return evaluation


def _make_outlier_notes(volume_rows: list[analytics.Row]) -> list[str]:
    """A few volumes of a region that the atlas lacks can double the mean error."""
    rows = [row for row in volume_rows if not row["apart"] and row["context"] == volume_rows[0]["context"]]
    rows = [row for row in rows if row["mean_mm"] is not None]
    outliers = [row for row in rows if row["median_mm"] > _OUTLIER_ERROR_MM]
    if not 0 < len(outliers) <= len(rows) / 4:
        return []

    def compute_mean_mm(selected_rows: list[analytics.Row]) -> float:
        positioned_slice_counts = [row["slices"] * (1 - row["refused"]) for row in selected_rows]
        return fmean([row["mean_mm"] for row in selected_rows], positioned_slice_counts)

    names = ", ".join(row["name"] or f"scan {row['scan']}" for row in outliers[:5]) + ", ..." * (
        len(outliers) > 5
    )
    return [
        f"{len(outliers)} of {len(rows)} volumes are placed far off as a whole ({names}), as happens "
        "where the atlas has nobody else at those levels. Without them, the mean error in the context "
        f"{rows[0]['context']} is {compute_mean_mm([row for row in rows if row not in outliers]):.1f} mm, "
        f"not {compute_mean_mm(rows):.1f} mm. --apart reports such volumes separately."
    ]


def _test_stored_model(context: Context, plan: EvaluationPlan, evaluation: Evaluation) -> None:
    model = context.get_model(plan.model)
    subjects = _load_subjects(context, plan, [model.descriptor], True, evaluation)
    known_patients = cohort.find_known_patients(subjects, external_test.get_known_patients(context, model))
    message = f"{model.name}@{model.version} was fitted on this patient, or has them in its atlas"
    _refuse_patients(subjects, known_patients, message, evaluation)
    if not (new_subjects := [subject for subject in subjects if subject.patient not in known_patients]):
        if known_patients:
            option = "--retrain" if get_descriptor_weights(model.descriptor) else "--folds 5"
            evaluation.notes.append(f"To cross-validate these scans among themselves, add {option}.")
        return
    run = NewRun(
        method="test",
        model=model.name,
        model_version=model.version,
        settings=Variant(model.descriptor, model.settings).as_dict(),
        contexts=plan.scored_contexts,
        swept=[],
    )
    volumes, predictions = external_test.predict_subjects(context, model, new_subjects, run.contexts)
    volumes = score_phases(
        volumes, list_subject_examples(new_subjects), context.atlas.get_phase_classifier(model)
    )
    with context.database.transaction() as connection:
        evaluation.runs.append(runs.insert_run(connection, run, volumes, predictions))


def _cross_validate(context: Context, plan: EvaluationPlan, evaluation: Evaluation) -> None:
    model, base_variant = _get_base_variant(context, plan)
    variants = expand_variants(base_variant, plan.changes, plan.sweep)
    descriptors = list(dict.fromkeys(variant.descriptor for variant in variants))
    has_network = any(get_descriptor_weights(descriptor) is not None for descriptor in descriptors)
    if plan.retrain and not has_network:
        raise UsageError("--retrain needs a model with a learned descriptor.")
    subjects = _load_subjects(
        context, plan, [] if plan.retrain else descriptors, variants[0].settings.starter, evaluation
    )

    training_patients: set[str] = set()
    if model and has_network and not plan.retrain:
        training_patients = cohort.find_known_patients(subjects, get_training_patients(context, model))
    scored_patients = {subject.patient for subject in subjects} - training_patients
    if len(scored_patients) < _MIN_PATIENTS:
        if not training_patients:
            _report_too_few_patients(plan, evaluation)
            return
        assert model
        cause = f"The network of {model.name}@{model.version} has seen (nearly) all of these patients"
        if plan.model or plan.landmarks or plan.changes or plan.sweep:
            raise CtlocError(
                f"{cause}, so it cannot be scored on them.\n{_EXTERNAL_TEST_HINT}\n"
                "To train a network for each fold, add --retrain; for the published method, --model paper."
            )
        # Replace any earlier note, which described the rejected model.
        evaluation.notes = [f"{cause}, so this measures the model {PAPER} instead.\n{_EXTERNAL_TEST_HINT}"]
        _cross_validate(context, replace(plan, model=PAPER), evaluation)
        return
    if plan.landmarks:
        _refuse_patients(
            subjects, training_patients, "The network was trained on this patient; see --retrain", evaluation
        )
    elif training_patients:
        evaluation.notes.append(
            f"{len(training_patients)} patients whom the network was trained on vote, unscored."
        )

    steps = (plan.steps or TRAINING_STEPS) if plan.retrain else None
    validation = CrossValidation(
        subjects,
        training_patients,
        plan.get_fold_count(len(scored_patients)),
        max(variant.settings.components for variant in variants),
        partial(train_descriptor, steps=steps, progress=context.progress, cache_directory=plan.networks)
        if steps
        else None,
        model.calibration if model and not plan.retrain else None,
    )
    volumes, examples = validation.volumes, list_subject_examples(subjects)
    if not plan.landmarks:
        volumes, examples = load_atlas_examples(context, volumes, variants[0].settings.starter)
    volumes = score_phases(volumes, examples)
    for variant in context.track_progress("Cross-validating", variants):
        run = NewRun(
            method="cross-validation",
            model=model.name if model else LEARNED if plan.retrain else PAPER,
            model_version=model.version if model else None,
            settings=variant.as_dict(),
            contexts=plan.scored_contexts,
            folds=len(validation.folds),
            training_steps=steps,
            sweep=evaluation.runs[0] if evaluation.runs else None,
            swept=get_swept_names(plan.sweep),
        )
        predictions = validation.predict_folds(variant, run.contexts)
        with context.database.transaction() as connection:
            evaluation.runs.append(runs.insert_run(connection, run, volumes, predictions))


def _get_base_variant(context: Context, plan: EvaluationPlan) -> tuple[StoredModel | None, Variant]:
    """Cross-validation fits its own models, so the database need not contain one."""
    if context.database_atlas.has_model() or plan.model not in (None, PAPER):
        model = context.get_model(plan.model)
        return model, Variant(model.descriptor, model.settings)
    if plan.retrain and not plan.model:
        return None, Variant(LearnedDescriptor(b""), LEARNED_SETTINGS)
    return None, Variant(PolarDescriptor(), Settings())


def _load_subjects(
    context: Context,
    plan: EvaluationPlan,
    descriptors: Sequence[Descriptor],
    with_starter: bool,
    evaluation: Evaluation,
) -> list[Subject]:
    if plan.landmarks:  # `forget` needs the key to find these patients' predictions
        make_key_file(context)
    identities = Identities(context)
    if plan.landmarks:
        subjects, skipped = cohort.load_table_subjects(
            context, plan.landmarks, plan.organs, descriptors, identities, plan.phases
        )
        evaluation.left_out += [Result(status="skipped", **vars(skipped_scan)) for skipped_scan in skipped]
    else:
        atlas = list_atlas_volumes(context, with_starter)
        subjects = cohort.load_atlas_subjects(context, atlas, descriptors, identities)
        if len(subjects) < len(atlas):
            evaluation.notes.append(
                f"This uses {len(subjects)} of the atlas's {len(atlas)} volumes. The others lack the pixels "
                "that it needs, as starter volumes do, or exceed what one evaluation holds."
            )
    if subjects:
        cohort.mark_subjects_apart(subjects, plan.apart)
    evaluation.sources = {subject.record.scan: subject.source for subject in subjects}
    return subjects


def _refuse_patients(
    subjects: Sequence[Subject], patients: set[str], message: str, evaluation: Evaluation
) -> None:
    evaluation.left_out += [
        Result(source=subject.source, status="refused", reason=Reason.SEEN_PATIENT, message=message)
        for subject in subjects
        if subject.patient in patients
    ]


def _report_too_few_patients(plan: EvaluationPlan, evaluation: Evaluation) -> None:
    message = f"Cross-validation needs annotated scans of at least {_MIN_PATIENTS} patients."
    if evaluation.left_out:  # omitted scans may be the cause, and raising would hide their results
        evaluation.notes.append(message)
    elif plan.landmarks:
        raise CtlocError(message)
    else:
        raise CtlocError(
            f"{message} Pass them with --landmarks FILE.csv, or add them with `ctloc add`. The starter atlas "
            "has no pixels, so it cannot be used with --retrain or a changed descriptor."
        )
