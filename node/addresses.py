"""Where a node says that it can be dialled."""

import ipaddress
import socket
from collections.abc import Iterable

import psutil

from layerswarm.protocol.address import Address, Locality, locality_of

_WILDCARDS = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}
_MACHINE_ONLY = ("docker", "br-", "veth", "virbr", "vboxnet", "vmnet")  # interfaces that seldom lead to other people
_MAX_OFFERED = 3


def is_wildcard(host: str) -> bool:
    return host in _WILDCARDS


def offered_addresses(listen: Address, port: int, announce: Address | None) -> list[Address]:
    if announce is not None:
        return [Address(announce.host, announce.port or port)]
    if not is_wildcard(listen.host):
        return [Address(listen.host, port)]
    family, up = _WILDCARDS[listen.host], {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    interfaces = psutil.net_if_addrs().items()
    ips = [(name, each.address) for name, all_ in interfaces if name in up for each in all_ if each.family == family]
    loopback = "127.0.0.1" if family == socket.AF_INET else "::1"
    return [Address(ip, port) for ip in rank_ips(ips) or [loopback]]


def rank_ips(ips: Iterable[tuple[str, str]]) -> list[str]:
    """Choose, from (interface, IP) pairs, those that other machines are likeliest to reach."""
    ranked = sorted((name.startswith(_MACHINE_ONLY), locality_of(ip), ip) for name, ip in ips)
    return [str(ipaddress.ip_address(ip)) for _, locality, ip in ranked if locality < Locality.LOOPBACK][:_MAX_OFFERED]
