"""Nodes that choose their own layers, and nodes that leave."""

import asyncio
import itertools
import logging

import pytest

from layerswarm.common.errors import LocalError
from layerswarm.engine.weights.loader import Loader
from layerswarm.routing.coverage import missing_ranges
from layerswarm.sim_net.virtual import VirtualSwarm
from support.room import memory_for
from support.swarms import SAMPLED, THIRDS, alone, collect, now, some_ids, take, until, virtual


def ask(client, tokens=50):
    return client.generate(some_ids(30), max_tokens=tokens, **SAMPLED)


def offers(swarm):
    return [offer for each in swarm.nodes if not each.machine.is_dead and (offer := each.node.describe().offer)]


def gaps(swarm):
    return missing_ranges([(offer.start, offer.stop) for offer in offers(swarm) if offer.state == "serving"], (0, 6))


def a_third(tiny, home, precision="bf16"):
    return memory_for(tiny, home, (4, 6), 512, precision)


@pytest.mark.slow
@virtual
async def test_five_that_start_together_cover_the_model_and_close_a_gap_under_a_waiting_stream(tiny, home):
    expected = await alone(tiny, home, lambda client: collect(ask(client)))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node()
        await asyncio.gather(*(swarm.add_node(volunteer=True, memory_bytes=a_third(tiny, home)) for _ in range(5)))
        assert (gaps(swarm), {offer.stop - offer.start for offer in offers(swarm)}, now() < 60) == ([], {2}, True)
        stream = ask(await swarm.add_client(wait=90))
        begun = await take(stream, 10)
        for node in swarm.nodes[1:]:
            if node.node.describe().offer.start == 0:
                node.kill()
        assert gaps(swarm)
        rest = asyncio.create_task(collect(stream))
        await until(lambda: not gaps(swarm), 60)
        assert begun + await rest == expected


@pytest.mark.slow
@virtual
async def test_nodes_without_a_precision_take_the_best_that_covers_and_step_down_for_a_gap(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node()
        options = {"volunteer": True, "precision": None, "context": 64}
        options["memory_bytes"] = memory_for(tiny, home, (4, 6), 64)
        nodes = await asyncio.gather(*(swarm.add_node(**options) for _ in range(3)))
        assert (gaps(swarm), {offer.precision for offer in offers(swarm)}) == ([], {"bf16"})
        nodes[0].kill()
        await until(lambda: not gaps(swarm), 60)
        assert len(await collect(ask(await swarm.add_client(), 20))) == 20
        assert {offer.precision for offer in offers(swarm)} != {"bf16"}


@pytest.mark.slow
@virtual
async def test_a_node_serves_its_old_layers_while_it_fetches_and_hands_its_stream_on_before_it_moves(tiny, home):
    expected = await alone(tiny, home, lambda client: collect(ask(client, 400)))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((2, 4), compute_s=0.01)
        await swarm.add_node((4, 6), compute_s=0.05)
        mover = await swarm.add_node(volunteer=True, memory_bytes=a_third(tiny, home), compute_s=0.02)
        fetching, may_finish = asyncio.Event(), asyncio.Event()

        async def slow_download(work):
            fetching.set()
            await may_finish.wait()
            work()

        mover.node._service._background = slow_download
        stream = ask(await swarm.add_client(wait=0), 400)
        tokens = await take(stream, 10)
        for _ in range(3):
            await swarm.add_node((0, 2), compute_s=0.025)
        await until(fetching.is_set)
        tokens += await take(stream, 50)
        assert (stream.route[0].peer_id, stream.failovers) == (mover.peer_id, 0)
        may_finish.set()
        assert tokens + await collect(stream) == expected
        assert (stream.route[0].peer_id != mover.peer_id, mover.node.describe().offer.start > 0) == (True, True)


@virtual
async def test_a_node_that_cannot_fetch_new_layers_keeps_its_old_ones_and_another_moves(
    tiny, home, monkeypatch, caplog
):
    prepare, attempts = Loader.prepare, itertools.count()

    def first_fails(loader, layers):
        if next(attempts) == 0:
            raise LocalError("The disk is too full.")
        prepare(loader, layers)

    monkeypatch.setattr(Loader, "prepare", first_fails)
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 4), compute_s=100)
        last = await swarm.add_node((4, 6), compute_s=0.0001)
        for _ in range(2):
            await swarm.add_node(volunteer=True, memory_bytes=a_third(tiny, home))
        last.kill()
        await until(lambda: not gaps(swarm), 60)
        assert "The disk is too full. This node stays at layers" in caplog.text
        assert [offer.state for offer in offers(swarm)] == ["serving"] * 3


@pytest.mark.parametrize("has_spare", [True, False])
@virtual
async def test_a_stopping_node_hands_its_stream_on_or_lets_it_finish(tiny, home, has_spare, caplog):
    expected = await alone(tiny, home, lambda client: collect(ask(client)))
    async with VirtualSwarm(tiny, home) as swarm:
        route = [await swarm.add_node(layers) for layers in THIRDS]
        if has_spare:
            await swarm.add_node((2, 4), compute_s=0.03)
        stream = ask(await swarm.add_client(wait=0))
        begun = await take(stream, 10)
        rest = asyncio.create_task(collect(stream))
        await route[1].stop()
        assert (rest.done(), begun + await rest) == (not has_spare, expected)
        warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert ["is draining" in line for line in warnings] == [True] * has_spare


@pytest.mark.slow
@virtual
async def test_far_newcomers_do_not_slow_a_near_node_and_the_route_tells_where_time_goes(tiny, home):
    async def timed(client):
        began, stream = now(), ask(client, 100)
        await collect(stream)
        return now() - began, stream

    async with VirtualSwarm(tiny, home) as swarm:
        whole = await swarm.add_node((0, 6), compute_s=0.02)
        before_s, _ = await timed(await swarm.add_client())
        for layers in THIRDS:
            await swarm.add_node(layers, delay_s=0.1, compute_s=0.002)
        client = await swarm.add_client()
        await timed(client)
        after_s, stream = await timed(client)
        ((hop, delay_s, compute_s),) = stream.hop_times
        assert (hop.peer_id, after_s < 1.2 * before_s) == (whole.peer_id, True)
        assert (delay_s, compute_s) == pytest.approx((0.002, 0.02), rel=0.2)


@virtual
async def test_a_node_that_no_client_can_reach_does_not_count_as_holding_layers(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        no_relay = {"settings": {"relay_bytes_per_s": 0}}
        await swarm.add_node((0, 4), **no_relay)
        await swarm.add_node((4, 6), accepts_calls=False, compute_s=0.0001)
        volunteer = await swarm.add_node(volunteer=True, memory_bytes=a_third(tiny, home), **no_relay)
        assert volunteer.node.describe().offer.start == 4


@pytest.mark.slow
@virtual
async def test_a_short_outage_lowers_no_precision(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        other = await swarm.add_node((0, 3))
        options = {"precision": None, "context": 64, "memory_bytes": memory_for(tiny, home, (3, 6), 64)}
        volunteer = await swarm.add_node(volunteer=True, **options)
        other.machine.freeze()
        await asyncio.sleep(120)
        assert volunteer.node.describe().offer.precision == "bf16"
        await until(lambda: volunteer.node.describe().offer.precision != "bf16", 120)
