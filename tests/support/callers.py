"""Peers in a virtual swarm that are no clients."""

import asyncio

from layerswarm.protocol import messages as m
from layerswarm.protocol.transport.peers import Peers


class Caller:
    """A peer that speaks the protocol by hand. Its plan is for layers 2:4."""

    async def connect(self, swarm, node):
        machine = swarm.net.add_machine()
        self.peers, self.heard = Peers(machine.host.identity, machine), []
        for kind in (m.Progress, m.Failed, m.Step, m.Results):
            self.peers.handle(kind, lambda _, message: self.heard.append(message))
        self.link, me = await self.peers.dial(node.address), self.peers.peer_id
        self.key = m.HopKey(me, b"s" * 16, 2, 4)
        self.plan = m.Open(self.key, 0, node.node.describe().offer.fingerprint, "forward", (0,), me, None)
        return self

    async def say(self, *messages):
        self.heard.clear()
        for message in messages:
            self.link.send(message)
            await asyncio.sleep(0.1)
        return [each for each in self.heard if not isinstance(each, m.Progress)]
