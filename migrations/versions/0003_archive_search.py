"""Searching the archive by anatomy."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "spans",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("first_slice", sa.Integer(), nullable=False),
        sa.Column("last_slice", sa.Integer(), nullable=False),
        sa.Column("extent", postgresql.NUMRANGE(), nullable=False),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("volume_id", "first_slice"),
    )
    op.create_index("spans_extent_idx", "spans", ["extent"], postgresql_using="gist")
    op.execute((Path(__file__).parents[1] / "sql" / "0003_archive_search.sql").read_text(encoding="utf-8"))
