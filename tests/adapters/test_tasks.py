"""Gradients on real nodes that fail, refuse or have streams, and the other calls for research."""

import asyncio
import threading
import tracemalloc
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from layerswarm.client import LocalError, NoRouteError
from layerswarm.client.attachments.upload import Blob
from layerswarm.common.stopping import StoppedError
from layerswarm.engine.adapters import fit_layer
from layerswarm.engine.weights.packing import Matrix, pack
from layerswarm.node.tasks import pacer, pass_runner, work
from layerswarm.node.tasks.checks import find_objection
from layerswarm.node.tasks.host import TaskHost
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.attachments import Array, LayerAdapter, Patch, TaskInput, TaskOutput
from layerswarm.sim_net.virtual import VirtualSwarm
from support import blocks, engines
from support.adapters import count_sent, distance
from support.swarms import SAMPLED, THIRDS, alone, some_ids, take, until, virtual

pytest.importorskip("torch")  # without it, no node offers gradients

IDS = some_ids(30)


async def gradients_alone(tiny, home, adapter, **serving):
    async def differentiate(client):
        return await (await client.with_adapter(adapter)).gradients(IDS)

    return await alone(tiny, home, differentiate, **serving)


def flat(gradients):
    return np.concatenate([each.ravel() for each in (gradients.inputs, *gradients.adapter.values())])


@virtual
async def test_quantized_layers_give_gradients_and_so_does_a_node_that_keeps_only_inputs(
    tiny, home, loras, monkeypatch
):
    exact = flat(await gradients_alone(tiny, home, loras[0], precision="float32"))
    narrow = [await gradients_alone(tiny, home, loras[0], precision=each) for each in ("bf16", "int8", "int4")]
    bf16, int8, int4 = (distance(flat(each), exact) for each in narrow)
    assert 0 < bf16 < int8 < 0.1 < int4 < 1  # the last still points downhill, although random weights quantize badly
    monkeypatch.setattr(work, "_MOST_KEPT_BYTES", 0)
    assert distance(flat(await gradients_alone(tiny, home, loras[0], precision="float32")), exact) < 1e-6


@pytest.mark.parametrize("mishap", ["kill", "freeze"])
@virtual
async def test_a_node_that_fails_in_the_backward_pass_costs_only_its_own_layers(tiny, home, loras, mishap):
    expected = await gradients_alone(tiny, home, loras[0], precision="float32")
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, precision="float32", compute_s=1)
        client = await swarm.add_client(adapter=loras[0], wait=60)
        sent = count_sent(swarm, m.Task)
        differentiating = asyncio.create_task(client.gradients(IDS))
        await until(lambda: len(sent) == 4)
        getattr(swarm.nodes[1].machine, mishap)()
        await swarm.add_node((2, 3), precision="float32")
        await swarm.add_node((3, 4), precision="float32")
        assert distance(flat(await differentiating), flat(expected)) < 1e-5
    tasks = [(task.goal, task.start, task.stop) for _, task in sent]
    assert tasks[:4] == [("forward", 0, 2), ("forward", 2, 4), ("backward", 4, 6), ("backward", 2, 4)]
    assert tasks[4:] == [("forward", 2, 3), ("backward", 3, 4), ("backward", 2, 3), ("backward", 0, 2)]


@virtual
async def test_a_client_says_which_layers_lack_a_node_with_gradients(tiny, home, monkeypatch):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 2), gradients=False)
        await swarm.add_node((2, 4))
        with monkeypatch.context() as patch:
            patch.setattr(TaskHost, "spare_bytes", lambda *_: 0)  # so it has no room for torch
            await swarm.add_node((4, 5))
        with monkeypatch.context() as patch:
            patch.setattr("importlib.util.find_spec", lambda _name: None)
            await swarm.add_node((5, 6))
        client = await swarm.add_client(wait=0)
        with pytest.raises(NoRouteError, match=r"layers 0:2.*4:6.*computes no gradients") as raised:
            await client.gradients(IDS)
        assert raised.value.missing == [(0, 2), (4, 6)]
        assert (await client.logits(IDS)).shape == (260,)


