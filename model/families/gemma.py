"""Gemma 3, in which local and global attention alternate. Of a multimodal checkpoint, only the text model is read."""

from msgspec.structs import replace

from layerswarm.model.families.config import Config
from layerswarm.model.families.decoder import read_activation, read_decoder, with_windows
from layerswarm.model.families.family import Family
from layerswarm.model.families.rope import read_rope, rope_section
from layerswarm.model.spec import ModelSpec, Rope

_GEMMA_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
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


def _read_gemma3(config: Config) -> ModelSpec:
    config.pass_over("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")
    spec = _read_gemma3_text(config.section("text_config"))
    return replace(spec, tied_head=config.flag("tie_word_embeddings", spec.tied_head))


FAMILIES = {
    "gemma3_text": Family(_read_gemma3_text, _GEMMA_NAMES),
    "gemma3": Family(_read_gemma3, _GEMMA_NAMES),
}
