-- Views over evaluation runs. docs/analytics.md describes their columns.

CREATE OR REPLACE VIEW run_settings AS
SELECT id AS run, created_at, method, model, model_version, settings, contexts, folds, training_steps,
       sweep, swept
FROM runs;

-- The partitions of a run whose statistics are never pooled.
CREATE OR REPLACE VIEW run_parts AS
SELECT id AS run, context, apart FROM runs, unnest(contexts) AS context, unnest(ARRAY[false, true]) AS apart;

CREATE OR REPLACE VIEW prediction_errors AS
SELECT p.run_id AS run, p.context, v.apart, p.scan, v.volume_id AS volume, v.name, v.fold, v.manufacturer,
       v.slice_thickness_mm, p.slice_index, p.z_mm, p.between_landmarks,
       ({{region_names}}::text[])[1 + width_bucket(p.true_mm, {{region_borders_mm}}::float8[])] AS region,
       p.true_mm, p.predicted_mm, p.low_mm, p.high_mm, p.reason,
       abs(p.predicted_mm - p.true_mm) AS error_mm,
       p.true_mm BETWEEN p.low_mm AND p.high_mm AS covered,
       p.vertebra
FROM predictions p JOIN run_volumes v USING (run_id, scan);

-- One view for each grouping, all with the same statistics. A refused slice has no error, so it counts only in
-- the first two. LATERAL lets the index select each part's rows, which avoids sorting all predictions.
DO $$
DECLARE
    view_name text;
    group_keys text;
BEGIN
    FOR view_name, group_keys IN VALUES
        ('run_summary', NULL), ('error_by_region', 'region'), ('error_by_volume', 'scan, volume, name'),
        ('error_by_manufacturer', 'manufacturer'), ('error_by_thickness', 'slice_thickness_mm'),
        ('error_by_labelling', 'between_landmarks')
    LOOP
        EXECUTE format($view$
            CREATE OR REPLACE VIEW %I AS
            SELECT part.*, stats.* FROM run_parts part, LATERAL (
                SELECT %s count(*) AS slices,
                       1 - count(predicted_mm) / count(*)::float8 AS refused,
                       avg(error_mm) AS mean_mm,
                       stddev_pop(error_mm) AS sd_mm,
                       percentile_cont(0.5) WITHIN GROUP (ORDER BY error_mm) AS median_mm,
                       percentile_cont(0.95) WITHIN GROUP (ORDER BY error_mm) AS p95_mm,
                       avg((error_mm > 50)::int)::float8 AS over_50_mm,
                       avg(covered::int)::float8 AS coverage,
                       avg(high_mm - low_mm) AS interval_mm,
                       nullif(count(error_mm) FILTER (WHERE vertebra IS NOT NULL), 0) AS vertebrae,
                       avg(error_mm) FILTER (WHERE vertebra IS NOT NULL) AS vertebra_mean_mm,
                       avg((error_mm > 14)::int) FILTER (WHERE vertebra IS NOT NULL)::float8 AS vertebra_over_14_mm
                FROM prediction_errors e WHERE (e.run, e.context, e.apart) = (part.run, part.context, part.apart)
                GROUP BY %s HAVING count(*) > 0
            ) stats
        $view$, view_name, group_keys || ',', coalesce(group_keys, '()'));
        PERFORM publish_view(view_name::regclass);
    END LOOP;
END $$;

CREATE OR REPLACE VIEW prediction_neighbours AS
SELECT r.run_id AS run, r.context, r.scan, n.slice_index, n.rank, v.scan AS neighbour_scan,
       v.volume_id AS neighbour_volume, v.name AS neighbour_name, n.neighbour_slice, n.height_mm, n.distance
FROM run_votes r
CROSS JOIN unnest(r.slice_indices, r.ranks, r.voters, r.voter_slices, r.heights_mm, r.distances)
    AS n (slice_index, rank, voter, neighbour_slice, height_mm, distance)
JOIN run_volumes v ON (v.run_id, v.scan) = (r.run_id, n.voter);

CREATE OR REPLACE VIEW worst_slices AS
SELECT e.run, e.context, e.apart, scan, volume, name, fold, manufacturer, slice_thickness_mm, slice_index, z_mm,
       between_landmarks, region, true_mm, predicted_mm, low_mm, high_mm, reason, error_mm, covered, (
    SELECT coalesce(jsonb_agg(jsonb_build_object(
        'scan', neighbour_scan, 'volume', neighbour_volume, 'name', neighbour_name,
        'slice_index', neighbour_slice, 'height_mm', height_mm, 'distance', distance) ORDER BY rank), '[]')
    FROM prediction_neighbours n
    WHERE (n.run, n.context, n.scan, n.slice_index) = (e.run, e.context, e.scan, e.slice_index)
) AS neighbours
FROM run_parts part, LATERAL (
    SELECT * FROM prediction_errors e
    WHERE (e.run, e.context, e.apart) = (part.run, part.context, part.apart) AND error_mm IS NOT NULL
    ORDER BY error_mm DESC, scan, slice_index LIMIT 100
) e;

