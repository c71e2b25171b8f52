"""Plots stored runs."""

from collections import defaultdict
from collections.abc import Callable
from io import BytesIO

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ctloc_db.anatomy.regions import REGIONS_MM
from ctloc_db.errors import UsageError
from ctloc_db.forks import Lock
from ctloc_db.store import analytics
from ctloc_db.store.analytics import Row
from ctloc_db.store.database import Connection

FORMATS = ("svg", "png", "pdf")
_BAND_MM = 25
_ERROR_TICKS_MM = (0, 5, 10, 20, 50, 100, 200, 500, 1000)
_MAX_POINTS = 30_000
_MAX_LEGEND_ENTRIES = 12
# The Okabe-Ito palette, which colour-blind readers can distinguish.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
_MARKERS = "os^vD<>"
_MATPLOTLIB_LOCK = Lock()  # matplotlib's settings are global, and threads share a client


def render_plot(connection: Connection, run: Row, name: str, image_format: str) -> bytes:
    if name not in list_plots(run):
        raise UsageError(f"Run {run['run']} has no plot {name!r}; choose from {', '.join(list_plots(run))}.")
    check_format(image_format)
    buffer = BytesIO()
    # Omit the date and random ids, so that the output is reproducible.
    with _MATPLOTLIB_LOCK, rc_context({"svg.hashsalt": "ctloc", "svg.fonttype": "none"}):
        figure = _PLOTS[name](connection, run)
        figure.savefig(
            buffer, format=image_format, dpi=120, metadata={"Date": None} if image_format == "svg" else None
        )
    return buffer.getvalue()


def list_plots(run: Row) -> list[str]:
    return [name for name in _PLOTS if name != "sweep" or run["swept"]]


def check_format(image_format: str) -> None:
    if image_format not in FORMATS:
        raise UsageError(f"The plot format must be one of {', '.join(FORMATS)}.")


def _plot_sweep(connection: Connection, run: Row) -> Figure:
    """Reproduces the paper's Figure 1. The x axis is `m` if swept, otherwise the first swept setting."""
    x_setting = "m" if "m" in run["swept"] else run["swept"][0]
    other_settings = [name for name in run["swept"] if name != x_setting]
    # `m` and `weighting` affect only stacks; a series fit would mask the effect of other settings.
    context = run["contexts"][-1 if x_setting in ("m", "weighting") else 0]
    rows = [
        row
        for row in analytics.get_sweep_summaries(connection, run["sweep"])
        if row["context"] == context and not row["apart"]
    ]
    baseline_rows = [
        row for row in rows if x_setting == "m" and other_settings in ([], ["weighting"]) and not row["m"]
    ]
    lines = defaultdict(list)
    for row in rows:
        if row not in baseline_rows:
            lines[", ".join(_format_label(name, row[name]) for name in other_settings)].append(row)

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, key, title in zip(
        panels, ("mean_mm", "sd_mm"), ("mean error", "standard deviation"), strict=True
    ):
        for index, (label, line) in enumerate(lines.items()):
            points = sorted(
                (_to_axis_value(row[x_setting]), _replace_none_with_nan(row[key]))
                for row in baseline_rows + line
            )
            style = {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
            axes.plot(*zip(*points, strict=True), markersize=4, label=label or context, **style)
        for row in baseline_rows:
            # With `robust`, the series fit uses the other slices even at m = 0.
            baseline_label = "m = 0" if run["settings"]["robust"] else "single slice"
            axes.axhline(
                _replace_none_with_nan(row[key]),
                color="black",
                linestyle="--",
                linewidth=1,
                label=baseline_label,
            )
        axes.set(xlabel=x_setting, ylabel=f"{title} (mm)")
        if all(type(row.get(x_setting)) is int for row in rows):
            axes.xaxis.set_major_locator(MaxNLocator(11, integer=True))
        _style_axes(axes)
    if 0 < len(lines) <= _MAX_LEGEND_ENTRIES:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _plot_error_by_height(connection: Connection, run: Row) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    for context, colour in zip(_get_extreme_contexts(run), _COLOURS, strict=False):
        bands = analytics.get_errors_by_height(connection, run["run"], context, _BAND_MM)
        height, median, p95 = np.array(bands, float).reshape(-1, 3).T
        axes.plot(height, median, color=colour, marker=".", label=f"{context}: median")
        axes.plot(height, p95, color=colour, marker=".", linestyle=":", label=f"{context}: 95th percentile")
    axes.set_yscale("symlog", linthresh=10)
    axes.set_yticks(_ERROR_TICKS_MM, map(str, _ERROR_TICKS_MM))
    axes.set(xlabel="true height (mm)", ylabel="error (mm)", ylim=(0, 1.5 * max(axes.dataLim.y1, 20)))
    _style_axes(axes)
    _draw_regions(axes)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _plot_predicted_heights(connection: Connection, run: Row) -> Figure:
    contexts = _get_extreme_contexts(run)
    figure = Figure(figsize=(5 * len(contexts), 4.8), layout="constrained")
    panels = figure.subplots(1, len(contexts), squeeze=False, sharex=True, sharey=True)[0]
    for axes, context in zip(panels, contexts, strict=True):
        points = analytics.list_predicted_heights(connection, run["run"], context, _MAX_POINTS)
        true_mm, predicted_mm, apart = np.array(points, float).reshape(-1, 3).T
        for mask, colour, label in ((apart == 0, _COLOURS[0], None), (apart == 1, _COLOURS[3], "apart")):
            if mask.any():
                coordinates = true_mm[mask], predicted_mm[mask]
                axes.scatter(
                    *coordinates, s=5, color=colour, alpha=0.4, linewidths=0, rasterized=True, label=label
                )
        if len(points):
            span = [true_mm.min(), true_mm.max()]
            axes.plot(span, span, color="black", linewidth=0.6)
        if apart.any():
            axes.legend(frameon=False, markerscale=3, loc="lower right")
        axes.set(title=context, xlabel="true height (mm)", ylabel="predicted height (mm)")
        _style_axes(axes)
    return figure


def _get_extreme_contexts(run: Row) -> list[str]:
    """Returns the run's smallest and largest contexts."""
    return list(dict.fromkeys((run["contexts"][0], run["contexts"][-1])))


def _format_label(name: str, value: object) -> str:
    return value if isinstance(value, str) else f"{name} = {value}"


def _replace_none_with_nan(value: float | None) -> float:
    return np.nan if value is None else value


def _to_axis_value(value: float | str) -> float | str:
    return str(value) if isinstance(value, bool) else value


def _draw_regions(axes: Axes) -> None:
    left, right = axes.get_xlim()
    for index, (name, (low, high)) in enumerate(REGIONS_MM.items()):
        low, high = max(low, left), min(high, right)
        if low < high:
            axes.axvspan(low, high, color=("#f1f3f5", "white")[index % 2], zorder=0)
        if high - low > (right - left) / 25:
            axes.text((low + high) / 2, 1.01, name, ha="center", transform=axes.get_xaxis_transform())
    axes.set_xlim(left, right)


def _style_axes(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#dee2e6", linewidth=0.6)


_PLOTS: dict[str, Callable[[Connection, Row], Figure]] = {
    "sweep": _plot_sweep,
    "along-body": _plot_error_by_height,
    "predicted": _plot_predicted_heights,
}
