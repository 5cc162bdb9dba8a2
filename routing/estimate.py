"""How fast some machines would run a model, from its spec alone. docs/planning.md explains the formula."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from layerswarm.common.units import Range
from layerswarm.model.formats import MAX_BATCH_TOKENS, dtype_for, kv_token_bytes, part_bytes
from layerswarm.model.layout import layer_unit, parts_of
from layerswarm.model.spec import ModelSpec
from layerswarm.protocol.messages import Fingerprint, Footprint, Offer, Precision
from layerswarm.protocol.tensors import VALUE_BYTES
from layerswarm.routing.cost import TYPICAL_ANSWER_TOKENS, Need, Server, hop_s
from layerswarm.routing.covering import close_gaps, gaps
from layerswarm.routing.holding import Holder
from layerswarm.routing.placement import place_newcomers
from layerswarm.routing.route import Route, choose_route, token_delay_s

# Of a machine's peak figures, what our CPU kernels reach. The same is assumed of GPUs.
BANDWIDTH_SHARE = 0.65
ARITHMETIC_SHARE = 0.65
BATCH_SHARE = 0.7  # the speed of many decoding streams together, as a share of prefill's
CHUNK_TOKENS = MAX_BATCH_TOKENS
_NO_FINGERPRINT = Fingerprint("0" * 64, "0" * 64)


@dataclass(frozen=True)
class Machine:
    """A machine's memory and peak speeds, as its data sheet gives them."""

    name: str
    memory_bytes: int
    bandwidth_bytes_per_s: float
    multiply_adds_per_s: float
    is_gpu: bool = False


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
    return spec.hidden_size * VALUE_BYTES[dtype_for(precision)]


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
        placed = [replace(holder, share=moves.get(holder.peer_id, holder.share)) for holder in placed]
    return [holder.layers if holder.share else None for holder in placed], gaps(placed)


def token_work(spec: ModelSpec, precision: Precision) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the bytes read and the multiply-adds for one token: in an average layer, and in the head."""

    def work(unit: str, experts_used: float) -> tuple[float, float]:
        shares = [(part, experts_used if len(part.copies) > 1 else 1.0) for part in parts_of(spec, unit)]
        return (
            sum(share * part_bytes(part, precision) for part, share in shares),
            sum(share * len(part.copies) * part.rows * part.columns for part, share in shares),
        )

    kinds = {layer: index for index, layer in enumerate(spec.layers)}
    by_kind = {}
    for layer, index in kinds.items():
        experts_used = layer.experts.chosen / layer.experts.count if layer.experts else 1
        by_kind[layer] = work(layer_unit(index), experts_used)
    read = sum(by_kind[layer][0] for layer in spec.layers) / spec.layer_count
    products = sum(by_kind[layer][1] for layer in spec.layers) / spec.layer_count
    return (read, products), work("embedding" if spec.tied_head else "head", 1)


def estimate(
    spec: ModelSpec,
    precision: Precision,
    held: Sequence[tuple[Machine, Range | None]],
    links: Links,
    context: int,
    prompt_tokens: int,
) -> Estimate | None:
    """Choose a route as a client would, and time it. Return None if layers are missing."""
    (layer_bytes, layer_products), (head_bytes, head_products) = token_work(spec, precision)
    row_bytes = cut_bytes(spec, precision)
    servers = []
    for index, (machine, layers) in enumerate(held):
        if layers is not None:
            speed = BANDWIDTH_SHARE * machine.bandwidth_bytes_per_s
            offer = Offer("", _NO_FINGERPRINT, spec.layer_count, *layers, precision, "", "serving", (), context)
            offer = structs.replace(
                offer,
                uplink_bytes_per_s=int(min(links.bytes_per_s, 1e15)),
                layer_s=layer_bytes / speed,
                head_s=head_bytes / speed,
            )
            servers.append(Server(str(index), offer, links.round_trip_s))
    need = Need(prompt_tokens, TYPICAL_ANSWER_TOKENS, row_bytes, ring=True)
    route = choose_route(servers, (0, spec.layer_count), need=need)
    if route is None:
        return None

    hops = []
    for hop in route:
        machine, _ = held[int(hop.peer_id)]
        start, stop = hop.layers
        hops.append((machine, stop - start, stop == spec.layer_count))
    cut_s = row_bytes / links.bytes_per_s
    cuts = len(route) - 1
    token = {
        "memory bandwidth": sum(hop_s(hop.server, hop.layers) for hop in route),
        "network delay": token_delay_s(route, ring=True),
        "link bandwidth": cuts * cut_s,
    }
    seen = sum(min(context, layer.window or context) for layer in spec.layers) / spec.layer_count
    cache_s = sum(
        count * seen * kv_token_bytes(spec, precision) / (BANDWIDTH_SHARE * machine.bandwidth_bytes_per_s)
        for machine, count, _ in hops
    )
    chunk = min(CHUNK_TOKENS, prompt_tokens)
    prefill = []
    decoding = []
    for hop, (machine, count, is_last) in zip(route, hops, strict=True):  # each token's share of a full batch
        speed = ARITHMETIC_SHARE * machine.multiply_adds_per_s
        weights_s = hop_s(hop.server, hop.layers)  # a batch reads the weights once
        products = count * layer_products
        prefill.append(max(Limited(products / speed, "arithmetic"), Limited(weights_s / chunk, "memory bandwidth")))
        if is_last:
            products += head_products
        arithmetic_s = products / speed / BATCH_SHARE
        decoding.append(max(Limited(arithmetic_s, "arithmetic"), Limited(weights_s / CHUNK_TOKENS, "memory bandwidth")))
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
