"""Where a node says that it can be dialled."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import psutil

from layerswarm.common.system.adapters import has_virtual_name, made_by_hypervisors
from layerswarm.node.settings import Settings
from layerswarm.protocol.transport.address import Address, Locality, locality_of

if TYPE_CHECKING:
    from layerswarm.node.p2p.port_map import PortMap

_WILDCARDS = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}
_MAX_OFFERED = 3
_LOOK_S = 5.0  # for a router, on a machine that has started without one


def is_wildcard(host: str) -> bool:
    return host in _WILDCARDS


def local_host(listen: Address) -> str:
    """Return the host by which this machine reaches a node that listens there."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)


def offered_addresses(listen: Address, port: int, announce: Address | None) -> list[Address]:
    if announce is not None:
        return [replace(announce, port=announce.port or port, peer_id=None)]
    if not is_wildcard(listen.host):
        return [Address(listen.host, port)]
    virtual = made_by_hypervisors()
    ranked = {host: rank_ips(_interface_ips(family), virtual) for host, family in _WILDCARDS.items()}
    named = ranked.pop(listen.host)
    (other,) = ranked.values()
    ips = merge_families(named, other) or [local_host(listen)]
    return [Address(ip, port) for ip in ips]


def merge_families(named: list[str], other: list[str]) -> list[str]:
    """Choose from the ranked IP addresses of the family that `--listen` names, and of the other one.

    A machine behind a router has a public IPv6 address too, but seldom an open firewall. Hole punching tries that one.
    """
    if not named or not other:
        return named or other
    are_public = all(locality_of(ip) == Locality.PUBLIC for ip in (named[0], other[0]))
    return [*named, other[0]] if are_public else named


def _interface_ips(family: socket.AddressFamily) -> list[tuple[str, str]]:
    """Return (interface, IP) pairs, of the interfaces that are up."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    pairs = []
    for name, addresses in psutil.net_if_addrs().items():
        if name in up:
            pairs += [(name, each.address) for each in addresses if each.family == family]
    return pairs


def rank_ips(ips: Iterable[tuple[str, str]], virtual: Collection[str] = ()) -> list[str]:
    """Choose, from (interface, IP) pairs, those that other machines are likeliest to reach."""
    ranked = sorted((has_virtual_name(name) + (name in virtual), locality_of(ip), ip) for name, ip in ips)
    reachable = [str(ipaddress.ip_address(ip)) for _, locality, ip in ranked if locality < Locality.LOOPBACK]
    return reachable[:_MAX_OFFERED]


class OwnAddresses:
    """A node's direct addresses as they are now: a laptop changes networks, and a router its outside address."""

    def __init__(self, settings: Settings) -> None:
        self.port = 0  # once it listens
        self._settings = settings
        self._port_map: PortMap | None = None
        self._is_on_network = is_wildcard(settings.listen.host)
        with suppress(ValueError):
            self._is_on_network |= locality_of(settings.listen.host) < Locality.LOOPBACK
        self.uses_mdns = settings.mdns and self._is_on_network
        self.uses_lan = (settings.mdns or settings.port_map) and self._is_on_network

    def on_lan(self) -> list[Address]:
        return offered_addresses(self._settings.listen, self.port, None)

    def offered(self) -> list[Address]:
        mapped = [self._port_map.address] if self._port_map and self._port_map.address else []
        return mapped + offered_addresses(self._settings.listen, self.port, self._settings.announce)

    def endpoints(self) -> tuple[str, ...]:
        return tuple(address.endpoint for address in self.offered())

    async def map_port(self, tasks: asyncio.TaskGroup) -> None:
        """If the node is behind a router, ask that for a port. Return once it has answered, or has not."""
        settings = self._settings
        if not settings.port_map or not self._is_on_network or settings.announce or ":" in settings.listen.host:
            return
        if self._is_behind_router():
            await self._ask_router(tasks)
        else:  # a node that starts at login may be up before the network is
            tasks.create_task(self._ask_router(tasks))

    def _is_behind_router(self) -> bool:
        return locality_of(self.on_lan()[0].host) == Locality.PRIVATE

    async def _ask_router(self, tasks: asyncio.TaskGroup) -> None:
        while not self._is_behind_router():
            await asyncio.sleep(_LOOK_S)
        from layerswarm.node.p2p import port_map

        self._port_map = port_map.PortMap(Address(self._settings.listen.host, self.port))
        tasks.create_task(self._port_map.keep_forever())
        await self._port_map.is_known.wait()
