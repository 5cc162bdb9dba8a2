"""Has layerswarm write each stored format, with fixed values in place of chance and the clock."""

import asyncio
import hashlib
import shutil
from contextlib import contextmanager, suppress
from unittest import mock

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from layerswarm.client.connection import Connection, client_host
from layerswarm.client.reputation import Reputation
from layerswarm.engine.loading import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.folder import Folder
from layerswarm.model.progress import track_silently
from layerswarm.model.stopping import StoppedError
from layerswarm.protocol.address import Address, Locality
from layerswarm.protocol.keystore import client_identity, node_identity, retire
from layerswarm.protocol.messages import Contact
from layerswarm.protocol.secret import write_new_secret
from support.hub import NAME
from support.release import models
from support.release.signed import FIRST, SECOND, SECRET
from support.release.values import write_table

RETIRED_KEY = Ed25519PrivateKey.from_private_bytes(b"\x04" * 32)
JOIN = "192.0.2.1:7447"  # these addresses are only written down, never dialled
OPEN_CONTACTS = [Contact("d2" * 32, (JOIN, f"relay:{'e3' * 32}@wss://relay.example/node"))]
PRIVATE_CONTACTS = [Contact("e3" * 32, ("[2001:db8::1]:7447",))]
LIAR = "a1" * 32
DOUBTED = "a2" * 32
FAILING = "a3" * 32
SLOW = "a4" * 32
NOW = 1_700_000_000.0
PACKED_MODEL = "gpt-oss-mxfp4"  # at int4, it has matrices in int4, int8, bf16 and mxfp4
HUB_MODEL = "llama"
HUB_LAYERS = (1, 2)


def write_identities(home):
    with mock.patch.object(Ed25519PrivateKey, "generate", side_effect=[FIRST.key, RETIRED_KEY, SECOND.key]):
        client_identity(home)
        with node_identity(home) as identity:
            retire(identity)
        with node_identity(home):
            pass


def write_known_peers(home):
    async def remember(join, secret, reach, contacts):
        connection = Connection(client_host(home), join, secret)
        connection.peers.reach = reach
        for contact in contacts:
            connection.dht.table.see(contact)
        await connection.close()

    asyncio.run(remember([Address.parse(JOIN)], None, Locality.PUBLIC, OPEN_CONTACTS))
    asyncio.run(remember([], SECRET, Locality.PRIVATE, PRIVATE_CONTACTS))


def write_reputation(home):
    with mock.patch("time.time", return_value=NOW):
        reputation = Reputation(client_identity(home).path)
        reputation.note_lie(LIAR, "computed wrong results")
        reputation.note_doubt(DOUBTED)
        reputation.note_failure(FAILING)
        reputation.save()
        reputation.note_pace(SLOW, 3.5)
        reputation.save()


def write_secret(path):
    with mock.patch("secrets.token_hex", return_value=SECRET.hex()):
        write_new_secret(path)
    path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n"))  # Windows ends the line in its own way


def write_packed_layers(out, scratch):
    """Also writes the model's remembered hashes, whose name depends on the machine, and its manifest."""
    folder = models.save_in_two_files(PACKED_MODEL, scratch / "packed")
    cache = out / "home" / "cache"
    weights = Loader(open_checkpoint(folder, cache), "int4", cache).load((0, 1))
    write_table(out / "packed-values.json", hash_units(weights))
    (memo,) = cache.glob("hashes/*.json")
    memo.replace(out / "remembered-hashes.json")
    shutil.copy(Folder(folder, cache).write_manifest(track_silently), out)


def write_broken_off_download(hub, cache):
    """Stop after the first piece of a layer, which leaves that piece, its journal and the hub's memos."""

    @contextmanager
    def track(_title, _total_bytes):
        hub.hold_at = hub.weight_bytes + 1
        yield lambda size_bytes: size_bytes and loader.stop.set()

    loader = Loader(open_checkpoint(NAME, cache), "bf16", cache, track)
    with suppress(StoppedError):
        loader.prepare(HUB_LAYERS)


def describe_model(name, scratch):
    """Return a model's fingerprint, and for each precision a hash of its packed units with their paths."""
    folder = models.save(name, scratch / "families")
    cache = scratch / "caches" / name
    checkpoint = open_checkpoint(folder, cache)
    fingerprint, _ = checkpoint.weights()
    packed = {}
    for precision in models.PRECISIONS:
        Loader(checkpoint, precision, cache).prepare((0, checkpoint.spec.layer_count))
        digest = hashlib.sha256()
        for unit in sorted(path.relative_to(cache).as_posix() for path in cache.glob(f"*/*-{precision}-*/*.packed")):
            digest.update(unit.encode() + (cache / unit).read_bytes())
        packed[precision] = digest.hexdigest()[:16]
    return {"config": fingerprint.config, "weights": fingerprint.weights, "packed": packed}


def hash_units(weights):
    """Hash the values that loaded units stand for."""
    hashes = {}
    for name, unit in weights.units.items():
        arrays = dict(unit.vectors)
        for role, matrix in unit.matrices.items():
            for copy in range(len(matrix.packed)):
                arrays[f"{role} {copy} ({matrix.format})"] = matrix.unpack(copy=copy)
        for role, array in arrays.items():
            hashes[f"{name} {role}"] = hashlib.sha256(array.tobytes()).hexdigest()[:16]
    return hashes
