"""Asking the nodes on offer how they are now. An offer is only a hint until its node has answered."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from layerswarm.common.errors import PeerError
from layerswarm.common.stopwatch import awake_timeout
from layerswarm.protocol.messages import Contact, Describe, Description, Offer
from layerswarm.protocol.transport.peers import Peers


class Answer(NamedTuple):
    """What a node says of itself, and how far away it is."""

    description: Description
    round_trip_s: float


async def describe(peers: Peers, contact: Contact) -> Answer:
    link = await peers.connect(contact)
    description = await link.request(Describe(), Description)
    return Answer(description, link.round_trip_s or 0.0)


async def take_census(peers: Peers, offers: Mapping[str, Offer], timeout_s: float) -> dict[str, Answer | PeerError]:
    async def ask(peer_id: str) -> Answer | PeerError:
        try:
            async with awake_timeout(timeout_s):
                return await describe(peers, Contact(peer_id, offers[peer_id].addresses))
        except PeerError as error:
            return error
        except TimeoutError:
            return PeerError(f"did not answer within {timeout_s:g} s")

    answers = await asyncio.gather(*map(ask, offers))
    return dict(zip(offers, answers, strict=True))