-- Errors within a patient are correlated, so the 95% interval of the difference treats patients as the
-- samples: it is the interval of a ratio of per-patient sums, with Student's t.
CREATE OR REPLACE VIEW run_comparison AS
SELECT part.run AS run_a, other.id AS run_b, part.context, part.apart, slices, mean_a_mm, mean_b_mm,
       over_50_mm_a, over_50_mm_b, b_better, b_worse, patients, difference_mm,
       difference_mm - margin_mm AS difference_low_mm, difference_mm + margin_mm AS difference_high_mm,
       CASE WHEN difference_mm + margin_mm < 0 THEN 'b is better'
            WHEN difference_mm - margin_mm > 0 THEN 'a is better'
            WHEN margin_mm IS NULL THEN 'too few patients' ELSE 'no clear difference' END AS verdict
FROM run_parts part, runs other, LATERAL (
    SELECT sum(slice_count)::bigint AS slices,
           sum(sum_a_mm) / sum(slice_count) AS mean_a_mm, sum(sum_b_mm) / sum(slice_count) AS mean_b_mm,
           sum(outliers_a)::float8 / sum(slice_count) AS over_50_mm_a,
           sum(outliers_b)::float8 / sum(slice_count) AS over_50_mm_b,
           sum(better_count)::float8 / sum(slice_count) AS b_better,
           sum(worse_count)::float8 / sum(slice_count) AS b_worse,
           count(*) AS patients, sum(sum_b_mm - sum_a_mm) / sum(slice_count) AS difference_mm,
           stddev_samp(sum_b_mm - sum_a_mm - slice_count * pooled_mm) * sqrt(count(*)) / sum(slice_count)
               AS standard_error_mm
    FROM (
        SELECT count(*) AS slice_count, sum(a.error_mm) AS sum_a_mm, sum(b.error_mm) AS sum_b_mm,
               sum((a.error_mm > 50)::int) AS outliers_a, sum((b.error_mm > 50)::int) AS outliers_b,
               sum((b.error_mm < a.error_mm)::int) AS better_count,
               sum((b.error_mm > a.error_mm)::int) AS worse_count,
               sum(sum(b.error_mm - a.error_mm)) OVER () / sum(count(*)) OVER () AS pooled_mm
        FROM run_volumes va
        JOIN run_volumes vb USING (fingerprint)
        JOIN prediction_errors a ON (a.run, a.scan) = (va.run_id, va.scan)
        JOIN prediction_errors b ON (b.run, b.scan, b.context, b.slice_index)
                                  = (vb.run_id, vb.scan, a.context, a.slice_index)
        WHERE (va.run_id, vb.run_id, a.context, va.apart) = (part.run, other.id, part.context, part.apart)
          AND a.error_mm IS NOT NULL AND b.error_mm IS NOT NULL
        GROUP BY va.patient
    ) AS patient_sums
    HAVING count(*) > 0
) AS stats, LATERAL (
    SELECT standard_error_mm * coalesce(
        (ARRAY[NULL, 12.706, 4.303, 3.182, 2.776, 2.571])[patients],
        1.96 + 2.37 / nullif(patients - 1, 0) + 3.4 / nullif(patients - 1, 0) ^ 2)
) AS confidence (margin_mm)
WHERE other.id <> part.run;

