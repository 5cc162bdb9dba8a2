import asyncio
import contextlib
import sys

import pytest

from layerswarm.common.errors import LocalError, PeerError, SecretError
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.identity.keystore import client_identity
from layerswarm.protocol.identity.secret import read_secret, write_new_secret
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.peers import Peers
from layerswarm.protocol.transport.websocket import WebSocketNetwork
from layerswarm.sim_net.memory import MemoryNet
from support.swarms import virtual

ONE, OTHER = b"1" * 32, b"2" * 32
FORMAT_1 = "layerswarm-secret-1:" + "0123456789abcdef" * 4


def test_a_new_secret_is_private_random_and_never_overwritten(tmp_path):
    for name in "ab":
        write_new_secret(tmp_path / name)
    before = read_secret(tmp_path / "a")
    with pytest.raises(LocalError, match="never overwritten"):
        write_new_secret(tmp_path / "a")
    assert before == read_secret(tmp_path / "a") != read_secret(tmp_path / "b")
    assert sys.platform == "win32" or (tmp_path / "a").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("text", ["{}\n", "{}", "\ufeff{}\r\n\r\n", "  {} \t\n"])
@pytest.mark.parametrize("line", [FORMAT_1, f"{FORMAT_1[:72]}\r\n{FORMAT_1[72:]}"])
def test_a_secret_survives_editors_and_mail(tmp_path, text, line):
    (tmp_path / "key").write_bytes(text.format(line).encode())
    assert read_secret(tmp_path / "key") == bytes.fromhex("0123456789abcdef" * 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a layerswarm secret"),
        (b"hunter2", "not a layerswarm secret"),
        (FORMAT_1[:-1].encode(), "cut short"),
        (FORMAT_1.encode("utf-16"), "not UTF-8"),
        (FORMAT_1.replace("-1:", "-2:").encode(), "later release"),
    ],
)
def test_what_is_no_secret_is_named_and_never_shown(tmp_path, content, message):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(LocalError, match=message) as raised:
        read_secret(tmp_path / "key")
    assert "0123456789abcdef" not in str(raised.value)


@pytest.mark.parametrize(
    ("listener_has", "dialer_has", "message"),
    [(ONE, ONE, None), (ONE, OTHER, "another secret"), (ONE, None, "needs --secret-file"), (None, ONE, "open swarm")],
)
async def test_only_equal_secrets_make_a_link(tmp_path, listener_has, dialer_has, message):
    identities, heard = [client_identity(tmp_path / name) for name in "ab"], []
    secrets = listener_has, dialer_has
    listener, dialer = (Peers(i, WebSocketNetwork(i), s) for i, s in zip(identities, secrets, strict=True))
    listener.handle(m.Describe, lambda *_: heard.append(1) or m.Description())
    address = Address("127.0.0.1", await listener.listen(Address("127.0.0.1", 0)))
    with pytest.raises(SecretError, match=message) if message else contextlib.nullcontext():
        await (await dialer.dial(address)).request(m.Describe(), m.Description)
    assert len(heard) == (message is None)
    await asyncio.gather(dialer.close(), listener.close())


@virtual
async def test_a_stranger_gets_no_proof_and_can_neither_replay_nor_reflect_one():
    net = MemoryNet()
    member, other_member, stranger = (net.add_machine() for _ in range(3))
    one, two = (Peers(machine.host.identity, machine, ONE) for machine in (member, other_member))
    await two.listen(Address(other_member.ip, 1))
    caught = []

    async def reflect(pipe):
        caught.append(await pipe.receive())
        await pipe.send(caught[0])

    await stranger.listen(stranger.ip, 1, reflect)
    with pytest.raises(SecretError):
        await one.dial(Address(stranger.ip, 1))
    pipe = await stranger.dial(other_member.ip, 1)
    await pipe.send(caught[0])
    assert isinstance(codec.decode(await pipe.receive()).message, m.Refusal)
    with pytest.raises(PeerError):
        await pipe.receive()
    assert two.open_link(stranger.peer_id) is None
