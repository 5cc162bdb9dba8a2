"""A request's life across failures: route, run an epoch, and start the next when something fails."""

import asyncio
import itertools
import logging
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial

from layerswarm.client.session.dispatcher import Dispatcher
from layerswarm.client.session.epoch import Epoch
from layerswarm.client.session.failure_detector import Failure
from layerswarm.client.session.progress import Headway
from layerswarm.client.session.reconnection import Reconnection
from layerswarm.client.session.request import Request
from layerswarm.client.session.router import Router, RouteRequirements
from layerswarm.protocol import messages as m
from layerswarm.protocol.transport.link import Link
from layerswarm.routing.cost import CONTEXT_DOUBLES_TIME
from layerswarm.routing.route import Hop, HopTime, Route, hop_times, offered_compute_s

log = logging.getLogger(__name__)

_SPARES_AGE_S = 15.0  # a running stream keeps its view of the spares at least this fresh
_SPARES_AGE_WHILE_DRAINING_S = 1.0
SLOW_FACTOR, SLOW_BEATS = 3.0, 6  # a hop that is this many times as slow as it offered, for this long, may be left
_SLOW_AT_LEAST_S = 0.02


def _describe_break(route: Route, failure: Failure) -> str:
    """Say what happened, where nothing shows that a node is at fault."""
    hop = route[failure.hop]
    if failure.kind == "link":
        return f"The link from node {hop} to node {route[failure.hop + 1]} broke"
    if failure.kind == "gone" or not failure.symptom:
        return f"This client's session on node {hop} has expired"
    return f"This client's link to node {hop} was interrupted"


