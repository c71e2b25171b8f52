"""Evaluation runs, the views over them, and the read-only role."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0002"
down_revision = "0001"

# Every summary has these columns. Refused slices have no error, so they count only in the first two.
_FIGURES = """
    count(*) AS slices,
    1 - count(predicted_mm) / count(*)::float8 AS refused,
    avg(error_mm) AS mean_mm,
    stddev_pop(error_mm) AS sd_mm,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY error_mm) AS median_mm,
    percentile_cont(0.95) WITHIN GROUP (ORDER BY error_mm) AS p95_mm,
    avg((error_mm > 50)::int)::float8 AS over_50_mm,
    avg(covered::int)::float8 AS coverage,
    avg(high_mm - low_mm) AS interval_mm
"""
_SUMMARIES = {
    "run_summary": [],
    "error_by_region": ["region"],
    "error_by_volume": ["scan", "volume", "name"],
    "error_by_manufacturer": ["manufacturer"],
    "error_by_thickness": ["slice_thickness_mm"],
    "error_by_labelling": ["between_landmarks"],
}
_OTHER_VIEWS = [
    "run_settings",
    "prediction_errors",
    "prediction_neighbours",
    "run_comparison",
    "worst_slices",
    "suspect_volumes",
    "atlas_coverage",
]


def upgrade() -> None:
    _create_tables()
    for script in ("0002_views.sql", "0002_reader.sql"):
        op.execute((Path(__file__).parents[1] / "sql" / script).read_text(encoding="utf-8"))
    for view, keys in _SUMMARIES.items():
        # LATERAL lets the index pick each part's rows, which spares a sort of all the predictions.
        op.execute(
            f"""CREATE VIEW {view} AS
                SELECT part.*, figures.* FROM run_parts part, LATERAL (
                    SELECT {", ".join([*keys, _FIGURES])} FROM prediction_errors e
                    WHERE (e.run, e.context, e.apart) = (part.run, part.context, part.apart)
                    GROUP BY {", ".join(keys) or "()"} HAVING count(*) > 0) figures"""
        )
    for view in (*_SUMMARIES, *_OTHER_VIEWS):
        op.execute(f"SELECT publish_view('{view}')")


def _create_tables() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer(), sa.Identity(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), server_default=sa.text("now()"), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("model_version", sa.Integer()),
        sa.Column("settings", postgresql.JSONB(), nullable=False),
        sa.Column("contexts", sa.ARRAY(sa.Text()), nullable=False),
        sa.Column("folds", sa.Integer()),
        sa.Column("training_steps", sa.Integer()),
        sa.Column("sweep", sa.Integer()),
        sa.Column("swept", sa.ARRAY(sa.Text()), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "run_volumes",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("scan", sa.Integer(), nullable=False),
        sa.Column("volume_id", sa.BigInteger()),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("patient", sa.Text(), nullable=False),
        sa.Column("header_patient", sa.Text()),
        sa.Column("name", sa.Text()),
        sa.Column("manufacturer", sa.Text()),
        sa.Column("slice_thickness_mm", sa.Double()),
        sa.Column("fold", sa.Integer()),
        sa.Column("apart", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["volume_id"], ["volumes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run_id", "scan"),
    )
    for column in ("volume_id", "fingerprint", "patient"):
        op.create_index(op.f(f"run_volumes_{column}_idx"), "run_volumes", [column])
    op.create_table(
        "predictions",
        *_run_volume_key(),
        sa.Column("slice_index", sa.Integer(), nullable=False),
        sa.Column("z_mm", sa.Double(), nullable=False),
        sa.Column("true_mm", sa.Double(), nullable=False),
        sa.Column("predicted_mm", sa.Double()),
        sa.Column("low_mm", sa.Double()),
        sa.Column("high_mm", sa.Double()),
        sa.Column("between_landmarks", sa.Boolean(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.PrimaryKeyConstraint("run_id", "scan", "context", "slice_index"),
    )
    op.create_table(
        "run_votes",
        *_run_volume_key(),
        sa.Column("slice_indices", sa.ARRAY(sa.Integer()), nullable=False),
        sa.Column("ranks", sa.ARRAY(sa.Integer()), nullable=False),
        sa.Column("voters", sa.ARRAY(sa.Integer()), nullable=False),
        sa.Column("voter_slices", sa.ARRAY(sa.Integer()), nullable=False),
        sa.Column("heights_mm", sa.ARRAY(sa.REAL()), nullable=False),
        sa.Column("distances", sa.ARRAY(sa.REAL()), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "scan", "context"),
    )


def _run_volume_key() -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("scan", sa.Integer(), nullable=False),
        sa.Column("context", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id", "scan"], ["run_volumes.run_id", "run_volumes.scan"], ondelete="CASCADE"
        ),
    ]
