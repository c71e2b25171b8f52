-- An organ is whole only if the intervals of both its ends lie inside one span.
UPDATE organ_ends SET coverage = 'unsure'
WHERE coverage = 'whole' AND NOT EXISTS (
    SELECT FROM spans
    JOIN slices low ON (low.volume_id, low.slice_index) = (spans.volume_id, first_slice)
    JOIN slices high ON (high.volume_id, high.slice_index) = (spans.volume_id, last_slice)
    WHERE spans.volume_id = organ_ends.volume_id
      AND low.z_mm < low_z_mm - low_half_interval_mm AND high.z_mm > high_z_mm + high_half_interval_mm
);

-- Only models without a series fit give adjacent slices distant positions.
-- ctloc_db/store/sql/spans.sql recomputes the deleted spans, after the last migration.
DELETE FROM spans WHERE volume_id IN (
    SELECT volumes.id FROM volumes LEFT JOIN models ON models.id = model_id
    WHERE role = 'archive' AND (settings ->> 'robust')::boolean IS NOT TRUE
);

-- ctloc_db.workflows.models.recheck counts this down to 0.
INSERT INTO settings (name, value)
SELECT 'recheck_max_volume_id', max(id) FROM volumes WHERE role = 'archive' HAVING count(*) > 0;
