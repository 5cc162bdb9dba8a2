"""Scores, gradients and hidden states through real nodes, against PEFT and transformers."""

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from layerswarm.client import LocalError
from layerswarm.node.tasks import work
from layerswarm.protocol.attachments import NO_TARGET, TaskInput
from layerswarm.sim_net.virtual import VirtualSwarm
from support import adapters, checkpoints, families, gguf_cases, gguf_models
from support.adapters import distance
from support.swarms import some_ids, virtual

pytestmark = pytest.mark.slow

IDS = some_ids(70)  # longer than every window, and than a chunk of a delta net's scan
HALVES = [(0, 2), (2, 6)]
PATTERNS = {"rank_pattern": {"k_proj": 17}, "alpha_pattern": {r"layers\.1\..*": 3}, "layers_to_transform": [1, 2, 5]}
SETTINGS = {
    "llama": PATTERNS | {"use_rslora": True, "target_modules": ["q_proj", "k_proj", "up_proj", "down_proj"]},
    "qwen3-moe": {},  # with the router and the experts
    "qwen3.5": {},  # recurrent, with gated attention and a vision tower
    "deepseek-v3": {},
    "gpt-oss": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "gpt2": {},
}
SHARING = {"indexer_types": ["full", "shared", "full", "full", "shared", "shared"], "index_topk": 16}
SPARSE = {  # GLM-5 has DeepSeek-V3.2's layers, of which some share an indexer
    "glm_moe_dsa": families.INDEXED | families.SIGMOID | SHARING,
    "qwen4_exp": {"text_config": families.QWEN4_MOE | {"indexer_budget": 16}, "vision_config": families.QWEN_VISION},
}


@pytest.fixture(scope="module", params=SETTINGS)
def family(request, tmp_path_factory):
    """A model's folder, its adapter's, and the two as PEFT runs them."""
    parent = tmp_path_factory.mktemp("family")
    folder, model = families.save(request.param, parent)
    return folder, parent / "adapter", adapters.random_adapter(model, parent / "adapter", **SETTINGS[request.param])


async def client_of(swarm, adapter, ranges=HALVES, **serving):
    for layers in ranges:
        await swarm.add_node(layers, **serving)
    return await swarm.add_client(adapter=adapter)


@virtual
async def test_at_float32_scores_gradients_and_hidden_states_are_pefts(family, home, caplog):
    folder, adapter, reference = family
    loss, at_input, at_adapter = adapters.reference_gradients(reference, IDS)
    with torch.no_grad():
        output = reference(torch.tensor([IDS]), output_hidden_states=True)
    async with VirtualSwarm(folder, home) as swarm:
        client = await client_of(swarm, adapter, precision="float32")
        assert_allclose(await client.score(IDS), checkpoints.reference_scores(reference, IDS), rtol=0, atol=1e-3)
        found = await client.gradients(IDS)
        states = await client.hidden_states(IDS[:20], [0, 3, -1])
        embeddings = await client.embed(IDS[:20])
        logits = await client.logits(embeddings)
    assert found.loss == pytest.approx(loss, rel=1e-5)
    assert distance(found.inputs, at_input) < 1e-3
    assert found.adapter.keys() == at_adapter.keys()
    assert max(distance(found.adapter[name], expected) for name, expected in at_adapter.items()) < 1e-3
    for state, index in zip(states, (0, 3, -1), strict=True):
        assert distance(state, output.hidden_states[index][0, :20].numpy()) < 1e-4
    assert_allclose(logits, output.logits[0, 19], rtol=0, atol=1e-3)
    assert "does not know" not in caplog.text


@virtual
async def test_the_kernels_apply_the_adapter_too(family, home):
    folder, adapter, reference = family
    expected = torch.tensor(checkpoints.reference_scores(reference, IDS))
    async with VirtualSwarm(folder, home) as swarm:
        client = await client_of(swarm, adapter, [(0, 6)], threads=2)
        plain = await client.with_adapter(None)
        # Medians, because a near tie between two experts can fall either way.
        errors = [(torch.tensor(await each.score(IDS)) - expected).abs().median() for each in (client, plain)]
    assert errors[0] < 0.02 < errors[1] / 3


@virtual
async def test_backward_mirrors_forward_on_any_range(tiny, home, loras):
    import peft

    reference = peft.PeftModel.from_pretrained(checkpoints.load_reference(tiny), loras[0])
    embeddings = reference.get_input_embeddings()(torch.tensor([IDS])).detach().requires_grad_()
    states = reference(inputs_embeds=embeddings, output_hidden_states=True).hidden_states
    gradient = torch.randn_like(states[5])
    at_embeddings, at_layer_1 = torch.autograd.grad(states[5], [embeddings, states[1]], gradient)
    async with VirtualSwarm(tiny, home) as swarm:
        client = await client_of(swarm, loras[0], precision="float32")
        from_ids = await client.backward(IDS, gradient[0], layers=(0, 5))
        from_layer_1 = await client.backward(states[1][0].detach(), gradient[0], layers=(1, 5))
    assert (from_ids.dtype, from_ids.flags.writeable) == ("float32", True)
    assert distance(from_ids, at_embeddings[0].numpy()) < 1e-3
    assert distance(from_layer_1, at_layer_1[0].numpy()) < 1e-3


