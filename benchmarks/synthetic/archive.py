"""An archive of any size, inserted directly into the tables, beside an atlas."""

from benchmarks.bench import Bench
from benchmarks.synthetic.atlas import SLICES, ensure_atlas_database
from benchmarks.synthetic.runs import SLICES as RUN_SCAN_SLICES
from benchmarks.synthetic.runs import store_run
from ctloc_db.store import queue
from ctloc_db.store.database import Connection, Database

_ORGANS_SQL = """
    VALUES ('lungs', 0.69, 0.84), ('liver', 0.645, 0.745), ('kidneys', 0.63, 0.7), ('spleen', 0.68, 0.735),
           ('heart', 0.725, 0.785), ('pancreas', 0.66, 0.7), ('bladder', 0.51, 0.55),
           ('prostate', 0.495, 0.515), ('thyroid', 0.835, 0.865), ('larynx', 0.85, 0.875),
           ('mandible', 0.875, 0.925), ('parotids', 0.89, 0.925), ('eyes', 0.93, 0.945),
           ('brainstem', 0.91, 0.95), ('brain', 0.92, 0.99)
"""
# Trunks of four kinds; one in 5,000 is a leg; and heads come only in the last tenth, where a scan in
# id order reaches them last. Three volumes make a study, and the studies span twenty years in order.
_INSERT_VOLUMES_SQL = """
    CREATE TEMPORARY TABLE new_volumes ON COMMIT DROP AS
    SELECT nextval(pg_get_serial_sequence('volumes', 'id')) AS id, number,
           CASE WHEN mod(number, 5000) = 7 THEN 0.05 WHEN head THEN 0.88
                ELSE (ARRAY[0.48, 0.58, 0.65, 0.66])[1 + mod(number, 4)] + 0.03 * random() END AS low,
           CASE WHEN head THEN 0.11 ELSE 0.15 + 0.05 * random() END AS length
    FROM generate_series(1, {count}) AS number,
         LATERAL (SELECT number > 0.9 * {count} AND mod(number, 2) = 0) AS kind (head);

    INSERT INTO volumes (id, fingerprint, role, origin, patient, centre_x_mm, centre_y_mm, slice_count,
                         extent, body_part_examined, model_id, study_uid, slice_thickness_mm, small_view,
                         organs_sought, phase)
    OVERRIDING SYSTEM VALUE
    SELECT id, md5(id::text), 'archive', 'site', md5((number / 3)::text), 0, 0, {slices},
           numrange(low::numeric, (low + length)::numeric, '[]'), 'CHEST',
           (SELECT model_id FROM model_choices WHERE name = ''),
           '1.2.' || number / 3, (ARRAY[1, 3, 5])[1 + mod(number, 3)], random() < 0.1,
           ARRAY(SELECT organ FROM ({organs}) AS organs (organ)),
           (ARRAY['non_contrast', 'portal_venous', 'portal_venous', 'arterial', 'enhanced', NULL])
               [1 + floor(6 * random())]
    FROM new_volumes;

    INSERT INTO details (volume_id, study_date, kernel, derived, series_description, instance_numbers)
    SELECT id, date '2005-01-01' + (7300.0 * (number / 3 * 3) / {count})::int,
           CASE WHEN random() < 0.3 THEN 'B70f' ELSE 'B30f' END, random() < 0.2, 'Abdomen portal venous',
           ARRAY(SELECT generate_series(1, {slices}))
    FROM new_volumes;

    INSERT INTO organ_ends
    SELECT id, organ, CASE WHEN low > bottom OR low + length < top THEN 'partial'
                           WHEN low > bottom - 0.005 THEN 'unsure' ELSE 'whole' END,
           greatest(bottom - low, 0) * 1700, 8, 12, low > bottom,
           least(top - low, length) * 1700, 8, 12, low + length < top
    FROM new_volumes
    JOIN ({organs}) AS organs (organ, bottom, top) ON low < top AND low + length > bottom;

    INSERT INTO copies (volume_id, anchor, stamp, fingerprint, source, location)
    SELECT id, md5(id::text), '', md5(id::text), '/scans/' || id, '/scans/' || id FROM new_volumes;

    ALTER TABLE slices DROP CONSTRAINT slices_pkey;  -- building an index is faster than inserting into it
    INSERT INTO slices (volume_id, slice_index, z_mm, position, low_mm, high_mm, instance_uid)
    SELECT id, k, (position - low) * 1700, position, position * 1700 - 10, position * 1700 + 10,
           '1.2.840.113654.2.55.2428413869830643781620.' || id || '.' || k
    FROM new_volumes, generate_series(0, {slices} - 1) AS k,
         LATERAL (SELECT low + k * length / ({slices} - 1)) AS interpolated (position);
    ALTER TABLE slices ADD CONSTRAINT slices_pkey PRIMARY KEY (volume_id, slice_index);

    INSERT INTO spans
    SELECT id, 0, {slices} - 1, numrange(round(low::numeric, 9), round((low + length)::numeric, 9), '[]')
    FROM new_volumes;
"""
_COPY_FEATURES_SQL = """
    CREATE TEMPORARY TABLE pairs ON COMMIT DROP AS SELECT new_volumes.id, volumes.id AS source_id
    FROM new_volumes JOIN volumes ON fingerprint = 'synthetic ' || number;

    INSERT INTO features SELECT id, descriptor_id, slice_indices, data
    FROM pairs JOIN features ON volume_id = source_id;

    UPDATE slices SET z_mm = source.z_mm FROM pairs, slices source
    WHERE slices.volume_id = id AND (source.volume_id, source.slice_index) = (source_id, slices.slice_index)
"""


