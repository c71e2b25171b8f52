"""Stores where an evaluated scan lies, so that the viewer can show one that is not indexed."""

from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.execute("ALTER TABLE run_volumes ADD location text")
