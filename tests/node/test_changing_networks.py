"""A node that starts before its machine has a network, as one that starts at login may. No socket is opened."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from layerswarm.node.p2p import addresses, discovery, port_map
from layerswarm.protocol.transport.address import DEFAULT_PORT, Address
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import until, virtual


@pytest.fixture
def own_ips(monkeypatch):
    """The IP addresses that the nodes' machines have, which a test changes."""
    ips = ["127.0.0.1"]
    monkeypatch.setattr(addresses, "offered_addresses", lambda _listen, port, _: [Address(ip, port) for ip in ips])
    return ips


@virtual
async def test_mdns_starts_anew_with_the_machines_new_address(tiny, home, own_ips, monkeypatch):
    open_lans = []

    @asynccontextmanager
    async def open_lan():
        lan = SimpleNamespace(found=asyncio.Queue(), ips=None)
        lan.announce = lambda _peer_id, ips, _port: setattr(lan, "ips", ips)
        open_lans.append(lan)
        try:
            yield lan
        finally:
            open_lans.remove(lan)

    monkeypatch.setattr(discovery, "open_lan", open_lan)
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node(settings={"mdns": True})
        neighbour = await swarm.add_node(settings={"join": []})
        (first,) = open_lans
        await asyncio.sleep(60)
        assert (open_lans, first.ips) == ([first], ["127.0.0.1"])

        own_ips[:] = [node.machine.ip]
        await until(lambda: [lan.ips for lan in open_lans] == [own_ips])
        assert open_lans[0] is not first
        open_lans[0].found.put_nowait(Address(neighbour.machine.ip, DEFAULT_PORT, neighbour.peer_id))
        await until(lambda: neighbour.peer_id in [each.peer_id for each in node.node._dht.table.closest(node.peer_id)])
    assert not open_lans


@virtual
async def test_the_router_is_asked_for_a_port_once_there_is_one(tiny, home, own_ips, monkeypatch):
    outside = Address("8.0.0.1", DEFAULT_PORT)

    async def hold(self):
        self.address = outside
        self.is_known.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(port_map.PortMap, "_hold", hold)
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node(settings={"port_map": True})
        await asyncio.sleep(60)
        assert outside.endpoint not in node.node._peers.addresses
        own_ips[:] = [node.machine.ip]
        await until(lambda: node.node._peers.addresses[0] == outside.endpoint)
