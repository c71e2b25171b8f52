"""Records which organ labels each volume's organs were predicted from."""

from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE volumes ADD label_digest bigint;
        CREATE INDEX organ_labels_organ_idx ON organ_labels (organ);
    """)
