"""Noticing another process with our identity, as after a state folder or a whole machine was copied."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from layerswarm.common.errors import LocalError, PeerError
from layerswarm.dht.kademlia import Dht
from layerswarm.dht.offers import find_offers
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.messages import Contact, Describe, Description
from layerswarm.protocol.transport.peers import Peers

ASK_S = 2.0


class DuplicateIdentityError(LocalError):
    """A node that started earlier runs with the same key."""


async def check_for_duplicate_identity(peers: Peers, dht: Dht, describe: Callable[[], Description]) -> None:
    """Look for a duplicate before a node that has run earlier announces itself, and later follow up chance signs."""
    if dht.is_unannounced:
        offers, _ = await asyncio.gather(find_offers(dht), dht.get(peers.peer_id))
        dht.note_own_id(offers[peers.peer_id].addresses if peers.peer_id in offers else ())
    suspects = [address for address in dht.take_own_id_sightings() if address not in peers.addresses]

    async def ask(address: str) -> Description | None:
        with suppress(PeerError, TimeoutError):
            async with asyncio.timeout(ASK_S):
                link = await peers.dial_afresh(Contact(peers.peer_id, (address,)))
                try:
                    return await link.request(Describe(), Description)
                finally:
                    link.close("has this node's identity")
        return None

    ours = describe()
    answers = await asyncio.gather(*map(ask, suspects))
    for address, theirs in zip(suspects, answers, strict=True):
        if theirs is None or theirs.instance == ours.instance:
            continue
        started_first = theirs.uptime_s > describe().uptime_s
        announced_first = dht.is_unannounced and theirs.reachability
        if started_first or announced_first or not theirs.instance:
            raise DuplicateIdentityError(
                f"Duplicate identity: the node at {address} also runs as {short(peers.peer_id)}, "
                "so one state folder is a copy of the other."
            )
    dht.is_unannounced = False
