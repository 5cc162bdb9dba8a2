"""The fair queue by itself, on a clock that each batch advances by its cost."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from layerswarm.model.formats import MAX_BATCH_TOKENS
from layerswarm.node.serving.batch_cost import BatchCost, Load
from layerswarm.node.serving.fair_queue import FairQueue, is_contended
from layerswarm.node.serving.scheduler import MIN_PROMPT_TOKENS, SHARED_BATCH_S, Demand

FIXED_S = 0.02
TOKEN_S = 0.004
ENDLESS = 10**6


@dataclass
class Session:
    client: str
    waiting: int  # again after each batch that serves it
    decoding: bool
    token_s: float = TOKEN_S
    fixed_s: float = FIXED_S
    hop_count: int = 1
    round_trip_s: float = 0.0
    served_at: float = 0.0
    tokens: int = 0
    longest_pause_s: float = 0.0

    def demand(self, now):
        due_in_s = self.served_at + self.round_trip_s - now
        return Demand(
            self.waiting if due_in_s <= 0 else 0,
            self.decoding,
            self.hop_count,
            self.served_at,
            self.token_s,
            self.client,
            fixed_s=self.fixed_s,
            due_in_s=due_in_s,
        )


def stream(client, **options):
    return Session(client, 1, True, **options)


def prompt(client, **options):
    return Session(client, ENDLESS, False, **options)


def run(sessions, batches=200, queue=None):
    """Return the time that the batches took."""
    queue = queue or FairQueue()
    began = max(each.served_at for each in sessions)
    now = began
    for _ in range(batches):
        demands = [each.demand(now) for each in sessions]
        plan = queue.plan_batch(demands, MAX_BATCH_TOKENS)
        assert 0 < sum(plan.values()) <= MAX_BATCH_TOKENS
        assert all(0 < tokens <= demands[index].waiting for index, tokens in plan.items())
        now += max(sessions[index].fixed_s for index in plan)
        now += sum(sessions[index].token_s * tokens for index, tokens in plan.items())
        for index, tokens in plan.items():
            session = sessions[index]
            session.tokens += tokens
            session.longest_pause_s = max(session.longest_pause_s, now - max(began, session.served_at))
            session.served_at = now
    return now - began


def speeds(sessions, batches=200):
    """Return the seconds' worth of tokens that each client gets in a second."""
    sessions = [replace(each) for each in sessions]
    seconds = run(sessions, batches)
    worth = Counter()
    for each in sessions:
        worth[each.client] += each.tokens * each.token_s / seconds
    return worth


def shares(sessions):
    """Return each client's speed as a ratio to its speed alone."""
    return {
        client: speed / speeds([each for each in sessions if each.client == client], 8)[client]
        for client, speed in speeds(sessions).items()
    }