-- A misnumbered vertebra shifts labels by about 30 mm, so a vote counts as wrong from 20 mm.
CREATE OR REPLACE VIEW suspect_volumes AS
SELECT part.run, part.context, stats.* FROM run_parts part, LATERAL (
    SELECT v.scan, v.volume_id AS volume, v.name, coalesce(votes, 0) AS votes, wrong_votes, vote_offset_mm,
           own_error_mm, own_offset_mm
    FROM run_volumes v
    LEFT JOIN (
        SELECT n.neighbour_scan AS scan, count(*) AS votes,
               avg((abs(n.height_mm - e.true_mm) > 20)::int)::float8 AS wrong_votes,
               percentile_cont(0.5) WITHIN GROUP (ORDER BY n.height_mm - e.true_mm) AS vote_offset_mm
        FROM prediction_neighbours n JOIN prediction_errors e USING (run, context, scan, slice_index)
        WHERE (e.run, e.context) = (part.run, part.context) AND NOT e.apart GROUP BY 1
    ) vote_stats USING (scan)
    LEFT JOIN (
        SELECT scan, percentile_cont(0.5) WITHIN GROUP (ORDER BY error_mm) AS own_error_mm,
               percentile_cont(0.5) WITHIN GROUP (ORDER BY true_mm - predicted_mm) AS own_offset_mm
        FROM prediction_errors e WHERE (e.run, e.context) = (part.run, part.context) AND NOT e.apart GROUP BY 1
    ) error_stats USING (scan)
    WHERE v.run_id = part.run AND (votes IS NOT NULL OR own_error_mm IS NOT NULL)
) stats
WHERE NOT part.apart;

CREATE OR REPLACE VIEW atlas_coverage AS
SELECT 50 * band AS from_mm, 50 * band + 50 AS to_mm, count(DISTINCT patient) AS patients,
       count(volume_id) AS volumes, coalesce(sum(slices), 0)::bigint AS slices
FROM generate_series(0, 33) AS band
LEFT JOIN (
    SELECT least(floor(s.position * 34), 33) AS band, s.volume_id, v.patient, count(*) AS slices
    FROM slices s JOIN volumes v ON v.id = s.volume_id
    WHERE v.role = 'atlas' AND v.model_id IS NULL AND s.position IS NOT NULL GROUP BY 1, 2, 3
) slice_counts USING (band)
GROUP BY band;

CREATE OR REPLACE VIEW organ_errors AS
SELECT run_id AS run, context, apart, scan, volume_id AS volume, name, first_slice, organ, truth, verdict,
       true_low_z_mm, true_high_z_mm, low_z_mm, high_z_mm,
       abs(low_z_mm - true_low_z_mm) AS low_error_mm,
       abs(high_z_mm - true_high_z_mm) AS high_error_mm,
       abs(low_z_mm - true_low_z_mm) <= low_half_interval_mm AS low_covered,
       abs(high_z_mm - true_high_z_mm) <= high_half_interval_mm AS high_covered
FROM run_organs JOIN run_volumes USING (run_id, scan);

CREATE OR REPLACE VIEW organ_summary AS
SELECT run, context, apart, coalesce(organ, 'all') AS organ, count(error_mm) AS ends,
       avg(error_mm) AS mean_mm, avg(low_error_mm) AS low_end_mm, avg(high_error_mm) AS high_end_mm,
       avg(covered::int)::float8 AS coverage,
       count(*) FILTER (WHERE truth = 'whole') / 2 AS whole,
       avg(predicted_whole) FILTER (WHERE truth = 'whole') AS whole_called_whole,
       count(*) FILTER (WHERE truth = 'partial') / 2 AS partial,
       avg(predicted_whole) FILTER (WHERE truth = 'partial') AS partial_called_whole,
       avg(predicted_unsure) FILTER (WHERE truth <> 'absent') AS unsure,
       avg((verdict IS NULL)::int) FILTER (WHERE truth <> 'absent')::float8 AS missed,
       avg((verdict IS NOT NULL)::int) FILTER (WHERE truth = 'absent')::float8 AS absent_found
FROM organ_errors,
     -- A row for each end, so that each case counts twice.
     LATERAL (VALUES (low_error_mm, low_covered), (high_error_mm, high_covered)) ends (error_mm, covered),
     LATERAL (SELECT (verdict IS NOT DISTINCT FROM 'whole')::int::float8 AS predicted_whole,
                     (verdict IS NOT DISTINCT FROM 'unsure')::int::float8 AS predicted_unsure) indicators
GROUP BY run, context, apart, ROLLUP (organ);

CREATE OR REPLACE VIEW phase_predictions AS
SELECT run_id AS run, apart, scan, volume_id AS volume, name, true_phase, predicted_phase
FROM run_volumes WHERE true_phase IS NOT NULL;

CREATE OR REPLACE VIEW phase_confusion AS
SELECT run, apart, true_phase, predicted_phase, count(*) AS volumes FROM phase_predictions
GROUP BY run, apart, true_phase, predicted_phase;

SELECT publish_view(name) FROM unnest('{
    run_settings, prediction_errors, prediction_neighbours, worst_slices, run_comparison, suspect_volumes,
    atlas_coverage, organ_errors, organ_summary, phase_predictions, phase_confusion
}'::regclass[]) AS name;
