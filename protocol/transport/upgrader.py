"""The checks that a new connection passes before it becomes a link, whatever its transport."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from layerswarm.common.errors import PeerError
from layerswarm.common.stopwatch import awake_timeout
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.identity.secret import prove_as_dialer, prove_as_listener
from layerswarm.protocol.transport.network import Network, Pipe

log = logging.getLogger(__name__)


class Upgrader:
    """Lets a pipe through if its far end is who it should be, and proves in time that it belongs to our swarm."""

    def __init__(self, own_id: str, network: Network, secret: bytes | None, timeout_s: float) -> None:
        self.own_id = own_id
        self._network = network
        self._secret = secret
        self._timeout_s = timeout_s
        self._unproven = 0  # callers of whom the secret is still due

    async def upgrade_outbound(self, connect: Callable[[], Awaitable[Pipe]], expected_id: str | None) -> Pipe:
        """Return the pipe that `connect` opens, or raise `PeerError`. One timeout covers connecting and checking."""
        try:
            async with awake_timeout(self._timeout_s):
                pipe = await connect()
                try:
                    await self._check_listener(pipe, expected_id)
                except BaseException:
                    await pipe.close()
                    raise
        except TimeoutError:
            raise PeerError(f"did not answer within {self._timeout_s:g} s") from None
        return pipe

    async def _check_listener(self, pipe: Pipe, expected_id: str | None) -> None:
        if expected_id is not None and pipe.peer_id != expected_id:
            raise PeerError(f"is peer {short(pipe.peer_id)}, not {short(expected_id)}")
        if self._secret is not None:
            await prove_as_dialer(pipe, self._secret, self.own_id)

    async def upgrade_inbound(self, pipe: Pipe) -> bool:
        """Say whether a caller is let in. If not, its pipe is closed."""
        try:
            await self._check_caller(pipe)
        except (PeerError, TimeoutError) as error:
            log.debug("Caller %s %s.", short(pipe.peer_id), str(error) or "gave no proof of the secret")
            await pipe.close()
            return False
        return True

    async def _check_caller(self, pipe: Pipe) -> None:
        if self._unproven >= self._network.limits.handshakes:
            raise PeerError("came while too many others were proving the secret")
        self._unproven += 1
        try:
            async with asyncio.timeout(self._timeout_s):
                if self._secret is not None:
                    await prove_as_listener(pipe, self._secret, self.own_id)
        finally:
            self._unproven -= 1
