"""A node's side of the session protocol: it checks each message, and applies it to a hop."""

import asyncio
from collections import Counter

from layerswarm.common.tasks import Tasks
from layerswarm.common.units import format_ranges
from layerswarm.engine.runner import Engine
from layerswarm.node.serving.early_messages import EarlyMessages
from layerswarm.node.serving.forwarder import Forwarder
from layerswarm.node.serving.session_table import HopSession, SessionTable
from layerswarm.node.serving.worker import Worker
from layerswarm.protocol.messages import (
    Budget,
    Close,
    Facts,
    Failed,
    Heartbeat,
    Holding,
    HopMessage,
    Mask,
    NarrowStep,
    Offer,
    Open,
    Progress,
    Resume,
    Step,
)
from layerswarm.protocol.seals import numerics_of
from layerswarm.protocol.tensors import widen
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

_SWEEP_S = 1.0


def find_objection(plan: Open, sender: str, offer: Offer, vocab_size: int) -> str | None:
    """Say why a node with this offer will not open this hop."""
    key, ours, theirs = plan.key, offer.fingerprint, plan.fingerprint
    if key.client != sender:
        return "takes a session only from the client that owns it"
    if theirs != ours:
        return (
            f"serves the model {ours.config[:12]}/{ours.weights[:12]}, not {theirs.config[:12]}/{theirs.weights[:12]}"
        )
    if not offer.start <= key.start < key.stop <= offer.stop:
        return f"holds layers {format_ranges((offer.start, offer.stop))}, not {format_ranges((key.start, key.stop))}"
    if plan.numerics not in ("", numerics_of(offer)):
        return f"now runs as {numerics_of(offer)}"
    if plan.place > key.start:
        return f"cannot come after {plan.place} hops at layer {key.start}"
    if len(plan.ids) > offer.context:
        return f"holds streams of up to {offer.context} tokens, not {len(plan.ids)}"
    if max(plan.ids) >= vocab_size:
        return f"knows no token {max(plan.ids)}; the vocabulary has {vocab_size}"
    if plan.successor is None and plan.goal != "forward" and key.stop != offer.layer_count:
        return f"cannot predict tokens after layer {key.stop - 1}"
    samples_freely = plan.goal == "generate" and not plan.is_forced
    if plan.delivered > len(plan.ids) or (samples_freely and plan.delivered != len(plan.ids) - 1):
        return f"cannot answer {len(plan.ids)} tokens from position {plan.delivered}"
    return None


