"""The decoder that Llama's relatives share, and what they add to it: sliding windows and experts."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.model.families.config import Config
from layerswarm.model.families.rope import read_rope, rope_section
from layerswarm.model.spec import Activation, Experts, LayerSpec, ModelSpec
from layerswarm.protocol.messages import MAX_CONTEXT, MAX_LAYERS

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MULTIMODAL_KEYS = (
    "audio_config",
    "language_model_only",
    "mm_tokens_per_image",
    "multimodal_projector_bias",
    "projector_hidden_act",
    "spatial_merge_size",
    "vision_config",
    "vision_feature_layer",
    "vision_soft_tokens_per_image",
)


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.get(key, str, default)
    if name not in _ACTIVATIONS:
        config.refuse(key, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def read_layer_count(config: Config, key: str, default: int | None = None) -> int:
    count = config.size(key, default)
    if count > MAX_LAYERS:
        config.refuse(key, f"at most {MAX_LAYERS}")
    return count


def read_decoder(config: Config, rope_aliases: dict[str, str] | None = None, **defaults: Any) -> ModelSpec:
    """Read the keys that Llama's relatives share. `defaults` holds a family's values for missing ones.

    Only a family with a default for `partial_rotary_factor` may rotate less than a whole head.
    """

    def size(key: str, fallback: int | None = None) -> int:
        return config.size(key, fallback if config.has(key) else defaults.get(key, fallback))

    hidden = size("hidden_size")
    heads = size("num_attention_heads")
    context = size("max_position_embeddings", 2048)
    head_dim = size("head_dim", hidden // heads)
    theta = config.number("rope_theta", defaults.get("rope_theta", 10_000.0))
    rotated_share = defaults.get("partial_rotary_factor", 1.0)
    rope = read_rope(config, rope_section(config), head_dim, context, theta, rope_aliases, rotated_share)
    if rope.dims != head_dim and "partial_rotary_factor" not in defaults:
        raise LocalError("config.json sets partial_rotary_factor, which models of this family do not have.")
    if rope.kind == "yarn":  # people add it to a config to lengthen the context, and leave the old limit there
        context = max(context, int(rope.original_context * rope.factor))
    bias = config.flag("attention_bias", defaults.get("attention_bias", False))
    layer_count = read_layer_count(config, "num_hidden_layers", defaults.get("num_hidden_layers"))
    if rope.kind == "longrope":  # past the original context its frequencies change, which makes every cached key stale
        context = rope.original_context
    return ModelSpec(
        family=config.get("model_type", str, ""),
        layers=(LayerSpec(rope),) * layer_count,
        vocab_size=size("vocab_size"),
        context=min(context, MAX_CONTEXT),
        hidden_size=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        mlp_width=size("intermediate_size"),
        norm_eps=config.number("rms_norm_eps", defaults.get("rms_norm_eps", 1e-6)),
        tied_head=config.flag("tie_word_embeddings", defaults.get("tie_word_embeddings", False)),
        activation=read_activation(config, "hidden_act", "silu"),
        qkv_bias=bias,
        out_bias=bias,
    )


def read_by_layer(config: Config, key: str, kind: Any, layer_count: int) -> list[Any] | None:
    """Read a list that has one item for each layer."""
    items: list[Any] | None = config.get(key, list[kind], None)
    if items is not None and len(items) != layer_count:
        raise LocalError(f"config.json has {len(items)} {key} for {layer_count} layers.")
    return items


def wrapped(read_text: Callable[[Config], ModelSpec]) -> Callable[[Config], ModelSpec]:
    """Return a reader for the text model of a checkpoint that also takes images or sound."""

    def read(config: Config) -> ModelSpec:
        config.pass_over(*_MULTIMODAL_KEYS)
        spec = read_text(config.section("text_config"))
        return replace(spec, tied_head=config.flag("tie_word_embeddings", spec.tied_head))

    return read


def with_windows(
    spec: ModelSpec, config: Config, default_window: int, slides: Callable[[int], bool] = lambda index: True
) -> ModelSpec:
    """Give a window to the layers that `layer_types` names or, without that key, to those that `slides` picks."""
    window = _read_window(config, default_window)
    kinds = read_by_layer(config, "layer_types", Literal["full_attention", "sliding_attention"], spec.layer_count)
    layers = []
    for index, layer in enumerate(spec.layers):
        is_sliding = kinds[index] == "sliding_attention" if kinds else slides(index)
        layers.append(replace(layer, window=window if is_sliding else 0))
    return replace(spec, layers=tuple(layers))


def _read_window(config: Config, default: int) -> int:
    """Only a missing key means the default. Null and 0 mean no window."""
    if not config.has("sliding_window"):
        return default
    if not config.get("sliding_window", int, 0):
        return 0
    return config.size("sliding_window")


def with_experts(spec: ModelSpec, experts: Experts, dense: Iterable[int] = ()) -> ModelSpec:
    """Put experts in place of the MLP, except in the layers whose indices are in `dense`."""
    if experts.chosen > experts.count:
        raise LocalError(f"config.json chooses {experts.chosen} experts out of {experts.count}.")
    plain = set(dense)
    layers = (layer if index in plain else replace(layer, experts=experts) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))
