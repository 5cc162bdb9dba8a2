"""The real network: one port per node, carrying WebSockets, carrying TLS."""

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from layerswarm.common.errors import OfflineError, PeerError, RefusedError
from layerswarm.common.system.sockets import BACKLOG, family_of, prefer_bbr, reset_on_close
from layerswarm.protocol.identity.keys import Identity
from layerswarm.protocol.limits import Limits, origin_of
from layerswarm.protocol.transport.address import Address, Locality, locality_of
from layerswarm.protocol.transport.gater import ConnectionGater
from layerswarm.protocol.transport.http import cannot_listen, reason_for, run_application
from layerswarm.protocol.transport.nat.shared_port import SharedPort
from layerswarm.protocol.transport.network import Accept, Carrier, Pipe
from layerswarm.protocol.transport.read_buffer import ReadBuffer
from layerswarm.protocol.transport.tls_pipe import TlsPipe

log = logging.getLogger(__name__)

PATH = "/layerswarm"
PIECE_BYTES = 256 << 10
HANDSHAKE_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 20.0  # for the rest of a message that has begun
TAIL_PROBE_S = 0.01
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


class _LossyCarrier(_SocketCarrier):
    """For a socket to another machine.

    TCP misses a packet at once if a later one arrives, but the last one only after a timeout, and each token is a
    last packet. So a WebSocket pong, which the receiver ignores, follows when nothing else has.
    """

    def __init__(self, websocket: _Socket) -> None:
        super().__init__(websocket)
        self._timer: asyncio.TimerHandle | None = None
        self._probe: asyncio.Task[None] | None = None

    async def send(self, content: bytes) -> None:
        self._cancel_timer()
        await super().send(content)
        if content:
            self._timer = asyncio.get_running_loop().call_later(TAIL_PROBE_S, self._start_probe)

    def _start_probe(self) -> None:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._send_probe())

    async def _send_probe(self) -> None:
        with suppress(OSError, aiohttp.ClientError):
            await self._websocket.pong()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    async def close(self) -> None:
        self._cancel_timer()
        if self._probe is not None:
            self._probe.cancel()
        await super().close()


def _carrier_for(websocket: _Socket, ip: str) -> _SocketCarrier:
    sock = websocket.get_extra_info("socket")
    if sock is None or locality_of(ip) == Locality.LOOPBACK:
        return _SocketCarrier(websocket)
    prefer_bbr(sock)
    return _LossyCarrier(websocket)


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


