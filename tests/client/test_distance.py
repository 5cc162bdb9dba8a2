"""The ring, speculation and routing, where the network is what takes the time."""

import asyncio
import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from layerswarm.client import LocalError, NoRouteError, Timing
from layerswarm.client.decoding.drafting import Drafting
from layerswarm.common.errors import PeerError
from layerswarm.drafting.drafters import DraftToken, NgramDrafter
from layerswarm.protocol import codec, tensors
from layerswarm.protocol import messages as m
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints
from support.cases import quick_first
from support.swarms import SAMPLED, THIRDS, alone, collect, now, some_ids, take, until, virtual

FAR = {"delay_s": 0.025, "compute_s": 0.005}  # 50 ms one way between any two
PROMPT, TOKENS = some_ids(40), 80


def ask(client, **options):
    return client.generate(PROMPT, **({"max_tokens": TOKENS} | SAMPLED | options))


def reference(tiny, home, **options):
    return alone(tiny, home, lambda client: collect(ask(client, **options)))


@pytest.fixture(scope="module")
def expected(tiny, home):
    """The answer of one undisturbed node."""
    return run_in_virtual_time(reference(tiny, home))


def computed(swarm):
    return [node.node.describe().tokens_computed for node in swarm.nodes]


async def far_swarm(swarm, ranges=THIRDS, **options):
    for layers in ranges:
        await swarm.add_node(layers, **FAR)
    return await swarm.add_client(swarm.net.add_machine(delay_s=0.025, compute_s=0.002), **options)


async def timed(stream):
    """Return the tokens, and the time for each of the last fifty."""
    tokens, times = zip(*[(token, now()) async for token in stream], strict=True)
    return list(tokens), (times[-1] - times[-51]) / 50


class Oracle:
    """Knows the answer, and gives each token of it with a certain chance."""

    def __init__(self, answer, chance, rng, is_free=True):
        self._ids, self._chance, self._rng, self.is_free = PROMPT + [t.id for t in answer], chance, rng, is_free

    async def guess(self, ids, known):
        if not self.is_free:
            await asyncio.sleep(self._rng.expovariate(50))
        is_right = self._rng.random() < self._chance and len(ids) < len(self._ids)
        return DraftToken(self._ids[len(ids)] if is_right else self._rng.randrange(260), self._rng.randrange(5))


@pytest.mark.parametrize(("ring", "delays"), [(True, 3), (False, 4)])
@virtual
async def test_a_token_takes_one_trip_round_the_ring(tiny, home, expected, ring, delays):
    async with VirtualSwarm(tiny, home) as swarm:
        client = await far_swarm(swarm, draft=None, timing=Timing(ring=ring))
        assert await timed(ask(client)) == (expected, pytest.approx(delays * 0.05 + 0.015, rel=0.01))
        assert computed(swarm) == [len(PROMPT) + TOKENS - 1] * 3
        began = now()
        await client.generate([7])
        assert now() - began == pytest.approx(4 * 0.05 + 0.015, rel=0.05)


@pytest.mark.slow
@virtual
async def test_a_lone_node_streams_at_its_own_speed_and_stops_within_a_round_trip(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), delay_s=0.15, compute_s=0.01)
        client = await swarm.add_client()
        assert await timed(ask(client)) == (expected, pytest.approx(0.01, rel=0.01))
        stop = next(token.text for token in expected[20:] if token.text)
        for options in ({}, {"stop": stop}):
            async with ask(client, max_tokens=None, **options) as stream:
                await (collect(stream) if options else take(stream, 20))
            await asyncio.sleep(0.17)
            assert node.node.describe().sessions == 0
        paused, before = await ask(client, max_tokens=None, seed=1), computed(swarm)[0]
        await asyncio.sleep(20)
        assert (computed(swarm)[0] - before < 70, len(await take(paused, 100)), paused.failovers) == (True, 100, 0)


