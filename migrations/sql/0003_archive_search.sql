-- docs/find.md explains these. Functions name the schema, since callers have their own search path.

-- Spans --------------------------------------------------------------------------------------------

CREATE FUNCTION refresh_spans(volume_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    changed bigint;
BEGIN
    FOREACH changed IN ARRAY volume_ids LOOP
        DELETE FROM ctloc.spans WHERE volume_id = changed;
        INSERT INTO ctloc.spans
        WITH placed AS (
            SELECT slice_index, position, z_mm - lag(z_mm) OVER (ORDER BY slice_index) AS step_mm
            FROM ctloc.slices WHERE volume_id = changed AND position IS NOT NULL
        ), longest AS (  -- as in ctloc_db.prediction.spans; a test holds the two equal
            SELECT least(greatest(1.75 * percentile_cont(0.5) WITHIN GROUP (ORDER BY step_mm), 12), 25) AS mm
            FROM placed
        ), counted AS (
            SELECT *, count(*) FILTER (WHERE step_mm > longest.mm) OVER (ORDER BY slice_index) AS gaps_below
            FROM placed, longest
        )
        SELECT changed, min(slice_index), max(slice_index),
               numrange(round(min(position)::numeric, 9), round(max(position)::numeric, 9), '[]')
        FROM counted GROUP BY gaps_below;
    END LOOP;
END $$;

CREATE FUNCTION slices_changed() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM ctloc.refresh_spans(ARRAY(SELECT DISTINCT volume_id FROM changed_slices));
    RETURN NULL;
END $$;

CREATE TRIGGER spans_after_insert AFTER INSERT ON slices REFERENCING NEW TABLE AS changed_slices
    FOR EACH STATEMENT EXECUTE FUNCTION slices_changed();
CREATE TRIGGER spans_after_update AFTER UPDATE ON slices REFERENCING NEW TABLE AS changed_slices
    FOR EACH STATEMENT EXECUTE FUNCTION slices_changed();
CREATE TRIGGER spans_after_delete AFTER DELETE ON slices REFERENCING OLD TABLE AS changed_slices
    FOR EACH STATEMENT EXECUTE FUNCTION slices_changed();

SELECT refresh_spans(ARRAY(SELECT id FROM volumes));

-- Names --------------------------------------------------------------------------------------------

-- A test holds this equal to ctloc_db.anatomy.
CREATE VIEW levels AS
WITH landmark (name, height_mm) AS (
    VALUES
        ('vertex', 1700), ('c1', 1543), ('c2', 1525), ('c3', 1508), ('c4', 1493), ('c5', 1478),
        ('c6', 1464), ('c7', 1449), ('t1', 1433), ('lung_apex', 1425), ('t2', 1415), ('t3', 1396),
        ('t4', 1377), ('t5', 1356), ('carina', 1338), ('t6', 1334), ('t7', 1311), ('t8', 1287),
        ('t9', 1263), ('t10', 1238), ('t11', 1211), ('t12', 1182), ('l1', 1151), ('l2', 1119),
        ('l3', 1085), ('l4', 1051), ('iliac_crest', 1033), ('l5', 1020), ('femoral_head', 911),
        ('ischium', 829), ('ankle', 80), ('sole', 0)
), border (name, low_mm, high_mm) AS (
    VALUES
        ('head', 1525, 1700), ('neck', 1433, 1525), ('chest', 1225, 1433), ('abdomen', 1033, 1225),
        ('pelvis', 829, 1033), ('thigh', 515, 829), ('knee', 415, 515), ('leg', 100, 415),
        ('foot', 0, 100)
), joined (name, highest, lowest) AS (
    VALUES
        ('thorax', 'chest', 'chest'), ('headneck', 'head', 'neck'), ('neckchest', 'neck', 'chest'),
        ('neckchestabdomen', 'neck', 'abdomen'), ('neckchestabdpelv', 'neck', 'pelvis'),
        ('chestabdomen', 'chest', 'abdomen'), ('chestabdpelvis', 'chest', 'pelvis'),
        ('abdomenpelvis', 'abdomen', 'pelvis')
), region AS (
    SELECT *, least(25, (high_mm - low_mm) / 4.0) AS tolerance_mm FROM border
), level (name, kind, low_mm, high_mm, core_low_mm, core_high_mm) AS (
    SELECT name, 'landmark', height_mm, height_mm, height_mm, height_mm FROM landmark
    UNION ALL
    SELECT name, 'region', low_mm, high_mm, low_mm + tolerance_mm, high_mm - tolerance_mm FROM region
    UNION ALL
    SELECT joined.name, 'regions', low.low_mm, high.high_mm,
           low.low_mm + low.tolerance_mm, high.high_mm - high.tolerance_mm
    FROM joined JOIN region low ON low.name = lowest JOIN region high ON high.name = highest
)
SELECT name, kind, low_mm, high_mm,
       numrange(round(low_mm / 1700.0, 9), round(high_mm / 1700.0, 9), '[]') AS extent,
       numrange(round(core_low_mm / 1700.0, 9), round(core_high_mm / 1700.0, 9), '[]') AS core
FROM level;

-- Immutable, so that the planner sees the range and can judge how many volumes it will match.
CREATE FUNCTION body_range(given text, only_core boolean DEFAULT false) RETURNS numrange
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    one_end text;
    part numrange;
    whole numrange := 'empty';
BEGIN
    FOREACH one_end IN ARRAY regexp_split_to_array(lower(trim(given)), '\s*:\s*') LOOP
        IF one_end ~ '^(0|0?\.\d+|1(\.0*)?)$' THEN
            part := numrange(one_end::numeric, one_end::numeric, '[]');
        ELSE
            SELECT CASE WHEN only_core THEN core ELSE extent END INTO part
            FROM ctloc.levels WHERE name = replace(one_end, ' ', '_');
        END IF;
        IF part IS NULL THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'Unknown level ' || quote_literal(one_end),
                HINT = 'Give a position from 0 to 1, or a name from ctloc.levels.';
        END IF;
        whole := range_merge(whole, part);
    END LOOP;
    RETURN whole;
END $$;

-- Views --------------------------------------------------------------------------------------------

CREATE VIEW coverage AS
SELECT volume_id, first_slice, last_slice, extent
FROM spans WHERE EXISTS (SELECT FROM sources WHERE sources.volume_id = spans.volume_id);

CREATE VIEW slice_positions AS
SELECT volume_id, slice_index, z_mm, position, position * 1700 AS height_mm, low_mm, high_mm, instance_uid, frame
FROM slices;

CREATE VIEW archive AS
SELECT id AS volume_id, role, patient, study_uid, series_uid, body_part_examined, slice_count, extent,
       round(lower(extent) * 1700, 1) AS lowest_mm, round(upper(extent) * 1700, 1) AS highest_mm,
       ARRAY(
           SELECT name FROM levels
           WHERE kind = 'region' AND EXISTS (
               SELECT FROM spans WHERE volume_id = volumes.id
               AND (spans.extent && levels.core OR levels.extent @> (lower(spans.extent) + upper(spans.extent)) / 2)
           )
           ORDER BY low_mm DESC
       ) AS regions,
       reason
FROM volumes WHERE EXISTS (SELECT FROM sources WHERE volume_id = volumes.id);

-- A tag disagrees if the series has no slice in one of the regions that it names.
CREATE VIEW body_part_mismatches AS
WITH organ (term, region) AS (
    VALUES
        ('brain', 'head'), ('skull', 'head'), ('orbit', 'head'), ('face', 'head'), ('cspine', 'neck'),
        ('larynx', 'neck'), ('lung', 'chest'), ('heart', 'chest'), ('breast', 'chest'),
        ('mediastinum', 'chest'), ('tspine', 'chest'), ('liver', 'abdomen'), ('pancreas', 'abdomen'),
        ('kidney', 'abdomen'), ('spleen', 'abdomen'), ('stomach', 'abdomen'), ('adrenal', 'abdomen'),
        ('lspine', 'abdomen'), ('bladder', 'pelvis'), ('prostate', 'pelvis'), ('uterus', 'pelvis'),
        ('rectum', 'pelvis'), ('hip', 'pelvis'), ('femur', 'thigh'), ('calf', 'leg'), ('ankle', 'foot')
), promise AS MATERIALIZED (
    SELECT term, region, extent FROM organ JOIN levels ON name = region
    UNION ALL
    SELECT tag.name, part.name, part.extent
    FROM levels tag JOIN levels part ON part.kind = 'region' AND tag.extent @> part.extent
)
SELECT volume_id, series_uid, body_part_examined, missing, regions, lowest_mm, highest_mm
FROM archive JOIN (
    SELECT id AS volume_id, array_agg(region ORDER BY promise.extent DESC) AS missing
    FROM volumes JOIN promise ON term = regexp_replace(lower(body_part_examined), '[^a-z]', '', 'g')
    WHERE volumes.extent IS NOT NULL
      AND NOT EXISTS (SELECT FROM spans WHERE volume_id = volumes.id AND spans.extent && promise.extent)
    GROUP BY id
) AS broken USING (volume_id);

SELECT publish_view(name)
FROM unnest('{levels, coverage, slice_positions, archive, body_part_mismatches}'::regclass[]) AS name;

-- Searches, which read published views only, so that the read-only role can call them ---------------

CREATE TYPE match AS (
    volume_id bigint, first_slice integer, last_slice integer, first_z_mm float8, last_z_mm float8
);

-- From the first to the last slice in a range; the nearest slice if the range lies between two.
CREATE FUNCTION slices_in(volume bigint, wanted numrange) RETURNS SETOF match LANGUAGE sql STABLE AS $$
    (SELECT volume, min(slice_index), max(slice_index), min(z_mm), max(z_mm) FROM ctloc.slice_positions
     WHERE volume_id = volume  -- ranges are rounded to nine digits
       AND position BETWEEN lower(wanted)::float8 - 1e-9 AND upper(wanted)::float8 + 1e-9
     HAVING count(*) > 0)
    UNION ALL
    (SELECT volume, slice_index, slice_index, z_mm, z_mm FROM ctloc.slice_positions WHERE volume_id = volume
     ORDER BY abs(position - (lower(wanted) + upper(wanted))::float8 / 2), slice_index LIMIT 1)
    LIMIT 1
$$;

CREATE FUNCTION covering(given text) RETURNS SETOF match LANGUAGE sql STABLE AS $$
    SELECT found.*
    FROM (SELECT DISTINCT volume_id FROM ctloc.coverage WHERE extent @> ctloc.body_range(given, true)) AS hit,
         ctloc.slices_in(hit.volume_id, ctloc.body_range(given)) AS found
$$;

CREATE FUNCTION touching(given text) RETURNS SETOF match LANGUAGE sql STABLE AS $$
    SELECT found.*
    FROM (SELECT DISTINCT volume_id FROM ctloc.coverage WHERE extent && ctloc.body_range(given, true)) AS hit,
         ctloc.slices_in(hit.volume_id, ctloc.body_range(given)) AS found
$$;
