"""Volumes with their slices, labels and copies."""

from datetime import date, time
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    Time,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import JSON, JSONB, NUMRANGE

from ctloc_db.series_metadata import FIELD_TYPES
from ctloc_db.store.schema.base import metadata

_COLUMN_TYPES: dict[type, Any] = {
    bool: Boolean,
    int: Integer,
    float: Double,
    str: Text,
    date: Date,
    time: Time,
}


def make_volume_key_column() -> Column[Any]:
    """Keys start with the volume's id, so that the large tables can be sharded by volume."""
    return Column("volume_id", BigInteger, ForeignKey("volumes.id", ondelete="CASCADE"), primary_key=True)


volumes = Table(
    "volumes",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("fingerprint", Text, nullable=False, index=True),
    Column("role", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("name", Text),  # only public scans have one
    Column("patient", Text, nullable=False, index=True),
    Column("header_patient", Text, index=True),  # null for a placeholder id; may differ from `patient`
    Column("bare_patient", Text, index=True),  # the header's id without its issuer
    Column("demographics", ARRAY(Text)),  # keyed hashes of name, birth date and sex
    Column("resolved_patient", Text),  # replaces header_patient if the demographics split or join ids
    Column("stated_patient", Text),  # the id from a landmark table, if it differs from the header's
    Column("stated_with", Text),  # shared by the scans that one table lists under one id
    Column("study_uid", Text, index=True),
    Column("series_uid", Text, index=True),
    Column("frame_of_reference_uid", Text),
    Column("manufacturer", Text),
    Column("body_part_examined", Text),
    Column("slice_thickness_mm", Double, index=True),
    Column("centre_x_mm", Double, nullable=False),
    Column("centre_y_mm", Double, nullable=False),
    Column("slice_count", Integer, nullable=False),
    Column("extent", NUMRANGE),  # the positions covered; null if the volume has none
    Column("model_id", Integer, ForeignKey("models.id"), index=True),  # predicted the positions
    Column("reason", Text),  # why the volume has no positions
    Column("organs_sought", ARRAY(Text)),  # null until a model that detects organs has processed the volume
    Column("label_digest", BigInteger),  # of the organ labels that voted; null if there were none
    Column("small_view", Boolean),  # null until predicted
    Column("phase", Text),  # null until the pixels have been measured
    Column("aorta_hu", Integer),
    Column("liver_hu", Integer),
    Column("warnings", ARRAY(Text), nullable=False, server_default="{}"),
    Column("corrected", Boolean, nullable=False, server_default=text("false")),  # see the table `corrections`
    Column("added_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    CheckConstraint("role IN ('atlas', 'archive')", "role"),
    CheckConstraint("origin IN ('starter', 'site', 'import')", "origin"),
    Index("volumes_extent_idx", "extent", postgresql_using="gist"),
    Index("volumes_atlas_idx", "id", postgresql_where=text("role = 'atlas'")),
)

slices = Table(
    "slices",
    metadata,
    make_volume_key_column(),
    Column("slice_index", Integer, primary_key=True),
    Column("frame", Integer),
    Column("z_mm", Double, nullable=False),
    Column("position", Double),  # the label in the atlas, the prediction in the archive
    Column("low_mm", Double),
    Column("high_mm", Double),
    Column("instance_uid", Text),
    Column("exclusion_reason", Text),  # why a slice of a located volume has no position
)

details = Table(  # from the latest complete copy; its two free-text columns can contain names
    "details",
    metadata,
    make_volume_key_column(),
    *(
        Column(name, _COLUMN_TYPES[python_type], index=name == "study_date")
        for name, python_type in FIELD_TYPES.items()
    ),
    Column("instance_numbers", ARRAY(Integer), nullable=False),  # one for each slice
)

contents = Table(  # what every copy of a DICOM volume must match
    "contents",
    metadata,
    make_volume_key_column(),
    Column("identities", ARRAY(Text), nullable=False),  # keyed hashes of the files' identifying tags
    Column("checksums", ARRAY(BigInteger), nullable=False),  # of each slice; null if it was not read
)

organ_ends = Table(  # predicted by a model
    "organ_ends",
    metadata,
    make_volume_key_column(),
    Column("organ", Text, primary_key=True),
    Column("coverage", Text, nullable=False),
    *(
        Column(f"{end}_{name}", column_type, nullable=False)
        for end in ("low", "high")
        for name, column_type in (
            ("z_mm", Double),
            ("half_interval_mm", Double),
            ("margin_mm", Double),
            ("cut", Boolean),
        )
    ),
    Index(None, "organ", "coverage", "volume_id"),
)

annotations = Table(
    "annotations",
    metadata,
    make_volume_key_column(),
    Column("position", Double, primary_key=True),
    Column("z_mm", Double, primary_key=True),
    Column("landmark", Text),
)

organ_labels = Table(  # annotations; an end is null if the organ extends beyond the volume
    "organ_labels",
    metadata,
    make_volume_key_column(),
    Column("organ", Text, primary_key=True),
    Column("low_z_mm", Double),
    Column("high_z_mm", Double),
    Index("organ_labels_organ_idx", "organ"),
)

enhancement = Table(  # what the contrast phase is predicted from
    "enhancement",
    metadata,
    make_volume_key_column(),
    Column("hu", JSONB, nullable=False),  # by the name of each region that the volume shows
)

phase_labels = Table(  # annotations
    "phase_labels",
    metadata,
    make_volume_key_column(),
    Column("phase", Text, nullable=False),
)

grids = Table(
    "grids",
    metadata,
    make_volume_key_column(),
    Column("slice_index", Integer, primary_key=True),
    Column("png", LargeBinary, nullable=False),
)

features = Table(
    "features",
    metadata,
    make_volume_key_column(),
    Column("descriptor_id", Integer, ForeignKey("descriptors.id", ondelete="CASCADE"), primary_key=True),
    Column("slice_indices", ARRAY(Integer), nullable=False),
    Column("data", LargeBinary, nullable=False),  # little-endian float16, a row for each slice
)


spans = Table(  # ranges of slice positions without a gap, maintained by triggers on `slices`
    "spans",
    metadata,
    make_volume_key_column(),
    Column("first_slice", Integer, primary_key=True),
    Column("last_slice", Integer, nullable=False),
    Column("extent", NUMRANGE, nullable=False),
    Index("spans_extent_idx", "extent", postgresql_using="gist"),
)

copies = Table(  # each location of a volume's images; its paths can contain names
    "copies",
    metadata,
    make_volume_key_column(),
    Column("anchor", Text, primary_key=True, index=True),  # a keyed hash of the first image's location
    Column("stamp", Text, nullable=False),  # a keyed hash of the files' names, sizes and times
    Column("fingerprint", Text, nullable=False),  # of the images in this copy
    Column("seen_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("source", Text),
    Column("location", Text),  # null if only the anchor is known
    Column("slice_indices", ARRAY(Integer)),  # the slices in this copy; null for all
    Column("files", JSON),  # per slice: [path, zip member, ...], or null on a server
    Column("versions", ARRAY(BigInteger)),  # per slice: a digest of the file's size and times
    Index("copies_located_idx", "volume_id", postgresql_where=text("location IS NOT NULL")),
)

received = Table(  # the directories that the C-STORE receiver has written, one per series
    "received",
    metadata,
    Column("folder", Text, primary_key=True),
    Column("patient", Text, nullable=False, index=True),
    Column("study_uid", Text),
    Column("series_uid", Text),
    Column("forgotten", Boolean, nullable=False, server_default=text("false")),  # marked for deletion
)

turns = Table(  # volumes rotated relative to their header; their features and grids are upright
    "turns",
    metadata,
    make_volume_key_column(),
    Column("quarter_turns", Integer, nullable=False),
)
