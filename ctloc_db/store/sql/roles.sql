-- A read-only role is granted views only. A view reads its tables with its owner's privileges.

CREATE OR REPLACE FUNCTION grant_views(reader regrole) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    published regclass;
BEGIN
    EXECUTE 'GRANT USAGE ON SCHEMA ctloc TO ' || reader;
    FOR published IN
        SELECT oid FROM pg_class
        WHERE relnamespace = 'ctloc'::regnamespace AND obj_description(oid, 'pg_class') = 'Published'
    LOOP
        EXECUTE 'GRANT SELECT ON ' || published || ' TO ' || reader;
    END LOOP;
END $$;

-- Declares a view free of paths, pixels and patient ids, and grants it to ctloc_reader.
-- It skips a view that is already published, so that replacing the definitions changes no privilege.
CREATE OR REPLACE FUNCTION publish_view(published regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF obj_description(published, 'pg_class') IS DISTINCT FROM 'Published' THEN
        EXECUTE 'COMMENT ON VIEW ' || published || ' IS ''Published''';
        PERFORM ctloc.grant_views(reader) FROM to_regrole('ctloc_reader') AS reader WHERE reader IS NOT NULL;
    END IF;
END $$;
