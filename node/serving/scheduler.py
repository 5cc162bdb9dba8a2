"""What goes into the next pass over the weights. It is pure, and touches no tensors."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

SHARED_BATCH_S = 0.17  # how long a pass may hold up running streams; they can miss one pass and wait for the next
LONE_BATCH_S = 1.0
_BEHIND_S = 3600.0
ACTIVE_S = 1.0  # a stream that was served so lately is expected back
MIN_PROMPT_TOKENS = 4  # fewer would take no less time: the weights still have to be read


@dataclass(frozen=True, slots=True)
class Demand:
    waiting: int  # tokens received and not computed
    decoding: bool  # past its prompt
    hop_count: int  # of its route
    served_at: float
    token_s: float  # what one more token adds to a pass
    client: str = ""
    client_served_at: float = 0.0  # with any session, closed ones too
    fixed_s: float = 0.0  # what a pass over its layers takes before any token: reading the weights
    due_in_s: float = math.inf  # until a decoding stream's next step should arrive; negative if it is late


def batch_size(demands: Sequence[Demand]) -> int:
    """Return how many decoding streams a pass should serve.

    On a route of n hops it is one in n, so that the streams form n batches and every hop has one to work on.
    """
    return math.ceil(sum(1 / demand.hop_count for demand in demands if demand.decoding) - 1e-9)


def expects_more(demands: Sequence[Demand]) -> bool:
    """Say whether a short wait may fill the batch, since the steps of one batch arrive one after another."""
    return sum(demand.decoding and demand.waiting > 0 for demand in demands) < batch_size(demands)


def share_out(demands: Sequence[Demand], free_tokens: int) -> list[Demand]:
    """Hold each client to as many tokens as all other clients have running streams, or to those that cost little.

    Within that, a client's prompts and its running streams take turns. No client is served twice before another.
    It counts tokens, within one pass. A node shares by time and over many passes, with `fair_queue.FairQueue`.
    """
    latest = max((each.served_at for each in demands), default=0.0)
    running = Counter(d.client for d in demands if d.decoding and (d.waiting or d.served_at > latest - ACTIVE_S))
    if len({each.client for each in demands if each.waiting} | set(running)) < 2:
        return list(demands)
    last_turn: dict[tuple[str, bool], float] = {}
    for each in sorted(demands, key=lambda demand: demand.served_at):
        last_turn[each.client, each.decoding] = each.served_at
    taken, turns, shared, total = Counter[str](), Counter[str](), list(demands), running.total()
    for index, each in sorted(
        enumerate(demands), key=lambda e: (last_turn[e[1].client, e[1].decoding], e[1].served_at)
    ):
        others = total - running[each.client]
        tokens = min(each.waiting, max(free_tokens, others) - taken[each.client]) if others else each.waiting
        shared[index] = replace(each, waiting=tokens, served_at=each.client_served_at + _BEHIND_S * turns[each.client])
        taken[each.client] += tokens
        turns[each.client] += tokens > 0
    return shared


def plan_batch(demands: Sequence[Demand], max_tokens: int) -> dict[int, int]:
    """Return how many tokens to take, by index of demand: decoding streams first, then prompts, all in turn."""
    queue = sorted((index for index, each in enumerate(demands) if each.waiting), key=lambda n: demands[n].served_at)
    prompts = [index for index in queue if not demands[index].decoding]
    plan, room = {}, max_tokens - (MIN_PROMPT_TOKENS if prompts else 0)
    for index in [index for index in queue if demands[index].decoding][: batch_size(demands)]:
        if room:
            plan[index] = min(demands[index].waiting, room)
            room -= plan[index]
    room = max_tokens - sum(plan.values())
    left_s = SHARED_BATCH_S if any(demand.decoding for demand in demands) else LONE_BATCH_S
    for turn, index in enumerate(prompts):
        affordable = max(int(left_s / demands[index].token_s), 0 if turn else MIN_PROMPT_TOKENS)
        if (tokens := min(demands[index].waiting, affordable, room)) == 0:
            break
        plan[index] = tokens
        room, left_s = room - tokens, left_s - tokens * demands[index].token_s
    return plan