@virtual
async def test_a_pass_that_does_not_fit_is_refused_and_a_finished_one_leaves_nothing(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), precision="float32")
        headroom = node.node._service._shard.attachments._headroom
        free_bytes = headroom.free_bytes
        client = await swarm.add_client(wait=0)
        await client.gradients(IDS)
        assert headroom.free_bytes == free_bytes
        headroom.limit_bytes = 10**6
        with pytest.raises(NoRouteError, match=r"needs \S+ MB for 30 tokens at once, and has 1(\.0+)? MB"):
            await client.gradients(IDS)


@virtual
async def test_an_input_of_many_numbers_counts_as_much_as_it_holds(tiny, home):
    numbers = tuple(range(1000, 21_000))
    chunks = list(Blob.of(TaskInput(numbers, ids=numbers, targets=numbers), "The input").chunks())
    async with VirtualSwarm(tiny, home) as swarm:
        store = (await swarm.add_node((0, 6), precision="float32")).node._service._shard.attachments
        free_bytes = store._headroom.free_bytes
        tracemalloc.start()
        try:
            for chunk in chunks:
                store.receive("client", chunk)
            held_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert 10**6 < held_bytes <= free_bytes - store._headroom.free_bytes


@pytest.mark.parametrize(
    ("rows", "reason"),
    [(np.full((30, 96), np.nan), "NaN"), (np.ones((29, 96)), "wrong shape"), (np.ones((99, 96)), "too large")],
)
@virtual
async def test_an_output_that_cannot_be_right_is_not_used(tiny, home, rows, reason):
    content = msgspec.msgpack.encode(TaskOutput(Array.of(rows.astype(np.float32))))

    def tamper(_sender, _receiver, payload):
        report = codec.decode(payload).message
        if isinstance(report, m.TaskReport) and report.content:
            return codec.encode(replace(report, size_bytes=len(content), content=content))
        return payload

    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        swarm.net.tamper = tamper
        with pytest.raises(NoRouteError, match=reason):
            await (await swarm.add_client(wait=0)).gradients(IDS)


@virtual
async def test_a_node_objects_to_tasks_that_its_layers_cannot_take(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = (await swarm.add_node((2, 6))).node
        offer = node.describe().offer
        spec = node.engine.spec
    rows = Array.of(np.ones((3, 96), np.float32))
    task = m.Task(0, offer.fingerprint, "backward", 2, 6, bytes(32))
    sound = TaskInput((1, 2), rows=rows, targets=(5, -1, 6))
    assert find_objection(task, sound, offer, spec) is None
    assert find_objection(task, sound, replace(offer, context=1), spec) == "takes sequences of 1 to 1 tokens"
    for changes in [{"start": 1}, {"stop": 5}, {"goal": "embed"}]:
        assert find_objection(replace(task, **changes), sound, offer, spec)
    for changes in [
        {"lengths": (0, 3)},
        {"lengths": (4,)},
        {"targets": (260, 1, 1)},
        {"targets": (1,)},
        {"targets": ()},
        {"gradient": rows},
        {"rows": None, "ids": (1, 2, 3)},
        {"rows": Array.of(np.ones((3, 95), np.float32))},
    ]:
        assert find_objection(task, replace(sound, **changes), offer, spec)


@pytest.mark.parametrize("kind", ["float32", "bf16", "int8", "int4", "F32", "F16", "MXFP4", "Q4_K", "Q6_K", "IQ4_XS"])
def test_a_pass_multiplies_with_the_very_values_that_are_packed(kind, monkeypatch):
    import torch

    from layerswarm.engine.training import frozen

    monkeypatch.setattr(frozen, "SLAB_VALUES", 1)  # so the matrix has two slabs
    if kind.isupper():
        columns = blocks.columns_for(kind, 1)
        matrix = blocks.matrix_of(kind, blocks.random_rows(kind, 70, columns), columns)
    else:
        matrix = Matrix(kind, 70, 90, pack(np.random.default_rng(0).standard_normal((70, 90), np.float32), kind)[None])
    x = torch.eye(matrix.columns, requires_grad=True)
    product = frozen.frozen(matrix, torch.device("cpu"), lambda: None)(x, 0)
    product.backward(torch.eye(matrix.columns, 70))
    assert np.array_equal(product.detach().T, matrix.unpack())
    assert np.array_equal(x.grad[:70], matrix.unpack())


def test_only_a_patch_that_fits_its_matrix_reaches_the_kernels(tiny, home):
    weights = engines.load(tiny, home / "cache").weights

    def layer(role="qkv", first_row=96, down=(1, 2, 96), up=(1, 96, 2), index=0, count=1):
        patch = Patch(role, first_row, *(Array.of(np.ones(shape, np.float32)) for shape in (down, up)))
        return LayerAdapter(index, (patch,) * count)

    assert len(fit_layer(weights, layer()).placements) == 1
    for changes in [
        {"role": "mlp_norm"},
        {"first_row": 97},
        {"down": (1, 2, 97)},
        {"down": (1, 3, 96)},
        {"up": (96, 2)},
        {"down": (2, 2, 96), "up": (2, 96, 2)},
        {"down": (1, 513, 96), "up": (1, 96, 513)},
        {"index": 6},
        {"count": 5},
    ]:
        with pytest.raises(ValueError):
            fit_layer(weights, layer(**changes))


def test_training_rests_nine_times_as_long_as_it_worked_but_only_beside_streams(monkeypatch):
    clock = SimpleNamespace(now=0.0, has_streams=False)
    monkeypatch.setattr(pacer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    stop = threading.Event()
    stop.wait = lambda seconds: setattr(clock, "now", clock.now + seconds)
    pause = pacer.Pacer(lambda: clock.has_streams, stop, lambda: None)
    for has_streams, expected_s in [(False, 1), (True, 11)]:
        clock.has_streams = has_streams
        clock.now += 1
        pause()
        assert clock.now == pytest.approx(expected_s)
    stop.set()
    with pytest.raises(StoppedError):
        pause()


@virtual
async def test_a_pass_sees_whether_its_node_has_a_stream(tiny, home, monkeypatch):
    seen = []
    monkeypatch.setattr(pass_runner, "Pacer", lambda has_streams, *_: seen.append(has_streams()) or (lambda: None))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 6))
        client = await swarm.add_client()
        await client.gradients(IDS)
        await take(stream := client.generate(IDS, **SAMPLED), 1)
        await client.gradients(IDS)
        await stream.close()
    assert seen == [False, True]


