-- Ranks volumes by doubt, and measures errors by corrections. docs/review.md describes these views.

-- The divisors are the median half intervals on held-out scans: in the legs, in the pelvis and above.
CREATE OR REPLACE FUNCTION refresh_profiles(volume_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    changed_id bigint;
BEGIN
    FOREACH changed_id IN ARRAY volume_ids LOOP
        DELETE FROM ctloc.profiles WHERE volume_id = changed_id;
        INSERT INTO ctloc.profiles
        WITH steps AS (
            SELECT floor(z_mm / 20)::bigint AS step, avg(position * 1700 - z_mm) AS offset_mm,
                   avg((high_mm - low_mm) / 2 / (ARRAY[29, 16, 6])[
                       1 + width_bucket(position * 1700, '{800, 990}'::float8[])]) AS interval_ratio
            FROM ctloc.slices WHERE volume_id = changed_id AND position IS NOT NULL GROUP BY 1
        )
        SELECT changed_id, min(step), array_agg(offset_mm ORDER BY step), avg(interval_ratio)
        FROM (SELECT generate_series(min(step), least(max(step), min(step) + 200)) FROM steps) AS grid (step)
        LEFT JOIN steps USING (step) HAVING count(*) > 0;
    END LOOP;
END $$;

SELECT refresh_profiles(ARRAY(
    SELECT id FROM volumes WHERE extent IS NOT NULL AND NOT EXISTS (SELECT FROM profiles WHERE volume_id = id)));

-- Each pair once, with the largest difference in height at 1/6, 1/2 and 5/6 of their overlap.
CREATE OR REPLACE VIEW disagreements AS
WITH profile AS MATERIALIZED (
    SELECT volume_id, hashtextextended(patient || study_uid || frame_of_reference_uid, 0) AS frame_key,
           first_step, first_step + cardinality(offsets_mm) AS end_step, offsets_mm
    FROM profiles JOIN volumes ON id = volume_id WHERE study_uid IS NOT NULL AND frame_of_reference_uid IS NOT NULL
)
SELECT volume_id, other_volume_id, greatest(
           abs(a_mm[a_start + length / 6] - b_mm[b_start + length / 6]),
           abs(a_mm[a_start + length / 2] - b_mm[b_start + length / 2]),
           abs(a_mm[a_start + 5 * length / 6] - b_mm[b_start + 5 * length / 6])
       ) AS disagreement_mm
FROM (
    SELECT a.volume_id, b.volume_id AS other_volume_id, a.offsets_mm AS a_mm, b.offsets_mm AS b_mm,
           (1 + greatest(b.first_step - a.first_step, 0))::int AS a_start,
           (1 + greatest(a.first_step - b.first_step, 0))::int AS b_start,
           (least(a.end_step, b.end_step) - greatest(a.first_step, b.first_step))::int AS length
    FROM profile a JOIN profile b USING (frame_key)
    WHERE a.volume_id < b.volume_id AND a.first_step < b.end_step AND b.first_step < a.end_step
    OFFSET 0
) AS pairs OFFSET 0;

-- `conflict` is a mean over the other volumes, so that the outlier among three ranks above the two that agree.
CREATE OR REPLACE VIEW doubts AS
SELECT id AS volume_id,
       coalesce(6 * conflict * conflict, 0) + coalesce(ln(1 + interval_ratio), 2)
       + 2 * (warnings && '{rival-count, spacing-corrected}')::int
       + 1.5 * (warnings && '{rotation-corrected, upside-down}')::int
       + 0.5 * (warnings && '{out-of-order, no-orientation, conflicting-orientation}')::int AS doubt,
       array_remove(ARRAY[
           CASE WHEN disagreement_mm > 10 THEN 'disagreement' END, CASE WHEN extent IS NULL THEN 'not-located' END,
           CASE WHEN interval_ratio > 1.5 THEN 'wide-interval' END
       ] || warnings, NULL) AS reasons,
       disagreement_mm
FROM volumes LEFT JOIN profiles ON volume_id = id
LEFT JOIN (
    SELECT unnest(ARRAY[volume_id, other_volume_id]) AS id, max(disagreement_mm) AS disagreement_mm,
           avg(least(greatest(disagreement_mm - 6, 0) / 14, 1)) AS conflict
    FROM disagreements GROUP BY 1
) AS conflicts USING (id)
WHERE role = 'archive' AND id NOT IN (SELECT volume_id FROM corrections WHERE accepted OR landmarks <> '{}');

CREATE OR REPLACE VIEW reviews AS
SELECT volume_id, manufacturer, model, reviewed_at,
       CASE WHEN (landmarks <> '{}' AND carried_from IS NULL) OR organs <> '{}' OR corrections.phase IS NOT NULL
            THEN 'corrected' WHEN carried_from IS NOT NULL THEN 'carried' ELSE 'accepted' END AS outcome,
       carried_from, landmarks, organs, corrections.phase
FROM corrections JOIN volumes ON id = volume_id;

-- A null in `manufacturer` or `model` stands for all.
CREATE OR REPLACE VIEW review_summary AS
SELECT manufacturer, model, count(*) AS reviewed, count(*) FILTER (WHERE outcome = 'accepted') AS accepted,
       round(avg((outcome = 'accepted')::int), 3) AS accepted_share
FROM (SELECT coalesce(manufacturer, 'unknown') AS manufacturer, model, outcome FROM reviews) AS reviews
WHERE outcome <> 'carried' GROUP BY CUBE (manufacturer, model);

CREATE OR REPLACE VIEW correction_errors AS
SELECT volume_id, manufacturer, model, kind, prediction.name, predicted_mm, corrected_mm,
       predicted_mm - corrected_mm AS error_mm, predicted_phase
FROM corrected_predictions AS prediction JOIN volumes ON id = volume_id;

-- A null in `name` or `manufacturer` stands for all.
CREATE OR REPLACE VIEW correction_summary AS
SELECT model, kind, name, manufacturer, count(*) AS corrections, round(avg(error_mm)::numeric, 1) AS bias_mm,
       round(avg(abs(error_mm))::numeric, 1) AS mean_error_mm, round(max(abs(error_mm))::numeric, 1) AS max_error_mm
FROM (SELECT model, kind, name, coalesce(manufacturer, 'unknown') AS manufacturer, error_mm FROM correction_errors) AS errors
GROUP BY model, kind, CUBE (name, manufacturer);

SELECT publish_view(name) FROM unnest(
    '{disagreements, doubts, reviews, review_summary, correction_errors, correction_summary}'::regclass[]) AS name;
