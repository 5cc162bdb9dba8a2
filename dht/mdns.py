"""Bootstrap peers from the local network, by mDNS. Anybody can send them, so they are only addresses to try."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from layerswarm.common.tasks import Tasks
from layerswarm.protocol.transport.address import Address, Locality, locality_of

if TYPE_CHECKING:
    from zeroconf.asyncio import AsyncZeroconf

log = logging.getLogger(__name__)

SERVICE = "_layerswarm._tcp.local."
SEARCH_S = 2.0  # how long a newcomer listens before it takes the network to be empty
_MAX_WAITING = 256


def is_mdns_allowed() -> bool:
    return os.environ.get("LAYERSWARM_NO_MDNS", "").lower() in ("", "0", "false", "no", "off")


def addresses_to_try(peer_id: str, ips: Sequence[str], port: int | None) -> list[Address]:
    if not port or not re.fullmatch("[0-9a-f]{64}", peer_id):
        return []
    return [Address(ip, port, peer_id) for ip in ips if locality_of(ip) <= Locality.PRIVATE][:4]


class Lan:
    """Announces this node by mDNS, and queues the addresses of others in `found`. `open_lan` makes one."""

    def __init__(self, zeroconf: "AsyncZeroconf | None", tasks: Tasks) -> None:
        self.found: asyncio.Queue[Address] = asyncio.Queue(_MAX_WAITING)
        self._zeroconf = zeroconf
        self._tasks = tasks
        self._own_name = ""

    def announce(self, peer_id: str, ips: Sequence[str], port: int) -> None:
        from zeroconf.asyncio import AsyncServiceInfo

        label = f"{peer_id[:8]}-{os.urandom(4).hex()}"  # a crashed node's name lingers, so take a new one
        self._own_name = f"{label}.{SERVICE}"
        properties = {"id": peer_id}
        server = f"{label}.local."
        info = AsyncServiceInfo(
            SERVICE, self._own_name, port, properties=properties, server=server, parsed_addresses=list(ips)
        )

        async def register(zeroconf: "AsyncZeroconf") -> None:
            broadcast = await zeroconf.async_register_service(info, cooperating_responders=True)
            await broadcast

        if self._zeroconf is not None:
            self._tasks.spawn(register(self._zeroconf))

    def note(self, name: str) -> None:
        if self._zeroconf is not None and name != self._own_name:
            self._tasks.spawn(self._resolve(self._zeroconf, name))

    async def _resolve(self, zeroconf: "AsyncZeroconf", name: str) -> None:
        from zeroconf import BadTypeInNameException

        try:
            info = await zeroconf.async_get_service_info(SERVICE, name)
        except BadTypeInNameException:
            return
        if info is None:
            return
        peer_id = info.decoded_properties.get("id") or ""
        for address in addresses_to_try(peer_id, info.parsed_addresses(), info.port):
            if not self.found.full():
                self.found.put_nowait(address)


@asynccontextmanager
async def open_lan() -> AsyncIterator[Lan]:
    """Listen for nodes. On a machine without a usable network, none is ever found."""
    from zeroconf import ServiceStateChange  # only now, since most clients are given an address
    from zeroconf.asyncio import AsyncServiceBrowser, AsyncZeroconf

    tasks = Tasks()
    try:
        zeroconf = AsyncZeroconf()
    except (OSError, RuntimeError) as error:
        log.info("Cannot look for nodes on the local network: %s.", error)
        zeroconf = None
    lan = Lan(zeroconf, tasks)
    if zeroconf is None:
        yield lan
        return

    def on_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
        if state_change is not ServiceStateChange.Removed:
            lan.note(name)

    async with zeroconf, AsyncServiceBrowser(zeroconf.zeroconf, SERVICE, handlers=[on_change]):
        try:
            yield lan
        finally:
            await tasks.close()