@virtual
async def test_logits_scores_and_continuations_agree(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, precision="int8")
        client = await swarm.add_client()
        ids = some_ids(70)
        scores = await client.score(ids)
        logits = await client.logits(ids, all_positions=True)
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        np.testing.assert_allclose(logprobs[range(69), ids[1:]], scores, atol=1e-4)
        assert np.array_equal(await client.logits(ids[:9]), logits[8])

        assert await client.score(ids[60:], context=ids[:60]) == scores[59:]
        assert await client.score([ids[:5], ids[:3]]) == [scores[:4], scores[:2]]
        assert await client.score([ids[9:12], ids[9:10]], context=ids[:9]) == [scores[8:11], scores[8:9]]
        whole = await client.score("a bee")
        assert await client.score("ee", context=["a b", "a f"]) == [whole[2:], (await client.score("a fee"))[2:]]
        assert (await client.hidden_states(ids[:4])).shape == (7, 4, 96)
        assert client.tokenizer.decode(np.array(client.encode("<turn>Zoë"))) == "<turn>Zoë"
        assert client.tokenizer.decode(client.encode("<turn>Zoë"), skip_special_tokens=True) == "Zoë"


@virtual
async def test_bad_arguments_are_refused_before_any_node_is_asked(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node()
        client = await swarm.add_client()
        rows = np.ones((3, 96))
        for call, message in [
            (client.backward(rows, rows[:2], (1, 2)), r"shape of forward's result: \[3, 96\]"),
            (client.backward(rows, rows * np.inf, (1, 2)), "finite"),
            (client.gradients(rows), "need labels"),
            (client.gradients([5, 6], [5]), "each of the 2 positions"),
            (client.gradients([5, 6], [5, -100]), "no loss"),
            (client.gradients([5, 6], [5, 260]), "outside the vocabulary"),
            (client.hidden_states([5], [7]), "from -7 to 6"),
            (client.hidden_states([5], 3), "list of indices"),
            (client.score(["a", "b"], context=["c"] * 3), "2 prompts, but 3 contexts"),
            (client.score("", context="a"), "empty"),
        ]:
            with pytest.raises(LocalError, match=message):
                await call
        with pytest.raises(LocalError, match="token ids"):
            client.tokenizer.decode([-1])
