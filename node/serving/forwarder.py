"""Steps on their way into a node's hops, and outputs and results on their way out."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from layerswarm.common.errors import PeerError
from layerswarm.common.tasks import Tasks
from layerswarm.engine.runner import Engine
from layerswarm.model.formats import dtype_for
from layerswarm.node.drafting.drafter import Drafter, Drafting
from layerswarm.node.drafting.lookahead import HeldMask
from layerswarm.node.serving.hop import ContradictionError, Sibling
from layerswarm.node.serving.ring import Ring
from layerswarm.node.serving.sealer import sends_int8
from layerswarm.node.serving.session_table import HopSession, SessionTable
from layerswarm.node.serving.worker import Worker
from layerswarm.protocol.messages import (
    MAX_CONTEXT,
    Facts,
    Heartbeat,
    Holding,
    HopKey,
    NarrowStep,
    PathMask,
    Results,
    Resume,
    RunnerUp,
    Step,
)
from layerswarm.protocol.tensors import (
    VALUE_BYTES,
    check_activations,
    convert,
    join_rows,
    narrow,
    rows_of,
    split_rows,
    tokens_per_step,
)
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

_CONTRADICTS = "sent other tokens than the client gave"


@dataclass
class _Flow:
    """A session's traffic in one epoch."""

    task: asyncio.Task[None] | None = None  # sends its outputs, or keeps its ring's link
    onward: Link | None = None  # to its successor
    receiver: tuple[Link, HopKey] | None = None  # of its outputs, once that is connected
    holding: Holding | None = None  # what the successor says that it holds
    has_output: asyncio.Event = field(default_factory=asyncio.Event)
    ringed: int = 0  # of a first hop: how far the ring has brought the stream
    certain: int = 0  # of a first hop: so many of its ids are no draft tokens


