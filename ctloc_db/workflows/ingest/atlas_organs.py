"""Detects the organs of an atlas volume, so that organ searches cover the atlas too."""

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.predictions import write_organs_and_attributes, write_prediction
from ctloc_db.inference.model import StoredModel
from ctloc_db.store import raw_features, volumes
from ctloc_db.store.atlas_search import count_atlas_slices
from ctloc_db.store.database import Connection


def get_organ_state(
    context: Context, connection: Connection, model: StoredModel
) -> tuple[list[str], int | None]:
    """The `organs_sought` and `label_digest` of a volume that `model` would predict now."""
    organ_atlas = context.database_atlas.get_organ_atlas(model, connection)
    return model.list_organs(organ_atlas), organ_atlas.digest if organ_atlas else None


def find_atlas_organs(context: Context, connection: Connection, model: StoredModel, volume_id: int) -> None:
    """Uses the stored features. Also predicts the positions of a site's volume that has no landmarks."""
    stored = volumes.select_for_update(connection, volume_id)
    if stored is None or stored.role != "atlas":
        return
    needs_positions = (
        stored.origin == "site"
        and stored.model_id != model.id
        and not volumes.read_annotations(connection, volume_id)
    )
    organs, label_digest = get_organ_state(context, connection, model)
    has_current_organs = not organs or (
        set(organs) <= set(stored.organs_sought or ()) and stored.label_digest == label_digest
    )
    if has_current_organs and not needs_positions:
        return
    features = raw_features.read_features(connection, volume_id, model.descriptor_id)
    if features and count_atlas_slices(connection, model.id, 1):
        slices = volumes.read_slices(connection, volume_id)
        estimate = context.database_atlas.predict_stored_volume(model, slices.z_mm, features, connection)
        if needs_positions:
            write_prediction(connection, model, volume_id, slices, estimate, features)
            find_atlas_organs(context, connection, model, volume_id)  # with positions, its own labels vote
        else:
            write_organs_and_attributes(connection, model, volume_id, estimate)
