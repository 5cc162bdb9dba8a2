"""The real network: one port per node, carrying WebSockets, carrying TLS."""

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
from aiohttp import web

from layerswarm.common.errors import OfflineError, PeerError, RefusedError
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.limits import Limits, origin_of
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.gater import ConnectionGater
from layerswarm.protocol.transport.http import reason_for, serve_http
from layerswarm.protocol.transport.network import Accept, Carrier, Pipe
from layerswarm.protocol.transport.tls_pipe import TlsPipe

log = logging.getLogger(__name__)

PATH = "/layerswarm"
PIECE_BYTES = 256 << 10
HANDSHAKE_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 20.0  # for the rest of a message that has begun
_CLOSE_TIMEOUT_S = 0.2  # a frozen peer never answers a close

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _SocketCarrier:
    def __init__(self, websocket: _Socket) -> None:
        self._websocket = websocket

    async def send(self, content: bytes) -> None:
        for start in range(0, len(content), PIECE_BYTES):
            await _send_piece(self._websocket, content[start : start + PIECE_BYTES])

    async def receive(self) -> bytes:
        return await _receive_piece(self._websocket)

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


def _dial_error(error: OSError) -> PeerError:
    message = f"cannot be reached ({reason_for(error)})"
    if isinstance(error, ConnectionRefusedError):
        return RefusedError(message)
    if error.errno in (errno.ENETDOWN, errno.ENETUNREACH):
        return OfflineError(message)
    return PeerError(message)


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: Callable[[aiohttp.ClientRequest], Awaitable[aiohttp.ClientResponse]]
) -> aiohttp.ClientResponse:
    response = await send(request)
    if response.status != 101:
        response.close()
        raise PeerError(f"is not a layerswarm node (it answered HTTP {response.status})")
    return response


class WebSocketNetwork:
    """The `Network` of a real machine, on aiohttp."""

    def __init__(self, identity: Identity) -> None:
        self.limits = Limits()
        self._identity = identity
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # each open WebSocket holds a connection
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=(_refuse_redirects,),
        )
        self._servers = AsyncExitStack()

    async def resolve(self, host: str) -> list[str]:
        with suppress(ValueError):
            return [str(ipaddress.ip_address(host))]
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise PeerError("has a host name that does not resolve") from None
        ips = [str(socket_address[0]) for *_, socket_address in found]
        return list(dict.fromkeys(ips))

    async def dial(self, ip: str, port: int) -> Pipe:
        return await self._open(ip, f"ws://{Address(ip, port).endpoint}{PATH}")

    async def dial_proxy(self, ip: str, address: Address) -> Pipe:
        url = f"{address.scheme}://{Address(ip, address.port).endpoint}{address.path}{PATH}"
        options: dict[str, Any] = {"headers": {"Host": address.authority}}
        if address.scheme == "wss":
            options["server_hostname"] = address.host
            # A known id authenticates the node itself, which the proxy's certificate adds nothing to.
            options["ssl"] = address.peer_id is None
        return await self._open(ip, url, **options)

    async def secure(self, carrier: Carrier, *, listening: bool) -> Pipe:
        return await TlsPipe.secure(carrier, self._identity, READ_TIMEOUT_S, listening=listening)

    async def _open(self, ip: str, url: str, **options: Any) -> Pipe:
        try:
            websocket = await self._http.ws_connect(url, max_msg_size=PIECE_BYTES + 1, **options)
        except aiohttp.ClientConnectorCertificateError:
            raise PeerError("has a certificate that is not trusted; write PEERID@ before the address") from None
        except aiohttp.ClientSSLError:
            raise PeerError("does not speak TLS, which wss:// asks for") from None
        except aiohttp.ClientConnectorError as error:
            raise _dial_error(error.os_error) from None
        except (aiohttp.ClientError, OSError):
            raise PeerError("is not a layerswarm node (it did not open a WebSocket)") from None
        try:
            pipe = await self.secure(_SocketCarrier(websocket), listening=False)
        except BaseException:
            await _close(websocket)
            raise
        pipe.origin = origin_of(ip)
        return pipe

    async def listen(self, host: str, port: int, accept: Accept) -> int:
        gater = ConnectionGater(self.limits, HANDSHAKE_TIMEOUT_S)

        async def serve(request: web.Request) -> web.StreamResponse:
            websocket = web.WebSocketResponse(compress=False, max_msg_size=PIECE_BYTES + 1)
            if not websocket.can_prepare(request):
                return web.Response(status=426, text="This is a layerswarm node. Ask it with `layerswarm status`.\n")
            try:
                await websocket.prepare(request)
                pipe = await self.secure(_SocketCarrier(websocket), listening=True)
            except (PeerError, OSError) as error:
                log.debug("A caller from %s %s.", request.remote, error)
                if not websocket.prepared:
                    return web.Response(status=400)
                await _close(websocket)
            else:
                gater.leave(request.transport)
                pipe.origin = origin_of(request.remote or "")
                await accept(pipe)
            return websocket

        application = web.Application()
        application.router.add_get("/{path:.*}", serve)  # a reverse proxy may keep its own prefix, or strip it
        return await self._servers.enter_async_context(
            serve_http(application, Address(host, port), "--listen", gater, handler_cancellation=False)
        )

    async def close(self) -> None:
        await self._servers.aclose()
        await self._http.close()
