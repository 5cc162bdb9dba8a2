"""How a node divides its memory: the process itself, the weights, and the rest for sessions."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from layerswarm.common.errors import LocalError
from layerswarm.common.units import Range, format_ranges, format_size
from layerswarm.engine.devices import heap_sizes
from layerswarm.engine.devices.selection import Device
from layerswarm.model.families.long_context import suggest_long_context
from layerswarm.model.formats import (
    PAGE_TOKENS,
    TORCH_QUERY_TOKENS,
    dtype_for,
    round_up,
    routed_bytes,
    state_bytes,
    unit_bytes,
)
from layerswarm.model.gguf.own_values import format_terms
from layerswarm.model.layout import layer_unit, units_for
from layerswarm.model.spec import ModelSpec
from layerswarm.node.placement.scratch import scratch_bytes
from layerswarm.protocol.messages import MAX_LAYER_SIZES, MAX_SIZED_LAYERS, Footprint, LayerSizes, Precision
from layerswarm.protocol.tensors import VALUE_BYTES

PROCESS_BYTES = 230_000_000  # Python, the libraries, the compiled kernels and the links' buffers
LAN_BYTES = 15_000_000  # for mDNS and UPnP: their libraries, and what they hear
TORCH_BYTES = 300_000_000
GPU_BYTES = 700_000_000  # for its context, its graphs, and what its allocator cannot use
DEFAULT_STREAMS = 16  # without --memory, room for at most this many streams of full length
_BOOKKEEPING_BYTES = 384  # for each position: its id, its hashes, and Python's share of its row


@dataclass(frozen=True)
class Budget:
    """A node's memory, as it is divided for one range of layers."""

    weight_bytes: int
    working_bytes: int
    cache_bytes: int
    context: int  # the longest stream that fits
    cpu_experts: frozenset[int] = frozenset()  # the layers whose experts a GPU leaves to the CPU
    host_bytes: int = 0  # of main memory, if those lie there and the rest is a card's

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.cache_bytes


def session_bytes(spec: ModelSpec, layers: Range, precision: Precision, tokens: int) -> int:
    """Return the most that a hop holds for a stream: its layers' state, and each position's input or output."""
    row_bytes = spec.residual_size * VALUE_BYTES[dtype_for(precision)]
    rows_bytes = round_up(tokens, PAGE_TOKENS) * (row_bytes + _BOOKKEEPING_BYTES)
    return state_bytes(spec, layers, precision, tokens) + rows_bytes


def working_bytes(spec: ModelSpec, uses_torch: bool) -> int:
    if uses_torch:
        return PROCESS_BYTES + TORCH_BYTES + 2 * scratch_bytes(spec)
    return PROCESS_BYTES + scratch_bytes(spec)


def _fixed_bytes(spec: ModelSpec, uses_torch: bool, uses_lan: bool, device: Device) -> int:
    if device.is_cpu:
        return working_bytes(spec, uses_torch) + LAN_BYTES * uses_lan
    gpu_bytes = GPU_BYTES + 2 * scratch_bytes(spec)
    if device.is_card:
        return gpu_bytes
    return gpu_bytes + PROCESS_BYTES + TORCH_BYTES * uses_torch + LAN_BYTES * uses_lan


def _units(spec: ModelSpec, layers: Range, device: Device) -> set[str]:
    """A card holds the embedding only if it is the head too."""
    units = set(units_for(spec, layers))
    if device.is_card:
        units.discard("positions")
        is_head = spec.tied_head and layers[1] == spec.layer_count
        if not is_head:
            units.discard("embedding")
    return units


def _units_bytes(spec: ModelSpec, units: Iterable[str], precision: Precision) -> int:
    return sum(unit_bytes(spec, unit, precision) for unit in units)


