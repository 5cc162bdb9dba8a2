"""Steps on their way into a node's hops, and out of them."""

import asyncio

from msgspec.structs import replace

from layerswarm.common.errors import PeerError
from layerswarm.engine.runner import Engine
from layerswarm.model.formats import dtype_for
from layerswarm.node.serving.hop import ContradictionError
from layerswarm.node.serving.ring import Ring
from layerswarm.node.serving.sealer import Sealer
from layerswarm.node.serving.session_table import HopSession, SessionTable
from layerswarm.node.serving.worker import Worker
from layerswarm.protocol.messages import MAX_CONTEXT, Facts, Resume, Step
from layerswarm.protocol.tensors import (
    VALUE_BYTES,
    join_rows,
    narrow,
    pack,
    read_activations,
    split_rows,
    tokens_per_step,
)
from layerswarm.protocol.transport.peers import Peers

_CONTRADICTS = "sent other tokens than the client gave"


class Forwarder:
    def __init__(self, peers: Peers, engine: Engine, context: int, seats: SessionTable, worker: Worker) -> None:
        self.ring = Ring(peers, self._take_own_step)
        self._peers, self._spec, self._context, self._seats, self._worker = peers, engine.spec, context, seats, worker
        self._dtype = dtype_for(engine.precision)
        self.sealer = Sealer(peers.identity, self._dtype)
        self._now = asyncio.get_running_loop().time

    def _take_own_step(self, step: Step) -> None:
        if (seat := self._seats.get(step.key)) is not None:
            self.take_step(seat, step, self._peers.peer_id)

    def take_step(self, seat: HopSession, step: Step, sender: str) -> None:
        hop, facts = seat.hop, max(0, len(step.ids) - step.guesses)
        if step.epoch != hop.plan.epoch or sender not in (hop.plan.predecessor, hop.plan.ring_from):
            return
        if sender != hop.plan.predecessor:
            seat.ringed = min(step.position + facts, MAX_CONTEXT)
        try:
            if facts == len(step.ids) or step.key.start:
                self._apply(seat, step)
                return
            if facts:
                self._apply(seat, replace(step, ids=step.ids[:facts]))
            hint = replace(step, position=step.position + facts, ids=step.ids[facts:])
            fits = seat in self._seats and self._seats.has_room(seat, step.position + len(step.ids))
            if fits and hop.extends(hint.position, hint.ids):
                self._apply(seat, hint)
        except PeerError as error:
            if sender == hop.plan.predecessor:  # the client carries what a bad ring does not
                self._seats.evict(seat, "input", str(error))

    def take_facts(self, seat: HopSession, facts: Facts) -> None:
        try:
            if facts.position + len(facts.ids) <= self._context:
                seat.hop.learn(facts.position, facts.ids)
                self._worker.wake()
        except ContradictionError:
            self._seats.evict(seat, "input", _CONTRADICTS)

    def _apply(self, seat: HopSession, step: Step) -> None:
        end = step.position + len(step.ids)
        if end > self._context or max(step.ids) >= self._spec.vocab_size:
            raise PeerError("sent a token outside the vocabulary or past the context")
        rows = as_sent = [b""] * len(step.ids)
        if step.key.start:
            values, given = read_activations(step, self._spec.hidden_size), step.activations
            assert given is not None
            rows = as_sent = split_rows(given)
            if given.dtype != self._dtype:
                rows = split_rows(pack(values, self._dtype))
        if step.position <= seat.hop.received and self._seats.grow(seat, end):
            if seat.hop.received == seat.hop.computed:
                seat.due_since = self._now()
            try:
                self.sealer.check(seat.hop, step, seat.hop.receive(step.position, step.ids, rows, as_sent))
            except ContradictionError:
                raise PeerError(_CONTRADICTS) from None
            seat.skip_cached()
            if seat.hop.sent != seat.hop.computed:
                seat.has_output.set()
            self._worker.wake()

    async def send_outputs(self, seat: HopSession) -> None:
        hop, plan = seat.hop, seat.hop.plan
        limit = tokens_per_step(self._spec.hidden_size * VALUE_BYTES[self._dtype])
        try:
            link, key = seat.client, plan.key
            if plan.successor is not None:
                link = seat.onward = await self._peers.connect(plan.successor.contact)
                key = replace(key, start=key.stop, stop=plan.successor.stop)
                if hop.sent is None:
                    link.send(Resume(key, plan.epoch, asker=plan.key))
            while True:
                await link.wait_for_room()
                if hop.sent is None and seat.holding is not None:
                    hop.sent = self.sealer.resume_from(hop, seat.holding)
                if (output := hop.take_output(limit)) is None:
                    seat.has_output.clear()
                    await seat.has_output.wait()
                else:
                    position, ids, rows = output
                    seals = self.sealer.seal(hop, position, len(ids))
                    step = Step(key, plan.epoch, position, tuple(ids), join_rows(rows, self._dtype), seals=seals)
                    link.send(narrow(step) if plan.wire == "int8" and plan.successor is not None else step)
        except PeerError as error:
            seat.report("link", str(error))