@pytest.mark.parametrize("silently", quick_first([False, True]))
@virtual
async def test_when_the_ring_breaks_the_client_carries_the_tokens(tiny, home, expected, silently):
    async with VirtualSwarm(tiny, home) as swarm:
        stream = ask(await far_swarm(swarm, draft=None))
        begun = await take(stream, 15)
        swarm.net.cut(swarm.nodes[0].machine, swarm.nodes[2].machine, silently=silently, lasting=True)
        rest, token_s = await timed(stream)
        assert (begun + rest, stream.failovers, token_s) == (expected, 0, pytest.approx(0.215, rel=0.01))


@pytest.mark.parametrize("temperature", quick_first([0.9, 0]))
@virtual
async def test_a_draft_model_with_the_same_noise_is_always_right_about_a_copy_of_itself(tiny, home, temperature):
    options = {"temperature": temperature, "presence_penalty": 0.5}
    expected = await alone(tiny, home, lambda client: collect(ask(client, **options)), precision="int8")
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, precision="int8", **FAR)
        stream = ask(await swarm.add_client(swarm.net.add_machine(0.025, 0.002), draft=tiny), **options)
        tokens, token_s = await timed(stream)
        assert (tokens, token_s < 0.04) == (expected, True)
        assert stream.guesses_sent == stream.guesses_accepted > 70


@pytest.mark.slow
@virtual
async def test_a_draft_model_goes_on_drafting_after_a_failover_and_after_a_crowd_has_left(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in [*THIRDS, (2, 4)]:
            await swarm.add_node(layers, precision="int8", **FAR)
        others = await swarm.add_client(draft=None)
        crowd = [asyncio.create_task(collect(ask(others, max_tokens=12, seed=seed))) for seed in range(60)]
        await asyncio.sleep(1.5)
        stream = ask(await swarm.add_client(swarm.net.add_machine(0.025, 0.002), draft=tiny), max_tokens=200)
        await asyncio.gather(take(stream, 10), *crowd)
        for _ in range(2):
            began = now()
            await take(stream, 70)
            assert now() - began < 70 * 0.045
            if not stream.failovers:
                swarm.by_id(stream.route[1].peer_id).kill()
                await take(stream, 30)
        assert stream.failovers == 1


@pytest.mark.slow
@virtual
async def test_ngram_speeds_up_a_repeated_text_far_away_and_rests_next_door_or_under_load(tmp_path, home):
    model, text = checkpoints.parrot(tmp_path, "abcdefghij", "ja"), "abcdefghij" * 2

    def repeat(client):
        return client.generate(text, max_tokens=TOKENS, temperature=0)

    async with VirtualSwarm(model, home) as swarm:
        stream = repeat(client := await far_swarm(swarm))
        _, token_s = await timed(stream)
        assert (stream.text, token_s < 0.165 / 5, stream.guesses_accepted > 60) == (text * 4, True, True)
        crowd = [repeat(client) for _ in range(40)]
        await asyncio.gather(*map(collect, crowd))
        assert sum(each.guesses_sent for each in crowd[25:]) < 15 * 20
    async with VirtualSwarm(model, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, delay_s=0.0002)
        await collect(stream := repeat(await swarm.add_client()))
        assert stream.guesses_sent == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_free", [True, False])
@virtual
async def test_a_useless_drafter_is_soon_left_alone(tiny, home, monkeypatch, is_free):
    expected = await reference(tiny, home, max_tokens=400)
    monkeypatch.setattr(Drafting, "_new_drafter", lambda *_: Oracle(expected, 0, random.Random(0), is_free))
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, delay_s=0.025, compute_s=0.015)
        stream = ask(await swarm.add_client(swarm.net.add_machine(0.025)), max_tokens=400)
        begun, early = await take(stream, 300), stream.guesses_sent
        rest, token_s = await timed(stream)
        assert (begun + rest, early > 0, stream.guesses_sent - early < 10) == (expected, True, True)
        assert token_s < 1.05 * 0.195


