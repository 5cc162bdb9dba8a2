"""Asking the home router for a port, by UPnP."""

import asyncio
import logging
import random
from contextlib import suppress
from datetime import timedelta
from ipaddress import IPv4Address

import aiohttp
from async_upnp_client.aiohttp import AiohttpSessionRequester
from async_upnp_client.client_factory import UpnpFactory
from async_upnp_client.exceptions import UpnpActionError, UpnpError
from async_upnp_client.profiles.igd import IgdDevice
from async_upnp_client.search import SsdpSearchListener
from async_upnp_client.utils import CaseInsensitiveDict, get_local_ip
from yarl import URL

from layerswarm.common.errors import printable
from layerswarm.protocol.transport.address import Address, Locality, locality_of

log = logging.getLogger(__name__)

SEARCH_S = 1.5
RENEW_S = 1200.0
RETRY_S = 300.0
LEASE = timedelta(hours=1)  # so a node that is killed leaves no lasting hole
_ONLY_PERMANENT_LEASES = 725  # UPnP's error codes
_PORT_TAKEN = 718
_PORTS_TRIED = 4
_ANYONE = IPv4Address("0.0.0.0")


class _AnyHost(IPv4Address):
    """UPnP writes "any remote host" as an empty string, and many routers refuse 0.0.0.0."""

    @property
    def exploded(self) -> str:
        return ""


class RouterError(Exception):
    """The home router is not there, or will not forward a port."""


class PortMap:
    """Leases a port of the home router, and renews the lease.

    `address` is where the router forwards from, for as long as it does. `search_at` replaces multicast.
    """

    def __init__(self, listen: Address, search_at: tuple[str, int] | None = None) -> None:
        self.address: Address | None = None
        self.is_known = asyncio.Event()
        self._listen = listen
        self._search_at = search_at

    async def keep_forever(self) -> None:
        while True:
            try:
                await self._hold()
            except (RouterError, UpnpError, OSError, ValueError, aiohttp.ClientError) as error:
                level = logging.INFO if self.address or not self.is_known.is_set() else logging.DEBUG
                reason = printable(str(error)) or "the router did not answer"
                log.log(level, "No port is forwarded by UPnP: %s.", reason)
            self.address = None
            self.is_known.set()
            await asyncio.sleep(RETRY_S)

    async def _find_router(self) -> URL:
        found = asyncio.Future[URL]()

        def on_answer(headers: CaseInsensitiveDict) -> None:
            with suppress(ValueError):
                url = URL(headers.get("location", ""))
                is_near = self._search_at is not None or locality_of(url.host or "") == Locality.PRIVATE
                if url.scheme == "http" and url.host == headers["_host"] and is_near and not found.done():
                    found.set_result(url)

        wanted = IgdDevice.DEVICE_TYPES[0]  # later versions answer to it too
        listener = SsdpSearchListener(callback=on_answer, target=self._search_at, timeout=1, search_target=wanted)
        await listener.async_start()
        try:
            listener.async_search()
            async with asyncio.timeout(SEARCH_S):
                return await found
        except TimeoutError:
            raise RouterError("no router answered") from None
        finally:
            listener.async_stop()

    async def _hold(self) -> None:
        location = await self._find_router()

        async def stay_at_the_router(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            if request.url.host != location.host:
                raise RouterError("the router pointed to another host")
            return await send(request)

        async with aiohttp.ClientSession(middlewares=(stay_at_the_router,)) as http:
            factory = UpnpFactory(AiohttpSessionRequester(http, timeout=2), non_strict=True)
            router = IgdDevice(await factory.async_create_device(str(location)), None)
            inside = IPv4Address(get_local_ip(str(location)) if self._listen.host == "0.0.0.0" else self._listen.host)
            outside = await self._outside_ip(router)
            port = await self._claim(router, inside)
            log.info("The router forwards %s:%d to this node. --no-port-map turns that off.", outside, port)
            try:
                while True:
                    self.address = Address(outside, port)
                    self.is_known.set()
                    await asyncio.sleep(RENEW_S)
                    outside = await self._outside_ip(router)
                    await self._map(router, inside, port)
            finally:
                with suppress(UpnpError, OSError, aiohttp.ClientError):
                    await router.async_delete_port_mapping(_AnyHost(_ANYONE), port, "TCP")

    async def _outside_ip(self, router: IgdDevice) -> str:
        ip = await router.async_get_external_ip_address()
        if not ip:
            raise RouterError("the router has no outside address")
        if locality_of(ip) != Locality.PUBLIC:
            raise RouterError(f"the router's outside address, {ip}, is itself behind another router")
        return ip

    async def _claim(self, router: IgdDevice, inside: IPv4Address) -> int:
        rng = random.Random(f"{inside}:{self._listen.port}")  # the same ports after a restart
        others = rng.sample(range(20_000, 60_000), _PORTS_TRIED - 1)
        for port in (self._listen.port, *others):
            try:
                await self._map(router, inside, port)
            except UpnpActionError as error:
                if error.error_code != _PORT_TAKEN:
                    raise RouterError(f"the router refused ({error.error_desc})") from None
            else:
                return port
        raise RouterError("the router has no free port")

    async def _map(self, router: IgdDevice, inside: IPv4Address, port: int, lease: timedelta = LEASE) -> None:
        try:
            await router.async_add_port_mapping(
                _AnyHost(_ANYONE), port, "TCP", self._listen.port, inside, True, "layerswarm", lease
            )
        except UpnpActionError as error:
            if error.error_code != _ONLY_PERMANENT_LEASES or not lease:
                raise
            await self._map(router, inside, port, timedelta(0))
