"""Addresses as people type them, and the rule for which ones a peer may make us dial."""

import enum
import ipaddress
import re
from dataclasses import dataclass

from layerswarm.protocol.errors import LocalError, printable

DEFAULT_PORT = 7447
_ADDRESS = re.compile(
    r"(?:(?P<peer>[0-9a-f]{64})@)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]{1,253})):(?P<port>[0-9]{1,5})"
)


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    peer_id: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip().lower())
        if match is None or int(match["port"]) > 65535:
            raise LocalError(
                f"'{printable(text)}' is not an address. Write HOST:PORT or PEERID@HOST:PORT, "
                f"such as 192.168.1.20:{DEFAULT_PORT}."
            )
        return cls(match["ipv6"] or match["host"], int(match["port"]), match["peer"])

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.peer_id}@{self.endpoint}" if self.peer_id else self.endpoint


class Locality(enum.IntEnum):
    """How close to this machine an IP address is. A process dials what peers name only up to its own locality."""

    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    FORBIDDEN = 3  # link-local addresses hold cloud metadata services; multicast and wildcards are no peers


def locality_of(ip: str) -> Locality:
    parsed = ipaddress.ip_address(ip)
    if isinstance(parsed, ipaddress.IPv6Address) and parsed.ipv4_mapped:
        parsed = parsed.ipv4_mapped
    if parsed.is_link_local or parsed.is_multicast or parsed.is_unspecified:
        return Locality.FORBIDDEN
    if parsed.is_loopback:
        return Locality.LOOPBACK
    return Locality.PUBLIC if parsed.is_global else Locality.PRIVATE
