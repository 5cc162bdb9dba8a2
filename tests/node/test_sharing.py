"""Clients of an open swarm share a node's time. Here a batch takes a fixed time, and a time for each token."""

import asyncio
import itertools
from dataclasses import replace
from typing import NamedTuple

import pytest

from layerswarm.engine.runner import Job
from layerswarm.node.serving.scheduler import SHARED_BATCH_S
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import SAMPLED, alone, collect, now, some_ids, take, virtual


class Cost(NamedTuple):
    fixed_s: float
    token_s: float


CPU = Cost(0.02, 0.005)
SLOW_CPU = Cost(0.4, 0.05)
HALVES = [(0, 3), (3, 6)]
PROMPT_TOKENS = 480


async def add_node(swarm, layers, cost, delay_s=0.001, extra_s=lambda: 0.0):
    async def compute(work):
        result = work()
        jobs = [job for each in getattr(work, "args", ()) if isinstance(each, list) for job in each]
        tokens = sum(len(job.ids) for job in jobs if isinstance(job, Job))
        await asyncio.sleep(cost.fixed_s + cost.token_s * tokens + extra_s())
        return result

    machine = swarm.net.add_machine(delay_s)
    machine.host = replace(machine.host, compute=compute)
    return await swarm.add_node(layers, machine=machine, memory_bytes=10**9)


def ask(client, seed):
    return collect(client.generate(some_ids(PROMPT_TOKENS, seed), max_tokens=1, **SAMPLED))


async def prompt_s(client, seed):
    began = now()
    await ask(client, seed)
    return now() - began


async def begin_stream(client):
    """Return a running stream, and its time for a token."""
    stream = client.generate([5], max_tokens=500, **SAMPLED)
    await take(stream, 5)
    began = now()
    await take(stream, 10)
    return stream, (now() - began) / 10


async def pauses_during(stream, work):
    times = [now()]
    while not work.done():
        await anext(stream)
        times.append(now())
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def speeds_together(swarm):
    """Return a prompt's speed and another client's stream's, each as a ratio to alone, and the longest pause."""
    reader = await swarm.add_client(draft=None)
    alone_s = await prompt_s(reader, 1)
    stream, token_s = await begin_stream(await swarm.add_client(draft=None))
    reading = asyncio.create_task(prompt_s(reader, 2))
    pauses = await pauses_during(stream, reading)
    return alone_s / reading.result(), token_s * len(pauses) / sum(pauses), max(pauses)


async def speed_in_flood(swarm, prompts, max_tokens):
    """Return a stream's speed while another client asks all these at once, as a ratio to alone."""
    flooder = await swarm.add_client(draft=None)
    stream, token_s = await begin_stream(await swarm.add_client(draft=None))
    streams = [flooder.generate(ids, max_tokens=max_tokens, **SAMPLED) for ids in prompts]
    pauses = await pauses_during(stream, asyncio.gather(*map(collect, streams)))
    return token_s * len(pauses) / sum(pauses)


@pytest.mark.parametrize("cost", [CPU, SLOW_CPU], ids=["fast", "slow"])
@virtual
async def test_a_prompt_and_another_clients_stream_each_get_about_half_of_a_node(tiny, home, cost):
    async with VirtualSwarm(tiny, home) as swarm:
        await add_node(swarm, (0, 6), cost)
        prompt, stream, pause_s = await speeds_together(swarm)
        assert prompt > 0.42
        assert stream > 0.53
        assert pause_s < cost.fixed_s + max(SHARED_BATCH_S, 4 * cost.fixed_s)


@virtual
async def test_a_prompt_gets_the_time_that_a_stream_spends_elsewhere_on_its_ring(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in HALVES:
            await add_node(swarm, layers, CPU, delay_s=0.02)
        prompt, stream, pause_s = await speeds_together(swarm)
        assert prompt > 0.65
        assert stream > 0.65
        assert pause_s < len(HALVES) * (SHARED_BATCH_S + 2 * sum(CPU))


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [[(0, 6)], HALVES], ids=["one hop", "two hops"])
@virtual
async def test_many_prompts_of_one_client_take_no_more_from_a_stream_than_one(tiny, home, ranges):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in ranges:
            await add_node(swarm, layers, CPU)
        assert await speed_in_flood(swarm, [some_ids(40, seed) for seed in range(15)], max_tokens=1) > 0.5


@virtual
async def test_a_flood_that_slows_every_batch_gets_no_longer_turns_for_it(tiny, home):
    def extra_s():
        return 0.3 * sum(CPU) if swarm.nodes and swarm.nodes[0].node.describe().sessions > 1 else 0.0

    async with VirtualSwarm(tiny, home) as swarm:
        await add_node(swarm, (0, 6), CPU, extra_s=extra_s)
        assert await speed_in_flood(swarm, [some_ids(40, seed) for seed in range(10)], max_tokens=1) > 0.5


@pytest.mark.slow
@virtual
async def test_many_streams_of_one_client_leave_another_clients_stream_half_its_speed(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in HALVES:
            await add_node(swarm, layers, CPU)
        assert await speed_in_flood(swarm, [[5 + number] for number in range(60)], max_tokens=12) > 0.5


@virtual
async def test_a_prompt_gets_about_half_of_a_node_beside_another_clients_many_streams(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await add_node(swarm, (0, 6), CPU)
        reader = await swarm.add_client(draft=None)
        alone_s = await prompt_s(reader, 1)
        gateway = await swarm.add_client(draft=None)
        streams = [await gateway.generate([5 + number], max_tokens=500, **SAMPLED) for number in range(4)]
        readers = [asyncio.create_task(collect(stream)) for stream in streams]
        shared_s = await prompt_s(reader, 2)
        for task in readers:
            task.cancel()
        assert alone_s / shared_s > 0.4


@pytest.mark.slow
@virtual
async def test_sharing_a_node_changes_no_bit_of_an_answer(tiny, home):
    def answer(client, tokens):
        return collect(client.generate(some_ids(tokens), max_tokens=30, **SAMPLED))

    lengths = [3, 150, 200]
    expected = await alone(tiny, home, lambda client: asyncio.gather(*(answer(client, each) for each in lengths)))
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in HALVES:
            await add_node(swarm, layers, CPU)
        clients = [await swarm.add_client() for _ in lengths]
        assert await asyncio.gather(*map(answer, clients, lengths)) == expected
