"""Renders a run's tables and plots as a self-contained HTML page."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape

from ctloc_db.store import analytics
from ctloc_db.store.analytics import Row
from ctloc_db.store.database import Connection
from ctloc_db.workflows.evaluation.plots import render_plot
from ctloc_db.workflows.evaluation.tables import (
    describe_run,
    format_rows,
    format_settings,
    pivot_phase_confusion,
)

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem } img { max-width: 100% } div { overflow-x: auto } code { color: #495057 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; margin: .5rem 0 }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #dee2e6; text-align: left; vertical-align: top }
.number { text-align: right } summary { cursor: pointer; margin: .4rem 0 }
"""
_MAX_EXPANDED_ROWS = 25
_WORST_ROW_COUNT = 15


def render_report(connection: Connection, run: Row) -> str:
    title = escape(f"ctloc run {run['run']}: {describe_run(run)}")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        """img-src data:; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>\n"
        + "\n".join(_render_sections(connection, run))
        + "\n</body></html>\n"
    )


def _render_sections(connection: Connection, run: Row) -> Iterator[str]:
    def render_image(name: str, alt: str) -> str:
        svg = b64encode(render_plot(connection, run, name, "svg")).decode()
        return f'<img alt="{alt}" src="data:image/svg+xml;base64,{svg}">'

    def render_breakdown(by: str) -> str:
        contexts = (run["contexts"][0], run["contexts"][-1])
        return _render_split_tables(
            [row for row in analytics.get_summary(connection, run["run"], by) if row["context"] in contexts]
        )

    yield f"<p>{run['created_at']:%Y-%m-%d %H:%M %Z}. <code>{escape(format_settings(run))}</code></p>"
    yield (
        "<p>Errors are in millimetres of the standard body of 1700 mm. The context says how much of its scan "
        "came with each slice. Refused slices have no error, and intervals should hold 90% of the truths. "
        "The first figures are those at annotated vertebrae, where 14 mm is half a vertebra.</p>"
    )
    if run["swept"]:
        yield "<h2>Sweep</h2>" + render_image("sweep", "Mean error and standard deviation over the sweep")
        yield _render_split_tables(analytics.get_sweep_summaries(connection, run["sweep"]), hidden_columns=())
        settings = escape(format_settings(run, run["swept"]))
        yield f"<p>The rest is run {run['run']}: <code>{settings}</code></p>"
    yield "<h2>Summary</h2>" + _render_split_tables(analytics.get_summary(connection, run["run"]))
    if organs := analytics.get_organ_summary(connection, run["run"]):
        yield "<h2>Organs</h2><p>Errors of the ends that lie inside the scan, in its own millimetres.</p>"
        yield _render_split_tables(organs)
    if phases := analytics.get_phase_confusion(connection, run["run"]):
        yield "<h2>Contrast phases</h2><p>The number of volumes, by label and prediction.</p>"
        yield _render_split_tables(pivot_phase_confusion(phases))
    yield (
        "<h2>Along the body</h2>"
        + render_image("along-body", "Error against true height")
        + render_breakdown("region")
    )
    yield "<h2>Predicted against true</h2>" + render_image("predicted", "Predicted against true height")
    yield "<h2>Between and beyond the landmarks</h2><p>Labels beyond them are less sure.</p>"
    yield render_breakdown("labelling")
    for by, title in (
        ("manufacturer", "manufacturer"),
        ("thickness", "slice thickness"),
        ("volume", "volume"),
    ):
        yield f"<h2>By {title}</h2>" + render_breakdown(by)
    context = run["contexts"][0]
    yield f"<h2>Worst slices</h2><p>Context: {context}. Each neighbour's height is in brackets.</p>"
    yield _render_table(
        format_rows(analytics.list_worst_slices(connection, run["run"], context, _WORST_ROW_COUNT))
    )
    yield "<h2>Volumes whose labels deserve a look</h2><p>An offset is how much too high the labels seem.</p>"
    yield _render_table(
        format_rows(analytics.list_suspect_volumes(connection, run["run"], context, _WORST_ROW_COUNT))
    )


def _render_split_tables(rows: Sequence[Row], hidden_columns: Sequence[str] = ("run",)) -> str:
    main_table, apart_table = (
        _render_table(
            format_rows((row for row in rows if row["apart"] == is_apart), ("apart", *hidden_columns))
        )
        for is_apart in (False, True)
    )
    return main_table + (
        f"<details><summary>Volumes reported apart</summary>{apart_table}</details>" if apart_table else ""
    )


def _render_table(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    column_attributes = {
        name: ' class="number"' if any(isinstance(row[name], int | float) for row in rows) else ""
        for name in rows[0]
    }
    lines = [
        "".join(f"<th{attributes}>{escape(name)}</th>" for name, attributes in column_attributes.items())
    ]
    for row in rows:
        cells = {name: "" if value is None else escape(str(value)) for name, value in row.items()}
        lines.append("".join(f"<td{column_attributes[name]}>{cell}</td>" for name, cell in cells.items()))
    table = "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"
    if len(rows) > _MAX_EXPANDED_ROWS:
        return f"<details><summary>{len(rows)} rows</summary>{table}</details>"
    return table
