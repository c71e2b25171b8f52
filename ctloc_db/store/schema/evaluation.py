"""Evaluation runs and their predictions. Users read them through the views of `docs/analytics.md`."""

from sqlalchemy import (
    ARRAY,
    REAL,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Identity,
    Integer,
    Table,
    Text,
    func,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.schema import SchemaItem

from ctloc_db.store.schema.base import metadata

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("method", Text, nullable=False),
    Column("model", Text, nullable=False),  # no foreign key: a run outlives its model
    Column("model_version", Integer),
    Column("settings", JSONB, nullable=False),
    Column("contexts", ARRAY(Text), nullable=False),
    Column("folds", Integer),
    Column("training_steps", Integer),
    Column("sweep", Integer),  # the id of the sweep's first run
    Column("swept", ARRAY(Text), nullable=False),  # the settings that the sweep varies
)

run_volumes = Table(  # the scored volumes and the voting volumes
    "run_volumes",
    metadata,
    Column("run_id", Integer, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("scan", Integer, primary_key=True),  # the scan's number within the run
    Column("volume_id", BigInteger, ForeignKey("volumes.id", ondelete="CASCADE"), index=True),
    # These three let `ctloc forget` find a scan that was evaluated but never stored.
    Column("fingerprint", Text, nullable=False, index=True),
    Column("patient", Text, nullable=False, index=True),
    Column("header_patient", Text),
    Column("name", Text),
    Column("manufacturer", Text),
    Column("slice_thickness_mm", Double),
    Column("fold", Integer),
    Column("apart", Boolean, nullable=False),
    Column("location", Text),  # of a scan that is not stored; a path, so no view exposes it
    Column("true_phase", Text),  # null unless the contrast phase was scored
    Column("predicted_phase", Text),
)


def _make_run_volume_key() -> list[SchemaItem]:
    return [
        Column("run_id", Integer, primary_key=True),
        Column("scan", Integer, primary_key=True),
        Column("context", Text, primary_key=True),
        ForeignKeyConstraint(
            ["run_id", "scan"], ["run_volumes.run_id", "run_volumes.scan"], ondelete="CASCADE"
        ),
    ]


predictions = Table(
    "predictions",
    metadata,
    *_make_run_volume_key(),
    Column("slice_index", Integer, primary_key=True),
    Column("z_mm", Double, nullable=False),
    Column("true_mm", Double, nullable=False),
    Column("predicted_mm", Double),
    Column("low_mm", Double),
    Column("high_mm", Double),
    Column("between_landmarks", Boolean, nullable=False),
    Column("reason", Text),
    Column("vertebra", Text),  # at the slice nearest to an annotated one
)

run_organs = Table(  # each labelled organ in each evaluated stack
    "run_organs",
    metadata,
    *_make_run_volume_key(),
    Column("first_slice", Integer, primary_key=True),
    Column("organ", Text, primary_key=True),
    Column("truth", Text, nullable=False),
    Column("verdict", Text),
    *(
        Column(name.format(end), Double)
        for name in ("true_{}_z_mm", "{}_z_mm", "{}_half_interval_mm")
        for end in ("low", "high")
    ),
)

run_votes = Table(  # parallel arrays with an entry for each neighbour, which keeps `predictions` narrow
    "run_votes",
    metadata,
    *_make_run_volume_key(),
    Column("slice_indices", ARRAY(Integer), nullable=False),
    Column("ranks", ARRAY(Integer), nullable=False),
    Column("voters", ARRAY(Integer), nullable=False),  # scans of the same run
    Column("voter_slices", ARRAY(Integer), nullable=False),
    Column("heights_mm", ARRAY(REAL), nullable=False),
    Column("distances", ARRAY(REAL), nullable=False),
)
