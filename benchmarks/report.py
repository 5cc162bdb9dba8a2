"""Results, and how they are printed and plotted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""
    at_machine_limit: bool = False  # a ratio also counts as met there

    @property
    def target(self) -> str:
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        return " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def verdict(self) -> str:
        if not self.target:
            return ""
        if (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        ):
            return "met"
        return "met (machine's limit)" if self.at_machine_limit else "MISSED"

    def __str__(self) -> str:
        figure = f"{self.value:.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        return f"| {self.name} | {figure} {self.unit} | {self.target} | {self.verdict} | {self.detail} |"


HEADER = "| measure | result | target | | detail |\n|---|---|---|---|---|"


def plot_ratios(rows: Sequence[Row], path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.24 * len(rows)), layout="constrained")
    names = [row.name for row in rows]
    axes.barh(names, [row.value for row in rows], color=["C3" if r.verdict == "MISSED" else "C0" for r in rows])
    for index, row in enumerate(rows):
        axes.text(0.03, index, f"{row.value:.2f}", color="white", fontsize=8, verticalalignment="center")
    axes.scatter([row.at_least for row in rows], names, marker="|", s=160, color="black", label="target", zorder=3)
    axes.set(xlabel="tokens per second, as a multiple of the baseline's", ylim=(len(rows) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    figure.legend(loc="outside lower left")
    figure.savefig(path, dpi=100)
