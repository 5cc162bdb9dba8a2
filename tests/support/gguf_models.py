"""A tiny GGUF of every architecture, converted from a checkpoint the way llama.cpp's converter does it."""

import itertools
import json
import math
import re

import gguf
import numpy as np

from support import checkpoints, families
from support.gguf_files import byte_vocabulary, quantized, write_gguf

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "phi3": "phi3",
    "gpt_oss": "gpt-oss",
    "gpt2": "gpt2",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "qwen4_exp_text": "qwen4exp",
}
LATENT = ("deepseek2", "deepseek32", "glm-dsa")
# The gguf package does not know these architectures yet. Most of their tensors are named as in a relative.
RELATIVES = {"deepseek32": "glm-dsa", "qwen4exp": "qwen35moe"}
QWEN4_NAMES = {
    "hc_norm": "norm",
    "hyper_connection_mixer.": "output_hc_",
    "attn_hyper_connection.": "hc_attn_",
    "mlp_hyper_connection.": "hc_ffn_",
    "input_mix_weight_": "",
    "block_inject_weight": "inject",
    "self_attn.indexer.": "indexer.",
    "_layernorm": "_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.": "ple_",
}
# A GGUF key, and the keys of a config that give its value; the first that is set counts.
COPIED_KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.indexer.head_count": "index_n_heads indexer_n_heads",
    "attention.indexer.key_length": "index_head_dim indexer_head_dim",
    "attention.indexer.top_k": "index_topk indexer_budget",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
SIGMOID_KEYS = {
    "expert_shared_count": "n_shared_experts",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}
FUSED = {
    "attn_qkv_gate": "attn_qkv attn_gate",
    "ssm_beta_alpha": "ssm_beta ssm_alpha",
    "hc_attn_down_inject": "hc_attn_down hc_attn_inject",
    "hc_ffn_down_inject": "hc_ffn_down hc_ffn_inject",
    "attn_qkv": "attn_q attn_k attn_v",
    "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps",
}
ALWAYS_F32 = ("ffn_gate_inp", "position_embd", "_conv1d", ".bias")


def convert(folder, path, type_of=lambda name: "F32", *, form="usual"):
    """`type_of` gives each matrix's type by its name in the GGUF.

    The `form` "fused" joins what newer converters can join, and "older" keeps whole what older ones did not split.
    """
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    architecture = ARCHITECTURES[config["model_type"]]
    keys, tensors = _hyperparameters(architecture, config)
    stored = checkpoints.read_tensors(folder)
    if architecture == "qwen4exp":
        _take_table(config, stored, keys, tensors)
    weights = {
        re.sub(r"^(language_model\.|model\.)+", "model.", name): value
        for name, value in stored.items()
        if not re.search("visual|vision|projector", name)
    }
    known = next(
        each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == RELATIVES.get(architecture, architecture)
    )
    names = gguf.get_tensor_name_map(known, keys["block_count"])
    for name, values in _stack_experts(weights).items():
        changes = _change(architecture, config, name.replace("model.lm_head", "lm_head"), values)
        if form == "older" and re.search("kv_b_proj|in_proj_qkvz", name):
            changes = [(name, values)]
        for changed, content in changes:
            is_named = changed.startswith(("blk.", "output_hc_"))
            target = changed if is_named else names.get_name(changed, try_suffixes=(".weight", ".bias"))
            tensors[target] = np.ascontiguousarray(content)
    if form == "fused":
        _fuse(tensors, keys["block_count"])
    for name, content in tensors.items():
        if content.ndim > 1 and not any(each in name for each in ALWAYS_F32):
            tensors[name] = quantized(content, type_of(name))
    if form == "older" and architecture == "deepseek2":
        for key in ("attention.key_length", "attention.value_length"):
            keys[key] = keys.pop(f"{key}_mla")
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write_gguf(path, architecture, metadata | byte_vocabulary(), tensors)


def recurrent_gguf(parent):
    """Save a Qwen3.5 of six layers as the folder `qwen` and as a file in Q8_0. Return the file."""
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 4}
    model = checkpoints.random_model("qwen3_5_text", **families.DELTA | families.MROPE | sizes)
    return convert(checkpoints.save(model, parent / "qwen"), parent / "qwen.gguf", lambda _: "Q8_0")


