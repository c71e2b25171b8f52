"""Reads evaluation runs, through the same views that users query."""

from typing import Any

from psycopg.rows import dict_row

from ctloc_db.anatomy.phases import PHASES
from ctloc_db.store.database import Connection

Row = dict[str, Any]

BREAKDOWNS = {  # breakdown -> (view, ORDER BY expression)
    "region": (
        "error_by_region",
        "array_position('{head,neck,chest,abdomen,pelvis,thigh,knee,leg}', region)",
    ),
    "volume": ("error_by_volume", "scan"),
    "manufacturer": ("error_by_manufacturer", "manufacturer"),
    "thickness": ("error_by_thickness", "slice_thickness_mm"),
    "labelling": ("error_by_labelling", "between_landmarks DESC"),
}
MAX_WORST_SLICES = 100  # the LIMIT in the view `worst_slices`

_CONTEXT_ORDER = "array_position('{slice,5-slices,30-mm,100-mm,volume}', context)"


def _fetch_rows(connection: Connection, query: str, *values: object) -> list[Row]:
    return connection.cursor(row_factory=dict_row).execute(query, values).fetchall()


def list_runs(connection: Connection) -> list[Row]:
    return _fetch_rows(connection, "SELECT * FROM run_settings ORDER BY run")


def get_run(connection: Connection, run_id: int) -> Row | None:
    return next(iter(_fetch_rows(connection, "SELECT * FROM run_settings WHERE run = %s", run_id)), None)


def get_summary(connection: Connection, run_id: int, breakdown: str | None = None) -> list[Row]:
    view, order = BREAKDOWNS[breakdown] if breakdown else ("run_summary", "run")
    return _fetch_rows(
        connection, f"SELECT * FROM {view} WHERE run = %s ORDER BY apart, {_CONTEXT_ORDER}, {order}", run_id
    )


def get_organ_summary(connection: Connection, run_id: int) -> list[Row]:
    order = f"apart, {_CONTEXT_ORDER}, organ = 'all', organ"
    return _fetch_rows(connection, f"SELECT * FROM organ_summary WHERE run = %s ORDER BY {order}", run_id)


def get_phase_confusion(connection: Connection, run_id: int) -> list[Row]:
    query = """SELECT * FROM phase_confusion WHERE run = %s
               ORDER BY apart, array_position(%s::text[], true_phase), predicted_phase"""
    return _fetch_rows(connection, query, run_id, list(PHASES))


def get_sweep_summaries(connection: Connection, sweep_id: int) -> list[Row]:
    """The summary rows of a sweep's runs, each prefixed with the swept settings."""
    rows = _fetch_rows(
        connection,
        f"""SELECT s.*, r.settings, r.swept FROM run_settings r JOIN run_summary s USING (run)
            WHERE r.sweep = %s ORDER BY apart, {_CONTEXT_ORDER}, run""",
        sweep_id,
    )
    return [{"run": row["run"]} | _pop_swept_settings(row) | row for row in rows]


def _pop_swept_settings(row: Row) -> Row:
    settings = row.pop("settings")
    return {name: settings.get(name) for name in row.pop("swept")}


def compare_runs(connection: Connection, run_a: int, run_b: int) -> list[Row]:
    query = f"SELECT * FROM run_comparison WHERE run_a = %s AND run_b = %s ORDER BY apart, {_CONTEXT_ORDER}"
    return _fetch_rows(connection, query, run_a, run_b)


def list_worst_slices(connection: Connection, run_id: int, context: str, limit: int) -> list[Row]:
    return _fetch_rows(
        connection,
        """SELECT scan, volume, name, slice_index, true_mm, predicted_mm, error_mm, neighbours
           FROM worst_slices WHERE run = %s AND context = %s AND NOT apart
           ORDER BY error_mm DESC, scan, slice_index LIMIT %s""",
        run_id,
        context,
        limit,
    )


def list_suspect_volumes(connection: Connection, run_id: int, context: str, limit: int) -> list[Row]:
    """Ordered by the median error between a volume's labels and its predictions, largest first."""
    return _fetch_rows(
        connection,
        """SELECT scan, volume, name, own_offset_mm, own_error_mm, votes, wrong_votes, vote_offset_mm
           FROM suspect_volumes WHERE run = %s AND context = %s
           ORDER BY own_error_mm DESC NULLS LAST, votes * wrong_votes DESC, scan LIMIT %s""",
        run_id,
        context,
        limit,
    )


def get_errors_by_height(
    connection: Connection, run_id: int, context: str, band_mm: int
) -> list[tuple[Any, ...]]:
    """Each band's centre, median error and 95th percentile; NULL for a band without predictions."""
    return connection.execute(
        """WITH bands AS (
               SELECT floor(true_mm / %(band)s)::int AS band,
                      percentile_cont(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY error_mm) AS error
               FROM prediction_errors WHERE run = %(run)s AND context = %(context)s AND NOT apart GROUP BY 1)
           SELECT (band + 0.5) * %(band)s, error[1], error[2]
           FROM generate_series((SELECT min(band) FROM bands), (SELECT max(band) FROM bands)) AS band
           LEFT JOIN bands USING (band) ORDER BY band""",
        {"run": run_id, "context": context, "band": band_mm},
    ).fetchall()


def list_predicted_heights(
    connection: Connection, run_id: int, context: str, limit: int
) -> list[tuple[Any, ...]]:
    """True height, predicted height and `apart`, for a deterministic sample of up to `limit` predictions."""
    return connection.execute(
        """SELECT true_mm, predicted_mm, apart FROM prediction_errors
           WHERE run = %s AND context = %s AND predicted_mm IS NOT NULL
           ORDER BY hashint8(scan::int8 * 1000003 + slice_index) LIMIT %s""",
        [run_id, context, limit],
    ).fetchall()
