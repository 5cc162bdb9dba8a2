"""A client asks a node only for what its offer lists."""

import pytest
from msgspec.structs import replace

from layerswarm.client import NoRouteError
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import collect, some_ids, virtual

GRAMMAR = {"grammar": 'start: "yes"'}


def with_offers(**changes):
    def tamper(_sender, _receiver, payload):
        frame = codec.decode(payload)
        match frame.message:
            case m.Description(offer=m.Offer() as offer) as description:
                return codec.encode(replace(description, offer=replace(offer, **changes)), *frame[1:])
        return payload

    return tamper


@pytest.mark.parametrize(
    "changes", [{}, {"features": ()}, {"features": ("masks", "from-a-later-release"), "revision": 0}]
)
@virtual
async def test_a_node_has_the_features_that_it_lists_or_else_those_of_its_revision(tiny, home, changes):
    async with VirtualSwarm(tiny, home) as swarm:
        swarm.net.tamper = with_offers(**changes)
        await swarm.add_node((0, 6))
        stream = (await swarm.add_client()).generate(some_ids(5), **GRAMMAR)
        await collect(stream)
        assert stream.text == "yes"


@pytest.mark.parametrize(
    ("client_options", "options", "feature"),
    [({}, GRAMMAR, "masks"), ({}, {"min_p": 0.1}, "sampling-options"), ({"wire": "int8"}, {}, "int8-wire")],
)
@virtual
async def test_a_request_that_needs_an_unlisted_feature_names_it(tiny, home, client_options, options, feature):
    async with VirtualSwarm(tiny, home) as swarm:
        swarm.net.tamper = with_offers(features=("ring",))
        await swarm.add_node((0, 6))
        client = await swarm.add_client(**client_options)
        with pytest.raises(NoRouteError, match=f"lacks an option of this request: {feature}"):
            await collect(client.generate(some_ids(5), max_tokens=2, **options))
