"""How fast some machines would run a model, from its spec alone. docs/planning.md explains the formula."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import structs

from layerswarm.common.units import Range
from layerswarm.model.formats import MAX_BATCH_TOKENS, dtype_for, largest_batch
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Fingerprint, Footprint, Offer, Precision
from layerswarm.protocol.tensors import VALUE_BYTES
from layerswarm.routing.cost import HOP_OVERHEAD_S, TYPICAL_ANSWER_TOKENS, Need, Server
from layerswarm.routing.covering import after_moves, close_gaps, gaps
from layerswarm.routing.holding import Holder
from layerswarm.routing.placement import place_newcomers
from layerswarm.routing.route import Route, choose_route, token_delay_s
from layerswarm.routing.work import Work, attention_work, head_work, layers_work, routed_work

# Of a machine's peak figures, what our CPU kernels reach. The same is assumed of GPUs.
BANDWIDTH_SHARE = 0.65
ARITHMETIC_SHARE = 0.65
BATCH_SHARE = 0.7  # the speed of many decoding streams together, as a share of prefill's
HAND_OVER_S = 1e-4  # assumed for a layer's rows to go to experts on the CPU and back
CHUNK_TOKENS = MAX_BATCH_TOKENS  # a mixture of experts takes more
_NO_FINGERPRINT = Fingerprint("0" * 64, "0" * 64)


@dataclass(frozen=True)
class Machine:
    """A machine's memory and peak speeds, as its data sheet gives them."""

    name: str
    memory_bytes: int
    bandwidth_bytes_per_s: float
    multiply_adds_per_s: float
    is_gpu: bool = False
    guess: str = ""  # says which figure nobody gave, and what was taken for it
    host: "Machine | None" = None  # beside a card: the main memory and the CPU that may take experts
    cpu_experts: frozenset[int] = frozenset()  # the layers whose experts a plan puts there
    api: Literal["cuda", "rocm", "mps"] = "cuda"  # of a GPU; it decides what a node needs there beside its layers

    @property
    def total_bytes(self) -> int:
        return self.memory_bytes + (self.host.memory_bytes if self.host else 0)


class Links(NamedTuple):
    """The network of a planned swarm, which is taken to be the same everywhere."""

    round_trip_s: float = 0.0  # between any two machines, the client's too
    bytes_per_s: float = math.inf


class Limited(NamedTuple):
    """A figure, with the name of its bottleneck."""

    value: float
    limited_by: str


class Estimate(NamedTuple):
    """The route that a client would take through some machines, and its expected speeds."""

    route: Route  # a hop's `peer_id` is its machine's index
    first_token_s: Limited
    tokens_per_s: Limited  # of one stream, near its start
    tokens_per_s_at_context: float
    pipeline_tokens_per_s: Limited  # of enough streams to keep every hop busy


def cut_bytes(spec: ModelSpec, precision: Precision) -> int:
    return spec.residual_size * VALUE_BYTES[dtype_for(precision)]


def kept_share(penalty_s: float, tokens_per_s: float) -> float:
    """Return the share of one machine's speed that is left when the network adds so much to each token."""
    return 1 / (1 + penalty_s * tokens_per_s)


def place(
    machines: Sequence[Machine], layer_count: int, precision: Precision, footprint: Footprint
) -> tuple[list[Range | None], list[Range]]:
    """Return the layers that each machine would take in a live swarm, and those that would stay missing."""
    new = [
        Holder(
            peer_id=f"{index:06}",
            layer_count=layer_count,
            share=None,
            layers_per_s=machine.bandwidth_bytes_per_s,
            memory_bytes=machine.memory_bytes,
            footprints={precision: footprint},
            is_new=True,
        )
        for index, machine in enumerate(machines)
    ]
    placed = place_newcomers(new)
    moves = close_gaps(placed) if gaps(placed) else None
    if moves:
        placed = after_moves(placed, moves)
    return [holder.layers if holder.share else None for holder in placed], gaps(placed)


def token_work(spec: ModelSpec, precision: Precision) -> tuple[Work, Work]:
    """Return the bytes moved and the multiply-adds for one token: in an average layer, and in the head."""
    count = spec.layer_count
    moved_bytes, products = layers_work(spec, (0, count), precision)
    return Work(moved_bytes / count, products / count), head_work(spec, precision)


class _HopTimes(NamedTuple):
    token_s: float  # alone, near the start of a stream
    context_s: float  # more, at the full context
    prefill: Limited  # each token's share of a chunk
    decoding: Limited  # each token's share of a full batch of streams


