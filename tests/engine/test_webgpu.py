"""The wgpu backend, on the first device that there is. Without a card that is Mesa's lavapipe.

Each kernel takes a second to compile there, so `python -m benchmarks webgpu-families webgpu-formats` has the sweeps.
"""

import dataclasses
import gc
import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.engine.adapters import Adapter, fit_layer
from layerswarm.engine.devices import selfcheck
from layerswarm.engine.devices.selection import CardMemoryError
from layerswarm.engine.devices.vulkan import Card, list_cards
from layerswarm.engine.runner import Engine, Job
from layerswarm.engine.sampler import Sampler
from layerswarm.engine.webgpu.adapters import describe_adapters, find_adapter, list_gpus, rank_adapters
from layerswarm.engine.webgpu.coverage import lacking_blocks
from layerswarm.engine.webgpu.gpu import open_gpu
from layerswarm.engine.webgpu.heap import FreeList
from layerswarm.model.spec import LayerSpec, Rope
from layerswarm.node import service
from layerswarm.protocol.attachments import Array, LayerAdapter, Patch
from layerswarm.protocol.messages import Sampling
from layerswarm.sim_net.virtual import VirtualSwarm
from support import block_specs, golden, webgpu
from support.swarms import collect, some_ids, take, virtual
from support.webgpu import LLAMA, outputs, start

ALL_SPECS = {spec.family: spec for spec in golden.SPECS} | block_specs.SPECS
SPECS = {name: spec for name, spec in ALL_SPECS.items() if not lacking_blocks(spec)}
WIDE = replace(LLAMA, layers=(LayerSpec(Rope(1e4, 64)),), hidden_size=256, head_dim=64, mlp_width=256)
SMALL_BINDING_BYTES = 200 << 10  # six of that model's pages, and less than its larger matrices


@pytest.fixture(scope="module")
def gpu():
    if not list_gpus():
        pytest.skip("wgpu finds no device. Debian's mesa-vulkan-drivers has one that runs on the CPU.")
    return open_gpu(webgpu.DEVICE)


@pytest.fixture(scope="module")
def llama(gpu):
    return golden.made_up_weights(LLAMA, "bf16")


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def write(engine, ids, *parts):
    """Run one batch of (cache, start, stop)."""
    jobs = [Job(cache, first, ids[first:last]) for cache, first, last in parts]
    return [outcome.hidden for outcome in engine.run(jobs)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECS)
