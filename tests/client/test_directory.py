"""How long a look at the swarm takes, and whom it finds."""

import asyncio

from layerswarm.client.discovery.connection import Connection
from layerswarm.client.discovery.directory import Directory
from layerswarm.common.errors import PeerError
from layerswarm.protocol import messages as m
from layerswarm.protocol.transport.peers import DIAL_TIMEOUT_S
from layerswarm.sim_net.memory import MemoryNet
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import now, virtual

FINGERPRINT = m.Fingerprint("c" * 64, "d" * 64)


class Scripted(Connection):
    """An address is the number of seconds after which its node answers, if that is within the timeout."""

    def __init__(self, **addresses):
        super().__init__(MemoryNet().add_machine().host, [])
        self.addresses, self.lookup_s = addresses, 0.4

    def _offer(self, addresses):
        return m.Offer("x", FINGERPRINT, 1, 0, 1, "bf16", "", "serving", addresses, 9)

    async def find_offers(self, key):
        await asyncio.sleep(self.lookup_s)
        return {peer: self._offer((address,)) for peer, address in self.addresses.items()}

    async def describe(self, contact):
        delay_s = float(self.addresses.get(contact.peer_id) if contact.addresses[0] in self.addresses.values() else 99)
        await asyncio.sleep(min(delay_s, DIAL_TIMEOUT_S))
        if delay_s > DIAL_TIMEOUT_S:
            raise PeerError("did not answer")
        return m.Description(self._offer(contact.addresses)), delay_s


async def look_again(before, after, lookup_s=0.4):
    connection = Scripted(**before)
    directory = Directory(connection, "x", FINGERPRINT.config, FINGERPRINT.weights)
    try:
        await directory.refresh()
        connection.addresses, connection.lookup_s, began = after, lookup_s, now()
        await directory.refresh()
        return sorted(server.peer_id for server in directory.servers()), now() - began
    finally:
        await directory.close()


@virtual
async def test_a_node_that_has_moved_is_asked_at_its_new_address():
    found, seconds = await look_again({"a": "0.1"}, {"a": "0.2"})
    assert found == ["a"] and seconds < 1


@virtual
async def test_a_known_nodes_pace_sets_the_patience_with_a_new_one():
    assert (await look_again({"a": "0.3"}, {"a": "0.3", "b": "0.8"}))[0] == ["a", "b"]


@virtual
async def test_a_silent_node_and_a_silent_lookup_take_one_timeout_together():
    found, seconds = await look_again({"a": "0.1"}, {}, lookup_s=DIAL_TIMEOUT_S)
    assert found == [] and seconds < 1.1 * DIAL_TIMEOUT_S


@virtual
async def test_a_stranded_client_tries_lost_peers_and_bootstrap_peers_together(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6))
        connection = Connection(swarm.net.add_machine().host, [node.address])
        await connection.join()
        node.machine.freeze()
        await connection.find_offers(FINGERPRINT.config)
        began = now()
        assert await connection.find_offers(FINGERPRINT.config) == {}
        assert now() - began < 1.2 * DIAL_TIMEOUT_S
        await connection.close()
