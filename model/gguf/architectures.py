"""The GGUF architectures that layerswarm runs, and the spec that a file's header describes."""

import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from layerswarm.common.errors import LocalError, printable
from layerswarm.model.block_types import TYPES_BY_NAME
from layerswarm.model.families import registry
from layerswarm.model.families.config import warn_of_unknown_keys
from layerswarm.model.families.long_context import with_long_context
from layerswarm.model.gguf import configs
from layerswarm.model.gguf.header import Header
from layerswarm.model.gguf.hyperparameters import Hyperparameters, ReadTensor
from layerswarm.model.gguf.ngrams import with_ngrams
from layerswarm.model.gguf.parts import layer_prefix
from layerswarm.model.layout import Part, layer_unit, parts_of, table_units, units_for
from layerswarm.model.spec import Gguf, LayerSpec, ModelSpec, Rope, StoredTensor

ARCHITECTURES: dict[str, Callable[[Hyperparameters], configs.Values]] = {
    "llama": configs.llama,
    "mistral3": configs.mistral3,
    "smollm3": configs.smollm3,
    "qwen2": configs.qwen2,
    "qwen3": configs.qwen3,
    "qwen3moe": configs.qwen3moe,
    "qwen35": configs.qwen35,
    "qwen35moe": configs.qwen35moe,
    "qwen3next": configs.qwen3next,
    "qwen4exp": configs.qwen4exp,
    "gemma3": configs.gemma3,
    "gemma4": configs.gemma4,
    "glm4moe": configs.glm4moe,
    "minimax-m2": configs.minimax_m2,
    "deepseek2": configs.deepseek2,
    "deepseek32": configs.deepseek32,
    "glm-dsa": configs.glm_dsa,
    "phi3": configs.phi3,
    "gpt-oss": configs.gpt_oss,
    "gpt2": configs.gpt2,
}
# They repeat other keys, or do not bear on text.
_HARMLESS_KEYS = ("vocab_size", "rope.scaling.finetuned", "rope.dimension_sections", "pooling_type")
# Each head and expert is a piece of its own, so these are limited before any parts are made.
_REPEAT_KEYS = ("attention.head_count", "attention.head_count_kv", "expert_count", "ssm.group_count")


def read_spec(header: Header, read_tensor: ReadTensor, is_long: bool = False) -> ModelSpec:
    """`header` has the tensors of all splits. `read_tensor` is asked only for RoPE's factors."""
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise LocalError(
            f"The GGUF file's architecture is '{printable(str(architecture), 80)}', but layerswarm supports "
            f"{', '.join(ARCHITECTURES)}. Choose another model."
        )
    if "prism.hadamard.version" in header.metadata:
        raise LocalError("The GGUF file's weights are stored rotated, which layerswarm cannot undo. Use another file.")
    keys = Hyperparameters(header, architecture, read_tensor)
    keys.require("attention.causal", True)
    keys.pass_over(*_HARMLESS_KEYS)
    for key in _REPEAT_KEYS:
        keys.limit(key, registry.MAX_REPEATS)
    spec = _as_converted(_read_config(ARCHITECTURES[architecture](keys), is_long), architecture, keys)
    spec = _with_tensors(with_ngrams(spec, keys) if spec.streams else spec, architecture, keys)
    _check_tensors(spec)
    warn_of_unknown_keys("The GGUF file", keys.unread_keys())
    return spec


def _read_config(config: configs.Values, is_long: bool) -> ModelSpec:
    try:
        spec, _ = registry.read_spec(config)
        return with_long_context(spec, config) if is_long else spec
    except LocalError as error:
        raise LocalError(str(error).replace("config.json", "The GGUF file")) from None


