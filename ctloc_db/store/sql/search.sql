-- These functions read published views only, so that the read-only role can call them.

-- The first and last slice in `wanted`, or the nearest slice if that range lies between two.
CREATE OR REPLACE FUNCTION slices_in(volume bigint, wanted numrange) RETURNS SETOF match LANGUAGE sql STABLE AS $$
    (SELECT volume, min(slice_index), max(slice_index), min(z_mm), max(z_mm) FROM ctloc.slice_positions
     WHERE volume_id = volume  -- ranges are rounded to nine digits
       AND position BETWEEN lower(wanted)::float8 - 1e-9 AND upper(wanted)::float8 + 1e-9
     HAVING count(*) > 0)
    UNION ALL
    (SELECT volume, slice_index, slice_index, z_mm, z_mm FROM ctloc.slice_positions WHERE volume_id = volume
     ORDER BY abs(position - (lower(wanted) + upper(wanted))::float8 / 2), slice_index LIMIT 1)
    LIMIT 1
$$;

-- Also includes the slices of the organs in `names`. With an empty range and no such organ it matches the
-- entire volume. The bounds are cast to float8 once, since a cast for each slice would dominate a search.
CREATE OR REPLACE FUNCTION slices_in(volume bigint, wanted numrange, names text[]) RETURNS SETOF match
LANGUAGE sql STABLE AS $$
    SELECT slice_range.*
    FROM (  -- ranges are rounded to nine digits
        SELECT lower(wanted)::float8 - 1e-9 AS min_position, upper(wanted)::float8 + 1e-9 AS max_position,
               (lower(wanted) + upper(wanted))::float8 / 2 AS mid_position, min(low_z_mm) - 1e-6 AS min_z_mm,
               max(high_z_mm) + 1e-6 AS max_z_mm, avg(low_z_mm) AS target_z_mm,
               isempty(wanted) AND count(*) = 0 AS is_unbounded
        FROM ctloc.organs WHERE volume_id = volume AND organ = ANY(names)
    ) AS bounds, LATERAL (
        WITH inside AS NOT MATERIALIZED (  -- scanned from both ends, which skips the slices between them
            SELECT slice_index, z_mm FROM ctloc.slice_positions
            WHERE volume_id = volume
              AND (position BETWEEN min_position AND max_position OR z_mm BETWEEN min_z_mm AND max_z_mm OR is_unbounded)
              -- A single level needs only the nearest slice.
              AND (max_position - min_position > 1e-8 OR min_z_mm IS NOT NULL OR is_unbounded))
        SELECT volume, a.slice_index, b.slice_index, a.z_mm, b.z_mm
        FROM (SELECT * FROM inside ORDER BY slice_index LIMIT 1) AS a,
             (SELECT * FROM inside ORDER BY slice_index DESC LIMIT 1) AS b
        UNION ALL
        (SELECT volume, slice_index, slice_index, z_mm, z_mm FROM ctloc.slice_positions WHERE volume_id = volume
         ORDER BY abs(position - mid_position), abs(z_mm - target_z_mm), slice_index LIMIT 1)
        LIMIT 1
    ) AS slice_range
$$;

CREATE OR REPLACE FUNCTION covering(given text) RETURNS SETOF match LANGUAGE sql STABLE AS $$
    SELECT slice_range.*
    FROM (
        SELECT DISTINCT volume_id FROM ctloc.coverage AS span
        WHERE extent @> ctloc.body_range(given, true)
          AND (ctloc.named_organs(given) = '{}' OR ctloc.named_organs(given) <@ ARRAY(
              SELECT organ FROM ctloc.organs WHERE volume_id = span.volume_id AND coverage = 'whole'))
          AND NOT EXISTS (
              SELECT FROM ctloc.organs WHERE volume_id = span.volume_id
              AND (coverage = 'partial' OR coverage = 'unsure' AND organ = ANY({{span_organs}}))
              AND organ = ANY(ctloc.regions_organs(given)))
    ) AS matches, ctloc.slices_in(
        matches.volume_id, ctloc.body_range(given), ctloc.named_organs(given) || ctloc.regions_organs(given)
    ) AS slice_range
$$;

CREATE OR REPLACE FUNCTION touching(given text) RETURNS SETOF match LANGUAGE sql STABLE AS $$
    SELECT slice_range.*
    FROM (
        SELECT volume_id FROM ctloc.coverage WHERE extent && ctloc.body_range(given, true)
        UNION SELECT volume_id FROM ctloc.organs WHERE organ = ANY(ctloc.named_organs(given))
    ) AS matches, ctloc.slices_in(
        matches.volume_id, ctloc.body_range(given), ctloc.named_organs(given) || ctloc.regions_organs(given)
    ) AS slice_range
$$;

-- `overlap_mm` is measured on the standard body, since SQL cannot align two volumes.
CREATE OR REPLACE FUNCTION priors(volume bigint, later boolean)
RETURNS TABLE (volume_id bigint, study_date date, overlap_mm numeric) LANGUAGE sql STABLE AS $$
    SELECT prior.volume_id, prior.study_date,
           round(sum(upper(a.extent * b.extent) - lower(a.extent * b.extent)) * 1700, 1)
    FROM ctloc.series scan JOIN ctloc.series prior USING (patient)
    JOIN ctloc.coverage a ON a.volume_id = scan.volume_id
    JOIN ctloc.coverage b ON b.volume_id = prior.volume_id AND a.extent && b.extent
    WHERE scan.volume_id = volume AND (prior.study_uid = scan.study_uid) IS NOT TRUE
      AND ((prior.study_date, prior.study_time) < (scan.study_date, scan.study_time)
           OR (later AND (prior.study_date, prior.study_time) > (scan.study_date, scan.study_time)))
    GROUP BY 1, 2, prior.study_time, prior.phase, scan.phase
    ORDER BY 2 DESC, prior.study_time DESC NULLS LAST,
             CASE WHEN scan.phase <> 'unknown' THEN ctloc.rank_phase(prior.phase, scan.phase) END, 1
$$;

CREATE OR REPLACE FUNCTION priors(volume bigint)
RETURNS TABLE (volume_id bigint, study_date date, overlap_mm numeric) LANGUAGE sql STABLE AS $$
    SELECT * FROM ctloc.priors(volume, false)
$$;
