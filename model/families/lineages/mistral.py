"""Mistral, with a sliding window in every layer; Mixtral, which adds experts; and the Mistral 3 wrapper."""

from msgspec.structs import replace

from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_decoder, with_experts, with_windows, wrapped
from layerswarm.model.families.family import Family
from layerswarm.model.families.rope import require_rope_section, rope_section
from layerswarm.model.spec import Experts, ModelSpec, QueryScaling

MIXTRAL_NAMES = {
    "router": "block_sparse_moe.gate",
    "experts_up": "block_sparse_moe.experts.{e}.w1 block_sparse_moe.experts.{e}.w3",
    "experts_down": "block_sparse_moe.experts.{e}.w2",
}


def _read_mistral(config: Config) -> ModelSpec:
    spec = read_decoder(config, num_key_value_heads=8, max_position_embeddings=131_072)
    return with_windows(spec, config, default_window=4096)


def _read_mixtral(config: Config) -> ModelSpec:
    spec = read_decoder(
        config, num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5
    )
    experts = Experts(
        count=config.size("num_local_experts", 8),
        chosen=config.size("num_experts_per_tok", 2),
        width=spec.mlp_width,
        renormalised=True,
    )
    spec = with_windows(spec, config, default_window=0)
    return with_experts(spec, experts)


def _read_ministral3(config: Config) -> ModelSpec:
    require_rope_section(config)
    spec = read_decoder(config, num_key_value_heads=8, head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5)
    rope = rope_section(config)
    rope.pass_over("max_position_embeddings")  # repeats the config's own
    strength = rope.get("llama_4_scaling_beta", float, 0.0)
    scaling = QueryScaling(strength, rope.size("original_max_position_embeddings")) if strength else None
    return with_windows(replace(spec, query_scaling=scaling), config, default_window=0)


def _read_mistral3_text(config: Config) -> ModelSpec:
    family = config.get("model_type", str, "mistral")
    if family not in ("mistral", "ministral3"):
        config.refuse("model_type", "mistral and ministral3 there")
    return replace(FAMILIES[family].read(config), family=family)


FAMILIES = {
    "ministral3": Family(_read_ministral3, ignores_tokenizer_class=True),
    "mistral3": Family(wrapped(_read_mistral3_text), ignores_tokenizer_class=True),
    "mistral": Family(_read_mistral, ignores_tokenizer_class=True),
    "mixtral": Family(_read_mixtral, MIXTRAL_NAMES, ignores_tokenizer_class=True),
}
