"""The corrections of volumes, and what `review` ranks by."""

from sqlalchemy import (
    ARRAY,
    REAL,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Table,
    Text,
    func,
)
from sqlalchemy.dialects.postgresql import JSONB

from ctloc_db.store.schema.base import metadata
from ctloc_db.store.schema.volumes import make_volume_key_column

corrections = Table(  # `store.corrections.StoredCorrection` describes the columns
    "corrections",
    metadata,
    make_volume_key_column(),
    *(Column(name, JSONB, nullable=False) for name in ("landmarks", "anchors", "organs")),
    Column("phase", Text),
    Column("accepted", Boolean, nullable=False),
    Column("carried_from", BigInteger),  # no foreign key: the correction outlives that volume
    Column("model", Text),
    Column("reviewed_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("prediction", JSONB),  # what the correction overrides; null while it is suspended
)

corrected_predictions = Table(  # what each model predicted for each corrected value
    "corrected_predictions",
    metadata,
    Column(
        "volume_id", BigInteger, ForeignKey("corrections.volume_id", ondelete="CASCADE"), primary_key=True
    ),
    *(Column(name, Text, primary_key=True) for name in ("model", "kind", "name")),
    Column("predicted_mm", Double),  # a landmark's height, or the z of an organ's end
    Column("corrected_mm", Double),
    Column("predicted_phase", Text),
)

profiles = Table(  # a summary of each volume's positions, maintained by triggers on `slices`
    "profiles",
    metadata,
    make_volume_key_column(),
    Column("first_step", BigInteger, nullable=False),  # the lowest z, in steps of 20 mm
    Column("offsets_mm", ARRAY(REAL), nullable=False),  # height minus z at each step; null in a gap
    Column("interval_ratio", REAL),  # the intervals' width, relative to the typical width at their heights
)
