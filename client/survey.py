"""What a swarm serves right now. Only nodes that answer are counted."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from layerswarm.client.connection import Connection
from layerswarm.dht.offers import ALL_MODELS
from layerswarm.protocol.errors import PeerError
from layerswarm.protocol.messages import Contact, Description, Fingerprint, Offer
from layerswarm.protocol.units import Range
from layerswarm.routing.coverage import missing_ranges

ANSWER_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class NodeStatus:
    peer_id: str
    offer: Offer
    live: Description
    round_trip_s: float


@dataclass(frozen=True)
class ModelStatus:
    name: str  # the one that most of its nodes use
    fingerprint: Fingerprint
    layer_count: int
    nodes: list[NodeStatus]

    def missing(self, tokens: int = 0) -> list[Range]:
        serving = (node.offer for node in self.nodes if node.offer.state == "serving" and node.offer.context >= tokens)
        return missing_ranges(((offer.start, offer.stop) for offer in serving), (0, self.layer_count))

    @property
    def context(self) -> int:
        """The longest stream that some route can hold."""
        return max((node.offer.context for node in self.nodes if not self.missing(node.offer.context)), default=0)


def group_by_model(nodes: Iterable[NodeStatus]) -> list[ModelStatus]:
    groups: dict[tuple[Fingerprint, int], list[NodeStatus]] = {}
    for node in sorted(nodes, key=lambda each: (each.offer.start, each.offer.stop, each.peer_id)):
        groups.setdefault((node.offer.fingerprint, node.offer.layer_count), []).append(node)
    models = []
    for (fingerprint, layer_count), members in groups.items():
        names = [member.offer.name for member in members]
        models.append(ModelStatus(max(names, key=names.count), fingerprint, layer_count, members))
    return sorted(models, key=lambda model: (model.name, model.fingerprint.weights))


async def survey(connection: Connection) -> list[ModelStatus]:
    async def ask(peer_id: str, stored: Offer) -> NodeStatus | None:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                live, round_trip_s = await connection.describe(Contact(peer_id, stored.addresses))
        except (PeerError, TimeoutError):
            return None
        return NodeStatus(peer_id, live.offer, live, round_trip_s) if live.offer else None

    offers = await connection.find_offers(ALL_MODELS)
    return group_by_model(filter(None, await asyncio.gather(*(ask(*each) for each in offers.items()))))
