"""Adds each volume's warnings, its correction, and the profile by which `review` ranks it."""

from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    # The warnings that the stored rows imply. The others need a new prediction.
    op.execute("""
        ALTER TABLE volumes ADD warnings text[] NOT NULL DEFAULT '{}',
            ADD corrected boolean NOT NULL DEFAULT false;
        UPDATE volumes SET warnings = '{rotation-corrected}' WHERE id IN (SELECT volume_id FROM turns);
        UPDATE volumes SET warnings = warnings || codes
        FROM (
            SELECT volume_id, array_agg(
                DISTINCT CASE exclusion_reason WHEN 'empty' THEN 'padding' ELSE 'out-of-order' END
            ) AS codes
            FROM slices WHERE exclusion_reason IN ('empty', 'inconsistent') GROUP BY volume_id
        ) AS exclusions
        WHERE id = volume_id;

        CREATE TABLE corrections (
            volume_id bigint PRIMARY KEY REFERENCES volumes ON DELETE CASCADE,
            landmarks jsonb NOT NULL,
            anchors jsonb NOT NULL,
            organs jsonb NOT NULL,
            phase text,
            accepted boolean NOT NULL,
            carried_from bigint,
            model text,
            reviewed_at timestamptz NOT NULL DEFAULT now(),
            prediction jsonb
        );
        CREATE TABLE corrected_predictions (
            volume_id bigint REFERENCES corrections ON DELETE CASCADE,
            model text,
            kind text,
            name text,
            predicted_mm float8,
            corrected_mm float8,
            predicted_phase text,
            PRIMARY KEY (volume_id, model, kind, name)
        );
        CREATE TABLE profiles (
            volume_id bigint PRIMARY KEY REFERENCES volumes ON DELETE CASCADE,
            first_step bigint NOT NULL,
            offsets_mm real[] NOT NULL,
            interval_ratio real
        );
    """)
