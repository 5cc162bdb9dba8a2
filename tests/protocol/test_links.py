import asyncio
import contextlib
import socket
import ssl
from unittest import mock

import aiohttp
import msgpack
import pytest
from aiohttp import web

from layerswarm.common.errors import PeerError
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.protocol.transport import tls, websocket
from layerswarm.protocol.transport.address import Address, Locality
from layerswarm.protocol.transport.link import MAX_QUEUED_BYTES
from layerswarm.protocol.transport.peers import Peers
from layerswarm.protocol.transport.websocket import WebSocketNetwork
from layerswarm.sim_net.memory import MemoryNet
from support.swarms import until, virtual

KEY = m.HopKey("a" * 64, b"s" * 16, 1, 2)


def big_step(size):
    return m.Step(KEY, 0, 0, (1,), m.Tensor("bf16", (1, size // 2), b"secret!!" * (size // 8)))


@pytest.fixture
async def pair(tmp_path):
    identities = [client_identity(tmp_path / name) for name in ("listener", "dialer")]
    listener, dialer = (Peers(identity, WebSocketNetwork(identity)) for identity in identities)
    listener.handle(m.Describe, lambda link, _: m.Description(sessions=int(link.peer_id == dialer.peer_id)))
    yield listener, dialer, Address("127.0.0.1", await listener.listen(Address("127.0.0.1", 0)))
    await dialer.close()
    await listener.close()


@contextlib.asynccontextmanager
async def web_server(handler):
    application = web.Application()
    application.router.add_get(websocket.PATH, handler)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield Address(*runner.addresses[0])
    await runner.cleanup()


async def test_both_ends_learn_who_the_other_is(pair):
    listener, dialer, address = pair
    link = await dialer.dial(address)
    assert link.peer_id == listener.peer_id
    assert (await link.request(m.Describe(), m.Description)).sessions == 1
    with pytest.raises(PeerError, match="does not serve"):
        await link.request(m.Find("0" * 64), m.Found)


async def test_neither_end_of_a_link_reads_into_a_buffer_that_is_then_shrunk(pair):
    _, dialer, address = pair
    link = await dialer.dial(address)
    read = ssl.SSLObject.read
    with (
        mock.patch.object(socket.socket, "recv", autospec=True, side_effect=socket.SocketType.recv) as recv,
        mock.patch.object(ssl.SSLObject, "read", autospec=True, side_effect=read) as decrypt,
    ):
        await link.request(m.Describe(), m.Description)
    assert [call for call in recv.call_args_list if call.args[1] > 4096] == []  # the loop wakes itself with that many
    assert {type(call.args[-1]) for call in decrypt.call_args_list} == {bytearray}


@pytest.mark.parametrize(("form", "is_proxied"), [("{}", False), ("ws://{}/a", True), ("wss://{}", True)])
@virtual
async def test_the_form_of_an_address_picks_its_transport(form, is_proxied):
    _, (there, here), listener, dialer = await memory_pair()
    address = Address.parse(form.format(f"{there.ip}:1"))
    with mock.patch.object(here, "dial_proxy", wraps=here.dial_proxy) as dial_proxy:
        link = await dialer.dial(address)
    assert (link.peer_id, link.dialled) == (listener.peer_id, address)
    assert dial_proxy.called == is_proxied


async def test_another_peer_than_the_one_named_is_refused(pair):
    _, dialer, address = pair
    with pytest.raises(PeerError, match="not bbbbbbbb"):
        await dialer.dial(Address(address.host, address.port, "b" * 64))


async def test_a_borrowed_certificate_is_no_use_without_its_key(pair, tmp_path):
    _, dialer, address = pair
    network = WebSocketNetwork(Identity(dialer.identity.key, client_identity(tmp_path / "impostor").path))
    with pytest.raises(PeerError):
        await network.dial(address.host, address.port)
    await network.close()


async def test_large_messages_arrive_whole_and_encrypted_and_others_overtake_them(pair, monkeypatch):
    listener, dialer, address = pair
    arrived, on_wire, send = [], [], websocket._send_piece
    monkeypatch.setattr(websocket, "_send_piece", lambda socket, piece: on_wire.append(piece) or send(socket, piece))
    for kind in (m.Step, m.Heartbeat):
        listener.handle(kind, lambda _, message: arrived.append(message))
    link = await dialer.dial(address)
    link.send(big_step(3 << 20))
    link.send(m.Heartbeat(KEY, 0))
    await until(lambda: len(arrived) == 2)
    assert arrived == [m.Heartbeat(KEY, 0), big_step(3 << 20)]
    assert sum(map(len, on_wire)) > 3 << 20
    assert not any(b"secret!!" in piece for piece in on_wire)


async def test_an_oversized_message_closes_only_its_own_link(pair):
    listener, dialer, address = pair
    bad, good = await dialer.dial(address), await dialer.dial(Address(address.host, address.port, listener.peer_id))
    bad.send(big_step(m.MAX_MESSAGE_BYTES))
    await until(lambda: bad.failure)
    assert await good.request(m.Describe(), m.Description)


async def test_a_message_that_is_cut_off_closes_its_link(pair, monkeypatch):
    _, dialer, address = pair
    monkeypatch.setattr(websocket, "READ_TIMEOUT_S", 0.05)
    pipe = await dialer._network.dial(address.host, address.port)
    pipe._tunnel._tls.write((100).to_bytes(4) + bytes(50))
    await pipe._flush()
    with pytest.raises(PeerError, match="closed"):
        await pipe.receive()
    await pipe.close()


async def test_another_protocol_version_is_refused_with_both_versions(pair):
    async def from_the_future(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_bytes(msgpack.packb({"version": 99}))
        await socket.receive()
        await socket.close()
        return socket

    async with web_server(from_the_future) as address:
        with pytest.raises(PeerError, match=r"version 99, and this program speaks version 1"):
            await pair[1].dial(address)


async def test_a_redirect_is_not_followed(pair):
    async def redirect(_):
        raise web.HTTPFound(f"http://{pair[2]}{websocket.PATH}")

    async with web_server(redirect) as address:
        with pytest.raises(PeerError, match="HTTP 302"):
            await pair[1].dial(address)


@pytest.mark.parametrize("greets", [False, True])
@pytest.mark.parametrize("garbage", [b"\xc1" * 50, b"\x16\x03\x03\x00\x02ab" * 9, "text"])
async def test_garbage_in_the_handshake_closes_the_socket(pair, garbage, greets):
    _, dialer, address = pair
    async with aiohttp.ClientSession() as http, http.ws_connect(f"http://{address}{websocket.PATH}") as socket:
        if greets:
            await socket.send_bytes(tls.greeting(dialer.identity))
        await (socket.send_str if isinstance(garbage, str) else socket.send_bytes)(garbage)
        async for _ in socket:
            pass
        assert socket.closed
    assert await (await dialer.dial(address)).request(m.Describe(), m.Description)


async def memory_pair():
    net = MemoryNet()
    machines = [net.add_machine() for _ in range(2)]
    listener, dialer = (Peers(machine.host.identity, machine) for machine in machines)
    await listener.listen(Address(machines[0].ip, 1))
    return net, machines, listener, dialer


@virtual
async def test_a_request_whose_task_fails_is_refused_at_once():
    async def fail():
        raise OSError

    _, machines, listener, dialer = await memory_pair()
    listener.handle(m.Describe, lambda *_: asyncio.create_task(fail()))
    link = await dialer.dial(Address(machines[0].ip, 1))
    with pytest.raises(PeerError, match="refused: this peer failed"):
        await link.request(m.Describe(), m.Description)


@virtual
async def test_a_queue_that_nobody_reads_is_bounded():
    _, machines, _, dialer = await memory_pair()
    link = await dialer.dial(Address(machines[0].ip, 1))
    for _ in range(MAX_QUEUED_BYTES >> 20):
        link.send(big_step(1 << 20))
    assert "does not read" in link.failure


@virtual
async def test_a_peer_cannot_make_us_dial_more_locally_than_we_joined():
    net, machines, listener, dialer = await memory_pair()
    contact = m.Contact(listener.peer_id, ("127.0.0.1:1", "169.254.0.1:1", f"{machines[0].ip}:1"))
    with pytest.raises(PeerError, match="more local"):
        await dialer.connect(contact)
    assert not net.dialled
    dialer.reach = Locality.PRIVATE
    links = await asyncio.gather(dialer.connect(contact), dialer.connect(contact))
    assert links[0] is links[1]
    assert net.dialled == {machines[0].ip}
