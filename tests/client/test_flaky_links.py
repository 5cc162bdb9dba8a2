"""Links that are reset, and clients that sleep or lose their network, while the nodes are well."""

import asyncio
import itertools
import logging
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest
from msgspec.structs import replace

from layerswarm.client import NoRouteError
from layerswarm.client.discovery.reputation import path_beside, read_standings
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.virtual import VirtualSwarm
from support.cases import quick_first
from support.laptop import Laptop
from support.swarms import SAMPLED, alone, collect, now, some_ids, take, until, virtual

PROMPT = some_ids(120)
HIDDEN = np.random.default_rng(0).normal(size=(120, 96))
HALVES = [(0, 3), (3, 6)]
SLOW_BATCH_S = 2.0  # such a batch takes four tokens of a prompt, which therefore takes about a minute
LAYOUTS = {
    "one node": ([(0, 6)], []),
    "one node and a spare": ([(0, 6)], [(0, 6)]),
    "two nodes": (HALVES, []),
    "two nodes and spares": (HALVES, HALVES),
}
WORKS = {
    "generate": lambda client: collect(client.generate(PROMPT, max_tokens=3, **SAMPLED)),
    "score": lambda client: client.score(PROMPT),
    "forward": lambda client: client.forward(PROMPT, (0, 5)),
    "forward from the middle": lambda client: client.forward(HIDDEN, (1, 6)),
}


@pytest.fixture
def identity(tmp_path):
    return client_identity(tmp_path)


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO, "layerswarm.client")


def ask(client):
    return client.generate(PROMPT[:8], max_tokens=60, **SAMPLED)


@pytest.fixture(scope="module")
def expected(tiny, home):
    """The answer of one undisturbed node."""
    return run_in_virtual_time(alone(tiny, home, lambda client: collect(ask(client))))


def computed(node):
    return node.node.describe().tokens_computed


def standings(identity):
    return read_standings(path_beside(identity.path))


def accusations(caplog):
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("layerswarm.client")]
    return [line for line in lines if line.startswith("Node ")]


async def lay_out(swarm, layout, compute_s=0.05):
    route, spares = LAYOUTS[layout]
    return (
        [await swarm.add_node(layers, compute_s=compute_s) for layers in route],
        [await swarm.add_node(layers, compute_s=3 * compute_s) for layers in spares],
    )


async def slow_down(nodes):
    """Nodes size their batches by how long the last ones took, and at first by what they measured."""
    for node in nodes:
        node.machine.compute_s = SLOW_BATCH_S
        node.node._service._shard.worker.costs.effort_s = 1.0


@asynccontextmanager
async def resetting(net, pairs, every_s):
    async def reset():
        while True:
            await asyncio.sleep(every_s)
            for pair in pairs:
                net.cut(*pair)

    task = asyncio.create_task(reset())
    try:
        yield
    finally:
        task.cancel()


async def go_offline(swarm, machine, seconds, *, silently, but=()):
    for node in swarm.nodes:
        if node not in but:
            swarm.net.cut(machine, node.machine, silently=silently, lasting=True)
    await asyncio.sleep(seconds)
    swarm.net.heal()


@pytest.mark.parametrize(
    ("work", "link"),
    quick_first(
        [
            ("generate", "client to first"),
            ("generate", "first to last"),
            ("generate", "all"),
            ("score", "client to last"),
            ("forward", "client to last"),
            ("forward from the middle", "client to first"),
            ("forward from the middle", "all"),
        ],
        2,
    ),
)
@virtual
async def test_a_prefill_goes_on_through_any_number_of_resets(tiny, home, identity, caplog, work, link):
    expected = await alone(tiny, home, WORKS[work])
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await lay_out(swarm, "two nodes")
        await slow_down(route)
        machines = {"client": swarm.net.add_machine(identity=identity), "first": route[0].machine}
        machines["last"] = route[1].machine
        names = itertools.combinations(machines, 2) if link == "all" else [link.split(" to ")]
        client = await swarm.add_client(machines["client"], audit=0)
        began = now()
        async with resetting(swarm.net, [(machines[one], machines[other]) for one, other in names], 12):
            assert np.array_equal(await WORKS[work](client), expected)
        assert now() - began > 4 * 12
        assert max(map(computed, route)) < 1.5 * len(PROMPT)
    assert (standings(identity), accusations(caplog)) == ({}, [])


