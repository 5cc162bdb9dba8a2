"""The loop that turns waiting tokens into batches of the engine."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.waiting import wait_for_event
from layerswarm.engine.cpu.backend import CpuBackend
from layerswarm.engine.runner import Engine, Job, Outcome
from layerswarm.model.formats import MAX_BATCH_TOKENS, dtype_for, state_bytes
from layerswarm.node.drafting.loans import Loan
from layerswarm.node.serving.batch_cost import TIMED_TOKENS, CostModel
from layerswarm.node.serving.fair_queue import FairQueue, is_contended
from layerswarm.node.serving.hop import Work
from layerswarm.node.serving.scheduler import Demand, batch_limit, expects_more, plan_batch
from layerswarm.node.serving.session_table import HopSession, SessionTable
from layerswarm.protocol.host import Compute, ComputeThread
from layerswarm.protocol.messages import Results
from layerswarm.protocol.tensors import is_finite, join_rows, pack_settled, split_rows, unpack

log = logging.getLogger(__name__)

T = TypeVar("T")

_GATHER_SHARE = 0.04  # of the last batch: how long a gap between steps may be before a batch leaves without the rest
_MIN_GATHER_S = 0.001
MAX_FAILED_BATCHES = 5
_PREFILLS_PER_CLIENT = 32
INLINE_S = 0.01  # a lone stream's step runs on the event loop if it is shorter than this, which spares two wake-ups
_BURST_S = 0.002  # such steps follow each other for this long, and their results leave in one write
_INLINE_TIMED_EVERY = 16  # such steps are many and alike, and learning from one takes as long as a small layer
_LOOP_TURNS = 4  # that a message needs to be read, handled and answered


class _Rider(NamedTuple):
    """A runner-up that shares a batch, in a fork of its stream's cache."""

    session: HopSession
    work: Work
    loan: Loan  # for the page that each side of the fork copies


