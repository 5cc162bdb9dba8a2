"""Nodes that cannot be dialled, on the in-memory network."""

import asyncio
import logging
from dataclasses import replace

import numpy as np
import pytest

from layerswarm.client.discovery.connection import Connection
from layerswarm.client.discovery.survey import survey
from layerswarm.common.errors import PeerError
from layerswarm.dht.dial_back import Neighbour, Verdict
from layerswarm.node.p2p.duplicate_identity import DuplicateIdentityError
from layerswarm.node.p2p.reachability import choose_relays
from layerswarm.protocol import messages as m
from layerswarm.protocol.transport.address import Address, Locality
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import SAMPLED, THIRDS, alone, collect, now, some_ids, take, until, virtual


def ask(client):
    return client.generate(some_ids(100), max_tokens=50, **SAMPLED)


def link_between(one, other):
    return one.node._peers.open_link(other.peer_id)


async def status(swarm):
    connection = Connection(swarm.net.add_machine().host, [swarm.nodes[0].address])
    await connection.join()
    (model,) = await survey(connection)
    await connection.close()
    return model


@virtual
async def test_hidden_nodes_serve_through_relays_and_move_on_when_those_die(tiny, home, caplog):
    caplog.set_level(logging.INFO, "layerswarm")
    expected = await alone(tiny, home, lambda client: collect(ask(client)))
    async with VirtualSwarm(tiny, home) as swarm:
        relays = [await swarm.add_node() for _ in range(3)]
        began = now()
        hidden = await asyncio.gather(*(swarm.add_node(layers, accepts_calls=False) for layers in THIRDS))
        assert (now() - began < 15, caplog.text.count("Using a relay")) == (True, 3)
        assert f"dialled {hidden[0].address.endpoint} reports that it did not answer" in caplog.text
        stream = ask(await swarm.add_client(wait=30))
        tokens = await take(stream, 10)
        assert link_between(*hidden[:2]).is_relayed
        for _ in range(2):
            max((each for each in relays if not each.machine.is_dead), key=lambda r: r.node.relay.relayed_bytes).kill()
            tokens += await take(stream, 10)
        assert (tokens + await collect(stream), stream.failovers > 0) == (expected, True)


@pytest.mark.parametrize("hidden", [0, 1])
@virtual
async def test_neighbours_have_a_direct_link_if_either_can_dial_the_other(tiny, home, hidden):
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node()
        settings = {"relay_bytes_per_s": 0}
        nodes = [
            await swarm.add_node(layers, accepts_calls=index != hidden, settings=settings)
            for index, layers in enumerate([(0, 3), (3, 6)])
        ]
        client = await swarm.add_client()
        await client.score([5, 6])
        swarm.net.cut(nodes[0].machine, nodes[1].machine)
        await until(lambda: not link_between(*nodes))
        before = relay.node.relay.relayed_bytes
        await client.score(some_ids(500))
        assert relay.node.relay.relayed_bytes - before < 500 * 96 * 2 / 4


@virtual
async def test_a_relays_cap_slows_a_stream_and_never_cuts_it(tiny, home):
    hidden = np.random.default_rng(0).normal(size=(500, 96))

    def work(client):
        return asyncio.gather(*(client.forward(hidden * scale, (1, 6)) for scale in range(1, 7)))

    expected = await alone(tiny, home, work)
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node(settings={"relay_bytes_per_s": 125_000})
        for layers in [(0, 3), (3, 6)]:
            await swarm.add_node(layers, accepts_calls=False)
        client, began = await swarm.add_client(wait=0), now()
        assert np.array_equal(await work(client), expected)
        assert 10 < 0.9 * relay.node.relay.relayed_bytes / 125_000 < now() - began
        assert sum(node.node.describe().tokens_computed for node in swarm.nodes) == 2 * 6 * 500


@virtual
async def test_without_a_relay_the_node_names_the_fix_and_nobody_counts_on_it(tiny, home, caplog):
    async with VirtualSwarm(tiny, home) as swarm:
        no_relay = {"relay_bytes_per_s": 0}
        await swarm.add_node((0, 3), settings=no_relay)
        began = now()
        await swarm.add_node((3, 6), compute_s=0.001, settings={"announce": Address("10.9.9.9", 1)})
        assert (now() - began < 15, "10.9.9.9:1" in caplog.text, "--announce" in caplog.text) == (True, True, True)
        assert (await status(swarm)).missing() == [(3, 6)]
        spare = await swarm.add_node((3, 6), settings=no_relay)
        began = now()
        stream = await ask(await swarm.add_client())
        assert (stream.route[1].peer_id, now() - began < 5) == (spare.peer_id, True)


@virtual
async def test_a_relay_leads_only_to_its_guests_and_cannot_pass_off_another_peer(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node()
        guest = await swarm.add_node(accepts_calls=False)
        connection = Connection(swarm.net.add_machine().host, [relay.address])
        await connection.join()
        stranger = m.Contact("b" * 64, (f"relay:{relay.address}",))
        with pytest.raises(PeerError, match="no longer behind its relay"):
            await connection.peers.connect(stranger)
        relay.node.relay._guests[stranger.peer_id] = relay.node.relay._guests[guest.peer_id]
        with pytest.raises(PeerError, match="not bbbbbbbb"):
            await connection.peers.connect(stranger)
        await connection.close()


def test_a_relay_is_sought_only_where_it_lets_more_peers_in():
    outside, indoors = (Neighbour(Locality(n), m.Contact(str(n) * 64, ())) for n in (0, 1))
    reached, missed = (lambda witness, at=at: Verdict(witness, at, "") for at in ("here", ""))
    assert choose_relays(Locality.PRIVATE, [outside, indoors], [reached(outside), reached(indoors)]) == [outside]
    assert choose_relays(Locality.PRIVATE, [outside, indoors], [missed(outside), reached(indoors)]) == [outside]
    assert choose_relays(Locality.PRIVATE, [indoors], [reached(indoors)]) == []
    assert choose_relays(Locality.PUBLIC, [indoors], [missed(indoors)]) == []
    assert choose_relays(Locality.PUBLIC, [outside, indoors], [reached(outside), missed(indoors)]) == []


@pytest.mark.parametrize("joins", ["a third node", "the original"])
@pytest.mark.parametrize("is_hidden", [False, True])
@virtual
async def test_a_copy_notices_its_original_before_it_announces_itself(tiny, home, joins, is_hidden):
    async with VirtualSwarm(tiny, home) as swarm:
        third = await swarm.add_node()
        original = await swarm.add_node((0, 6), accepts_calls=not is_hidden)
        stream, began = await ask(await swarm.add_client()), now()
        first = original if joins == "the original" and not is_hidden else third
        with pytest.raises(DuplicateIdentityError):
            copied = replace(original.machine.host.identity, starts=2)
            await swarm.add_node((0, 3), identity=copied, settings={"join": [first.address]})
        assert now() - began < 10
        assert [(node.peer_id, node.offer.stop) for node in (await status(swarm)).nodes] == [(original.peer_id, 6)]
        assert (len(await collect(stream)), stream.failovers) == (50, 0)


@pytest.mark.parametrize("odd", [" 11.0.0.9:1", f"{'a' * 64}@11.0.0.9:1", "relay:x@", "wss://[", ""])
@virtual
async def test_a_relays_odd_address_harms_no_guest(tiny, home, odd):
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node()
        relay.node._reachability._own_addresses = lambda: (relay.address.endpoint, odd)
        await until(lambda: odd in relay.node._peers.addresses)
        assert (await swarm.add_node(accepts_calls=False)).node.describe().reachability == "relayed"
