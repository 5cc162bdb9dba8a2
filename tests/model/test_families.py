"""Every family and RoPE kind against transformers, through real nodes."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.sim_net.virtual import VirtualSwarm
from support import checkpoints, engines
from support.swarms import SAMPLED, THIRDS, alone, collect, some_ids, take, virtual

IDS = some_ids(150)  # longer than every window, and than two pages


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 3}
LONGROPE = {"short_factor": [1 + n / 4 for n in range(9)], "long_factor": [9.0] * 9, "partial_rotary_factor": 0.75}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA = {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 50, "rope_parameters": GEMMA_ROPE}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
GPT_OSS = {"head_dim": 16, "sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 3}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 40}),
    "llama-linear": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4} | rope("linear", factor=4.0)),
    "llama-llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama-yarn": ("llama", rope("yarn", factor=8.0, **SHORT)),
    "llama-yarn-mscale": ("llama", rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=1.3, beta_fast=4.0, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 70, "num_key_value_heads": 1}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", WINDOW),
    "qwen3": ("qwen3", WINDOW | {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 20}),
    "qwen3-moe-renormalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "gemma3-text": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0}),
    "gemma3-multimodal": ("gemma3", {"text_config": checkpoints.SIZES | GEMMA, "vision_config": VISION}),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi3-longrope": ("phi3", {"original_max_position_embeddings": 256} | rope("longrope", **LONGROPE)),
    "gpt-oss": ("gpt_oss", GPT_OSS | rope("yarn", factor=8.0, truncate=False, **SHORT)),
    "gpt-oss-mxfp4": ("gpt_oss", GPT_OSS | rope("yarn", factor=8.0, truncate=False, **SHORT)),
    "gpt2": ("gpt2", {"vocab_size": 260, "n_embd": 96, "n_layer": 6, "n_head": 4, "n_positions": 256}),
}


def store_experts_as_mxfp4(model, folder):
    """Give the model random MXFP4 experts: packed in the folder, and in memory as transformers unpacks them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module", params=CASES)
def family(request, tmp_path_factory):
    model_type, settings = CASES[request.param]
    model = checkpoints.random_model(model_type, **settings)
    folder = checkpoints.save(model, tmp_path_factory.mktemp("family") / request.param)
    if request.param.endswith("mxfp4"):
        store_experts_as_mxfp4(model, folder)
    return folder, checkpoints.reference_scores(model, IDS)


@virtual
async def test_float32_over_three_nodes_matches_transformers(family, home, caplog):
    folder, expected = family
    async with VirtualSwarm(folder, home) as swarm:
        for layers in THIRDS:
            await swarm.add_node(layers, precision="float32")
        np.testing.assert_allclose(await (await swarm.add_client()).score(IDS), expected, rtol=0, atol=1e-3)
    assert "does not know" not in caplog.text


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@virtual
async def test_cuts_batches_and_a_failover_change_no_bit(family, home, precision):
    async def work(client):
        return await client.score(IDS), await collect(client.generate(IDS[:60], max_tokens=12, **SAMPLED))

    scores, tokens = await alone(family[0], home, work, precision=precision)
    async with VirtualSwarm(family[0], home) as swarm:
        for layers in [(0, 1), (1, 5), (5, 6)]:
            await swarm.add_node(layers, precision=precision, threads=2)
        client = await swarm.add_client()
        stream, other = (client.generate(IDS[:count], max_tokens=12, **SAMPLED) for count in (60, 9))
        begun = await take(stream, 4)
        await swarm.add_node((1, 3), precision=precision)
        await swarm.add_node((3, 6), precision=precision)
        swarm.nodes[1].kill()
        assert await client.score(IDS) == scores
        assert begun + await collect(stream) == tokens
        assert (stream.failovers, len(await collect(other))) == (1, 12)


@pytest.mark.parametrize(("precision", "to_transformers"), [("bf16", 0.03), ("int8", 0.08), ("int4", 0.7)])
def test_the_kernels_agree_with_the_torch_backend(family, home, precision, to_transformers):
    folder, expected = family
    kernels, plain = (
        engines.scores(engines.load(folder, home / "cache", precision, backend=backend), IDS)
        for backend in ("kernels", "torch")
    )
    # Medians, because a near tie between two experts can fall either way.
    assert np.median(np.abs(kernels - plain)) < (0.06 if precision == "int4" else 0.02)
    assert np.median(np.abs(kernels - expected)) < to_transformers


def test_the_older_generation_of_config_keys_means_the_same(family, home, tmp_path):
    folder = checkpoints.copy_of(family[0], tmp_path / "old", weights=False)
    whole = json.loads((folder / "config.json").read_text())
    config = whole.get("text_config", whole)
    config["torch_dtype"] = config.pop("dtype", None)
    config.pop("layer_types", None)
    if parameters := config.pop("rope_parameters", None):
        if "sliding_attention" in parameters:
            config["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
            parameters = parameters["full_attention"]
        config["rope_theta"] = parameters.pop("rope_theta")
        config["partial_rotary_factor"] = parameters.pop("partial_rotary_factor", None)
        kind = parameters.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else parameters | {"type": kind}
    (folder / "config.json").write_text(json.dumps(whole))
    assert open_checkpoint(folder, home).config_key == open_checkpoint(family[0], home).config_key
