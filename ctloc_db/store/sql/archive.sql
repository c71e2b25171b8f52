-- The searchable volumes, which are those with a located copy. docs/find.md describes these views.

CREATE OR REPLACE VIEW levels AS
SELECT name, kind, low_mm::integer, high_mm::integer,
       numrange(round(low_mm / 1700.0, 9), round(high_mm / 1700.0, 9), '[]') AS extent,
       numrange(round(core_low_mm / 1700.0, 9), round(core_high_mm / 1700.0, 9), '[]') AS core
FROM (VALUES {{level_rows}}) AS level (name, kind, low_mm, high_mm, core_low_mm, core_high_mm);

CREATE OR REPLACE VIEW coverage AS
SELECT volume_id, first_slice, last_slice, extent FROM spans
WHERE EXISTS (SELECT FROM copies WHERE copies.volume_id = spans.volume_id AND location IS NOT NULL);

CREATE OR REPLACE VIEW slice_positions AS
SELECT volume_id, slice_index, z_mm, position, position * 1700 AS height_mm, low_mm, high_mm, instance_uid, frame
FROM slices;

CREATE OR REPLACE VIEW organs AS
SELECT volume_id, organ, coverage, low_z_mm, high_z_mm, low_half_interval_mm, high_half_interval_mm, low_cut,
       high_cut
FROM organ_ends
WHERE EXISTS (SELECT FROM copies WHERE copies.volume_id = organ_ends.volume_id AND location IS NOT NULL);

CREATE OR REPLACE VIEW archive AS
SELECT id AS volume_id, role, patient, study_uid, series_uid, body_part_examined, slice_count, extent,
       round(lower(extent) * 1700, 1) AS lowest_mm, round(upper(extent) * 1700, 1) AS highest_mm,
       ARRAY(
           WITH region AS MATERIALIZED (SELECT * FROM levels WHERE kind = 'region')  -- once for all volumes
           SELECT name FROM region WHERE EXISTS (
               SELECT FROM spans WHERE volume_id = volumes.id
               AND (spans.extent && region.core OR region.extent @> (lower(spans.extent) + upper(spans.extent)) / 2)
           )
           ORDER BY low_mm DESC
       ) AS regions,
       reason, small_view, organs_sought, coalesce(phase, 'unknown') AS phase, aorta_hu, liver_hu, warnings, corrected
FROM volumes WHERE EXISTS (SELECT FROM copies WHERE volume_id = volumes.id AND location IS NOT NULL);

-- The alternatives match generic keywords, Siemens kernels from 50 up, Canon's bone and lung kernels,
-- and Philips' letter codes.
CREATE OR REPLACE FUNCTION is_sharp(kernel text) RETURNS boolean LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT kernel ~* 'bone|lung|edge|sharp|^[bhiju][a-z]?[5-9]\d|^fc[358]\d|^(d|e|l|y[a-f])$'
$$;

-- Whether `phase` is `expected`, where 'enhanced' includes every phase with contrast.
CREATE OR REPLACE FUNCTION has_phase(phase text, expected text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(phase, 'unknown') = expected OR expected = 'enhanced' AND coalesce(phase, '') = ANY({{contrast_phases}})
$$;

-- Lower ranks first: a volume in `preferred`, then one that may be, then the others.
CREATE OR REPLACE FUNCTION rank_phase(phase text, preferred text) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN ctloc.has_phase(phase, preferred) THEN 0
        WHEN phase = 'enhanced' AND ctloc.has_phase(preferred, 'enhanced') THEN 1
        WHEN ctloc.has_phase(phase, 'unknown') THEN 2
        ELSE 3
    END::float8
$$;

-- Replaces the two elements of a `preference` that depend on the preferred phase.
CREATE OR REPLACE FUNCTION prefer_phase(preference float8[], phase text, preferred text) RETURNS float8[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT sign(ctloc.rank_phase(phase, preferred)) || preference[2:4] || ctloc.rank_phase(phase, preferred)
           || preference[6:]
$$;

-- Free-text attributes are omitted, since they can contain names. A lower `preference` ranks first.
CREATE OR REPLACE VIEW series AS
SELECT id AS volume_id, patient, study_uid, series_uid, study_date, study_time, series_number,
       acquisition_number, manufacturer, slice_thickness_mm, kernel, derived, small_view,
       instance_numbers,
       prefer_phase(ARRAY[
           NULL, coalesce(derived::int, 0.5), coalesce(small_view::int, 0.5), coalesce(is_sharp(kernel)::int, 0.5),
           NULL, coalesce(slice_thickness_mm, 'infinity'), -slice_count, id
       ]::float8[], phase, {{default_preferred_phase}}) AS preference,
       coalesce(phase, 'unknown') AS phase
FROM volumes LEFT JOIN details ON volume_id = id
WHERE EXISTS (SELECT FROM copies WHERE copies.volume_id = volumes.id AND location IS NOT NULL);

CREATE OR REPLACE VIEW warnings AS
SELECT volume_id, warning FROM archive, unnest(archive.warnings) AS warning;

SELECT publish_view(name)
FROM unnest('{levels, coverage, slice_positions, organs, archive, series, warnings}'::regclass[]) AS name;
