"""One attempt to run a session on one route, until it is finished or something fails."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from layerswarm.client.decoding.speculation import MAX_DEPTH, Conditions
from layerswarm.client.session.failure_detector import Failure, FailureDetector, Timing, blame
from layerswarm.client.session.flow_control import FlowControl
from layerswarm.client.session.request import Request
from layerswarm.common.errors import PeerError
from layerswarm.common.tasks import Tasks
from layerswarm.common.waiting import wait_for_event
from layerswarm.protocol import messages as m
from layerswarm.protocol.features import Feature, supports
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.seals import numerics_of
from layerswarm.protocol.tensors import Floats, pack, tokens_per_step, unpack
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers
from layerswarm.routing.cost import CONTEXT_DOUBLES_TIME
from layerswarm.routing.route import Hop, Route, offered_compute_s, token_delay_s
from layerswarm.routing.verifiability import is_sealed, signers_of

__all__ = ["Epoch", "Request"]

MAX_LEAD = 512
_TIMED_TOKENS, _CLIENT_S = 16, 0.01
_PAUSE_S = 2.0  # a reader who takes no token for this long has paused
_SECOND_OPINION_S = 0.05  # a dead node shows first as its predecessor's broken link, and only then as our own


class Epoch:
    def __init__(
        self, peers: Peers, request: Request, route: Route, session: bytes, number: int, timing: Timing
    ) -> None:
        self.route = route
        self.keys = [m.HopKey(peers.peer_id, session, *hop.layers) for hop in route]
        self.links: list[Link] = []
        self.was_idle = False  # at some heartbeat every hop had answered, and nothing was asked of them
        self._peers, self._request, self._number, self._timing = peers, request, number, timing
        self._watch = FailureDetector(len(route), timing, max(hop.server.round_trip_s for hop in route))
        self._has_ring = timing.ring and request.goal == "generate" and request.mask is None and not request.is_forced
        self._has_ring &= all(supports(hop.server.offer, Feature.RING) for hop in (route[0], route[-1]))
        self._signers = signers_of(route, request.wire) if request.goal == "generate" and is_sealed(route) else []
        self._compute_s, self._delay_s = offered_compute_s(route), token_delay_s(route, ring=self._has_ring)
        self._lead = self._lead_for(route[-1].server.round_trip_s)
        self._depth = 0  # further room ahead of the reader, once guessing has been worth while
        self._context = min(hop.server.offer.context for hop in route)
        self._feed: FlowControl | None = None  # once the hops are open
        self._delivered_before, self._busy_beats = request.delivered, 0  # beats at which a token was awaited
        self._open_beats = 0  # such beats since the last token; if none follows, they were a failure and not slowness
        self._masked = 0  # the last position for which the last hop has a mask
        self._now = asyncio.get_running_loop().time
        self._wanted_at = self._opened_at = self._now()
        self._tasks = Tasks()
        self._is_uploading = False
        self._failure: Failure | None = None
        self._over = asyncio.Event()

    async def run(self, age_s: float, redial: int | None, on_beat: Callable[[], Failure | None]) -> Failure | None:
        """`redial` is the hop whose onward link failed in the last epoch. `on_beat` may end this one."""
        dials = (self._peers.connect(hop.server.contact) for hop in self.route)
        for index, outcome in enumerate(await asyncio.gather(*dials, return_exceptions=True)):
            if isinstance(outcome, PeerError):
                return Failure("lost", index, str(outcome), symptom="closed")
            if isinstance(outcome, BaseException):
                raise outcome
            self.links.append(outcome)
        self._opened_at = self._now()
        feed = self._feed = FlowControl(len(self._request.ids), self._limit(), has_ring=self._has_ring)
        for index, link in enumerate(self.links):
            link.send(self._plan(index, age_s, redial == index, feed.budget))
        self._send_mask()
        if (speculation := self._request.speculation) is not None:
            self._tasks.spawn(speculation.run(self._conditions, self._limit, self._carry))
        try:
            return await self._watch_until_over(feed, on_beat)
        finally:
            self._over.set()
            await self._tasks.close()

    def _plan(self, index: int, age_s: float, redial: bool, budget: int) -> m.Open:
        request, route = self._request, self.route
        following = route[(index + 1) % len(route)]
        onward, is_last = m.Successor(following.server.contact, following.layers[1]), index == len(route) - 1
        key, terms = self._signers[index - 1] if self._signers and index else (b"", b"")
        return m.Open(
            key=self.keys[index],
            epoch=self._number,
            fingerprint=route[0].server.offer.fingerprint,
            goal=request.goal,
            ids=tuple(request.ids),
            predecessor=route[index - 1].peer_id if index else self._peers.peer_id,
            successor=None if is_last else onward,
            delivered=request.delivered,
            hop_count=len(route),
            sampling=request.sampling,
            age_s=age_s,
            redial=redial,
            ring=onward if is_last and self._has_ring else None,
            ring_from=route[-1].peer_id if index == 0 and self._has_ring else None,
            budget=budget,
            wire=request.wire,
            is_masked=request.mask is not None,
            numerics=numerics_of(route[index].server.offer) if self._signers else "",
            place=index,
            predecessor_key=key,
            predecessor_terms=terms,
            is_forced=request.is_forced,
        )

    async def _watch_until_over(self, feed: FlowControl, on_beat: Callable[[], Failure | None]) -> Failure | None:
        request = self._request
        while True:
            due_at = self._now() + self._timing.heartbeat_s
            await wait_for_event(self._over, self._timing.heartbeat_s)
            if self._failure is not None and self._failure.kind == "link":
                await asyncio.sleep(_SECOND_OPINION_S)
            if request.is_finished:
                return None
            for index, link in enumerate(self.links):
                if link.failure is not None:
                    return Failure("lost", index, link.failure, symptom="closed")
            is_own_delay = self._watch.hears_nobody or self._now() > due_at + self._fair_token_s()
            signs = [link.signs_of_life for link in self.links]
            if failure := self._failure or self._watch.beat(feed.sent, request.delivered, signs):
                return self._naming_successor(failure)
            feed.note_heartbeat(len(request.ids), self.reports[0].ringed if self.reports[0] else 0)
            if not is_own_delay:
                self._time_beat()
            self.was_idle |= self.was_admitted and request.delivered == len(request.ids)
            self._carry(insist=True)
            is_unneeded = feed.sent < len(request.ids) or request.delivered == len(request.ids)
            paused = is_unneeded and self._now() > self._wanted_at + _PAUSE_S
            for key, link in zip(self.keys, self.links, strict=True):
                link.send(m.Heartbeat(key, self._number, paused))
            if failure := on_beat():
                return failure

    def _time_beat(self) -> None:
        request = self._request
        if request.delivered > self._delivered_before and request.delivered < min(len(request.ids), self._limit()):
            self._open_beats += 1

    def slowness(self) -> float | None:
        """Return how many times as long as offered a token has taken by our own clock, if there have been enough."""
        request = self._request
        if (tokens := request.delivered - self._delivered_before) < _TIMED_TOKENS or request.goal != "generate":
            return None
        return self._busy_beats * self._timing.heartbeat_s / tokens / self._fair_token_s()

    def _fair_token_s(self) -> float:
        drag = (1 + len(self._request.ids) / CONTEXT_DOUBLES_TIME) * max(1, self._conditions().streams)
        return self._compute_s * drag + token_delay_s(self.route, ring=False) + _CLIENT_S

    def _naming_successor(self, failure: Failure) -> Failure:
        if failure.kind != "link":
            return failure
        successor = short(self.route[failure.hop + 1].peer_id)
        return replace(failure, reason=f"cannot reach node {successor}, which {failure.reason}")

    def end(self) -> None:
        self._over.set()

    def _lead_for(self, round_trip_s: float) -> int:
        """Return how far nodes may run ahead of the reader: the ring's budget takes a trip to the client and back."""
        return min(MAX_LEAD, int(2 * round_trip_s / (self._compute_s + self._delay_s))) * self._has_ring

    def _limit(self) -> int:
        """Return how many ids the nodes may work on."""
        return min(self._request.wanted + self._lead + self._depth, self._request.longest, self._context)

    def _conditions(self) -> Conditions:
        reports = zip(self.route, self.reports, strict=True)
        streams = max(report.streams if report else hop.server.streams + 1 for hop, report in reports)
        return Conditions(self._delay_s, self._compute_s, streams)

    def carry_tokens(self) -> None:
        """Let the stream go on, after a token has come or been read."""
        request = self._request
        if request.is_finished:
            self._over.set()
        if self._feed is None or self._over.is_set():
            return
        if len(request.ids) > self._context:
            index = [hop.server.offer.context for hop in self.route].index(self._context)
            self._fail(Failure("full", index, f"holds only {self._context} tokens"))
            return
        self._wanted_at = self._now()
        self._send_mask()
        if request.speculation is not None and not self._depth and self._conditions().can_pay:
            self._depth = MAX_DEPTH
        is_final = (limit := self._limit()) == min(request.longest, self._context)
        if (budget := self._feed.top_up(limit, 0 if is_final else (self._lead + self._depth) // 4)) is not None:
            self.links[-1].send(m.Budget(self.keys[-1], self._number, budget))
        self._carry()
        if request.speculation is not None:
            request.speculation.wake()

    def _carry(self, guesses: Sequence[int] = (), *, insist: bool = False) -> None:
        if self._feed is not None and not self._over.is_set():
            for position, ids, count in self._feed.portions(self._request.ids, self._limit(), guesses, insist=insist):
                self.links[0].send(m.Step(self.keys[0], self._number, position, ids, guesses=count))
                for key, link in list(zip(self.keys, self.links, strict=True))[1:] if self._request.is_forced else ():
                    link.send(m.Facts(key, self._number, position, ids))

    def _send_mask(self) -> None:
        request = self._request
        if request.mask is None or not self._masked <= request.delivered < len(request.ids):
            return
        mask = request.mask()
        if mask:
            self._masked = request.delivered + 1
            self.links[-1].send(m.Mask(self.keys[-1], self._number, self._masked, mask))

    @property
    def reports(self) -> list[m.Progress | None]:
        return self._watch.reports

    @property
    def computed(self) -> dict[Hop, int]:
        """The positions that each hop last reported."""
        return {hop: report.computed for hop, report in zip(self.route, self.reports, strict=True) if report}

    @property
    def quiet_hops(self) -> list[int]:
        return self._watch.quiet_hops

    @property
    def was_admitted(self) -> bool:
        return self._watch.all_answered

    def hear(self, link: Link, message: m.HopMessage) -> None:
        if self._over.is_set() or self._feed is None or message.epoch != self._number or message.key not in self.keys:
            return
        if link is not self.links[index := self.keys.index(message.key)]:
            return
        if index == len(self.route) - 1 and self.reports[index] is None and isinstance(message, m.Progress):
            self._lead = max(self._lead, self._lead_for(self._now() - self._opened_at))
        self._watch.hear(index, message if isinstance(message, m.Progress) else None)
        if self.was_admitted:
            self._request.is_admitted.set()
        try:
            match message:
                case m.Progress() if index == 0 and self._request.inputs is not None and not self._is_uploading:
                    self._is_uploading = True
                    self._tasks.spawn(self._upload_inputs(self._request.inputs, message.received))
                case m.Results() if index == len(self.route) - 1:
                    self._request.take_results(message, self._feed.furthest, self.route)
                    self._busy_beats += self._open_beats
                    self._open_beats = 0
                    self.carry_tokens()
                case m.Step() if index == len(self.route) - 1:
                    self._request.take_outputs(message)
                case m.Failed():
                    self._fail(blame(message, index, len(self.route)))
        except PeerError as error:
            self._fail(Failure("wrong", index, str(error)))
        if self._request.is_finished:
            self._over.set()

    def _fail(self, failure: Failure) -> None:
        self._failure = failure
        self._over.set()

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
