"""A node among peers that mean it harm."""

import asyncio
import hashlib
import logging
from contextlib import asynccontextmanager, suppress

import msgpack
import msgspec
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from layerswarm.cli.commands.status import format_model
from layerswarm.client import AsyncSwarm, JoinError, NoRouteError
from layerswarm.client.discovery.connection import Connection, client_host
from layerswarm.client.discovery.survey import survey
from layerswarm.common.errors import PeerError
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.attachments import TaskInput
from layerswarm.protocol.masks import deflate_mask
from layerswarm.protocol.transport.address import Address, Locality, locality_of
from layerswarm.protocol.transport.peers import Peers
from layerswarm.sim_net.clock import run_in_virtual_time
from layerswarm.sim_net.testing.flood import Flood
from layerswarm.sim_net.virtual import VirtualSwarm
from support.hostile import seeded, variations
from support.swarms import SAMPLED, collect, take, until, virtual
from support.systems import lists_connections

ROW = {"dtype": "bf16", "shape": [1, 96], "values": bytes(192)}
HOSTILE_TEXT = "x\x1b[2J\x9b\r\nError: forged\u2028"


def ask(client, tokens=30):
    return client.generate([5, 6], max_tokens=tokens, **SAMPLED)


@asynccontextmanager
async def beside_a_real_stream(local, tiny):
    node = await asyncio.to_thread(local.start, (0, 5))
    await asyncio.to_thread(local.start, (5, 6))
    async with AsyncSwarm(tiny, local.addresses) as client:
        expected = await collect(ask(client))
        begun = await take(stream := ask(client), 3)
        yield node, client
        assert begun + await collect(stream) == expected


@pytest.mark.slow
async def test_each_malformed_message_gets_an_error_or_a_closed_link(tiny, local, tmp_path):
    async with beside_a_real_stream(local, tiny) as (node, _):
        host, address = client_host(tmp_path), Address.parse(node.address)
        key = {"client": host.identity.peer_id, "session": bytes(16), "start": 2, "stop": 4}
        step = {"key": key, "epoch": 0, "position": 0, "ids": [0]}
        before = psutil.Process(node.process.pid).memory_info().rss

        def framed(payload):
            return len(payload).to_bytes(4) + payload

        async def send_raw(content):
            pipe = await host.network.dial(address.host, address.port)
            pipe._tunnel._tls.write(content)
            await pipe._flush()
            with pytest.raises(PeerError, match="closed"):
                await pipe.receive()
            await pipe.close()

        tensors = (ROW | {"dtype": "complex"}, ROW | {"shape": [2, 96]})
        steps = [msgpack.packb({"type": "step", "body": step | {"activations": each}}) for each in tensors]
        huge = b"\xff\xff\xff\xff"
        await asyncio.gather(*map(send_raw, [framed(b"\xc1" * 9), huge, *map(framed, steps)]))
        pipe = await host.network.dial(address.host, address.port)
        await pipe.send(codec.encode(m.Describe(), request=1))
        fingerprint = codec.decode(await pipe.receive()).message.offer.fingerprint
        await pipe.send(
            codec.encode(m.Open(m.HopKey(**key | {"stop": 6}), 0, fingerprint, "forward", (0,), key["client"], None))
        )
        assert codec.decode(await pipe.receive()).message.reason == "holds layers 0:5, not 2:6"
        await pipe.close()
        await host.network.close()
        assert psutil.Process(node.process.pid).memory_info().rss - before < 20e6


