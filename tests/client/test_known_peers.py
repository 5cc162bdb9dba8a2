"""Joining through remembered peers when the bootstrap peer is down."""

import asyncio
import json
import logging
from dataclasses import replace
from typing import Literal

import msgspec
import pytest

from layerswarm.client import AsyncSwarm, JoinError, Swarm
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.protocol.messages import Contact
from layerswarm.protocol.transport.address import Address
from layerswarm.sim_net.virtual import VirtualSwarm
from support.swarms import collect, run_command, virtual

STRANGER = "ab" * 32


class FirstFormat(msgspec.Struct):
    """The file as it was first released."""

    format: Literal[1]
    join: list[str]
    reach: Literal[0, 1, 2]
    contacts: list[Contact]


@pytest.fixture
def identity(tmp_path):
    return client_identity(tmp_path)


def path_of(identity):
    return identity.path.with_suffix(".peers-open.json")


def open_client(swarm, tiny, home, identity, join):
    machine = swarm.net.add_machine(identity=identity)
    resolve = machine.resolve
    machine.resolve = lambda host: resolve("10.0.0.1" if host == "first.example" else host)
    return AsyncSwarm(tiny, join, home=home, host=machine.host, audit=0)


async def served_by(*arguments):
    async with open_client(*arguments) as client:
        stream = client.generate([5, 6], max_tokens=2, ignore_eos=True)
        await collect(stream)
        return stream.route[0].peer_id


async def two_doors_and_a_node(swarm):
    return [await swarm.add_node(), await swarm.add_node(), await swarm.add_node((0, 6))]


# What was given in the last run, and what is given in this one. The first two nodes are down.
SPELLINGS = {
    "the same": (["{0.endpoint}"], ["{0.endpoint}"]),
    "with its id": (["{0.endpoint}"], ["{0}"]),
    "without its id": (["{0}"], ["{0.endpoint}"]),
    "its id at another place": (["{0.endpoint}"], ["{0.peer_id}@10.0.9.9:7447"]),
    "by name": (["{0.endpoint}"], ["First.example:7447"]),
    "by number": (["first.example:7447"], ["{0.endpoint}"]),
    "one of several": (["{0}", "{1}"], ["{1.endpoint}"]),
    "among others": (["{0}"], ["10.0.9.9:7447", "{0}"]),
    "a remembered peer": (["{0}"], ["{1.endpoint}"]),
}


