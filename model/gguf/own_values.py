"""Serving a GGUF file with its own values, which is what a node does when it is given no precision.

The offer's precision is then only a rank, and its backend has a suffix. So a node that has requantized the same file
to that precision has other numerics, also to peers that know nothing of GGUF.
"""

import math
from collections import Counter

from msgspec.structs import replace

from layerswarm.common.units import Range, format_ranges, format_size
from layerswarm.model.block_types import TYPES_BY_NAME
from layerswarm.model.gguf.parts import TABLE_TENSOR
from layerswarm.model.spec import ModelSpec, StoredTensor
from layerswarm.protocol.messages import Offer, Precision, Share

BACKEND_SUFFIX = "+gguf"
CACHE_LABEL = "gguf"  # in place of the precision, for the folder of packed layers

_RANKS: tuple[tuple[int, Precision], ...] = ((16, "bf16"), (8, "int8"), (0, "int4"))  # by the least bits a weight


def as_served(spec: ModelSpec, precision: Precision | None) -> tuple[ModelSpec, Precision | None]:
    """Return the spec and precision for a node that was asked for this one. Only a GGUF without one changes."""
    if spec.gguf is None or precision is not None:
        return spec, precision
    bits = bits_per_weight(spec)
    rank = next(rank for least_bits, rank in _RANKS if bits >= least_bits)
    return replace(spec, gguf=replace(spec.gguf, own_values=True)), rank


def has_own_values(spec: ModelSpec) -> bool:
    return spec.gguf is not None and spec.gguf.own_values


def offered_backend(spec: ModelSpec, backend: str) -> str:
    return backend + BACKEND_SUFFIX if has_own_values(spec) else backend


def offers_own_values(offer: Offer) -> bool:
    """A node that is still loading has no backend yet, and its suffix stands alone."""
    return offer.backend.endswith(BACKEND_SUFFIX)


def format_precision(offer: Offer) -> str:
    return f"{offer.precision} (the file's own values)" if offers_own_values(offer) else offer.precision


def format_share(share: Share, offer: Offer) -> str:
    """Name layers that the node of this offer is going to hold."""
    terms = "with the file's own values" if offers_own_values(offer) else f"at {share.precision}"
    return f"{format_ranges((share.start, share.stop))} {terms}"


def stored_tensors(spec: ModelSpec, layers: Range) -> list[StoredTensor]:
    """Return the tensors of the file that a node with these layers holds in memory."""
    assert spec.gguf is not None
    start, stop = layers
    is_last = stop == spec.layer_count
    tensors = [tensor for layer in spec.layers[start:stop] for tensor in layer.tensors]
    for tensor in (each for each in spec.gguf.tensors if each.name != TABLE_TENSOR):
        is_head = tensor.name.startswith("output")
        is_tied = spec.tied_head and tensor.name.startswith("token_embd")
        if (start == 0 and not is_head) or (is_last and (is_head or is_tied)):
            tensors.append(tensor)
    return tensors


def _size_bytes(tensor: StoredTensor) -> int:
    return TYPES_BY_NAME[tensor.type].row_bytes(math.prod(tensor.shape))


def stored_bytes(spec: ModelSpec, layers: Range) -> int:
    """Return what a node with these layers reads of the file, with a table that it keeps on disk."""
    assert spec.gguf is not None
    tensors = stored_tensors(spec, layers)
    if any(layer.ngrams for layer in spec.layers[layers[0] : layers[1]]):
        tensors += [tensor for tensor in spec.gguf.tensors if tensor.name == TABLE_TENSOR]
    return sum(map(_size_bytes, tensors))


def bits_per_weight(spec: ModelSpec) -> float:
    tensors = stored_tensors(spec, (0, spec.layer_count))
    return 8 * sum(map(_size_bytes, tensors)) / sum(math.prod(tensor.shape) for tensor in tensors)


def _bytes_by_type(spec: ModelSpec, layers: Range) -> Counter[str]:
    sizes = Counter[str]()
    for tensor in stored_tensors(spec, layers):
        if len(tensor.shape) > 1 and not tensor.name.endswith(".bias"):
            sizes[tensor.type] += _size_bytes(tensor)
    return sizes


def format_terms(spec: ModelSpec, precision: Precision) -> str:
    """Say how weights are held. Of a file's types, the one with the most bytes comes first."""
    if not has_own_values(spec):
        return f"at {precision}"
    types = ", ".join(name for name, _ in _bytes_by_type(spec, (0, spec.layer_count)).most_common())
    return f"with the file's own values ({types}; {bits_per_weight(spec):.1f} bits a weight)"


def explain_widening(spec: ModelSpec, layers: Range) -> str:
    """Say what it costs to hold types that have no format of their size, if these layers have any."""
    if not has_own_values(spec):
        return ""
    sizes = _bytes_by_type(spec, layers)
    widened = sorted(name for name in sizes if TYPES_BY_NAME[name].is_widened)
    if not widened:
        return ""
    stored = sum(sizes[name] for name in widened)
    held = int(sum(sizes[name] * TYPES_BY_NAME[name].growth for name in widened))
    return (
        f"The tensors in {', '.join(widened)} are held in wider formats. No value changes, "
        f"but they take {format_size(held)} of memory instead of the file's {format_size(stored)}."
    )
