"""Choosing a chain of hops."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from layerswarm.protocol.identity import short
from layerswarm.protocol.messages import Precision
from layerswarm.protocol.units import Range, format_ranges
from layerswarm.routing.cost import PROMPT_SPEEDUP, TYPICAL_ANSWER_TOKENS, Server, compute_s, delay_s


@dataclass(frozen=True)
class Hop:
    peer_id: str
    layers: Range
    precision: Precision
    server: Server = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{short(self.peer_id)} (layers {format_ranges(self.layers)})"


Route = tuple[Hop, ...]


class HopTime(NamedTuple):
    hop: Hop
    delay_s: float  # on the way to it
    compute_s: float  # there, queued and computed


def hop_times(route: Route, measured_s: Mapping[Hop, float]) -> list[HopTime]:
    """A hop that has not reported yet counts with the speed that it offered."""
    senders = [None, *(hop.server for hop in route)]
    return [
        HopTime(
            hop,
            delay_s(sender, hop.server),
            measured_s.get(hop) or compute_s(hop.server, hop.layers[1] - hop.layers[0]),
        )
        for sender, hop in zip(senders, route, strict=False)
    ]


class _Path(NamedTuple):
    """Sorts by its fields, in this order."""

    changed_layers: int  # at another precision than before, which can change the answer
    new_layers: int  # whose cache would have to be computed
    seconds: float
    hops: Route


def choose_route(
    servers: Iterable[Server],
    layers: Range,
    before: Sequence[Hop] = (),
    broken_pairs: Collection[tuple[str, str]] = (),
) -> Route | None:
    """Return the fastest chain that covers the layers, or None. A node serves any part of its range.

    The hops of `before` hold the stream's cache. They are kept where their nodes are among `servers`, and the rest
    is replaced at the same precision where possible. No hop is followed by one that it cannot reach.
    """
    start, stop = layers
    ordered = sorted(servers, key=lambda server: server.peer_id)  # makes ties repeatable
    edges = [edge for s in ordered for edge in (s.offer.start, s.offer.stop)] + [e for h in before for e in h.layers]
    cuts = sorted({start, stop, *(edge for edge in edges if start < edge < stop)})
    best: dict[int, dict[str, _Path]] = {cut: {} for cut in cuts}  # by where a path ends, and at which node
    best[start][""] = _Path(0, 0, 0.0, ())
    for cut in cuts:
        for server in (each for each in ordered if each.offer.start <= cut < each.offer.stop):
            arrivals = [_arrive(p, server) for end, p in best[cut].items() if (end, server.peer_id) not in broken_pairs]
            if (arrival := min(arrivals, key=_rank, default=None)) is None:
                continue
            for end in (each for each in cuts if cut < each <= server.offer.stop):
                path = _extend(arrival, Hop(server.peer_id, (cut, end), server.offer.precision, server), before)
                best[end][server.peer_id] = min(best[end].get(server.peer_id, path), path, key=_rank)
    finished = min((_arrive(path, None) for path in best[stop].values()), key=_rank, default=None)
    return finished.hops if finished else None


def answer_s(route: Route, tokens: int, warm: Route, cached: int) -> float:
    """Estimate the time for an answer, and for those `cached` tokens of its prompt that only the `warm` hops hold."""
    computing = {hop: compute_s(hop.server, hop.layers[1] - hop.layers[0]) for hop in route}
    ends = [None, *(hop.server for hop in route), None]
    token_s = sum(computing.values()) + sum(itertools.starmap(delay_s, itertools.pairwise(ends)))
    reading_s = sum(seconds for hop, seconds in computing.items() if hop not in warm) / PROMPT_SPEEDUP
    return min(tokens, TYPICAL_ANSWER_TOKENS) * token_s + cached * reading_s


def _rank(path: _Path) -> tuple[int, int, float]:
    return path[:3]


def _arrive(path: _Path, server: Server | None) -> _Path:
    return path._replace(seconds=path.seconds + delay_s(path.hops[-1].server if path.hops else None, server))


def _extend(path: _Path, hop: Hop, before: Sequence[Hop]) -> _Path:
    start, stop = hop.layers
    others = (old.layers for old in before if old.precision != hop.precision)
    return _Path(
        path.changed_layers + sum(max(0, min(stop, end) - max(start, begin)) for begin, end in others),
        path.new_layers + (0 if hop in before else stop - start),
        path.seconds + compute_s(hop.server, stop - start),
        (*path.hops, hop),
    )
