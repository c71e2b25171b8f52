"""Gives two foreign keys PostgreSQL's default names, which databases created by 0.2.0 lack."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    for table in ("predictions", "run_votes"):
        op.execute(
            f"""DO $$ BEGIN
                    ALTER TABLE {table} RENAME CONSTRAINT {table}_run_id_fkey TO {table}_run_id_scan_fkey;
                EXCEPTION WHEN undefined_object THEN NULL;
                END $$"""
        )
