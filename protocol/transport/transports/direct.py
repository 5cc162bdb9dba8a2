"""Addresses of the form HOST:PORT."""

from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.network import Pipe
from layerswarm.protocol.transport.transports.interface import IpTransport


class DirectTransport(IpTransport):
    """Opens a WebSocket to the node's own port."""

    async def connect(self, ip: str, address: Address) -> Pipe:
        return await self._network.dial(ip, address.port)