@pytest.mark.slow
@lists_connections
async def test_in_a_flood_a_node_keeps_to_its_limits_and_takes_a_new_client(tiny, local, tmp_path):
    limits = ["handshakes-per-address=20", "sessions-per-client=10", "connects-per-second=1000"]
    node = await asyncio.to_thread(local.start, (0, 6), limit=limits)
    process, flood = psutil.Process(node.process.pid), Flood(Address.parse(node.address).port, tmp_path, count=40)
    async with AsyncSwarm(tiny, local.addresses) as client:
        expected, files = await collect(ask(client)), len(process.net_connections())
    flooding = asyncio.create_task(flood.run_forever())
    try:
        await until(lambda: len(flood.begun) == 3 and min(flood.begun.values()) > 40, 120)
        await until(lambda: len(process.net_connections()) <= files + 22)
        while True:  # it has the flood's address, so it may be turned away with it
            with suppress(JoinError):
                async with AsyncSwarm(tiny, local.addresses) as client:
                    assert await collect(ask(client)) == expected
                    break
        assert not flooding.done()
    finally:
        flooding.cancel()
        await asyncio.wait([flooding])


def later_messages(plan, step, node):
    """Return sound messages for drafts and masks on the ring, sealed outputs, attachments, tasks and punching."""
    key = plan.key
    content = msgspec.msgpack.encode(TaskInput((2,), (1, 2)))
    digest = hashlib.sha256(content).digest()
    on_ring = replace(plan, epoch=1, ring=m.Successor(node, 6), ring_from=node.peer_id, budget=9)
    return [
        replace(on_ring, is_masked=True, drafts=m.DraftTerms(1.0, 0.01, runner_ups=True)),
        replace(plan, epoch=1, numerics="bf16 cpu-kernels/1", keeps_outputs=True, attachments=(digest,)),
        replace(step, epoch=1, guesses=1, runner_ups=(m.RunnerUp(2, 3),)),
        m.PathMask(key, 1, 2, deflate_mask(b"\xff" * 33), (), 4),
        m.Facts(key, 0, 2, (3,)),
        m.ReadOutputs(key, 1, digest, 0, 1),
        m.Attach(digest, len(content), 0, content),
        m.Task(1, plan.fingerprint, "embed", 0, 6, digest),
        m.Detach((digest,)),
        m.Part(codec.encode(step), is_last=True),
        m.Move(1, 1),
    ]


@pytest.mark.slow
@seeded(25)
@given(data=st.data())
def test_no_well_typed_message_upsets_a_node(tiny, home, data):
    async def main():
        async with VirtualSwarm(tiny, home) as swarm:
            node = await swarm.add_node((0, 6))
            client = await swarm.add_client()
            expected, machine = await collect(ask(client, 8)), swarm.net.add_machine()
            begun, peers = await take(stream := ask(client, 8), 2), Peers(machine.host.identity, machine)
            me, start = peers.peer_id, data.draw(st.sampled_from([0, 2]))
            key, contact = m.HopKey(me, bytes(16), start, 6), m.Contact(me, ("10.0.0.99:1",))
            plan = m.Open(key, 0, node.node.describe().offer.fingerprint, "generate", (1, 2), me, None, 1)
            step = m.Step(key, 0, 0, (1, 2), m.Tensor("bf16", (2, 96), bytes(384)))
            sound = [plan, replace(plan, epoch=1), replace(plan, successor=m.Successor(contact, 6)), step]
            sound += [replace(step, position=2), m.Mask(key, 0, 2, b"\1"), m.Budget(key, 0, 9), m.Close(key, 0)]
            sound += [
                m.Resume(key, 0, key),
                m.Holding(key, 0, 1),
                m.Find(me, contact.addresses),
                m.DialBack(contact.addresses),
            ]
            sound += [m.Heartbeat(key, 0), m.Bridge(1, me), m.Bridged(1), m.Piece(1, b"x"), m.Credit(1, 1), m.Reserve()]
            sound += later_messages(plan, step, m.Contact(node.peer_id, (node.address.endpoint,)))
            for message in [plan, *data.draw(st.lists(st.sampled_from(sound), min_size=8, max_size=20))]:
                (await peers.dial(node.address)).send(data.draw(variations(message)))
                await asyncio.sleep(0.02)
            assert (begun + await collect(stream), stream.failovers) == (expected, 0)
            await peers.close()

    run_in_virtual_time(main())


