"""The organ ends with which an atlas volume was annotated."""

from sqlalchemy import select

from ctloc_db.anatomy.organs import OrganLabel, OrganLabels
from ctloc_db.store.database import Connection
from ctloc_db.store.schema.volumes import organ_labels
from ctloc_db.store.statements import build_upsert, execute_statement, fetch_column


def read_organ_labels(connection: Connection, volume_id: int) -> OrganLabels:
    query = select(*organ_labels.c["organ", "low_z_mm", "high_z_mm"]).filter_by(volume_id=volume_id)
    return {organ: OrganLabel(*ends) for organ, *ends in execute_statement(connection, query)}


def list_organ_names(connection: Connection) -> list[str]:
    """The organs that have a label in any volume."""
    return fetch_column(connection, select(organ_labels.c.organ).distinct().order_by(organ_labels.c.organ))


def write_organ_labels(connection: Connection, volume_id: int, labels: OrganLabels) -> bool:
    """Upserts `labels`, and keeps other organs' labels. Returns whether any row changed."""
    changed_labels = labels.items() - read_organ_labels(connection, volume_id).items()
    for organ, label in changed_labels:
        execute_statement(
            connection, build_upsert(organ_labels, volume_id=volume_id, organ=organ, **vars(label))
        )
    return bool(changed_labels)