@pytest.mark.parametrize("seed", quick_first(range(7)))
@virtual
async def test_random_draft_tokens_delays_and_deaths_change_no_bit(tiny, home, monkeypatch, seed):
    rng, options = random.Random(seed), {"frequency_penalty": 0.3, "top_logprobs": 2}
    expected = await reference(tiny, home, **options)
    oracle = Oracle(expected, rng.choice([0.4, 0.7, 0.95]), rng, is_free=rng.random() < 0.5)
    monkeypatch.setattr(Drafting, "_new_drafter", lambda *_: oracle)
    async with VirtualSwarm(tiny, home, seed) as swarm:
        for layers in [*THIRDS, (0, 3), (3, 6), (1, 5)]:
            await swarm.add_node(layers, delay_s=rng.uniform(0.01, 0.06), compute_s=rng.uniform(0.001, 0.01))
        machine = swarm.net.add_machine(rng.uniform(0, 0.08))
        stream = ask(await swarm.add_client(machine, wait=60, timing=Timing(ring=rng.random() < 0.8)), **options)
        tokens = []
        for trouble in ["kill", *rng.choices(["kill", "freeze", "cut", "pause", "slow"], k=5)]:
            tokens += await take(stream, rng.randrange(2, 12))
            await asyncio.sleep(rng.uniform(0, 0.1))
            node = swarm.by_id(rng.choice(stream.route).peer_id)
            if trouble == "kill" and not node.machine.is_dead:
                offer = node.node.describe().offer
                node.kill()
                await swarm.add_node((offer.start, offer.stop), **FAR)
            elif trouble == "freeze":
                node.machine.freeze()
                asyncio.get_running_loop().call_later(rng.uniform(0, 6), node.machine.thaw)
            elif trouble == "cut":
                other = swarm.by_id(rng.choice(stream.route).peer_id)
                swarm.net.cut(node.machine, other.machine, silently=rng.random() < 0.5)
            elif trouble == "pause":
                await asyncio.sleep(25)
            else:
                node.machine.delay_s = rng.uniform(0, 0.2)
        assert tokens + await collect(stream) == expected
        assert stream.guesses_sent >= stream.guesses_accepted > 0
        await until(lambda: not any(n.node.describe().sessions for n in swarm.nodes if not n.machine.is_dead), 45)


async def test_ngram_follows_a_text_from_front_to_back_past_repeated_words():
    text, drafter = [1, 2, 3, 1, 2, 4, 1, 2, 5, 6], NgramDrafter()
    ids = [9, 8, *text, 7, 9, 8]
    known = len(ids)
    for _ in text:
        ids.append((await drafter.guess(ids, known)).token)
    assert (ids[known:], await NgramDrafter().guess([1, 2, 3], 3)) == (text, None)


@virtual
async def test_a_draft_with_another_tokenizer_and_other_bad_options_are_refused(tiny, home, tmp_path):
    other = checkpoints.copy_of(tiny, tmp_path / "other")
    (other / "tokenizer.json").write_bytes((other / "tokenizer.json").read_bytes().replace(b"<turn>", b"<tour>"))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        for options, message in (
            ({"draft": other}, "tokenizer differs"),
            ({"draft": 1}, "ngram"),
            ({"wire": "x"}, "int8"),
        ):
            with pytest.raises(LocalError, match=message):
                await swarm.add_client(**options)


@virtual
async def test_the_int8_wire_sends_about_half_and_changes_scores_a_little(tiny, home):
    sent, scores = Counter(), {}

    def count(_sender, _receiver, payload):
        sent[wire] += len(payload) * isinstance(codec.decode(payload).message, m.Step | m.NarrowStep)
        return payload

    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers)
        for wire in ("bf16", "int8"):
            swarm.net.tamper = count
            scores[wire] = np.array(await (await swarm.add_client(wire=wire)).score(some_ids(500)))
        assert sent["int8"] < 0.56 * sent["bf16"]
        assert 0 < np.abs(scores["int8"] - scores["bf16"]).mean() < 0.03


