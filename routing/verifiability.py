"""Which nodes can seal their work, and which can check each other bit for bit."""

from collections.abc import Sequence

from layerswarm.protocol.features import Feature, supports
from layerswarm.protocol.identity.keys import peer_id_of
from layerswarm.protocol.messages import Offer, Wire
from layerswarm.protocol.seals import MAX_SEALED_HOPS, Terms, numerics_of
from layerswarm.routing.cost import Server
from layerswarm.routing.coverage import missing_ranges
from layerswarm.routing.route import Route


def can_seal(server: Server) -> bool:
    return supports(server.offer, Feature.SEALS) and peer_id_of(server.offer.public_key) == server.peer_id


def is_sealed(route: Route) -> bool:
    return len(route) <= MAX_SEALED_HOPS and all(can_seal(hop.server) for hop in route)


def signers_of(route: Route, wire: Wire) -> list[tuple[bytes, bytes]]:
    """Return each hop's key, and the terms under which it seals."""
    offers = [(hop.layers, hop.server.offer) for hop in route]
    return [
        (o.public_key, Terms(o.fingerprint.weights, *layers, numerics_of(o), wire).digest()) for layers, o in offers
    ]


def has_twins(offer: Offer) -> bool:
    """Say whether equal nodes give equal bits."""
    return offer.backend.startswith("cpu-kernels/")


def are_twins(one: Offer, other: Offer) -> bool:
    return has_twins(one) and (one.precision, one.backend) == (other.precision, other.backend)


def with_twins(servers: Sequence[Server]) -> list[Server]:
    """Return the nodes all of whose layers others can check exactly."""
    sealing = [each for each in servers if can_seal(each)]

    def has_witness(one: Server) -> bool:
        twins = (each.offer for each in sealing if each is not one and are_twins(one.offer, each.offer))
        return not missing_ranges(((o.start, o.stop) for o in twins), (one.offer.start, one.offer.stop))

    return list(filter(has_witness, sealing))
