"""What tasks and adapters may take of a node's memory and time, and of a client's patience."""

import asyncio
import sys
import threading
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest

from layerswarm.client.errors import BusyError, NoRouteError
from layerswarm.common.stopping import StoppedError
from layerswarm.engine.training import process as pass_process
from layerswarm.engine.training.needs import Pass
from layerswarm.engine.training.process import PassProcess, ProcessEndedError
from layerswarm.node.attachments.headroom import Claim
from layerswarm.node.tasks import pass_runner
from layerswarm.node.tasks.host import TaskHost
from layerswarm.protocol.attachments import FaultError, TaskInput
from layerswarm.protocol.transport.link import Link
from layerswarm.sim_net.virtual import VirtualSwarm
from support.adapters import distance
from support.swarms import SAMPLED, now, some_ids, take, until, virtual

pytest.importorskip("torch")  # without it, no node offers gradients

IDS = some_ids(30)


@pytest.fixture
def only_the_cache(monkeypatch):
    """Nodes have no memory beyond their plan, as with `--memory`."""
    monkeypatch.setattr(TaskHost, "spare_bytes", lambda *_: 0)


def shard_of(node):
    return node.node._service._shard


@virtual
async def test_unread_outputs_count_in_a_strangers_share_and_give_way_to_streams(
    tiny, home, only_the_cache, monkeypatch
):
    async with VirtualSwarm(tiny, home) as swarm:
        shard = shard_of(await swarm.add_node((0, 6), context=128))
        whole_bytes = shard.table.capacity_bytes
        machine = swarm.net.add_machine()
        stranger = await swarm.add_client(machine, wait=0)
        wait_for_room = Link.wait_for_room

        async def never_towards_the_stranger(link, *arguments):
            await (asyncio.Event().wait() if link.peer_id == machine.peer_id else wait_for_room(link, *arguments))

        monkeypatch.setattr(Link, "wait_for_room", never_towards_the_stranger)
        asked = []
        for seed in range(30):
            asked.append(asyncio.create_task(stranger.embed(some_ids(200, seed))))
            await asyncio.sleep(0.5)
        assert isinstance(asked[-1].exception(), BusyError)
        assert whole_bytes / 8 < whole_bytes - shard.table.capacity_bytes <= whole_bytes / 4

        client = await swarm.add_client(wait=0)
        crowd = [client.generate(some_ids(70, seed), **SAMPLED) for seed in range(16)]  # as many as the cache holds
        await asyncio.gather(*(take(stream, 1) for stream in crowd))
        assert (len(shard.table), shard.table.capacity_bytes) == (16, whole_bytes)
        assert all(isinstance(each, BusyError) for each in await asyncio.gather(*asked, return_exceptions=True))


