"""From an address or a circuit to a pipe whose far end is who it should be, and belongs to our swarm."""

from collections.abc import Awaitable, Callable
from functools import partial

from layerswarm.common.errors import PeerError
from layerswarm.common.stopwatch import awake_timeout
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.identity.secret import prove_as_dialer, prove_as_listener
from layerswarm.protocol.transport.address import Address, Locality, locality_of
from layerswarm.protocol.transport.network import Carrier, Network, Pipe


class Dialer:
    def __init__(self, own_id: str, network: Network, secret: bytes | None) -> None:
        self._own_id, self._network, self._secret = own_id, network, secret

    async def dial(self, address: Address, reach: Locality, timeout_s: float) -> Pipe:
        return await self._open(partial(self._first_pipe, address, reach), address.peer_id, timeout_s)

    async def dial_through(self, circuit: Carrier, peer_id: str, timeout_s: float) -> Pipe:
        try:
            return await self._open(partial(self._network.secure, circuit, listening=False), peer_id, timeout_s)
        except BaseException:
            await circuit.close()
            raise

    async def _open(self, start: Callable[[], Awaitable[Pipe]], expected: str | None, timeout_s: float) -> Pipe:
        try:
            async with awake_timeout(timeout_s):
                pipe = await start()
                try:
                    if expected not in (None, pipe.peer_id):
                        raise PeerError(f"is peer {short(pipe.peer_id)}, not {short(expected or '')}")
                    if self._secret is not None:
                        await prove_as_dialer(pipe, self._secret, self._own_id)
                except BaseException:
                    await pipe.close()
                    raise
        except TimeoutError:
            raise PeerError(f"did not answer within {timeout_s:g} s") from None
        return pipe

    async def _first_pipe(self, address: Address, reach: Locality) -> Pipe:
        failure = PeerError(f"is at {address.endpoint}, which is more local than this program's --join allows")
        for ip in await self._network.resolve(address.host):
            if locality_of(ip) <= reach:
                try:
                    if address.scheme:
                        return await self._network.dial_proxy(ip, address)
                    return await self._network.dial(ip, address.port)
                except PeerError as error:
                    failure = error
        raise failure

    async def admit(self, pipe: Pipe) -> None:
        """Raise `PeerError` unless a caller belongs to our swarm."""
        if self._secret is not None:
            await prove_as_listener(pipe, self._secret, self._own_id)

    async def localities(self, host: str) -> list[Locality]:
        """Return those of a host's addresses that may ever be dialled."""
        try:
            found = map(locality_of, await self._network.resolve(host))
        except PeerError:
            return []
        return [each for each in found if each < Locality.FORBIDDEN]
