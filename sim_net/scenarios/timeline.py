"""A run's course: what each node was doing, and when layers were missing. A sample holds until the next one."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

from layerswarm.common.units import Range
from layerswarm.routing.coverage import missing_ranges

T = TypeVar("T")
State = Literal[
    "serving",
    "starting",
    "loading",
    "draining",
    "unreachable",
    "frozen",
    "cut off",
    "killed",
    "left",
    "crashed",
    "away",
]


class NodeState(NamedTuple):
    """What a node is doing, and the layers that it was last seen with."""

    state: State
    layers: Range | None = None


Look = tuple[float, dict[str, NodeState]]  # when, and each node's state by its name


class Span(NamedTuple, Generic[T]):
    """A stretch of time in which a value did not change."""

    start_s: float
    end_s: float
    value: T


class Outage(NamedTuple):
    """A stretch of time without a node for some layer, so that no answer could begin."""

    start_s: float
    end_s: float
    missing: list[Range]  # at any moment of it
    causes: dict[str, State]  # by name, the nodes that had those layers and did not serve them


def spans_of(samples: Iterable[tuple[float, T]], duration_s: float) -> list[Span[T]]:
    """Divide the whole run among the samples. The first also stands for the time before it."""
    spans: list[Span[T]] = []
    for at_s, value in samples:
        if spans and (at_s >= duration_s or value == spans[-1].value):
            continue
        if spans:
            spans[-1] = spans[-1]._replace(end_s=at_s)
        spans.append(Span(at_s if spans else 0.0, duration_s, value))
    return [span for span in spans if span.end_s > span.start_s]


def backdate_silence(samples: Sequence[Look], states: dict[str, NodeState], asked_s: float) -> list[Look]:
    """Return the samples from `asked_s` on, with the nodes that `states` has as unreachable being so from then.

    A survey that began at `asked_s` waits seconds for such a node, which was silent all the while.
    """
    first = max(0, bisect.bisect(samples, asked_s, key=lambda sample: sample[0]) - 1)
    amended = []
    for at_s, earlier in samples[first:]:
        silent = {
            name: node
            for name, node in states.items()
            if node.state == "unreachable" and earlier[name].state == "serving"
        }
        amended.append((max(at_s, asked_s), earlier | silent))
    return amended


def unserved(states: Mapping[str, NodeState], layer_count: int) -> list[Range]:
    served = (node.layers for node in states.values() if node.state == "serving" and node.layers)
    return missing_ranges(served, (0, layer_count))


def find_outages(
    coverage: Sequence[tuple[float, float]],
    states: Sequence[tuple[float, Mapping[str, NodeState]]],
    layer_count: int,
    duration_s: float,
) -> list[Outage]:
    looks = spans_of(states, duration_s)
    outages = []
    for start_s, end_s, is_whole in spans_of(((at_s, share == 1) for at_s, share in coverage), duration_s):
        if not is_whole:
            during = [look.value for look in looks if look.start_s < end_s and start_s < look.end_s]
            outages.append(_explain_outage(start_s, end_s, during, layer_count))
    return outages


def _explain_outage(start_s: float, end_s: float, looks: Sequence[Mapping[str, NodeState]], layer_count: int) -> Outage:
    gaps: list[Range] = []
    causes: dict[str, State] = {}
    for states in looks:
        missing = unserved(states, layer_count)
        gaps += missing
        for name, (state, layers) in states.items():
            if layers and any(layers[0] < stop and start < layers[1] for start, stop in missing):
                causes.setdefault(name, state)
    always_served = missing_ranges(gaps, (0, layer_count))
    return Outage(start_s, end_s, missing_ranges(always_served, (0, layer_count)), causes)