def some_sessions(rng, client, fixed_s, token_s):
    def costs():
        return {"fixed_s": fixed_s, "token_s": token_s * rng.choice([1, 1, 2, 4])}

    streams, prompts = rng.choice([(1, 0), (1, 0), (3, 0), (40, 0), (0, 1), (0, 1), (0, 30), (1, 1), (20, 20)])
    return [
        *(Session(client, rng.choice([1, 1, 1, 5]), True, **costs()) for _ in range(streams)),
        *(Session(client, rng.choice([1, 60, ENDLESS]), False, **costs()) for _ in range(prompts)),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_each_client_gets_about_an_equal_share_whatever_the_others_ask(seed):
    rng = random.Random(seed)
    fixed_s = rng.choice([0.005, 0.02, 0.05])
    token_s = fixed_s / rng.choice([3, 8, 30, 200])
    clients = "abcde"[: rng.randint(2, 5)]
    sessions = [each for client in clients for each in some_sessions(rng, client, fixed_s, token_s)]
    assert min(shares(sessions).values()) * len(clients) > 0.7


def test_clients_with_prompts_get_equal_time_although_their_tokens_differ_in_cost():
    worth = speeds([prompt("near"), prompt("far", token_s=7 * TOKEN_S), *[prompt("many")] * 30, stream("chat")])
    assert worth["far"] == pytest.approx(worth["near"], rel=0.05)
    assert worth["many"] == pytest.approx(worth["near"], rel=0.05)


@pytest.mark.parametrize(
    "flood",
    [
        [prompt("flood")] * 32,
        [stream("flood")] * 200,
        [Session("flood", ENDLESS, True)],
        [Session("flood", 1, False)] * 32,
        [prompt("flood", token_s=50 * TOKEN_S)],
        [prompt("flood", fixed_s=8 * FIXED_S)],
        [stream("flood", hop_count=1000)] * 100 + [prompt("flood")] * 32,
    ],
    ids=["prompts", "streams", "guesses", "tiny prompts", "costly tokens", "more layers", "false hop counts"],
)
def test_no_flood_takes_half_of_a_streams_speed(flood):
    assert shares([*flood, stream("modest")])["modest"] > 0.5


def test_streams_that_come_in_bursts_leave_a_prompt_its_share():
    sessions = [prompt("reader"), *(stream("gateway", round_trip_s=0.001) for _ in range(40))]
    seconds = run(sessions)
    assert sessions[0].tokens * TOKEN_S / seconds > 0.4


def test_a_prompt_comes_in_chunks_that_are_worth_their_overhead():
    queue = FairQueue()
    demands = [each.demand(0) for each in (stream("chat", token_s=FIXED_S), prompt("reader", token_s=FIXED_S))]
    assert {queue.plan_batch(demands, MAX_BATCH_TOKENS).get(1) for _ in range(20)} == {None, MIN_PROMPT_TOKENS}


def test_a_stream_pauses_briefly_however_many_clients_have_prompts_and_when_another_begins():
    queue = FairQueue()
    sessions = [stream("chat"), *(prompt(f"reader {number}") for number in range(60))]
    run(sessions, queue=queue)
    run([*sessions, stream("newcomer")], queue=queue)
    assert sessions[0].longest_pause_s < 3 * (FIXED_S + SHARED_BATCH_S)
    assert min(each.tokens for each in sessions) > 100


def test_nothing_holds_the_node_for_long_while_a_stream_is_on_its_way_back():
    away = stream("chat", round_trip_s=5.0).demand(0)
    for other in (prompt("flood"), Session("flood", ENDLESS, True)):
        (tokens,) = FairQueue().plan_batch([away, other.demand(0)], MAX_BATCH_TOKENS).values()
        assert tokens * TOKEN_S == pytest.approx(SHARED_BATCH_S, abs=TOKEN_S)


def test_a_clients_own_streams_and_prompts_all_advance_within_its_share():
    sessions = [stream("chat"), prompt("gateway"), prompt("gateway"), *(stream("gateway") for _ in range(50))]
    run(sessions)
    assert min(each.tokens for each in sessions) > 3


def test_streams_of_different_clients_form_one_batch_for_each_hop_and_take_turns():
    queue = FairQueue()
    demands = [stream(f"client {number}", hop_count=3).demand(0) for number in range(6)]
    assert [sorted(queue.plan_batch(demands, MAX_BATCH_TOKENS)) for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]


def test_two_busy_gateways_share_one_batch():
    demands = [stream(name).demand(0) for name in 16 * "ab"]
    assert len(FairQueue().plan_batch(demands, MAX_BATCH_TOKENS)) == 32


def test_closing_its_sessions_does_not_clear_a_clients_debt():
    queue = FairQueue()
    chat = stream("chat").demand(0)
    costly = prompt("flood", token_s=1.0).demand(0)
    assert queue.plan_batch([chat, costly], MAX_BATCH_TOKENS) == {0: 1, 1: MIN_PROMPT_TOKENS}
    queue.plan_batch([chat], MAX_BATCH_TOKENS)
    assert queue.plan_batch([chat, costly], MAX_BATCH_TOKENS) == {0: 1}


def test_a_stream_that_has_long_been_silent_contends_with_nobody():
    chat = replace(stream("chat").demand(0), waiting=0)
    assert is_contended([chat, prompt("reader").demand(0)])
    assert not is_contended([replace(chat, due_in_s=-5), prompt("reader").demand(0)])


def test_the_cost_of_a_batch_is_learnt_from_a_wrong_start_and_survives_a_sleep():
    def load(tokens):
        return Load(10, 10 * tokens, tokens, is_one_decode_batch=tokens == 1)

    def estimate_s(tokens):
        return 10 * (cost.fixed_s + tokens * cost.token_s)

    cost = BatchCost(FIXED_S, TOKEN_S / 1000)
    for tokens in 20 * [1, 8, 8, 8]:
        cost.observe(load(tokens), FIXED_S + tokens * TOKEN_S, is_contended=True)
    assert [estimate_s(1), estimate_s(8)] == pytest.approx([FIXED_S + TOKEN_S, FIXED_S + 8 * TOKEN_S], rel=0.02)
    for tokens in (1, 8):
        cost.observe(load(tokens), 120, is_contended=False)
    assert estimate_s(8) < 2 * (FIXED_S + 8 * TOKEN_S)