@pytest.mark.parametrize("model_type", SPARSE)
@virtual
async def test_sparse_attention_residual_streams_and_ngrams_have_pefts_gradients(
    home, tmp_path, model_type, monkeypatch
):
    monkeypatch.setattr(work, "_MOST_KEPT_BYTES", 0)  # so layers are computed again, with their indexer's choice
    model = checkpoints.random_model(model_type, **SPARSE[model_type])
    folder = checkpoints.save(model, tmp_path / "model")
    before_the_head = r".*language_model\.hyper_connection_mixer.*"
    reference = adapters.random_adapter(model, tmp_path / "adapter", exclude_modules=before_the_head)
    ids = IDS[:30]
    scores = checkpoints.reference_scores(reference, ids)
    loss, at_input, at_adapter = adapters.reference_gradients(reference, ids)
    async with VirtualSwarm(folder, home) as swarm:
        client = await client_of(swarm, tmp_path / "adapter", [(0, 3), (3, 6)], precision="float32")
        assert_allclose(await client.score(ids), scores, rtol=0, atol=1e-3)
        logprobs = torch.tensor(await client.logits(ids[:-1])).log_softmax(0)
        assert logprobs[ids[-1]].item() == pytest.approx(scores[-1], abs=1e-3)
        found = await client.gradients(ids)
        twice = TaskInput((30, 30), ids=tuple(2 * ids), targets=(*ids[1:], NO_TARGET) * 2)
        runtime = client._runtime
        assert await runtime.passes.loss(twice, runtime.context.adapter) == pytest.approx(2 * 29 * loss, rel=1e-5)
        if client.spec.streams:
            with pytest.raises(LocalError, match="n-grams"):
                await client.gradients(await client.embed(ids), ids)
    assert found.loss == pytest.approx(loss, rel=1e-5)
    assert distance(found.inputs, at_input) < 1e-3
    assert max(distance(found.adapter[name], expected) for name, expected in at_adapter.items()) < 1e-3
    assert not any(each.any() for name, each in found.adapter.items() if name not in at_adapter)  # the indexers'


@virtual
async def test_an_adapter_with_a_module_for_each_expert_as_transformers_4_had_them(home, tmp_path):
    folder, model = families.save("mixtral", tmp_path)
    reference = adapters.random_adapter(model, tmp_path / "new", target_modules=["q_proj", "w2"])
    old = adapters.copy_with(tmp_path / "new", tmp_path / "old", target_parameters=None)
    tensors = load_file(old / "adapter_model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        stacked = tensors.pop(name)
        for expert in range(4):
            own = stacked[5 * expert : 5 * expert + 5] if "lora_A" in name else stacked[:, expert::4]
            tensors[name.replace("mlp.experts.", f"block_sparse_moe.experts.{expert}.w2.")] = own.copy()
    save_file(tensors, old / "adapter_model.safetensors")
    async with VirtualSwarm(folder, home) as swarm:
        client = await client_of(swarm, old, [(0, 6)], precision="float32")
        assert_allclose(await client.score(IDS), checkpoints.reference_scores(reference, IDS), rtol=0, atol=1e-3)


@virtual
async def test_a_gguf_file_whose_matrices_are_cut_by_type_takes_an_adapter_and_gives_gradients(home, tmp_path):
    folder, model = gguf_cases.save("llama3", tmp_path)
    path = gguf_models.convert(folder, tmp_path / "a.gguf", lambda name: "F16" if "_v" in name else "Q8_0")
    reference = adapters.random_adapter(model, tmp_path / "adapter")
    async with VirtualSwarm(path, home) as swarm:
        client = await client_of(swarm, tmp_path / "adapter", [(0, 2)])
        assert "qkv.2" in swarm.nodes[0].node.engine.weights.units["layer-0"].matrices
        assert_allclose(await client.score(IDS), checkpoints.reference_scores(reference, IDS), rtol=0, atol=0.1)
        assert distance((await client.gradients(IDS)).inputs, adapters.reference_gradients(reference, IDS)[1]) < 0.05


@virtual
async def test_a_gguf_file_whose_delta_nets_have_their_heads_in_another_order_takes_an_adapter(home, tmp_path):
    folder, model = gguf_cases.save("qwen3.5", tmp_path, hidden_size=64)
    path = gguf_models.convert(folder, tmp_path / "a.gguf")
    reference = adapters.random_adapter(model, tmp_path / "adapter")
    *_, expected = adapters.reference_gradients(reference, IDS)
    async with VirtualSwarm(path, home) as swarm:
        client = await client_of(swarm, tmp_path / "adapter", [(0, 4)], precision="float32")
        assert client.spec.layers[0].delta_net.tiled_heads
        assert_allclose(await client.score(IDS), checkpoints.reference_scores(reference, IDS), rtol=0, atol=1e-3)
        found = (await client.gradients(IDS)).adapter
    assert max(distance(found[name], gradient) for name, gradient in expected.items()) < 1e-3