def _take_table(config, stored, keys, tensors):
    """The shards become one tensor, and the constants of the hash become keys."""
    own = {name.partition("ple_embedding.")[2]: stored.pop(name) for name in list(stored) if "ple_embedding." in name}
    shards = [own[f"ngram_embedding.shard_{number}.weight"] for number in range(config["split_ngram_parts"])]
    tensors["per_layer_token_embd.weight"] = np.concatenate(shards)
    keys["embedding_length_per_layer_input"] = shards[0].shape[1]
    keys["ple.layers"] = [number - 1 for number in config["ple_layer_ids"]]
    keys["ple.eos_token_id"] = config["eos_token_id"]
    keys["ple.layer_multipliers"] = own["layer_multipliers"].tolist()
    keys["ple.head_offsets"] = own["ngram_heads_offsets"].tolist()
    keys["ple.head_vocab_sizes"] = own["ngram_heads_vocab_sizes"].tolist()
    attends = [kind != "linear_attention" for kind in config["layer_types"]]
    keys["attention.compress_ratios"] = [config["indexer_compress_ratio"] * each for each in attends]


def _fuse(tensors, layer_count):
    for layer, suffix, (fused, members) in itertools.product(range(layer_count), ["weight", "bias"], FUSED.items()):
        names = [f"blk.{layer}.{member}.{suffix}" for member in members.split()]
        if all(name in tensors for name in names):
            axis = 1 if fused.endswith("exps") else 0
            tensors[f"blk.{layer}.{fused}.{suffix}"] = np.concatenate([tensors.pop(name) for name in names], axis)


def _copy(config, table):
    pairs = ((key, config.get(name)) for key, names in table.items() for name in reversed(names.split()))
    return {key: value for key, value in pairs if value is not None}


def _hyperparameters(architecture, config):
    """Return the keys, and the tensors that stand for a config's RoPE."""
    keys = _copy(config, COPIED_KEYS)
    if architecture == "gpt2":
        return {"feed_forward_length": 4 * config["n_embd"]} | keys, {}
    rope = config["rope_parameters"]
    if architecture in ("gemma3", "gemma4"):
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if architecture in ("gemma3", "gemma4", "gpt-oss", "phi3"):
        keys["attention.sliding_window"] = config["sliding_window"] or 0
    if architecture in ("gpt-oss", "minimax-m2"):
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture in ("glm4moe", "minimax-m2", *LATENT):
        keys |= _copy(config, SIGMOID_KEYS) | {"expert_gating_func": 2}
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    if architecture in LATENT:
        keys |= _latent_keys(config)
    if "indexer_types" in config:
        keys["attention.indexer.types"] = [kind == "full" for kind in config["indexer_types"]]
    if architecture == "gemma4":
        keys |= _gemma4_keys(config)
    rope_keys, factors = _rope(architecture, config, rope, keys["rope.dimension_count"])
    return keys | rope_keys, {f"{name}.weight": np.array(values, np.float32) for name, values in factors.items()}


def _latent_keys(config):
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
    }


def _gemma4_keys(config):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    full = config | next(iter(config["per_layer_config"].values()))
    keys = {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [(config if each else full)["num_key_value_heads"] for each in slides],
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: full["head_dim"], f"{key}_swa": config["head_dim"]}
    return keys


def _rope(architecture, config, rope, dims):
    keys = {"rope.freq_base": float(rope["rope_theta"])}
    kind = rope["rope_type"]
    original = rope.get("original_max_position_embeddings")
    if kind == "llama3":
        turns = original * rope["rope_theta"] ** (-np.arange(0, dims, 2) / dims) / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return keys, {"rope_freqs": 1 / (kept + (1 - kept) / rope["factor"])}
    if kind == "proportional":
        turning = np.arange(dims // 2) < rope["partial_rotary_factor"] * dims / 2
        return keys, {"rope_freqs": np.where(turning, 1, 1e30)}
    if kind == "longrope":
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(config["max_position_embeddings"], original))
        return keys, {"rope_factors_short": rope["short_factor"], "rope_factors_long": rope["long_factor"]}
    if kind != "default":
        keys["rope.scaling.type"] = kind
        keys["rope.scaling.factor"] = rope["factor"]
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.yarn_truncate"] = rope.get("truncate")
        keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] * (0.1 if architecture in LATENT else 1)
    return keys, {}


def _stack_experts(weights):
    stacks = {}
    others = {}
    for name, values in weights.items():
        expert = re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name)
        if expert:
            stacks.setdefault(expert[1] + expert[3], {})[int(expert[2])] = values
        else:
            others[name] = values
    return others | {name: np.stack([stack[e] for e in sorted(stack)]) for name, stack in stacks.items()}