def test_on_the_int8_wire_an_outlier_costs_only_its_own_group_and_a_wrong_size_is_refused():
    values = np.random.default_rng(0).normal(size=(3, 70)).astype(np.float32)
    values[0, 5], values[2] = 30_000, 0
    sent = tensors.narrow(m.Step(m.HopKey("a" * 64, b"s" * 16, 1, 2), 3, 4, (5, 6, 7), tensors.pack(values, "float32")))
    errors = np.abs(tensors.read_activations(tensors.widen(codec.decode(codec.encode(sent)).message, 70), 70) - values)
    assert (errors[0, :32].max() < 120, errors[0, 32:].max() < 0.02, errors[1:].max() < 0.02) == (True, True, True)
    for bad in (replace(sent, levels=b"x"), replace(sent, scales=b"\x80\x7f" * 9)):
        with pytest.raises(PeerError):
            tensors.read_activations(tensors.widen(bad, 70), 70)


@pytest.mark.slow
@virtual
async def test_a_long_prefill_does_not_make_a_hop_look_slow(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for compute_s in (0.1, 0.15):
            for layers in THIRDS:
                await swarm.add_node(layers, compute_s=compute_s * (1 + layers[0]))
        stream = (await swarm.add_client()).generate(some_ids(450), max_tokens=40, **SAMPLED)
        await take(stream, 3)
        assert [each.compute_s for each in stream.hop_times] == pytest.approx([0.1, 0.3, 0.5], rel=0.1)
        await collect(stream)
        assert stream.failovers == 0


@virtual
async def test_nodes_of_the_first_release_serve_without_the_ring_and_are_not_asked_for_what_they_lack(tiny, home):
    def as_before(_sender, _receiver, payload):
        match (frame := codec.decode(payload)).message:
            case m.Description(offer=m.Offer() as offer) as description:
                return codec.encode(replace(description, offer=replace(offer, revision=0, features=())), *frame[1:])
            case m.Step() as step:
                return codec.encode(replace(step, guesses=0))
            case m.Budget() | m.Open(ring=m.Successor()):
                raise AssertionError("an older node knows no ring")
        return payload

    expected = await reference(tiny, home, temperature=0)
    async with VirtualSwarm(tiny, home) as swarm:
        swarm.net.tamper = as_before
        client = await far_swarm(swarm, wait=0)
        assert await collect(ask(client, temperature=0)) == expected
        with pytest.raises(NoRouteError, match="earlier release"):
            await ask(client, min_p=0.1)


@pytest.mark.parametrize("clients", [1, 12])
@virtual
async def test_streams_that_start_together_spread_over_equal_nodes(tiny, home, clients):
    async with VirtualSwarm(tiny, home) as swarm:
        for _ in range(3):
            await swarm.add_node((0, 6))
        askers = [await swarm.add_client() for _ in range(clients)]
        streams = await asyncio.gather(*(askers[n % clients].generate([5 + n]) for n in range(12)))
        counts = sorted(Counter(stream.route[0].peer_id for stream in streams).values())
        assert counts == [4, 4, 4] or (clients > 1 and len(counts) == 3)


@pytest.mark.parametrize(
    ("spare_s", "precision", "moves"), quick_first([(0.02, "bf16", True), (0.5, "bf16", False), (0.02, "int4", False)])
)
@virtual
async def test_a_hop_that_stays_slow_is_replaced_only_by_a_better_one(tiny, home, expected, spare_s, precision, moves):
    async with VirtualSwarm(tiny, home) as swarm:
        route = [await swarm.add_node(layers) for layers in THIRDS]
        spare = await swarm.add_node((2, 4), compute_s=spare_s, precision=precision)
        stream = ask(await swarm.add_client())
        begun = await take(stream, 5)
        route[1].machine.compute_s = 0.3
        assert begun + await collect(stream) == expected
        assert (stream.route[1].peer_id == spare.peer_id, stream.failovers) == (moves, moves)