def test_every_block_agrees_with_the_cpu_kernels_and_has_the_same_bits_in_any_batch(gpu, name):
    weights = golden.made_up_weights(SPECS[name], "bf16")
    engine = start(weights)
    ids = some_ids(70)
    whole = outputs(engine, ids)
    assert np.quantile(errors(whole, outputs(Engine(weights, 1), ids)), 0.8) < 0.01  # near ties fall either way
    assert outputs(engine, ids, (1, 2, 59, 1, 1, 1, 5)).tobytes() == whole.tobytes()
    np.testing.assert_allclose(engine.logits(whole[:3]), Engine(weights, 1).logits(whole[:3]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["f16", "int8", "int4", "q4_k", "iq2"])
def test_a_product_is_as_exact_as_on_the_cpu(gpu, format):
    ours, theirs, is_same_alone = webgpu.product_errors(format)
    assert (ours < 2 * theirs, is_same_alone) == (True, True)


@pytest.mark.slow
def test_a_device_without_subgroups_gives_the_same_bits(gpu, monkeypatch):
    expected = webgpu.product_errors("int4")
    monkeypatch.setattr(gpu, "has_subgroups", False)
    assert webgpu.product_errors("int4") == expected


@pytest.mark.slow
def test_a_device_whose_subgroups_fail_the_self_check_serves_without_them(gpu, llama, monkeypatch):
    def compare(*_):
        if gpu.has_subgroups:
            raise selfcheck.MismatchError("its rows differ")
        return 0.1

    monkeypatch.setattr(gpu, "has_subgroups", True)
    monkeypatch.setattr(selfcheck, "compare", compare)
    engine, device = selfcheck.start_checked(llama, 1, list_gpus()[0])
    assert (engine.backend_name, device.name, gpu.has_subgroups) == ("wgpu/1", webgpu.DEVICE, False)


@pytest.mark.slow
def test_rewinds_forks_and_cuts_beside_other_streams_change_no_bit(gpu):
    engine = start(golden.made_up_weights(SPECS["recurrent"], "bf16"))
    ids = some_ids(120)
    expected = outputs(engine, ids)

    def check(*parts):
        for (_, first, last), rows in zip(parts, write(engine, ids, *parts), strict=True):
            assert rows.tobytes() == expected[first:last].tobytes()

    cache, fork, early_fork = (engine.new_cache(engine.layers) for _ in range(3))
    cache.checkpoint(40)
    check((cache, 0, 70))
    engine.run([Job(cache, 70, [9] * 5)])  # a wrong draft
    fork.borrow(cache, 66)
    check((cache, 70, 110), (fork, 66, 69))
    check((cache, 110, 111), (fork, 69, 70))
    early_fork.borrow(cache, 30)
    check((early_fork, 30, 33), (cache, 100, 103))

    front, back = engine.new_cache((0, 1)), engine.new_cache((1, 4))
    rows, beside = write(engine, ids, (front, 0, 4), (fork, 70, 72))
    (outcome,) = engine.run([Job(back, 0, ids[:4], rows)])
    assert (outcome.hidden.tobytes(), beside.tobytes()) == (expected[:4].tobytes(), expected[70:72].tobytes())


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 70])
def test_attention_goes_on_past_its_last_split_and_past_freed_pages(gpu, window):
    sizes = {"hidden_size": 32, "heads": 2, "kv_heads": 1, "head_dim": 8, "mlp_width": 32}
    weights = golden.made_up_weights(replace(LLAMA, layers=(LayerSpec(Rope(1e4, 8), window),), **sizes), "bf16")
    ids = some_ids(700 if window else 2200)
    chunks = (*[96] * (len(ids) // 96), len(ids) % 96 - 2, 1)
    assert errors(outputs(start(weights), ids, chunks), outputs(Engine(weights, 1), ids)).max() < 0.01


@pytest.mark.slow
def test_matrices_and_caches_that_exceed_a_binding_give_the_same_bits(gpu, monkeypatch):
    weights = golden.made_up_weights(WIDE, "bf16")
    ids = some_ids(70)
    expected = outputs(start(weights), ids)
    monkeypatch.setattr(gpu, "binding_bytes", SMALL_BINDING_BYTES)
    monkeypatch.setattr(gpu, "max_bindings", 8)
    engine = start(weights)
    (heap,) = engine.backend.memory.heaps.values()
    other = engine.new_cache(engine.layers)
    other.open_for_writing(0, 5 * 64)
    assert outputs(engine, ids, (66, 1)).tobytes() == expected.tobytes()
    assert [segment.size <= SMALL_BINDING_BYTES for segment in heap.segments] == [True, True]

    with pytest.raises(CardMemoryError):
        engine.new_cache(engine.layers).open_for_writing(0, 8 * 64)
    del other
    gc.collect()
    assert outputs(engine, ids[:3]).tobytes() == expected[:3].tobytes()
    assert len(heap.segments) == 1


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [Sampling(1.0, seed=1), Sampling(1.0, top_k=5, seed=1)])
def test_a_decoding_step_is_eight_dispatches_a_layer_one_submission_and_one_read_back(llama, sampling):
    engine = start(llama)
    cache = engine.new_cache(engine.layers)
    engine.run([Job(cache, 0, some_ids(70))])
    with webgpu.counting_calls() as calls:
        engine.run([Job(cache, 70, [5], predict=1, sampling=sampling)])
    of_head = 2 + (not sampling.top_k)
    assert calls == Counter(dispatches=8 * LLAMA.layer_count + of_head, submissions=1, read_backs=1)


@pytest.mark.slow
def test_the_device_samples_what_the_cpu_would_beside_streams_that_need_their_logits(gpu):
    engine = start(golden.made_up_weights(replace(LLAMA, layers=LLAMA.layers[:1], vocab_size=5000), "bf16"))
    sampler = Sampler(5000)
    asks = [Sampling(seed % 3 * 0.8, top_k=3 * (seed == 4), seed=seed) for seed in range(9)]
    for predict in (1, 3):  # the second time, they are too many for the step's own submission
        jobs = [Job(engine.new_cache((0, 1)), 0, some_ids(3, ask.seed), None, predict, ask) for ask in asks]
        for ask, outcome in zip(asks, engine.run(jobs), strict=True):
            (logits,) = engine.logits(outcome.hidden[-1:])
            assert (len(outcome.ids), outcome.ids[-1]) == (predict, sampler.sample(logits, ask, 3))
            assert outcome.logprobs[-1] == pytest.approx(sampler.logprob(logits, outcome.ids[-1]), abs=1e-5)


@pytest.mark.slow
def test_a_job_that_needs_only_the_head_shares_a_batch_with_another_streams_step(llama):
    """A last hop makes such a job when a grammar's mask comes late."""
    engine = start(llama)

    def step(seed):
        return Job(engine.new_cache(engine.layers), 0, some_ids(3, seed), None, 1)

    first, second = (engine.run([step(seed)])[0] for seed in (1, 2))
    no_layers = engine.new_cache((LLAMA.layer_count, LLAMA.layer_count))
    head = Job(no_layers, 2, some_ids(3, 1)[-1:], first.hidden[-1:], 1, masks=[b"\xff" * 38])
    for found, alone in zip(engine.run([head, step(2)]), (first, second), strict=True):
        assert (found.ids, found.logprobs) == (alone.ids, pytest.approx(alone.logprobs, abs=1e-5))


@pytest.mark.slow
def test_rows_with_nan_stay_so_and_spare_the_other_streams(llama):
    engine = start(llama)
    rows = np.ones((2, 1, LLAMA.hidden_size), np.float32)
    rows[0, 0, 3] = np.nan
    spoilt, sound = engine.run([Job(engine.new_cache((0, 2)), 0, [0], each, 1) for each in rows])
    assert (np.isnan(spoilt.hidden).any(), np.isnan(spoilt.logprobs[0])) == (True, True)
    assert np.isfinite([*sound.hidden[0], *sound.logprobs]).all()


def random_adapter(weights):
    """It has two patches that overlap on every matrix."""
    noise = np.random.default_rng(0)

    def patch(role, matrix, first_row, rank):
        shapes = (rank, matrix.columns), (matrix.rows - first_row, rank)
        down, up = (noise.normal(0, 0.1, (len(matrix.packed), *shape)).astype(np.float32) for shape in shapes)
        return Patch(role, first_row, Array.of(down), Array.of(up))

    layers = []
    for index in range(*weights.layers):
        matrices = weights.units[f"layer-{index}"].matrices.items()
        patches = [patch(*each, first, rank) for each in matrices for first, rank in ((0, 5), (3, 2))]
        layers.append(fit_layer(weights, LayerAdapter(index, tuple(patches))))
    return Adapter(layers)


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "precision"), [(SPECS["latent"], "bf16"), (LLAMA, "int8"), (LLAMA, "int4")])
def test_an_adapter_changes_its_stream_as_on_the_cpu_and_no_bit_of_another(gpu, spec, precision):
    weights = golden.made_up_weights(spec, precision)
    adapter = random_adapter(weights)
    ids = some_ids(6)

    def run(engine, *adapters, tokens=6):
        jobs = [Job(engine.new_cache(engine.layers), 0, ids[:tokens], adapter=each) for each in adapters]
        return [outcome.hidden for outcome in engine.run(jobs)]

    engine = start(weights)
    plain, adapted = run(engine, None, adapter)
    assert np.median(errors(adapted, *run(Engine(weights, 1), adapter))) < 0.04 < 0.2 < errors(plain, adapted).min()
    assert plain.tobytes() == run(engine, None)[0].tobytes()
    assert adapted[:1].tobytes() == run(engine, adapter, tokens=1)[0].tobytes()