@pytest.mark.parametrize("layout", quick_first(["one node", "two nodes"]))
@virtual
async def test_a_prefill_goes_on_although_the_clients_link_is_reset_during_every_batch(tiny, home, layout):
    expected = await alone(tiny, home, lambda client: client.score(PROMPT[:24]))
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await lay_out(swarm, layout)
        await slow_down(route)
        machine = swarm.net.add_machine()
        client = await swarm.add_client(machine, audit=0)
        async with resetting(swarm.net, [(machine, node.machine) for node in route], 0.75 * SLOW_BATCH_S):
            assert await client.score(PROMPT[:24]) == expected
        assert max(map(computed, route)) < 1.5 * 24  # results can be lost on their way


@pytest.mark.parametrize("link", quick_first(["client", "predecessor"]))
@virtual
async def test_a_verifiers_prefill_goes_on_through_resets(tiny, home, identity, link):
    expected = await alone(tiny, home, WORKS["generate"])
    async with VirtualSwarm(tiny, home) as swarm:
        _, verifiers = await lay_out(swarm, "two nodes and spares")
        await slow_down(verifiers)
        machine = swarm.net.add_machine(identity=identity)
        stream = (await swarm.add_client(machine, audit=1)).generate(PROMPT, max_tokens=3, **SAMPLED)
        other = machine if link == "client" else verifiers[0].machine
        async with resetting(swarm.net, [(other, verifiers[1].machine)], 12):
            assert (await collect(stream), stream.audited) == (expected, "exact")
    assert standings(identity) == {}


@pytest.mark.parametrize("work", ["generate", "forward from the middle"])
@virtual
async def test_a_hop_needs_no_activations_again_after_its_client_link_was_reset(tiny, home, work):
    async with VirtualSwarm(tiny, home) as swarm:
        route, _ = await lay_out(swarm, "two nodes")
        await slow_down(route)
        machine = swarm.net.add_machine()
        result = asyncio.create_task(WORKS[work](await swarm.add_client(machine, audit=0)))
        await until(lambda: computed(route[1]) >= 60, 100)
        positions = []

        def listen(_sender, receiver, payload):
            if receiver is not machine and isinstance(step := codec.decode(payload).message, m.Step):
                positions.append(step.position)
            return payload

        swarm.net.tamper = listen
        await go_offline(swarm, machine, 0, silently=False)
        await result
        assert min(positions) >= 60


@pytest.mark.parametrize("silently", quick_first([False, True]))
@virtual
async def test_one_broken_link_to_a_live_node_does_not_move_the_stream(
    tiny, home, expected, identity, caplog, silently
):
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await lay_out(swarm, "two nodes and spares")
        machine = swarm.net.add_machine(identity=identity)
        client = await swarm.add_client(machine, audit=0, wait=0)
        streams = [ask(client) for _ in range(3)]
        begun = [await take(stream, 10) for stream in streams]
        swarm.net.cut(machine, route[1].machine, silently=silently)
        assert [tokens + await collect(stream) for tokens, stream in zip(begun, streams, strict=True)] == [expected] * 3
        assert [stream.failovers for stream in streams] == [1] * 3
        await collect(ask(client))
        assert sum(map(computed, spares)) == 0
    assert (standings(identity), accusations(caplog)) == ({}, [])


@pytest.mark.parametrize(
    ("layout", "silently", "outage_s"),
    quick_first(
        [
            ("one node", False, 6),
            ("one node", True, 9),
            ("one node and a spare", False, 0.3),
            ("one node and a spare", True, 2),
            ("two nodes", True, 0.3),
            ("two nodes", False, 0.3),
            ("two nodes and spares", False, 6),
            ("two nodes and spares", True, 9),
        ],
        2,
    ),
)
@virtual
async def test_a_client_whose_own_link_flaps_blames_nobody(
    tiny, home, expected, identity, caplog, layout, silently, outage_s
):
    async with VirtualSwarm(tiny, home) as swarm:
        _, spares = await lay_out(swarm, layout)
        machine = swarm.net.add_machine(identity=identity)
        client = await swarm.add_client(machine, audit=0)
        stream = ask(client)
        tokens = []
        for _ in range(3):
            tokens += await take(stream, 17)
            await go_offline(swarm, machine, outage_s, silently=silently)
        assert tokens + await collect(stream) == expected
        await collect(ask(client))
        assert sum(map(computed, spares)) == 0
    assert (standings(identity), accusations(caplog)) == ({}, [])


@pytest.mark.slow
@virtual
async def test_a_node_at_home_is_no_proof_that_the_homes_uplink_works(tiny, home, expected, identity, caplog):
    async with VirtualSwarm(tiny, home) as swarm:
        own = await swarm.add_node((0, 3))
        await swarm.add_node((3, 6), machine=swarm.net.add_machine(0.02, ip="11.0.0.1"))
        await swarm.add_node(machine=swarm.net.add_machine(0.02, ip="12.0.0.1"))
        machine = swarm.net.add_machine(identity=identity)
        stream = ask(await swarm.add_client(machine, audit=0))
        begun = await take(stream, 10)
        await asyncio.gather(*(go_offline(swarm, each, 8, silently=True, but=[own]) for each in (machine, own.machine)))
        assert begun + await collect(stream) == expected
    assert (standings(identity), accusations(caplog)) == ({}, [])


