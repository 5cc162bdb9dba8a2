"""One attempt to run a session on one route, until it is finished or something fails."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from layerswarm.client.watch import Failure, Timing, Watch
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol import messages as m
from layerswarm.protocol.errors import PeerError, printable
from layerswarm.protocol.identity import short
from layerswarm.protocol.link import Link
from layerswarm.protocol.peers import Peers
from layerswarm.protocol.tensors import Floats, pack, read_activations, tokens_per_step, unpack
from layerswarm.protocol.waiting import wait_for_event
from layerswarm.routing.route import Route

_PAUSE_S = 2.0  # a reader who takes no token for this long has paused
_SECOND_OPINION_S = 0.05  # a dead node shows first as its predecessor's broken link, and only then as our own


@dataclass
class Request:
    """What a session is for, and what it has had so far. It outlives every epoch."""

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


class Epoch:
    def __init__(
        self, peers: Peers, request: Request, route: Route, session: bytes, number: int, timing: Timing
    ) -> None:
        self.route = route
        self.keys = [m.HopKey(peers.peer_id, session, *hop.layers) for hop in route]
        self.links: list[Link] = []
        self._peers, self._request, self._number, self._timing = peers, request, number, timing
        self._watch = Watch(len(route), timing, max(hop.server.round_trip_s for hop in route))
        self._sent = 0  # positions given to the first hop
        self._now = asyncio.get_running_loop().time
        self._carried_at = self._now()
        self._upload: asyncio.Task[None] | None = None
        self._failure: Failure | None = None
        self._over = asyncio.Event()

    async def run(self, age_s: float, redial: int | None, on_beat: Callable[[], Failure | None]) -> Failure | None:
        """`redial` is the hop whose onward link failed in the last epoch. `on_beat` may end this one."""
        for index, hop in enumerate(self.route):
            try:
                self.links.append(await self._peers.connect(hop.server.contact))
            except PeerError as error:
                return Failure("lost", index, str(error))
        for index, link in enumerate(self.links):
            link.send(self._plan(index, age_s, redial == index))
        self._sent = len(self._request.ids)
        try:
            return await self._watch_until_over(on_beat)
        finally:
            self._over.set()
            if self._upload is not None:
                self._upload.cancel()

    def _plan(self, index: int, age_s: float, redial: bool) -> m.Open:
        request, following = self._request, self.route[index + 1 : index + 2]
        return m.Open(
            key=self.keys[index],
            epoch=self._number,
            fingerprint=self.route[0].server.offer.fingerprint,
            goal=request.goal,
            ids=tuple(request.ids),
            predecessor=self.route[index - 1].peer_id if index else self._peers.peer_id,
            successor=next((m.Successor(hop.server.contact, hop.layers[1]) for hop in following), None),
            delivered=request.delivered,
            hop_count=len(self.route),
            sampling=request.sampling,
            age_s=age_s,
            redial=redial,
        )

    async def _watch_until_over(self, on_beat: Callable[[], Failure | None]) -> Failure | None:
        while True:
            await wait_for_event(self._over, self._timing.heartbeat_s)
            if self._failure is not None and self._failure.kind == "link":
                await asyncio.sleep(_SECOND_OPINION_S)
            if self._request.is_finished:
                return None
            for index, link in enumerate(self.links):
                if link.failure is not None:
                    return Failure("lost", index, link.failure)
            signs = [link.signs_of_life for link in self.links]
            if failure := self._failure or self._watch.beat(self._sent, self._request.delivered, signs):
                return self._naming_successor(failure)
            paused = self._sent < len(self._request.ids) and self._now() > self._carried_at + _PAUSE_S
            for key, link in zip(self.keys, self.links, strict=True):
                link.send(m.Heartbeat(key, self._number, paused))
            if failure := on_beat():
                return failure

    def _naming_successor(self, failure: Failure) -> Failure:
        if failure.kind != "link":
            return failure
        successor = short(self.route[failure.hop + 1].peer_id)
        return Failure("link", failure.hop, f"cannot reach node {successor}, which {failure.reason}")

    def end(self) -> None:
        self._over.set()

    def carry_tokens(self) -> None:
        """Give the first hop the tokens that it does not have yet."""
        ids = self._request.ids
        if not 0 < self._sent < len(ids) or self._over.is_set():
            return
        for index, hop in enumerate(self.route):
            if len(ids) > hop.server.offer.context:
                self._fail(Failure("full", index, f"holds only {hop.server.offer.context} tokens"))
                return
        self.links[0].send(m.Step(self.keys[0], self._number, self._sent, tuple(ids[self._sent :])))
        self._sent, self._carried_at = len(ids), self._now()

    @property
    def reports(self) -> list[m.Progress | None]:
        return self._watch.reports

    @property
    def was_admitted(self) -> bool:
        return self._watch.all_answered

    def hear(self, link: Link, message: m.HopMessage) -> None:
        if self._over.is_set() or not self._sent or message.epoch != self._number or message.key not in self.keys:
            return
        if link is not self.links[index := self.keys.index(message.key)]:
            return
        self._watch.hear(index, message if isinstance(message, m.Progress) else None)
        try:
            match message:
                case m.Progress() if index == 0 and self._request.inputs is not None and self._upload is None:
                    self._upload = asyncio.create_task(self._upload_inputs(self._request.inputs, message.received))
                case m.Results() if index == len(self.route) - 1:
                    self._take_results(message)
                case m.Step() if index == len(self.route) - 1:
                    self._take_outputs(message)
                case m.Failed():
                    self._fail(self._blame(index, message))
        except PeerError as error:
            self._fail(Failure("wrong", index, str(error)))
        if self._request.is_finished:
            self._over.set()

    def _fail(self, failure: Failure) -> None:
        self._failure = failure
        self._over.set()

    def _blame(self, index: int, failed: m.Failed) -> Failure:
        reason = printable(failed.reason)
        match failed.fault:
            case "input" if index:
                return Failure("wrong", index - 1, reason)
            case "link" if index < len(self.route) - 1:
                return Failure("link", index, reason)
            case "full" | "gone":
                return Failure(failed.fault, index, reason)
            case "refused":  # our view of its offer may be out of date
                return Failure("lost", index, reason)
        return Failure("wrong", index, reason)

    def _take_results(self, results: m.Results) -> None:
        request, count = self._request, len(results.ids)
        in_order = results.position == request.delivered and results.position + count <= self._sent
        if request.goal == "forward" or not in_order or count != len(results.logprobs):
            raise PeerError("sent results that were not due")
        if not all(math.isfinite(logprob) and logprob <= 1e-3 for logprob in results.logprobs):
            raise PeerError("sent NaN or an impossible probability")
        if any(token >= request.spec.vocab_size for token in results.ids):
            raise PeerError("sent a token outside the vocabulary")
        request.delivered += count
        if request.goal == "score":
            request.logprobs += results.logprobs
            request.is_finished = request.delivered == len(request.ids)
        elif count:
            request.ids.append(results.ids[0])
            request.on_token(results.ids[0], results.logprobs[0])

    def _take_outputs(self, step: m.Step) -> None:
        request = self._request
        if (
            request.goal != "forward"
            or step.position != request.delivered
            or step.position + len(step.ids) > self._sent
        ):
            raise PeerError("sent activations that were not due")
        request.outputs.append(read_activations(step, request.spec.hidden_size))
        request.delivered += len(step.ids)
        request.is_finished = request.delivered == len(request.ids)

    async def _upload_inputs(self, inputs: Floats, held: int) -> None:
        link, limit = self.links[0], tokens_per_step(inputs[0].nbytes)
        for position in range(held, len(inputs), limit):
            rows = inputs[position : position + limit]
            narrow = pack(rows, "bf16")
            tensor = narrow if np.array_equal(unpack(narrow), rows) else pack(rows, "float32")
            try:
                await link.wait_for_room()
            except PeerError:
                return
            link.send(m.Step(self.keys[0], self._number, position, (0,) * len(rows), tensor))
