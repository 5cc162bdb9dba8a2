"""One peer that floods a node of this machine, for the tests and the benchmarks."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp

from layerswarm.client.discovery.connection import client_host
from layerswarm.common.errors import PeerError
from layerswarm.protocol import messages as m
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers
from layerswarm.protocol.transport.tls import Tunnel, greeting
from layerswarm.protocol.transport.websocket import PATH

_RETRY_S = 0.5


class Flood:
    """Holds so many idle connections, half handshakes and sessions each, and replaces every one that ends."""

    def __init__(self, port: int, home: Path, count: int = 300) -> None:
        self.begun = Counter[str]()
        self._address = Address("127.0.0.1", port)
        self._host = client_host(home)
        self._count = count
        self._ended: dict[m.HopKey, asyncio.Event] = {}

    async def run_forever(self) -> None:
        peers = Peers(self._host.identity, self._host.network)
        for kind in (m.Results, m.Failed):
            peers.handle(kind, self._note_end)
        try:
            link = await peers.dial(self._address)
            offer = (await link.request(m.Describe(), m.Description)).offer
            assert offer is not None
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
                asyncio.TaskGroup() as tasks,
            ):
                for _ in range(self._count):
                    tasks.create_task(self._idle())
                    tasks.create_task(self._shake_half(http))
                    tasks.create_task(self._ask(link, offer))
        finally:
            await peers.close()

    def _note_end(self, _link: Link, message: m.HopMessage) -> None:
        if message.key in self._ended:
            self._ended[message.key].set()

    async def _idle(self) -> None:
        while True:
            with suppress(OSError):
                reader, writer = await asyncio.open_connection(self._address.host, self._address.port)
                self.begun["idle connections"] += 1
                try:
                    await reader.read()
                finally:
                    writer.close()
            await asyncio.sleep(_RETRY_S)

    async def _shake_half(self, http: aiohttp.ClientSession) -> None:
        while True:
            with suppress(OSError, aiohttp.ClientError, PeerError):
                async with http.ws_connect(f"http://{self._address}{PATH}") as socket:
                    await socket.send_bytes(greeting(self._host.identity))
                    theirs = await socket.receive()
                    if theirs.type is aiohttp.WSMsgType.BINARY:
                        tunnel = Tunnel(self._host.identity, theirs.data, listening=False)
                        tunnel.shake_hands()
                        await socket.send_bytes(tunnel.take_ciphertext())
                        self.begun["half handshakes"] += 1
                    async for _ in socket:
                        pass
            await asyncio.sleep(_RETRY_S)

    async def _ask(self, link: Link, offer: m.Offer) -> None:
        own_id = self._host.identity.peer_id
        while True:
            key = m.HopKey(own_id, random.randbytes(16), offer.start, offer.stop)
            length = random.choice([1, 60, 200])
            ids = tuple(random.choices(range(200), k=length))
            ended = asyncio.Event()
            self._ended[key] = ended
            link.send(m.Open(key, 0, offer.fingerprint, "generate", ids, own_id, None, len(ids) - 1, age_s=1e9))
            self.begun["sessions"] += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), 25)
            await asyncio.sleep(_RETRY_S)
            del self._ended[key]
            link.send(m.Close(key, 0))
