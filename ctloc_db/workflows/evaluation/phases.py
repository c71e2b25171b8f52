"""Scores the contrast phase of the labelled volumes. No volume is scored with its own patient's labels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from ctloc_db.anatomy.phases import PhaseExample
from ctloc_db.catalog.context import Context
from ctloc_db.prediction.phase_vote import PhaseClassifier
from ctloc_db.store import phases
from ctloc_db.store.runs import RunVolume
from ctloc_db.workflows.evaluation.cohort import Identities, Subject, make_run_volume
from ctloc_db.workflows.models.atlas_sample import list_atlas_volumes

type Examples = dict[int, PhaseExample]  # by scan number


def list_subject_examples(subjects: Sequence[Subject]) -> Examples:
    return {
        subject.record.scan: PhaseExample(subject.patient, subject.phase, subject.hu)
        for subject in subjects
        if subject.phase
    }


def load_atlas_examples(
    context: Context, records: Sequence[RunVolume], with_starter: bool
) -> tuple[list[RunVolume], Examples]:
    """Also returns `records` with the labelled volumes that it lacks, such as those without landmarks."""
    identities, examples = Identities(context), {}
    record_by_id = {record.volume_id: record for record in records}
    scan_numbers = count(max(record.scan for record in records) + 1)
    atlas_volumes = list_atlas_volumes(context, with_starter)
    with context.database.snapshot() as connection:
        for volume in atlas_volumes:
            if (row := phases.read_phase_row(connection, volume.id)).label:
                record = record_by_id.get(volume.id) or make_run_volume(next(scan_numbers), volume)
                record_by_id[volume.id] = record
                patient = identities.get_canonical_alias(volume.patient)
                examples[record.scan] = PhaseExample(patient, row.label, row.hu or {})
    return list(record_by_id.values()), examples


def score_phases(
    records: Sequence[RunVolume], examples: Examples, classifier: PhaseClassifier | None = None
) -> list[RunVolume]:
    """Adds the phases to `records`. Without `classifier`, the other patients' `examples` vote."""

    def get_classifier(patient: str) -> PhaseClassifier:
        return classifier or PhaseClassifier(
            [other for other in examples.values() if other.patient != patient]
        )

    return [
        replace(
            record,
            true_phase=example.phase,
            predicted_phase=get_classifier(example.patient).predict_phase(example.hu),
        )
        if (example := examples.get(record.scan)) and example.phase != "unknown"
        else record
        for record in records
    ]
