"""Each model family as a short description: how its config fills a `ModelSpec`, and what it calls its tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.model.families.config import Config
from layerswarm.model.families.rope import read_rope, rope_section
from layerswarm.model.spec import Activation, Experts, LayerSpec, ModelSpec, Rope
from layerswarm.protocol.messages import MAX_CONTEXT, MAX_LAYERS

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _activation(config: Config, key: str, default: str) -> Activation:
    return _ACTIVATIONS.get(config.get(key, str, default)) or config.refuse(key, ", ".join(_ACTIVATIONS))


def _layer_count(config: Config, key: str, default: int | None = None) -> int:
    count = config.size(key, default)
    return count if count <= MAX_LAYERS else config.refuse(key, f"at most {MAX_LAYERS}")


def _decoder(config: Config, rope_aliases: dict[str, str] | None = None, **defaults: Any) -> ModelSpec:
    """Read the keys that Llama's relatives share. `defaults` holds a family's values for missing ones."""

    def size(key: str, fallback: int | None = None) -> int:
        return config.size(key, fallback if config.has(key) else defaults.get(key, fallback))

    hidden, heads, context = size("hidden_size"), size("num_attention_heads"), size("max_position_embeddings", 2048)
    head_dim = size("head_dim", hidden // heads)
    theta = config.number("rope_theta", defaults.get("rope_theta", 10_000.0))
    rope = read_rope(config, rope_section(config), head_dim, context, theta, rope_aliases)
    if rope.dims != head_dim and config.get("model_type", str, "") != "phi3":
        raise LocalError("config.json sets partial_rotary_factor, which layerswarm supports only for phi3.")
    if rope.kind == "yarn":  # people add it to a config to lengthen the context, and leave the old limit there
        context = max(context, int(rope.original_context * rope.factor))
    bias = config.flag("attention_bias", defaults.get("attention_bias", False))
    return ModelSpec(
        family=config.get("model_type", str, ""),
        layers=(LayerSpec(rope),) * _layer_count(config, "num_hidden_layers", defaults.get("num_hidden_layers")),
        vocab_size=size("vocab_size"),
        # Past the original context, longrope changes its frequencies, which would make every cached key stale.
        context=min(rope.original_context if rope.kind == "longrope" else context, MAX_CONTEXT),
        hidden_size=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        mlp_width=size("intermediate_size"),
        norm_eps=config.number("rms_norm_eps", defaults.get("rms_norm_eps", 1e-6)),
        tied_head=config.flag("tie_word_embeddings", defaults.get("tie_word_embeddings", False)),
        activation=_activation(config, "hidden_act", "silu"),
        qkv_bias=bias,
        out_bias=bias,
    )


def _windowed(spec: ModelSpec, config: Config, default: int, slides: Callable[[int], bool]) -> ModelSpec:
    """Give a window to the layers that `layer_types` names or, without that key, to those that `slides` picks."""
    key = "sliding_window"
    window = default if not config.has(key) else config.size(key) if config.get(key, int, 0) else 0
    kinds = config.get("layer_types", list[Literal["full_attention", "sliding_attention"]], None)
    if kinds is not None and len(kinds) != spec.layer_count:
        raise LocalError(f"config.json has {len(kinds)} layer_types for {spec.layer_count} layers.")
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else map(slides, range(spec.layer_count))
    layers = (replace(layer, window=window * slid) for layer, slid in zip(spec.layers, sliding, strict=True))
    return replace(spec, layers=tuple(layers))


def _with_experts(spec: ModelSpec, experts: Experts, dense: Iterable[int] = ()) -> ModelSpec:
    if experts.chosen > experts.count:
        raise LocalError(f"config.json chooses {experts.chosen} experts out of {experts.count}.")
    plain = set(dense)
    layers = (layer if index in plain else replace(layer, experts=experts) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def _llama(config: Config) -> ModelSpec:
    config.require("rope_interleaved", False)
    return replace(_decoder(config), mlp_bias=config.flag("mlp_bias", False))


def _mistral(config: Config) -> ModelSpec:
    spec = _decoder(config, num_key_value_heads=8, max_position_embeddings=131_072)
    return _windowed(spec, config, 4096, lambda _: True)


def _mixtral(config: Config) -> ModelSpec:
    spec = _decoder(config, num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=1e6, rms_norm_eps=1e-5)
    experts = Experts(config.size("num_local_experts", 8), config.size("num_experts_per_tok", 2), spec.mlp_width, True)
    return _with_experts(_windowed(spec, config, 0, lambda _: True), experts)


def _qwen(config: Config, first_window: int, **defaults: Any) -> ModelSpec:
    spec = _decoder(config, max_position_embeddings=32_768, **defaults)
    config.pass_over("sliding_window", "layer_types", "max_window_layers")
    if not config.flag("use_sliding_window", False):
        return spec
    return _windowed(spec, config, 4096, lambda index: index >= first_window)


def _qwen2(config: Config) -> ModelSpec:
    config.require("use_mrope", False)
    spec = _qwen(config, config.get("max_window_layers", int, 28), num_key_value_heads=32)
    return replace(spec, qkv_bias=True, out_bias=False)


def _qwen3(config: Config) -> ModelSpec:
    spec = _qwen(config, config.get("max_window_layers", int, 28), num_key_value_heads=32, head_dim=128)
    return replace(spec, qk_norm=True)


def _qwen3_moe(config: Config) -> ModelSpec:
    for key, neutral in (("qkv_bias", False), ("use_qk_norm", True), ("shared_expert_intermediate_size", 0)):
        config.require(key, neutral)
    spec = replace(_qwen(config, 0, num_key_value_heads=4), qk_norm=True)
    experts = Experts(
        count=config.size("num_experts", config.size("num_local_experts", 128)),
        chosen=config.size("num_experts_per_tok", 8),
        width=config.size("moe_intermediate_size", 768),
        renormalised=config.flag("norm_topk_prob", False),
    )
    step = config.size("decoder_sparse_step", 1)
    skipped = [index for index in range(spec.layer_count) if (index + 1) % step]
    return _with_experts(spec, experts, [*config.get("mlp_only_layers", list[int], []), *skipped])


def _gemma3_text(config: Config) -> ModelSpec:
    config.require("attn_logit_softcapping", None)
    config.require("use_bidirectional_attention", False)
    sizes = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "vocab_size": 262_208}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    rest = {"max_position_embeddings": 131_072, "rope_theta": 1e6, "tie_word_embeddings": True}
    period = config.size("sliding_window_pattern", config.size("_sliding_window_pattern", 6))
    spec = _windowed(_decoder(config, None, **sizes, **heads, **rest), config, 4096, lambda n: (n + 1) % period != 0)

    def rope(layer_type: str, theta: float) -> Rope:
        by_type = config.section("rope_parameters")
        shared = layer_type == "full_attention" and not by_type.has(layer_type)
        section = rope_section(config) if shared else by_type.section(layer_type)
        return read_rope(config, section, spec.head_dim, spec.context, theta)

    far = rope("full_attention", config.number("rope_theta", 1e6))
    near = rope("sliding_attention", config.number("rope_local_base_freq", 10_000.0))
    return replace(
        spec,
        family="gemma3_text",
        layers=tuple(replace(layer, rope=near if layer.window else far) for layer in spec.layers),
        activation=_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        score_divisor_squared=config.number("query_pre_attn_scalar", 256.0),
        logit_cap=config.get("final_logit_softcapping", float, 0.0),
        norm_offset=1.0,
        qk_norm=True,
        output_norms=True,
        scaled_embedding=True,
    )


def _gemma3(config: Config) -> ModelSpec:
    config.pass_over("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")
    spec = _gemma3_text(config.section("text_config"))
    return replace(spec, tied_head=config.flag("tie_word_embeddings", spec.tied_head))


def _phi3(config: Config) -> ModelSpec:
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        config.require(key, False)
    for key in ("full_attn_mod", "interpolate_factor"):
        config.require(key, 1)
    spec = _decoder(config, {"su": "longrope", "yarn": "longrope"}, max_position_embeddings=4096, rms_norm_eps=1e-5)
    return _windowed(spec, config, 0, lambda _: True)


def _gpt_oss(config: Config) -> ModelSpec:
    if not config.get("rope_scaling", Any, None) and not config.get("rope_parameters", Any, None):
        raise LocalError("config.json lacks rope_parameters.")
    config.require("swiglu_limit", 7.0)
    config.require("swiglu_alpha", 1.702)
    config.pass_over("experts_per_token", "initial_context_length")  # repeat other keys
    heads = {"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
    spec = _decoder(config, None, **heads, max_position_embeddings=131_072, rope_theta=150_000.0, rms_norm_eps=1e-5)
    quantization = config.section("quantization_config")
    quantization.pass_over("modules_to_not_convert", "dequantize")
    experts = Experts(
        count=config.size("num_local_experts", 128),
        chosen=config.size("num_experts_per_tok", 4),
        width=spec.mlp_width,
        renormalised=True,  # a softmax over the chosen few is the same thing
        mxfp4=quantization.get("quant_method", str, None) == "mxfp4",
    )
    spec = _with_experts(_windowed(spec, config, 128, lambda index: index % 2 == 0), experts)
    return replace(spec, activation="clamped_swiglu", mlp_bias=True, sinks=True)


def _gpt2(config: Config) -> ModelSpec:
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config.pass_over("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens")
    config.require("n_special", 0)
    hidden, heads = config.size("n_embd", 768), config.size("n_head", 12)
    return ModelSpec(
        family="gpt2",
        layers=(LayerSpec(rope=None),) * _layer_count(config, "n_layer", 12),
        vocab_size=config.size("vocab_size", 50_257),
        context=config.size("n_positions", 1024),
        hidden_size=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        mlp_width=config.size("n_inner", 4 * hidden),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=config.flag("tie_word_embeddings", True),
        activation=_activation(config, "activation_function", "gelu_new"),
        gated=False,
        score_divisor_squared=None if config.flag("scale_attn_weights", True) else 1.0,
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


# A role's tensors, whose rows are stacked in this order. `{e}` stands for an expert's number.
_LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "head": "lm_head",
    "layer": "layers",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "sinks": "self_attn.sinks",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
    "router": "mlp.gate",
    "experts_up": "mlp.experts.{e}.gate_proj mlp.experts.{e}.up_proj",
    "experts_down": "mlp.experts.{e}.down_proj",
}
_MIXTRAL_NAMES = {
    "router": "block_sparse_moe.gate",
    "experts_up": "block_sparse_moe.experts.{e}.w1 block_sparse_moe.experts.{e}.w3",
    "experts_down": "block_sparse_moe.experts.{e}.w2",
}
_GEMMA_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_GPT_OSS_NAMES = {
    "router": "mlp.router",
    "experts_up": "mlp.experts.gate_up_proj",
    "experts_down": "mlp.experts.down_proj",
}
_GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "final_norm": "ln_f",
    "layer": "h",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


@dataclass(frozen=True)
class Family:
    read: Callable[[Config], ModelSpec]
    renamed: Mapping[str, str] = field(default_factory=dict)  # where its tensor names differ from Llama's
    transposed: bool = False  # a layer's matrices are stored [in, out]

    def names(self, role: str) -> list[str]:
        return (self.renamed.get(role) or _LLAMA_NAMES[role]).split()


FAMILIES = {
    "llama": Family(_llama),
    "mistral": Family(_mistral),
    "mixtral": Family(_mixtral, _MIXTRAL_NAMES),
    "qwen2": Family(_qwen2),
    "qwen3": Family(_qwen3),
    "qwen3_moe": Family(_qwen3_moe),
    "gemma3_text": Family(_gemma3_text, _GEMMA_NAMES),
    "gemma3": Family(_gemma3, _GEMMA_NAMES),
    "phi3": Family(_phi3, {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}),
    "gpt_oss": Family(_gpt_oss, _GPT_OSS_NAMES),
    "gpt2": Family(_gpt2, _GPT2_NAMES, transposed=True),
}

# Keys that concern training, bookkeeping or other programs.
_HARMLESS_KEYS = frozenset(
    {"architectures", "auto_map", "cache_implementation", "dtype", "initializer_range", "is_llama_config"}
    | {"id2label", "label2id", "transformers_weights"}
    | {"model_type", "output_router_logits", "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise"}
    | {"task_specific_params", "torch_dtype", "transformers.js_config", "transformers_version", "use_cache"}
)


def _is_harmless(key: str) -> bool:
    name = key.removeprefix("text_config.")
    patterned = name.startswith(("_", "summary_", "unsloth_")) or name.endswith(("_token_id", "dropout", "_pdrop"))
    return patterned or name in _HARMLESS_KEYS


def read_spec(values: Mapping[str, Any]) -> tuple[ModelSpec, list[str]]:
    """Return the spec that a `config.json` describes, and its keys whose meaning we do not know."""
    config = Config(values)
    family = FAMILIES.get(config.get("model_type", str, "")) or config.refuse("model_type", ", ".join(FAMILIES))
    spec = family.read(config)
    if values.get("quantization_config") and not any(layer.experts and layer.experts.mxfp4 for layer in spec.layers):
        method = config.section("quantization_config").get("quant_method", str, "an unnamed method")
        raise LocalError(
            f"This checkpoint is already quantized with {method!r}, which layerswarm cannot read. "
            "Use the unquantized model, with --precision int8 or int4 to save memory."
        )
    if spec.heads % spec.kv_heads or not spec.head_dim:
        raise LocalError(f"config.json has {spec.heads} attention heads, which do not fit its other sizes.")
    return spec, [key for key in config.unread_keys() if not _is_harmless(key)]
