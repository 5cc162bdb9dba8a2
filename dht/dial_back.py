"""Finding out whether others can dial us, by asking them to."""

import asyncio
import random
from collections.abc import Sequence
from typing import NamedTuple

from layerswarm.common.errors import PeerError, printable
from layerswarm.common.patience import Patience
from layerswarm.common.tasks import Tasks
from layerswarm.dht.table import Table
from layerswarm.protocol.messages import Contact, DialBack, DialledBack, Message, Refusal
from layerswarm.protocol.transport.address import Locality, direct_only
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

DIAL_BACK_S = 3.0
WITNESSES = 3
_MAX_AT_ONCE = 32
_CANDIDATES = 32


class Neighbour(NamedTuple):
    locality: Locality  # of its most public address
    contact: Contact  # with its direct addresses, that one first


class Verdict(NamedTuple):
    witness: Neighbour
    reached: str  # our address that worked, or nothing
    problem: str


def answer_dial_backs(peers: Peers, tasks: Tasks) -> None:
    """The dial obeys our own reach, and counts only if the asker itself answers."""
    busy: set[str] = set()

    async def dial(peer_id: str, addresses: tuple[str, ...]) -> Message:
        try:
            async with asyncio.timeout(DIAL_BACK_S):
                link = await peers.dial_afresh(Contact(peer_id, addresses))
        except (PeerError, TimeoutError) as error:
            return DialledBack(problem=(str(error) or f"did not answer within {DIAL_BACK_S:g} s")[:512])
        finally:
            busy.remove(peer_id)
        return DialledBack(reached=link.dialled.endpoint if link.dialled else "")

    def answer(link: Link, request: DialBack) -> Refusal | asyncio.Task[Message]:
        if link.peer_id in busy or len(busy) >= _MAX_AT_ONCE:
            return Refusal("this node is busy dialling")
        busy.add(link.peer_id)
        return tasks.spawn(dial(link.peer_id, direct_only(request.addresses)))

    peers.handle(DialBack, answer)


async def list_neighbours(peers: Peers, table: Table, rng: random.Random) -> list[Neighbour]:
    """Return some known nodes, the most public first, and otherwise in random order."""
    contacts, neighbours = table.closest(f"{rng.getrandbits(256):064x}", _CANDIDATES), []
    for contact in contacts:
        ranked = [(await peers.locality(text), text) for text in direct_only(contact.addresses)]
        if ranked := sorted(ranked, key=lambda pair: pair[0]):
            neighbours.append(Neighbour(ranked[0][0], Contact(contact.peer_id, tuple(text for _, text in ranked))))
    return sorted(neighbours, key=lambda neighbour: neighbour.locality)


async def ask_to_dial_back(peers: Peers, addresses: Sequence[str], witnesses: Sequence[Neighbour]) -> list[Verdict]:
    """Return the verdicts of those witnesses that gave one."""

    async def reach(witness: Neighbour) -> Link | None:
        try:
            return await peers.connect(witness.contact)
        except PeerError:
            return None

    async def ask(witness: Neighbour, link: Link) -> Verdict | None:
        try:
            reply = await link.request(DialBack(tuple(addresses)), DialledBack)
        except PeerError:
            return None
        return Verdict(witness, reply.reached if reply.reached in addresses else "", printable(reply.problem))

    tasks, patience, asked = Tasks(), Patience[Neighbour, Link | None](), []
    try:
        for witness in witnesses:
            patience.add(witness, tasks.spawn(reach(witness)))
        while patience.is_waiting:
            asked += [tasks.spawn(ask(witness, link)) for witness, link in (await patience.wait())[0] if link]
        return [verdict for verdict in await asyncio.gather(*asked) if verdict]
    finally:
        await tasks.close()
