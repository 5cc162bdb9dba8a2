"""How a node divides its memory: the process itself, the weights, and the rest for sessions."""

from dataclasses import dataclass

from layerswarm.common.errors import LocalError
from layerswarm.common.units import Range, format_ranges, format_size
from layerswarm.engine.devices.selection import Device
from layerswarm.model.formats import (
    PAGE_TOKENS,
    TORCH_QUERY_TOKENS,
    dtype_for,
    kv_token_bytes,
    round_up,
    unit_bytes,
)
from layerswarm.model.layout import layer_unit, units_for
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Footprint, Precision
from layerswarm.protocol.tensors import VALUE_BYTES

PROCESS_BYTES = 230_000_000  # Python, the libraries, the compiled kernels and the links' buffers
LAN_BYTES = 15_000_000  # for mDNS and UPnP: their libraries, and what they hear
TORCH_BYTES = 300_000_000
GPU_BYTES = 700_000_000  # for its context, its graphs, and what its allocator cannot use
DEFAULT_STREAMS = 16  # without --memory, room for at most this many streams of full length
_BOOKKEEPING_BYTES = 384  # for each position: its id, its hashes, and Python's share of its row
_PASS_TOKENS, _HEAD_TOKENS = 96, 32


@dataclass(frozen=True)
class Budget:
    weight_bytes: int
    working_bytes: int
    cache_bytes: int
    context: int  # the longest stream that fits

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.cache_bytes


def session_bytes(spec: ModelSpec, layers: Range, precision: Precision, tokens: int) -> int:
    """Return what a hop holds for a stream: keys and values, and each position's input or output."""
    row_bytes = spec.hidden_size * VALUE_BYTES[dtype_for(precision)]
    token_bytes = (layers[1] - layers[0]) * kv_token_bytes(spec, precision) + row_bytes + _BOOKKEEPING_BYTES
    return round_up(tokens, PAGE_TOKENS) * token_bytes


def working_bytes(spec: ModelSpec, uses_torch: bool) -> int:
    mixtures = {layer.experts for layer in spec.layers}
    mlps = [(each.chosen, each.width) if each else (1, spec.mlp_width) for each in mixtures]
    row = 14 * spec.hidden_size + 5 * spec.heads * spec.head_dim
    row += sum(fanout * (4 * width + 3 * spec.hidden_size) for fanout, width in mlps)
    scratch = 4 * (_PASS_TOKENS * row + _HEAD_TOKENS * spec.vocab_size)
    return PROCESS_BYTES + scratch + (TORCH_BYTES + scratch) * uses_torch


def _fixed_bytes(spec: ModelSpec, uses_torch: bool, uses_lan: bool, device: Device) -> int:
    if device.is_card:
        return working_bytes(spec, uses_torch) - PROCESS_BYTES - TORCH_BYTES + GPU_BYTES
    return working_bytes(spec, uses_torch) + LAN_BYTES * uses_lan + GPU_BYTES * (not device.is_cpu)


def _units(spec: ModelSpec, layers: Range, device: Device) -> list[str]:
    """A card holds the embedding only if it is the head too."""
    is_head = spec.tied_head and layers[1] == spec.layer_count
    on_disk = ["positions", *["embedding"] * (not is_head)] if device.is_card else []
    return [unit for unit in units_for(spec, layers) if unit not in on_disk]


def _torch_token_bytes(spec: ModelSpec) -> int:
    """For each token of a stream, torch holds a few copies of its scores, and of one layer's keys and values."""
    return 16 * (TORCH_QUERY_TOKENS * spec.heads + 2 * spec.kv_heads * spec.head_dim)


def footprint(
    spec: ModelSpec,
    precision: Precision,
    uses_torch: bool,
    context: int,
    uses_lan: bool = False,
    device: Device = Device(),
) -> Footprint:
    """Return the least that `plan_memory` needs, with every layer counted as the largest."""
    count, tokens = spec.layer_count, round_up(context, PAGE_TOKENS)
    kinds = {layer: index for index, layer in enumerate(spec.layers)}
    layer = max(unit_bytes(spec, layer_unit(index), precision) for index in kinds.values())
    first, last = set(_units(spec, (0, 0), device)), set(_units(spec, (count, count), device))
    ends = [sum(unit_bytes(spec, unit, precision) for unit in units) for units in (first, last, first & last)]
    base = _fixed_bytes(spec, uses_torch, uses_lan, device) + session_bytes(spec, (0, 0), precision, tokens)
    base += tokens * _torch_token_bytes(spec) * (uses_torch and device.backend != "triton")
    return Footprint(base, layer + tokens * kv_token_bytes(spec, precision), *ends)


def check_context(spec: ModelSpec, context: int | None) -> None:
    if context is not None and context > spec.context:
        raise LocalError(f"--context {context} is more than the model's limit of {spec.context} tokens.")


def plan_memory(
    spec: ModelSpec,
    layers: Range,
    precision: Precision,
    *,
    uses_torch: bool,
    limit_bytes: int | None,
    free_bytes: int,
    context: int | None,
    uses_lan: bool = False,
    device: Device = Device(),
    is_limit_chosen: bool = True,
    advice: str = "",
) -> Budget:
    check_context(spec, context)
    weights = sum(unit_bytes(spec, unit, precision) for unit in _units(spec, layers, device))
    working = _fixed_bytes(spec, uses_torch, uses_lan, device)
    longest = context or spec.context
    token_bytes = _torch_token_bytes(spec) * (uses_torch and device.backend != "triton")
    page_bytes = session_bytes(spec, layers, precision, PAGE_TOKENS) + PAGE_TOKENS * token_bytes
    least = round_up(context or 1, PAGE_TOKENS) // PAGE_TOKENS * page_bytes
    room = (free_bytes if limit_bytes is None else limit_bytes) - weights - working
    if room < least:
        have = f"only {format_size(free_bytes)} is free" if limit_bytes is None else "--memory allows less"
        remedies = (
            "fewer layers" + ", a lower --precision" * (precision != "int4") + ", a shorter --context" * bool(context)
        )
        raise LocalError(
            f"Layers {format_ranges(layers)} at {precision} need at least "
            f"{round_up(weights + working + least, 10**6) // 10**6}MB of memory, and {have}. "
            f"Choose {remedies} or a higher --memory.{advice}"
        )
    if limit_bytes is None:
        room = max(least, room * 9 // 10 if device.is_card else room // 2)
    longest = min(longest, room // page_bytes * PAGE_TOKENS)
    working += (attention_bytes := round_up(longest, PAGE_TOKENS) * token_bytes)
    room, one_stream = room - attention_bytes, session_bytes(spec, layers, precision, longest)
    if limit_bytes is None or not is_limit_chosen:
        room = min(room, DEFAULT_STREAMS * one_stream)
    return Budget(weights, working, room, longest)
