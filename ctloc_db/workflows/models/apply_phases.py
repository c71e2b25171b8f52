"""Classifies the stored volumes' contrast phases again, after the atlas's labels have changed."""

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.phases import compute_changed_columns, load_classifier, update_atlas_phase, update_phase
from ctloc_db.inference.model import StoredModel
from ctloc_db.store import phases, volumes

_PAGE_SIZE = 500


def apply_phases(context: Context, model: StoredModel) -> None:
    """Reads no source. Atlas volumes of earlier releases are measured on their stored grids."""
    with context.database.snapshot() as connection:
        unmeasured_ids = phases.list_unmeasured_atlas_volumes(connection)
    for volume_id in unmeasured_ids:
        with context.database.transaction() as connection:
            if volumes.select_for_update(connection, volume_id):
                update_atlas_phase(connection, model, volume_id)
    with context.database.snapshot() as connection:
        classifier, rows = (
            load_classifier(connection, model),
            phases.list_phase_rows(connection, 0, _PAGE_SIZE),
        )
    while rows:
        for volume_id in (row.volume_id for row in rows if compute_changed_columns(row, classifier)):
            with context.database.transaction() as connection:
                if volumes.select_for_update(connection, volume_id):
                    update_phase(connection, model, volume_id, classifier)
        with context.database.snapshot() as connection:
            rows = phases.list_phase_rows(connection, rows[-1].volume_id, _PAGE_SIZE)
