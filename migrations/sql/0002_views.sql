-- Views over evaluation runs; docs/analytics.md describes their columns.

CREATE VIEW run_settings AS
SELECT id AS run, created_at, method, model, model_version, settings, contexts, folds, training_steps,
       sweep, swept
FROM runs;

-- The parts of a run whose figures are never pooled.
CREATE VIEW run_parts AS
SELECT id AS run, context, apart FROM runs, unnest(contexts) AS context, unnest(ARRAY[false, true]) AS apart;

CREATE VIEW prediction_errors AS
SELECT p.run_id AS run, p.context, v.apart, p.scan, v.volume_id AS volume, v.name, v.fold, v.manufacturer,
       v.slice_thickness_mm, p.slice_index, p.z_mm, p.between_landmarks,
       (ARRAY['foot', 'leg', 'knee', 'thigh', 'pelvis', 'abdomen', 'chest', 'neck', 'head'])[
           1 + width_bucket(p.true_mm, '{100, 415, 515, 829, 1033, 1225, 1433, 1525}'::float8[])] AS region,
       p.true_mm, p.predicted_mm, p.low_mm, p.high_mm, p.reason,
       abs(p.predicted_mm - p.true_mm) AS error_mm,
       p.true_mm BETWEEN p.low_mm AND p.high_mm AS covered
FROM predictions p JOIN run_volumes v USING (run_id, scan);

CREATE VIEW prediction_neighbours AS
SELECT r.run_id AS run, r.context, r.scan, n.slice_index, n.rank, v.scan AS neighbour_scan,
       v.volume_id AS neighbour_volume, v.name AS neighbour_name, n.neighbour_slice, n.height_mm, n.distance
FROM run_votes r
CROSS JOIN unnest(r.slice_indices, r.ranks, r.voters, r.voter_slices, r.heights_mm, r.distances)
    AS n (slice_index, rank, voter, neighbour_slice, height_mm, distance)
JOIN run_volumes v ON (v.run_id, v.scan) = (r.run_id, n.voter);

CREATE VIEW worst_slices AS
SELECT e.*, (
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

CREATE VIEW run_comparison AS
SELECT part.run AS run_a, other.id AS run_b, part.context, part.apart, figures.*
FROM run_parts part, runs other, LATERAL (
    SELECT count(*) AS slices, avg(a.error_mm) AS mean_a_mm, avg(b.error_mm) AS mean_b_mm,
           avg((a.error_mm > 50)::int)::float8 AS over_50_mm_a,
           avg((b.error_mm > 50)::int)::float8 AS over_50_mm_b,
           avg((b.error_mm < a.error_mm)::int)::float8 AS b_better,
           avg((b.error_mm > a.error_mm)::int)::float8 AS b_worse
    FROM run_volumes va
    JOIN run_volumes vb USING (fingerprint)
    JOIN prediction_errors a ON (a.run, a.scan) = (va.run_id, va.scan)
    JOIN prediction_errors b ON (b.run, b.scan, b.context, b.slice_index)
                              = (vb.run_id, vb.scan, a.context, a.slice_index)
    WHERE (va.run_id, vb.run_id, a.context, va.apart) = (part.run, other.id, part.context, part.apart)
      AND a.error_mm IS NOT NULL AND b.error_mm IS NOT NULL
    HAVING count(*) > 0
) figures
WHERE other.id <> part.run;

-- A miscounted vertebra moves labels by about 30 mm, so a vote counts as wrong from 20 mm.
CREATE VIEW suspect_volumes AS
SELECT part.run, part.context, figures.* FROM run_parts part, LATERAL (
    SELECT v.scan, v.volume_id AS volume, v.name, coalesce(votes, 0) AS votes, wrong_votes, vote_offset_mm,
           own_error_mm, own_offset_mm
    FROM run_volumes v
    LEFT JOIN (
        SELECT n.neighbour_scan AS scan, count(*) AS votes,
               avg((abs(n.height_mm - e.true_mm) > 20)::int)::float8 AS wrong_votes,
               percentile_cont(0.5) WITHIN GROUP (ORDER BY n.height_mm - e.true_mm) AS vote_offset_mm
        FROM prediction_neighbours n JOIN prediction_errors e USING (run, context, scan, slice_index)
        WHERE (e.run, e.context) = (part.run, part.context) AND NOT e.apart GROUP BY 1
    ) as_voter USING (scan)
    LEFT JOIN (
        SELECT scan, percentile_cont(0.5) WITHIN GROUP (ORDER BY error_mm) AS own_error_mm,
               percentile_cont(0.5) WITHIN GROUP (ORDER BY true_mm - predicted_mm) AS own_offset_mm
        FROM prediction_errors e WHERE (e.run, e.context) = (part.run, part.context) AND NOT e.apart GROUP BY 1
    ) as_scored USING (scan)
    WHERE v.run_id = part.run AND (votes IS NOT NULL OR own_error_mm IS NOT NULL)
) figures
WHERE NOT part.apart;

CREATE VIEW atlas_coverage AS
SELECT 50 * band AS from_mm, 50 * band + 50 AS to_mm, count(DISTINCT patient) AS patients,
       count(volume_id) AS volumes, coalesce(sum(slices), 0)::bigint AS slices
FROM generate_series(0, 33) AS band
LEFT JOIN (
    SELECT least(floor(s.position * 34), 33) AS band, s.volume_id, v.patient, count(*) AS slices
    FROM slices s JOIN volumes v ON v.id = s.volume_id
    WHERE v.role = 'atlas' AND s.position IS NOT NULL GROUP BY 1, 2, 3
) labelled USING (band)
GROUP BY band;