def _attention_bytes(spec: ModelSpec, tokens: int, uses_torch: bool, device: Device) -> int:
    """For each token that a layer sees, torch holds a few copies of its scores, and of its keys and values."""
    if not uses_torch or device.backend == "triton":
        return 0
    most_bytes = 0
    for kind in {layer.state_kind for layer in spec.layers if not layer.delta_net}:
        heads = spec.kv_heads_of(kind)
        token_bytes = 16 * (TORCH_QUERY_TOKENS * spec.heads + 2 * heads.count * heads.size)
        seen = min(tokens, kind.window + 2 * PAGE_TOKENS) if kind.window else tokens
        most_bytes = max(most_bytes, round_up(seen, PAGE_TOKENS) * token_bytes)
    return most_bytes


def _layer_states(spec: ModelSpec, layers: Range, precision: Precision, tokens: int) -> list[int]:
    return [state_bytes(spec, (index, index + 1), precision, tokens) for index in range(*layers)]


def _within_heaps(room_bytes: int, states: Sequence[int], stream_bytes: int) -> tuple[int, int]:
    """Divide room into cache and what wgpu's heaps take beyond it. `states` are one stream's, layer by layer."""

    def excess_bytes(cache_bytes: int) -> int:
        return heap_sizes.excess_bytes([state * cache_bytes // stream_bytes for state in states])

    cache_bytes = room_bytes
    while cache_bytes > stream_bytes and cache_bytes + excess_bytes(cache_bytes) > room_bytes:
        cache_bytes = max(stream_bytes, cache_bytes * 99 // 100)
    return cache_bytes, excess_bytes(cache_bytes)


def layer_sizes(base_bytes: int, sizes: Sequence[int]) -> LayerSizes:
    """If there are too many different sizes, as in some GGUF files, round up those that are closest to the next."""
    distinct = sorted(set(sizes))
    while len(distinct) > MAX_LAYER_SIZES:
        steps = [larger - smaller for smaller, larger in itertools.pairwise(distinct)]
        del distinct[steps.index(min(steps))]
    return LayerSizes(base_bytes, tuple(distinct), bytes(bisect.bisect_left(distinct, size) for size in sizes))


def _further_layer_bytes(sizes: Sequence[int]) -> int:
    """Return the least size for each layer beyond one, with which the largest size covers every run of layers."""
    least = min(sizes)
    largest = max(sizes)
    if least == largest:
        return least
    ends = [0, *itertools.accumulate(sizes)]
    for start in range(len(sizes)):
        for stop in range(start + 2, len(sizes) + 1):
            rest_bytes = ends[stop] - ends[start] - largest
            least = max(least, math.ceil(rest_bytes / (stop - start - 1)))
    return least


def footprint(
    spec: ModelSpec,
    precision: Precision,
    uses_torch: bool,
    context: int,
    uses_lan: bool = False,
    device: Device = Device(),
    *,
    with_experts: bool = True,
) -> Footprint:
    """Return what is enough for `plan_memory`, whichever layers a node takes.

    `by_layer` has each layer's own weights and state. For peers that do not read it, `layer_bytes` is one size for all
    layers, with the weights of the largest. Their states differ far more: the base holds the excess of one layer with
    full attention over what the pattern of layers lets a further one take.
    """
    count = spec.layer_count
    weights = [unit_bytes(spec, layer_unit(index), precision) for index in range(count)]
    if not with_experts:
        weights = [size - routed_bytes(spec, layer_unit(index), precision) for index, size in enumerate(weights)]
    states = _layer_states(spec, (0, count), precision, context)
    base_bytes = _fixed_bytes(spec, uses_torch, uses_lan, device)
    if device.backend == "wgpu":
        base_bytes += heap_sizes.moving_bytes(states)
        states = list(map(heap_sizes.grown_bytes, states))
    further_bytes = _further_layer_bytes(states)
    base_bytes += session_bytes(spec, (0, 0), precision, context)
    base_bytes += _attention_bytes(spec, context, uses_torch, device)
    first = _units(spec, (0, 0), device)
    last = _units(spec, (count, count), device)
    sizes = [weight_bytes + state for weight_bytes, state in zip(weights, states, strict=True)]
    differ = len(set(spec.layers)) > 1 and count <= MAX_SIZED_LAYERS
    return Footprint(
        base_bytes=base_bytes + max(states) - further_bytes,
        layer_bytes=max(weights) + further_bytes,
        first_bytes=_units_bytes(spec, first, precision),
        last_bytes=_units_bytes(spec, last, precision),
        shared_bytes=_units_bytes(spec, first & last, precision),
        by_layer=layer_sizes(base_bytes, sizes) if differ else None,
        forbidden_cuts=spec.forbidden_cuts,
    )


def check_context(spec: ModelSpec, context: int | None) -> None:
    if context is not None and context > spec.context:
        limit = f"the model's limit of {spec.context} tokens"
        raise LocalError(f"--context {context} is more than {limit}.{suggest_long_context(spec)}")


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
    cpu_experts: frozenset[int] = frozenset(),
) -> Budget:
    check_context(spec, context)

    def stream_bytes(tokens: int) -> int:
        size_bytes = session_bytes(spec, layers, precision, tokens) + _attention_bytes(spec, tokens, uses_torch, device)
        if device.backend == "wgpu":
            size_bytes += heap_sizes.excess_bytes(_layer_states(spec, layers, precision, tokens))
        return size_bytes

    weight_bytes = _units_bytes(spec, _units(spec, layers, device), precision)
    if device.is_card:
        weight_bytes -= sum(routed_bytes(spec, layer_unit(index), precision) for index in cpu_experts)
    fixed_bytes = _fixed_bytes(spec, uses_torch, uses_lan, device)
    least_bytes = stream_bytes(context or 1)
    usable_bytes = free_bytes if limit_bytes is None else limit_bytes
    room_bytes = usable_bytes - weight_bytes - fixed_bytes
    if room_bytes < least_bytes:
        least_mb = round_up(weight_bytes + fixed_bytes + least_bytes, 10**6) // 10**6
        have = f"only {format_size(free_bytes)} is free" if limit_bytes is None else "--memory allows less"
        raise LocalError(
            f"Layers {format_ranges(layers)} {format_terms(spec, precision)} need at least {least_mb}MB of memory, "
            f"and {have}. Choose {_remedies(precision, context)} or a higher --memory.{advice}"
        )
    if limit_bytes is None:
        share_bytes = room_bytes * 9 // 10 if device.is_card else room_bytes // 2
        room_bytes = max(least_bytes, share_bytes)
    longest = _longest_stream(stream_bytes, room_bytes, context or spec.context)
    longest_bytes = session_bytes(spec, layers, precision, longest)
    beside_bytes = _attention_bytes(spec, longest, uses_torch, device)  # what the cache costs beyond its own size
    cache_bytes = room_bytes - beside_bytes
    if device.backend == "wgpu":
        states = _layer_states(spec, layers, precision, longest)
        cache_bytes, beside_bytes = _within_heaps(room_bytes, states, longest_bytes)
    if limit_bytes is None or not is_limit_chosen:
        cache_bytes = min(cache_bytes, DEFAULT_STREAMS * longest_bytes)
    return Budget(weight_bytes, fixed_bytes + beside_bytes, cache_bytes, longest, cpu_experts)


def _longest_stream(stream_bytes: Callable[[int], int], room_bytes: int, limit: int) -> int:
    """Search by whole pages: with sliding windows, a stream's size is no multiple of its length."""
    lengths = range(PAGE_TOKENS, round_up(limit, PAGE_TOKENS) + 1, PAGE_TOKENS)
    pages = bisect.bisect_right(lengths, room_bytes, key=stream_bytes)
    return min(limit, pages * PAGE_TOKENS)


def _remedies(precision: Precision, context: int | None) -> str:
    remedies = ["fewer layers"]
    if precision != "int4":
        remedies.append("a lower --precision")
    if context:
        remedies.append("a shorter --context")
    return ", ".join(remedies)