def _as_converted(spec: ModelSpec, architecture: str, keys: Hyperparameters) -> ModelSpec:
    """Make the changes that no config can express. The converter has added the norms' offset to their weights."""
    has_divisors = "rope_freqs.weight" in keys.tensors and architecture != "gemma4"
    changed = {}
    for layer in set(spec.layers):
        rope = _divided(layer.rope, keys) if layer.rope and has_divisors else layer.rope
        net = replace(layer.delta_net, tiled_heads=architecture != "qwen3next") if layer.delta_net else None
        changed[layer] = replace(layer, rope=rope, delta_net=net)
    layers = tuple(changed[layer] for layer in spec.layers)
    return replace(spec, layers=layers, norm_offset=0.0, out_bias=keys.in_layers("attn_output.bias"))


def _divided(rope: Rope, keys: Hyperparameters) -> Rope:
    """Llama 3's RoPE is stored only as a divisor for each frequency, which is how `longrope` is described too."""
    if rope.kind not in ("default", "linear"):
        raise LocalError(f"The GGUF file has both rope_freqs.weight and {rope.kind} scaling, which do not go together.")
    divisors = tuple(rope.factor * each for each in keys.factors("rope_freqs.weight", rope.dims // 2))
    return Rope(rope.theta, rope.dims, kind="longrope", divisors=divisors, attention_factor=1.0)


def _with_tensors(spec: ModelSpec, architecture: str, keys: Hyperparameters) -> ModelSpec:
    """Give each layer its tensors, but for those of layers that are left out and those that the spec now stands for."""
    by_layer: dict[str, list[StoredTensor]] = {layer_prefix(index): [] for index in range(keys.block_count)}
    outer = []
    for name, span in sorted(keys.tensors.items()):
        prefix = "".join(re.findall(r"^blk\.\d+\.", name))
        if prefix in by_layer:
            by_layer[prefix].append(StoredTensor(name.removeprefix(prefix), span.dtype, span.shape))
        elif name not in keys.used_tensors:
            outer.append(StoredTensor(name, span.dtype, span.shape))
    layers = (_holding(layer, by_layer[layer_prefix(index)]) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers), gguf=Gguf(architecture, tuple(outer)))


def _holding(layer: LayerSpec, tensors: Sequence[StoredTensor]) -> LayerSpec:
    """Some files repeat an indexer's tensors in the layers that share it."""
    if layer.indexer and layer.indexer.is_shared:
        tensors = [tensor for tensor in tensors if not tensor.name.startswith("indexer.")]
    return replace(layer, tensors=tuple(tensors))


def _check_tensors(spec: ModelSpec) -> None:
    """Refuse a file that lacks a tensor of the model, or has one that the model would run without."""
    assert spec.gguf is not None
    count = spec.layer_count
    outer_units = units_for(spec, (0, 0)) + units_for(spec, (count, count)) + table_units(spec, (0, count))[:1]
    _check_unit("", spec.gguf.tensors, [part for unit in outer_units for part in parts_of(spec, unit)])
    for layer in dict.fromkeys(spec.layers):
        index = spec.layers.index(layer)
        _check_unit(layer_prefix(index), layer.tensors, parts_of(spec, layer_unit(index)))


def _check_unit(prefix: str, tensors: Sequence[StoredTensor], parts: Sequence[Part]) -> None:
    stored = {prefix + tensor.name: tensor for tensor in tensors}
    needed = {piece.tensor: (piece.shape, part.kind) for part in parts for piece in part.copies[0]}
    for name, (shape, kind) in needed.items():
        tensor = stored.get(name)
        if tensor is None:
            raise LocalError(f"The GGUF file has no tensor {name}, which its model needs.")
        if _without_ones(tensor.shape) != _without_ones(shape):
            raise LocalError(
                f"The GGUF file has {name} in shape {list(tensor.shape)}, but its keys imply {list(shape)}."
            )
        block = TYPES_BY_NAME[tensor.type]
        if block.format is None or (kind == "vector" and block.values > 1):
            raise LocalError(f"The GGUF file stores {name} as {tensor.type}, which layerswarm cannot read there.")
    unused = sorted(stored.keys() - needed.keys())
    if unused:
        raise LocalError(
            f"The GGUF file has the tensor {printable(unused[0], 80)}, which layerswarm would not apply, "
            "so its answers would be wrong. Choose another model."
        )


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
