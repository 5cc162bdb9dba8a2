"""Offers in the DHT: each lies under its model's key, and under one key that lists the whole swarm."""

import asyncio
import hashlib
from contextlib import suppress

import msgspec

from layerswarm.common.errors import PeerError
from layerswarm.dht.kademlia import Dht
from layerswarm.protocol.codec import decode_as
from layerswarm.protocol.messages import Offer

ALL_MODELS = hashlib.sha256(b"layerswarm: all models").hexdigest()
REPUBLISH_S = 30.0


async def publish_offer(dht: Dht, offer: Offer) -> None:
    await _put(dht, offer, msgspec.msgpack.encode(offer))


async def withdraw_offer(dht: Dht, offer: Offer) -> None:
    await _put(dht, offer, b"")


async def _put(dht: Dht, offer: Offer, value: bytes) -> None:
    await asyncio.gather(dht.put(offer.fingerprint.config, value), dht.put(ALL_MODELS, value))


async def find_offers(dht: Dht, key: str = ALL_MODELS) -> dict[str, Offer]:
    """Return offers by peer id. An offer is only a hint: its node may be gone."""
    values = await dht.get(key)
    offers = {}
    for signer, value in values.items():
        with suppress(PeerError):
            offers[signer] = decode_as(Offer, value)
    return offers