class Session:
    def __init__(
        self, dispatcher: Dispatcher, request: Request, wish: RouteRequirements, planner: Router | None = None
    ) -> None:
        self.request, self.wish = request, wish
        request.is_wanted.set()
        self.route: Route = ()
        self.failovers = 0
        self.dispatcher = dispatcher
        self._id = dispatcher.connection.rng.randbytes(16)
        self._planner = planner or Router(dispatcher.directory, wish)
        self._opened: dict[tuple[str, m.HopKey], Link] = {}
        self._headway = Headway()
        self._slow_beats = Counter[Hop]()
        self._counted: set[str] = set()  # the nodes on which the directory counts this stream
        self._token_s: dict[Hop, float] = {}  # as each hop last reported it
        self._now = asyncio.get_running_loop().time
        self.began_at = self._now()  # older streams get room first

    def hop_times(self) -> list[HopTime]:
        return hop_times(self.route, self._token_s)

    def can_hold(self, tokens: int) -> bool:
        """Say whether this route, or another that the stream could move to, has the context for so many tokens."""
        return all(tokens <= hop.server.offer.context for hop in self.route) or self._planner.can_cover(tokens)

    def carry_tokens(self) -> None:
        if (epoch := self.dispatcher.epochs.get(self._id)) is not None:
            epoch.carry_tokens()

    async def run(self) -> None:
        planner = self._planner
        try:
            with planner.stopwatch:
                self.route = await planner.find((), len(self.request.ids), self._close_hops)
                redial = None
                for number in itertools.count():
                    route = self.route
                    if (failure := await self._run_epoch(number, redial)) is None:
                        return
                    await self._recover(failure)
                    redial = failure.hop if failure.kind == "link" and self.route == route else None
        finally:
            self.dispatcher.epochs.pop(self._id, None)
            self._count_on(set())
            self._close_hops()

    async def _run_epoch(self, number: int, redial: int | None) -> Failure | None:
        """Return why the epoch failed, once that is known."""
        board, request, planner = self.dispatcher, self.request, self._planner
        self._count_on({hop.peer_id for hop in self.route})
        epoch = Epoch(board.connection.peers, request, self.route, self._id, number, board.timing)
        board.epochs[self._id] = epoch
        delivered = request.delivered
        paused_s = planner.stopwatch.paused_s
        age_s = max(1e-6, self._now() - self.began_at) if planner.is_running else 0.0
        with closing(Reconnection(board.connection.peers, board.directory, planner, epoch)) as reconnection:
            try:
                failure = await epoch.run(age_s, redial, partial(self._on_beat, epoch, reconnection))
            finally:
                hops = zip(epoch.route, epoch.keys, epoch.links, strict=False)
                self._opened |= {(hop.peer_id, key): link for hop, key, link in hops}
                self._note_pace(epoch)
            if failure is None:
                return None
            planner.is_running |= epoch.was_admitted
            has_advanced = self._headway.note_epoch(epoch.route, epoch.computed, len(request.ids), failure)
            if has_advanced or request.delivered > delivered or epoch.was_idle:
                planner.note_progress()
            if failure.kind == "lost" and failure.symptom:
                return await reconnection.explain(failure, len(request.ids))
        if failure.kind == "gone" and planner.stopwatch.paused_s > paused_s:
            return replace(failure, kind="outage")
        return failure

    def _on_beat(self, epoch: Epoch, reconnection: Reconnection) -> Failure | None:
        reconnection.note_heartbeat()
        return self._reconsider(epoch)

    def _note_pace(self, epoch: Epoch) -> None:
        """Our clock times only the whole route, so its nodes share the blame. Other routes then clear the innocent."""
        if (slowness := epoch.slowness()) is not None:
            peer_ids = dict.fromkeys(hop.peer_id for hop in epoch.route)
            share = slowness ** (1 / len(peer_ids)) if slowness > SLOW_FACTOR else 1.0
            for peer_id in peer_ids:
                self.dispatcher.directory.reputation.note_pace(peer_id, share)

    def _count_on(self, peer_ids: set[str]) -> None:
        directory = self.dispatcher.directory
        directory.own_streams += Counter(peer_ids)
        directory.own_streams -= Counter(self._counted)
        self._counted = peer_ids

    def _reconsider(self, epoch: Epoch) -> Failure | None:
        """Leave a node that is draining as soon as there is another, and a slow one if there is a better."""
        for index, hop in enumerate(epoch.route):
            if self.dispatcher.directory.objection_to(hop.peer_id):
                return Failure("wrong", index, "failed the audit of another stream")
        reports = [(index, report) for index, report in enumerate(epoch.reports) if report is not None]
        self._token_s = {epoch.route[index]: report.token_s for index, report in reports}
        draining = [index for index, report in reports if report.is_draining]
        self.dispatcher.directory.refresh_if_older(_SPARES_AGE_WHILE_DRAINING_S if draining else _SPARES_AGE_S)
        for index in draining:
            if self._planner.find_without(epoch.route, epoch.route[index].peer_id, len(self.request.ids)):
                return Failure("left", index, "is draining")
        for index, report in reports:
            hop, tokens = epoch.route[index], len(self.request.ids)
            fair_s = offered_compute_s((hop,)) * (1 + tokens / CONTEXT_DOUBLES_TIME)
            is_slow = report.token_s > SLOW_FACTOR * fair_s + _SLOW_AT_LEAST_S
            self._slow_beats[hop] = self._slow_beats[hop] + 1 if is_slow else 0
            if self._slow_beats[hop] >= SLOW_BEATS:
                self._slow_beats[hop] = 0
                if self._planner.is_worth_leaving(epoch.route, index, report.token_s, tokens):
                    return Failure(
                        "left", index, f"takes {1000 * report.token_s:.0f} ms a token, far more than it offered"
                    )
        return None

    async def _recover(self, failure: Failure) -> None:
        old, hop = self.route, self.route[failure.hop]
        if self._planner.note_failure(old, failure):
            log.info("%s. Trying the same route again.", _describe_break(old, failure))
            self.failovers += 1
            await self._planner.pause_before_retry()
            return
        if failure.kind == "full" and not self.request.is_wanted.is_set():
            self._close_hops()
            await self.request.is_wanted.wait()
        self.route = await self._planner.find(old, len(self.request.ids), self._close_hops)
        self._close_hops(keep=self.route)
        if failure.kind == "full" and (self.route == old or not self._planner.is_running):
            return
        self.failovers += 1
        new = " and ".join(str(each) for each in self.route if each not in old) or "the same route"
        if failure.kind in ("outage", "unreachable"):
            log.warning("%s. Going on with %s.", _describe_break(old, failure), new)
            return
        gone = "".join(f", and {each} is out too" for each in old if each not in (*self.route, hop))
        log.warning("Node %s %s%s. Going on with %s.", hop, failure.reason, gone, new)

    def _close_hops(self, keep: Route = ()) -> None:
        """What a closed hop computed stays in its node's prefix cache for as long as there is room."""
        kept = {(hop.peer_id, hop.layers) for hop in keep}
        for peer_id, key in list(self._opened):
            if (peer_id, (key.start, key.stop)) not in kept:
                self._opened.pop((peer_id, key)).send(m.Close(key, 0, min(len(self.request.ids), m.MAX_CONTEXT)))