@virtual
async def test_an_outage_that_outlasts_wait_ends_the_stream_but_blames_nobody(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        await lay_out(swarm, "two nodes and spares")
        machine = swarm.net.add_machine(identity=identity)
        stream = ask(await swarm.add_client(machine, audit=0))
        await take(stream, 10)
        began = now()
        offline = asyncio.create_task(go_offline(swarm, machine, 60, silently=True))
        with pytest.raises(NoRouteError, match="this machine's own link may be down"):
            await collect(stream)
        assert 10 < now() - began < 25
        await offline
    assert standings(identity) == {}


async def suspend(swarm, laptop, seconds):
    """The nodes' farewells are lost, and the Wi-Fi takes a moment to come back."""
    await asyncio.gather(
        laptop.sleep(seconds, stops_clock=True), go_offline(swarm, laptop.machine, seconds + 4, silently=True)
    )


SLEEPS = {
    "frozen for two minutes": lambda _, laptop: laptop.sleep(120, stops_clock=False),
    "frozen until its sessions expire": lambda _, laptop: laptop.sleep(40, stops_clock=False),
    "blocked for a few seconds": lambda _, laptop: laptop.sleep(7, stops_clock=False),
    "suspended for two minutes": lambda swarm, laptop: suspend(swarm, laptop, 120),
}


@pytest.mark.parametrize("sleep", SLEEPS)
@pytest.mark.parametrize("layout", quick_first(["one node", "two nodes and spares"]))
@virtual
async def test_a_client_that_sleeps_goes_on_where_it_was(tiny, home, expected, identity, caplog, layout, sleep):
    async with VirtualSwarm(tiny, home) as swarm:
        _, spares = await lay_out(swarm, layout)
        laptop = Laptop(swarm.net, identity)
        tokens = []

        async def read():
            async with await swarm.add_client(laptop.machine, audit=0) as client:
                async for token in ask(client):
                    tokens.append(token)
                await collect(ask(client))

        reading = laptop.machine.spawn(read())
        for count in (10, 30):
            await until(lambda count=count: len(tokens) >= count or reading.done())
            await SLEEPS[sleep](swarm, laptop)
        await reading
        assert (tokens, sum(map(computed, spares))) == (expected, 0)
    assert (standings(identity), accusations(caplog)) == ({}, [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(8), 56])
@virtual
async def test_random_sleeps_and_outages_blame_no_node_near_far_or_relayed(
    tiny, home, expected, identity, caplog, seed
):
    rng = random.Random(seed)
    async with VirtualSwarm(tiny, home, seed) as swarm:
        for index, layers in enumerate(rng.choice([[(0, 6)], HALVES, HALVES * 2])):
            accepts_calls = index == 0 or rng.random() < 0.6
            await swarm.add_node(layers, delay_s=rng.choice([0.001, 0.02, 0.06]), accepts_calls=accepts_calls)
        laptop = Laptop(swarm.net, identity)
        streams = []

        async def read():
            async with await swarm.add_client(laptop.machine, audit=0, wait=60) as client:
                streams.append(ask(client))
                return await collect(streams[0])

        reading = laptop.machine.spawn(read())
        await until(lambda: streams and streams[0].route)
        route = streams[0].route
        for _ in range(5):
            await asyncio.sleep(rng.uniform(0, 1.5))
            seconds = rng.choice([1, 6]) * rng.random()
            if rng.random() < 0.7:
                await go_offline(swarm, laptop.machine, seconds, silently=rng.random() < 0.5)
            else:
                await SLEEPS[rng.choice(list(SLEEPS))](swarm, laptop)
        assert (await reading, streams[0].route) == (expected, route)
    assert (standings(identity), accusations(caplog)) == ({}, [])


@pytest.mark.parametrize("after_ms", range(1, 30, 6))
@virtual
async def test_a_sleep_while_joining_or_choosing_a_route_changes_nothing(tiny, home, after_ms):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), compute_s=0.2)
        best = await swarm.add_node((0, 6), delay_s=0.002)
        laptop = Laptop(swarm.net)

        async def choose():
            async with await swarm.add_client(laptop.machine, audit=0, wait=0) as client:
                return (await ask(client)).route[0].peer_id

        choosing = laptop.machine.spawn(choose())
        await asyncio.sleep(0.02 + after_ms / 1000)
        await laptop.sleep(8, stops_clock=False)
        assert await choosing == best.peer_id