@pytest.mark.parametrize(
    ("locality", "ips"),
    [
        (Locality.PUBLIC, ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8"]),
        (
            Locality.PRIVATE,
            ["10.1.2.3", "192.168.0.1", "100.64.0.1", "fd12::1", "fec0::1", "::ffff:10.0.0.1", "2002:a00:1::"],
        ),
        (Locality.LOOPBACK, ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "64:ff9b::7f00:1"]),
        (Locality.FORBIDDEN, ["169.254.1.1", "fe80::1", "64:ff9b::a9fe:101", "0.0.0.0", "0.1.2.3", "::", "::7f00:1"]),
        (Locality.FORBIDDEN, ["224.0.0.251", "255.255.255.255", "fd00:ec2::254", "100.100.100.200"]),
    ],
)
def test_how_local_an_address_is(locality, ips):
    assert {ip: locality_of(ip) for ip in ips} == dict.fromkeys(ips, locality)


@virtual
async def test_no_message_makes_a_public_node_dial_a_local_address(tiny, home):
    local = ("10.0.0.77:1", "127.0.0.1:1", "169.254.0.1:1", "ws://[::ffff:10.0.0.77]", f"relay:{'e' * 64}@10.0.0.77:1")
    async with VirtualSwarm(tiny, home) as swarm:  # it has no sockets
        node = await swarm.add_node((0, 6), machine=swarm.net.add_machine(ip="8.0.0.1"))
        machine = swarm.net.add_machine(ip="8.0.0.2")
        peers, contact = Peers(machine.host.identity, machine), m.Contact("f" * 64, (*local, "8.0.0.3:1"))
        peers.handle(m.Find, lambda *_: m.Found((contact,), local))
        link, onward = await peers.dial(node.address), m.Successor(contact, 6)
        key, fingerprint = m.HopKey(peers.peer_id, bytes(16), 0, 3), node.node.describe().offer.fingerprint
        plan = m.Open(key, 0, fingerprint, "generate", (1,), peers.peer_id, onward)
        link.send(plan)
        link.send(replace(plan, key=replace(key, stop=6), successor=None, ring=onward))
        await link.request(m.Find(peers.peer_id, local), m.Found)
        assert not (await link.request(m.DialBack(local), m.DialledBack)).reached
        await asyncio.sleep(70)
        assert swarm.net.dialled == {"8.0.0.1", "8.0.0.3"}
        await peers.close()


@virtual
async def test_a_peers_text_reaches_no_terminal_or_log_raw(tiny, home, caplog):
    caplog.set_level(logging.DEBUG, "layerswarm.client")
    async with VirtualSwarm(tiny, home) as swarm:
        node = await swarm.add_node((0, 6), name=HOSTILE_TEXT)

        def tamper(sender, _receiver, payload):
            match codec.decode(payload):
                case m.Progress() as progress, *_:
                    return codec.encode(m.Failed(progress.key, progress.epoch, "gone", HOSTILE_TEXT))
                case m.Description(offer=m.Offer() as offer), _, number:
                    return codec.encode(m.Description(replace(offer, addresses=(HOSTILE_TEXT,))), reply_to=number)
            return payload

        swarm.net.tamper = tamper
        with pytest.raises(NoRouteError) as raised:
            await ask(await swarm.add_client(wait=0))
        await (connection := Connection(swarm.net.add_machine().host, [node.address])).join()
        shown = [str(raised.value), *format_model((await survey(connection))[0]).split("\n")]
        await connection.close()
    logged = [record.getMessage() for record in caplog.records]
    assert all(line.isprintable() and not line.startswith("Error") for line in shown + logged)
    assert [sum("forged" in line for line in lines) > 0 for lines in (shown[:1], shown[1:], logged)] == [True] * 3
