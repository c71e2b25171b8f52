"""Deletes volumes or patients, and reports the models and volumes that still hold their data."""

from collections.abc import Iterable, Iterator, Sequence

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.patients.aliases import PatientAliases
from ctloc_db.catalog.patients.hashing import PatientHasher, check_real_id, is_listed_hash
from ctloc_db.catalog.patients.resolver import PatientRecords, PatientResolver, list_namesakes
from ctloc_db.errors import CtlocError, UsageError
from ctloc_db.results import Forgotten
from ctloc_db.store import copies, deliveries, models, queue, received, reindex, runs, volumes
from ctloc_db.store.database import ATLAS_LOCK, Connection, acquire_lock
from ctloc_db.store.volumes import StoredVolume
from ctloc_db.workflows.ingest.inbox import delete_forgotten, describe_unrecorded, record_unlisted_series


def forget_volumes(
    context: Context, volume_ids: Sequence[int], patient: str | None, issuer: str | None, whole_patient: bool
) -> Forgotten:
    """Atomic. `patient` is an id as in the headers, or a hash as `volumes` lists it."""
    if not volume_ids and not (patient and patient.strip()):
        raise UsageError("Name the volumes to forget, or a patient.")
    hasher = PatientHasher(context)
    record_unlisted_series(context, hasher, context.home / "inbox")
    requested_hashes = (
        [hasher.hash_id(patient, issuer), *[patient] * is_listed_hash(patient)] if patient else []
    )
    with context.database.transaction() as connection:
        acquire_lock(connection, ATLAS_LOCK)  # waits for volumes that are being stored
        requested_volumes = [_require_volume(connection, volume_id) for volume_id in volume_ids]
        resolver = PatientResolver(connection, hasher)
        records = resolver.resolve_volumes(requested_volumes if whole_patient else ())
        if patient:
            records |= resolver.resolve_id(patient, issuer, include_ambiguous=True)
            if is_listed_hash(patient):
                records |= resolver.resolve_hash(patient)
        namesake_volumes = list_namesakes(connection, records, hasher.hash_id(patient) if patient else None)
        # Evaluations and received series store only the id, so a shared id may match another patient.
        shared_hashes = {volume.header_patient or "" for volume in namesake_volumes}
        resolved_hashes = {
            volume.header_patient
            for volume in records.volumes
            if volume.header_patient and volume.resolved_patient
        }
        records.header_hashes = (records.header_hashes | resolved_hashes) - shared_hashes
        records.hashes = (records.hashes | records.header_hashes) - shared_hashes
        duplicates = volumes.list_by_fingerprint(
            connection, *(hasher.get_export_fingerprint(volume.fingerprint) for volume in requested_volumes)
        )
        volumes_to_delete = {
            volume.id: volume for volume in (*requested_volumes, *duplicates, *records.volumes)
        }
        evaluated_count = runs.delete_predictions(
            connection, list(records.hashes), [volume.fingerprint for volume in volumes_to_delete.values()]
        )
        atlas_patients = [volume.patient for volume in volumes_to_delete.values() if volume.role == "atlas"]
        affected_models = models.find_models_by_patient(
            connection, list(PatientAliases(context, hasher).get_aliases(*records.hashes, *atlas_patients))
        )
        directories = _list_received_directories(connection, hasher, records, volumes_to_delete.values())
        namesake_ids = [volume.id for volume in namesake_volumes if volume.id not in volumes_to_delete]
        notes = list(
            _describe_remaining_volumes(
                connection, resolver, requested_hashes, volumes_to_delete, namesake_ids
            )
        )
        if not (volumes_to_delete or evaluated_count or affected_models or directories):
            check_real_id(patient or "")
            hint = "Ids are case-sensitive. If their headers name an issuer, give it too."
            raise CtlocError(" ".join(["Nothing is stored of this patient.", hint, *notes]))
        locations = [
            copy.location
            for volume_id in volumes_to_delete
            for copy in copies.list_copies(connection, volume_id)
            if copy.location
        ]
        notes += describe_unrecorded(connection, locations)
        reindex.schedule_reindex(connection, list(volumes_to_delete))
        queue.forget_volumes(connection, list(volumes_to_delete), locations, directories)
        volumes.delete_volumes(connection, volumes_to_delete)
        notes += [
            f"The route {route} has delivered forgotten volumes, and they stay at its destination."
            for route in deliveries.forget_volumes(connection, list(volumes_to_delete))
        ]
        received.set_forgotten(connection, directories, forgotten=True)
        model_names = {info.id: f"{info.name}@{info.version}" for info in models.list_models(connection)}
    deleted_count, unreachable_directories = delete_forgotten(context)
    notes += [
        f"The received files in {directory} cannot be deleted from here; the next worker that can will."
        for directory in unreachable_directories
    ]
    context.progress("Rebuilding the vector indexes", 0, 1)
    reindex.reindex_bloated_partitions(context.database)
    context.progress("Rebuilding the vector indexes", 1, 1)
    return Forgotten(
        sorted(volumes_to_delete),
        evaluated_count,
        deleted_count,
        refit=[model_names[model_id] for model_id, is_trained in affected_models.items() if not is_trained],
        retrain=[model_names[model_id] for model_id, is_trained in affected_models.items() if is_trained],
        namesakes=namesake_ids,
        notes=tuple(notes),
    )


