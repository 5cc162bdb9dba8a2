"""The dashboard's files, and the view of the swarm that its script draws."""

from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

from aiohttp import web

from layerswarm.client.discovery.survey import ModelStatus, NodeStatus, format_missing_memory
from layerswarm.gateway.served import Served
from layerswarm.routing.cost import Server, hop_s

FILES = {"/": ("index.html", "text/html"), "/dashboard.css": ("dashboard.css", "text/css")}
FILES |= {f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "swarm", "chat")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def _read(name: str) -> bytes:
    return (resources.files("layerswarm.gateway") / "static" / name).read_bytes()


async def serve_file(request: web.Request) -> web.Response:
    name, content_type = FILES[request.path]
    return web.Response(body=_read(name), content_type=content_type, charset="utf-8", headers=_HEADERS)


def describe_swarm(models: Sequence[Served], standing: Sequence[tuple[ModelStatus, Served | None]]) -> dict[str, Any]:
    """A model of the gateway's that has no node at all is one long gap."""
    shown = [
        {
            "name": status.name,
            "layers": status.layer_count,
            "missing": status.missing(),
            "advice": format_missing_memory(status),
            "context": status.context,
            "nodes": [_describe_node(node) for node in status.nodes],
        }
        for status, _ in standing
    ]
    for model in (each for each in models if each not in [served for _, served in standing]):
        count = model.swarm.spec.layer_count
        shown.append(
            {"name": model.name, "layers": count, "missing": [(0, count)], "advice": "", "context": 0, "nodes": []}
        )
    return {"models": shown, "chat_models": [each.name for each in models if each.swarm.tokenizer.template.exists]}


def _describe_node(node: NodeStatus) -> dict[str, Any]:
    offer = node.offer
    return {
        "peer_id": node.peer_id,
        "layers": (offer.start, offer.stop),
        "precision": offer.precision,
        "state": offer.state,
        "relayed": offer.relay_round_trip_s > 0,
        "token_ms": 1000 * hop_s(Server(node.peer_id, offer, 0), (offer.start, offer.stop)),
        "sessions": node.live.sessions,
        "round_trip_ms": 1000 * node.round_trip_s,
    }
