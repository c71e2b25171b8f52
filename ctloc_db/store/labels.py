"""Deletes the organ and phase labels of an atlas volume."""

from collections.abc import Iterable

from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import organ_labels, phase_labels
from ctloc_db.store.statements import equals_any, execute_statement


def delete_labels(
    connection: Connection, volume_id: int, organs: Iterable[str], *, includes_phase: bool
) -> bool:
    """Returns whether any label was deleted."""
    statements = [
        organ_labels.delete().filter_by(volume_id=volume_id).where(equals_any(organ_labels.c.organ, organs))
    ]
    if includes_phase:
        statements.append(phase_labels.delete().filter_by(volume_id=volume_id))
    return sum(execute_statement(connection, statement).rowcount for statement in statements) > 0
