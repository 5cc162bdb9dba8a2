"""One attempt to run a session on one route, until it is finished or something fails."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from layerswarm.client.decoding.speculation import Speculation
from layerswarm.client.session.failure_detector import Failure, FailureDetector, Timing, blame
from layerswarm.client.session.flow_control import FlowControl, ReadWindow
from layerswarm.client.session.pace import PaceMeter
from layerswarm.client.session.plan import EpochPlan
from layerswarm.client.session.request import Rows
from layerswarm.client.session.transcript import Transcript
from layerswarm.common.errors import PeerError
from layerswarm.common.tasks import Tasks
from layerswarm.common.waiting import wait_for_event
from layerswarm.drafting.odds import Conditions
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.seals import output_digest
from layerswarm.protocol.tensors import pack, tokens_per_step, unpack
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers
from layerswarm.routing.route import Hop

_SECOND_OPINION_S = 0.05  # a dead node shows first as its predecessor's broken link, and only then as our own


class Epoch:
    """Exchanges the messages with a route's hops. Flow control says what to send, the failure detector when to stop.

    `on_admitted` is called once every hop has taken the session.
    """

    def __init__(
        self,
        plan: EpochPlan,
        transcript: Transcript,
        window: ReadWindow,
        speculation: Speculation | None,
        timing: Timing,
        on_admitted: Callable[[], None],
    ) -> None:
        self.route = plan.route
        self.keys = plan.keys
        self.links: list[Link] = []
        self.was_idle = False  # at some heartbeat every hop had answered, and nothing was asked of them
        self._plan = plan
        self._transcript = transcript
        self._window = window
        self._speculation = speculation
        self._heartbeat_s = timing.heartbeat_s
        self._on_admitted = on_admitted
        self._now = asyncio.get_running_loop().time
        self._flow_control = FlowControl(transcript, window, plan, self._now())
        self._detector = FailureDetector(len(self.route), timing, max(hop.server.round_trip_s for hop in self.route))
        self._pace = PaceMeter(transcript, plan, timing.heartbeat_s)
        can_pay = Conditions(plan.saved_s, plan.priced_s, streams=1).can_pay
        paying = speculation if can_pay else None
        self._last_hop_drafts = paying is not None and paying.prefers_last_hop and plan.last_hop_can_draft
        self._may_draft = paying is not None and paying.can_draft
        self._may_need_draft_room = self._last_hop_drafts or self._may_draft
        self._tasks = Tasks()
        self._opened_at = 0.0
        self._is_open = False
        self._is_uploading = False
        self._failure: Failure | None = None
        self._over = asyncio.Event()

    @property
    def reports(self) -> list[m.Progress | None]:
        return self._detector.reports

    @property
    def computed(self) -> dict[Hop, int]:
        """The positions that each hop last reported."""
        return {hop: report.computed for hop, report in zip(self.route, self.reports, strict=True) if report}

    @property
    def quiet_hops(self) -> list[int]:
        return self._detector.quiet_hops

    @property
    def was_admitted(self) -> bool:
        return self._detector.all_answered

    def slowness(self) -> float | None:
        """Return how many times as long as offered a token has taken by our own clock, if there have been enough."""
        return self._pace.slowness(self._conditions().streams)

    def _conditions(self) -> Conditions:
        reports = zip(self.route, self.reports, strict=True)
        streams = max(report.streams if report else hop.server.streams + 1 for hop, report in reports)
        return Conditions(self._plan.saved_s, self._plan.priced_s, streams)

    def _own_conditions(self) -> Conditions:
        """While the ring carries the last hop's draft tokens, the client's own would save nothing."""
        conditions = self._conditions()
        is_left_to_last_hop = self._last_hop_drafts and not self._flow_control.is_ring_broken
        return conditions._replace(delay_s=0.0) if is_left_to_last_hop else conditions

    async def run(
        self, peers: Peers, age_s: float, redial: int | None, on_heartbeat: Callable[[], Failure | None]
    ) -> Failure | None:
        """`redial` is the hop whose onward link failed in the last epoch. `on_heartbeat` may end this one."""
        with self._window.waking(self._send_what_is_due):
            context = self._transcript.request.context
            failure = await self._dial(peers) or await context.deliver(self.route, self.links)
            if failure is not None:
                return failure
            self._open_hops(age_s, redial)
            try:
                return await self._beat_until_over(on_heartbeat)
            finally:
                self.end()
                await self._tasks.close()

    def end(self) -> None:
        self._over.set()

    def _fail(self, failure: Failure) -> None:
        self._failure = failure
        self.end()

    async def _dial(self, peers: Peers) -> Failure | None:
        dials = (peers.connect(hop.server.contact) for hop in self.route)
        for index, outcome in enumerate(await asyncio.gather(*dials, return_exceptions=True)):
            if isinstance(outcome, PeerError):
                return Failure("lost", index, str(outcome), symptom="closed")
            if isinstance(outcome, BaseException):
                raise outcome
            self.links.append(outcome)
        return None

    def _open_hops(self, age_s: float, redial: int | None) -> None:
        self._opened_at = self._now()
        self._is_open = True
        drafts = None
        if self._last_hop_drafts:
            drafts = self._plan.draft_terms(self._conditions().streams)
            self._make_draft_room()
        self._flow_control.start()
        budget = self._flow_control.budget
        for index, link in enumerate(self.links):
            message = self._plan.open_message(
                index, self._transcript, age_s=age_s, redial=redial == index, budget=budget, drafts=drafts
            )
            link.send(message)
        if self._transcript.request.masks is not None and not self._transcript.request.is_forced:
            self._transcript.request.masks.begin_epoch(looks_ahead=self._last_hop_drafts)
        self._send_mask()
        if self._speculation is not None and self._speculation.can_draft:
            self._tasks.spawn(self._speculation.run(self._own_conditions, self._flow_control.limit, self._send_steps))

    # Heartbeats

    async def _beat_until_over(self, on_heartbeat: Callable[[], Failure | None]) -> Failure | None:
        while True:
            due_at = self._now() + self._heartbeat_s
            await wait_for_event(self._over, self._heartbeat_s)
            if self._failure is not None and self._failure.kind == "link":
                await asyncio.sleep(_SECOND_OPINION_S)
            if self._transcript.is_finished:
                return None
            is_own_delay = self._is_own_delay(due_at)  # before the detector counts this heartbeat
            failure = self._find_failure()
            if failure is not None:
                return failure
            if not is_own_delay:
                self._pace.note_heartbeat(self._flow_control.limit())
            self._send_heartbeats()
            failure = on_heartbeat()
            if failure is not None:
                return failure

    def _is_own_delay(self, due_at: float) -> bool:
        """Say whether this client was offline, did not run or owed a mask. Such time says nothing of the route."""
        is_late = self._now() > due_at + self._pace.fair_token_s(self._conditions().streams)
        return is_late or self._detector.hears_nobody or self._flow_control.owes_mask

    def _find_failure(self) -> Failure | None:
        for index, link in enumerate(self.links):
            if link.failure is not None:
                return Failure("lost", index, link.failure, symptom="closed")
        signs = [link.signs_of_life for link in self.links]
        failure = self._failure or self._detector.beat(self._flow_control.sent, self._transcript.delivered, signs)
        if failure is None or failure.kind != "link":
            return failure
        successor = short(self.route[failure.hop + 1].peer_id)
        return replace(failure, reason=f"cannot reach node {successor}, which {failure.reason}")

    def _send_heartbeats(self) -> None:
        first_report = self.reports[0]
        self._flow_control.note_heartbeat(first_report.ringed if first_report else 0)
        if self.was_admitted and self._transcript.delivered == len(self._transcript.ids):
            self.was_idle = True
        self._send_steps(insist=True)
        is_paused = self._flow_control.is_paused(self._now())
        streams = self._conditions().streams if self._last_hop_drafts else 0
        for index, (key, link) in enumerate(zip(self.keys, self.links, strict=True)):
            digest = output_digest(self._transcript.last_seals, index)
            link.send(m.Heartbeat(key, self._plan.number, is_paused, streams, self._transcript.delivered, digest))

    # Receiving

    def receive(self, link: Link, message: m.HopMessage) -> None:
        """Take a message about this session. One of another epoch, or from another link than its hop's, is dropped."""
        if self._over.is_set() or not self._is_open or message.epoch != self._plan.number:
            return
        if message.key not in self.keys:
            return
        index = self.keys.index(message.key)
        if link is not self.links[index]:
            return
        self._detector.note_message(index)
        is_last = index == len(self.route) - 1
        try:
            match message:
                case m.Results() if is_last:
                    self._transcript.take_results(message, self._flow_control.furthest, self.route)
                    if self._speculation is not None:
                        self._speculation.count_last_hops(message.drafted, message.accepted)
                    self._send_what_is_due()
                case m.Drafts() if is_last:
                    self._take_drafts(message)
                case m.Step() if is_last:
                    self._transcript.take_outputs(message)
                case m.Progress():
                    self._take_report(index, message)
                case m.Failed():
                    self._fail(blame(message, index, len(self.route)))
        except PeerError as error:
            self._fail(Failure("wrong", index, str(error)))
        if self._transcript.is_finished:
            self.end()

    def _take_drafts(self, drafts: m.Drafts) -> None:
        if self._plan.masks is not None and drafts.position == len(self._transcript.ids):
            self._plan.masks.expect(drafts.ids)
            self._send_mask()

    def _take_report(self, index: int, report: m.Progress) -> None:
        if index == len(self.route) - 1 and self.reports[index] is None:
            self._flow_control.note_round_trip(self._now() - self._opened_at)
        if index == 0:
            self._transcript.note_first_hop(report)
        self._detector.note_report(index, report)
        if self.was_admitted:
            self._on_admitted()
        inputs = self._transcript.request.inputs
        if index == 0 and inputs is not None and not self._is_uploading:
            self._is_uploading = True
            self._tasks.spawn(self._send_inputs(inputs, report.received))

    # Sending

    def _send_what_is_due(self) -> None:
        """Let the stream go on, after a token has come or been read."""
        if self._transcript.is_finished:
            self.end()
        if self._over.is_set() or not self._is_open:
            return
        plan = self._plan
        if len(self._transcript.ids) > plan.context:
            self._fail(Failure("full", plan.shortest_hop, f"holds only {plan.context} tokens"))
            return
        flow_control = self._flow_control
        flow_control.note_activity(self._now())
        self._send_mask()
        self._make_draft_room()
        budget = flow_control.next_budget()
        if budget is not None:
            self.links[-1].send(m.Budget(self.keys[-1], plan.number, budget))
        self._send_steps()
        if self._speculation is not None and self._may_draft:
            self._speculation.wake()

    def _make_draft_room(self) -> None:
        if self._may_need_draft_room and self._conditions().can_pay:
            self._may_need_draft_room = False
            self._flow_control.make_draft_room()

    def _send_steps(self, drafts: Sequence[int] = (), *, insist: bool = False) -> None:
        if self._over.is_set():
            return
        number = self._plan.number
        for position, ids, draft_count in self._flow_control.next_portions(drafts, insist=insist):
            self.links[0].send(m.Step(self.keys[0], number, position, ids, guesses=draft_count))
            if self._transcript.request.is_forced:
                for key, link in zip(self.keys[1:], self.links[1:], strict=True):
                    link.send(m.Facts(key, number, position, ids))

    def _send_mask(self) -> None:
        if self._plan.masks is not None:
            for after, deflated, dictated in self._plan.masks.take_due():
                position = len(self._transcript.ids) + len(after)
                self.links[-1].send(m.PathMask(self.keys[-1], self._plan.number, position, deflated, after, dictated))
            return
        due = self._flow_control.next_mask()
        if due is not None:
            position, mask = due
            self.links[-1].send(m.Mask(self.keys[-1], self._plan.number, position, mask))

    async def _send_inputs(self, inputs: Rows, held: int) -> None:
        """Send the activations that the first hop does not hold yet, in bfloat16 where that loses nothing."""
        link = self.links[0]
        step_tokens = tokens_per_step(inputs[:1].nbytes)
        for position in range(held, len(inputs), step_tokens):
            rows = inputs[position : position + step_tokens]
            narrow = pack(rows, "bf16")
            tensor = narrow if np.array_equal(unpack(narrow), rows) else pack(rows, "float32")
            try:
                await link.wait_for_room()
            except PeerError:
                return
            ids = tuple(self._transcript.ids[position : position + len(rows)])
            link.send(m.Step(self.keys[0], self._plan.number, position, ids, tensor))