def _regroup(values, outer, inner, axis=0):
    """Turn an axis that runs [outer, inner, rest] into one that runs [inner, outer, rest]."""
    order = np.arange(values.shape[axis]).reshape(outer, inner, -1).swapaxes(0, 1)
    return values.take(order.ravel(), axis)


def _change(architecture, config, name, values):
    """Return the tensors that the converter makes of one, under names that the `gguf` package knows, or final ones."""
    layer = re.search(r"layers\.(\d+)\.", name)
    block = f"blk.{layer[1]}." if layer else ""
    name = name.replace("e_score_correction_bias", "e_score_correction.bias")
    if architecture in ("llama", "mistral3", "smollm3") and re.search(r"\.[qk]_proj\.", name):
        heads = config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
        values = np.concatenate([_regroup(head, 2, len(head) // 2) for head in np.split(values, heads)])
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        values = values.T
    is_delta_net = "linear_num_key_heads" in config
    if (architecture == "gemma3" or is_delta_net) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
        values = values + 1
    if architecture == "qwen4exp" and re.search(r"hyper_connection|indexer|\.ple\.", name):
        return _change_qwen4(config, block, name, values)
    if "linear_attn." in name:
        return _change_delta_net(architecture, config, block, name, values)
    if "kv_b_proj" in name:
        heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        return [(f"{block}attn_k_b.weight", keys.mT), (f"{block}attn_v_b.weight", values)]
    expert = re.search(r"\.experts\.(w[123]|\w+_proj)(_bias)?", name)
    if expert:
        return _change_experts(architecture, block, expert[1], "bias" if expert[2] else "weight", values)
    for suffix, target in [
        ("sinks", "attn_sinks.weight"),
        ("layer_scalar", "layer_output_scale.weight"),
        ("router.scale", "ffn_gate_inp.scale"),
        ("per_expert_scale", "ffn_down_exps.scale"),
    ]:
        if name.endswith(suffix):
            return [(block + target, values)]
    return [(name, values)]


def _change_qwen4(config, block, name, values):
    name = re.sub(r"^model\.(layers\.\d+\.)?", "", name)
    for old, new in QWEN4_NAMES.items():
        name = name.replace(old, new)
    if "index_qk_proj" in name:
        queries, key = np.split(values, [-config["indexer_head_dim"]])
        return [(f"{block}indexer.q_proj.weight", queries), (f"{block}indexer.k_proj.weight", key)]
    return [(block + name, values + 1 if "ple_norm" in name else values.squeeze())]


def _change_experts(architecture, block, projection, suffix, values):
    role = {"w1": "gate", "w2": "down", "w3": "up"}.get(projection, projection.removesuffix("_proj"))
    if architecture != "gpt-oss":
        return [(f"{block}ffn_{role}_exps.{suffix}", values)]
    if suffix == "weight":
        values = values.mT
    if role == "down":
        return [(f"{block}ffn_down_exps.{suffix}", values)]
    return [(f"{block}ffn_gate_exps.{suffix}", values[:, 0::2]), (f"{block}ffn_up_exps.{suffix}", values[:, 1::2])]


def _change_delta_net(architecture, config, block, name, values):
    key_heads = config["linear_num_key_heads"]
    key_dim = config["linear_key_head_dim"]
    group = config["linear_num_value_heads"] // key_heads
    if "in_proj_qkvz" in name:
        cuts = [key_dim, 2 * key_dim, 2 * key_dim + group * config["linear_value_head_dim"]]
        by_head = values.reshape(key_heads, -1, values.shape[1])
        *qkv, z = (np.concatenate(each) for each in np.split(by_head, cuts, axis=1))
        return [(f"{block}attn_qkv.weight", np.concatenate(qkv)), (f"{block}attn_gate.weight", z)]
    if "conv1d" in name:
        values = values[:, 0]
    if architecture != "qwen3next" and ".norm." not in name:
        if "in_proj_qkv" in name or "conv1d" in name:
            keys, rest = np.split(values, [2 * key_heads * key_dim])
            values = np.concatenate([keys, _regroup(rest, key_heads, group)])
        else:
            values = _regroup(values, key_heads, group, axis=1 if "out_proj" in name else 0)
    if "A_log" in name:
        return [(f"{block}ssm_a", -np.exp(values))]
    return [(name.replace("dt_bias", "dt_proj.bias"), values)]