@pytest.mark.slow
def test_experts_can_stay_on_the_cpu(gpu):
    weights = golden.made_up_weights(SPECS["attention-by-layer"], "bf16")
    engine = start(weights, cpu_experts=[0, 1])
    ids = some_ids(12)
    found = outputs(engine, ids, (9, 1))
    engine.close()
    assert np.median(errors(found, outputs(Engine(weights, 1), ids))) < 0.01


@pytest.mark.slow
@virtual
async def test_a_stream_fails_over_from_a_wgpu_node_to_a_cpu_node(gpu, tiny, home, monkeypatch):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node((0, 4))
        await swarm.add_node((4, 6), compute_s=0.2)
        monkeypatch.setattr(service, "take_device", lambda *_: list_gpus()[0])
        node = await swarm.add_node((4, 6))
        stream = (await swarm.add_client()).generate([5], max_tokens=12, temperature=0, ignore_eos=True)
        await take(stream, 4)
        assert [hop.server.offer.backend for hop in stream.route] == ["cpu-kernels/1", "wgpu/1"]
        node.kill()
        assert (len(await collect(stream)), stream.failovers) == (8, 1)


def test_a_model_or_a_device_that_it_lacks_is_named(llama):
    with pytest.raises(LocalError, match="no wgpu kernels for heads of more than"):
        start(dataclasses.replace(llama, spec=replace(LLAMA, head_dim=1024)))
    with pytest.raises(LocalError, match="no device wgpu:99"):
        find_adapter("wgpu:99")


