"""Addresses of the forms ws://HOST/PATH and wss://HOST/PATH."""

from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.network import Pipe
from layerswarm.protocol.transport.transports.interface import IpTransport


class ProxyTransport(IpTransport):
    """Opens a WebSocket to a URL, which an HTTP reverse proxy passes on to the node."""

    async def connect(self, ip: str, address: Address) -> Pipe:
        return await self._network.dial_proxy(ip, address)
