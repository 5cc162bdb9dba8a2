"""Addresses as people type them, and the rule for which ones a peer may make us dial."""

import enum
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from layerswarm.common.errors import LocalError, printable

DEFAULT_PORT = 7447
RELAY_SCHEME = "relay"
_RELAY = f"{RELAY_SCHEME}:"
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# "This host", and the metadata services that some clouds keep outside the link-local range
_NO_PEERS = [ipaddress.ip_network(each) for each in ("0.0.0.0/8", "100.100.100.200", "168.63.129.16", "fd00:ec2::/32")]
_SCHEME_PORTS = {"ws": 80, "wss": 443}
_ADDRESS = re.compile(
    r"(?:(?P<peer>[0-9a-f]{64})@)?(?:(?P<scheme>wss?)://)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]{1,253}))"
    r"(?(scheme)(?::(?P<url_port>[0-9]{1,5}))?(?P<path>(?a:/[\w-][\w.-]{0,23}){0,4})/?|:(?P<port>[0-9]{1,5}))",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Address:
    """Where a peer listens, and who must answer there if that is known."""

    host: str
    port: int
    peer_id: str | None = None
    scheme: str = ""  # "ws" or "wss" for a node behind an HTTP reverse proxy
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip())
        port = match and (match["port"] or match["url_port"])
        if match is None or int(port or 0) > 65535:
            raise LocalError(
                f"'{printable(text)}' is not an address. Write HOST:PORT or PEERID@HOST:PORT, "
                f"such as 192.168.1.20:{DEFAULT_PORT}, [2001:db8::1]:{DEFAULT_PORT} or wss://example.org/swarm."
            )
        host = (match["ipv6"] or match["host"]).lower()
        scheme = (match["scheme"] or "").lower()
        peer_id = match["peer"] and match["peer"].lower()
        return cls(host, int(port or _SCHEME_PORTS[scheme]), peer_id, scheme, match["path"] or "")

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if _SCHEME_PORTS.get(self.scheme) == self.port else f"{host}:{self.port}"

    @property
    def endpoint(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}" if self.scheme else self.authority

    def __str__(self) -> str:
        return f"{self.peer_id}@{self.endpoint}" if self.peer_id else self.endpoint


def through(relay: Address) -> str:
    """Return what a node offers to say that this relay leads to it."""
    return f"{_RELAY}{relay}"


def relay_of(offered: str) -> Address | None:
    return Address.parse(offered.removeprefix(_RELAY)) if _is_relayed(offered) else None


def direct_only(offered: Iterable[str]) -> tuple[str, ...]:
    return tuple(text for text in offered if not _is_relayed(text))


def _is_relayed(offered: str) -> bool:
    return offered.startswith(_RELAY) and "@" in offered  # a host may be named "relay"


class Locality(enum.IntEnum):
    """How close to this machine an IP address is. A process dials what peers name only up to its own locality."""

    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    FORBIDDEN = 3  # link-local addresses hold cloud metadata services; multicast and wildcards are no peers


def locality_of(ip: str) -> Locality:
    parsed = ipaddress.ip_address(ip)
    if isinstance(parsed, ipaddress.IPv6Address):  # an IPv4 address may hide in it
        translated = ipaddress.IPv4Address(parsed.packed[-4:]) if parsed in _NAT64 else None
        parsed = parsed.ipv4_mapped or parsed.sixtofour or translated or parsed
    if parsed.is_loopback:
        return Locality.LOOPBACK
    if parsed.is_link_local or parsed.is_multicast or parsed.is_reserved or any(parsed in each for each in _NO_PEERS):
        return Locality.FORBIDDEN
    if getattr(parsed, "is_site_local", False):
        return Locality.PRIVATE
    return Locality.PUBLIC if parsed.is_global else Locality.PRIVATE