def _new_session(buffer: ReadBuffer, **connector_options: Any) -> aiohttp.ClientSession:
    async def prepare_upgrade(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Refuse any other answer, such as a redirect, and have the WebSocket read into the buffer."""
        response = await send(request)
        if response.status != 101:
            response.close()
            raise PeerError(f"is not a layerswarm node (it answered HTTP {response.status})")
        if response.connection is not None:
            buffer.use_for(response.connection.transport)
        return response

    connector = aiohttp.TCPConnector(limit=0, **connector_options)  # each open WebSocket holds a connection
    cookie_jar = aiohttp.DummyCookieJar()
    return aiohttp.ClientSession(connector=connector, cookie_jar=cookie_jar, middlewares=(prepare_upgrade,))


async def _look_up(host: str) -> list[str]:
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ips = [str(socket_address[0]) for *_, socket_address in found]
    return list(dict.fromkeys(ips))


class _Listener(NamedTuple):
    gater: ConnectionGater
    make_protocol: Callable[[], asyncio.Protocol]


class WebSocketNetwork:
    """The `Network` of a real machine, on aiohttp."""

    def __init__(self, identity: Identity) -> None:
        self.limits = Limits()
        self._identity = identity
        self._port = SharedPort()
        self._buffer = ReadBuffer()
        self._http = _new_session(self._buffer)
        self._http_from_own_port = _new_session(
            self._buffer, socket_factory=lambda target: self._port.open_socket(target[0])
        )
        self._listener: _Listener | None = None
        self._servers = AsyncExitStack()

    async def resolve(self, host: str) -> list[str]:
        try:
            return await _look_up(host)
        except (OSError, UnicodeError):
            raise PeerError("has a host name that does not resolve") from None

    async def dial(self, ip: str, port: int) -> Pipe:
        return await self._dial(self._http, Address(ip, port))

    def own_addresses(self) -> list[Address]:
        return self._port.addresses()

    async def dial_from_own_port(self, ip: str, port: int) -> Pipe:
        return await self._dial(self._http_from_own_port, Address(ip, port))

    async def _dial(self, http: aiohttp.ClientSession, remote: Address) -> Pipe:
        pipe = await self._open(http, remote.host, f"ws://{remote.endpoint}{PATH}")
        pipe.remote = remote
        return pipe

    async def invite_from_own_port(self, ip: str, port: int) -> None:
        listener = self._listener
        if listener is None:
            raise PeerError("cannot call a program that does not listen")
        loop = asyncio.get_running_loop()
        try:
            with ExitStack() as on_failure:
                sock = on_failure.enter_context(self._port.open_socket(family_of(ip)))
                await loop.sock_connect(sock, (ip, port))
                on_failure.pop_all()
            transport, _ = await loop.connect_accepted_socket(listener.make_protocol, sock)
        except OSError as error:
            raise _dial_error(error) from None
        try:
            await asyncio.Event().wait()
        finally:
            if listener.gater.is_waiting(transport):
                reset_on_close(sock)
                transport.abort()

    async def dial_proxy(self, ip: str, address: Address) -> Pipe:
        url = f"{address.scheme}://{Address(ip, address.port).endpoint}{address.path}{PATH}"
        options: dict[str, Any] = {"headers": {"Host": address.authority}}
        if address.scheme == "wss":
            options["server_hostname"] = address.host
            # A known id authenticates the node itself, which the proxy's certificate adds nothing to.
            options["ssl"] = address.peer_id is None
        return await self._open(self._http, ip, url, **options)

    async def secure(self, carrier: Carrier, *, listening: bool) -> Pipe:
        return await TlsPipe.secure(carrier, self._identity, READ_TIMEOUT_S, listening=listening)

    async def _open(self, http: aiohttp.ClientSession, ip: str, url: str, **options: Any) -> Pipe:
        try:
            websocket = await http.ws_connect(url, max_msg_size=PIECE_BYTES + 1, **options)
        except aiohttp.ClientConnectorCertificateError:
            raise PeerError("has a certificate that is not trusted; write PEERID@ before the address") from None
        except aiohttp.ClientSSLError:
            raise PeerError("does not speak TLS, which wss:// asks for") from None
        except aiohttp.ClientConnectorError as error:
            raise _dial_error(error.os_error) from None
        except (aiohttp.ClientError, OSError):
            raise PeerError("is not a layerswarm node (it did not open a WebSocket)") from None
        try:
            pipe = await self.secure(_carrier_for(websocket, ip), listening=False)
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
            peername = request.get_extra_info("peername")
            if peername is None:  # it has left already
                return web.Response(status=400)
            remote = Address(*peername[:2])
            self._buffer.use_for(request.transport)
            try:
                await websocket.prepare(request)
                pipe = await self.secure(_carrier_for(websocket, remote.host), listening=True)
            except (PeerError, OSError) as error:
                log.debug("A caller from %s %s.", request.remote, error)
                if not websocket.prepared:
                    return web.Response(status=400)
                await _close(websocket)
            else:
                gater.leave(request.transport)
                pipe.origin = origin_of(remote.host)
                pipe.remote = remote
                await accept(pipe)
            return websocket

        application = web.Application()
        application.router.add_get("/{path:.*}", serve)  # a reverse proxy may keep its own prefix, or strip it
        handler = await self._servers.enter_async_context(run_application(application, handler_cancellation=False))
        try:
            sockets = self._port.listen(await _look_up(host), port)
        except (OSError, UnicodeError) as error:
            raise cannot_listen(Address(host, port), error, "--listen") from None
        listener = _Listener(gater, gater.guard(handler))
        self._listener = listener
        for sock in sockets:
            server = await asyncio.get_running_loop().create_server(listener.make_protocol, sock=sock, backlog=BACKLOG)
            self._servers.callback(server.close)
        return int(sockets[0].getsockname()[1])

    async def close(self) -> None:
        await self._servers.aclose()
        await self._http.close()
        await self._http_from_own_port.close()
        self._port.close()
