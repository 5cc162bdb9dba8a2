"""`layerswarm status`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerswarm.cli import options
from layerswarm.common.errors import printable
from layerswarm.common.system.loop import run_loop
from layerswarm.common.units import Range, format_ranges, format_size
from layerswarm.model.gguf.own_values import format_precision, format_share, offers_own_values
from layerswarm.protocol.identity.nickname import format_node
from layerswarm.protocol.messages import LinkList, Offer, Share

if TYPE_CHECKING:
    from layerswarm.client.discovery.survey import ModelStatus

_BAR_WIDTH = 40


def status(
    join: options.Join = None,
    as_json: options.Json = False,
    home: options.Home = None,
    secret_file: options.SecretFile = None,
    verbose: options.Verbose = False,
) -> None:
    """Show which node serves which layers, and which layers are missing."""
    models = run_loop(read_status(join or [], home, secret_file))
    if as_json:
        print(json.dumps({"models": [_as_json(model) for model in models]}, indent=2))
    else:
        print("\n\n".join(map(format_model, models)) or "The swarm serves no model.")


async def read_status(join: list[str], home: Path | None, secret_file: Path | None = None) -> "list[ModelStatus]":
    from layerswarm.client.discovery.connection import joined
    from layerswarm.client.discovery.survey import survey, with_links

    async with joined(join, home, secret_file) as connection:
        return await asyncio.gather(*(with_links(connection, model) for model in await survey(connection)))


def _as_json(model: "ModelStatus") -> dict[str, Any]:
    nodes = [
        {
            "peer_id": node.peer_id,
            "nickname": node.nickname,
            "address": next(iter(node.offer.addresses), ""),
            "layers": [node.offer.start, node.offer.stop],
            "precision": node.offer.precision,
            "own_values": offers_own_values(node.offer),
            "state": node.offer.shown_state,
            "sessions": node.live.sessions,
            "cache_bytes": node.live.cache_bytes,
            "prefix_bytes": node.live.prefix_bytes,
            "free_cache_bytes": node.offer.free_cache_bytes,
            "context": node.offer.context,
            "tokens_computed": node.live.tokens_computed,
            "tokens_served": node.tokens_served,
            "relayed": node.offer.relay_round_trip_s > 0,
            "links": node.links and {"direct": node.links.direct, "relayed": node.links.relayed},
            "backend": node.offer.backend,
            "round_trip_ms": round(1000 * node.round_trip_s, 2),
        }
        for node in model.nodes
    ]
    return {
        "name": model.name,
        "fingerprint": f"{model.fingerprint.config}/{model.fingerprint.weights}",
        "layers": model.layer_count,
        "missing": model.missing(),
        "missing_memory_bytes": model.missing_memory(),
        "context": model.context,
        "nodes": nodes,
    }


def _bar(ranges: list[Range], layer_count: int, *, marks_gaps: bool = False) -> str:
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    full = "█" if is_unicode else "#"
    empty = "·" if is_unicode else "."
    width = min(layer_count, _BAR_WIDTH)
    cells = [(layer_count * cell // width, layer_count * (cell + 1) // width) for cell in range(width)]
    touched = [any(start < end and begin < stop for start, stop in ranges) for begin, end in cells]
    return "".join(full if each != marks_gaps else empty for each in touched)


def _remarks(offer: Offer) -> str:
    remarks = ", through a relay" if offer.relay_round_trip_s > 0 else ""
    if offer.placing and offer.placing.target != Share(offer.start, offer.stop, offer.precision):
        remarks += f", moving to {format_share(offer.placing.target, offer)}"
    return remarks


def _format_links(links: LinkList, model: "ModelStatus") -> str:
    names = {node.peer_id: format_node(node.peer_id, node.nickname) for node in model.nodes}
    kinds = {"direct": links.direct, "relayed": links.relayed}
    return "; ".join(f"{kind} to {', '.join(names[each] for each in ids)}" for kind, ids in kinds.items() if ids)


def format_model(model: "ModelStatus") -> str:
    from layerswarm.client.discovery.survey import format_missing_memory

    missing = model.missing()
    count = model.layer_count
    verdict = f"missing layers {format_ranges(*missing)}" if missing else f"complete, context {model.context} tokens"
    lines = [
        f"{printable(model.name)} ({count} layers, weights {model.fingerprint.weights[:12]})",
        f"  {_bar(missing, count, marks_gaps=True)}  {verdict}",
    ]
    for node in model.nodes:
        offer = node.offer
        live = node.live
        load = f"{live.sessions} sessions, {format_size(offer.free_cache_bytes)} free"
        load += f", {node.tokens_served:,} tokens served"
        layers = (offer.start, offer.stop)
        held = [] if offer.is_paused else [layers]
        address = printable(next(iter(offer.addresses), ""), 60)
        state = load if offer.state == "serving" else offer.shown_state
        lines.append(
            f"  {_bar(held, count)}  {format_ranges(layers):>7}  {format_node(node.peer_id, node.nickname)}  "
            f"{address}  {format_precision(offer)}  {state}{_remarks(offer)}"
        )
        links = _format_links(node.links, model) if node.links and offer.relay_round_trip_s > 0 else ""
        if links:
            lines.append(f"    links: {links}")
    shortage = format_missing_memory(model)
    if shortage:
        lines.append(f"  {shortage}")
    return "\n".join(lines)
