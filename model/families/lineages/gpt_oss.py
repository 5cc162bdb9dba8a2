"""gpt-oss: experts that may be stored in MXFP4, attention sinks, and a window in every other layer."""

from msgspec.structs import replace

from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_decoder, with_experts, with_windows
from layerswarm.model.families.family import Family
from layerswarm.model.families.rope import require_rope_section
from layerswarm.model.spec import Experts, ModelSpec

_GPT_OSS_NAMES = {
    "router": "mlp.router",
    "experts_up": "mlp.experts.gate_up_proj",
    "experts_down": "mlp.experts.down_proj",
}


def _read_gpt_oss(config: Config) -> ModelSpec:
    require_rope_section(config)
    config.require("swiglu_limit", 7.0)
    config.require("swiglu_alpha", 1.702)
    config.pass_over("experts_per_token", "initial_context_length")  # repeat other keys
    spec = read_decoder(
        config,
        num_key_value_heads=8,
        head_dim=64,
        attention_bias=True,
        max_position_embeddings=131_072,
        rope_theta=150_000.0,
        rms_norm_eps=1e-5,
    )
    quantization = config.section("quantization_config")
    quantization.pass_over("modules_to_not_convert", "dequantize")
    experts = Experts(
        count=config.size("num_local_experts", 128),
        chosen=config.size("num_experts_per_tok", 4),
        width=spec.mlp_width,
        renormalised=True,  # a softmax over the chosen few is the same thing
        mxfp4=quantization.get("quant_method", str, None) == "mxfp4",
    )
    spec = with_windows(spec, config, default_window=128, slides=lambda index: index % 2 == 0)
    spec = with_experts(spec, experts)
    return replace(spec, activation="clamped_swiglu", mlp_bias=True, sinks=True)


FAMILIES = {"gpt_oss": Family(_read_gpt_oss, _GPT_OSS_NAMES)}
