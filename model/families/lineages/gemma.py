"""Gemma 3 and 4, in which local and global attention alternate. Of a multimodal checkpoint, only text is read."""

from typing import Any, Literal

from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import (
    read_activation,
    read_by_layer,
    read_decoder,
    read_layer_count,
    with_experts,
    with_windows,
    wrapped,
)
from layerswarm.model.families.family import Family
from layerswarm.model.families.rope import read_rope, rope_section
from layerswarm.model.spec import Experts, KvHeads, LayerSpec, ModelSpec, Rope
from layerswarm.protocol.messages import MAX_CONTEXT

_GEMMA_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "layer_scale": "layer_scalar",
    "dense_output_norm": "post_feedforward_layernorm_1",
    "router_norm": "router.scale",
    "router": "router.proj",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_up": "experts.{e}.gate_proj experts.{e}.up_proj",
    "experts_down": "experts.{e}.down_proj",
    "stacked_experts_up": "experts.gate_up_proj",
    "stacked_experts_down": "experts.down_proj",
    "experts_output_norm": "post_feedforward_layernorm_2",
}
_GEMMA4_ROPE = {
    "sliding_attention": {"rope_theta": 10_000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _read_gemma3_text(config: Config) -> ModelSpec:
    config.require("attn_logit_softcapping", None)
    config.require("use_bidirectional_attention", False)
    period = config.size("sliding_window_pattern", config.size("_sliding_window_pattern", 6))
    spec = read_decoder(
        config,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        vocab_size=262_208,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131_072,
        rope_theta=1e6,
        tie_word_embeddings=True,
    )
    spec = with_windows(spec, config, default_window=4096, slides=lambda index: (index + 1) % period != 0)

    def rope(layer_type: str, theta: float) -> Rope:
        by_type = config.section("rope_parameters")
        shared = layer_type == "full_attention" and not by_type.has(layer_type)
        section = rope_section(config) if shared else by_type.section(layer_type)
        return read_rope(config, section, spec.head_dim, spec.context, theta)

    global_rope = rope("full_attention", config.number("rope_theta", 1e6))
    local_rope = rope("sliding_attention", config.number("rope_local_base_freq", 10_000.0))
    return replace(
        spec,
        family="gemma3_text",
        layers=tuple(replace(layer, rope=local_rope if layer.window else global_rope) for layer in spec.layers),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        score_divisor_squared=config.number("query_pre_attn_scalar", 256.0),
        logit_cap=config.get("final_logit_softcapping", float, 0.0),
        norm_offset=1.0,
        qk_norm=True,
        output_norms=True,
        scaled_embedding=True,
    )


def _read_gemma4_decoder(config: Config, context: int, window: int, per_layer_input: int) -> ModelSpec:
    """The arguments are the defaults in which `gemma4` and `gemma4_unified` differ."""
    _refuse_edge_models(config, per_layer_input)
    if config.get("use_bidirectional_attention", Any, None) not in (None, "vision"):
        config.refuse("use_bidirectional_attention", "it only among the tokens of an image")
    bias = config.flag("attention_bias", False)
    spec = ModelSpec(
        family="gemma4_text",
        layers=(LayerSpec(None),) * read_layer_count(config, "num_hidden_layers", 30),
        vocab_size=config.size("vocab_size", 262_144),
        context=min(config.size("max_position_embeddings", context), MAX_CONTEXT),
        hidden_size=config.size("hidden_size", 2304),
        heads=config.size("num_attention_heads", 8),
        kv_heads=config.size("num_key_value_heads", 4),
        head_dim=config.size("head_dim", 256),
        mlp_width=config.size("intermediate_size", 9216),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", True),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        score_divisor_squared=1.0,
        qk_norm=True,
        output_norms=True,
        qkv_bias=bias,
        out_bias=bias,
        scaled_embedding=True,
        logit_cap=config.get("final_logit_softcapping", float, 0.0),
        value_norm=True,
        layer_scale=True,
    )
    kinds = read_by_layer(config, "layer_types", Literal["full_attention", "sliding_attention"], spec.layer_count)
    kinds = kinds or ["sliding_attention" if (index + 1) % 6 else "full_attention" for index in range(spec.layer_count)]
    kinds[-1] = "full_attention"  # as transformers forces it
    window = config.size("sliding_window", window)
    layers = tuple(_gemma4_layer(config, spec, index, kind, window) for index, kind in enumerate(kinds))
    return _with_gemma4_experts(replace(spec, layers=layers), config)


def _refuse_edge_models(config: Config, per_layer_input: int) -> None:
    config.pass_over("vocab_size_per_layer_input", "use_double_wide_mlp")  # they count only with the next two
    shared_layers = config.get("num_kv_shared_layers", int, 0)
    per_layer_input = config.get("hidden_size_per_layer_input", int, per_layer_input)
    if shared_layers or per_layer_input:
        raise LocalError(
            "This is Gemma 4 E2B or E4B, which cannot be cut between layers: later layers reuse the keys and values of "
            "earlier ones, and each needs the token ids. It fits one machine. For a swarm, choose 12B, 26B-A4B or 31B."
        )


def _gemma4_layer(config: Config, spec: ModelSpec, index: int, kind: str, window: int) -> LayerSpec:
    is_global = kind == "full_attention"
    heads = _gemma4_heads(config, spec, index, is_global)
    by_kind = config.section("rope_parameters") if config.get("rope_parameters", Any, None) else Config(_GEMMA4_ROPE)
    rope = read_rope(config, by_kind.section(kind), heads.size, spec.context, 1e6 if is_global else 10_000.0)
    is_usual = heads == KvHeads(spec.kv_heads, spec.head_dim)
    return LayerSpec(rope, 0 if is_global else window, kv_heads=None if is_usual else heads)


def _gemma4_heads(config: Config, spec: ModelSpec, index: int, is_global: bool) -> KvHeads:
    """Published configs have keys for all global layers. transformers writes `per_layer_config` instead."""
    value_from_key = config.flag("attention_k_eq_v", False) and is_global
    global_count = config.size("num_global_key_value_heads", spec.kv_heads)
    global_size = config.size("global_head_dim", 512)
    if config.has("per_layer_config"):
        by_layer = config.section("per_layer_config")
        keys = [str(index).zfill(digits) for digits in (1, 2, 3)]
        own = by_layer.section(next(filter(by_layer.has, keys), keys[0]))
        count = own.size("num_key_value_heads", spec.kv_heads)
        return KvHeads(count, own.size("head_dim", spec.head_dim), value_from_key)
    if not is_global:
        return KvHeads(spec.kv_heads, spec.head_dim)
    return KvHeads(global_count if value_from_key else spec.kv_heads, global_size, value_from_key)


def _with_gemma4_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    config.pass_over("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    if not config.flag("enable_moe_block", False):
        return spec
    experts = Experts(
        count=config.size("num_experts"),
        chosen=config.size("top_k_experts"),
        width=config.size("moe_intermediate_size"),
        renormalised=True,
        beside_mlp=True,
    )
    return with_experts(spec, experts)


def _read_gemma4_text(config: Config) -> ModelSpec:
    return _read_gemma4_decoder(config, context=131_072, window=512, per_layer_input=256)


def _read_gemma4_unified_text(config: Config) -> ModelSpec:
    return _read_gemma4_decoder(config, context=262_144, window=1024, per_layer_input=0)


FAMILIES = {
    "gemma3_text": Family(_read_gemma3_text, _GEMMA_NAMES),
    "gemma3": Family(wrapped(_read_gemma3_text), _GEMMA_NAMES),
    "gemma4_text": Family(_read_gemma4_text, _GEMMA4_NAMES),
    "gemma4": Family(wrapped(_read_gemma4_text), _GEMMA4_NAMES),
    "gemma4_unified_text": Family(_read_gemma4_unified_text, _GEMMA4_NAMES),
    "gemma4_unified": Family(wrapped(_read_gemma4_unified_text), _GEMMA4_NAMES),
}
