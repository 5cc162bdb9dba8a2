"""Speak the wire protocol without layerswarm: python examples/bare_client.py HOST:PORT TOKEN_ID...

It asks one node of an open swarm that holds a whole model, and leaves out the DHT, routes, heartbeats and failover.
"""

import asyncio
import datetime
import hashlib
import os
import ssl
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import aiohttp
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from msgspec import msgpack

KEY = Ed25519PrivateKey.generate()
OWN_ID = hashlib.sha256(KEY.public_key().public_bytes_raw()).hexdigest()
NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, OWN_ID)])
EVER = datetime.datetime(1970, 1, 1), datetime.datetime(2999, 1, 1)
CERTIFICATE = x509.CertificateBuilder(NAME, NAME, KEY.public_key(), 1, *EVER).sign(KEY, None)


class Link:
    """Frames of msgpack, in TLS, in a WebSocket."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, their_certificate: bytes) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(cadata=their_certificate)
        with tempfile.TemporaryDirectory() as folder:
            secret = KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
            path = Path(folder, "key.pem")
            path.write_bytes(secret + CERTIFICATE.public_bytes(Encoding.PEM))
            context.load_cert_chain(path)
        self.socket = socket
        self.incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing)

    def send(self, kind: str, body: dict[str, object], request: int = 0) -> None:
        payload = msgpack.encode({"type": kind, "body": body, "request": request})
        self.tls.write(len(payload).to_bytes(4) + payload)

    async def read(self, size: int) -> bytes:
        content = b""
        while len(content) < size:
            with suppress(ssl.SSLWantReadError):
                content += self.tls.read(size - len(content))  # the first read also shakes hands
                continue
            if self.outgoing.pending:
                await self.socket.send_bytes(self.outgoing.read())
            self.incoming.write(await self.socket.receive_bytes())
        return content

    async def receive(self, kind: str) -> dict:
        while True:
            size = int.from_bytes(await self.read(4))
            frame = msgpack.decode(await self.read(size))
            if frame["type"] == kind:
                return dict(frame["body"])
            if frame["type"] in ("failed", "refusal"):
                raise SystemExit(frame["body"]["reason"])


async def main(address: str, ids: list[int]) -> None:
    async with aiohttp.ClientSession() as http, http.ws_connect(f"ws://{address}/layerswarm") as socket:
        await socket.send_bytes(msgpack.encode({"version": 1, "certificate": CERTIFICATE.public_bytes(Encoding.DER)}))
        link = Link(socket, msgpack.decode(await socket.receive_bytes())["certificate"])
        await link.read(4)  # the listener's empty frame
        link.send("describe", {}, request=1)
        offer = (await link.receive("description"))["offer"]
        hop = {
            "key": {"client": OWN_ID, "session": os.urandom(16), "start": 0, "stop": offer["layer_count"]},
            "epoch": 0,
        }
        plan = {"fingerprint": offer["fingerprint"], "goal": "generate", "predecessor": OWN_ID, "successor": None}
        link.send("open", hop | plan | {"ids": ids, "delivered": len(ids) - 1})
        for _ in range(8):
            results = await link.receive("results")
            print(*results["ids"], flush=True)
            link.send("step", hop | {"position": results["position"] + 1, "ids": results["ids"]})


if len(sys.argv) < 3:
    sys.exit(__doc__)
asyncio.run(main(sys.argv[1].rpartition("@")[2], [int(each) for each in sys.argv[2:]]))
