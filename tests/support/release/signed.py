"""What peers hash, sign and round, from keys and a secret that are plainly test values."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import msgspec
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from layerswarm.dht import offers, records
from layerswarm.protocol import codec, seals, tensors, tls
from layerswarm.protocol import messages as m
from layerswarm.protocol.errors import SecretError
from layerswarm.protocol.identity import Identity
from layerswarm.protocol.secret import prove_as_dialer, prove_as_listener
from support.release.messages import FINGERPRINT, HOP, LEAST_OFFER, OFFER

FIRST = Identity(Ed25519PrivateKey.from_private_bytes(b"\x01" * 32))
SECOND = Identity(Ed25519PrivateKey.from_private_bytes(b"\x02" * 32))
SECRET = b"\x03" * 32
SEQUENCE = (3 << 32) + 5
IDS = (300, 70_000)
ROWS = (np.arange(80, dtype=np.float32).reshape(2, 40) - 30) / 7  # wider than one group of the int8 wire


class Pipe:
    """Stands in for a link to `peer`, which says one thing."""

    def __init__(self, peer, says):
        self.peer_id = peer.peer_id
        self.sent = []
        self._says = says

    async def send(self, payload):
        self.sent.append(payload)

    async def receive(self):
        return self._says


async def _proofs():
    dialling = Pipe(SECOND, codec.encode(m.Refusal("")))
    with suppress(SecretError):
        await prove_as_dialer(dialling, SECRET, FIRST.peer_id)
    listening = Pipe(FIRST, dialling.sent[0])
    await prove_as_listener(listening, SECRET, SECOND.peer_id)
    return {"proof of the dialer": dialling.sent[0], "proof of the listener": listening.sent[0]}


async def _records():
    entries = []

    async def put(key, value):
        entries.append(records.sign(FIRST, key, SEQUENCE, value))

    await offers.publish_offer(SimpleNamespace(put=put), OFFER)
    await offers.withdraw_offer(SimpleNamespace(put=put), OFFER)
    names = ("offer for the model", "offer for all models", "withdrawal for the model", "withdrawal for all models")
    return {name: msgspec.msgpack.encode(entry.record) for name, entry in zip(names, entries, strict=True)}


def _seals():
    numerics = seals.numerics_of(LEAST_OFFER)
    plan = m.Open(**HOP, fingerprint=FINGERPRINT, goal="generate", ids=IDS, predecessor=FIRST.peer_id, successor=None)
    first_terms = seals.Terms(weights=FINGERPRINT.weights, start=0, stop=2, numerics=numerics, wire="bf16").digest()
    second_terms = seals.Terms.of(msgspec.structs.replace(plan, numerics=numerics)).digest()
    ids_hash = seals.hash_ids((), IDS)[-1]
    first_hash = seals.running_hashes((), IDS, tensors.split_rows(tensors.pack(ROWS, "bf16")))[-1]
    second_hash = seals.running_hashes((), IDS, tensors.split_rows(tensors.pack(-ROWS, "float32")))[-1]
    chain = seals.add_seal(b"", FIRST, first_terms, ids_hash, first_hash)
    return {
        "terms of the first hop": first_terms,
        "terms of the second hop": second_terms,
        "hash of the ids": ids_hash,
        "hash of the first hop's output": first_hash,
        "hash of the second hop's output": second_hash,
        "chain of seals": seals.add_seal(chain, SECOND, second_terms, ids_hash, second_hash),
    }


def _activations():
    step = m.Step(**HOP, position=0, ids=IDS, activations=tensors.pack(ROWS, "bf16"))
    narrow = tensors.narrow(step)
    return {
        "step on the bf16 wire": codec.encode(step),
        "step on the int8 wire": codec.encode(narrow),
        "rows from the int8 wire": tensors.widen(narrow, ROWS.shape[1]).activations.values,
    }


def derive():
    """Return bytes by name."""
    link = {"peer id": bytes.fromhex(FIRST.peer_id), "greeting": tls.greeting(FIRST)}
    return link | asyncio.run(_proofs()) | asyncio.run(_records()) | _seals() | _activations()
