"""Adds the contrast phase, the HU that it is predicted from, and its labels."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.execute("""
        ALTER TABLE volumes ADD phase text, ADD aorta_hu integer, ADD liver_hu integer;
        ALTER TABLE run_volumes ADD true_phase text, ADD predicted_phase text;
        CREATE TABLE enhancement (
            volume_id bigint PRIMARY KEY REFERENCES volumes ON DELETE CASCADE,
            hu jsonb NOT NULL
        );
        CREATE TABLE phase_labels (
            volume_id bigint PRIMARY KEY REFERENCES volumes ON DELETE CASCADE,
            phase text NOT NULL
        );
    """)
