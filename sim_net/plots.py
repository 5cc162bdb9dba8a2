"""Plots of plans and of simulated runs."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from layerswarm.protocol.errors import LocalError
from layerswarm.routing.estimate import Links
from layerswarm.sim_net.planning import Plan

_KINDS = ("png", "svg", "pdf")
_SETTINGS: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def plot_speed(plans: Mapping[str, Plan], links: Links, path: Path) -> None:
    if path.suffix[1:].lower() not in _KINDS:
        raise LocalError(f"--plot takes a file name that ends in one of: {', '.join(f'.{kind}' for kind in _KINDS)}.")
    with matplotlib.rc_context(_SETTINGS):
        axes = (figure := Figure(figsize=(7, 3.6), layout="constrained")).subplots()
        round_trips_ms = np.geomspace(0.1, 300, 16)
        for label, plan in plans.items():
            speeds = (plan.speed(links._replace(round_trip_s=each / 1000)) for each in round_trips_ms)
            axes.plot(round_trips_ms, [speed.tokens_per_s.value if speed else 0 for speed in speeds], label=label)
        axes.set(xscale="log", xlabel="round trip between machines, ms", ylabel="tokens per second (estimate)")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=100)


def draw_run(report: Mapping[str, Any]) -> str:
    """Return an SVG element with the run's course, its latencies, and where a token's time goes."""
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=(9, 8.5), layout="constrained")
        axes = figure.subplot_mosaic("AA;BB;CD;EE", height_ratios=[2, 3, 3, 1.2])
        for key, name, label in (("A", "coverage", "layers served, %"), ("B", "throughput", "tokens per second")):
            times, values = np.array(report[name] or [(0, 0)]).T
            axes[key].step(times, values * (100 if key == "A" else 1), where="post")
            axes[key].set(ylabel=label, xlim=(0, report["duration_s"]), ylim=(0, 105 if key == "A" else None))
            for event in report["events"]:
                axes[key].axvline(event["at_s"], color="C3", linewidth=0.7, linestyle=":")
        for event in report["events"][:80]:
            style: dict[str, Any] = {"rotation": 90, "fontsize": 6, "horizontalalignment": "right", "color": "C3"}
            axes["A"].text(event["at_s"], 3, event["text"][:22], **style)
        axes["B"].set_xlabel("seconds")
        for key, name, label in (
            ("C", "first_token_s", "to the first token, ms"),
            ("D", "token_s", "between tokens, ms"),
        ):
            milliseconds = {each: 1000 * value for each, value in report[name].items()}
            axes[key].bar_label(axes[key].bar(list(milliseconds), list(milliseconds.values())), fmt="%.0f")
            axes[key].set_ylabel(label)
        shares = {name: 1000 * seconds for name, seconds in report["token_time_s"].items()}
        axes["E"].bar_label(axes["E"].barh(list(shares), list(shares.values())), fmt=" %.1f")
        axes["E"].set_xlabel("one token's way, ms")
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
