"""Mistral, with a sliding window in every layer, and Mixtral, which adds experts."""

from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_decoder, with_experts, with_windows
from layerswarm.model.families.family import Family
from layerswarm.model.spec import Experts, ModelSpec

_MIXTRAL_NAMES = {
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


FAMILIES = {
    "mistral": Family(_read_mistral, ignores_tokenizer_class=True),
    "mixtral": Family(_read_mixtral, _MIXTRAL_NAMES, ignores_tokenizer_class=True),
}
