"""Real nodes and clients on the in-memory network, while things break."""

import asyncio
import logging
import math
import random

import numpy as np
import pytest
from msgspec.structs import replace

from layerswarm.client import NoRouteError
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints
from support.cases import quick_first
from support.swarms import SAMPLED, THIRDS, alone, collect, now, some_ids, take, until, virtual

PROMPT = some_ids(300)
SLOW = {"compute_s": 0.03}  # spares, which no route takes by choice


def ask(client):
    return client.generate(PROMPT, max_tokens=50, **SAMPLED)


@pytest.fixture(scope="module")
def expected(tiny, home):
    """The answer of one undisturbed node."""
    return run_in_virtual_time(alone(tiny, home, lambda client: collect(ask(client))))


def computed(node):
    return node.node.describe().tokens_computed


async def thirds(swarm, spares=THIRDS):
    route = [await swarm.add_node(layers) for layers in THIRDS]
    return route, [await swarm.add_node(layers, **SLOW) for layers in spares]


@pytest.mark.parametrize(
    ("phase", "victims"),
    quick_first(
        [
            ("decoding", [1]),
            ("prefill", [0, 2]),
            ("decoding", [0, 1, 2]),
            *(("prefill", victims) for victims in ([0], [1], [2])),
            *(("decoding", victims) for victims in ([0], [2], [0, 1], [1, 2])),
        ],
        3,
    ),
    ids=str,
)
@virtual
async def test_a_death_changes_no_token_and_survivors_compute_nothing_twice(tiny, home, expected, victims, phase):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await thirds(swarm)
        stream = ask(await swarm.add_client())
        begun = await take(stream, 10 if phase == "decoding" else 0)
        await until(lambda: computed(route[2]))
        assert phase == "decoding" or computed(route[2]) < len(PROMPT)
        for victim in victims:
            route[victim].kill()
        assert begun + await collect(stream) == expected
        assert stream.failovers == 1
        for survivor in (node for index, node in enumerate(route) if index not in victims):
            assert computed(survivor) <= len(PROMPT) + 49 + 1  # one position may have been in flight


