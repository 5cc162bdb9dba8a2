"""The loop that turns waiting tokens into passes of the engine."""

import asyncio
import dataclasses
import logging
import math
from collections import Counter
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.waiting import wait_for_event
from layerswarm.engine.runner import MAX_BATCH_TOKENS, Engine, Job, Outcome
from layerswarm.model.formats import dtype_for
from layerswarm.node.serving.batch_cost import BatchCost, Load
from layerswarm.node.serving.fair_queue import FairQueue, is_contended
from layerswarm.node.serving.hop import Work
from layerswarm.node.serving.scheduler import MIN_PROMPT_TOKENS, Demand, expects_more, plan_batch
from layerswarm.node.serving.session_table import HopSession, SessionTable
from layerswarm.protocol.host import Compute
from layerswarm.protocol.tensors import join_rows, pack, split_rows, unpack

log = logging.getLogger(__name__)

_GATHER_SHARE = 0.04  # of the last pass: how long a gap between steps may be before a batch leaves without the rest
_MIN_GATHER_S = 0.001
MAX_FAILED_BATCHES = 5
_PROMPTS_PER_CLIENT = 32
_TIMED_TOKENS = 8
_GUESSES_PER_PASS = 3  # so many take about as long as one token does


class Worker:
    """Runs one engine's passes, one at a time, and times them so that the next can be planned."""

    def __init__(self, engine: Engine, seats: SessionTable, compute: Compute) -> None:
        self.passes = self.tokens_computed = self._failed_passes = 0
        self.layer_s = 0.0  # one layer, one token
        self.head_s = 0.0
        self._engine, self._seats, self._compute = engine, seats, compute
        self._now = asyncio.get_running_loop().time
        self._has_work = asyncio.Event()
        self._last_pass_s = 0.0
        self._effort_s = 1e-6  # the time of one layer for one token of a prompt, near its start
        self._cost = BatchCost(self._effort_s, self._effort_s)
        self._fair_queue = FairQueue()
        self._is_contended = False  # when the latest pass was planned
        self._round_trips_s = WeakKeyDictionary[HopSession, float]()  # the latest, from a result to the next step
        spec = engine.spec
        # At about this position, attention takes as long as the matrices do.
        self._attention_horizon = (spec.hidden_size + spec.mlp_width) * spec.hidden_size / (spec.heads * spec.head_dim)

    def wake(self) -> None:
        self._has_work.set()

    async def measure(self) -> None:
        engine, (start, stop) = self._engine, self._engine.layers

        async def time_pass(tokens: int, predict: int = 0) -> float:
            hidden = np.ones((tokens, engine.spec.hidden_size), np.float32)
            job, began = Job(cache, 0, [0] * tokens, hidden, predict), self._now()
            await self._compute(partial(engine.run, [job]))
            return (self._now() - began) / (stop - start)

        cache = engine.new_cache(engine.layers)
        await time_pass(1)
        self.layer_s = sorted([await time_pass(1) for _ in range(3)])[1]
        if stop == engine.spec.layer_count:
            self.head_s = max(0.0, min([await time_pass(1, 1) for _ in range(2)]) - self.layer_s) * (stop - start)
        several_s = await time_pass(_TIMED_TOKENS)
        self._effort_s = max(1e-9, several_s / _TIMED_TOKENS)
        self._cost = BatchCost(self.layer_s, self._effort_s)

    def _effort(self, seat: HopSession) -> float:
        key = seat.hop.plan.key
        return (key.stop - key.start) * (1 + seat.hop.computed / self._attention_horizon)

    def _demand(self, seat: HopSession) -> Demand:
        hop, token_s, client = seat.hop, self._effort(seat) * self._effort_s, seat.hop.plan.key.client
        due_in_s = seat.served_at + self._round_trips_s.get(seat, 0.0) - self._now()
        return Demand(
            hop.waiting, hop.is_decoding, hop.plan.hop_count, seat.served_at, token_s, client, due_in_s=due_in_s
        )

    def _head_layers(self, seat: HopSession) -> float:
        """Return how many layers the head counts as, if the seat's next token goes through it."""
        hop = seat.hop
        needs_head = hop.predicts and hop.computed >= hop.plan.delivered
        return self.head_s / self.layer_s if needs_head and self.layer_s else 0.0

    def _priced(self, seat: HopSession, demand: Demand) -> Demand:
        """Tell the fixed cost of a pass from that of a token. `plan_batch` takes their average."""
        key = seat.hop.plan.key
        head = self._head_layers(seat)
        fixed_s = (key.stop - key.start + head) * self._cost.fixed_s
        token_s = (self._effort(seat) + head) * self._cost.token_s
        return dataclasses.replace(demand, fixed_s=fixed_s, token_s=token_s)

    def _plan(self) -> dict[HopSession, int]:
        seats = self._contenders()
        demands = list(map(self._demand, seats))
        self._is_contended = self._seats.tenancy.among_strangers and is_contended(demands)
        if self._is_contended:
            plan = self._fair_queue.plan_batch(list(map(self._priced, seats, demands)), MAX_BATCH_TOKENS)
        else:
            plan = plan_batch(demands, MAX_BATCH_TOKENS)
        return {seats[index]: tokens for index, tokens in plan.items()}

    def _load(self, plan: dict[HopSession, int]) -> Load:
        keys = {seat.hop.plan.key for seat in plan}
        layers = {layer for start, stop in {(key.start, key.stop) for key in keys} for layer in range(start, stop)}
        return Load(
            layers=len(layers) + max(map(self._head_layers, plan)),
            token_layers=sum((self._effort(seat) + self._head_layers(seat)) * count for seat, count in plan.items()),
            tokens=sum(plan.values()),
            is_one_decode_batch=len({key.client for key in keys}) == 1 and all(seat.hop.is_decoding for seat in plan),
        )

    def _time_round_trip(self, seat: HopSession) -> None:
        if seat.hop.is_decoding and seat.due_since > seat.served_at > 0:
            self._round_trips_s[seat] = seat.due_since - seat.served_at

    def _contenders(self) -> list[HopSession]:
        """Return every running stream, and each client's few prompts that have waited longest."""
        prompts, seats = Counter[str](), []
        for seat in sorted(self._seats, key=lambda each: each.served_at):
            if seat.hop.is_decoding:
                seats.append(seat)
            elif prompts[client := seat.hop.plan.key.client] < _PROMPTS_PER_CLIENT and seat.hop.waiting:
                prompts[client] += 1
                seats.append(seat)
        return seats

    async def run_forever(self) -> None:
        while True:
            self._has_work.clear()
            if not any(seat.hop.waiting for seat in self._seats):
                await self._has_work.wait()
                continue
            await self._gather()
            if plan := self._plan():
                await self._run_pass(plan)

    async def _gather(self) -> None:
        """Wait while steps keep arriving and the batch is not full, but never for long."""
        gap_s = max(_MIN_GATHER_S, _GATHER_SHARE * self._last_pass_s)
        deadline = self._now() + 5 * gap_s
        running = [seat for seat in self._seats if seat.hop.computed > len(seat.hop.plan.ids)]
        while self._now() < deadline and expects_more([self._demand(seat) for seat in running]):
            await wait_for_event(self._has_work, gap_s)
            if not self._has_work.is_set():
                return
            self._has_work.clear()

    async def _run_pass(self, plan: dict[HopSession, int]) -> None:
        began, effort = self._now(), sum(self._effort(seat) * count for seat, count in plan.items())
        load = self._load(plan)
        for seat in plan:
            self._time_round_trip(seat)
        works = {seat: seat.hop.take_work(count) for seat, count in plan.items()}
        try:
            outcomes = await self._compute(partial(self._engine.run, [self._job(*each) for each in works.items()]))
        except Exception as error:
            self._give_up(list(filter(self._seats.__contains__, works)), error)
            return
        self._failed_passes = 0
        self._last_pass_s, tokens = self._now() - began, sum(plan.values())
        self.passes += 1
        self.tokens_computed += tokens
        self._cost.observe(load, self._last_pass_s, is_contended=self._is_contended)
        if tokens >= MIN_PROMPT_TOKENS:
            self._effort_s = max(1e-9, (self._effort_s + self._last_pass_s / effort) / 2)
        for (seat, work), outcome in zip(works.items(), outcomes, strict=True):
            if seat in self._seats:
                self._finish(seat, work, outcome)

    def _give_up(self, seats: list[HopSession], error: Exception) -> None:
        if isinstance(error, MemoryError):
            log.warning(
                "A pass ran out of memory. Its %d sessions will move on. A lower --memory avoids that.", len(seats)
            )
            for seat in seats:
                seat.report("refused", "ran out of memory")  # so it may come back if there is no other node
                self._seats.free(seat, keep=False)
            self._seats.prefixes.shrink(0, self._now())
            return
        log.error("A pass failed. Its sessions will move to other nodes.", exc_info=error)
        for seat in seats:
            self._seats.evict(seat, "compute", f"failed to compute ({type(error).__name__})")
        self._failed_passes += 1
        if self._failed_passes >= MAX_FAILED_BATCHES and "cuda" in self._engine.backend_name:  # such faults last
            raise LocalError(
                f"The GPU failed {MAX_FAILED_BATCHES} passes in a row ({printable(repr(error))}). Start again."
            )

    def _job(self, seat: HopSession, work: Work) -> Job:
        plan, engine = seat.hop.plan, self._engine
        hidden = unpack(join_rows(work.rows, dtype_for(engine.precision))) if plan.key.start else None
        return Job(
            seat.cache,
            work.position,
            work.ids,
            hidden,
            work.predict,
            plan.sampling,
            work.targets,
            work.earlier,
            work.mask,
        )

    def _finish(self, seat: HopSession, work: Work, outcome: Outcome) -> None:
        if not np.isfinite(outcome.hidden).all() or not all(map(math.isfinite, outcome.logprobs)):
            self._seats.evict(seat, "compute", "computed NaN or infinity")
            return
        seat.served_at = self._now()
        waited_s, seat.due_since = seat.served_at - seat.due_since, seat.served_at
        if work.position >= len(seat.hop.plan.ids):
            spent_s = waited_s / max(1.0, len(work.ids) / _GUESSES_PER_PASS)
            seat.token_s = 0.8 * seat.token_s + 0.2 * spent_s if seat.token_s else spent_s
        rows = split_rows(pack(outcome.hidden, dtype_for(self._engine.precision)))
        if (results := seat.hop.finish_work(work, rows, outcome.ids, outcome.logprobs, outcome.tops)) is not None:
            seat.client.send(replace(results, seals=seat.seal(seat.hop, results.position, len(results.ids))))
            seat.on_sampled(seat)
        if not seat.hop.predicts:
            seat.has_output.set()
