"""Batching, the paged cache and the prefix cache, as clients meet them."""

import asyncio
import gc
import random
import weakref

import pytest

from layerswarm.client import BusyError, ContextLengthError, LocalError
from layerswarm.sim_net.virtual import VirtualSwarm
from support.room import memory_for
from support.swarms import SAMPLED, THIRDS, alone, collect, now, some_ids, take, until, virtual


def answer(client, ids, count=10, **options):
    return collect(client.generate(ids, max_tokens=count, **(SAMPLED | options)))


def computed(swarm):
    return [each.node.describe().tokens_computed for each in swarm.nodes]


async def add_small_node(swarm, tiny, home, layers, tokens):
    return await swarm.add_node(layers, memory_bytes=memory_for(tiny, home, layers, tokens))


async def assert_all_freed(swarm):
    def load(each):
        return each.node.describe().sessions + each.node.describe().cache_bytes

    await until(lambda: not any(map(load, swarm.nodes)), 2)


@virtual
async def test_sixteen_streams_share_their_batches(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), compute_s=0.1)
        client, began = await swarm.add_client(), now()
        await asyncio.gather(*(answer(client, some_ids(5, seed), 30) for seed in range(16)))
        assert now() - began < 0.1 * 30 * 1.3


@pytest.mark.slow
@virtual
async def test_streams_keep_every_hop_of_a_pipeline_busy(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, compute_s=0.1)
        client, began = await swarm.add_client(), now()
        await asyncio.gather(*(answer(client, some_ids(5, seed), 30) for seed in range(12)))
        passes = [each.node._service._shard.worker.passes for each in swarm.nodes]
        assert min(passes) * 0.1 > 0.85 * (now() - began)
        assert max(passes) < 30 * 4 * 1.1  # a batch at each hop, and at most one more that waits


@pytest.mark.slow
@virtual
async def test_clients_beyond_the_room_wait_their_turn_and_nothing_is_left(tiny, home):
    prompts = [some_ids(20, seed) for seed in range(8)]
    expected = await alone(tiny, home, lambda client: asyncio.gather(*(answer(client, ids) for ids in prompts)))
    async with VirtualSwarm(tiny, home) as swarm:
        node = (await add_small_node(swarm, tiny, home, (0, 6), 4 * 64)).node
        clients = [await swarm.add_client() for _ in prompts]
        answers = asyncio.gather(*map(answer, clients, prompts))
        await until(lambda: node.describe().sessions == 4)
        assert await answers == expected

        rng, room = random.Random(0), node.describe().offer.free_cache_bytes + node.describe().cache_bytes
        for seed in range(60):
            assert len(await answer(clients[0], some_ids(rng.randrange(1, 200), seed), 2)) == 2
            assert node.describe().cache_bytes + node.describe().prefix_bytes <= room
        await assert_all_freed(swarm)


