"""Plots of plans and of simulated runs."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from layerswarm.common.errors import LocalError
from layerswarm.routing.estimate import Links
from layerswarm.sim_net.plan.planning import Plan
from layerswarm.sim_net.scenarios.run_plots import STYLE, draw_run

__all__ = ["draw_run", "plot_speed"]

_KINDS = ("png", "svg", "pdf")


def plot_speed(plans: Mapping[str, Plan], links: Links, path: Path) -> None:
    if path.suffix[1:].lower() not in _KINDS:
        raise LocalError(f"--plot takes a file name that ends in one of: {', '.join(f'.{kind}' for kind in _KINDS)}.")
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 3.6), layout="constrained")
        axes = figure.subplots()
        round_trips_ms = np.geomspace(0.1, 300, 16)
        for plan in plans.values():
            speeds = (plan.speed(links._replace(round_trip_s=each / 1000)) for each in round_trips_ms)
            axes.plot(round_trips_ms, [speed.tokens_per_s.value if speed else 0 for speed in speeds])
        axes.set(xscale="log", xlabel="round trip between machines, ms", ylabel="tokens per second (estimate)")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.set_title("Speed of one answer, by the distance between machines")
        legend = axes.legend(axes.get_lines(), ["-"] * len(plans))
        for entry, label in zip(legend.get_texts(), plans, strict=True):
            entry.set_text(label)  # `legend` itself leaves out a label that begins with an underscore
        figure.savefig(path, dpi=100)