@virtual
async def test_slept_time_is_not_counted_against_wait(tiny, home, expected):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 3))
        laptop = Laptop(swarm.net)

        async def read():
            async with await swarm.add_client(laptop.machine, audit=0) as client:
                return await collect(ask(client))

        reading = laptop.machine.spawn(read())
        await asyncio.sleep(2)
        await laptop.sleep(120, stops_clock=False)
        await asyncio.sleep(3)
        await swarm.add_node((3, 6))
        assert await reading == expected


@virtual
async def test_a_reader_that_blocks_the_event_loop_makes_no_node_look_slow(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        laptop = Laptop(swarm.net, identity)

        async def read():
            async with await swarm.add_client(laptop.machine, audit=0) as client:
                await collect(ask(client))

        reading = laptop.machine.spawn(read())
        await until(lambda: computed(swarm.nodes[0]))
        while not reading.done():
            await laptop.sleep(0.9, stops_clock=False)
            await asyncio.sleep(0.02)
        await reading
    assert standings(identity) == {}


@pytest.mark.parametrize("trouble", ["dies", "hangs"])
@pytest.mark.parametrize("layout", quick_first(LAYOUTS, 2))
@virtual
async def test_a_node_that_really_fails_is_noticed_in_time_and_noted(tiny, home, identity, layout, trouble):
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await lay_out(swarm, layout)
        stream = ask(await swarm.add_client(swarm.net.add_machine(identity=identity), audit=0))
        await take(stream, 10)
        rest = asyncio.create_task(collect(stream))
        began = now()
        victim = route[-1]
        if trouble == "dies":
            victim.kill()
        else:
            victim.machine.freeze()
        if spares:
            await until(lambda: computed(spares[-1]) or spares[-1].node.describe().sessions)
            assert now() - began < (0.1 if trouble == "dies" else 4.1)
            await rest
        else:
            with pytest.raises(NoRouteError, match=victim.peer_id[:8]):
                await rest
            assert now() - began < (11 if trouble == "dies" else 20)
    assert {peer: round(each.failures) for peer, each in standings(identity).items()} == {victim.peer_id: 1}


@virtual
async def test_a_node_that_restarts_at_once_has_failed_all_the_same(tiny, home, expected, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6))
        stream = ask(await swarm.add_client(swarm.net.add_machine(identity=identity), audit=0))
        begun = await take(stream, 10)
        node.kill()
        await swarm.add_node((0, 6), machine=swarm.net.add_machine(identity=node.machine.host.identity, ip="10.0.0.1"))
        assert begun + await collect(stream) == expected
    assert round(standings(identity)[node.peer_id].failures) == 1


def claim_and_hang_up(swarm, liar, claims):
    """Make a node report the next of `claims` as computed, and then reset the link."""

    def tamper(sender, receiver, payload):
        message = codec.decode(payload).message if sender is liar.machine else None
        if isinstance(message, m.Progress):
            asyncio.get_running_loop().call_later(0.01, swarm.net.cut, sender, receiver)
            count = next(claims)
            return codec.encode(replace(message, received=count, computed=count))
        return None if isinstance(message, m.Results) else payload

    swarm.net.tamper = tamper


CLAIMS = {
    "the same point": lambda: itertools.repeat(40),
    "back and forth": lambda: itertools.cycle([20, 40, 60]),
    "ever more": lambda: itertools.count(1),
}


@pytest.mark.parametrize("claims", CLAIMS)
@pytest.mark.parametrize("layout", quick_first(["one node and a spare", "one node"]))
@virtual
async def test_a_node_that_never_gets_further_cannot_keep_a_stream_alive(tiny, home, identity, layout, claims):
    expected = await alone(tiny, home, WORKS["generate"])
    async with VirtualSwarm(tiny, home) as swarm:
        (liar,), spares = await lay_out(swarm, layout)
        claim_and_hang_up(swarm, liar, CLAIMS[claims]())
        work = WORKS["generate"](await swarm.add_client(swarm.net.add_machine(identity=identity), audit=0))
        async with asyncio.timeout(25):
            if spares:
                assert await work == expected
            else:
                with pytest.raises(NoRouteError, match=liar.peer_id[:8]):
                    await work
    if spares:
        assert round(standings(identity)[liar.peer_id].failures) == 1


@pytest.mark.slow
@virtual
async def test_work_that_piles_up_before_a_broken_link_is_no_reason_to_stay(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        route, spares = await lay_out(swarm, "two nodes and spares")
        await slow_down(route[:1])
        swarm.net.cut(route[0].machine, route[1].machine, lasting=True)
        result = asyncio.create_task(WORKS["generate"](await swarm.add_client(audit=0)))
        await until(lambda: any(map(computed, spares)), 15)
        await result
