"""Corrects stored spans and organ coverage, and schedules the check of the archive for padding."""

from pathlib import Path

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    script = (Path(__file__).parents[1] / "sql" / "0011_padding.sql").read_text(encoding="utf-8")
    op.get_bind().connection.driver_connection.execute(script)
