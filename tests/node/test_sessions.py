"""A node faced with peers that speak the protocol by hand."""

import asyncio
from contextlib import asynccontextmanager
from unittest import mock

import pytest
from msgspec.structs import replace

from layerswarm.node.p2p.addresses import rank_ips
from layerswarm.node.serving.worker import MAX_FAILED_BATCHES
from layerswarm.protocol import messages as m
from layerswarm.sim_net.virtual import VirtualSwarm
from support.callers import Caller
from support.swarms import SAMPLED, alone, collect, take, until, virtual

ROW = m.Tensor("bf16", (1, 96), b"\x80\x3f" * 96)


@asynccontextmanager
async def beside_a_stream(tiny, home):
    """Whatever the callers do, a stream on the same node must not notice."""
    expected = await alone(tiny, home, lambda client: collect(client.generate([5], max_tokens=12, **SAMPLED)))
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 5))
        await swarm.add_node((5, 6))
        stream = (await swarm.add_client()).generate([5], max_tokens=12, **SAMPLED)
        begun, callers = await take(stream, 3), [await Caller().connect(swarm, node) for _ in range(2)]
        yield callers
        assert (begun + await collect(stream), stream.failovers) == (expected, 0)
        for caller in callers:
            await caller.peers.close()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda plan: replace(plan, key=replace(plan.key, stop=6)), "holds layers 0:5, not 2:6"),
        (lambda plan: replace(plan, key=replace(plan.key, client="a" * 64)), "client that owns it"),
        (lambda plan: replace(plan, fingerprint=replace(plan.fingerprint, weights="f" * 64)), "/ffffffffffff"),
        (lambda plan: replace(plan, ids=(260,)), "no token 260"),
        (lambda plan: replace(plan, ids=(0,) * 513), "up to 512 tokens"),
        (lambda plan: replace(plan, goal="score"), "cannot predict"),
        (lambda plan: replace(plan, delivered=2), "cannot answer"),
    ],
)
@virtual
async def test_an_impossible_hop_is_refused_with_the_reason(tiny, home, change, reason):
    async with beside_a_stream(tiny, home) as (caller, _):
        (failed,) = await caller.say(change(caller.plan))
        assert (failed.fault, reason in failed.reason) == ("refused", True)


@pytest.mark.parametrize(
    ("ids", "tensor"),
    [
        ((0,), None),
        ((0,), m.Tensor("bf16", (1, 2), b"abcd")),
        ((0,), replace(ROW, values=b"\xc0\x7f" * 96)),
        ((0,), replace(ROW, values=ROW.values[2:] + b"\x80\xff")),
        ((999,), ROW),
        ((1,), ROW),
    ],
)
@virtual
async def test_a_bad_step_ends_only_its_own_session(tiny, home, ids, tensor):
    async with beside_a_stream(tiny, home) as (caller, _):
        (failed,) = await caller.say(caller.plan, m.Step(caller.key, 0, 0, ids, tensor))
        assert failed.fault == "input"


@virtual
async def test_a_step_that_outruns_its_opening_waits_for_it(tiny, home):
    async with beside_a_stream(tiny, home) as (caller, _):
        (output,) = await caller.say(m.Step(caller.key, 0, 0, (0,), ROW), caller.plan)
        assert output.activations.shape == (1, 96)


@virtual
async def test_no_peer_can_feed_or_close_a_session_of_another(tiny, home):
    async with beside_a_stream(tiny, home) as (owner, stranger):
        step = m.Step(owner.key, 0, 0, (0,), ROW)
        await owner.say(owner.plan)
        await stranger.say(step, m.Close(owner.key, 0), replace(owner.plan, epoch=5))
        assert await owner.say(m.Heartbeat(owner.key, 0)) == []
        assert owner.heard[0].received == 0
        assert len(await owner.say(step)) == 1


@virtual
async def test_a_hop_whose_client_leaves_during_a_batch_is_freed_after_it_with_its_work_cached(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), compute_s=1)
        caller = await Caller().connect(swarm, node)
        await caller.say(caller.plan, m.Step(caller.key, 0, 0, (0,), ROW))
        await caller.peers.close()
        await until(lambda: not node.node.describe().sessions, 2)
        assert node.node.describe().prefix_bytes


@pytest.mark.parametrize("device", ["cpu", "mps"])
@virtual
async def test_batches_that_keep_failing_end_a_node_only_on_a_gpu(tiny, home, monkeypatch, caplog, device):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6))
        monkeypatch.setattr(node.node.engine, "device", device)
        monkeypatch.setattr(node.node.engine, "run", mock.Mock(side_effect=RuntimeError("lost")))
        caller = await Caller().connect(swarm, node)
        for _ in range(MAX_FAILED_BATCHES - 1):
            (failed,) = await caller.say(caller.plan, m.Step(caller.key, 0, 0, (0,), ROW))
            assert failed.fault == "compute"
        await caller.say(caller.plan, m.Step(caller.key, 0, 0, (0,), ROW))
        await asyncio.wait([node.task], timeout=10)
        assert node.task.done() == (device != "cpu")
        if node.task.done():
            assert "The GPU failed 5 batches in a row" in str(node.task.exception())
        await caller.peers.close()
    caplog.clear()


def test_a_node_on_all_interfaces_offers_the_addresses_that_others_can_reach():
    ips = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth1", "169.254.3.3"), ("eth0", "192.168.1.5")]
    assert rank_ips(ips) == ["192.168.1.5", "172.17.0.1"]
