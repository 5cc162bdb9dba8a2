"""Qwen3-Next and Qwen3.5 to 3.8, in which most layers have a gated delta net in place of attention."""

from typing import Any, Literal

from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_by_layer, read_decoder, with_experts, wrapped
from layerswarm.model.families.family import Family
from layerswarm.model.families.lineages.qwen import read_mlp_only_layers
from layerswarm.model.families.rope import rope_section
from layerswarm.model.spec import DeltaNet, Experts, LayerSpec, ModelSpec

HYBRID_NAMES = {
    "delta_in": "linear_attn.in_proj_qkv linear_attn.in_proj_z",
    "delta_gates": "linear_attn.in_proj_b linear_attn.in_proj_a",
    "delta_conv": "linear_attn.conv1d",
    "decay_rate": "linear_attn.A_log",
    "step_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm",
    "delta_out": "linear_attn.out_proj",
    "shared_up": "mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
    "shared_down": "mlp.shared_expert.down_proj",
    "shared_gate": "mlp.shared_expert_gate",
}
_NEXT_NAMES = HYBRID_NAMES | {"delta_in": "linear_attn.in_proj_qkvz", "delta_gates": "linear_attn.in_proj_ba"}
_LayerType = Literal["full_attention", "indexed_attention", "linear_attention"]


def read_hybrid(config: Config, family: str, *, may_gate_by_sigmoid: bool = False, **defaults: Any) -> ModelSpec:
    config.require("attn_output_gate", True)
    config.require("use_sliding_window", False)
    config.require("hidden_act", "silu")
    gates = ("swish", "silu", "sigmoid") if may_gate_by_sigmoid else ("swish", "silu")
    gate = config.get("output_gate_type", str, "swish")  # of the delta net, not of attention
    if gate not in gates:
        config.refuse("output_gate_type", ", ".join(gates))
    # The layer that predicts further tokens is not run, and the state is always float32.
    config.pass_over("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
    rope_section(config).pass_over("mrope_section", "mrope_interleaved")  # for text, all sections have one position
    spec = read_decoder(config, head_dim=256, max_position_embeddings=32_768, partial_rotary_factor=0.25, **defaults)
    net = DeltaNet(
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        conv_width=config.size("linear_conv_kernel_dim", 4),
        sigmoid_gate=gate == "sigmoid",
    )
    if net.value_heads % net.key_heads:
        raise LocalError(f"config.json has {net.value_heads} linear value heads for {net.key_heads} key heads.")
    interval = config.size("full_attention_interval", 4)
    kinds = read_by_layer(config, "layer_types", _LayerType, spec.layer_count)
    layers = []
    for index, layer in enumerate(spec.layers):
        is_recurrent = kinds[index] == "linear_attention" if kinds else (index + 1) % interval != 0
        layers.append(LayerSpec(None, delta_net=net) if is_recurrent else layer)
    return replace(spec, family=family, layers=tuple(layers), norm_offset=1.0, qk_norm=True, attention_gate=True)


def read_qwen_experts(config: Config, count: int, chosen: int) -> Experts:
    shared_width = config.count("shared_expert_intermediate_size", 512)
    return Experts(
        count=config.size("num_experts", count),
        chosen=config.size("num_experts_per_tok", chosen),
        width=config.size("moe_intermediate_size", 512),
        renormalised=True,
        shared_width=shared_width,
        shared_gate=shared_width > 0,
    )


def _read_qwen3_next(config: Config) -> ModelSpec:
    spec = read_hybrid(config, "qwen3_next", num_key_value_heads=2, intermediate_size=5632)
    experts = replace(read_qwen_experts(config, 512, 10), renormalised=config.flag("norm_topk_prob", True))
    return with_experts(spec, experts, read_mlp_only_layers(config, spec.layer_count))


def _read_qwen3_5_text(config: Config) -> ModelSpec:
    config.require("mlp_only_layers", [])
    return read_hybrid(config, "qwen3_5_text", num_key_value_heads=4)


def _read_qwen3_5_moe_text(config: Config) -> ModelSpec:
    config.require("mlp_only_layers", [])
    config.require("norm_topk_prob", True)
    experts = read_qwen_experts(config, 256, 8)
    spec = read_hybrid(config, "qwen3_5_moe_text", num_key_value_heads=2, intermediate_size=experts.width)
    return with_experts(spec, experts)


FAMILIES = {
    "qwen3_next": Family(_read_qwen3_next, _NEXT_NAMES),
    "qwen3_5_text": Family(_read_qwen3_5_text, HYBRID_NAMES),
    "qwen3_5": Family(wrapped(_read_qwen3_5_text), HYBRID_NAMES),
    "qwen3_5_moe_text": Family(_read_qwen3_5_moe_text, HYBRID_NAMES),
    "qwen3_5_moe": Family(wrapped(_read_qwen3_5_moe_text), HYBRID_NAMES),
}