class Worker:
    """Plans one engine's batches and runs them, one at a time. It owns each session's timing."""

    def __init__(self, engine: Engine, table: SessionTable, compute: Compute) -> None:
        self.passes = 0  # batches run, under the name that `Progress` gives them
        self.tokens_computed = 0
        self.costs = CostModel(engine.spec, table.adapter_of)
        self.on_computed: Callable[[HopSession, Results | None], None] = lambda _session, _results: None
        self.is_idle = asyncio.Event()  # no batch runs or waits
        self._engine = engine
        self._can_fork = not engine.spec.has_recurrent_layers
        self._dtype = dtype_for(engine.precision)
        self._table = table
        self._compute = compute
        self._can_inline = isinstance(compute, ComputeThread) and isinstance(engine.backend, CpuBackend)
        self._now = asyncio.get_running_loop().time
        self._has_work = asyncio.Event()
        self._fair_queue = FairQueue()
        self._batch: Collection[HopSession] = ()  # that is running
        self._is_contended = False  # when the latest batch was planned
        self._last_batch_s = 0.0
        self._failed_batches = 0
        self._other_uses = 0  # of the engine, on the compute thread
        self._burst_s = 0.0  # for how long batches have kept the event loop from its other work

    @property
    def layer_s(self) -> float:
        return self.costs.layer_s

    @property
    def head_s(self) -> float:
        return self.costs.head_s

    def wake(self) -> None:
        self._has_work.set()

    def is_computing(self, session: HopSession) -> bool:
        """If so, `on_computed` will be called for it, unless it is freed first."""
        return session in self._batch

    def note_arrival(self, session: HopSession) -> None:
        """Call before a session takes a step."""
        if session.hop.received == session.hop.computed:
            session.timing.note_due(self._now())

    async def between_batches(self, work: Callable[[], T]) -> T:
        """Use the engine for something else."""
        self._other_uses += 1
        try:
            return await self._compute(work)
        finally:
            self._other_uses -= 1

    async def measure(self) -> None:
        """Time the engine, for the node's offer and for its first batches."""
        engine = self._engine
        start, stop = engine.layers
        cache = engine.new_cache(engine.layers)

        async def time_layer(tokens: int, predict: int = 0) -> float:
            hidden = np.ones((tokens, engine.spec.residual_size), np.float32)
            job = Job(cache, 0, [0] * tokens, hidden, predict)
            began = self._now()
            await self._compute(partial(engine.run, [job]))
            return (self._now() - began) / (stop - start)

        await time_layer(1)
        layer_s = sorted([await time_layer(1) for _ in range(3)])[1]
        head_s = 0.0
        if stop == engine.spec.layer_count:
            with_head_s = min([await time_layer(1, predict=1) for _ in range(2)])
            head_s = max(0.0, with_head_s - layer_s) * (stop - start)
        self.costs.calibrate(layer_s, head_s, await time_layer(TIMED_TOKENS))

    async def run_forever(self) -> None:
        while True:
            self._has_work.clear()
            if not any(session.hop.waiting for session in self._table):
                self.is_idle.set()
                await self._has_work.wait()
                self.is_idle.clear()
                self._burst_s = 0.0
                continue
            if self._burst_s > _BURST_S:
                await self._end_burst()
                continue
            await self._gather()
            self._rewind_to_caches()
            plan = self._plan()
            if plan:
                await self._run_batch(plan)

    async def _end_burst(self) -> None:
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        self._burst_s = 0.0

    async def _gather(self) -> None:
        """Wait while steps keep arriving and the batch is not full, but never for long."""
        if len(self._table) == 1:
            return
        gap_s = max(_MIN_GATHER_S, _GATHER_SHARE * self._last_batch_s)
        deadline = self._now() + 5 * gap_s
        running = [session for session in self._table if session.hop.computed > len(session.hop.plan.ids)]
        while self._now() < deadline and expects_more([self._demand(session) for session in running]):
            await wait_for_event(self._has_work, gap_s)
            if not self._has_work.is_set():
                return
            self._has_work.clear()

    def _rewind_to_caches(self) -> None:
        """Let no job begin where its cache cannot go on. No batch is running, so the caches stand still.

        A predecessor sends its outputs again only in a new epoch. `gone` makes the client start one on the same route.
        """
        for session in self._table:
            if session.hop.waiting and self._table.rewind_to_cache(session) and not session.hop.embeds:
                session.report("gone", "needs inputs again that its cache has left behind")

    def _demand(self, session: HopSession) -> Demand:
        return self.costs.demand(session.hop, session.timing, self._now())

    def _plan(self) -> dict[HopSession, int]:
        """Return how many tokens the next batch takes of each session."""
        if len(self._table) == 1:
            (session,) = self._table
            tokens = min(session.hop.waiting, MAX_BATCH_TOKENS)
            if tokens and session.hop.is_decoding:
                self._is_contended = False
                return {session: tokens}
        sessions = self._contenders()
        demands = [self._demand(session) for session in sessions]
        self._is_contended = self._table.tenancy.among_strangers and is_contended(demands)
        if self._is_contended:
            priced = [self.costs.priced(each.hop, demand) for each, demand in zip(sessions, demands, strict=True)]
            plan = self._fair_queue.plan_batch(priced, MAX_BATCH_TOKENS)
        else:
            plan = plan_batch(demands, batch_limit(demands, MAX_BATCH_TOKENS, self._engine.backend.batch_tokens))
        return {sessions[index]: tokens for index, tokens in plan.items()}

    def _contenders(self) -> list[HopSession]:
        """Return every decoding stream, and each client's few prefills that have waited longest."""
        prefills = Counter[str]()
        sessions = []
        for session in sorted(self._table, key=lambda each: each.timing.served_at):
            client = session.key.client
            if session.hop.is_decoding:
                sessions.append(session)
            elif prefills[client] < _PREFILLS_PER_CLIENT and session.hop.waiting:
                prefills[client] += 1
                sessions.append(session)
        return sessions

    async def _run_batch(self, plan: dict[HopSession, int]) -> None:
        began = self._now()
        is_inline = self._is_inline(plan)
        load = None
        if not is_inline or self.passes % _INLINE_TIMED_EVERY == 0:
            load = self.costs.load({session.hop: tokens for session, tokens in plan.items()})
        works = {}
        for session, tokens in plan.items():
            if session.hop.is_decoding:
                session.timing.note_round_trip()
            works[session] = session.hop.take_work(tokens)
        riders = self._riders(works)
        self._batch = works
        try:
            jobs = [self._forked_job(rider) for rider in riders]
            jobs += [self._job(session, work) for session, work in works.items()]
            outcomes = self._engine.run(jobs) if is_inline else await self._compute(partial(self._engine.run, jobs))
        except Exception as error:
            self._give_up([session for session in works if session in self._table], error)
            return
        finally:
            self._batch = ()
            for rider in riders:
                self._table.loans.give_back(rider.loan)
        self._failed_batches = 0
        self._last_batch_s = self._now() - began
        self.passes += 1
        self.tokens_computed += len(riders) + sum(len(work.ids) for work in works.values() if work.kind != "head")
        if load is not None and not riders and all(work.kind == "layers" for work in works.values()):
            self.costs.observe(load, self._last_batch_s, is_contended=self._is_contended)
        for rider, outcome in zip(riders, outcomes, strict=False):
            self._finish_rider(rider, outcome)
        for (session, work), outcome in zip(works.items(), outcomes[len(riders) :], strict=True):
            if session in self._table:
                self._finish(session, work, outcome)
        if is_inline:
            self._burst_s += self._now() - began

    def _riders(self, works: dict[HopSession, Work]) -> list[_Rider]:
        """Runner-ups take only what a batch has to spare, and nothing while strangers contend."""
        room = self._engine.backend.batch_tokens - sum(len(work.ids) for work in works.values())
        if self._is_contended or not self._can_fork:
            room = 0
        riders: list[_Rider] = []
        for session, work in works.items():
            for riding in session.hop.take_riders(work):
                if len(riders) < room and session.cache.resume_point(riding.position) == riding.position:
                    page_bytes = state_bytes(self._engine.spec, session.cache.layers, self._engine.precision, 1)
                    loan = self._table.loans.take(2 * page_bytes)
                    if loan is not None:
                        riders.append(_Rider(session, riding, loan))
        return riders

    def _forked_job(self, rider: _Rider) -> Job:
        fork = self._engine.new_cache(rider.session.cache.layers)
        fork.borrow(rider.session.cache, rider.work.position)
        return replace(self._job(rider.session, rider.work), cache=fork)

    def _finish_rider(self, rider: _Rider, outcome: Outcome) -> None:
        outputs = pack_settled(outcome.hidden, self._dtype)
        if is_finite(outputs):
            rider.session.hop.finish_work(rider.work, split_rows(outputs), (), ())

    def _is_inline(self, plan: dict[HopSession, int]) -> bool:
        """Several streams keep the compute thread, so that the loop handles one's messages while another computes."""
        if not self._can_inline or self._other_uses or len(plan) > 1 or self._table.busy_streams() > 1:
            return False
        ((session, tokens),) = plan.items()
        return session.hop.is_decoding and 0 < session.timing.token_s * tokens < INLINE_S

    def _job(self, session: HopSession, work: Work) -> Job:
        is_head = work.kind == "head"
        if session.hop.embeds and not is_head:
            hidden = session.context.first_input(self._engine.weights, work.position, work.ids)
        else:
            hidden = unpack(join_rows(work.rows, self._dtype))
        no_layers = (session.key.stop, session.key.stop)
        return Job(
            self._engine.new_cache(no_layers) if is_head else session.cache,
            work.position,
            work.ids,
            hidden,
            work.predict,
            session.hop.plan.sampling,
            work.targets,
            work.earlier,
            work.mask,
            work.seen,
            adapter=session.context.adapter,
            masks=work.masks,
        )

    def _finish(self, session: HopSession, work: Work, outcome: Outcome) -> None:
        outputs = pack_settled(outcome.hidden, self._dtype)
        if not is_finite(outputs) or not all(map(math.isfinite, outcome.logprobs)):
            self._table.evict(session, "compute", "computed NaN or infinity")
            return
        is_decoding = work.kind == "layers" and work.position >= len(session.hop.plan.ids)
        session.timing.note_served(self._now(), decoded_tokens=len(work.ids) if is_decoding else 0)
        results = session.hop.finish_work(work, split_rows(outputs), outcome.ids, outcome.logprobs, outcome.tops)
        self._table.keep_branch_point(session)
        self.on_computed(session, results)

    def _give_up(self, sessions: list[HopSession], error: Exception) -> None:
        self._table.prefixes.shrink(0, self._now())  # one whose session ended during the batch may be half written
        if isinstance(error, MemoryError):
            log.warning(
                "A batch ran out of memory. Its %d sessions will move on. A lower --memory avoids that.", len(sessions)
            )
            for session in sessions:
                session.report("refused", "ran out of memory")  # so it may come back if there is no other node
                self._table.free(session, keep=False)
            return
        log.error("A batch failed. Its sessions will move to other nodes.", exc_info=error)
        for session in sessions:
            self._table.evict(session, "compute", f"failed to compute ({type(error).__name__})")
        self._failed_batches += 1
        is_on_gpu = self._engine.device != "cpu"  # where a fault can last until the process ends
        if is_on_gpu and self._failed_batches >= MAX_FAILED_BATCHES:
            raise LocalError(
                f"The GPU failed {MAX_FAILED_BATCHES} batches in a row ({printable(repr(error))}). Start again."
            )