def test_vulkan_tells_the_memory_of_what_wgpu_finds_there(gpu):
    info = find_adapter(webgpu.DEVICE).info
    if info["backend_type"] != "Vulkan":
        pytest.skip("the device is not Vulkan's")
    card = next(each for each in list_cards() if each[:2] == (info["vendor_id"], info["device_id"]))
    assert 1 << 20 < card.free_bytes < 1 << 42


def test_each_card_is_listed_once_with_its_memory_and_software_comes_last():
    def info(vendor, kind, api):
        return {"device": f"#{vendor}", "vendor_id": vendor, "device_id": 7, "adapter_type": kind, "backend_type": api}

    found = [info(1, "CPU", "Vulkan"), info(2, "IntegratedGPU", "D3D12"), info(3, "DiscreteGPU", "D3D12")]
    found += [info(3, "DiscreteGPU", api) for api in ("Vulkan", "Vulkan", "OpenGL")]
    cards = [Card(1, 7, "soft", 5), Card(3, 7, "a", 10), Card(3, 7, "b", 20)]
    devices = describe_adapters([found[index] for index in rank_adapters(found)], cards)
    assert [(each.name, each.label, each.free_bytes, each.uuid, each.is_software) for each in devices] == [
        ("wgpu:0", "#3, Vulkan", 10, "a", False),
        ("wgpu:1", "#3, Vulkan", 20, "b", False),
        ("wgpu:2", "#2, DirectX 12", None, "", False),
        ("wgpu:3", "#1, Vulkan", None, "", True),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_or_cross_a_segment_and_all_memory_comes_back(seed):
    rng = random.Random(seed)
    free = FreeList(100)
    blocks = []
    for _ in range(300):
        if blocks and rng.random() < 0.45:
            free.give_back(*blocks.pop(rng.randrange(len(blocks))))
        else:
            size = rng.choice([7, 30, 100])
            blocks.append((free.take(size), size))
        used = [byte for at, size in blocks for byte in range(at, at + size)]
        assert (len(set(used)), free.end) == (len(used), max(used, default=-1) + 1)
        assert all(at % 100 + size <= 100 for at, size in blocks)
    for block in blocks:
        free.give_back(*block)
    assert (free.end, free.take(100)) == (0, 0)
