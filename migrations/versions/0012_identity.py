"""Adds the data that distinguishes modified copies of a volume, and patients who share an id."""

from alembic import op

revision = "0012"
down_revision = "0011"

_SCRIPT = """
    CREATE TABLE contents (
        volume_id bigint PRIMARY KEY REFERENCES volumes ON DELETE CASCADE,
        identities text[] NOT NULL,
        checksums bigint[] NOT NULL
    );
    ALTER TABLE volumes ADD demographics text[], ADD resolved_patient text,
        DROP CONSTRAINT volumes_fingerprint_header_patient_key;
    CREATE INDEX volumes_fingerprint_idx ON volumes (fingerprint);
    CREATE INDEX volumes_header_patient_idx ON volumes (header_patient);
    CREATE INDEX volumes_bare_patient_idx ON volumes (bare_patient);
    -- These DICOM copies were matched by their middle slice alone, so they must be verified by content.
    UPDATE copies SET stamp = '', versions = NULL WHERE volume_id IN (
        SELECT volume_id FROM copies JOIN volumes ON id = volume_id
        WHERE location IS NOT NULL AND series_uid IS NOT NULL GROUP BY volume_id HAVING count(*) > 1);
"""


def upgrade() -> None:
    op.get_bind().connection.driver_connection.execute(_SCRIPT)
