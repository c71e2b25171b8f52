"""Volumes, slices, labels, models and vectors."""

import sqlalchemy as sa
from alembic import op
from pgvector.sqlalchemy import Vector
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "descriptors",
        sa.Column("id", sa.Integer(), sa.Identity(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("settings", postgresql.JSONB(), nullable=False),
        sa.Column("weights", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
    )
    op.create_table(
        "settings",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "models",
        sa.Column("id", sa.Integer(), sa.Identity(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("descriptor_id", sa.Integer(), nullable=False),
        sa.Column("settings", postgresql.JSONB(), nullable=False),
        sa.Column("calibration", postgresql.JSONB(), nullable=False),
        sa.Column("dimensions", sa.Integer(), nullable=False),
        sa.Column("mean", sa.LargeBinary(), nullable=False),
        sa.Column("components", sa.LargeBinary(), nullable=False),
        sa.Column("ready", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.CheckConstraint("origin IN ('starter', 'site', 'import')", name=op.f("models_origin_check")),
        sa.ForeignKeyConstraint(["descriptor_id"], ["descriptors.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
        sa.UniqueConstraint("name", "version"),
    )
    op.create_table(
        "model_choices",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("model_id", sa.Integer(), nullable=False),
        sa.Column("by_site", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"]),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "model_patients",
        sa.Column("model_id", sa.Integer(), nullable=False),
        sa.Column("patient", sa.Text(), nullable=False),
        sa.Column("trained", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("model_id", "patient"),
    )
    op.create_table(
        "volumes",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("patient", sa.Text(), nullable=False),
        sa.Column("header_patient", sa.Text()),
        sa.Column("study_uid", sa.Text()),
        sa.Column("series_uid", sa.Text()),
        sa.Column("frame_of_reference_uid", sa.Text()),
        sa.Column("manufacturer", sa.Text()),
        sa.Column("body_part_examined", sa.Text()),
        sa.Column("slice_thickness_mm", sa.Double()),
        sa.Column("centre_x_mm", sa.Double(), nullable=False),
        sa.Column("centre_y_mm", sa.Double(), nullable=False),
        sa.Column("slice_count", sa.Integer(), nullable=False),
        sa.Column("extent", postgresql.NUMRANGE()),
        sa.Column("model_id", sa.Integer()),
        sa.Column("reason", sa.Text()),
        sa.Column("added_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.CheckConstraint("origin IN ('starter', 'site', 'import')", name=op.f("volumes_origin_check")),
        sa.CheckConstraint("role IN ('atlas', 'archive')", name=op.f("volumes_role_check")),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"]),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("fingerprint"),
    )
    op.create_index("volumes_atlas_idx", "volumes", ["id"], postgresql_where=sa.text("role = 'atlas'"))
    op.create_index("volumes_extent_idx", "volumes", ["extent"], postgresql_using="gist")
    op.create_index(op.f("volumes_model_id_idx"), "volumes", ["model_id"])
    op.create_index(op.f("volumes_patient_idx"), "volumes", ["patient"])
    op.create_index(op.f("volumes_series_uid_idx"), "volumes", ["series_uid"])
    op.create_table(
        "annotations",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Double(), nullable=False),
        sa.Column("z_mm", sa.Double(), nullable=False),
        sa.Column("landmark", sa.Text()),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "position", "z_mm"),
    )
    op.create_table(
        "archive_vectors",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("model_id", sa.Integer(), nullable=False),
        sa.Column("slice_index", sa.Integer(), nullable=False),
        sa.Column("embedding", Vector(), nullable=False),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "model_id", "slice_index"),
        postgresql_partition_by="LIST (model_id)",
    )
    op.create_table(
        "atlas_vectors",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("model_id", sa.Integer(), nullable=False),
        sa.Column("slice_index", sa.Integer(), nullable=False),
        sa.Column("embedding", Vector(), nullable=False),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "model_id", "slice_index"),
        postgresql_partition_by="LIST (model_id)",
    )
    op.create_table(
        "features",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("descriptor_id", sa.Integer(), nullable=False),
        sa.Column("slice_indices", sa.ARRAY(sa.Integer()), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["descriptor_id"], ["descriptors.id"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "descriptor_id"),
    )
    op.create_table(
        "grids",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("slice_index", sa.Integer(), nullable=False),
        sa.Column("png", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "slice_index"),
    )
    op.create_table(
        "slices",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("slice_index", sa.Integer(), nullable=False),
        sa.Column("frame", sa.Integer()),
        sa.Column("z_mm", sa.Double(), nullable=False),
        sa.Column("position", sa.Double()),
        sa.Column("low_mm", sa.Double()),
        sa.Column("high_mm", sa.Double()),
        sa.Column("instance_uid", sa.Text()),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "slice_index"),
    )
    op.create_table(
        "sources",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("files", postgresql.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id"),
    )
    op.create_table(
        "voters",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("model_id", sa.Integer(), nullable=False),
        sa.Column("vector_count", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["model_id"], ["models.id"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "model_id"),
    )
    op.create_index("voters_model_idx", "voters", ["model_id"], postgresql_include=["vector_count"])