class Sessions:
    def __init__(self, peers: Peers, engine: Engine, offer: Offer, seats: SessionTable, worker: Worker) -> None:
        self._peers, self._spec, self._offer, self._seats, self._worker = peers, engine.spec, offer, seats, worker
        self._early = EarlyMessages()
        self._arrivals = Counter[str]()  # steps, by sender
        self._is_draining = False
        self._traffic = Forwarder(peers, engine, offer.context, seats, worker)
        self._tasks = Tasks()
        self._now = asyncio.get_running_loop().time
        peers.handle(Open, self._open)
        peers.handle(Step, self._from_predecessor)
        peers.handle(NarrowStep, self._take_narrow_step)
        peers.handle(Resume, self._from_predecessor)
        peers.handle(Holding, self._resume_sending)
        peers.handle(Heartbeat, self._answer_heartbeat)
        peers.handle(Budget, self._steer)
        peers.handle(Mask, self._steer)
        peers.handle(Facts, self._steer)
        peers.handle(Close, self._close)
        peers.on_link_closed(self._link_closed)

    def _open(self, link: Link, plan: Open) -> Progress | Failed | None:
        if (objection := find_objection(plan, link.peer_id, self._offer, self._spec.vocab_size)) is not None:
            return Failed(plan.key, plan.epoch, "refused", objection)
        if (seat := self._seats.get(plan.key)) is None:
            if self._is_draining:
                return Failed(plan.key, plan.epoch, "refused", "is draining")
            if (seat := self._seats.admit(plan, link)) is None:
                is_doubled = self._seats.is_doubled(plan, len(plan.ids))
                return Failed(plan.key, plan.epoch, "full", "has no room for another stream", is_doubled)
        elif plan.epoch <= seat.hop.plan.epoch or not self._reopen(seat, link, plan):
            return None
        seat.seal = self._traffic.sealer.seal
        if not seat.hop.predicts:
            seat.sender = self._tasks.spawn(self._traffic.send_outputs(seat))
        elif plan.ring is not None:
            seat.sender = self._tasks.spawn(self._traffic.ring.keep_link(seat, plan.ring))
            seat.on_sampled = self._traffic.ring.hand_on
        for sender, message in self._early.take(plan.key):
            if (reply := self._from_predecessor(sender, message)) is not None:
                sender.send(reply)
        self._worker.wake()
        return self._progress(seat)

    def _reopen(self, seat: HopSession, link: Link, plan: Open) -> bool:
        if seat.sender is not None:
            seat.sender.cancel()
        if plan.redial and seat.onward is not None and seat.onward is not seat.client:
            for each in self._peers.links_to(seat.onward.peer_id):  # they all take the same path
                if each.opened_at <= seat.onward.closed_at:  # a later one is another stream's redial
                    each.close("stopped carrying steps")
        seat.client, seat.onward, seat.heard_at = link, None, self._now()
        seat.ring_link, seat.ringed, seat.holding = None, 0, None
        seat.hop.open(plan)
        seat.skip_cached()
        return self._seats.grow(seat, len(plan.ids))

    def _take_narrow_step(self, link: Link, step: NarrowStep) -> Holding | Progress | None:
        return self._from_predecessor(link, widen(step, self._spec.hidden_size))

    def _from_predecessor(self, link: Link, message: Step | Resume) -> Holding | Progress | None:
        self._arrivals[link.peer_id] += 1
        if (seat := self._seats.get(message.key)) is None or message.epoch > seat.hop.plan.epoch:
            self._early.hold(link, message, self._now())
            return None
        if isinstance(message, Step):
            self._traffic.take_step(seat, message, link.peer_id)
        elif (message.epoch, link.peer_id) == (seat.hop.plan.epoch, seat.hop.plan.predecessor):
            return Holding(message.asker, message.epoch, seat.hop.received, b"".join(seat.hop.digests[-1:]))
        # A client's heartbeats can be stuck behind the activations that it uploads.
        is_upload = link is seat.client and isinstance(message, Step) and message.activations
        return self._progress(seat) if is_upload else None

    def _current_seat(self, message: HopMessage) -> HopSession | None:
        seat = self._seats.get(message.key)
        return seat if seat is not None and seat.hop.plan.epoch == message.epoch else None

    def _resume_sending(self, link: Link, holding: Holding) -> None:
        if (seat := self._current_seat(holding)) is not None and link is seat.onward:
            seat.holding = holding
            seat.has_output.set()

    def _steer(self, link: Link, message: Budget | Mask | Facts) -> None:
        if (seat := self._current_seat(message)) is None or link is not seat.client:
            return
        if isinstance(message, Facts):
            self._traffic.take_facts(seat, message)
        elif isinstance(message, Mask):
            seat.hop.mask = message.position, message.allowed
            self._worker.wake()
        else:
            seat.hop.budget = message.length
            self._traffic.ring.hand_on(seat)

    def _answer_heartbeat(self, link: Link, heartbeat: Heartbeat) -> Progress | Failed:
        if (seat := self._current_seat(heartbeat)) is None or link is not seat.client:
            return Failed(heartbeat.key, heartbeat.epoch, "gone", "no longer holds the session")
        seat.is_paused = heartbeat.paused
        if seat.onward is not None:
            seat.onward.keep_alive()
        return self._progress(seat)

    def _progress(self, seat: HopSession) -> Progress:
        hop, plan, seat.heard_at = seat.hop, seat.hop.plan, self._now()
        arrivals, inbound = self._arrivals[plan.predecessor], self._peers.open_link(plan.predecessor)
        if inbound is not None and inbound.circuit is not None:  # through a capped relay, one step can take long
            arrivals += inbound.circuit.pieces_received
        counts = hop.received, hop.computed, self._worker.passes, arrivals
        return Progress(
            plan.key,
            plan.epoch,
            *counts,
            min(seat.token_s, 3600),
            self._is_draining,
            seat.ringed,
            self._seats.busy_streams(),
        )

    def drain(self) -> None:
        self._is_draining = True
        for seat in self._seats:
            seat.client.send(self._progress(seat))

    def close(self) -> None:
        self._peers.forget_handlers(self)
        for seat in self._seats:
            self._seats.evict(seat, "refused", "no longer serves these layers")

    def _close(self, link: Link, close: Close) -> None:
        if (seat := self._seats.get(close.key)) is not None and link.peer_id == close.key.client:
            seat.hop.drop_from(close.length)
            self._seats.free(seat)

    def _link_closed(self, link: Link) -> None:
        self._arrivals.pop(link.peer_id, None)
        for seat in self._seats:
            if seat.client is link:
                self._seats.free(seat)
            elif seat.onward is link:
                seat.report("link", link.failure or "closed the connection")

    async def sweep_forever(self, idle_timeout_s: float) -> None:
        """Free what silent clients left behind."""
        try:
            while True:
                await asyncio.sleep(_SWEEP_S)
                self._early.expire(self._now())
                self._seats.trim()
                for seat in self._seats:
                    if seat.heard_at + idle_timeout_s < self._now():
                        self._seats.evict(seat, "gone", "dropped the session, because the client was silent")
        finally:
            await self._tasks.close()
