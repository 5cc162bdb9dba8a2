"""Keeps a node in the swarm: it joins, stays known, and keeps its offer stored."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from layerswarm.dht.kademlia import Dht, JoinError, OwnAddressError
from layerswarm.dht.offers import REPUBLISH_S, publish_offer, withdraw_offer
from layerswarm.protocol.address import Address
from layerswarm.protocol.errors import PeerError
from layerswarm.protocol.messages import Offer

log = logging.getLogger(__name__)

MAX_RETRY_S = 5.0
REFRESH_ROUNDS = 10  # the buckets are refreshed once in this many rounds of republishing
WITHDRAW_TIMEOUT_S = 2.0


def _pauses_s() -> Iterator[float]:
    return itertools.chain([0.5, 1, 2], itertools.repeat(MAX_RETRY_S))


class Presence:
    def __init__(self, dht: Dht, join: Sequence[Address], current_offer: Callable[[], Offer | None]) -> None:
        self._dht, self._join, self._current_offer = dht, join, current_offer
        self._joined = asyncio.Event()

    async def keep_forever(self) -> None:
        await self._join_first()
        await self._dht.refresh()
        self._joined.set()
        async with asyncio.TaskGroup() as tasks:
            for address in self._join:
                tasks.create_task(self._stay_known(address))
            for round_number in itertools.count(1):
                await self.publish()
                await asyncio.sleep(REPUBLISH_S)
                if round_number % REFRESH_ROUNDS == 0:
                    await self._dht.refresh()

    async def _join_first(self) -> None:
        for tries, pause_s in enumerate(_pauses_s() if self._join else ()):
            try:
                await self._dht.join(self._join)
            except JoinError as error:
                log.warning("%s This node has not joined, and tries again in %g s.", error, pause_s)
                await asyncio.sleep(pause_s)
            else:
                log.log(logging.INFO if tries else logging.DEBUG, "Joined the swarm.")
                return

    async def _stay_known(self, address: Address) -> None:
        """A first peer that restarts knows nobody until somebody greets it."""
        pauses_s = _pauses_s()
        while True:
            try:
                await (await self._dht.greet(address)).wait_until_closed()
                pauses_s = _pauses_s()
            except OwnAddressError:
                return
            except PeerError as error:
                log.debug("%s %s.", address.endpoint, error)
            await asyncio.sleep(next(pauses_s))

    async def publish(self) -> None:
        """Return once the node has joined and its present offer is stored."""
        await self._joined.wait()
        if (offer := self._current_offer()) is not None:
            await publish_offer(self._dht, offer)

    async def withdraw(self) -> None:
        if self._joined.is_set() and (offer := self._current_offer()) is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(WITHDRAW_TIMEOUT_S):
                    await withdraw_offer(self._dht, offer)
