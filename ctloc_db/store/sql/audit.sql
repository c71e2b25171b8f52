-- Compares each volume's extent with its BodyPartExamined or an expected range. docs/audit.md states the rules.

-- For each term: the regions that it names, and the range or organ that it requires.
CREATE OR REPLACE VIEW body_part_terms AS
WITH body_part AS MATERIALIZED (  -- each range is parsed once for all of its terms
    SELECT *, body_range(named_range) AS extent, (named_organs(needed_range))[1] AS organ,
           nullif(body_range(needed_range), 'empty') AS needed
    FROM (VALUES {{body_part_rows}}) AS part (terms, named_range, needed_range, needs_all_regions, may_be_arm)
)
SELECT regexp_replace(term, '\d', '', 'g') AS term, extent, regions, coalesce(needed, extent) AS needed, organ, organs,
       needs_all_regions, may_be_arm, coalesce(needed_range, named_range) AS expected,
       needed_range IS NULL AND regions && '{abdomen, pelvis}' AS extends_to_abdomen_pelvis
FROM body_part, LATERAL (
    SELECT ARRAY(SELECT name FROM levels WHERE kind = 'region' AND body_part.extent @> extent ORDER BY low_mm DESC),
           regions_organs(CASE WHEN needed IS NULL THEN named_range ELSE needed_range END)
    OFFSET 0
) AS lookup (regions, organs), unnest(string_to_array(terms, ' ')) AS term;

CREATE OR REPLACE VIEW body_part_checks AS
WITH terms AS MATERIALIZED (SELECT * FROM body_part_terms),
region AS MATERIALIZED (SELECT name, extent, upper(extent) - lower(extent) AS size FROM levels WHERE kind = 'region'),
candidates AS MATERIALIZED (SELECT name, extent FROM levels WHERE kind IN ('region', 'regions') AND name <> 'thorax')
SELECT id AS volume_id, suggested, CASE WHEN is_judged THEN missing END AS missing,
       CASE WHEN is_extended THEN range_merge(terms.needed, body_range('abdomenpelvis')) ELSE terms.needed END AS needed,
       terms.organ, CASE WHEN is_extended THEN terms.organs || regions_organs('abdomen') ELSE terms.organs END AS organs,
       is_judged AS judged,
       is_judged AND term <> lower(suggested) AND (NOT is_shown OR extra_region_count >= 2 OR has_extra_trunk_region)
           AS mismatch,
       CASE WHEN is_extended THEN concat_ws(':',
                CASE WHEN 'abdomen' = ANY(terms.regions) THEN terms.regions[1] ELSE 'abdomen' END,
                CASE WHEN 'pelvis' = ANY(terms.regions) THEN terms.regions[cardinality(terms.regions)] ELSE 'pelvis' END)
            ELSE terms.expected END AS expected
