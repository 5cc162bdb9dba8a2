"""From a relayed link to a direct one: on the in-memory network, and the sockets for it on loopback."""

import asyncio
import socket

import pytest

from layerswarm.cli.commands.status import format_model
from layerswarm.cli.doctor_checks import judge_nat
from layerswarm.client.discovery.connection import Connection
from layerswarm.client.discovery.survey import survey, with_links
from layerswarm.common.errors import LocalError, PeerError
from layerswarm.node.p2p.addresses import merge_families
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.nat import traversal
from layerswarm.protocol.transport.nat.observer import NatKind, classify_nat
from layerswarm.protocol.transport.nat.puncher import ATTEMPT_S
from layerswarm.protocol.transport.peers import Peers
from layerswarm.protocol.transport.websocket import WebSocketNetwork
from layerswarm.sim_net.virtual import VirtualSwarm
from support.network.echo import step_of
from support.swarms import SAMPLED, alone, collect, now, some_ids, take, until, virtual
from support.systems import wine_gap

HALVES = [(0, 3), (3, 6)]
DELAY_S = 0.025


def ask(client):
    return client.generate(some_ids(20), max_tokens=60, **SAMPLED)


def in_a_home(swarm, keeps_ports=True):
    machine = swarm.net.add_machine(DELAY_S)
    machine.accepts_calls = False
    machine.keeps_ports = keeps_ports
    return machine


async def add_hidden(swarm, layers=None, keeps_ports=True, **options):
    return await swarm.add_node(layers, machine=in_a_home(swarm, keeps_ports), accepts_calls=False, **options)


def peers_of(node):
    return node.node._peers


async def relayed_link(one, other):
    link = await peers_of(one).dial_afresh(m.Contact(other.peer_id, peers_of(other).addresses))
    assert link.is_relayed
    return link


async def look_from_outside(swarm, machine=None):
    connection = Connection((machine or swarm.net.add_machine()).host, [swarm.nodes[0].address])
    await connection.join()
    return connection


@pytest.mark.parametrize("keeps_ports", [True, False])
@virtual
async def test_a_running_stream_leaves_the_relay_if_a_hole_opens_and_notices_nothing(tiny, home, keeps_ports):
    expected = await alone(tiny, home, lambda client: collect(ask(client)))
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node(delay_s=DELAY_S)
        nodes = [await add_hidden(swarm, layers, keeps_ports) for layers in HALVES]
        stream = ask(await swarm.add_client(in_a_home(swarm), draft=None))
        tokens = await take(stream, 30)
        links = peers_of(nodes[0]).links_to(nodes[1].peer_id)
        assert {link.is_relayed for link in links if link.circuit} == {not keeps_ports}
        before = relay.node.relay.relayed_bytes
        if keeps_ports:
            relay.kill()
        assert (tokens + await collect(stream), stream.failovers) == (expected, 0)
        assert (relay.node.relay.relayed_bytes == before) == keeps_ports


