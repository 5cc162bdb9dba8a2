"""A node's side of the session protocol: it checks each message, and applies it to a hop."""

import asyncio
from collections import Counter
from collections.abc import Callable

from layerswarm.common.tasks import Tasks
from layerswarm.common.units import format_ranges
from layerswarm.engine.runner import Engine
from layerswarm.model.formats import dtype_for
from layerswarm.model.spec import FORBIDDEN_CUT
from layerswarm.node.archive.archive import Archive
from layerswarm.node.attachments.receiver import AttachmentReceiver
from layerswarm.node.drafting.drafter import Drafting
from layerswarm.node.serving.early_messages import EarlyMessages
from layerswarm.node.serving.forwarder import Forwarder
from layerswarm.node.serving.sealer import Sealer
from layerswarm.node.serving.session_table import HopSession, SessionTable
from layerswarm.node.serving.worker import Worker
from layerswarm.protocol.attachments import FaultError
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
    PathMask,
    Progress,
    Results,
    Resume,
    Step,
)
from layerswarm.protocol.seals import numerics_of
from layerswarm.protocol.tensors import widen
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

_SWEEP_S = 1.0

Gate = Callable[[Open], Failed | None]  # may refuse a new session


def find_objection(
    plan: Open, sender: str, offer: Offer, vocab_size: int, can_cut: Callable[[int], bool] = lambda _layer: True
) -> str | None:
    """Say why a node with this offer will not open this hop."""
    key = plan.key
    ours = offer.fingerprint
    theirs = plan.fingerprint
    if key.client != sender:
        return "takes a session only from the client that owns it"
    if theirs != ours:
        return (
            f"serves the model {ours.config[:12]}/{ours.weights[:12]}, not {theirs.config[:12]}/{theirs.weights[:12]}"
        )
    if not offer.start <= key.start < key.stop <= offer.stop:
        return f"holds layers {format_ranges((offer.start, offer.stop))}, not {format_ranges((key.start, key.stop))}"
    if not can_cut(key.start) or not can_cut(key.stop):
        return FORBIDDEN_CUT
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
    """Takes the session protocol's messages, and gives each to the part that owns it. It owns the links to clients."""

    def __init__(
        self,
        peers: Peers,
        engine: Engine,
        offer: Offer,
        table: SessionTable,
        worker: Worker,
        attachments: AttachmentReceiver,
        archive: Archive,
        drafting: Drafting | None = None,
    ) -> None:
        self.gate: Gate | None = None
        self._peers = peers
        self._spec = engine.spec
        self._dtype = dtype_for(engine.precision)
        self._offer = offer
        self._table = table
        self._worker = worker
        self._attachments = attachments
        self._archive = archive
        self._early = EarlyMessages()
        self._arrivals = Counter[str]()  # steps, by sender
        self._is_draining = False
        self._tasks = Tasks()
        self._forwarder = Forwarder(peers, engine, offer.context, table, worker, self._tasks, drafting)
        self._now = asyncio.get_running_loop().time
        worker.on_computed = self._take_computed
        table.on_free = self._wind_up
        table.trim_archive = archive.trim
        archive.fit_to(table.capacity_bytes)
        peers.handle(Open, self._open)
        peers.handle(Step, self._from_predecessor)
        peers.handle(NarrowStep, self._take_narrow_step)
        peers.handle(Resume, self._from_predecessor)
        peers.handle(Holding, self._resume_sending)
        peers.handle(Heartbeat, self._answer_heartbeat)
        peers.handle(Budget, self._steer)
        peers.handle(Mask, self._steer)
        peers.handle(PathMask, self._steer)
        peers.handle(Facts, self._steer)
        peers.handle(Close, self._close)
        peers.on_link_closed(self._link_closed)

    def _open(self, link: Link, plan: Open) -> Progress | Failed | None:
        objection = find_objection(plan, link.peer_id, self._offer, self._spec.vocab_size, self._spec.can_cut)
        if objection is not None:
            return Failed(plan.key, plan.epoch, "refused", objection)
        session = self._table.get(plan.key)
        if session is None:
            if self._is_draining:
                return Failed(plan.key, plan.epoch, "refused", "is draining")
            refusal = self.gate(plan) if self.gate else None
            if refusal is not None:
                return refusal
            try:
                with self._attachments.context_for(plan) as context:
                    session = self._table.admit(plan, link, Sealer(self._peers.identity, self._dtype), context)
            except FaultError as error:
                return Failed(plan.key, plan.epoch, error.fault, error.reason)
            if session is None:
                is_doubled = self._table.is_doubled(plan, len(plan.ids))
                return Failed(plan.key, plan.epoch, "full", "has no room for another stream", is_doubled)
        elif plan.attachments != session.hop.plan.attachments:
            return Failed(plan.key, plan.epoch, "refused", "cannot change the attachments of a session")
        elif plan.epoch <= session.hop.plan.epoch or not self._reopen(session, link, plan):
            return None
        if plan.keeps_outputs:
            session.sealer.keep_in(self._archive.open(plan.key, self._dtype))
        self._forwarder.start(session)
        for sender, message in self._early.take(plan.key):
            reply = self._from_predecessor(sender, message)
            if reply is not None:
                sender.send(reply)
        self._worker.wake()
        return self._progress(session)

    def _reopen(self, session: HopSession, link: Link, plan: Open) -> bool:
        """Move a session into a new epoch. Return False if it was freed instead."""
        onward = self._forwarder.onward_link(session)
        self._forwarder.stop(session)
        if plan.redial and onward is not None and onward is not session.client.link:
            self._close_path(onward)
        if session not in self._table:
            return False
        session.client.link = link
        session.client.heard_at = self._now()
        session.hop.open(plan)
        self._table.skip_cached(session)
        self._table.rewind_to_cache(session)  # before its predecessor asks what it holds
        return self._table.grow(session, len(plan.ids))

    def _wind_up(self, session: HopSession) -> None:
        self._forwarder.stop(session)
        self._archive.close(session.key)

    def _close_path(self, failed: Link) -> None:
        for link in self._peers.links_to(failed.peer_id):  # they all take the same path
            if link.opened_at <= failed.closed_at:  # a later one is another stream's redial
                link.close("stopped carrying steps")

    def _take_narrow_step(self, link: Link, step: NarrowStep) -> Holding | Progress | None:
        return self._from_predecessor(link, widen(step, self._spec.residual_size))

    def _from_predecessor(self, link: Link, message: Step | Resume) -> Holding | Progress | None:
        self._arrivals[link.peer_id] += 1
        session = self._table.get(message.key)
        if session is None or message.epoch > session.hop.plan.epoch:
            self._early.hold(link, message, self._now())
            return None
        hop = session.hop
        if isinstance(message, Resume):
            if message.epoch != hop.plan.epoch or link.peer_id != hop.plan.predecessor:
                return None
            digest = hop.digests[-1] if hop.digests else b""
            return Holding(message.asker, message.epoch, hop.received, digest)
        self._forwarder.take_step(session, message, link.peer_id)
        # A client's heartbeats can be stuck behind the activations that it uploads.
        is_upload = link is session.client.link and message.activations is not None
        return self._progress(session) if is_upload else None

    def _current_session(self, message: HopMessage) -> HopSession | None:
        session = self._table.get(message.key)
        if session is None or session.hop.plan.epoch != message.epoch:
            return None
        return session

    def _resume_sending(self, link: Link, holding: Holding) -> None:
        session = self._current_session(holding)
        if session is not None:
            self._forwarder.take_holding(session, link, holding)

    def _steer(self, link: Link, message: Budget | Mask | PathMask | Facts) -> None:
        session = self._current_session(message)
        if session is None or link is not session.client.link:
            return
        if isinstance(message, Facts):
            self._forwarder.take_facts(session, message)
        elif isinstance(message, PathMask):
            self._forwarder.take_mask(session, message)
        elif isinstance(message, Mask):
            session.hop.set_mask(message.position, message.allowed)
            self._worker.wake()
        else:
            self._forwarder.set_budget(session, message.length)

    def _answer_heartbeat(self, link: Link, heartbeat: Heartbeat) -> Progress | Failed:
        session = self._current_session(heartbeat)
        if session is None or link is not session.client.link:
            return Failed(heartbeat.key, heartbeat.epoch, "gone", "no longer holds the session")
        self._table.set_paused(session, heartbeat.paused)
        self._forwarder.note_heartbeat(session, heartbeat)
        ledger = self._archive.get(session.key)
        if ledger is not None:
            ledger.settle(heartbeat.settled, heartbeat.digest)
        onward = self._forwarder.onward_link(session)
        if onward is not None:
            onward.keep_alive()
        return self._progress(session)

    def _progress(self, session: HopSession) -> Progress:
        """Answer a session's client, which thereby counts as heard."""
        session.client.heard_at = self._now()
        hop = session.hop
        arrivals = self._arrivals[hop.plan.predecessor]
        inbound = self._peers.open_link(hop.plan.predecessor)
        if inbound is not None and inbound.circuit is not None:  # through a capped relay, one step can take long
            arrivals += inbound.circuit.pieces_received
        return Progress(
            key=session.key,
            epoch=hop.plan.epoch,
            received=hop.received,
            computed=hop.computed,
            passes=self._worker.passes,
            arrivals=arrivals,
            token_s=min(session.timing.token_s, 3600),
            is_draining=self._is_draining,
            ringed=self._forwarder.ringed(session),
            streams=self._table.busy_streams(),
        )

    def drain(self) -> None:
        self._is_draining = True
        for session in self._table:
            session.client.link.send(self._progress(session))

    def close(self) -> None:
        self._peers.forget_handlers(self)
        for session in self._table:
            self._archive.forget(session.key)
            self._table.evict(session, "refused", "no longer serves these layers")

    def _close(self, link: Link, close: Close) -> None:
        session = self._table.get(close.key)
        if session is not None and link.peer_id == close.key.client:
            if not close.keeps_outputs:
                self._archive.forget(close.key)
            session.hop.drop_from(close.length)
            self._table.free(session)

    def _take_computed(self, session: HopSession, results: Results | None) -> None:
        self._forwarder.send_computed(session, results)
        if session.client.link.failure is not None and session in self._table:
            self._table.free(session)

    def _link_closed(self, link: Link) -> None:
        """A session that is in a batch is freed after it, so that a link which is often reset loses no work."""
        self._arrivals.pop(link.peer_id, None)
        for session in self._table:
            if session.client.link is link:
                if not self._worker.is_computing(session):
                    self._table.free(session)
            elif self._forwarder.onward_link(session) is link:
                session.report("link", link.failure or "closed the connection")

    async def sweep_forever(self, idle_timeout_s: float) -> None:
        """Free what silent clients left behind."""
        try:
            while True:
                await asyncio.sleep(_SWEEP_S)
                self._early.expire(self._now())
                self._table.trim()
                for session in self._table:
                    ledger = self._archive.get(session.key)
                    if session.client.heard_at + idle_timeout_s < self._now():
                        self._table.evict(session, "gone", "dropped the session, because the client was silent")
                    elif ledger is not None and ledger.is_overrun(session.hop.plan.epoch):
                        self._table.evict(session, "gone", "has had too many of its outputs replaced")
        finally:
            await self._tasks.close()
