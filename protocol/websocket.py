"""The real network: one port per node, carrying WebSockets, carrying TLS."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
from aiohttp import web

from layerswarm.protocol.address import Address
from layerswarm.protocol.errors import LocalError, PeerError
from layerswarm.protocol.identity import Identity
from layerswarm.protocol.network import Accept, Pipe
from layerswarm.protocol.tls import Tunnel, greeting

log = logging.getLogger(__name__)

PATH = "/layerswarm"
PIECE_BYTES = 256 << 10
HANDSHAKE_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 20.0  # for the rest of a message that has begun
_CLOSE_TIMEOUT_S = 0.2  # a frozen peer never answers a close

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _TlsPipe:
    def __init__(self, websocket: _Socket, tunnel: Tunnel) -> None:
        self._websocket, self._tunnel = websocket, tunnel
        self.peer_id = tunnel.peer_id

    @classmethod
    async def secure(cls, websocket: _Socket, identity: Identity, *, listening: bool) -> "_TlsPipe":
        await _send_piece(websocket, greeting(identity))
        pipe = cls(websocket, Tunnel(identity, await _receive_piece(websocket), listening=listening))
        while not pipe._tunnel.shake_hands():
            await pipe._flush()
            pipe._tunnel.feed(await _receive_piece(websocket))
        await pipe._flush()
        # A refused dialer finishes its handshake all the same, so the listener confirms with an empty message.
        await (pipe.send(b"") if listening else pipe.receive())
        return pipe

    async def send(self, *payloads: bytes) -> None:
        self._tunnel.write(payloads)
        await self._flush()

    async def _flush(self) -> None:
        ciphertext = self._tunnel.take_ciphertext()
        for start in range(0, len(ciphertext), PIECE_BYTES):
            await _send_piece(self._websocket, ciphertext[start : start + PIECE_BYTES])

    async def receive(self) -> bytes:
        while (payload := self._tunnel.read()) is None:
            try:
                async with asyncio.timeout(READ_TIMEOUT_S if self._tunnel.in_mid_message else None):
                    self._tunnel.feed(await _receive_piece(self._websocket))
            except TimeoutError:
                raise PeerError("stopped in the middle of a message") from None
        return payload

    async def close(self) -> None:
        await _close(self._websocket)


async def _send_piece(websocket: _Socket, piece: bytes) -> None:
    try:
        await websocket.send_bytes(piece)
    except (OSError, aiohttp.ClientError):
        raise PeerError("closed the connection") from None


async def _receive_piece(websocket: _Socket) -> bytes:
    try:
        piece = await websocket.receive()
    except (OSError, aiohttp.ClientError):
        raise PeerError("closed the connection") from None
    if piece.type is not aiohttp.WSMsgType.BINARY:
        raise PeerError("sent text, not bytes" if piece.type is aiohttp.WSMsgType.TEXT else "closed the connection")
    return bytes(piece.data)


async def _close(websocket: _Socket) -> None:
    with suppress(OSError, aiohttp.ClientError):
        async with asyncio.timeout(_CLOSE_TIMEOUT_S):
            await websocket.close()


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: Callable[[aiohttp.ClientRequest], Awaitable[aiohttp.ClientResponse]]
) -> aiohttp.ClientResponse:
    response = await send(request)
    if response.status != 101:
        response.close()
        raise PeerError(f"is not a layerswarm node (it answered HTTP {response.status})")
    return response


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)


class WebSocketNetwork:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # each open WebSocket holds a connection
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=(_refuse_redirects,),
        )
        self._server: web.AppRunner | None = None

    async def resolve(self, host: str) -> list[str]:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise PeerError("has a host name that does not resolve") from None
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    async def dial(self, ip: str, port: int) -> Pipe:
        url = f"http://{Address(ip, port).endpoint}{PATH}"
        try:
            websocket = await self._http.ws_connect(url, max_msg_size=PIECE_BYTES + 1)
        except aiohttp.ClientConnectorError as error:
            raise PeerError(f"cannot be reached ({_reason(error.os_error)})") from None
        except (aiohttp.ClientError, OSError):
            raise PeerError("is not a layerswarm node (it did not open a WebSocket)") from None
        try:
            return await _TlsPipe.secure(websocket, self._identity, listening=False)
        except BaseException:
            await _close(websocket)
            raise

    async def listen(self, host: str, port: int, accept: Accept) -> int:
        async def serve(request: web.Request) -> web.StreamResponse:
            websocket = web.WebSocketResponse(compress=False, max_msg_size=PIECE_BYTES + 1)
            if not websocket.can_prepare(request):
                return web.Response(status=426, text="This is a layerswarm node. Ask it with `layerswarm status`.\n")
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                    await websocket.prepare(request)
                    pipe = await _TlsPipe.secure(websocket, self._identity, listening=True)
            except (PeerError, OSError) as error:
                log.debug("A caller from %s %s.", request.remote, str(error) or "did not finish its handshake")
                if not websocket.prepared:
                    return web.Response(status=400)
                await _close(websocket)
            else:
                await accept(pipe)
            return websocket

        application = web.Application()
        application.router.add_get(PATH, serve)
        quiet = logging.getLogger(f"{__name__}.http")  # aiohttp logs a traceback for any garbage on the port
        quiet.setLevel(logging.CRITICAL)
        self._server = web.AppRunner(
            application,
            access_log=None,
            logger=quiet,
            shutdown_timeout=_CLOSE_TIMEOUT_S,
            keepalive_timeout=HANDSHAKE_TIMEOUT_S,
        )
        await self._server.setup()
        try:
            await web.TCPSite(self._server, host, port).start()
        except (OSError, UnicodeError) as error:
            reason = _reason(error) if isinstance(error, OSError) else "not a host name"
            raise LocalError(
                f"Cannot listen on {Address(host, port)}: {reason}. Choose another address with --listen."
            ) from None
        return int(self._server.addresses[0][1])

    async def close(self) -> None:
        if self._server is not None:
            await self._server.cleanup()
        await self._http.close()