def ensure_full_database(bench: Bench, atlas_slices: int) -> str:
    """An atlas of `atlas_slices`, an archive of 30 times that, two evaluation runs and a job per volume."""

    def populate(url: str) -> None:
        database = Database(url)
        with database.transaction() as connection:
            _add_volumes(connection, count := 30 * atlas_slices // SLICES)
            connection.execute("SELECT refresh_profiles(ARRAY(SELECT id FROM new_volumes))")
        for first in range(0, count, 500):  # each job takes a lock until the commit
            with database.transaction() as connection:
                for number in range(first, min(first + 500, count)):
                    queue.enqueue_job(connection, "index", {"source": "scans", "path": f"/scans/{number}"})
        for _ in range(2):
            store_run(database, atlas_slices // RUN_SCAN_SLICES)
        database.close()

    return bench.ensure_database(
        f"site_{atlas_slices}", populate, template=ensure_atlas_database(bench, atlas_slices)
    )


def ensure_archive_database(bench: Bench, slices: int) -> str:
    """An archive beside the starter atlas, which takes far less time to build."""

    def populate(url: str) -> None:
        database = Database(url)
        with database.transaction() as connection:
            _add_volumes(connection, slices // SLICES)
        database.close()

    return bench.ensure_database(f"archive_{slices}", populate, template=bench.ensure_starter_database())


def ensure_review_database(bench: Bench, volume_count: int) -> str:
    """Each study has one frame of reference. The ranking reads no slices, so the volumes have few."""

    def populate(url: str) -> None:
        database = Database(url)
        with database.transaction() as connection:
            _add_volumes(connection, volume_count, slice_count=40)
            connection.execute(
                """UPDATE volumes SET frame_of_reference_uid = study_uid || '.1',
                       warnings = CASE WHEN random() < 0.1 THEN '{rival-count}' ELSE warnings END;
                   UPDATE organ_ends SET coverage = 'unsure' WHERE random() < 0.1;
                   SELECT refresh_profiles(ARRAY(SELECT id FROM new_volumes))"""
            )
        database.close()

    return bench.ensure_database(f"review_{volume_count}", populate, template=bench.ensure_starter_database())


def ensure_refit_database(bench: Bench, atlas_slices: int) -> str:
    """An atlas of `atlas_slices`, and an archive of the same size with copies of its features."""

    def populate(url: str) -> None:
        database = Database(url)
        with database.transaction() as connection:
            _add_volumes(connection, atlas_slices // SLICES)
            connection.execute(_COPY_FEATURES_SQL)
        database.close()

    return bench.ensure_database(
        f"refit_{atlas_slices}", populate, template=ensure_atlas_database(bench, atlas_slices)
    )


def _add_volumes(connection: Connection, count: int, slice_count: int = SLICES) -> None:
    connection.execute("SET LOCAL session_replication_role = replica")  # no triggers, no checks of keys
    connection.execute("SELECT setseed(0)")
    connection.execute(_INSERT_VOLUMES_SQL.format(count=count, slices=slice_count, organs=_ORGANS_SQL))
