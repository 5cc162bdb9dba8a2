"""The page's files, and the view of the swarm that its scripts draw."""

import os
import shlex
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from aiohttp import web

from layerswarm.client.discovery.survey import ModelStatus, NodeStatus, format_missing_memory
from layerswarm.common.errors import LocalError
from layerswarm.common.units import Range, format_ranges
from layerswarm.gateway.catalogue import Standing
from layerswarm.gateway.guard import is_loopback
from layerswarm.gateway.served import Served
from layerswarm.model.checkpoint import split_long_suffix
from layerswarm.model.families.long_context import LONG_SUFFIX
from layerswarm.model.gguf.own_values import offers_own_values
from layerswarm.model.sources.hub_names import HubName
from layerswarm.protocol.transport.address import Address, relay_of
from layerswarm.routing.cost import Server, hop_s

_STATIC = Path(__file__).with_name("static")
_CONTENT_TYPES = {".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, no script can turn a string into markup
    "trusted-types 'none'",
]
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in an answer would cause a look-up
    "Cache-Control": "no-cache",
}
_JOIN_ADDRESSES = 2


def _list_files() -> dict[str, tuple[str, str]]:
    files = {"/": ("index.html", "text/html")}
    for path in sorted(_STATIC.rglob("*")):
        if path.suffix in _CONTENT_TYPES:
            name = path.relative_to(_STATIC).as_posix()
            files[f"/{name}"] = (name, _CONTENT_TYPES[path.suffix])
    return files


FILES = _list_files()


@cache
def _read(name: str) -> bytes:
    return (_STATIC / name).read_bytes()


async def serve_file(request: web.Request, invite_origin: str = "") -> web.Response:
    name, content_type = FILES[request.path]
    policy = "; ".join([*_POLICY, f"connect-src 'self' {invite_origin}".strip()])
    headers = _HEADERS | {"Content-Security-Policy": policy}
    return web.Response(body=_read(name), content_type=content_type, charset="utf-8", headers=headers)


@dataclass(frozen=True)
class Membership:
    """The gateway's own `--join`, `--secret-file` and `--model`, which tell how another node can join."""

    join: Sequence[str] = ()
    secret_file: Path | None = None
    models: Sequence[str] = ()
    saved_model: str | None = None  # its name, if the gateway is in the saved swarm
    read_invite: Callable[[], str] | None = None


def describe_swarm(
    models: Sequence[Served],
    standing: Standing,
    membership: Membership | None = None,
    *,
    adapted: Mapping[Served, Served] = {},
    with_paths: bool = False,
) -> dict[str, Any]:
    """A model of the gateway's that has no node at all is one long gap. `adapted` gives each adapted model its base.

    Unless `with_paths`, a command names this machine's files and folders only by their last parts.
    """
    name_path: Callable[[str], str] = os.path.abspath if with_paths else _last_part
    membership = membership or Membership()
    joining = _joining_arguments([node for status, _ in standing for node in status.nodes], membership, name_path)
    shown = []
    for status, served in standing:
        source = _source_of(served, membership, name_path) if served else _hub_name_of(status)
        shown.append(_describe_model(status, served, source, joining))
    for model in models:
        if all(served is not model for _, served in standing):
            shown.append(_describe_absent_model(model, _source_of(model, membership, name_path), joining))
    for each in shown:
        if each["command"] and membership.saved_model is not None and each["served_as"] == membership.saved_model:
            each["command"] = "layerswarm join INVITE"
    return {
        "models": shown,
        "chat_models": [each.name for each in (*models, *adapted) if each.swarm.tokenizer.template.exists],
        "bases": {each.name: base.name for each, base in adapted.items()},
    }


def _describe_model(status: ModelStatus, served: Served | None, source: str, joining: Sequence[str]) -> dict[str, Any]:
    missing = status.missing()
    command = ""
    if missing and source:
        command = _node_command(source, missing[0], [*_precision_arguments(status), *joining])
    return {
        "name": status.name,
        "served_as": served.name if served else None,
        "layers": status.layer_count,
        "missing": missing,
        "advice": format_missing_memory(status),
        "command": command,
        "context": status.context,
        "nodes": [_describe_node(node) for node in status.nodes],
    }


def _describe_absent_model(served: Served, source: str, joining: Sequence[str]) -> dict[str, Any]:
    layers = (0, served.swarm.spec.layer_count)
    return {
        "name": served.name,
        "served_as": served.name,
        "layers": layers[1],
        "missing": [layers],
        "advice": "",
        "command": _node_command(source, layers, joining),
        "context": 0,
        "nodes": [],
    }


def _describe_node(node: NodeStatus) -> dict[str, Any]:
    offer = node.offer
    return {
        "peer_id": node.peer_id,
        "nickname": node.nickname,
        "tokens_served": node.tokens_served,
        "layers": (offer.start, offer.stop),
        "precision": offer.precision,
        "own_values": offers_own_values(offer),
        "state": offer.shown_state,
        "relayed": offer.relay_round_trip_s > 0,
        "token_ms": 1000 * hop_s(Server(node.peer_id, offer, 0), (offer.start, offer.stop)),
        "sessions": node.live.sessions,
        "round_trip_ms": 1000 * node.round_trip_s,
    }


def _last_part(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def _source_of(served: Served, membership: Membership, name_path: Callable[[str], str]) -> str:
    given = next((model for model in membership.models if model in served.names), served.name)
    plain, suffix = split_long_suffix(given)
    path = os.path.expanduser(plain)
    return name_path(path) + suffix if os.path.exists(path) else given


def _hub_name_of(status: ModelStatus) -> str:
    """Peers choose a model's name, so it goes into a command only if it has the form of a name on the hub."""
    return status.name if "/" in status.name and HubName.parse(status.name.removesuffix(LONG_SUFFIX)) else ""


def _precision_arguments(status: ModelStatus) -> list[str]:
    """A new node runs as most others do. Without the option, it keeps a GGUF file's own values."""
    usual = statistics.mode(None if offers_own_values(node.offer) else node.offer.precision for node in status.nodes)
    return [] if usual is None else ["--precision", usual]


def _node_command(source: str, layers: Range, options: Sequence[str]) -> str:
    return shlex.join(["layerswarm", "node", source, "--layers", format_ranges(layers), *options])


def _joining_arguments(
    nodes: Iterable[NodeStatus], membership: Membership, name_path: Callable[[str], str]
) -> list[str]:
    """The port is any free one, since the machine may have a node already. A swarm on loopback stays there."""
    offered = [address for node in nodes for address in node.offer.addresses]
    addresses = list(_dialable([*offered, *membership.join]))  # the gateway's own may have gone since
    remote = [address for address in addresses if not is_loopback(address.host)]
    endpoints = dict.fromkeys(address.endpoint for address in remote or addresses)
    arguments = ["--listen", "127.0.0.1:0" if addresses and not remote else "0.0.0.0:0"]
    if membership.saved_model is not None:
        return arguments  # a member's machine has the swarm saved too
    for endpoint in list(endpoints)[:_JOIN_ADDRESSES]:
        arguments += ["--join", endpoint]
    if membership.secret_file is not None:
        arguments += ["--secret-file", name_path(str(membership.secret_file))]
    return arguments


def _dialable(texts: Iterable[str]) -> Iterator[Address]:
    for text in texts:
        with suppress(LocalError):
            yield relay_of(text) or Address.parse(text)