@virtual
async def test_a_new_stream_goes_elsewhere_or_is_refused_in_time(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await add_small_node(swarm, tiny, home, (0, 6), 64)
        client = await swarm.add_client(wait=1)
        running, began = await client.generate([5], ignore_eos=True), now()
        with pytest.raises(BusyError, match=r"layers 0:6 .* are full"):
            await answer(client, [6])
        assert 1 <= now() - began < 2
        spare = await swarm.add_node((0, 6), delay_s=0.1)
        moved = await client.generate([6])
        assert (moved.route[0].peer_id, moved.failovers, running.failovers) == (spare.peer_id, 0, 0)


@pytest.mark.slow
@virtual
async def test_streams_that_outgrow_the_room_pause_and_are_never_lost(tiny, home):
    prompts = [some_ids(30, seed) for seed in range(4)]
    expected = await alone(tiny, home, lambda client: asyncio.gather(*(answer(client, ids, 200) for ids in prompts)))
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await add_small_node(swarm, tiny, home, layers, 4 * 64)
        client = await swarm.add_client(wait=0)
        assert await asyncio.gather(*(answer(client, ids, 200) for ids in prompts)) == expected
        await assert_all_freed(swarm)


@pytest.mark.slow
@virtual
async def test_a_stream_that_moved_to_a_small_node_moves_back_rather_than_end_early(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await add_small_node(swarm, tiny, home, (0, 6), 512)
        await swarm.add_node((0, 6), context=320)
        client = await swarm.add_client()
        answers = await asyncio.gather(*(answer(client, some_ids(20, seed), 450) for seed in range(2)))
        assert list(map(len, answers)) == [450, 450]


@pytest.mark.slow
@virtual
async def test_a_stream_waits_for_a_full_node_when_the_spare_is_out_of_reach(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        first = await swarm.add_node((0, 3), compute_s=0.2)
        await add_small_node(swarm, tiny, home, (3, 6), 256)
        spare = await swarm.add_node((3, 6), compute_s=0.1)
        swarm.net.cut(first.machine, spare.machine, lasting=True)
        client = await swarm.add_client(wait=1)
        answers = await asyncio.gather(*(answer(client, some_ids(20, seed), 230) for seed in range(2)))
        assert list(map(len, answers)) == [230, 230]


@virtual
async def test_an_admitted_stream_finishes_even_if_it_gives_way_within_its_prompt(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), memory_bytes=memory_for(tiny, home, (0, 6), 512), compute_s=0.1)
        client = await swarm.add_client(wait=1)
        older = await client.generate(some_ids(60), max_tokens=300, **SAMPLED)
        answers = await asyncio.gather(collect(older), answer(client, some_ids(440, 1)))
        assert list(map(len, answers)) == [300, 10]


@virtual
async def test_a_stream_that_nobody_reads_gives_way_so_streams_read_in_turn_cannot_deadlock(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await add_small_node(swarm, tiny, home, (0, 6), 256)
        client = await swarm.add_client()
        streams = [client.generate(some_ids(100, seed), max_tokens=40, **SAMPLED) for seed in range(2)]
        for _ in range(40):
            for stream in streams:
                await anext(stream)
        assert [stream.finish_reason for stream in streams] == ["length", "length"]


@virtual
async def test_every_hop_reuses_a_chat_that_fills_most_of_its_room(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await add_small_node(swarm, tiny, home, layers, 512)
        client = await swarm.add_client()
        for length in (300, 400, 500):
            await answer(client, some_ids(length), 1)
            assert computed(swarm) == [length] * 3


@virtual
async def test_a_short_shared_opening_does_not_hold_a_client_to_a_slow_route(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6), compute_s=0.5, precision="int4")
        client = await swarm.add_client()
        await answer(client, some_ids(50))
        quick = await swarm.add_node((0, 6))
        await asyncio.sleep(70)
        assert (await client.generate(some_ids(60), max_tokens=50)).route[0].peer_id == quick.peer_id


@virtual
async def test_a_stream_ends_at_its_routes_context_and_a_longer_prompt_is_refused(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await add_small_node(swarm, tiny, home, (0, 6), 128)
        client = await swarm.add_client()
        stream = client.generate(some_ids(120), ignore_eos=True)
        assert (len(await collect(stream)), stream.finish_reason) == (9, "length")
        with pytest.raises(ContextLengthError, match=r"129 tokens.* at most 128"):
            await answer(client, some_ids(129))


@virtual
async def test_too_little_memory_is_refused_with_the_minimum_before_any_weights_are_read(tiny, tmp_path):
    async with VirtualSwarm(tiny, tmp_path) as swarm:
        with pytest.raises(LocalError, match=r"need at least \d+MB") as refusal:
            await swarm.add_node((0, 6), memory_bytes=10**6)
        assert not list(tmp_path.rglob("layers"))
        megabytes = int(str(refusal.value).split("at least ")[1].split("MB")[0])
        await swarm.add_node((0, 6), memory_bytes=megabytes * 10**6)


@virtual
async def test_a_chats_next_turn_computes_only_its_new_tokens_on_the_route_that_holds_the_rest(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, compute_s=0.05)
        client, ids = await swarm.add_client(), some_ids(100)
        ids += [token.id for token in await answer(client, ids)] + some_ids(7, seed=1)
        await swarm.add_node((0, 6))
        await asyncio.sleep(70)  # by now the client would find the faster node
        before, tokens = computed(swarm), await answer(client, ids, 1)
        assert [new - old for new, old in zip(computed(swarm), before, strict=True)] == [8, 8, 8, 0]
        assert tokens == await alone(tiny, home, lambda other: answer(other, ids, 1))


@virtual
async def test_one_clients_prefix_is_of_no_use_to_another(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        for expected in (100, 200):
            await answer(await swarm.add_client(), some_ids(100), 1)
            assert computed(swarm) == [expected]


@virtual
async def test_prefixes_give_way_to_live_streams(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = (await add_small_node(swarm, tiny, home, (0, 6), 256)).node
        client = await swarm.add_client(wait=0)
        await answer(client, some_ids(190))
        await until(lambda: node.describe().prefix_bytes)
        stream = await client.generate(some_ids(200, seed=1))
        assert (node.describe().prefix_bytes, stream.failovers) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_any_mix_of_streams_rollbacks_evictions_and_hits_equals_each_stream_alone(tiny, home, seed):
    rng = random.Random(seed)
    precision, stems = rng.choice(["bf16", "int8", "int4"]), [some_ids(150, stem) for stem in range(2)]
    requests = [
        (rng.choice(stems)[: rng.randrange(1, 150)] + some_ids(rng.randrange(9), n), rng.randrange(1, 80), n)
        for n in range(10)
    ]
    async with VirtualSwarm(tiny, home) as swarm:  # each has a client of its own, so none finds a prefix
        await swarm.add_node((0, 6), precision=precision, threads=1)
        expected = [await answer(await swarm.add_client(), ids, count, seed=n) for ids, count, n in requests]
    async with VirtualSwarm(tiny, home, seed) as swarm:
        for layers in [(0, 3), (3, 6), (0, 2), (1, 5), (4, 6)]:
            memory = memory_for(tiny, home, layers, rng.choice([256, 320, 640]), precision)
            pace = {"compute_s": rng.uniform(0.005, 0.2), "delay_s": rng.uniform(0, 0.02)}  # sets the chunk sizes
            await swarm.add_node(layers, precision=precision, memory_bytes=memory, threads=rng.choice([1, 2]), **pace)
        client = await swarm.add_client(wait=1000)

        async def run(ids, count, seed):
            await asyncio.sleep(rng.uniform(0, 15))
            stream, tokens = client.generate(ids, max_tokens=count, **(SAMPLED | {"seed": seed})), []
            while len(tokens) < count:
                tokens += await take(stream, 1)
                if rng.random() < 0.02:  # a new epoch rolls back what is in flight
                    swarm.net.cut(*rng.sample(list(swarm.net.machines.values()), 2))
            return tokens

        assert await asyncio.gather(*(run(*each) for each in requests)) == expected
        await assert_all_freed(swarm)


@virtual
async def test_a_cache_that_is_given_up_does_not_wait_for_the_garbage_collector(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        tables = [(await swarm.add_node(layers)).node._service._shard.table for layers in THIRDS]
        stream = (await swarm.add_client()).generate([5], max_tokens=200, **SAMPLED)
        await take(stream, 2)
        caches = [weakref.ref(session.cache) for table in tables for session in table]
        gc.disable()
        try:
            await stream.close()
            await assert_all_freed(swarm)
            await answer(await swarm.add_client(), [6], 2)  # a worker's variables hold its latest batch
            for table in tables:
                table.prefixes.shrink(0, now())
            assert [cache() for cache in caches] == [None] * len(THIRDS)
        finally:
            gc.enable()
