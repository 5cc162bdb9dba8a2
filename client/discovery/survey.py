"""What a swarm serves right now. Only nodes that answer are counted."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from layerswarm.client.discovery.connection import Connection
from layerswarm.common.errors import PeerError
from layerswarm.common.units import Range
from layerswarm.dht.census import Answer, take_census
from layerswarm.dht.offers import ALL_MODELS
from layerswarm.model.gguf.own_values import offers_own_values
from layerswarm.model.sources.hub_names import HubName
from layerswarm.protocol.identity.nickname import clean_nickname
from layerswarm.protocol.messages import (
    MAX_LISTED_LINKS,
    Description,
    Fingerprint,
    LinkList,
    ListLinks,
    Offer,
    Precision,
)
from layerswarm.routing.coverage import missing_ranges
from layerswarm.routing.covering import missing_memory
from layerswarm.routing.holding import NEVER_FITS_BYTES, Holder

ANSWER_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class NodeStatus:
    """A node that answered a survey, and what it said of itself."""

    peer_id: str
    offer: Offer
    live: Description
    round_trip_s: float
    links: LinkList | None = None  # to the model's other nodes, if `with_links` has asked and the node has told

    @property
    def nickname(self) -> str:
        return clean_nickname(self.offer.nickname)

    @property
    def tokens_served(self) -> int:
        """A node of the first release counts only its present run."""
        return max(self.live.tokens_served, self.live.tokens_computed)


@dataclass(frozen=True)
class ModelStatus:
    """The nodes that serve one set of weights, and what they cover between them."""

    name: str  # the one that most of its nodes use
    fingerprint: Fingerprint
    layer_count: int
    nodes: list[NodeStatus]

    @property
    def name_on_hub(self) -> str:
        """The name to look up. Nodes with a local GGUF use the file's name, however many they are."""
        names = [node.offer.name for node in self.nodes if _names_a_quantization(node.offer.name)]
        return self.name if "/" in self.name else max(names, key=names.count, default=self.name)

    def missing(self, tokens: int = 0) -> list[Range]:
        serving = (node.offer for node in self.nodes if node.offer.state == "serving" and node.offer.context >= tokens)
        return missing_ranges(((offer.start, offer.stop) for offer in serving), (0, self.layer_count))

    def missing_memory(self) -> dict[Precision, int]:
        """Return the `--memory` of one more node that would close the gaps, by precision; 0 if those here will."""
        holdings = (Holder.of(node.peer_id, node.offer) for node in self.nodes)
        holders = [holder for holder in holdings if holder]
        offers = sorted((node.offer for node in self.nodes), key=_how_unusual)
        footprints = next((offer.footprints for offer in offers if offer.footprints), {})  # of a CPU node, if any
        return missing_memory(holders, footprints) if holders and self.missing() else {}

    @property
    def context(self) -> int:
        """The longest stream that some route can hold."""
        return max((node.offer.context for node in self.nodes if not self.missing(node.offer.context)), default=0)


def _how_unusual(offer: Offer) -> tuple[bool, bool]:
    """A node without the disk for a layer's table gives that layer a size that fits no memory."""
    sizes = (size for each in offer.footprints.values() if each.by_layer for size in each.by_layer.sizes_bytes)
    return NEVER_FITS_BYTES in sizes, offer.memories is not None


def _names_a_quantization(name: str) -> bool:
    parsed = HubName.parse(name)
    return parsed is not None and parsed.quantization is not None


def format_missing_memory(model: ModelStatus) -> str:
    missing = model.missing_memory()
    if not missing:
        return ""
    sizes = [
        f"{size // 10**6}MB at {precision}" if size else f"none at {precision}" for precision, size in missing.items()
    ]
    if all(offers_own_values(node.offer) for node in model.nodes):  # its --precision would requantize the file
        sizes = [f"{size // 10**6}MB" if size else "none" for size in missing.values()]
    text = f"Memory missing, as the --memory of one more node: {', '.join(sizes)}."
    if 0 in missing.values():
        text += " The nodes are closing the gap by themselves."
    return text


def group_by_model(nodes: Iterable[NodeStatus]) -> list[ModelStatus]:
    groups: dict[tuple[Fingerprint, int], list[NodeStatus]] = {}
    for node in sorted(nodes, key=lambda each: (each.offer.start, each.offer.stop, each.peer_id)):
        groups.setdefault((node.offer.fingerprint, node.offer.layer_count), []).append(node)
    models = []
    for (fingerprint, layer_count), members in groups.items():
        names = [member.offer.name for member in members]
        models.append(ModelStatus(max(names, key=names.count), fingerprint, layer_count, members))
    return sorted(models, key=lambda model: (model.name, model.fingerprint.weights))


async def survey(connection: Connection, trust: Collection[str] | None = None) -> list[ModelStatus]:
    models, _ = await survey_with_problems(connection, trust)
    return models


async def with_links(connection: Connection, model: ModelStatus) -> ModelStatus:
    """Ask the nodes of a survey which of their links to each other are direct."""
    request = ListLinks(tuple(node.peer_id for node in model.nodes[:MAX_LISTED_LINKS]))

    async def ask(node: NodeStatus) -> NodeStatus:
        link = connection.peers.open_link(node.peer_id)
        if link is not None:
            with suppress(PeerError):
                told = await link.request(request, LinkList, ANSWER_TIMEOUT_S)
                others = set(request.peers) - {node.peer_id}
                direct = others.intersection(told.direct)
                relayed = others.intersection(told.relayed) - direct
                return replace(node, links=LinkList(tuple(sorted(direct)), tuple(sorted(relayed))))
        return node

    return replace(model, nodes=await asyncio.gather(*map(ask, model.nodes)))


async def survey_with_problems(
    connection: Connection, trust: Collection[str] | None = None
) -> tuple[list[ModelStatus], dict[str, PeerError]]:
    """Also return, by peer id, why nodes that are on offer were not counted."""
    offers = await connection.find_offers(ALL_MODELS)
    if trust is not None:
        offers = {peer_id: offer for peer_id, offer in offers.items() if peer_id in trust}
    answers = await take_census(connection.peers, offers, ANSWER_TIMEOUT_S)
    nodes = [
        NodeStatus(peer_id, answer.description.offer, *answer)
        for peer_id, answer in answers.items()
        if isinstance(answer, Answer) and answer.description.offer
    ]
    problems = {peer_id: answer for peer_id, answer in answers.items() if isinstance(answer, PeerError)}
    return group_by_model(nodes), problems