FROM volumes
LEFT JOIN terms ON term = regexp_replace(lower(body_part_examined), '[^a-z]', '', 'g')
CROSS JOIN LATERAL (
    SELECT array_agg(name) FILTER (WHERE is_covered OR overlap >= 0.75 * max_overlap) AS confirmed_regions,
           count(*) FILTER (WHERE is_covered AND is_extra) AS extra_region_count,
           -- The pelvis is usually scanned with the abdomen or the thighs, under either name.
           count(*) FILTER (WHERE is_extra AND overlap >= 0.9 * size AND CASE name
               WHEN 'chest' THEN true WHEN 'abdomen' THEN 'pelvis' <> ALL (terms.regions)
               WHEN 'pelvis' THEN NOT terms.regions && '{abdomen, thigh}' END) > 0 AS has_extra_trunk_region,
           extends_to_abdomen_pelvis AND count(*) FILTER (WHERE is_covered AND name IN ('abdomen', 'pelvis')) = 2
               AS is_extended,
           range_merge(range_agg(extent) FILTER (WHERE is_covered OR overlap = max_overlap)) AS main_extent
    FROM (
        SELECT *, overlap >= 0.7 * size OR (is_liver_scan AND name = 'abdomen') AS is_covered,
               max(overlap) FILTER (WHERE NOT is_liver_scan) OVER () AS max_overlap,
               name <> ALL (terms.regions) AND NOT terms.needed @> extent AS is_extra
        FROM (  -- a high liver overlaps the chest region, which does not make the volume a chest scan
            SELECT count(*) = 2 FROM organ_ends
            WHERE volume_id = id AND (organ, coverage) IN (('liver', 'whole'), ('lungs', 'partial'))
        ) AS organs (is_liver_scan), region, LATERAL (
            SELECT sum(upper(spans.extent * region.extent) - lower(spans.extent * region.extent)) AS overlap
            FROM spans WHERE volume_id = id AND spans.extent && region.extent
        ) AS intersection
    ) AS region_overlaps
) AS region_summary
CROSS JOIN LATERAL (
    SELECT CASE WHEN main_extent @> numrange(0.5, 0.9) THEN 'WHOLEBODY' ELSE coalesce(  -- from the pelvis to the head
               (SELECT upper(name) FROM candidates WHERE extent = main_extent),
               CASE WHEN upper(main_extent) < 0.5 THEN 'EXTREMITY' END,
               (SELECT upper(name) FROM candidates WHERE main_extent @> extent
                ORDER BY upper(extent) - lower(extent) DESC LIMIT 1)
           ) END AS suggested,
           CASE WHEN needs_all_regions THEN terms.regions <@ confirmed_regions
                ELSE terms.regions && confirmed_regions END AS is_shown
    OFFSET 0
) AS classification
CROSS JOIN LATERAL (
    SELECT ARRAY(SELECT name FROM unnest(terms.regions) AS name WHERE NOT is_shown AND name <> ALL (confirmed_regions))
               AS missing,
           -- An arm is ruled out only above the legs, by a view of the whole body's width or of whole lungs.
           term IS NOT NULL AND main_extent IS NOT NULL AND (
               is_shown OR NOT may_be_arm OR (upper(main_extent) >= 0.5 AND (small_view IS NOT TRUE OR EXISTS (
                   SELECT FROM organ_ends WHERE volume_id = id AND (organ, coverage) = ('lungs', 'whole'))))
           ) AS is_judged
    OFFSET 0
) AS verdict;

-- How far a volume extends past a range and the organs in `names`, in the patient's own mm.
CREATE OR REPLACE FUNCTION measure_excess(volume bigint, needed numrange, names text[])
RETURNS TABLE (above_mm float8, below_mm float8, is_inverted boolean) LANGUAGE sql STABLE AS $$
    SELECT round((CASE WHEN is_inverted THEN low_excess_mm ELSE high_excess_mm END)::numeric, 1)::float8,
           round((CASE WHEN is_inverted THEN high_excess_mm ELSE low_excess_mm END)::numeric, 1)::float8, is_inverted
    FROM (
        SELECT greatest(high.z_mm - last_z_mm, 0) AS high_excess_mm, greatest(first_z_mm - low.z_mm, 0) AS low_excess_mm,
               high.position < low.position AS is_inverted
        FROM ctloc.slices_in(volume, needed, names),
             (SELECT * FROM ctloc.slice_positions WHERE volume_id = volume AND position IS NOT NULL
              ORDER BY slice_index LIMIT 1) AS low,
             (SELECT * FROM ctloc.slice_positions WHERE volume_id = volume AND position IS NOT NULL
              ORDER BY slice_index DESC LIMIT 1) AS high
    ) AS excess
$$;

CREATE OR REPLACE VIEW audit AS
SELECT volume_id, series_uid, body_part_examined, suggested, mismatch, judged, missing, above_mm, below_mm, expected
FROM archive JOIN body_part_checks USING (volume_id)
LEFT JOIN LATERAL (
    SELECT above_mm, below_mm
    FROM (SELECT EXISTS (SELECT FROM organ_ends WHERE volume_id = archive.volume_id AND organ = body_part_checks.organ))
             AS detection (has_organ),
         LATERAL (SELECT CASE WHEN has_organ THEN 'empty' ELSE needed END,
                         CASE WHEN has_organ THEN ARRAY[organ] ELSE organs END OFFSET 0) AS request (extent, names),
         measure_excess(archive.volume_id, request.extent, names)
    WHERE judged AND archive.extent && needed
    OFFSET 0
) AS excess ON true;

CREATE OR REPLACE VIEW body_part_mismatches AS
SELECT volume_id, series_uid, body_part_examined, missing, regions, lowest_mm, highest_mm
FROM archive JOIN body_part_checks USING (volume_id) WHERE mismatch;

