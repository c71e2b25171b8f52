"""A stored volume's positions, without loading its pixels."""

from dataclasses import replace

from ctloc_db.catalog.context import Context
from ctloc_db.catalog.stored_volume import OpenedVolume
from ctloc_db.inference.warnings import describe_rotation
from ctloc_db.results import Location
from ctloc_db.workflows.locate.locate import build_location, locate_scan


def locate_reviewed_volume(context: Context, volume: OpenedVolume, neighbours: bool) -> Location:
    """The stored answer of a corrected or accepted volume. Only `neighbours` need its pixels."""
    # Labels store no intervals.
    rows = replace(volume.slices, low_mm=volume.estimate.low_mm, high_mm=volume.estimate.high_mm)
    location = get_stored_location(context, replace(volume, slices=rows))
    if not neighbours:
        return replace(location, location=volume.location)
    if not (predicted := locate_scan(context, volume, context.get_model(), neighbours=True)).slices:
        return predicted
    slices = [
        replace(stored_slice, neighbours=predicted_slice.neighbours)
        for stored_slice, predicted_slice in zip(location.slices, predicted.slices, strict=True)
    ]
    return replace(location, location=volume.location, slices=slices)


def get_stored_location(context: Context, volume: OpenedVolume) -> Location:
    """The stored prediction with any correction or, for an atlas volume, its labels without intervals."""
    model_id = volume.stored.model_id
    with context.database.snapshot() as connection:
        model = context.database_atlas.get_model_by_id(connection, model_id) if model_id else None
    location = build_location(volume, model, volume.estimate, volume.slices.low_mm, volume.slices.high_mm)
    return replace(
        location,
        quarter_turns=volume.quarter_turns,
        notes=tuple(describe_rotation(volume.quarter_turns)),
        warnings=volume.stored.warnings,
        corrected=volume.stored.corrected,
    )