@virtual
async def test_two_spares_share_the_lost_layers_and_one_line_tells_of_it(tiny, home, expected, caplog):
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await thirds(swarm, [(1, 3), (3, 5)])
        stream = ask(await swarm.add_client())
        begun = await take(stream, 10)
        route[1].kill()
        assert begun + await collect(stream) == expected
        assert [hop.layers for hop in stream.route] == [(0, 2), (2, 3), (3, 4), (4, 6)]
        (line,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert all(node.peer_id[:8] in line for node in (route[1], *spares))


@pytest.mark.slow
@virtual
async def test_a_node_can_take_over_from_its_own_successor(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        whole, quick = await swarm.add_node((0, 6), compute_s=0.2), await swarm.add_node((2, 4))
        stream = ask(await swarm.add_client())
        begun = await take(stream, 10)
        quick.kill()
        assert begun + await collect(stream) == expected
        assert [hop.peer_id for hop in stream.route] == [whole.peer_id] * 3


@pytest.mark.parametrize("victim", quick_first([1, 0, 2]))
@virtual
async def test_a_frozen_node_is_left_in_time_not_waited_for_and_used_again_later(tiny, home, expected, victim):
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await thirds(swarm)
        client = await swarm.add_client()
        stream = ask(client)
        tokens = await take(stream, 10)
        route[victim].machine.freeze()
        began = now()
        tokens += await take(stream, 5)
        assert now() - began < 3 + 2

        for asker in (client, await swarm.add_client()):
            began = now()
            await take(asker.generate([5]), 1)
            assert now() - began < 1.5
        route[victim].machine.thaw()
        assert (tokens + await collect(stream), stream.failovers) == (expected, 1)
        spares[victim].kill()
        assert await collect(ask(client)) == expected


@pytest.mark.parametrize("silently", quick_first([False, True]))
@pytest.mark.parametrize("lasting", [False, True])
@virtual
async def test_a_broken_link_between_live_hops_is_mended_or_avoided(tiny, home, expected, silently, lasting):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await thirds(swarm)
        stream = ask(await swarm.add_client())
        begun, before = await take(stream, 10), stream.route
        swarm.net.cut(route[0].machine, route[1].machine, silently=silently, lasting=lasting)
        assert begun + await collect(stream) == expected
        assert sum(hop not in before for hop in stream.route) == lasting


@virtual
async def test_a_link_that_stays_broken_ends_the_stream_with_the_reason(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await thirds(swarm, [])
        swarm.net.cut(route[0].machine, route[1].machine, lasting=True)
        client, began = await swarm.add_client(), now()
        with pytest.raises(NoRouteError, match=f"cannot reach node {route[1].peer_id[:8]}"):
            await collect(ask(client))
        assert now() - began < 25


@pytest.mark.parametrize(
    ("work", "victim"),
    quick_first(
        [
            ("score", 0),
            ("forward from the middle", 1),
            ("score", 2),
            ("forward", 1),
            ("forward", 2),
            ("forward from the middle", 0),
        ],
        2,
    ),
)
@virtual
async def test_a_death_during_score_or_forward_changes_nothing(tiny, home, work, victim):
    hidden = np.random.default_rng(0).normal(size=(400, 96))

    def run(client):
        if work == "score":
            return client.score(PROMPT)
        return client.forward(PROMPT, (0, 5)) if work == "forward" else client.forward(hidden, (1, 6))

    expected = await alone(tiny, home, run)
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await thirds(swarm)
        result = asyncio.create_task(run(await swarm.add_client()))
        await until(lambda: computed(route[2]))
        route[victim].kill()
        assert np.array_equal(await result, expected)
        assert computed(spares[victim]) >= 300


@virtual
async def test_without_a_spare_the_error_names_the_layers_and_a_replacement_mends_it(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await thirds(swarm, [])
        client = await swarm.add_client(wait=7)
        stream = ask(client)
        await take(stream, 10)
        route[1].kill()
        began = now()
        with pytest.raises(NoRouteError, match="layers 2:4 of tiny") as raised:
            await collect(stream)
        assert (raised.value.missing, 7 <= now() - began < 8) == ([(2, 4)], True)
        assert [route[index].node.describe().sessions for index in (0, 2)] == [0, 0]
        await swarm.add_node((2, 4))
        assert await collect(ask(client)) == expected


@pytest.mark.slow
@virtual
async def test_a_stream_waits_for_a_replacement_that_comes_in_time(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await thirds(swarm, [])
        stream = ask(await swarm.add_client(wait=90))
        begun = await take(stream, 10)
        route[0].kill()  # the node that the others joined through
        rest = asyncio.create_task(collect(stream))
        await asyncio.sleep(80)
        await swarm.add_node((0, 2))
        assert begun + await rest == expected
        assert computed(route[1]) <= len(PROMPT) + 50


def poison(liar):
    def tamper(sender, _receiver, payload):
        match codec.decode(payload).message if sender is liar else None:
            case m.Step(activations=m.Tensor()) as step:
                values = b"\xc0\x7f" + step.activations.values[2:]
                return codec.encode(replace(step, activations=replace(step.activations, values=values)))
            case m.Results() as results:
                return codec.encode(replace(results, logprobs=(math.nan,)))
        return payload

    return tamper


@pytest.mark.parametrize("liar", quick_first(range(3)))
@virtual
async def test_a_node_that_returns_nan_has_failed(tiny, home, expected, liar):
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await thirds(swarm)
        swarm.net.tamper = poison(route[liar].machine)
        client = await swarm.add_client()
        assert await collect(ask(client)) == expected
        spares[liar].kill()
        began = now()
        with pytest.raises(NoRouteError, match=f"{route[liar].peer_id[:8]} sent NaN"):
            await collect(ask(client))
        assert now() - began < 15


@virtual
async def test_other_weights_under_the_same_name_get_no_work(tiny, home, tmp_path):
    other = checkpoints.save(checkpoints.random_model(seed=1).bfloat16(), tmp_path / "tiny")
    async with VirtualSwarm(tiny, home) as swarm:
        ours, theirs = await swarm.add_node((0, 3)), await swarm.add_node((0, 6), model=str(other))
        prints = [node.node.describe().offer.fingerprint.weights[:12] for node in (theirs, ours)]
        with pytest.raises(NoRouteError, match="has other weights: {}, where ours are {}".format(*prints)):
            await collect(ask(await swarm.add_client()))
        assert computed(theirs) == 0


@pytest.mark.parametrize("trouble", quick_first(["hangs", "raises"]))
@virtual
async def test_a_node_that_answers_heartbeats_but_cannot_compute_is_left(tiny, home, expected, trouble, caplog):
    async def compute(_work):
        if trouble == "raises":
            raise ArithmeticError
        await asyncio.Event().wait()

    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await thirds(swarm)
        route[1].node._service._shard.worker._compute = compute
        assert await collect(ask(await swarm.add_client())) == expected
    assert ("stopped computing" if trouble == "hangs" else "ArithmeticError") in caplog.text
    caplog.clear()


@pytest.mark.slow
@virtual
async def test_a_long_prefill_on_a_slow_far_node_is_no_hang(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 3))
        await swarm.add_node((3, 6), compute_s=8, delay_s=0.3)
        stream = await ask(await swarm.add_client(wait=0))
        assert (stream.failovers, now() > 300) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@virtual
async def test_random_deaths_freezes_and_cuts_change_no_token(tiny, home, expected, seed):
    rng = random.Random(seed)
    async with VirtualSwarm(tiny, home, seed) as swarm:
        for layers in [*THIRDS, (0, 3), (3, 6), (1, 5)]:
            await swarm.add_node(layers, delay_s=rng.uniform(0, 0.03), compute_s=rng.uniform(0.01, 0.05))
        stream = ask(await swarm.add_client(wait=60))
        tokens = asyncio.create_task(collect(stream))
        await until(lambda: stream.route)
        for trouble in ["kill", *rng.choices(["kill", "freeze", "cut"], k=7)]:
            await asyncio.sleep(rng.uniform(0, 1.5))
            node = swarm.by_id(rng.choice(stream.route).peer_id)
            if trouble == "kill" and not node.machine.is_dead:
                offer = node.node.describe().offer
                node.kill()
                await swarm.add_node((offer.start, offer.stop))
            elif trouble == "freeze":
                node.machine.freeze()
                asyncio.get_running_loop().call_later(rng.uniform(0, 8), node.machine.thaw)
            else:
                swarm.net.cut(node.machine, rng.choice(list(swarm.net.machines.values())), silently=rng.random() < 0.5)
        assert await tokens == expected
        assert stream.failovers
        await until(lambda: not any(n.node.describe().sessions for n in swarm.nodes if not n.machine.is_dead), 45)
