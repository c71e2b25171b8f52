-- Triggers keep the tables `spans` and `profiles` consistent with `slices`.

-- Splits at the same gaps as ctloc_db.prediction.gaps; a test compares the two.
CREATE OR REPLACE FUNCTION refresh_spans(volume_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    changed_id bigint;
BEGIN
    FOREACH changed_id IN ARRAY volume_ids LOOP
        DELETE FROM ctloc.spans WHERE volume_id = changed_id;
        INSERT INTO ctloc.spans
        WITH z_steps AS (
            SELECT slice_index, position, z_mm - lag(z_mm) OVER (ORDER BY slice_index) AS step_mm
            FROM ctloc.slices WHERE volume_id = changed_id AND position IS NOT NULL
        ), threshold (max_step_mm) AS (
            SELECT least(greatest(1.75 * percentile_cont(0.5) WITHIN GROUP (ORDER BY step_mm), 12), 25)
            FROM z_steps
        ), z_groups AS (
            SELECT *, count(*) FILTER (WHERE step_mm > max_step_mm) OVER (ORDER BY slice_index) AS z_gap_count
            FROM z_steps, threshold
        ), height_steps AS (
            SELECT *, 1700 * (position - lag(position) OVER (PARTITION BY z_gap_count ORDER BY position))
                      AS height_step_mm
            FROM z_groups
        ), height_groups AS (
            SELECT *, count(*) FILTER (WHERE height_step_mm > 50)
                      OVER (PARTITION BY z_gap_count ORDER BY position) AS height_gap_count
            FROM height_steps
        )
        SELECT changed_id, min(slice_index), max(slice_index),
               numrange(round(min(position)::numeric, 9), round(max(position)::numeric, 9), '[]')
        FROM height_groups GROUP BY z_gap_count, height_gap_count;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION slices_changed() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    volume_ids bigint[] := ARRAY(SELECT DISTINCT volume_id FROM changed_slices);
BEGIN
    PERFORM ctloc.refresh_spans(volume_ids), ctloc.refresh_profiles(volume_ids);
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER spans_after_insert AFTER INSERT ON slices REFERENCING NEW TABLE AS changed_slices
    FOR EACH STATEMENT EXECUTE FUNCTION slices_changed();
CREATE OR REPLACE TRIGGER spans_after_update AFTER UPDATE ON slices REFERENCING NEW TABLE AS changed_slices
    FOR EACH STATEMENT EXECUTE FUNCTION slices_changed();
CREATE OR REPLACE TRIGGER spans_after_delete AFTER DELETE ON slices REFERENCING OLD TABLE AS changed_slices
    FOR EACH STATEMENT EXECUTE FUNCTION slices_changed();

-- A migration runs before these definitions, so it invalidates a volume's spans by deleting them.
SELECT refresh_spans(ARRAY(SELECT id FROM volumes WHERE NOT EXISTS (SELECT FROM spans WHERE volume_id = id)));