@pytest.mark.parametrize(
    ("spelling", "trouble"),
    [*((spelling, "refused") for spelling in SPELLINGS), ("the same", "silent"), ("among others", "silent")],
)
@virtual
async def test_a_client_whose_bootstrap_peer_is_down_joins_through_known_peers(
    tiny, home, identity, caplog, spelling, trouble
):
    async with VirtualSwarm(tiny, home) as swarm:
        nodes = await two_doors_and_a_node(swarm)
        before, after = ([text.format(*(n.address for n in nodes)) for text in each] for each in SPELLINGS[spelling])
        await served_by(swarm, tiny, home, identity, before)
        for node in nodes[:2]:
            if trouble == "refused":
                node.kill()
            else:
                node.machine.freeze()
        for join in (after, after, before):
            caplog.clear()
            assert await served_by(swarm, tiny, home, identity, join) == nodes[2].peer_id
            (line,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
            assert "remembered" in line
            assert any(Address.parse(text).endpoint in line for text in join)


@pytest.mark.parametrize("join", ["10.0.9.9:7447", "10.0.0.1:7448", f"{STRANGER}@10.0.0.1:7447"])
@virtual
async def test_an_address_that_may_be_another_swarms_is_not_replaced(tiny, home, identity, join):
    async with VirtualSwarm(tiny, home) as swarm:
        first, *_ = await two_doors_and_a_node(swarm)
        await served_by(swarm, tiny, home, identity, first.address.endpoint)
        first.kill()
        with pytest.raises(JoinError, match="Cannot join the swarm"):
            await served_by(swarm, tiny, home, identity, join)


@virtual
async def test_the_peers_of_one_swarm_never_stand_in_for_the_address_of_another(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        first, *_ = await two_doors_and_a_node(swarm)
        other = await swarm.add_node((0, 6), delay_s=0.2, settings={"join": []})
        await served_by(swarm, tiny, home, identity, first.address)
        first.kill()
        assert await served_by(swarm, tiny, home, identity, other.address) == other.peer_id
        with pytest.raises(JoinError):
            await served_by(swarm, tiny, home, identity, first.address)


@virtual
async def test_a_swarm_found_nearby_is_not_filed_under_the_last_bootstrap_peer(tiny, home, identity, monkeypatch):
    async with VirtualSwarm(tiny, home) as swarm:
        first, *_ = await two_doors_and_a_node(swarm)
        nearby = await swarm.add_node((0, 6), settings={"join": []})
        await served_by(swarm, tiny, home, identity, first.address)
        monkeypatch.setattr("layerswarm.client.discovery.connection.is_mdns_allowed", lambda: True)
        monkeypatch.setattr(
            "layerswarm.client.discovery.connection.Connection._search_lan", lambda self: self.dht.greet(nearby.address)
        )
        assert await served_by(swarm, tiny, home, identity, []) == nearby.peer_id
        first.kill()
        with pytest.raises(JoinError):
            await served_by(swarm, tiny, home, identity, first.address)


@virtual
async def test_a_bootstrap_peer_that_wants_a_secret_is_not_passed_over(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        first, *_ = await two_doors_and_a_node(swarm)
        await served_by(swarm, tiny, home, identity, first.address.endpoint)
        first.kill()
        await swarm.add_node(machine=swarm.net.add_machine(ip="10.0.0.1"), settings={"join": [], "secret": b"s" * 32})
        with pytest.raises(JoinError, match="--secret-file"):
            await served_by(swarm, tiny, home, identity, first.address.endpoint)


@virtual
async def test_a_run_that_asks_nothing_forgets_nobody(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        first, _, node = await two_doors_and_a_node(swarm)
        await served_by(swarm, tiny, home, identity, first.address)
        async with open_client(swarm, tiny, home, identity, first.address):
            pass
        first.kill()
        assert await served_by(swarm, tiny, home, identity, first.address) == node.peer_id


@virtual
async def test_a_file_of_the_first_format_opens_and_what_is_written_fits_that_format(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        first, _, node = await two_doors_and_a_node(swarm)
        contacts = [{"peer_id": node.peer_id, "addresses": [node.address.endpoint]}]
        stored = {"format": 1, "join": [first.address.endpoint], "reach": 1, "contacts": contacts}
        path_of(identity).write_text(json.dumps(stored))
        first.kill()
        assert await served_by(swarm, tiny, home, identity, first.address) == node.peer_id
        written = msgspec.json.decode(path_of(identity).read_bytes(), type=FirstFormat)
        assert written.join == [str(first.address)]
        assert node.peer_id in {contact.peer_id for contact in written.contacts}


@pytest.mark.parametrize("join", [["{0}"], ["{1.endpoint}"], ["{0.endpoint}", "10.0.1.1:7447"]], ids=str)
@virtual
async def test_a_node_whose_bootstrap_peer_is_down_joins_through_known_peers(tiny, home, identity, join):
    async with VirtualSwarm(tiny, home) as swarm:
        *doors, survivor = await two_doors_and_a_node(swarm)

        async def start(texts):
            machine = swarm.net.add_machine(identity=identity, ip="10.0.1.1")
            addresses = [Address.parse(text.format(*(door.address for door in doors))) for text in texts]
            async with asyncio.timeout(30):
                return await swarm.add_node((0, 3), machine=machine, settings={"join": addresses})

        await (await start(["{0.endpoint}"])).stop()
        for door in doors:
            door.kill()
        restarted = await start(join)
        async with open_client(swarm, tiny, home, None, restarted.address) as client:
            assert survivor.peer_id in {hop.peer_id for hop in (await client.generate([5])).route}


@virtual
async def test_a_node_given_only_its_own_address_starts_a_swarm_of_its_own(tiny, home, identity):
    async with VirtualSwarm(tiny, home) as swarm:
        other = await swarm.add_node((0, 6))
        own = Address("10.0.1.1", 7447)
        for join, known in (([own, other.address], 1), ([replace(own, peer_id=identity.peer_id)], 0)):
            machine = swarm.net.add_machine(identity=identity, ip=own.host)
            node = await swarm.add_node(machine=machine, settings={"join": join})
            await asyncio.sleep(6)
            assert len(node.node._dht.table) == known
            await node.stop()


@pytest.mark.slow
def test_every_command_gets_past_a_bootstrap_peer_that_is_down(tiny, local, tmp_path):
    first = local.start((0, 3))
    local.start((0, 6))
    joining = ["--join", first.address, "--home", tmp_path]
    assert run_command("status", *joining).returncode == 0
    first.kill()
    for command in (["status"], ["doctor"], ["chat", "Hi", "--model", tiny, "--max-tokens", 2]):
        result = run_command(*command, *joining)
        assert (result.returncode, "remembered" in result.stdout + result.stderr) == (0, True), result
    with Swarm(tiny, first.address, home=tmp_path) as swarm:
        assert len(swarm.score([5, 6])) == 1
