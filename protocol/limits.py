"""What a node lets others take of it. docs/security.md explains each limit."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import lru_cache

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.units import suggest

UNLIMITED = 10**9
BURST_S = 10.0  # a rate may be exceeded by what it allows in this time


@dataclass(frozen=True)
class Limits:
    """The caps that `--limit` sets, with their defaults for an open swarm."""

    handshakes: int = 512
    handshakes_per_address: int = 256
    connects_per_second: int = 50  # from one address
    links: int = 1024
    links_per_address: int = 256
    links_per_peer: int = 16
    requests_per_second: int = 200  # from one peer
    address_requests_per_second: int = 1000
    buffer_megabytes: int = 128
    sessions: int = 512
    sessions_per_client: int = 256
    records_per_address: int = 2048
    guests_per_address: int = 48
    bridges_per_address: int = 192

    def among_members(self) -> "Limits":
        """In a private swarm, whoever has proved the secret is held only to the limits on the whole node."""
        lifted = ["links_per_address", "links_per_peer", "requests_per_second", "address_requests_per_second"]
        lifted += ["sessions_per_client", "records_per_address", "guests_per_address", "bridges_per_address"]
        return replace(self, **dict.fromkeys(lifted, UNLIMITED))

    def changed(self, settings: Iterable[str]) -> "Limits":
        """Apply settings as people type them: NAME=NUMBER."""
        known = [field.name.replace("_", "-") for field in fields(self)]
        changes = {}
        for setting in settings:
            normalised = setting.lower().replace("_", "-")
            name, _, number = map(str.strip, normalised.partition("="))
            if name not in known:
                raise LocalError(f"There is no limit '{printable(name, 60)}'. {suggest(name, known)}")
            if not number.isdecimal() or len(number) > 9 or not int(number):
                raise LocalError(f"Write --limit {name}=N, with a whole number from 1 to {UNLIMITED - 1}.")
            changes[name.replace("-", "_")] = int(number)
        return replace(self, **changes)


@lru_cache(4096)
def origin_of(ip: str) -> str:
    """Return what counts as one address: an IPv4 address, or the /64 that any IPv6 host has to itself."""
    return _network_of(ip, 32, 64)


@lru_cache(4096)
def subnet_of(origin: str) -> str:
    return _network_of(origin, 24, 48)


def _network_of(ip: str, ipv4_bits: int, ipv6_bits: int) -> str:
    try:
        parsed = ipaddress.ip_address(ip.partition("%")[0])
    except ValueError:
        return ip
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    prefix_bits = ipv4_bits if parsed.version == 4 else ipv6_bits
    network = ipaddress.ip_network((parsed, prefix_bits), strict=False)
    return str(network.network_address)


class Rates:
    """A token bucket for each name."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._paid_until: dict[str, float] = {}
        self._pruned_at = 0.0

    def wait_s(self, name: str, now: float) -> float:
        return max(0.0, self._paid_until.get(name, now) - now - BURST_S)

    def charge(self, name: str, units: float, now: float) -> float:
        """Return how long the name has to wait before its next turn."""
        if now > self._pruned_at + BURST_S:
            self._paid_until = {each: until for each, until in self._paid_until.items() if until > now}
            self._pruned_at = now
        starts_at = max(self._paid_until.get(name, now), now)
        self._paid_until[name] = starts_at + units / self._per_second
        return self.wait_s(name, now)
