-- The read-only role. It is granted views only, and a view reads its tables with its owner's rights.

DO $$
BEGIN
    IF to_regrole('ctloc_reader') IS NULL THEN
        CREATE ROLE ctloc_reader NOLOGIN;
    END IF;
EXCEPTION
    -- Roles belong to the whole server: another database's migration may just have made this one.
    WHEN duplicate_object OR unique_violation THEN NULL;
    -- An owner without CREATEROLE calls grant_views for a role that an administrator has made.
    WHEN insufficient_privilege THEN NULL;
END $$;

-- Lets a role read every published view.
CREATE FUNCTION grant_views(reader regrole) RETURNS void LANGUAGE plpgsql AS $$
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

-- For migrations: declares a view free of paths, pixels and patients' ids, and shares it.
CREATE FUNCTION publish_view(published regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'COMMENT ON VIEW ' || published || ' IS ''Published''';
    IF to_regrole('ctloc_reader') IS NOT NULL THEN
        PERFORM ctloc.grant_views('ctloc_reader');
    END IF;
END $$;