@virtual
async def test_status_and_the_doctor_tell_direct_from_relayed(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for _ in range(2):
            await swarm.add_node(delay_s=DELAY_S)
        first = await add_hidden(swarm, (0, 2))
        await relayed_link(first, await add_hidden(swarm, (2, 4), settings={"nickname": "Ann"}))
        await relayed_link(first, await add_hidden(swarm, (4, 6), False, settings={"nickname": "Bob"}))
        await asyncio.sleep(10)
        for keeps_ports, verdict, words in ((True, "ok", "port-preserving"), (False, "warn", "symmetric:")):
            connection = await look_from_outside(swarm, in_a_home(swarm, keeps_ports))
            (model,) = await survey(connection)
            lines = format_model(await with_links(connection, model)).splitlines()
            direct, relayed = lines[3].split("; ")
            assert direct.startswith("    links: direct to") and "Ann" in direct
            assert relayed.startswith("relayed to") and "Bob" in relayed
            finding = judge_nat(*await connection.peers.find_nat())
            assert (finding.verdict, words in finding.text) == (verdict, True)
            await connection.close()


@pytest.mark.parametrize("secret", [None, b"s" * 32])
@virtual
async def test_every_relayed_link_of_a_pair_moves_in_mid_flight_and_keeps_its_order(tiny, home, secret):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node(delay_s=DELAY_S, settings={"relay_bytes_per_s": 400_000, "secret": secret})
        one, other = [await add_hidden(swarm, settings={"secret": secret}) for _ in range(2)]
        links = await asyncio.gather(relayed_link(one, other), relayed_link(other, one))
        arrived = {}
        for node in (one, other):
            peers_of(node).handle(m.Step, lambda link, step: arrived.setdefault(link, []).append(step))
        steps = [step_of(m.HopKey("a" * 64, b"s" * 16, 0, 1), position, 1 + position % 12) for position in range(100)]

        async def send_all(link):
            for step in steps:
                link.send(step)
                await asyncio.sleep(0.1)

        ends = [*peers_of(one).links_to(other.peer_id), *peers_of(other).links_to(one.peer_id)]
        await asyncio.gather(*map(send_all, ends))
        await asyncio.sleep(1)
        assert [(link.failure, link.is_relayed) for link in links] == [(None, False)] * 2
        assert list(arrived.values()) == [steps] * 4


@virtual
async def test_a_stream_outlives_its_punched_links(tiny, home):
    expected = await alone(tiny, home, lambda client: collect(ask(client)))
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node(delay_s=8 * DELAY_S)
        nodes = [await add_hidden(swarm, layers) for layers in HALVES]
        machine = in_a_home(swarm)
        stream = ask(await swarm.add_client(machine, draft=None))
        tokens = []
        for ends in ((nodes[0].machine, nodes[1].machine), (machine, nodes[1].machine)):
            tokens += await take(stream, 20)
            assert any(pipe.far_end is ends[1] for pipe in ends[0].pipes)
            swarm.net.cut(*ends)
        assert tokens + await collect(stream) == expected


@pytest.mark.parametrize("why", ["random ports", "switched off", "the release"])
@virtual
async def test_a_link_that_cannot_be_direct_stays_and_is_tried_ever_more_rarely(tiny, home, monkeypatch, caplog, why):
    async with VirtualSwarm(tiny, home) as swarm:
        await swarm.add_node()
        one = await add_hidden(swarm)
        monkeypatch.setenv("LAYERSWARM_NO_HOLE_PUNCH", str(why == "switched off"))
        other = await add_hidden(swarm, keeps_ports=why != "random ports")
        asked = []
        answer = (lambda *_: None) if why == "the release" else peers_of(other)._handlers[m.Punch]
        peers_of(other).handle(m.Punch, lambda *request: asked.append(now()) or answer(*request))
        link = await relayed_link(one, other)
        for _ in range(int(2 * traversal.RETRY_S / 50)):
            await asyncio.sleep(50)
            await link.request(m.Describe(), m.Description)
        assert (link.is_relayed, len(asked)) == (True, 2 * traversal.ATTEMPTS_PER_ROUND)
        assert not caplog.records


@virtual
async def test_a_peer_can_neither_aim_a_punch_at_a_forbidden_address_nor_take_anothers_link(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        relay = await swarm.add_node()
        one, other = [await add_hidden(swarm, keeps_ports=False) for _ in range(2)]
        link = await relayed_link(one, other)
        await asyncio.sleep(30)
        swarm.net.dialled.clear()
        direct = peers_of(relay).open_link(other.peer_id)
        direct.send(m.Sync(("10.9.9.8:1",)))
        link.send(m.Sync(("127.0.0.1:1", "example.org:1", "ws://10.9.9.7", "10.9.9.9:1")))
        link.send(m.Sync(("10.9.9.6:1",)))
        await asyncio.sleep(ATTEMPT_S)
        assert swarm.net.dialled - {relay.machine.ip} == {"10.9.9.9"}

        ticket = (await link.request(m.PrepareMove(), m.MoveTicket)).ticket
        circuit = peers_of(relay).circuits.open(direct, is_direct=True)
        direct.send(m.Move(ticket, circuit.number))
        with pytest.raises(PeerError):
            await circuit.receive()
        assert await link.request(m.Describe(), m.Description)


@virtual
async def test_a_node_whose_relay_is_frozen_answers_through_its_other_one(tiny, home):
    async with VirtualSwarm(tiny, home) as swarm:
        for _ in range(2):
            await swarm.add_node(delay_s=DELAY_S)
        node = await add_hidden(swarm, (0, 6), keeps_ports=False)
        connection = await look_from_outside(swarm)
        await survey(connection)
        await asyncio.sleep(30)
        swarm.by_id(connection.peers.open_link(node.peer_id).circuit.link.peer_id).machine.freeze()
        for _ in range(3):
            assert [model.missing() for model in await survey(connection)] == [[]]
        await connection.close()


@pytest.mark.parametrize(
    ("observed", "kind"),
    [
        ([], NatKind.UNKNOWN),
        (["192.168.1.2:7447"], NatKind.NONE),
        (["11.0.0.2:7447"], NatKind.PORT_PRESERVING),
        (["11.0.0.2:5"], NatKind.PORT_CHANGING),
        (["11.0.0.2:5", "11.0.0.2:5"], NatKind.ENDPOINT_INDEPENDENT),
        (["11.0.0.2:7447", "11.0.0.2:6"], NatKind.ENDPOINT_DEPENDENT),
    ],
)
def test_the_kind_of_nat_follows_from_what_peers_see(observed, kind):
    addresses = [Address.parse(each) for each in observed]
    assert classify_nat([Address("192.168.1.2", 7447)], addresses) == kind
    assert all(each in judge_nat(kind, addresses).text for each in observed)


def test_both_families_are_offered_only_where_no_router_is_in_the_way():
    assert merge_families(["11.0.0.1"], ["2a00::1", "2a00::2"]) == ["11.0.0.1", "2a00::1"]
    assert merge_families(["192.168.1.2"], ["2a00::1"]) == ["192.168.1.2"]
    assert merge_families([], ["2a00::1"]) == ["2a00::1"]


@pytest.fixture
async def new_peers(tmp_path):
    made = []

    def make():
        identity = client_identity(tmp_path / str(len(made)))
        made.append(Peers(identity, WebSocketNetwork(identity)))
        return made[-1]

    yield make
    for peers in made:
        await peers.close()


SHARES_A_LISTENERS_PORT = wine_gap("binds no second socket to a port that listens")


@pytest.mark.parametrize("listens", [pytest.param(True, marks=SHARES_A_LISTENERS_PORT), False])
async def test_a_process_dials_from_its_own_port_which_no_second_node_can_take(new_peers, listens):
    own, observer = new_peers(), new_peers()
    await own.dial(Address("127.0.0.1", await observer.listen(Address("127.0.0.1", 0))))
    port = await own.listen(Address("127.0.0.1", 0)) if listens else None
    kind, (observed,) = await own.find_nat()
    assert kind == NatKind.NONE
    if listens:
        assert observed.port == port
        with pytest.raises(LocalError, match="Cannot listen"):
            await new_peers().listen(observed)
        assert (await new_peers().dial(observed)).peer_id == own.peer_id


@SHARES_A_LISTENERS_PORT
async def test_the_side_that_connects_can_be_the_listener_and_drops_a_peer_that_never_speaks(new_peers):
    own = new_peers()
    await own.listen(Address("127.0.0.1", 0))
    loop = asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", 0)) as far:
        far.setblocking(False)
        for speaks in (False, True):  # the second finds the same two ports free
            inviting = asyncio.create_task(own._network.invite_from_own_port(*far.getsockname()))
            reader, writer = await asyncio.open_connection(sock=(await loop.sock_accept(far))[0])
            await until(lambda count=1 + speaks: len(own._network._listener.gater._origins) == count)
            await asyncio.sleep(0)
            if speaks:
                writer.write(b"GET /layerswarm HTTP/1.1\r\nHost: a\r\n\r\n")
                assert b" 426 " in await reader.readline()
            inviting.cancel()
            with pytest.raises(ConnectionError):
                await reader.read()
            writer.close()
