"""Stores why a slice of a located volume has no position."""

from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.execute("ALTER TABLE slices ADD exclusion_reason text")
