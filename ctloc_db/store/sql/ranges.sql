-- Parses a range as ctloc_db.anatomy.ranges does, with lookup tables generated from that module.
-- The functions are immutable, so that the planner sees the range and can estimate its selectivity.

CREATE OR REPLACE FUNCTION range_ends(given text) RETURNS SETOF text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF getdatabaseencoding() = 'UTF8' THEN  -- `normalize` raises an error in any other encoding
        given := normalize(given, NFKC);
    END IF;
    RETURN QUERY SELECT regexp_replace(range_end, '^\s+|\s+$', '', 'g')
    FROM regexp_split_to_table(lower(given COLLATE "C") COLLATE "default", ':') AS range_end;
END $$;

-- The fields of the `BodyRange` that `range_end` names, or NULL.
CREATE OR REPLACE FUNCTION find_named_range(range_end text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    -- Removes ASCII and Unicode punctuation by code point, because \W depends on the database's locale.
    spelling text := regexp_replace(range_end, '[^a-z0-9\u00c0-\u1fff\u3040-\uffff]', '', 'g');
    range_key text := {{range_spellings}}::jsonb ->> spelling;
BEGIN
    IF range_end ~ '\d\D+\d' THEN  -- "t1-2" is a disc, not T12
        RETURN NULL;
    END IF;
    RETURN {{named_ranges}}::jsonb -> range_key;
END $$;

-- Also accepts any other organ that a model has detected.
CREATE OR REPLACE FUNCTION named_organs(given text) RETURNS text[] LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT ARRAY(
        SELECT organ_name FROM ctloc.range_ends(given) AS range_end, coalesce(
            ctloc.find_named_range(range_end) #>> '{organs, 0}',
            (SELECT organ FROM ctloc.organs WHERE organ = translate(range_end, ' -', '__') LIMIT 1)
        ) AS organ_name
        WHERE organ_name IS NOT NULL)
$$;

CREATE OR REPLACE FUNCTION regions_organs(given text) RETURNS text[] LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT ARRAY(
        SELECT DISTINCT jsonb_array_elements_text(ctloc.find_named_range(range_end) -> 'implied_organs')
        FROM ctloc.range_ends(given) AS range_end ORDER BY 1)
$$;

-- An organ adds no positions, since its extent differs in each volume.
CREATE OR REPLACE FUNCTION body_range(given text, only_core boolean DEFAULT false) RETURNS numrange
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    range_end text;
    named_range jsonb;
    end_position numeric;
    prefix text := CASE WHEN only_core THEN 'core_' ELSE '' END;
    merged numrange := 'empty';
BEGIN
    FOR range_end IN SELECT ctloc.range_ends(given) LOOP
        named_range := ctloc.find_named_range(range_end);
        end_position := substring(replace(range_end, ',', '.')
                                  FROM '^[+-]?(?:[0-9]+[.]?[0-9]*|[.][0-9]+)(?:e[+-]?[0-9]{1,3})?$');
        IF end_position BETWEEN 0 AND 1 THEN
            merged := range_merge(merged, numrange(end_position, end_position, '[]'));
        ELSIF named_range ? 'low_mm' THEN
            merged := range_merge(merged, numrange(
                round((named_range ->> (prefix || 'low_mm'))::numeric / 1700, 9),
                round((named_range ->> (prefix || 'high_mm'))::numeric / 1700, 9), '[]'));
        ELSIF ctloc.named_organs(range_end) = '{}' THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'Unknown level ' || quote_literal(range_end),
                HINT = 'Give a position from 0 to 1, an organ, or a name from ctloc.levels.';
        END IF;
    END LOOP;
    RETURN merged;
END $$;