-- The median position of each organ's ends in the atlas.
CREATE OR REPLACE VIEW typical_organs AS
SELECT organ, percentile_cont(0.5) WITHIN GROUP (ORDER BY position) FILTER (WHERE NOT is_high) AS low_position,
       percentile_cont(0.5) WITHIN GROUP (ORDER BY position) FILTER (WHERE is_high) AS high_position
FROM organ_labels, LATERAL (VALUES (false, low_z_mm), (true, high_z_mm)) AS organ_end (is_high, end_z_mm), LATERAL (
    SELECT position FROM slices WHERE volume_id = organ_labels.volume_id AND end_z_mm IS NOT NULL
    ORDER BY abs(z_mm - end_z_mm) LIMIT 1
) AS nearest
GROUP BY organ;

-- Over-scanning and under-scanning of each volume. `complete` is true for the volumes of `covering(given)`.
CREATE OR REPLACE FUNCTION audit_against(given text) RETURNS TABLE (
    volume_id bigint, complete boolean, above_mm float8, below_mm float8, missing_above_mm float8, missing_below_mm float8
) LANGUAGE sql STABLE AS $$
    WITH request AS MATERIALIZED (
        SELECT ctloc.body_range(given) AS needed, ctloc.body_range(given, true) AS core,
               ctloc.named_organs(given) AS named, ctloc.regions_organs(given) AS implied
    ), requested_organs AS MATERIALIZED (
        SELECT organ, organ = ANY(named) AS is_named, low_position, high_position
        FROM request, unnest(named || implied) AS organ LEFT JOIN (
            SELECT * FROM ctloc.typical_organs
            WHERE organ = ANY(ctloc.named_organs(given) || ctloc.regions_organs(given))
        ) AS typical USING (organ)
    )
    SELECT archive.volume_id,
           CASE WHEN is_examined THEN is_whole AND EXISTS (
               SELECT FROM ctloc.coverage WHERE volume_id = archive.volume_id AND extent @> core) END,
           above_mm, below_mm, missing_above_mm, missing_below_mm
    FROM ctloc.archive CROSS JOIN request CROSS JOIN LATERAL (
        SELECT archive.extent IS NOT NULL AND named <@ coalesce(organs_sought, '{}') AS is_examined,
               archive.extent && needed OR count(coverage) FILTER (WHERE is_named) > 0 AS is_touched,
               CASE WHEN bool_or(coverage = 'partial' OR (is_named AND coverage IS NULL)) THEN false
                    WHEN bool_or(coverage = 'unsure' AND (is_named OR requested.organ = ANY({{span_organs}}))) THEN NULL
                    ELSE true END AS is_whole
        FROM requested_organs AS requested
        LEFT JOIN ctloc.organs AS found ON (found.volume_id, found.organ) = (archive.volume_id, requested.organ)
    ) AS summary LEFT JOIN LATERAL (
        -- The part of an organ outside the scan is estimated from the atlas. It is unknown if that estimate is 0.
        SELECT above_mm, below_mm,
               nullif(round((1700 * greatest(upper(core) - upper(archive.extent), top - upper(archive.extent), 0))::numeric, 1),
                      CASE WHEN is_top_cut THEN 0 END)::float8 AS missing_above_mm,
               nullif(round((1700 * greatest(lower(archive.extent) - lower(core), lower(archive.extent) - bottom, 0))::numeric, 1),
                      CASE WHEN is_bottom_cut THEN 0 END)::float8 AS missing_below_mm
        FROM ctloc.measure_excess(archive.volume_id, needed, named || implied), LATERAL (
            SELECT max(high_position) FILTER (WHERE top_cut IS NOT FALSE) AS top, bool_or(top_cut) AS is_top_cut,
                   min(low_position) FILTER (WHERE bottom_cut IS NOT FALSE) AS bottom, bool_or(bottom_cut) AS is_bottom_cut
            FROM requested_organs AS requested
            LEFT JOIN ctloc.organs AS found ON (found.volume_id, found.organ) = (archive.volume_id, requested.organ),
            LATERAL (SELECT CASE WHEN is_inverted THEN low_cut ELSE high_cut END AS top_cut,
                            CASE WHEN is_inverted THEN high_cut ELSE low_cut END AS bottom_cut) AS ends
            WHERE coverage = 'partial' OR (is_named AND coverage IS NULL)
        ) AS incomplete_organs
        WHERE is_examined AND is_touched
        OFFSET 0
    ) AS lengths ON true
$$;

SELECT publish_view('audit'), publish_view('body_part_mismatches'), publish_view('typical_organs');
