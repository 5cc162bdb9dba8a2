"""An encrypted pipe over anything that carries bytes: a WebSocket, or a circuit through a relay."""

import asyncio

from layerswarm.common.errors import PeerError
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.transport.network import Carrier
from layerswarm.protocol.transport.tls import Tunnel, greeting


class TlsPipe:
    def __init__(self, carrier: Carrier, tunnel: Tunnel, read_timeout_s: float) -> None:
        self._carrier, self._tunnel, self._read_timeout_s = carrier, tunnel, read_timeout_s
        self.peer_id, self.origin = tunnel.peer_id, ""

    @property
    def buffered_bytes(self) -> int:
        return self._tunnel.buffered_bytes

    @classmethod
    async def secure(cls, carrier: Carrier, identity: Identity, read_timeout_s: float, *, listening: bool) -> "TlsPipe":
        await carrier.send(greeting(identity))
        pipe = cls(carrier, Tunnel(identity, await carrier.receive(), listening=listening), read_timeout_s)
        while not pipe._tunnel.shake_hands():
            await pipe._flush()
            pipe._tunnel.feed(await carrier.receive())
        await pipe._flush()
        # A refused dialer finishes its handshake all the same, so the listener confirms with an empty message.
        await (pipe.send(b"") if listening else pipe.receive())
        return pipe

    async def send(self, *payloads: bytes) -> None:
        self._tunnel.write(payloads)
        await self._flush()

    async def _flush(self) -> None:
        await self._carrier.send(self._tunnel.take_ciphertext())

    async def receive(self) -> bytes:
        while (payload := self._tunnel.read()) is None:
            try:
                async with asyncio.timeout(self._read_timeout_s if self._tunnel.in_mid_message else None):
                    self._tunnel.feed(await self._carrier.receive())
            except TimeoutError:
                raise PeerError("stopped in the middle of a message") from None
        return payload

    async def close(self) -> None:
        await self._carrier.close()
