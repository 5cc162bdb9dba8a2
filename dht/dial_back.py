"""Finding out whether others can dial us, by asking them to, as libp2p's AutoNAT does."""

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
DIAL_BACK_PEERS = 3  # how many peers are asked to dial us
_MAX_AT_ONCE = 32
_CANDIDATES = 32


class Neighbour(NamedTuple):
    """A peer from the routing table that could dial us back, or relay for us."""

    locality: Locality  # of its most public address
    contact: Contact  # with its direct addresses, that one first


class Verdict(NamedTuple):
    """What one peer found when it dialled us."""

    dialer: Neighbour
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
            problem = str(error) or f"did not answer within {DIAL_BACK_S:g} s"
            return DialledBack(problem=problem[:512])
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
    random_key = f"{rng.getrandbits(256):064x}"
    neighbours = []
    for contact in table.closest(random_key, _CANDIDATES):
        direct = direct_only(contact.addresses)
        localities = {text: await peers.locality(text) for text in direct}
        ranked = tuple(sorted(direct, key=localities.__getitem__))
        if ranked:
            neighbours.append(Neighbour(localities[ranked[0]], Contact(contact.peer_id, ranked)))
    return sorted(neighbours, key=lambda neighbour: neighbour.locality)


async def ask_to_dial_back(peers: Peers, addresses: Sequence[str], dialers: Sequence[Neighbour]) -> list[Verdict]:
    """Return the verdicts of those neighbours that gave one."""

    async def connect(dialer: Neighbour) -> Link | None:
        try:
            return await peers.connect(dialer.contact)
        except PeerError:
            return None

    async def ask(dialer: Neighbour, link: Link) -> Verdict | None:
        try:
            reply = await link.request(DialBack(tuple(addresses)), DialledBack)
        except PeerError:
            return None
        reached = reply.reached if reply.reached in addresses else ""
        return Verdict(dialer, reached, printable(reply.problem))

    tasks = Tasks()
    patience = Patience[Neighbour, Link | None]()
    asked = []
    try:
        for dialer in dialers:
            patience.add(dialer, tasks.spawn(connect(dialer)))
        while patience.is_waiting:
            connected, _ = await patience.wait()
            asked += [tasks.spawn(ask(dialer, link)) for dialer, link in connected if link]
        verdicts = await asyncio.gather(*asked)
        return [verdict for verdict in verdicts if verdict]
    finally:
        await tasks.close()
