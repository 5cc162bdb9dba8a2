"""What a session is for, what it has had so far, and the checks on what its last hop answers."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from layerswarm.client.decoding.speculation import Speculation
from layerswarm.common.errors import PeerError
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol import messages as m
from layerswarm.protocol.tensors import Floats, read_activations
from layerswarm.routing.route import Route


class Claim(NamedTuple):
    """What a route says follows `position`."""

    position: int
    token: int
    logprob: float
    top: m.Top
    seals: bytes
    route: Route
    mask: bytes = b""


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


@dataclass
class Request:
    """It outlives every epoch."""

    goal: m.Goal
    spec: ModelSpec
    ids: list[int]  # when generating, it grows by each token
    sampling: m.Sampling = m.Sampling()
    inputs: Floats | None = None  # for `forward` from a later layer than the first
    logprobs: list[float] = field(default_factory=list)
    outputs: list[Floats] = field(default_factory=list)
    delivered: int = 0  # positions that need no further answer
    is_finished: bool = False
    is_wanted: asyncio.Event = field(default_factory=asyncio.Event)  # set while the reader keeps up
    on_token: Callable[[int, float], None] = lambda _token, _logprob: None
    is_admitted: asyncio.Event = field(default_factory=asyncio.Event)  # every hop of a route has taken it
    wire: m.Wire = "bf16"
    wanted: int = m.MAX_CONTEXT  # how many ids the reader would have the nodes work on, were they next door
    longest: int = m.MAX_CONTEXT  # more ids than this never need computing
    tops: list[m.Top] = field(default_factory=list)  # for each score, if `sampling` asks for them
    speculation: Speculation | None = None
    mask: Callable[[], bytes] | None = None  # gives a bit for each token that may come next; empty until known
    claims: deque[Claim] = field(default_factory=deque)  # one is added before each call of `on_token`
    is_forced: bool = False  # whoever asks supplies the ids, whatever the route samples

    def take_results(self, results: m.Results, furthest: int, route: Route = ()) -> None:
        count, wanted_tops = len(results.ids), self.sampling.top_logprobs
        in_order = results.position == self.delivered and results.position + count <= furthest
        if self.goal == "forward" or not in_order or count != len(results.logprobs):
            raise PeerError("sent results that were not due")
        tops = results.tops if wanted_tops else ((),) * count
        if len(tops) != count or any(len(top) != min(wanted_tops, self.spec.vocab_size) for top in tops):
            raise PeerError("sent other alternatives than were asked for")
        pairs = [*zip(results.ids, results.logprobs, strict=True), *(pair for top in tops for pair in top)]
        if not all(math.isfinite(logprob) and logprob <= 1e-3 for _, logprob in pairs):
            raise PeerError("sent NaN or an impossible probability")
        if any(token >= self.spec.vocab_size for token, _ in pairs):
            raise PeerError("sent a token outside the vocabulary")
        mask = self.mask() if self.mask is not None and count else b""
        if self.mask is not None and count and (count > 1 or not _allows(mask, results.ids[0])):
            raise PeerError("sent a token that the grammar forbids")
        if self.goal == "score":
            self.delivered += count
            self.logprobs += results.logprobs
            self.tops += tops
            self.is_finished = self.delivered == len(self.ids)
            return
        chains = results.seals if len(results.seals) == count else (b"",) * count
        for token, logprob, top, chain in zip(results.ids, results.logprobs, tops, chains, strict=True):
            if not self.is_finished:
                self.claims.append(Claim(self.delivered, token, logprob, top, chain, route, mask))
                self.delivered += 1
                if not self.is_forced:
                    self.ids.append(token)
                if self.speculation is not None:
                    self.speculation.note_token()
                self.on_token(token, logprob)

    def take_outputs(self, step: m.Step) -> None:
        if self.goal != "forward" or step.position != self.delivered or step.position + len(step.ids) > len(self.ids):
            raise PeerError("sent activations that were not due")
        self.outputs.append(read_activations(step, self.spec.hidden_size))
        self.delivered += len(step.ids)
        self.is_finished = self.delivered == len(self.ids)
