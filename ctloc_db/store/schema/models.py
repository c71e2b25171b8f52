"""Models, their vectors, and the database's settings."""

from typing import Any

from pgvector.sqlalchemy import Vector
from sqlalchemy import (
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

from ctloc_db.store.schema.base import metadata
from ctloc_db.store.schema.volumes import make_volume_key_column


def _make_model_key_column() -> Column[Any]:
    return Column("model_id", Integer, ForeignKey("models.id", ondelete="CASCADE"), primary_key=True)


settings = Table(
    "settings",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
descriptors = Table(
    "descriptors",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("settings", JSONB, nullable=False),
    Column("weights", LargeBinary),
)
models = Table(
    "models",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("origin", Text, nullable=False),
    Column("descriptor_id", Integer, ForeignKey("descriptors.id"), nullable=False),
    Column("settings", JSONB, nullable=False),
    Column("calibration", JSONB, nullable=False),
    Column("dimensions", Integer, nullable=False),
    Column("mean", LargeBinary, nullable=False),
    Column("components", LargeBinary, nullable=False),
    Column("ready", Boolean, nullable=False, server_default=text("false")),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    UniqueConstraint("name", "version"),
    CheckConstraint("origin IN ('starter', 'site', 'import')", "origin"),
)
model_names = Table(  # retained after a model is deleted, because runs refer to name and version
    "model_names",
    metadata,
    Column("name", Text, primary_key=True),
    Column("last_version", Integer, nullable=False),
)
model_choices = Table(
    "model_choices",
    metadata,
    Column("name", Text, primary_key=True),  # a model's name, or '' for the default
    Column("model_id", Integer, ForeignKey("models.id"), nullable=False),
    Column("by_site", Boolean, nullable=False),  # if true, a newer starter atlas does not replace it
)
model_patients = Table(
    "model_patients",
    metadata,
    _make_model_key_column(),
    Column("patient", Text, primary_key=True),
    Column("trained", Boolean, nullable=False),  # also used to train the network
)
voters = Table(  # which atlas volumes a model has been applied to
    "voters",
    metadata,
    make_volume_key_column(),
    _make_model_key_column(),
    Column("vector_count", Integer, nullable=False),  # 0 if the volume votes only for organs
    Index("voters_model_idx", "model_id", postgresql_include=["vector_count"]),
)


def _make_vector_table(name: str) -> Table:
    """Partitioned by model, with an HNSW index for each model's dimension count."""
    return Table(
        name,
        metadata,
        make_volume_key_column(),
        Column("model_id", Integer, primary_key=True),
        Column("slice_index", Integer, primary_key=True),
        Column("embedding", Vector(), nullable=False),
        postgresql_partition_by="LIST (model_id)",
    )


atlas_vectors = _make_vector_table("atlas_vectors")
archive_vectors = _make_vector_table("archive_vectors")
