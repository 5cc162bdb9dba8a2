"""Who may call: the `Host` and `Origin` headers and the API key. A web page must not be able to use a local gateway."""

import hmac
import ipaddress
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from yarl import URL

from layerswarm.common.errors import LocalError, printable
from layerswarm.gateway.errors import ApiError
from layerswarm.protocol.transport.address import Address, Locality, locality_of


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return locality_of(host) == Locality.LOOPBACK
    return host == "localhost"


@dataclass(frozen=True)
class Guard:
    """Checks each request's headers. It refuses to exist on a wide address without a key or an opt-out."""

    listen: Address
    api_key: str | None = field(default=None, repr=False)
    is_open_by_choice: bool = False
    host_names: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key and all("!" <= each <= "~" for each in self.api_key)):
            raise LocalError("--api-key must be letters, digits and punctuation, and not empty.")
        if not (is_loopback(self.listen.host) or self.api_key or self.is_open_by_choice):
            raise LocalError(
                f"On {self.listen}, other machines could use this gateway. Give --api-key KEY, or else --no-api-key."
            )

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """A name could be an attacker's that points here, which an IP address cannot be."""
        host = headers.get("Host", "")
        try:
            name = URL(f"http://{host}").host or ""
        except ValueError:
            name = ""
        if not self._knows(name):
            message = (
                f"This gateway does not answer to the name '{printable(name, 100)}'. Start it with --allow-host NAME."
            )
            raise ApiError(403, message, code="host_not_allowed")
        origin = headers.get("Origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise ApiError(403, "This gateway takes no calls from other web pages.", code="origin_not_allowed")

    def _knows(self, name: str) -> bool:
        if is_loopback(name) or name in (self.listen.host, *(each.lower() for each in self.host_names)):
            return True
        if is_loopback(self.listen.host):
            return False
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name.removesuffix(".local") == socket.gethostname().lower().removesuffix(".local")

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        given = key.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if self.api_key and not hmac.compare_digest(given, self.api_key.encode()):
            message = "The API key is missing or wrong. Send it as: Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")
