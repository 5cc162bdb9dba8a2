"""Measurements on a `Crowd`. The benchmarks run them large, and the tests small."""

import asyncio
import statistics
from typing import NamedTuple

import msgspec

from layerswarm.dht.offers import find_offers
from layerswarm.protocol.messages import Footprint, Offer
from layerswarm.routing.placement import layer_rates
from layerswarm.sim_net.memory import Machine
from layerswarm.sim_net.testing.crowd import FINGERPRINT, Crowd, Member

LAYERS = 80
# Llama 3.1 70B at int4, with cache for 8,192 tokens
FOOTPRINT = Footprint(500_000_000, 515_000_000, 1_085_000_000, 1_085_000_000, 0)
MEMORY_GB = (4, 6, 8, 8, 12, 16, 16, 24)
QUIET_S = 900.0
_AT_ONCE = 5
_RECORDS = 10


class Lookups(NamedTuple):
    """How well a crowd's DHT found stored records, and at what cost."""

    found_share: float
    queries: float  # in a lookup, on average
    seconds: float  # the median


class Settling(NamedTuple):
    """How near a crowd's placement came to the best possible throughput, and how soon it stopped moving."""

    share_of_bound: float
    moves: int
    last_move_s: float  # after the last volunteer came
    is_still: bool  # nothing has moved for `quiet_s`


async def grow(crowd: Crowd, size: int) -> None:
    while len(crowd.alive) < size:
        alive = len(crowd.alive)
        newcomers = min(size - alive, _AT_ONCE, alive or 1)
        await asyncio.gather(*(crowd.add() for _ in range(newcomers)))


async def try_lookups(crowd: Crowd, count: int, vanishing_share: float = 0.0) -> Lookups:
    """Store records, let a share of all peers fall silent, and have random survivors look the records up."""
    rng = crowd.net.rng
    now = asyncio.get_running_loop().time
    queries = 0
    signers = {f"{rng.getrandbits(256):064x}": rng.choice(crowd.alive) for _ in range(max(_RECORDS, count // 10))}
    await asyncio.gather(*(signer.dht.put(key, b"here") for key, signer in signers.items()))
    for member in rng.sample(crowd.alive, round(vanishing_share * len(crowd.alive))):
        crowd.remove(member, silently=True)

    def count_queries(_sender: Machine, _receiver: Machine, payload: bytes) -> bytes:
        nonlocal queries
        if b"\xa4find" in payload[:16]:
            queries += 1
        return payload

    async def look_up(number: int, reader: Member, key: str) -> tuple[bool, float]:
        await asyncio.sleep(60 * number / count)
        began = now()
        return signers[key].peers.peer_id in await reader.dht.get(key), now() - began

    crowd.net.tamper = count_queries
    alive = crowd.alive
    keys = list(signers)
    results = await asyncio.gather(*(look_up(n, rng.choice(alive), rng.choice(keys)) for n in range(count)))
    found, seconds = zip(*results, strict=True)
    return Lookups(sum(found) / count, queries / count, statistics.median(seconds))


async def count_offers_found(crowd: Crowd, count: int) -> int:
    """Have so many peers store an offer under one key, and return how many a new client finds."""

    async def store(number: int, member: Member) -> None:
        await asyncio.sleep(30 * number / count)
        offer = Offer("paper", FINGERPRINT, LAYERS, 0, 1, "int4", "", "serving", member.peers.addresses, 1)
        await member.dht.put(FINGERPRINT.config, msgspec.msgpack.encode(offer))

    await asyncio.gather(*(store(*each) for each in enumerate(crowd.alive[:count])))
    client = await crowd.add(listens=False)
    return len(await find_offers(client.dht, FINGERPRINT.config))


async def try_placement(crowd: Crowd, count: int, limit_s: float = 7200.0, quiet_s: float = QUIET_S) -> Settling:
    """Let volunteers come about a second apart, with 4 to 24 GB, speeds 20 times apart, and 4 to 40 s to fetch a layer.

    No placement can pass the bound, which is all nodes' layers per second, spread evenly over the layers.
    """
    rng = crowd.net.rng
    now = asyncio.get_running_loop().time
    for _ in range(count):
        speed = 20 * 20 ** rng.random()
        fetch_layer_s = 4 * 10 ** rng.random()
        await crowd.add_volunteer(LAYERS, {"int4": FOOTPRINT}, rng.choice(MEMORY_GB) * 10**9, speed, fetch_layer_s)
    nodes = crowd.volunteers.values()
    began = now()
    moves = 0
    moved_at = began
    busy_at = began
    while now() < min(max(moved_at + quiet_s, busy_at + 1), began + limit_s):
        await asyncio.sleep(10)
        moves_so_far = sum(max(0, node.moves) for node in nodes)
        if moves_so_far != moves:
            moves = moves_so_far
            moved_at = now()
        if not all(_has_arrived(node.current_offer()) for node in nodes):
            busy_at = now()
    bound = sum(node.layers_per_s for node in nodes) / LAYERS
    reached = float(layer_rates(crowd.serving(), LAYERS).min())
    return Settling(reached / bound, moves, moved_at - began, now() >= moved_at + quiet_s)


def _has_arrived(offer: Offer) -> bool:
    return offer.state == "serving" and offer.placing is not None and offer.placing.target.start == offer.start
