"""Fair queueing of a node's compute time among the clients of an open swarm. It does no I/O and reads no clock.

Each batch has a pacer: the client that would be done soonest with a batch of its own. That batch's time, reading the
weights included, is the quantum. Every other client may add tokens that take as long, the least served first. What a
client takes beyond that is its debt, which later batches pay off. Nobody saves up time that it does not use.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from layerswarm.node.serving.scheduler import (
    ACTIVE_S,
    LONE_BATCH_S,
    MIN_PROMPT_TOKENS,
    SHARED_BATCH_S,
    Demand,
    batch_size,
)

# Of the batches that cannot hold everything, one in so many holds only the pacer's steps. Its time shows the fixed cost
# of a batch, and it keeps a stream above half its speed although a flood also costs time outside the batches.
SOLO_EVERY = 4
_EFFICIENT = 3  # tokens that take so many times the fixed cost make an efficient batch, however slow the node
_GAP_SHARE = 0.8  # of a round trip, for prefills; at 1, hops keep up the waits that they measure in each other


def is_contended(demands: Sequence[Demand]) -> bool:
    """Say whether several clients have work here, or a stream that will be back."""
    return len({each.client for each in demands if each.waiting or _is_in_flight(each)}) > 1


def _is_in_flight(demand: Demand) -> bool:
    """Say whether a stream's next step is on its way round the ring."""
    return demand.decoding and not demand.waiting and -ACTIVE_S < demand.due_in_s < math.inf


def _absent_streams(demands: Sequence[Demand]) -> list[list[Demand]]:
    """Return the streams in flight of each client that has no step here."""
    present = {each.client for each in demands if each.decoding and each.waiting}
    absent = defaultdict[str, list[Demand]](list)
    for demand in demands:
        if _is_in_flight(demand) and demand.client not in present:
            absent[demand.client].append(demand)
    return list(absent.values())


def _solo_s(demands: Sequence[Demand], max_tokens: int) -> float:
    """Return the time of a batch that holds only these. A stream in flight counts with one token."""
    seconds = max((each.fixed_s for each in demands), default=0.0)
    for each in demands:
        tokens = min(max(1, each.waiting), max_tokens)
        seconds += tokens * each.token_s
        max_tokens -= tokens
    return seconds


@dataclass
class _Account:
    """What is remembered of a client from batch to batch."""

    debt_s: float = 0.0
    prefills_first: bool = False  # its steps used up its last turn, so its prefills begin the next


class _Backlog:
    """One client's waiting work, as indices of demands in the order of service, and its charge for this batch."""

    def __init__(self, client: str, account: _Account, own: dict[int, Demand], max_tokens: int) -> None:
        waiting = sorted((index for index in own if own[index].waiting), key=lambda index: own[index].served_at)
        steps = [index for index in waiting if own[index].decoding][: batch_size(list(own.values()))]
        prefills = [index for index in waiting if not own[index].decoding]
        self.client = client
        self.account = account
        self.steps = deque(steps)
        self.prefills = deque(prefills)
        self.fixed_s = max(own[index].fixed_s for index in waiting)
        self.steps_s = _solo_s([own[index] for index in steps], max_tokens)
        self.finish_s = account.debt_s + _solo_s([own[index] for index in (*steps, *prefills)], max_tokens)
        self.charge_s = 0.0
        self.got_step = False
        self.got_prefill = False

    @property
    def used_s(self) -> float:
        return self.account.debt_s + self.charge_s

    @property
    def is_served(self) -> bool:
        return self.got_step or self.got_prefill

    @property
    def has_work(self) -> bool:
        return bool(self.steps or self.prefills)


def _pacer(backlogs: Sequence[_Backlog]) -> _Backlog:
    return min(backlogs, key=lambda each: each.finish_s)


