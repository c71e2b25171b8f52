"""Stores models and the patients they were fitted on. Models are immutable; `model_choices` is not."""

from collections.abc import Mapping, Sequence

from psycopg.types.json import Jsonb
from sqlalchemy import ARRAY, Boolean, Text, exists, false, func, literal, select, true
from sqlalchemy.dialects import postgresql

from ctloc_db.results import Origin
from ctloc_db.store.database import Connection
from ctloc_db.store.lookups import DEFAULT_MODEL_KEY as DEFAULT_MODEL_KEY
from ctloc_db.store.lookups import find_model_id as find_model_id
from ctloc_db.store.lookups import get_model_info as get_model_info
from ctloc_db.store.lookups import list_models as list_models
from ctloc_db.store.lookups import read_model as read_model
from ctloc_db.store.rows import DescriptorRow, ModelRow
from ctloc_db.store.schema.models import descriptors, model_choices, model_names, model_patients, models
from ctloc_db.store.schema.volumes import features, grids, volumes
from ctloc_db.store.statements import build_upsert, equals_any, execute_statement, fetch_scalar


def find_id_by_digest(connection: Connection, digest: str) -> int | None:
    return fetch_scalar(connection, select(models.c.id).filter_by(digest=digest))


def find_descriptor(connection: Connection, descriptor: DescriptorRow) -> int | None:
    return fetch_scalar(connection, select(descriptors.c.id).filter_by(digest=descriptor.digest))


def insert_descriptor(connection: Connection, descriptor: DescriptorRow) -> int:
    """Returns the id of the new or existing row."""
    statement = postgresql.insert(descriptors).values(
        digest=descriptor.digest,
        kind=descriptor.kind,
        settings=Jsonb(descriptor.settings),
        weights=descriptor.weights,
    )
    statement = statement.on_conflict_do_update(
        index_elements=["digest"], set_={"kind": statement.excluded.kind}
    )
    return fetch_scalar(connection, statement.returning(descriptors.c.id))


def insert_model(
    connection: Connection, model: ModelRow, origin: Origin, patients: Mapping[str, bool]
) -> int:
    """Inserts the next version of `model.name`, not yet ready. For `patients`, see `get_model_patients`."""
    last_version = fetch_scalar(connection, select(model_names.c.last_version).filter_by(name=model.name))
    statement = models.insert().values(
        digest=model.digest,
        name=model.name,
        version=(last_version or 0) + 1,
        origin=origin,
        descriptor_id=insert_descriptor(connection, model.descriptor),
        settings=Jsonb(model.settings),
        calibration=Jsonb(model.calibration),
        dimensions=len(model.components),
        mean=model.mean.astype("<f4").tobytes(),
        components=model.components.astype("<f4").tobytes(),
    )
    model_id: int = fetch_scalar(connection, statement.returning(models.c.id))
    patient_rows = select(  # arrays, since a statement is limited to 65,535 parameters
        literal(model_id),
        func.unnest(literal(list(patients), ARRAY(Text))),
        func.unnest(literal(list(patients.values()), ARRAY(Boolean))),
    )
    execute_statement(
        connection, model_patients.insert().from_select(["model_id", "patient", "trained"], patient_rows)
    )
    return model_id


def get_model_patients(connection: Connection, model_id: int) -> dict[str, bool]:
    """Maps each patient that the model was fitted on to whether its network was trained on them."""
    query = select(*model_patients.c["patient", "trained"]).filter_by(model_id=model_id)
    return dict(execute_statement(connection, query).fetchall())


def add_patient_alias(connection: Connection, patient: str, alias: str) -> None:
    """Adds `alias` to the patients of every model that was fitted on `patient`."""
    alias_rows = select(*model_patients.c["model_id", "trained"], literal(alias)).filter_by(patient=patient)
    statement = postgresql.insert(model_patients).from_select(["model_id", "trained", "patient"], alias_rows)
    updates = {"trained": model_patients.c.trained | statement.excluded.trained}
    execute_statement(
        connection, statement.on_conflict_do_update(index_elements=model_patients.primary_key, set_=updates)
    )


def mark_ready(connection: Connection, model_id: int) -> None:
    """A run can refer to a ready model, so its version number is reserved permanently."""
    statement = models.update().filter_by(id=model_id, ready=False).values(ready=True)
    for name, version in execute_statement(
        connection, statement.returning(models.c.name, models.c.version)
    ).fetchall():
        execute_statement(connection, build_upsert(model_names, name=name, last_version=version))


def set_model_choice(
    connection: Connection, name: str, model_id: int, *, by_site: bool, replace: bool = True
) -> None:
    """Points `name` at `model_id`. A choice with `by_site` is replaced only by another such choice."""
    is_replaceable = (true() if by_site else ~model_choices.c.by_site) if replace else false()
    execute_statement(
        connection, build_upsert(model_choices, is_replaceable, name=name, model_id=model_id, by_site=by_site)
    )


def delete_model(connection: Connection, model_id: int) -> None:
    execute_statement(connection, model_choices.delete().filter_by(model_id=model_id))
    execute_statement(connection, models.delete().filter_by(id=model_id))


def delete_unused_descriptors(connection: Connection) -> None:
    """Also deletes their features. Keeps descriptors with features of an atlas volume that has no grid."""
    has_pixels = exists().where(grids.c.volume_id == volumes.c.id)
    needed_without_grid = (
        select(features.c.descriptor_id).join(volumes).where(volumes.c.role == "atlas", ~has_pixels)
    )
    needed_ids = select(models.c.descriptor_id).union(needed_without_grid)
    execute_statement(connection, descriptors.delete().where(descriptors.c.id.not_in(needed_ids)))


def find_models_by_patient(connection: Connection, patients: Sequence[str]) -> dict[int, bool]:
    """Maps each model fitted on any of `patients` to whether its network was trained on one."""
    columns = model_patients.c
    query = select(columns.model_id, func.bool_or(columns.trained)).where(
        equals_any(columns.patient, patients)
    )
    return dict(
        execute_statement(connection, query.group_by(columns.model_id).order_by(columns.model_id)).fetchall()
    )