@virtual
async def test_a_client_that_holds_more_gives_way_to_one_that_holds_less(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        store = shard_of(await swarm.add_node((0, 6))).attachments
        recalled = []
        claims = {name: Claim(name, lambda name=name: recalled.append(name)) for name in "abcd"}
        store.reserve(claims["a"], store.share_bytes - 9)
        store.reserve(claims["b"], store.share_bytes)
        for claim, size_bytes in [(Claim("a", list), 10), (claims["c"], store.share_bytes)]:
            with pytest.raises(FaultError, match="no room"):
                store.reserve(claim, size_bytes)
        store.reserve(claims["d"], 1000)
        assert recalled == ["b"]


@virtual
async def test_a_pass_and_torch_give_their_room_to_a_stream_and_torch_leaves_by_itself(
    tiny, home, only_the_cache, monkeypatch
):
    monkeypatch.setattr(pass_runner, "PROCESS_BYTES", 10**6)
    async with VirtualSwarm(tiny, home) as swarm:
        table = shard_of(await swarm.add_node((0, 6), compute_s=1)).table
        whole_bytes = table.capacity_bytes
        client = await swarm.add_client()
        differentiating = asyncio.create_task(client.gradients(IDS))
        await until(lambda: table.capacity_bytes < whole_bytes - 2 * 10**6)
        table.on_shortage(1)
        assert table.capacity_bytes == whole_bytes - 10**6
        table.on_shortage(1)
        assert table.capacity_bytes == whole_bytes

        assert (await differentiating).loss > 0
        await asyncio.sleep(pass_runner.LINGER_S - 5)
        assert table.capacity_bytes == whole_bytes - 10**6
        await asyncio.sleep(10)
        assert table.capacity_bytes == whole_bytes


@pytest.mark.slow
@virtual
async def test_a_node_without_torch_loaded_runs_passes_in_a_process_whose_end_costs_one_retry(
    tiny, home, loras, monkeypatch, caplog
):
    def call_off():
        raise StoppedError

    async with VirtualSwarm(tiny, home) as swarm:
        runner = shard_of(await swarm.add_node((0, 6)))._task_work._runner
        client = await swarm.add_client(adapter=loras[0])
        monkeypatch.setattr(pass_runner, "sys", SimpleNamespace(modules={}))
        found = await client.gradients(IDS)
        with pytest.raises(StoppedError):
            runner._process.run(Pass((0, 6), TaskInput((2,), ids=(5, 6)), (), False), False, call_off)
        assert (await client.gradients(IDS)).loss == found.loss

        runner._process._child.kill()
        monkeypatch.setattr(pass_runner, "sys", sys)
        expected = await client.gradients(IDS)
        assert (runner._process, "computes gradients has ended" in caplog.text) == (None, True)
    assert distance(found.inputs, expected.inputs) < 1e-3
    assert max(distance(found.adapter[name], each) for name, each in expected.adapter.items()) < 0.01


@pytest.mark.slow
@virtual
async def test_a_process_that_cannot_map_the_weights_names_the_file(tiny, home, tmp_path):
    async with VirtualSwarm(tiny, home) as swarm:
        weights = (await swarm.add_node((0, 6))).node.engine.weights
    removed = replace(weights, files=dict.fromkeys(weights.files, tmp_path / "removed.packed"))
    with closing(PassProcess(removed, 1)) as process, pytest.raises(ProcessEndedError, match=r"removed\.packed"):
        process.wait_until_ready()


@virtual
async def test_a_process_that_hangs_is_killed_once_its_task_is_called_off(tiny, home, monkeypatch, caplog):
    monkeypatch.setattr(pass_process, "STOP_GRACE_S", 0.01)
    async with VirtualSwarm(tiny, home) as swarm:
        weights = (await swarm.add_node((0, 6))).node.engine.weights
    stop = threading.Event()
    stop.set()
    with closing(PassProcess(weights, 1)) as process:
        psutil.Process(process._child.pid).suspend()
        with pytest.raises(ProcessEndedError, match="its status is"), process.watched(stop):
            process.wait_until_ready()
    assert "does not answer" in caplog.text


@virtual
async def test_a_process_that_could_not_start_is_not_started_again_for_each_retry(tiny, home, monkeypatch):
    started = []

    class Broken:
        is_ready = False

        def __init__(self, *_):
            started.append(now())

        def watched(self, _stop):
            return nullcontext()

        def wait_until_ready(self):
            raise ProcessEndedError("its status is 1")

        def close(self):
            pass

    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        client = await swarm.add_client(wait=2.5 * pass_runner.BACKOFF_S)
        monkeypatch.setattr(pass_runner, "sys", SimpleNamespace(modules={}))
        monkeypatch.setattr(pass_runner, "PassProcess", Broken)
        with pytest.raises(NoRouteError, match="process for gradients"):
            await client.gradients(IDS)
    assert len(started) > 1
    assert all(later - earlier >= pass_runner.BACKOFF_S for earlier, later in pairwise(started))


@pytest.mark.parametrize(("offered_s", "is_left"), [(0.01, True), (1, False)])
@virtual
async def test_a_node_that_reports_progress_is_waited_for_only_as_long_as_its_speed_explains(
    tiny, home, offered_s, is_left
):
    async with VirtualSwarm(tiny, home) as swarm:
        slow = await swarm.add_node((0, 6), precision="float32", compute_s=offered_s)
        client = await swarm.add_client()
        slow.machine.compute_s = 300
        began = now()
        differentiating = asyncio.create_task(client.gradients(IDS))
        await until(slow.node.work_done)  # which is what `--keep-awake` watches
        await swarm.add_node((0, 6), precision="float32")
        while not differentiating.done():
            slow.node._service._task_host.note_progress()
            await asyncio.sleep(5)
        assert differentiating.result().loss > 0
        assert (now() - began < 300) == is_left


@virtual
async def test_a_token_with_an_adapter_costs_more_in_a_batch(tiny, home, loras):
    async with VirtualSwarm(tiny, home) as swarm:
        shard = shard_of(await swarm.add_node((0, 6)))
        client = await swarm.add_client(draft=None)
        efforts = []
        for each in (client, await client.with_adapter(loras[0])):
            stream = each.generate(IDS[:3], **SAMPLED)
            await take(stream, 1)
            (session,) = shard.table
            efforts.append(shard.worker.costs.load({session.hop: 1}).effort)
            await stream.close()
            await until(lambda: not len(shard.table))
    assert 1.3 * efforts[0] < efforts[1] < 4 * efforts[0]
