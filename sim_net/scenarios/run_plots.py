"""The plots of a simulated run's report."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from layerswarm.common.units import format_ranges
from layerswarm.sim_net.scenarios.report_text import PERCENTILES, TOKEN_PARTS, Report, format_time
from layerswarm.sim_net.scenarios.timeline import spans_of

Courses = Mapping[str, Sequence[Mapping[str, Any]]]  # by a node's name, its spans

# Names stay text, whatever the user's matplotlibrc says.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_DPI = 72
_RUN_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "figure.dpi": _DPI,
    "font.size": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,  # a browser's font may be wider than the one that was measured
}
_WIDTH_IN = 9.0
_LATENCIES_IN = 2.0
_TOKEN_IN = 1.6
_ROW_IN = 0.34
_LONGEST_LINE = 20  # of a name
_MOST_EVENT_LINES = 20
_LETTER_IN = 0.08
_BLUE = "#2f6db3"
_RED = "#c62828"
_GREY = "#555c69"
_COLORS = {"serving": "#a9cdf2", "starting or moving": "#f7dc8b", "down": "#ee9a94", "absent": "#e2e4e8"}
_KINDS_OF_STATE = {
    "serving": "serving",
    **dict.fromkeys(("starting", "loading", "draining"), "starting or moving"),
    **dict.fromkeys(("unreachable", "frozen", "cut off", "killed", "crashed"), "down"),
    **dict.fromkeys(("left", "away"), "absent"),
}


def draw_run(report: Report) -> str:
    """Return an SVG element with the run's course, its latencies, and where a token's time goes."""
    with matplotlib.rc_context(STYLE | _RUN_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        node_count = len(report.get("node_states", ()))
        heights_in = [1.1, _ROW_IN * node_count + 0.2, 0.9, 1.3] if node_count else [1.1, 0.9, 1.3]
        course_in = sum(heights_in) + 0.6 * len(heights_in) + 0.5
        figure = Figure(figsize=(_WIDTH_IN, course_in + _LATENCIES_IN + _TOKEN_IN), layout="constrained")
        grid = figure.add_gridspec(3, 1, height_ratios=[course_in, _LATENCIES_IN, _TOKEN_IN])
        course, latencies, token = map(figure.add_subfigure, (grid[0], grid[1], grid[2]))
        rows = list(course.subplots(len(heights_in), sharex=True, height_ratios=heights_in))
        _draw_coverage(rows[0], report)
        if node_count:
            _draw_nodes(rows[1], report["node_states"])
        _draw_running(rows[-2], report)
        _draw_throughput(rows[-1], report)
        _mark_outages_and_events(rows, report)
        _draw_latencies(latencies, report)
        _draw_bars(token.subplots(), "Where an average token's time went", report["token_time_s"], TOKEN_PARTS)
        figure.draw_without_rendering()  # settles the layout, which decides what labels have room
        figure.set_layout_engine("none")
        _number_events(rows[0], report)
        _label_outages(rows[0], report)
        if node_count:
            _label_nodes(rows[1], report["node_states"])
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _draw_samples(axes: Axes, samples: Sequence[tuple[float, float]], duration_s: float) -> None:
    spans = spans_of(samples, duration_s)
    edges_s = [0.0, *(span.end_s for span in spans)]
    if spans:
        axes.stairs([span.value for span in spans], edges_s, baseline=None, color=_BLUE, linewidth=1.5)


def _draw_coverage(axes: Axes, report: Report) -> None:
    _draw_samples(axes, [(at_s, 100 * share) for at_s, share in report["coverage"]], report["duration_s"])
    axes.set(ylim=(-4, 108), yticks=[0, 50, 100], ylabel="layers served")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set_title("How much of the model was served", pad=22 if report["events"] else None)


def _draw_nodes(axes: Axes, courses: Courses) -> None:
    for row, spans in enumerate(courses.values()):
        bars = [(span["start_s"], span["end_s"] - span["start_s"]) for span in spans]
        colors = [_COLORS[_KINDS_OF_STATE[span["state"]]] for span in spans]
        axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=colors, edgecolor="white", linewidth=0.5, zorder=2)
    axes.set_yticks(range(len(courses)), [_in_two_lines(name) for name in courses], linespacing=0.95)
    axes.set_ylim(len(courses) - 0.4, -0.6)
    axes.set_title("What each node was doing", pad=22)
    shown = {_KINDS_OF_STATE[span["state"]] for spans in courses.values() for span in spans}
    patches = [Patch(color=color, label=kind) for kind, color in _COLORS.items() if kind in shown]
    style: dict[str, Any] = {"frameon": False, "borderpad": 0, "borderaxespad": 0.2, "handlelength": 1}
    legend = axes.legend(handles=patches, loc="lower right", bbox_to_anchor=(1, 1), ncols=len(patches), **style)
    legend.set_in_layout(False)


def _in_two_lines(name: str) -> str:
    lines = textwrap.wrap(name, _LONGEST_LINE)
    return "\n".join(lines if len(lines) <= 2 else textwrap.wrap(name, _LONGEST_LINE, break_on_hyphens=False))


def _draw_running(axes: Axes, report: Report) -> None:
    running = report.get("running", [])
    _draw_samples(axes, running, report["duration_s"])
    most = max([1, *(count for _, count in running)])
    axes.set(ylim=(-0.05 * most, 1.1 * most), ylabel="answers", title="How many answers were under way")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _draw_throughput(axes: Axes, report: Report) -> None:
    edges_s, speeds = np.array(report["throughput"]).T
    axes.stairs(speeds[:-1], edges_s, fill=True, color=_BLUE, alpha=0.75)
    axes.set(xlim=(0, report["duration_s"]), ylim=(0, 1.1 * speeds.max() or 1), ylabel="tokens per second")
    axes.set_xlabel("seconds since the start")
    axes.set_title(f"Speed of all answers together, averaged over {format_time(edges_s[1], digits=2)}")


def _mark_outages_and_events(rows: Sequence[Axes], report: Report) -> None:
    for axes in rows:
        axes.tick_params(labelbottom=True)
        for outage in report.get("outages", ()):
            axes.axvspan(outage["start_s"], outage["end_s"], color=_RED, alpha=0.16, linewidth=0.5, zorder=0)
    times_s = [event["at_s"] for event in report["events"]]
    are_few = len(times_s) <= _MOST_EVENT_LINES  # more would hide the plots, so they get only a tick at the top
    for axes in rows if are_few else rows[:1]:
        style: dict[str, Any] = {"colors": _GREY, "linewidth": 0.7, "linestyles": ":" if are_few else "-", "zorder": 1}
        axes.vlines(times_s, 0 if are_few else 0.94, 1, transform=axes.get_xaxis_transform(), **style)


def _text_width_s(axes: Axes, text: str) -> float:
    """Return about how much of the time axis a label takes."""
    width_in = axes.get_window_extent().width / _DPI
    return (len(text) + 1) * _LETTER_IN * axes.get_xlim()[1] / width_in


def _number_events(axes: Axes, report: Report) -> None:
    """Events that lie too close for a number each share one label, such as 3-5."""
    events = report["events"]
    widest_s = _text_width_s(axes, f"{len(events)}-{len(events)}")
    first = 0
    while first < len(events):
        at_s = events[first]["at_s"]
        last = max(index for index in range(first, len(events)) if events[index]["at_s"] < at_s + widest_s)
        label = f"{first + 1}" if last == first else f"{first + 1}-{last + 1}"
        axes.text(at_s, 1.02, label, transform=axes.get_xaxis_transform(), ha="center", va="bottom", color=_GREY)
        first = last + 1


def _label_outages(axes: Axes, report: Report) -> None:
    outages = report.get("outages", ())
    if outages:
        total = format_time(sum(outage["end_s"] - outage["start_s"] for outage in outages))
        label = f"outage: {total}" if len(outages) == 1 else f"{len(outages)} outages: {total} in all"
        patch = Patch(color=_RED, alpha=0.25, label=label)
        anchor = axes.transAxes + ScaledTranslation(0, 16 / 72, axes.figure.dpi_scale_trans)
        axes.legend(
            handles=[patch], loc="lower right", bbox_to_anchor=(1, 1), bbox_transform=anchor, frameon=False, borderpad=0
        )


def _label_nodes(axes: Axes, courses: Courses) -> None:
    for row, spans in enumerate(courses.values()):
        for span in spans:
            labels = ["not joined yet" if span["state"] == "away" else span["state"]]
            if span["state"] == "serving":
                labels = [f"layers {format_ranges(span['layers'])}", format_ranges(span["layers"])]
            fitting = [label for label in labels if _text_width_s(axes, label) <= span["end_s"] - span["start_s"]]
            if fitting:
                axes.text((span["start_s"] + span["end_s"]) / 2, row, fitting[0], ha="center", va="center")


def _draw_latencies(figure: SubFigure, report: Report) -> None:
    first, later = figure.subplots(1, 2)
    _draw_bars(first, "Wait for an answer to begin", report["first_token_s"], PERCENTILES)
    _draw_bars(later, "Time from one token to the next", report["token_s"], PERCENTILES)


def _draw_bars(axes: Axes, title: str, times_s: Mapping[str, float], labels: Mapping[str, str]) -> None:
    axes.set_title(title)
    if not any(times_s.values()):
        axes.text(0, 0.5, "Nothing to measure.", transform=axes.transAxes, color=_GREY)
        axes.set_axis_off()
        return
    bars_s = {label: times_s[key] for key, label in labels.items() if key in times_s}
    longest_s = max(bars_s.values())
    scale = 1000 if longest_s < 1 else 1
    bars = axes.barh(list(bars_s), [scale * seconds for seconds in bars_s.values()], color=_BLUE)
    axes.bar_label(bars, [format_time(seconds) for seconds in bars_s.values()], padding=4)
    axes.set(xlim=(0, 1.3 * scale * longest_s), xlabel="milliseconds" if longest_s < 1 else "seconds")
    axes.invert_yaxis()