def _host_s(spec: ModelSpec, precision: Precision, machine: Machine, layers: Range, tokens: int) -> tuple[float, float]:
    """Return what experts on the CPU add to a batch's time for reading, and to a token's for arithmetic."""
    indices = machine.cpu_experts.intersection(range(*layers))
    host = machine.host
    if host is None or not indices:
        return 0.0, 0.0
    moved_bytes, products = routed_work(spec, indices, precision, tokens)
    byte_s = (1 / host.bandwidth_bytes_per_s - 1 / machine.bandwidth_bytes_per_s) / BANDWIDTH_SHARE
    product_s = (1 / host.multiply_adds_per_s - 1 / machine.multiply_adds_per_s) / ARITHMETIC_SHARE
    return moved_bytes * byte_s + len(indices) * HAND_OVER_S, products / tokens * product_s


def _time_hop(
    spec: ModelSpec, precision: Precision, machine: Machine, layers: Range, context: int, chunk: int
) -> _HopTimes:
    bytes_per_s = BANDWIDTH_SHARE * machine.bandwidth_bytes_per_s
    products_per_s = ARITHMETIC_SHARE * machine.multiply_adds_per_s
    head = head_work(spec, precision) if layers[1] == spec.layer_count else Work(0, 0)

    def memory_s(tokens: int, streams: int) -> float:
        moved_bytes = layers_work(spec, layers, precision, tokens, streams).moved_bytes + head.moved_bytes
        return HOP_OVERHEAD_S + moved_bytes / bytes_per_s + _host_s(spec, precision, machine, layers, tokens)[0]

    def limited(arithmetic_s: float, tokens: int, streams: int) -> Limited:
        return max(Limited(arithmetic_s, "arithmetic"), Limited(memory_s(tokens, streams) / tokens, "memory bandwidth"))

    products = layers_work(spec, layers, precision).products
    products += _host_s(spec, precision, machine, layers, 1)[1] * products_per_s  # as many as take that long
    batch = largest_batch(spec)
    attention = attention_work(spec, layers, precision, context)
    return _HopTimes(
        token_s=memory_s(1, 1),
        context_s=max(attention.moved_bytes / bytes_per_s, attention.products / products_per_s),
        prefill=limited(products / products_per_s, chunk, 1),
        decoding=limited((products + head.products) / products_per_s / BATCH_SHARE, batch, batch),
    )


def estimate(
    spec: ModelSpec,
    precision: Precision,
    held: Sequence[tuple[Machine, Range | None]],
    links: Links,
    context: int,
    prompt_tokens: int,
) -> Estimate | None:
    """Choose a route as a client would, and time it. Return None if layers are missing."""
    head = head_work(spec, precision)
    row_bytes = cut_bytes(spec, precision)
    servers = []
    for index, (machine, layers) in enumerate(held):
        if layers is not None:
            speed = BANDWIDTH_SHARE * machine.bandwidth_bytes_per_s
            offer = Offer("", _NO_FINGERPRINT, spec.layer_count, *layers, precision, "", "serving", (), context)
            layers_s = layers_work(spec, layers, precision).moved_bytes / speed
            layers_s += _host_s(spec, precision, machine, layers, 1)[0]
            offer = structs.replace(
                offer,
                uplink_bytes_per_s=int(min(links.bytes_per_s, 1e15)),
                layer_s=layers_s / (layers[1] - layers[0]),
                head_s=head.moved_bytes / speed,
            )
            servers.append(Server(str(index), offer, links.round_trip_s))
    need = Need(prompt_tokens, TYPICAL_ANSWER_TOKENS, row_bytes, ring=True)
    route = choose_route(servers, (0, spec.layer_count), need=need)
    if route is None:
        return None

    chunk = min(largest_batch(spec), prompt_tokens)
    hops = [_time_hop(spec, precision, held[int(hop.peer_id)][0], hop.layers, context, chunk) for hop in route]
    cut_s = row_bytes / links.bytes_per_s
    cuts = len(route) - 1
    token = {
        "memory bandwidth": sum(hop.token_s for hop in hops),
        "network delay": token_delay_s(route, ring=True),
        "link bandwidth": cuts * cut_s,
    }
    cache_s = sum(hop.context_s for hop in hops)
    prefill = [hop.prefill for hop in hops]
    decoding = [hop.decoding for hop in hops]
    sending = [Limited(cut_s, "link bandwidth")] * cuts
    first = defaultdict[str, float](float, {"network delay": token_delay_s(route, ring=False)})
    for stage in (*prefill, *sending):  # one chunk passes every stage, and the others follow at the slowest one's pace
        first[stage.limited_by] += chunk * stage.value
    slowest = max(prefill + sending)
    busiest = max(decoding + sending)
    first[slowest.limited_by] += (prompt_tokens - chunk) * slowest.value
    token_s = sum(token.values())
    return Estimate(
        route=route,
        first_token_s=Limited(sum(first.values()), _largest(first)),
        tokens_per_s=Limited(1 / token_s, _largest(token)),
        tokens_per_s_at_context=1 / (token_s + cache_s),
        pipeline_tokens_per_s=Limited(max(1 / busiest.value, 1 / token_s), busiest.limited_by),
    )


def _largest(parts: Mapping[str, float]) -> str:
    return max(parts, key=parts.__getitem__)
