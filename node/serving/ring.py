"""The last hop's way back to the first, which spares each token a trip to the client."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from layerswarm.common.errors import PeerError
from layerswarm.node.serving.session_table import HopSession
from layerswarm.protocol.messages import MAX_STEP_TOKENS, Step, Successor
from layerswarm.protocol.transport.peers import Peers

REDIAL_S = 5.0


class Ring:
    """A ring that fails is reported to nobody: the client sees that it carries nothing, and does that itself."""

    def __init__(self, peers: Peers, take_own_step: Callable[[Step], None]) -> None:
        self._peers, self._take_own_step = peers, take_own_step

    async def keep_link(self, seat: HopSession, first: Successor) -> None:
        while first.contact.peer_id != self._peers.peer_id:
            with suppress(PeerError):
                seat.ring_link = await self._peers.connect(first.contact)
                self.hand_on(seat)
                await seat.ring_link.wait_until_closed()
            await asyncio.sleep(REDIAL_S)

    def hand_on(self, seat: HopSession) -> None:
        plan = seat.hop.plan
        if plan.ring is None:
            return
        if plan.ring.contact.peer_id == self._peers.peer_id:
            send = self._take_own_step
        elif seat.ring_link is not None:
            send = seat.ring_link.send
        else:
            return
        while tokens := seat.hop.take_for_ring(MAX_STEP_TOKENS):
            send(Step(replace(plan.key, start=0, stop=plan.ring.stop), plan.epoch, *tokens))