class Forwarder:
    """Checks the steps that reach each session, and sends on what it computes. It owns the links to successors."""

    def __init__(
        self,
        peers: Peers,
        engine: Engine,
        context: int,
        table: SessionTable,
        worker: Worker,
        tasks: Tasks,
        drafting: Drafting | None = None,
    ) -> None:
        self._peers = peers
        self._spec = engine.spec
        self._dtype = dtype_for(engine.precision)
        self._step_tokens = tokens_per_step(self._spec.residual_size * VALUE_BYTES[self._dtype])
        self._context = context
        self._table = table
        self._worker = worker
        self._tasks = tasks
        self._ring = Ring(peers, self._take_own_step)
        self._flows: dict[HopSession, _Flow] = {}
        self._drafter = Drafter(engine, context, table, worker, drafting)
        self._drafter.run_in(tasks)

    def start(self, session: HopSession) -> None:
        """Begin the traffic of the epoch that a session has just entered."""
        flow = _Flow(certain=len(session.hop.plan.ids))
        self._flows[session] = flow
        if not session.hop.predicts:
            flow.task = self._tasks.spawn(self._send_outputs(session, flow))
        elif session.hop.plan.ring is not None:
            self._drafter.start(session, self._ring)
            keeping = self._ring.keep_link(session, session.hop.plan.ring, partial(self._hand_on, session))
            flow.task = self._tasks.spawn(keeping)

    def stop(self, session: HopSession) -> None:
        self._ring.forget(session)
        self._drafter.stop(session)
        flow = self._flows.pop(session, None)
        if flow is not None and flow.task is not None:
            flow.task.cancel()
            flow.task = None  # its traceback leads back here, and that cycle would keep the session's cache alive

    def onward_link(self, session: HopSession) -> Link | None:
        flow = self._flows.get(session)
        return flow.onward if flow else None

    def ringed(self, session: HopSession) -> int:
        flow = self._flows.get(session)
        return flow.ringed if flow else 0

    def _take_own_step(self, step: Step) -> None:
        session = self._table.get(step.key)
        if session is not None:
            self.take_step(session, step, self._peers.peer_id)

    def take_step(self, session: HopSession, step: Step, sender: str) -> None:
        plan = session.hop.plan
        if step.epoch != plan.epoch or sender not in (plan.predecessor, plan.ring_from):
            return
        facts = max(0, len(step.ids) - step.guesses)
        if sender != plan.predecessor:
            self._flows[session].ringed = min(step.position + facts, MAX_CONTEXT)
        try:
            if session.hop.embeds:
                self._apply_with_drafts(session, step, facts, is_from_ring=sender != plan.predecessor)
            else:
                self._apply(session, step)
        except PeerError as error:
            if sender == plan.predecessor:  # the client carries what a bad ring does not
                self._table.evict(session, "input", str(error))

    def take_facts(self, session: HopSession, facts: Facts) -> None:
        if facts.position + len(facts.ids) > self._context:
            return
        try:
            session.hop.learn(facts.position, facts.ids)
        except ContradictionError:
            self._table.evict(session, "input", _CONTRADICTS)
        else:
            self._worker.wake()

    def _apply_with_drafts(self, session: HopSession, step: Step, facts: int, *, is_from_ring: bool) -> None:
        """Draft tokens never preempt a stream. The ring's may replace other draft tokens, and the client's nothing."""
        flow = self._flows[session]
        if facts:
            self._apply(session, replace(step, ids=step.ids[:facts], runner_ups=()))
            if step.position <= flow.certain:
                flow.certain = max(flow.certain, step.position + facts)
        if facts == len(step.ids):
            return
        drafts = replace(step, position=step.position + facts, ids=step.ids[facts:])
        fits = session in self._table and self._table.has_room(session, step.position + len(step.ids))
        binding = drafts.ids[: max(0, flow.certain - drafts.position)] if is_from_ring else drafts.ids
        if fits and session.hop.extends(drafts.position, binding):
            self._apply(session, drafts)

    def _apply(self, session: HopSession, step: Step) -> None:
        hop = session.hop
        end = step.position + len(step.ids)
        if end > self._context or max(step.ids) >= self._spec.vocab_size:
            raise PeerError("sent a token outside the vocabulary or past the context")
        rows, as_sent = self._read_rows(step)
        if step.position > hop.received or not self._table.grow(session, end):
            return
        self._worker.note_arrival(session)
        try:
            taken = hop.receive(step.position, step.ids, rows, as_sent)
        except ContradictionError:
            raise PeerError(_CONTRADICTS) from None
        session.sealer.check(hop, step, taken)
        self._table.skip_cached(session)
        for runner_up in step.runner_ups:
            hop.receive_runner_up(self._read_runner_up(step, runner_up))
        if hop.sent != hop.computed and not hop.predicts:
            self._flows[session].has_output.set()
        self._worker.wake()

    def _read_rows(self, step: Step) -> tuple[list[bytes], list[bytes]]:
        """Return a step's rows in this node's type, and as they were sent."""
        if step.key.start == 0:
            empty = [b""] * len(step.ids)
            return empty, empty
        activations = check_activations(step, self._spec.residual_size)
        as_sent = split_rows(activations)
        if activations.dtype == self._dtype:
            return as_sent, as_sent
        return split_rows(convert(activations, self._dtype)), as_sent

    def _read_runner_up(self, step: Step, runner_up: RunnerUp) -> Sibling:
        if runner_up.position >= self._context or runner_up.token >= self._spec.vocab_size:
            raise PeerError("sent a runner-up outside the vocabulary or past the context")
        rows, _ = self._read_rows(replace(step, ids=(runner_up.token,), activations=runner_up.activations))
        return Sibling(runner_up.position, runner_up.token, rows[0])

    def take_mask(self, session: HopSession, mask: PathMask) -> None:
        held = HeldMask(mask.deflated, self._spec.vocab_size, mask.dictated)
        session.hop.add_mask(mask.position, mask.after, held)
        self._worker.wake()
        self._drafter.advance(session)

    def note_heartbeat(self, session: HopSession, heartbeat: Heartbeat) -> None:
        self._drafter.note_heartbeat(session, heartbeat)

    def take_holding(self, session: HopSession, link: Link, holding: Holding) -> None:
        flow = self._flows[session]
        if link is flow.onward:
            flow.holding = holding
            flow.has_output.set()

    def set_budget(self, session: HopSession, length: int) -> None:
        session.hop.set_budget(length)
        self._hand_on(session)

    def _hand_on(self, session: HopSession) -> None:
        self._ring.hand_on(session)
        self._drafter.advance(session)

    def send_computed(self, session: HopSession, results: Results | None) -> None:
        """Send on what a batch has just added to a session: its outputs, or on a last hop its results."""
        hop = session.hop
        if not hop.predicts:
            flow = self._flows[session]
            self._send_while_room(session, flow)
            if hop.sent != hop.computed:
                flow.has_output.set()
            return
        if results is not None:
            rows = hop.outputs[results.position : results.position + len(results.ids)]
            seals = session.sealer.seal(hop, results.position, rows)
            if self._ring.has_link(session):  # the next token waits for this write, and not for the client's
                self._ring.hand_on(session)
            session.client.link.send(replace(self._drafter.with_counts(session, results), seals=seals))
        self._hand_on(session)

    async def _send_outputs(self, session: HopSession, flow: _Flow) -> None:
        """Send the outputs that could not leave as they were computed: there was no link yet, or no room on it."""
        try:
            flow.receiver = await self._connect_onward(session, flow)
            link, key = flow.receiver
            while True:
                await link.wait_for_room(key.session)
                flow.has_output.clear()
                self._send_while_room(session, flow)
                if link.has_room_for(key.session):
                    await flow.has_output.wait()
        except PeerError as error:
            session.report("link", str(error))

    def _send_while_room(self, session: HopSession, flow: _Flow) -> None:
        if flow.receiver is None:
            return
        link, key = flow.receiver
        hop = session.hop
        if hop.sent is None and flow.holding is not None:
            position = session.sealer.resume_from(hop, flow.holding)
            if position is not None:
                hop.send_from(position)
        while link.has_room_for(key.session):
            output = hop.take_output(self._step_tokens)
            if output is None:
                return
            link.send(self._sealed_step(session, key, *output))

    async def _connect_onward(self, session: HopSession, flow: _Flow) -> tuple[Link, HopKey]:
        """Return the link and the key of whoever gets the outputs: the successor, or else the client."""
        plan = session.hop.plan
        if plan.successor is None:
            return session.client.link, plan.key
        link = await self._peers.connect(plan.successor.contact)
        flow.onward = link
        key = replace(plan.key, start=plan.key.stop, stop=plan.successor.stop)
        if session.hop.sent is None:
            link.send(Resume(key, plan.epoch, asker=plan.key))
        return link, key

    def _sealed_step(
        self, session: HopSession, key: HopKey, position: int, ids: Sequence[int], rows: Sequence[bytes]
    ) -> Step | NarrowStep:
        hop = session.hop
        step = Step(key, hop.plan.epoch, position, tuple(ids), join_rows(rows, self._dtype))
        if not sends_int8(hop.plan):
            runner_ups = tuple(
                RunnerUp(each.position, each.token, join_rows([each.row], self._dtype))
                for each in hop.take_runner_ups_for_successor()
            )
            return replace(step, seals=session.sealer.seal(hop, position, rows), runner_ups=runner_ups)
        narrow_step = narrow(step)
        if not hop.plan.numerics:
            return narrow_step
        return replace(narrow_step, seals=session.sealer.seal(hop, position, rows_of(narrow_step)))