class _Batch:
    """One batch, while it is filled."""

    def __init__(self, demands: Sequence[Demand], backlogs: Sequence[_Backlog], max_tokens: int) -> None:
        self.tokens: dict[int, int] = {}
        self.pacer = _pacer(backlogs)
        self._demands = demands
        self._backlogs = backlogs
        self._room = max_tokens
        self._stream_slots = batch_size(demands)
        self._prefills_s = 0.0

        fixed_s = max(each.fixed_s for each in backlogs)
        pause_s = SHARED_BATCH_S if any(each.decoding for each in demands) else LONE_BATCH_S
        longest_s = max(pause_s, _EFFICIENT * fixed_s)
        least_debt_s = min(each.account.debt_s for each in backlogs)
        self.quantum_s = self.pacer.finish_s
        for streams in _absent_streams(demands):
            # The batch should end as the next step arrives. The later that is already, the less likely it comes now.
            gap_s = _GAP_SHARE * min(abs(each.due_in_s) for each in streams)
            longest_s = min(longest_s, gap_s - fixed_s)
            self.quantum_s = min(self.quantum_s, least_debt_s + max(longest_s, _solo_s(streams, max_tokens)))
        self._max_prefills_s = max(longest_s, fixed_s, *(min(each.steps_s, self.quantum_s) for each in backlogs))

    def fill(self) -> None:
        """Give each decoding client a first token, and the rest of the batch to whoever has had least."""
        reserved = MIN_PROMPT_TOKENS if any(each.prefills for each in self._backlogs) else 0
        for backlog in sorted(self._backlogs, key=lambda each: each.used_s):
            if backlog.steps and self._room > reserved:
                self._serve(backlog, may_prefill=True)
        self._prefills_s = 0.0  # so that some go to the clients that have nothing but prefills
        heap = [(each.used_s, place) for place, each in enumerate(self._backlogs)]
        heapq.heapify(heap)
        while heap and self._room:
            _, place = heapq.heappop(heap)
            backlog = self._backlogs[place]
            if self._serve(backlog, may_prefill=self._prefills_s <= self._max_prefills_s):
                heapq.heappush(heap, (backlog.used_s, place))

    def fill_with_pacers_steps(self) -> None:
        while self._room and self._serve(self.pacer, may_prefill=False):
            pass
        if self.tokens:
            self.quantum_s = 0.0  # it is nobody else's turn, so it pays off no debt

    def _serve(self, backlog: _Backlog, *, may_prefill: bool) -> bool:
        """Add a client's next token, or the first few of a prefill. Return False if it gets no more."""
        # A client pays for reading the layers that the pacer does not need, and then gets tokens worth as much.
        unshared_s = max(0.0, backlog.fixed_s - self.pacer.fixed_s)
        has_joined = backlog.is_served
        if backlog.used_s >= self.quantum_s + (2 * unshared_s if has_joined else 0.0):
            return False
        if backlog.steps and backlog.steps[0] not in self.tokens and not self._stream_slots:
            backlog.steps.clear()  # they form the next batch of the pipeline
        if backlog.prefills and may_prefill and (backlog.account.prefills_first or not backlog.steps):
            least = 1 if backlog.got_prefill else MIN_PROMPT_TOKENS
            seconds = self._add(backlog.prefills, least)
            self._prefills_s += seconds
            backlog.got_prefill = True
        elif backlog.steps:
            if backlog.steps[0] not in self.tokens:
                self._stream_slots -= 1
            seconds = self._add(backlog.steps, 1)
            backlog.got_step = True
        else:
            return False
        backlog.charge_s += seconds if has_joined else seconds + unshared_s
        return True

    def _add(self, queue: deque[int], tokens: int) -> float:
        """Move tokens of the first demand into the batch, and return their time."""
        demand = self._demands[queue[0]]
        before = self.tokens.get(queue[0], 0)
        tokens = min(tokens, demand.waiting - before, self._room)
        self.tokens[queue[0]] = before + tokens
        self._room -= tokens
        if before + tokens == demand.waiting:
            queue.popleft()
        return tokens * demand.token_s


class FairQueue:
    """Plans batches so that each client with work gets about the same time, however many sessions it has."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}  # the client whose steps were served longest ago comes first
        self._full_batches = 0
        self._last_served: list[_Backlog] = []

    def plan_batch(self, demands: Sequence[Demand], max_tokens: int) -> dict[int, int]:
        """Return how many tokens to take, by index of demand, and charge the clients for them."""
        backlogs = self._backlogs(demands, max_tokens)
        if not backlogs:
            return {}
        had_their_turn = self._kept_waiting(_pacer(backlogs))
        backlogs = [each for each in backlogs if each.client not in had_their_turn]
        batch = _Batch(demands, backlogs, max_tokens)
        is_decoding = bool(batch.pacer.steps)
        if is_decoding and self._full_batches >= SOLO_EVERY - 1:
            self._full_batches = 0
            batch.fill_with_pacers_steps()
        if not batch.tokens:
            batch.fill()
            if is_decoding and any(each.has_work for each in backlogs):
                self._full_batches += 1
        self._settle(backlogs, batch.quantum_s)
        self._last_served = [each for each in backlogs if each.is_served]
        return batch.tokens

    def _kept_waiting(self, pacer: _Backlog) -> set[str]:
        """Return the clients whose bulk work a stream waited behind, on its return from the ring. They skip a batch."""
        if not pacer.steps or any(each.client == pacer.client for each in self._last_served):
            return set()
        bulk = [each for each in self._last_served if each.got_prefill or each.has_work]
        if pacer.fixed_s + sum(each.charge_s for each in bulk) < pacer.steps_s:
            return set()
        return {each.client for each in bulk}

    def _backlogs(self, demands: Sequence[Demand], max_tokens: int) -> list[_Backlog]:
        by_client = defaultdict[str, dict[int, Demand]](dict)
        for index, demand in enumerate(demands):
            by_client[demand.client][index] = demand
            self._accounts.setdefault(demand.client, _Account())
        # A debt outlasts the sessions that made it.
        self._accounts = {name: each for name, each in self._accounts.items() if name in by_client or each.debt_s}
        return [
            _Backlog(client, account, by_client[client], max_tokens)
            for client, account in self._accounts.items()
            if any(demand.waiting for demand in by_client[client].values())
        ]

    def _settle(self, backlogs: Sequence[_Backlog], quantum_s: float) -> None:
        """Take off every debt the time that all clients could have."""
        paid_s = min([quantum_s, *(each.used_s for each in backlogs if each.has_work)])
        for account in self._accounts.values():
            account.debt_s -= paid_s
        for backlog in backlogs:
            if not backlog.is_served:
                continue
            # A stream that gets its token in every batch of a crowded node runs up no debt that would stop it later.
            backlog.account.debt_s = backlog.charge_s + min(0.0, backlog.account.debt_s)
            backlog.account.prefills_first = bool(backlog.prefills) and not backlog.got_prefill
            if backlog.got_step:
                self._accounts[backlog.client] = self._accounts.pop(backlog.client)
        for account in self._accounts.values():
            account.debt_s = max(0.0, account.debt_s)
