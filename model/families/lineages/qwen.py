"""Qwen2, with biases on queries, keys and values, and Qwen3, with normed queries and keys and perhaps experts."""

from typing import Any

from msgspec.structs import replace

from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_decoder, with_experts, with_windows
from layerswarm.model.families.family import Family
from layerswarm.model.spec import Experts, ModelSpec


def _read_qwen(config: Config, first_window: int, **defaults: Any) -> ModelSpec:
    """If the config turns the sliding window on, the layers from `first_window` on have it."""
    spec = read_decoder(config, max_position_embeddings=32_768, **defaults)
    config.pass_over("sliding_window", "layer_types", "max_window_layers")
    if not config.flag("use_sliding_window", False):
        return spec
    return with_windows(spec, config, default_window=4096, slides=lambda index: index >= first_window)


def _read_qwen2(config: Config) -> ModelSpec:
    config.require("use_mrope", False)
    spec = _read_qwen(config, config.get("max_window_layers", int, 28), num_key_value_heads=32)
    return replace(spec, qkv_bias=True, out_bias=False)


def _read_qwen3(config: Config) -> ModelSpec:
    spec = _read_qwen(config, config.get("max_window_layers", int, 28), num_key_value_heads=32, head_dim=128)
    return replace(spec, qk_norm=True)


def read_mlp_only_layers(config: Config, layer_count: int) -> list[int]:
    step = config.size("decoder_sparse_step", 1)
    listed: list[int] = config.get("mlp_only_layers", list[int], [])
    return listed + [index for index in range(layer_count) if (index + 1) % step]


def _read_qwen3_moe(config: Config) -> ModelSpec:
    config.require("qkv_bias", False)
    config.require("use_qk_norm", True)
    config.require("shared_expert_intermediate_size", 0)
    spec = _read_qwen(config, first_window=0, num_key_value_heads=4)
    spec = replace(spec, qk_norm=True)
    experts = Experts(
        count=config.size("num_experts", config.size("num_local_experts", 128)),
        chosen=config.size("num_experts_per_tok", 8),
        width=config.size("moe_intermediate_size", 768),
        renormalised=config.flag("norm_topk_prob", False),
    )
    return with_experts(spec, experts, read_mlp_only_layers(config, spec.layer_count))


FAMILIES = {
    "qwen2": Family(_read_qwen2),
    "qwen3": Family(_read_qwen3),
    "qwen3_moe": Family(_read_qwen3_moe),
}