def _require_volume(connection: Connection, volume_id: int) -> StoredVolume:
    if volume := volumes.get_volume(connection, volume_id):
        return volume
    raise CtlocError(f"There is no volume {volume_id}, so nothing was removed. `ctloc volumes` lists them.")


def _list_received_directories(
    connection: Connection,
    hasher: PatientHasher,
    records: PatientRecords,
    volumes_to_delete: Iterable[StoredVolume],
) -> list[str]:
    """The series of `volumes_to_delete`, and all those of `records`, even if they were never indexed."""

    def get_study_key(volume: StoredVolume) -> tuple[str, str | None]:
        return volume.header_patient or hasher.hash_study(volume.study_uid), volume.study_uid

    study_keys, series_keys = (
        set(map(get_study_key, records.volumes)),
        {(*get_study_key(volume), volume.series_uid) for volume in volumes_to_delete},
    )
    return [
        record.folder
        for record in received.list_by_patient(
            connection, records.header_hashes | {patient for patient, *_ in series_keys}
        )
        if record.patient in records.header_hashes
        or (record.patient, record.study_uid) in study_keys
        or (record.patient, record.study_uid, record.series_uid) in series_keys
    ]


def _describe_remaining_volumes(
    connection: Connection,
    resolver: PatientResolver,
    requested_hashes: list[str],
    volumes_to_delete: dict[int, StoredVolume],
    namesake_ids: list[int],
) -> Iterator[str]:
    """Notes on the volumes that are not deleted, although the caller may have meant them too."""
    same_images = volumes.list_by_fingerprint(
        connection, *(volume.fingerprint for volume in volumes_to_delete.values())
    )
    for volume_ids, reason in (
        (namesake_ids, "have this id with other demographics or under another issuer"),
        (
            [
                volume.id
                for patient_hash in requested_hashes
                for volume in resolver.list_by_stated_patient(patient_hash)
            ],
            "have this id only in a landmark table",
        ),
        ([volume.id for volume in same_images], "are the same images with other tags or under another id"),
    ):
        if id_list := ", ".join(
            str(volume_id) for volume_id in volume_ids if volume_id not in volumes_to_delete
        ):
            yield f"These volumes {reason}, and stay: {id_list}. `ctloc forget` removes them by id."
    if requested_hashes and (count := volumes.count_without_bare_id(connection)):
        yield f"Until indexed again, {count} volumes cannot be checked for this id under another issuer."
